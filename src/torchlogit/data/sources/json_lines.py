"""JSON Lines as a table: an object on each line, whose keys are the columns."""

import json
import re
from collections.abc import Iterator

import numpy as np
import polars as pl

from torchlogit.data.sources.data_file import DataFile
from torchlogit.data.sources.table import STREAM_BYTES, Block, Table, check_width, unique_names
from torchlogit.data.sources.text_files import open_text
from torchlogit.errors import DataError
from torchlogit.options.groups import ReadOptions
from torchlogit.runtime.ranks import Ranks

_BLOCK_CHARACTERS = 2**22  # small, as a block has a cell for every key in every row
_STRING_OR_NAN = re.compile(r'("(?:[^"\\\n]|\\.)*+"?)|NaN')


def read_json_lines(file: DataFile, read: ReadOptions, ranks: Ranks) -> Table:
    """A line that lacks a key has no value for it."""
    large = file.size > STREAM_BYTES
    streamed = large if read.stream is None else read.stream
    columns: dict[str, None] = {}
    kept = []
    for block in _blocks(file, read):  # any line may bring a new key
        columns |= dict.fromkeys(block.frame.columns)
        check_width(file.name, len(columns))
        if not streamed:
            kept.append(block)
    if not columns:
        raise DataError(f"{file.name} is empty.")
    keys = dict(zip(unique_names(list(columns)), columns, strict=True))

    def load() -> Iterator[Block]:
        for block in _blocks(file, read) if streamed else kept:
            if block.index % ranks.size == ranks.rank:
                empty = pl.Series([None] * block.frame.height)
                cells = {
                    name: block.frame.get_column(key, default=empty) for name, key in keys.items()
                }
                yield Block(pl.DataFrame(cells), block.index, block.source, block.numbers)

    return Table(file.name, list(keys), load, read, streamed, ranks)


def _blocks(file: DataFile, read: ReadOptions) -> Iterator[Block]:
    first_line = 1
    with open_text(file, read) as text:
        for index, piece in enumerate(iter(lambda: text.piece(_BLOCK_CHARACTERS), "")):
            lines = {
                at: line for at, line in enumerate(piece.split("\n"), first_line) if line.strip()
            }
            first_line += piece.count("\n")
            if lines:
                yield Block(_parse(lines, file.name), index, file.name, np.array([*lines]))


def _parse(lines: dict[int, str], source: str) -> pl.DataFrame:
    text = "\n".join(lines.values())
    if "NaN" in text:  # which is not JSON, but is how Python writes a missing number
        text = _STRING_OR_NAN.sub(lambda match: match[1] or "null", text)
    try:
        frame = pl.read_ndjson(text.encode(), infer_schema_length=None)
    except (pl.exceptions.PolarsError, pl.exceptions.PanicException) as error:
        cause = str(error).partition("\n")[0]
    else:
        if frame.height == len(lines):
            return frame
        cause = "some lines hold no values"
    for number, line in lines.items():  # polars does not say where
        if fault := _fault(line):
            raise DataError(f"{source}, line {number} is not a JSON object: {fault}.")
    raise DataError(
        f"{source} cannot be read as JSON Lines. A key may hold values of different types, such "
        f"as true and 1, after line {min(lines)} ({cause})."
    )


def _fault(line: str) -> str | None:
    def refuse(constant: str) -> None:
        if constant != "NaN":
            raise ValueError(f"JSON has no {constant}")

    try:
        value = json.loads(line, parse_constant=refuse)
    except (ValueError, RecursionError) as error:
        return str(getattr(error, "msg", error))
    return None if isinstance(value, dict) else 'each line must look like {"column": value}'
