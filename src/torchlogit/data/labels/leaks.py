"""Columns that give the target away.

Rows are sorted by one column. If neighbours then hardly ever differ in class, that column alone
predicts it. This is the runs test of Wald and Wolfowitz (1940), on a sample of each class.
"""

from collections.abc import Iterator
from itertools import compress

import numpy as np
import polars as pl

from torchlogit.data.columns.field import Field
from torchlogit.data.labels.labelled import LabelledData
from torchlogit.data.sources.table import Table, distinct

_MOST_LABELS = 20  # of a multi-label target, as each costs a sample of its own
_SAMPLE_CELLS = 2**17
_FEWEST_ROWS, _MOST_ROWS = 200, 2000  # of the sample
_NEARLY_PERFECT = 0.14  # of the changes of class that chance would give: about 3% of rows wrong
_MARGIN = 3  # standard deviations, so that a few lucky rows raise no alarm
_LEAST_EXPECTED = 8  # changes; where chance gives fewer, it can give none
_ROWS_PER_LEVEL = 5  # with about a level for each row, any column would predict the target


def find_leaks(table: Table, fields: list[Field], data: LabelledData) -> list[str]:
    """`table` is the data's typed source. Each label of a multi-label target is looked at alone."""
    if data.soft:
        return []
    outcomes = data.targets.T[:_MOST_LABELS] if data.multilabel else [data.targets]
    leaks = {name for each in outcomes for name in _leaks(table, fields, each, data)}
    return [field.name for field in fields if field.name in leaks]


def _leaks(table: Table, fields: list[Field], targets: np.ndarray, data: LabelledData) -> set[str]:
    numbers = [field.name for field in fields if field.kind in ("number", "date")]
    categories = [field.name for field in fields if field.kind == "category"]
    if not numbers and not categories:
        return set()
    size = min(_MOST_ROWS, max(_FEWEST_ROWS, _SAMPLE_CELLS // len(numbers + categories)))
    ids, frame = _rows(table, _sample(targets, data.active, size, spread=not table.streamed))
    # Shuffled, because rows with equal values keep their order, which may be that of the classes.
    order = np.random.default_rng(0).permutation(len(ids))
    labels = targets[ids[order]]
    units = ids[order] if data.units.groups is None else data.units.groups[ids[order]]
    shares = np.bincount(labels) / len(labels)
    chance = 1 - np.square(shares).sum()  # that two rows differ in class

    cells = dict(zip(frame.columns, frame.get_columns(), strict=True))
    leaks: set[str] = set()
    if numbers:
        values = np.stack([cells[name].to_numpy() for name in numbers])[:, order]
        by_value = values.argsort(1, kind="stable")
        pairs = _differ(units[by_value])  # as rows of one group are alike in any case
        changes = np.count_nonzero(pairs & _differ(labels[by_value]), axis=1)
        expected = chance * (1 + np.count_nonzero(pairs, axis=1))
        needed = np.count_nonzero(shares) - 1  # even a perfect column changes between classes
        leaks.update(compress(numbers, _are_few(changes - needed, expected - needed)))
    if categories:
        codes = np.stack([distinct(cells[name].alias("cells"))[1] for name in categories])[:, order]
        leaks.update(compress(categories, _levels_predict(codes, labels, units, chance)))
    return leaks


def _levels_predict(
    codes: np.ndarray, labels: np.ndarray, units: np.ndarray, chance: float
) -> np.ndarray:
    """For each row of `codes`. Only neighbours with the same level are compared."""
    by_level = codes.argsort(1, kind="stable")
    same_level = ~_differ(np.take_along_axis(codes, by_level, 1))
    pairs = same_level & _differ(units[by_level])
    changes = np.count_nonzero(pairs & _differ(labels[by_level]), axis=1)
    levels = len(labels) - np.count_nonzero(same_level, axis=1)
    enough_rows = _ROWS_PER_LEVEL * levels <= len(labels)
    return enough_rows & _are_few(changes, chance * np.count_nonzero(pairs, axis=1))


def _differ(ranked: np.ndarray) -> np.ndarray:
    """Say of each pair of neighbours whether they differ."""
    return ranked[:, 1:] != ranked[:, :-1]


def _are_few(changes: np.ndarray, expected: np.ndarray | float) -> np.ndarray:
    at_most = changes + _MARGIN * np.sqrt(changes.clip(0))
    return (at_most <= _NEARLY_PERFECT * expected) & (expected >= _LEAST_EXPECTED)


def _sample(
    targets: np.ndarray, active: np.ndarray | None, size: int, *, spread: bool
) -> np.ndarray:
    """As many rows of each class: from all over if `spread`, or else the first, to read less."""
    classes = int(targets.max()) + 1
    each = max(_ROWS_PER_LEVEL, size // classes)
    parts = []
    found = np.zeros(classes, np.int64)
    for rows in _stretches(len(targets), active, whole=spread):
        rows = rows[targets[rows].argsort(kind="stable")]
        sizes = np.bincount(targets[rows], minlength=classes)
        for label, members in enumerate(np.split(rows, sizes.cumsum()[:-1])):
            wanted = min(len(members), each - found[label])
            parts.append(members[np.arange(wanted) * len(members) // max(1, wanted)])
            found[label] += wanted
        if (found == each).all():
            break
    return np.sort(np.concatenate(parts))


def _stretches(rows: int, active: np.ndarray | None, *, whole: bool) -> Iterator[np.ndarray]:
    step = rows if whole else _SAMPLE_CELLS
    for start in range(0, rows, step):
        ids = np.arange(start, min(rows, start + step))
        yield ids if active is None else ids[active[ids]]


def _rows(table: Table, wanted: np.ndarray) -> tuple[np.ndarray, pl.DataFrame]:
    """These rows, from all ranks, with their indices."""
    own = []
    for ids, block in table.located():
        start, stop = wanted.searchsorted([ids[0], ids[-1] + 1])
        if stop > start:
            whole = stop - start == len(ids)
            frame = block.frame if whole else block.frame[wanted[start:stop] - ids[0]]
            own.append((wanted[start:stop], frame))
        if stop == len(wanted):
            break
    parts = [part for rank in table.ranks.gather(own) for part in rank]
    parts.sort(key=lambda part: part[0][0])
    frames = [frame for _, frame in parts]
    return np.concatenate([ids for ids, _ in parts]), pl.concat(frames, how="vertical_relaxed")
