"""No output of a command may replace one of its inputs, however either path is spelt."""

import os
import stat
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from torchlogit import examples
from torchlogit.errors import ConfigError
from torchlogit.runtime import files


def refuse_overlap(outputs: Iterable[files.PathLike], inputs: Iterable[object]) -> None:
    """An input is a file, or a folder of Parquet files. Other values are skipped."""
    existing = {identity: each for each in outputs if (identity := _identity(each))}
    if not existing:
        return
    for given in inputs:
        for file in _files_read(given):
            if (identity := _identity(file)) in existing:
                raise ConfigError(
                    f"{existing[identity]} is an input of this command or call, and would be "
                    "replaced. Write somewhere else."
                )


def _identity(path: files.PathLike | int) -> tuple[int, int] | None:
    """The same for every name of a file, links included. None unless it is an ordinary file."""
    with suppress(OSError, ValueError):
        # Resolved first, as writing does: absent/../rows.csv has no status, but is rows.csv.
        status = os.fstat(path) if isinstance(path, int) else files.resolved(path).stat()
        if stat.S_ISREG(status.st_mode):
            return status.st_dev, status.st_ino
    return None


def _files_read(given: object) -> Iterator[Path | int]:
    """Paths, or the descriptor of standard input, which the shell may have opened on a file."""
    from torchlogit.data.sources.data_file import STANDARD_INPUT
    from torchlogit.data.sources.partitions import parquet_files

    if not isinstance(given, str | os.PathLike):
        return
    given = os.fspath(given)
    if given in STANDARD_INPUT:
        yield 0
    elif examples.is_example(given):
        yield examples.path(given)
    else:
        yield files.expanded(given)
        if files.expanded(given).is_dir():
            yield from parquet_files(files.expanded(given))
