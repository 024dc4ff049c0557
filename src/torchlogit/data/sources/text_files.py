"""Opening a text file, and reading it in pieces of whole lines, in a stated encoding."""

import codecs
import io
import itertools
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import IO

import webencodings

from torchlogit import limits
from torchlogit.data.sources.data_file import DataFile
from torchlogit.errors import DataError
from torchlogit.options.groups import ReadOptions

_ADVICE = "Set read.encoding: Windows programs often save cp1252 or utf-16."
_MARK_BYTES = 3  # of the longest byte-order mark
_MARKED = {"utf-8": "utf-8-sig", "utf-16le": "utf-16", "utf-16be": "utf-16"}


@dataclass(frozen=True)
class TextFile:
    name: str
    stream: IO[str]
    first_lines: deque[str] = field(default_factory=deque)  # which have been read already

    def lines(self) -> Iterator[str]:
        return iter(lambda: self.piece(0), "")

    def piece(self, size: int) -> str:
        """About `size` characters, up to the end of a line. Empty at the end of the file."""
        if self.first_lines and not size:
            return self.first_lines.popleft()
        text = "".join(self.first_lines) + self.stream.read(size)
        self.first_lines.clear()
        rest = self.stream.readline(limits.LINE_CHARACTERS)
        if len(rest) == limits.LINE_CHARACTERS:
            raise DataError(
                f"{self.name} has a line over the limit of {limits.LINE_CHARACTERS:,} characters."
            )
        text += rest
        if "\0" in text:
            raise DataError(f"{self.name} holds NUL characters, so it is not plain text. {_ADVICE}")
        if text and not text.endswith("\n"):
            text += "\n"
        return text


@contextmanager
def open_text(file: DataFile, read: ReadOptions) -> Iterator[TextFile]:
    with file.open() as stream:
        encoding = _encoding(stream.read(_MARK_BYTES), read.encoding)
    try:
        with file.open() as stream, io.TextIOWrapper(stream, encoding) as text:
            # A skipped line becomes an empty one, so that the others keep their numbers.
            skipped = set(read.skip or ())
            lines = itertools.islice(TextFile(file.name, text).lines(), max(skipped, default=0))
            first = deque("\n" if at in skipped else line for at, line in enumerate(lines, 1))
            yield TextFile(file.name, text, first)
    except UnicodeError:
        raise DataError(f"{file.name} is not {encoding} text. {_ADVICE}") from None


def _encoding(start: bytes, stated: str) -> str:
    """A byte-order mark overrides the stated encoding. The codec that is named skips it."""
    if stated.startswith("utf-32"):  # which the web's rules would take for UTF-16
        return stated
    unmarked = webencodings.Encoding(stated, codecs.lookup(stated))
    found = webencodings.decode(start, unmarked, errors="ignore")[1]
    return stated if found is unmarked else _MARKED[found.name]
