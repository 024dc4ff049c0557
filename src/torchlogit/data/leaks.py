"""Columns that give the target away."""

from itertools import groupby

import numpy as np
import polars as pl

from torchlogit.features.field import Field
from torchlogit.sources.table import Table

_SAMPLE_ROWS = 500  # of a block: so few clear nearly every column, and spare a full pass
_ROWS_PER_VALUE = 5  # with about a level for each row, any column would predict the target


def find_leaks(
    table: Table, fields: list[Field], targets: np.ndarray, active: np.ndarray | None
) -> list[str]:
    """The columns that alone predict every row's class."""
    candidates = [field for field in fields if field.kind in ("number", "date", "category")]
    suspects_by_rank = table.ranks.gather(_suspects(table, candidates, targets, active))
    rows = len(targets) if active is None else active.sum()
    leaks = []
    for field in candidates:
        if any(field not in suspects for suspects in suspects_by_rank):
            continue
        summary = _summary([part for each in suspects_by_rank for part in each[field]], field)
        several_classes = summary["label"].n_unique() > 1
        enough_rows = _ROWS_PER_VALUE * len(summary) <= rows
        if several_classes and enough_rows and _separates(summary, field):
            leaks.append(field.name)
    return leaks


def _suspects(
    table: Table, fields: list[Field], targets: np.ndarray, active: np.ndarray | None
) -> dict[Field, list[pl.DataFrame]]:
    """The fields that separate this rank's rows, each with its summary if the rank has rows."""
    suspects: dict[Field, list[pl.DataFrame]] = {field: [] for field in fields}
    for ids, block in table.located(active):
        step = 1 + len(ids) // _SAMPLE_ROWS
        sample, sampled_labels = block.frame.gather_every(step), targets[ids[::step]].tolist()
        for field in list(suspects):
            parts = suspects.pop(field)
            if _is_cleared(sample.get_column(field.name).to_list(), sampled_labels, field):
                continue
            pairs = pl.DataFrame({"cell": block.cells(field.name), "label": targets[ids]})
            summary = _summary([*parts, pairs], field)
            if _separates(summary, field):
                suspects[field] = [summary]
        if not suspects:
            break
    return suspects


def _is_cleared(cells: list[float | str | None], labels: list[int], field: Field) -> bool:
    """Whether a few rows are enough to show that a column does not separate the classes."""
    pairs = set(zip(cells, labels, strict=True))
    if len(pairs) > len(set(cells)):
        return True
    if field.kind == "category":
        return False
    in_order = [label for _, label in sorted(pair for pair in pairs if pair[0] is not None)]
    return len(list(groupby(in_order))) > len(set(in_order))


def _summary(parts: list[pl.DataFrame], field: Field) -> pl.DataFrame:
    """The (cell, label) pairs that matter: all distinct ones, or each class's extremes."""
    pairs = pl.concat(parts, how="vertical_relaxed")
    if field.kind != "category":
        cell = pl.col("cell")
        extreme = (cell == cell.min().over("label")) | (cell == cell.max().over("label"))
        pairs = pairs.filter(extreme | cell.is_null())
    return pairs.unique()


def _separates(summary: pl.DataFrame, field: Field) -> bool:
    """Whether each value has one class and, for numbers, the classes' ranges do not overlap."""
    if summary["cell"].n_unique() < len(summary):
        return False
    if field.kind == "category":
        return True
    labels = summary.drop_nulls().sort("cell")["label"]
    return len(labels.rle()) == labels.n_unique()
