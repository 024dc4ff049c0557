"""Writing files so that a reader sees the old content or the new, never a part."""

import os
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from torchlogit.errors import TorchlogitError

PathLike = str | os.PathLike[str]


def expanded(path: PathLike) -> Path:
    """With ~ as the home folder, which a config or a quoted argument leaves as it is."""
    return Path(os.path.expanduser(path))  # noqa: PTH111, which raises for an unknown ~name


def resolved(path: PathLike) -> Path:
    return Path(os.path.realpath(expanded(path)))


@contextmanager
def replacing(path: PathLike) -> Iterator[BinaryIO]:
    """Write to a temporary sibling that takes the name `path` once it is whole and on disk."""
    path = expanded(path)
    try:
        if path.is_char_device() or path.is_fifo():  # such as /dev/null
            with path.open("wb") as file:
                yield file
            return
        target = resolved(path)  # write through a symlink, not over it
        partial = target.with_name(f".{uuid.uuid4().hex}.partial")
        try:
            with partial.open("xb") as file:
                if target.is_file():
                    partial.chmod(target.stat().st_mode)
                yield file
                file.flush()
                os.fsync(file.fileno())
            partial.replace(target)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise TorchlogitError(f"Cannot write {path}: {error.strerror or error}.") from error


def write(path: PathLike, content: bytes | str) -> None:
    with replacing(path) as file:
        file.write(content.encode() if isinstance(content, str) else content)


@contextmanager
def in_temporary_folder(what: str) -> Iterator[None]:
    """Around work on a temporary file, so that a full disk is an error that says what to do."""
    try:
        yield
    except OSError as error:
        raise TorchlogitError(
            f"Cannot keep {what} in {tempfile.gettempdir()}: {error.strerror}. "
            "Set TMPDIR to a folder with room for them."
        ) from error
