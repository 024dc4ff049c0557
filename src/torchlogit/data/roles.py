"""Reading the table columns that are not features: labels, weights and groups."""

from typing import Any

import numpy as np
import polars as pl

from torchlogit.data import labels
from torchlogit.data.labels import Coded
from torchlogit.errors import DataError, quote
from torchlogit.features import spelling
from torchlogit.sources.cells import key
from torchlogit.sources.table import Block, Table, distinct


def read_roles(
    table: Table, target: list[str], named: dict[str, str], relabel: dict[Any, Any] | None
) -> tuple[dict[Any, Coded], dict[str, Any]]:
    """In one pass: the labels by column, and the vector for each role in `named`."""

    def where(column: str) -> str:
        return f"{table.name}, column {quote(column)}"

    def extract(block: Block) -> list[Any]:
        found = [_coded(block, column) for column in target]
        for column, coded in zip(target, found, strict=True):
            labels.check_distinct(len(coded.values), where(column))
        return found + [
            _weights(block, column, table) if role == "sample_weight" else _coded(block, column)
            for role, column in named.items()
        ]

    parts = iter(zip(*table.collect(extract), strict=True))
    columns: dict[Any, Coded] = {}
    for column, blocks in zip(target, parts, strict=False):
        coded = labels.renamed(Coded.joined(blocks), relabel, table.read.case_sensitive)
        if any(isinstance(value, str) for value in coded.values):
            text = coded.recoded([value if value is None else str(value) for value in coded.values])
            coded = labels.from_text(text, where(column), table.read.case_sensitive, table.typed)
        columns[column] = coded
    values: dict[str, Any] = {}
    for role, blocks in zip(named, parts, strict=False):
        if role == "sample_weight":
            values[role] = np.concatenate(blocks)
        else:
            coded = Coded.joined(blocks)
            values[role] = coded.recoded([key(v, table.read.case_sensitive) for v in coded.values])
    return columns, values


def _coded(block: Block, column: str) -> Coded:
    cells = block.cells(column)
    typed = cells.dtype.is_integer() or cells.dtype.is_float() or cells.dtype == pl.Boolean
    return Coded.joined([Coded(*distinct(cells if typed else spelling.as_text(block, column)))])


def _weights(block: Block, column: str, table: Table) -> np.ndarray:
    weights = spelling.parse(block, column, "number", None, table.read).fill_null(-1).to_numpy()
    if (weights < 0).any():
        place = block.place(int((weights < 0).argmax()), column)
        raise DataError(f"{place}: the weight is missing or negative; it must be 0 or more.")
    return weights.astype(np.float64)
