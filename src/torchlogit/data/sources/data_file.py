"""A file of data: finding it, and opening it under any compression."""

import lzma
import os
import shutil
import sys
import tempfile
import weakref
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import BinaryIO

from torchlogit import examples, limits
from torchlogit.data.sources import formats
from torchlogit.errors import DataError, listing

STANDARD_INPUT = ("-", "/dev/stdin")
_COMPRESSIONS = (".gz", ".bz2", ".xz", ".lzma", ".zst", ".zip")
UNPACKING_FAULTS = (
    *(OSError, EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile),
    RuntimeError,  # zipfile's, for a password or a kind of compression that it lacks
)
_STEP_BYTES = 2**22


def locate(data: str | os.PathLike[str]) -> Path:
    """The file or folder that a path or example:NAME stands for. It exists."""
    name = os.fspath(data)
    try:
        path = examples.path(name) if examples.is_example(name) else Path(name).expanduser()
        path.stat()
    except DataError:
        raise
    except (OSError, ValueError, RuntimeError) as error:  # the last is for an unknown ~user
        raise DataError(f"Cannot read {name}: {getattr(error, 'strerror', error)}.") from None
    if not path.is_file() and not path.is_dir():
        raise DataError(
            f"{name} is a pipe or device. Save it to a file, or send it to standard input as -."
        )
    return path


@dataclass(frozen=True)
class DataFile:
    path: Path
    name: str  # what messages call it

    @classmethod
    def of(cls, data: str | os.PathLike[str]) -> "DataFile":
        if data in STANDARD_INPUT:
            return cls._from_standard_input()
        path = locate(data)
        return cls(path, str(path))

    @property
    def compressed(self) -> bool:
        return self.path.suffix.lower() in _COMPRESSIONS

    @cached_property
    def format(self) -> formats.Format:
        if self.path.is_dir():
            return "parquet"
        found = formats.format_of(Path(self._inner_name()).suffix.lower(), self.name)
        if self.compressed and found not in formats.READ_IN_ORDER:
            raise DataError(f"{self.name} is a compressed {found} file. Decompress it first.")
        return found

    @contextmanager
    def open(self) -> Iterator[BinaryIO]:
        import fsspec  # here, so that arrays need none of these

        if sys.version_info >= (3, 14):
            from compression.zstd import ZstdError
        else:
            from backports.zstd import ZstdError

        try:
            # Not `fsspec.open`, which would take a path for a pattern or an address.
            local = fsspec.filesystem("file")
            with local.open(str(self.path.absolute()), "rb", compression="infer") as stream:
                yield stream
        except (*UNPACKING_FAULTS, ZstdError) as error:
            cause = getattr(error, "strerror", None) or error
            raise DataError(f"Cannot read {self.name}: {cause}.") from None

    @cached_property
    def size(self) -> int:
        """In bytes, once decompressed. No format states that reliably, so they are counted."""
        if not self.compressed:
            return self.path.stat().st_size
        size = 0
        with self.open() as stream:
            while step := len(stream.read(_STEP_BYTES)):
                size += step
                self.check_expansion(size)
        return size

    def check_expansion(self, size: int) -> None:
        """Refuse a small file that stands for an enormous one, of this many bytes."""
        always = limits.ALWAYS_EXPANDED_TEXT if self.compressed else limits.ALWAYS_EXPANDED_BINARY
        if size > max(always, limits.EXPANSION * self.path.stat().st_size):
            raise DataError(
                f"{self.name} holds over {limits.EXPANSION} times its own size, the limit for a "
                "compressed file. If that is right, save the data without compression."
            )

    def _inner_name(self) -> str:
        """Of what is under any compression: rows.csv for rows.csv.gz."""
        if self.path.suffix.lower() != ".zip":
            return self.path.stem if self.compressed else self.path.name
        try:
            with zipfile.ZipFile(self.path) as archive:
                members = [each for each in archive.namelist() if not each.startswith("__MACOSX/")]
                locked = any(each.flag_bits & 1 for each in archive.infolist())
                if members and not locked:
                    archive.open(members[0]).close()  # which checks the member's own header
        except (*UNPACKING_FAULTS, UnicodeError) as error:
            raise DataError(f"Cannot read {self.name} as a zip archive: {error}.") from None
        if len(members) != 1 or locked:
            held = "has a password" if locked else f"holds {listing(members) or 'nothing'}"
            raise DataError(f"{self.name} is a zip archive that {held}. Extract the table first.")
        return members[0]

    @classmethod
    def _from_standard_input(cls) -> "DataFile":
        """Data is read more than once, so it is kept in a temporary file while it is in use."""
        descriptor, name = tempfile.mkstemp(prefix="torchlogit-")
        file = cls(Path(name), "standard input")
        weakref.finalize(file, file.path.unlink, missing_ok=True)
        try:
            with os.fdopen(descriptor, "wb") as copy:
                shutil.copyfileobj(sys.stdin.buffer, copy)
        except OSError as error:
            raise DataError(f"Cannot keep a copy of standard input: {error.strerror}.") from None
        return file
