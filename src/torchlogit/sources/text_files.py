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


@dataclass(frozen=True)
class TextFile:
    path: Path
    stream: IO[str]

    def lines(self) -> Iterator[str]:
        return iter(lambda: self.piece(0), "")

    def piece(self, size: int) -> str:
        """About `size` characters, up to the end of a line. Empty at the end of the file."""
        text, rest = self.stream.read(size), self.stream.readline(limits.LINE_CHARACTERS)
        if len(rest) == limits.LINE_CHARACTERS:
            raise DataError(
                f"{self.path} has a line over the limit of {limits.LINE_CHARACTERS:,} characters."
            )
        text += rest
        if "\0" in text:
            raise DataError(f"{self.path} holds NUL characters, so it is not plain text. {_ADVICE}")
        return text if not text or text.endswith("\n") else text + "\n"


@contextmanager
def open_text(path: Path, read: ReadOptions) -> Iterator[TextFile]:
    opener = gzip.open if _gzipped(path) else open
    encoding = "utf-8-sig" if read.encoding == "utf-8" else read.encoding
    try:
        with opener(path, "rt", encoding=encoding) as stream:
            yield TextFile(path, stream)
    except UnicodeError:
        raise DataError(f"{path} is not {read.encoding} text. {_ADVICE}") from None
    except (OSError, EOFError, zlib.error) as error:
        raise DataError(f"Cannot read {path}: {getattr(error, 'strerror', 0) or error}.") from None


def text_size(path: Path) -> int:
    """Bytes of text, estimated for a gzipped file."""
    return path.stat().st_size * (5 if _gzipped(path) else 1)


def _gzipped(path: Path) -> bool:
    return path.suffix.lower() == ".gz"
