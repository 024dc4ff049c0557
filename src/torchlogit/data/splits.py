"""Stratified holdouts and folds, which never divide a group."""

from collections.abc import Callable

import numpy as np

from torchlogit.data.labelled import LabelledData
from torchlogit.errors import DataError, DataWarning, count, quote, warn

_LEFT_OUT = 255
_STREAMS = {"folds": 0, "holdout": 7, "validation": 10}  # so that one seed gives unrelated splits


def hold_out(
    data: LabelledData, fraction: float, seed: int, option: str
) -> tuple[LabelledData, LabelledData]:
    """The rest, and about `fraction` of the rows: the latest, or else that much of each class.

    A class of one row stays with the rest.
    """

    def parts(before: int, size: int) -> np.ndarray:
        held = round(fraction * (before + size)) - round(fraction * before)
        held = min(size - 1, max(held, round(fraction * size) > 0))
        return np.repeat(np.array([1, 0], np.uint8), [held, size - held])

    if data.times is None:
        held = _deal(data, parts, np.random.default_rng([seed, _STREAMS[option]])) == 1
    else:
        held = _latest(data, data.times, fraction)
    if not held.any():
        raise DataError(
            f"{data.name} has too few rows, groups or times to set {fraction:.0%} aside. "
            f"Change {option}" + (" or set it to 0." if option != "validation" else ".")
        )
    rest = data.subset(~held)
    if data.times is not None and data.groups is not None:
        rest = _apart_from(rest, data.groups, held)
    require_every_class(rest, f"outside the {option} rows")
    return rest, data.subset(held)


def folds(data: LabelledData, number: int, seed: int) -> list[tuple[LabelledData, LabelledData]]:
    """For each fold, the rows to train on and the rows to score."""
    totals = data.class_rows()
    rarest = totals.min(0) if data.multilabel else totals
    if (rows := int(rarest.min())) < number:
        fewer = f"Set folds to {rows}, give" if rows > 1 else "Give"
        raise DataError(
            f"{quote(data.classes[int(rarest.argmin())])} is too rare for {number}-fold "
            f"cross-validation: it has {count(rows, 'row')}. {fewer} validation rows, or merge it "
            "with another class."
        )

    def parts(before: int, size: int) -> np.ndarray:
        cycle = np.roll(np.arange(number, dtype=np.uint8), -before)
        return np.tile(cycle, size // number + 1)[:size]

    dealt = _deal(data, parts, np.random.default_rng([seed, _STREAMS["folds"]]))
    pairs = [(data.subset(dealt != fold), data.subset(dealt == fold)) for fold in range(number)]
    for rest, held in pairs:
        if not held.size:
            raise DataError(f"{data.name} has fewer groups than the {number} folds. Lower folds.")
        require_every_class(rest, "outside one fold")
    return pairs


def require_every_class(data: LabelledData, place: str) -> None:
    totals = data.class_totals()
    rarest = totals.min(0) if data.multilabel else totals
    if not rarest.all():
        label = quote(data.classes[int(rarest.argmin())])
        fault = f"the label {label} never varies" if data.multilabel else f"no row is {label}"
        raise DataError(f"{data.name}: {fault} {place}, so it cannot be learnt.")


def _latest(data: LabelledData, times: np.ndarray, fraction: float) -> np.ndarray:
    """Rows of one time stay together."""
    active = data.mask
    moments, sizes = np.unique(times[active], return_counts=True)
    later = 1 - sizes.cumsum()[:-1] / sizes.sum()  # the share of the rows after each moment
    last_kept = np.abs(later - fraction).argmin() if len(later) else 0
    return active & (times > moments[last_kept])


def _apart_from(rest: LabelledData, groups: np.ndarray, held: np.ndarray) -> LabelledData:
    """Without the earlier rows of held groups, which may neither train nor count as the latest."""
    apart = rest.subset(~np.isin(groups, groups[held]))
    if not apart.size:
        raise DataError(
            f"{rest.name}: every group has some of the latest rows, so none is left to train on. "
            "To score the future of known groups, leave groups out."
        )
    if left_out := rest.size - apart.size:
        warn(DataWarning, f"{rest.name}: left out {count(left_out, 'earlier row')} of held groups.")
    return apart


def _deal(
    data: LabelledData, parts: Callable[[int, int], np.ndarray], random: np.random.Generator
) -> np.ndarray:
    """A part number for each row: `parts(dealt so far, size)`, shuffled within each stratum."""
    strata, last = _strata(data)
    if data.groups is not None:  # a group counts as its rarest class
        rows, strata = strata, np.full(int(data.groups.max()) + 1, last, strata.dtype)
        np.minimum.at(strata, data.groups, rows)
    dealt, before = np.full(len(strata), _LEFT_OUT, np.uint8), 0
    for stratum in range(last):
        members = strata == stratum
        if size := int(np.count_nonzero(members)):
            dealt[members] = random.permuted(parts(before, size))
            before += size
    return dealt if data.groups is None else dealt[data.groups]


def _strata(data: LabelledData) -> tuple[np.ndarray, int]:
    """Each row's class, or rarest label, ranked from the rarest; and the value of inactive rows."""
    totals, last = data.class_totals(weighted=False), len(data.classes) + 1
    order = np.argsort(totals[1] if data.multilabel else totals, kind="stable")
    ranks = np.argsort(order).astype(np.min_scalar_type(last))
    if data.multilabel:
        strata = np.where(data.likeliest(), ranks, last - 1).min(1)
    else:
        strata = ranks[data.likeliest()]
    if data.active is not None:
        strata[~data.active] = last
    return strata, last
