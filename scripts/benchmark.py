"""Time torchlogit against its peers. docs/benchmarks.md has the rules and the current figures.

python scripts/benchmark.py                    # everything; about an hour on two cores
python scripts/benchmark.py tall wide probe    # some
"""

import argparse
import os
import platform
import warnings
from importlib.metadata import version
from pathlib import Path

# Where set, these hold NumPy to an old processor's kernels, which would slow only the peers.
for variable in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"):
    os.environ.pop(variable, None)


def main() -> None:
    from benchmarks import chart, real_data, resources, tasks
    from benchmarks.race import race
    from benchmarks.workloads import SYNTHETIC

    others = tasks.ALL | resources.ALL
    names = [*SYNTHETIC, *real_data.ALL, *others]
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", help=f"any of: {' '.join(names)}")
    parser.add_argument("--data", type=Path, help="folder with adult_train.csv and sms_spam.tsv")
    parser.add_argument("--chart", type=Path, help="draw distance from the optimum against time")
    parser.add_argument("--longest", type=float, default=200, help="seconds for one run of a peer")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(names):
        parser.error(f"unknown benchmark: {' '.join(unknown)}")

    warnings.simplefilter("ignore")
    packages = ", ".join(f"{name} {version(name)}" for name in ("torch", "scikit-learn", "glum"))
    print(f"{processor()}, {os.cpu_count()} cores; {packages}", flush=True)
    races = {}
    for name in arguments.names or names:
        if name in others:
            result = others[name]()
        elif name in SYNTHETIC:
            result = races[name] = race(SYNTHETIC[name](), arguments.longest)
        elif arguments.data:
            result = race(real_data.ALL[name](arguments.data), arguments.longest)
        else:
            result = "needs --data"
        print(f"{name}: {result}", flush=True)
    if arguments.chart:
        chart.draw(races, arguments.chart)


def processor() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    models = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return next(models, platform.processor())


if __name__ == "__main__":
    main()
