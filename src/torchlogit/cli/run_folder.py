"""The run folder. Work happens in `unfinished/`, and the model is the last file to move out."""

import itertools
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import filelock

from torchlogit.classifier.model_file import FILE_NAME, UNFINISHED
from torchlogit.errors import ConfigError, ConvergenceError, DataError, TorchlogitError

OUTPUTS = ("config.yaml", "history.csv", "metrics.json", "report.html", FILE_NAME)


@dataclass(frozen=True)
class Folder:
    path: Path

    @property
    def work(self) -> Path:
        return self.path / UNFINISHED

    @property
    def checkpoint(self) -> Path:
        return self.work / "checkpoint.pt"

    def publish(self) -> None:
        for name in OUTPUTS:
            (self.work / name).replace(self.path / name)
        self.discard()

    def discard(self) -> None:
        """Remove our own working files, and nothing else."""
        ours = [self.work / name for name in (*OUTPUTS, "inputs.json", "lock")]
        for file in (self.checkpoint, *ours, *self.work.glob(".*.partial")):
            with suppress(OSError):
                file.unlink()
        with suppress(OSError):
            self.work.rmdir()

    def refuse_if_used(self) -> None:
        advice = "Choose another --out, or pass --overwrite."
        if self.checkpoint.exists():
            raise ConfigError(
                f"{self.path} holds an interrupted run. Continue it with --resume {self.path}. "
                f"Otherwise: {advice}"
            )
        if found := [name for name in OUTPUTS if (self.path / name).exists()]:
            raise ConfigError(f"{self.path} already has {found[-1]}. {advice}")


@contextmanager
def claimed(out: str | None, name: str, *, overwrite: bool, resume: bool) -> Iterator[Folder]:
    """A folder that no other run is using. If the input proves bad, it is left as it was found."""
    try:
        wanted = Path(out or "runs").absolute()
        made = [path for path in (wanted, *wanted.parents) if not path.exists()]
        folder = Folder(Path(out) if out else _new_folder(name))
        made = made if out else [folder.path, *made]
        folder.work.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(folder.work / "lock", blocking=False):
            fresh = False
            try:
                if not resume and not overwrite:
                    folder.refuse_if_used()
                if fresh := not resume:
                    folder.checkpoint.unlink(missing_ok=True)
                yield folder
            except (ConfigError, DataError, ConvergenceError):
                if fresh or not (resume or folder.checkpoint.exists()):
                    folder.discard()
                    _remove_empty(made)
                raise
    except filelock.Timeout:
        raise ConfigError(f"Another run is writing to {out}. Choose another --out.") from None
    except OSError as error:
        raise TorchlogitError(
            f"Cannot write to {out or 'runs'}: {error.strerror or error}."
        ) from error


def _new_folder(name: str) -> Path:
    stem = f"{time.strftime('%Y%m%d-%H%M%S')}-{name}"
    for number in itertools.count(1):
        path = Path("runs") / (stem if number == 1 else f"{stem}-{number}")
        path.parent.mkdir(exist_ok=True)
        with suppress(FileExistsError):  # mkdir is atomic, so only one run gets each name
            path.mkdir()
            break
    return path


def _remove_empty(folders: list[Path]) -> None:
    with suppress(OSError):
        for folder in folders:
            folder.rmdir()
