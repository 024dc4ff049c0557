"""A folder of Parquet files, and the columns that their paths hold."""

from collections.abc import Sequence
from pathlib import Path
from urllib.parse import unquote

import polars as pl

from torchlogit.errors import DataError
from torchlogit.sources.cells import whole_number
from torchlogit.sources.formats import is_parquet

_NULL = "__HIVE_DEFAULT_PARTITION__"
# These formats keep deleted and replaced rows in the folder, and list the live files elsewhere.
_VERSIONED = {
    "_delta_log": "a Delta table. Read it with polars.read_delta",
    "metadata/*.metadata.json": "an Iceberg table. Read it with polars.scan_iceberg",
    ".hoodie": "a Hudi table. Read it with a library for Hudi",
}


def parquet_files(folder: Path) -> list[Path]:
    """Spark and its kin leave files that start with a dot or an underscore, and are not data."""
    return sorted(
        file
        for file in folder.rglob("*")
        if is_parquet(file.suffix) and file.is_file()
        if not any(_is_hidden(part) for part in file.relative_to(folder).parts)
    )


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
