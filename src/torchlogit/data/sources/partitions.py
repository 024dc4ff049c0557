"""A folder of Parquet files, and the columns that their paths hold."""

import re
from collections.abc import Sequence
from pathlib import Path
from urllib.parse import unquote

import polars as pl

from torchlogit.data.sources.cells import whole_number
from torchlogit.data.sources.formats import is_parquet
from torchlogit.errors import DataError

_MAGIC = b"PAR1"
_NULL = "__HIVE_DEFAULT_PARTITION__"
# These formats keep deleted and replaced rows in the folder, and list the live files elsewhere.
_VERSIONED = {
    "_delta_log": "a Delta table. Read it with polars.read_delta",
    "metadata/*.metadata.json": "an Iceberg table. Read it with polars.scan_iceberg",
    ".hoodie": "a Hudi table. Read it with a library for Hudi",
}


def parquet_files(folder: Path) -> list[Path]:
    """Spark and its kin leave files that start with a dot or an underscore, and are not data."""
    found = (
        file
        for file in folder.rglob("*")
        if file.is_file() and not any(_is_hidden(part) for part in file.relative_to(folder).parts)
    )
    return sorted(filter(_holds_parquet, found), key=_as_numbered)


def refuse_versioned(folder: Path) -> None:
    for pattern, advice in _VERSIONED.items():
        if any(folder.rglob(pattern)):
            raise DataError(
                f"{folder} holds {advice} and pass the frame: its files may include deleted rows."
            )


def partition_columns(files: Sequence[Path], folder: Path) -> list[dict[str, pl.Expr]]:
    """For each file, the columns that a path such as label=spam/part-0.parquet holds."""
    texts = [_texts(file.relative_to(folder)) for file in files]
    columns: list[dict[str, pl.Expr]] = [{} for _ in files]
    for name in dict.fromkeys(name for own in texts for name in own):
        values = _typed([own.get(name) for own in texts])
        for at, own in enumerate(texts):
            if name in own:
                columns[at][name] = pl.lit(values[at], values.dtype)
    return columns


def _holds_parquet(file: Path) -> bool:
    """Hive's files have no suffix."""
    if is_parquet(file.suffix):
        return True
    try:
        with file.open("rb") as stream:
            return stream.read(len(_MAGIC)) == _MAGIC
    except OSError as error:
        raise DataError(f"Cannot read {file}: {error.strerror}.") from None


def _as_numbered(file: Path) -> list[list[str | int]]:
    """So that part.2 comes before part.10."""
    pieces = (enumerate(re.split("([0-9]+)", part)) for part in file.parts)
    return [[int(piece) if at % 2 else piece for at, piece in each] for each in pieces]


def _is_hidden(name: str) -> bool:
    return name[0] in "._" and "=" not in name  # a partition's column may start so


def _texts(path: Path) -> dict[str, str | None]:
    pairs = [name.split("=", 1) for name in path.parts[:-1] if "=" in name]
    return {unquote(name): None if value == _NULL else unquote(value) for name, value in pairs}


def _typed(texts: list[str | None]) -> pl.Series:
    """Whole numbers if all are, or booleans, or else text."""
    present = {text for text in texts if text is not None}
    if all(str(whole_number(text)) == text for text in present):
        return pl.Series([text and int(text) for text in texts], dtype=pl.Int64)
    if {text.lower() for text in present} <= {"true", "false"}:
        return pl.Series([text and text.lower() == "true" for text in texts], dtype=pl.Boolean)
    return pl.Series(texts, dtype=pl.String)
