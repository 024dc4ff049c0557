"""Run the tests with each dependency at the lowest version that pyproject.toml allows.

It makes a virtual environment of its own. Arguments are passed on to pytest.
"""

import re
import subprocess
import sys
import tempfile
import tomllib
import venv
from pathlib import Path

ROOT = Path(__file__).parents[1]
USER_EXTRAS = ("sklearn", "onnx")


def floors() -> list[str]:
    """As pip constraints. "polars>=2" gives "polars==2"."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    declared = [*project["dependencies"], *(each for name in USER_EXTRAS for each in extras[name])]
    if unbounded := [each for each in declared if ">=" not in each]:
        sys.exit(f"These have no floor: {', '.join(unbounded)}")
    return [re.sub(">=", "==", each, count=1) for each in declared]


def main() -> int:
    with tempfile.TemporaryDirectory(prefix="torchlogit-floors-") as folder:
        venv.create(folder, with_pip=True)
        python = str(Path(folder, "Scripts" if sys.platform == "win32" else "bin", "python"))
        constraints = Path(folder, "floors.txt")
        constraints.write_text("\n".join(floors()))
        print("Installing", ", ".join(floors()), flush=True)
        install = ["pip", "install", "--quiet", "--constraint", str(constraints), f"{ROOT}[dev]"]
        subprocess.run([python, "-m", *install], check=True)
        tests = ["pytest", "--quiet", "--numprocesses", "2", *sys.argv[1:]]
        return subprocess.run([python, "-m", *tests], cwd=ROOT).returncode


if __name__ == "__main__":
    sys.exit(main())
