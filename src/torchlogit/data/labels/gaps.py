"""Rows with a missing feature: kept to be filled in, left out, or refused."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from torchlogit.data.columns.field import Field
from torchlogit.data.features.terms.vector import as_matrix
from torchlogit.data.labels import splits
from torchlogit.data.labels.labelled import LabelledData
from torchlogit.data.sources.cells import is_missing_mark, key
from torchlogit.data.sources.table import Block, Table, distinct
from torchlogit.errors import DataError, DataWarning, count, quote, warn

_COLUMNS_SHOWN = 5


def handled(data: LabelledData, table: Table, rule: str) -> LabelledData:
    """`table` is the data's typed source, and `rule` the value of the option `missing`."""
    if rule == "mean":
        return data
    incomplete, columns = _find(data, table)
    if not columns:
        return data
    advice = 'To fill the gaps instead, set missing to "mean".'
    if rule == "error":
        column, row = min(columns.items(), key=lambda item: item[1].first)
        raise DataError(f"{table.place(row.first, column)} is missing. {advice}")

    worst = sorted(columns, key=lambda column: -columns[column].rows)[:_COLUMNS_SHOWN]
    where = ", ".join(f"{columns[column].rows:,} in {quote(column)}" for column in worst)
    complete = data.subset(~incomplete)
    if not complete.size:
        raise DataError(
            f"{table.name}: every row has a missing value ({where}). "
            f"List some columns in ignore. {advice}"
        )
    splits.require_every_class(complete, f"among those with no missing value ({where})")
    warn(
        DataWarning,
        f"{table.name}: left out {data.size - complete.size:,} of {count(data.size, 'row')} for a "
        f"missing value ({where}). {advice}",
    )
    total = data.total_weight
    shares = {name: gaps.weight / total for name, gaps in columns.items()}
    return replace(complete, blank_shares=shares)


class _Gaps(NamedTuple):
    """Of one column."""

    rows: int
    first: int
    weight: float


def _find(data: LabelledData, table: Table) -> tuple[np.ndarray, dict[str, _Gaps]]:
    """The active rows that lack a value, and the columns that they lack it in."""
    own: list[tuple[str, _Gaps]] = []
    own_rows = [np.zeros(0, np.int64)]
    for ids, block in table.located(data.active):
        lacking = np.zeros(len(ids), bool)
        for field in data.fields:
            missing = _missing(block, field, table)
            if missing is not None and missing.any():
                lacking |= missing
                rows = ids[missing]
                weight = len(rows) if data.weights is None else float(data.weights[rows].sum())
                own.append((field.name, _Gaps(len(rows), int(rows[0]), weight)))
        own_rows.append(ids[lacking])

    incomplete = np.zeros(len(data.targets), bool)
    columns: dict[str, _Gaps] = {}
    for found, rows in table.ranks.gather((own, np.concatenate(own_rows))):
        incomplete[rows] = True
        for name, (size, first, weight) in found:
            old = columns.get(name, _Gaps(0, first, 0))
            columns[name] = _Gaps(old.rows + size, min(old.first, first), old.weight + weight)
    return incomplete, columns


def _missing(block: Block, field: Field, table: Table) -> np.ndarray | None:
    """None for text and tags, where nothing is a value like any other."""
    if field.kind in ("number", "date"):
        return np.isnan(block.numbers_in(field.name))
    if field.kind == "vector":
        numbers = as_matrix(block, field.name)
        return np.isnan(numbers).any(1) | (not numbers.size)
    if field.kind != "category":
        return None
    values, codes = block.derived(field.name, distinct)
    keys = [key(value) for value in values]
    return np.array([each is None if table.typed else is_missing_mark(each) for each in keys])[
        codes
    ]
