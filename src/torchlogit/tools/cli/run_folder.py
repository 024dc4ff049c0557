"""The run folder. Work happens in `unfinished/`, and the model is the last file to move out."""

import itertools
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import filelock

from torchlogit.errors import ConfigError, ConvergenceError, DataError, TorchlogitError
from torchlogit.results.classifier.model_file import FILE_NAME, UNFINISHED
from torchlogit.runtime import files

REPORT = "report.html"
OUTPUTS = ("config.yaml", "history.csv", "metrics.json", REPORT, FILE_NAME)
REFUSALS = (ConfigError, DataError, ConvergenceError)


@dataclass(frozen=True)
class Folder:
    path: Path

    @property
    def work(self) -> Path:
        return self.path / UNFINISHED

    @property
    def checkpoint(self) -> Path:
        return self.work / "checkpoint.pt"

    @property
    def lock(self) -> Path:
        return self.work / "lock"

    def own_files(self) -> list[Path]:
        """Every file that a run writes or removes."""
        return [*(self.path / name for name in OUTPUTS), *self._working_files()]

    def publish(self, *, report: bool) -> None:
        for name in OUTPUTS:
            if name != REPORT or report:
                (self.work / name).replace(self.path / name)
            else:  # one that is there is of the run that this replaces
                (self.path / name).unlink(missing_ok=True)
        self.discard()

    def discard(self) -> None:
        """Remove our own working files, and nothing else."""
        for file in self._working_files():
            with suppress(OSError):
                file.unlink()

    def _working_files(self) -> list[Path]:
        ours = [self.work / name for name in (*OUTPUTS, "inputs.json")]
        return [self.checkpoint, *ours, *self.work.glob(".*.partial")]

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
        wanted = files.expanded(out or "runs")
        made = [
            path for path in (wanted.absolute(), *wanted.absolute().parents) if not path.exists()
        ]
        folder = Folder(wanted if out else new_folder(name))
        made = made if out else [folder.path, *made]
        with _removed_on_refusal(made), _locked(folder):
            fresh = False
            try:
                if not resume and not overwrite:
                    folder.refuse_if_used()
                if fresh := not resume:
                    folder.checkpoint.unlink(missing_ok=True)
                yield folder
            except REFUSALS:
                if fresh or not (resume or folder.checkpoint.exists()):
                    folder.discard()
                raise
    except filelock.Timeout:
        raise ConfigError(f"Another run is writing to {out}. Choose another --out.") from None
    except OSError as error:
        raise TorchlogitError(
            f"Cannot write to {out or 'runs'}: {error.strerror or error}."
        ) from error


def new_folder(name: str) -> Path:
    stem = f"{time.strftime('%Y%m%d-%H%M%S')}-{name}"
    for number in itertools.count(1):
        path = Path("runs") / (stem if number == 1 else f"{stem}-{number}")
        path.parent.mkdir(exist_ok=True)
        with suppress(FileExistsError):  # mkdir is atomic, so only one run gets each name
            path.mkdir()
            break
    return path


@contextmanager
def _removed_on_refusal(folders: list[Path]) -> Iterator[None]:
    try:
        yield
    except REFUSALS:
        with suppress(OSError):  # as one that is not empty gives
            for folder in folders:
                folder.rmdir()
        raise


@contextmanager
def _locked(folder: Folder) -> Iterator[None]:
    """Afterwards, remove the working folder if it is empty."""
    folder.work.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(folder.lock, blocking=False)
    lock.acquire()
    try:
        yield
    finally:
        # Removed while held, no other run can have taken it. Windows allows that only afterwards.
        removed = _removed(folder.lock)
        lock.release()
        if not removed:
            _removed(folder.lock)
        with suppress(OSError):
            folder.work.rmdir()


def _removed(file: Path) -> bool:
    try:
        file.unlink(missing_ok=True)
    except OSError:
        return False
    return True
