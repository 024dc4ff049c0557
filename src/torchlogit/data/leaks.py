"""Columns that give the target away."""

import numpy as np
import polars as pl

from torchlogit.features.schema import Field
from torchlogit.sources.table import Table


def find_leaks(
    table: Table, fields: list[Field], targets: np.ndarray, active: np.ndarray | None
) -> list[str]:
    """The columns that alone predict every row's class."""
    kinds = {f.name: f.kind for f in fields if f.kind in ("number", "date", "category")}
    seen: dict[str, list[pl.DataFrame]] = {name: [] for name in kinds}
    for ids, block in table.located(active):
        # A thin sample clears nearly every column, so most tables are never read in full.
        for step in (1 + len(ids) // 500, 1):
            labels = targets[ids[::step]]
            for name in list(seen):
                cells = pl.DataFrame(
                    {"cell": block.cells(name).gather_every(step), "label": labels}
                )
                seen[name] = [_summary([*seen[name], cells], kinds[name])]
                if not _separates(seen[name][0], kinds[name]):
                    del seen[name]
        if not seen:
            break
    gathered = table.ranks.gather(seen)
    rows = len(targets) if active is None else active.sum()
    leaks = []
    for name in (name for name in kinds if all(name in rank for rank in gathered)):
        summary = _summary([part for rank in gathered for part in rank[name]], kinds[name])
        # With about a level for each row, any column would pass.
        telling = summary["label"].n_unique() > 1 and 5 * len(summary) <= rows
        leaks += [name] * bool(telling and _separates(summary, kinds[name]))
    return leaks


def _summary(parts: list[pl.DataFrame], kind: str) -> pl.DataFrame:
    """The (cell, label) pairs that matter: all distinct ones, or each class's extremes."""
    pairs = pl.concat(parts, how="vertical_relaxed")
    if kind != "category":
        cell = pl.col("cell")
        extreme = (cell == cell.min().over("label")) | (cell == cell.max().over("label"))
        pairs = pairs.filter(extreme | cell.is_null())
    return pairs.unique()


def _separates(summary: pl.DataFrame, kind: str) -> bool:
    if summary["cell"].n_unique() < len(summary):
        return False
    ordered = summary.drop_nulls().sort("cell")["label"]
    return kind == "category" or len(ordered.rle()) == ordered.n_unique()
