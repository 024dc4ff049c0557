"""Opening a text file, plain or gzipped, in a stated encoding."""

import gzip
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from torchlogit import limits
from torchlogit.errors import DataError
from torchlogit.options.groups import ReadOptions

_ADVICE = "Set read.encoding: Windows programs often save cp1252 or utf-16."
_GZIP_RATIO = 5  # about how much smaller gzip makes a table


@dataclass(frozen=True)
class TextFile:
    path: Path
    stream: IO[str]

    def lines(self) -> Iterator[str]:
        return iter(lambda: self.piece(0), "")

    def piece(self, size: int) -> str:
        """About `size` characters, up to the end of a line. Empty at the end of the file."""
        text = self.stream.read(size)
        rest = self.stream.readline(limits.LINE_CHARACTERS)
        if len(rest) == limits.LINE_CHARACTERS:
            raise DataError(
                f"{self.path} has a line over the limit of {limits.LINE_CHARACTERS:,} characters."
            )
        text += rest
        if "\0" in text:
            raise DataError(f"{self.path} holds NUL characters, so it is not plain text. {_ADVICE}")
        if text and not text.endswith("\n"):
            text += "\n"
        return text


@contextmanager
def open_text(path: Path, read: ReadOptions) -> Iterator[TextFile]:
    opener = gzip.open if _gzipped(path) else open
    encoding = "utf-8-sig" if read.encoding == "utf-8" else read.encoding  # skips a BOM
    try:
        with opener(path, "rt", encoding=encoding) as stream:
            yield TextFile(path, stream)
    except UnicodeError:
        raise DataError(f"{path} is not {read.encoding} text. {_ADVICE}") from None
    except (OSError, EOFError, zlib.error) as error:
        cause = getattr(error, "strerror", None) or error
        raise DataError(f"Cannot read {path}: {cause}.") from None


def text_size(path: Path) -> int:
    """Bytes of text, estimated for a gzipped file."""
    size = path.stat().st_size
    return _GZIP_RATIO * size if _gzipped(path) else size


def _gzipped(path: Path) -> bool:
    return path.suffix.lower() == ".gz"
