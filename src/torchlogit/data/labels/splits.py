"""Holdouts and folds: stratified or in order of time, and never dividing a sampling unit."""

from collections.abc import Callable
from dataclasses import replace
from itertools import pairwise

import numpy as np

from torchlogit.data.labels.labelled import LabelledData
from torchlogit.data.labels.units import count_units
from torchlogit.errors import DataError, DataWarning, count, quote, warn
from torchlogit.options.keywords import Label

_LEFT_OUT = 255
_NO_EARLIER_GROUP = (
    "every group has some of the latest rows, so none is left to train on. To score the future of "
    "known groups, leave groups and cluster out."
)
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

    times = data.units.times
    if times is None:
        held = _deal(data, parts, np.random.default_rng([seed, _STREAMS[option]])) == 1
    else:
        held = _latest(data, times, fraction)
    if not held.any():
        raise DataError(
            f"{data.name} has too few rows, groups or times to set {fraction:.0%} aside. "
            f"Change {option}" + (" or set it to 0." if option != "validation" else ".")
        )
    rest = data.subset(~held)
    if times is not None:
        rest = _apart_from(rest, held)
        if not rest.size:
            raise DataError(f"{data.name}: {_NO_EARLIER_GROUP}")
        if left_out := data.size - np.count_nonzero(held) - rest.size:
            rows = count(int(left_out), "earlier row")
            warn(DataWarning, f"{data.name}: left out {rows} of held groups.")
    require_every_class(rest, f"outside the {option} rows")
    return rest, _set_aside(data, held)


def most_folds(data: LabelledData) -> int:
    """Return how many folds the rarest class and the number of units allow."""
    groups = data.units.groups
    most = data.size if groups is None else count_units(groups[data.index])
    return most if data.units.times is not None else min(most, _rarest(data, data.class_rows())[1])


def folds(data: LabelledData, number: int, seed: int) -> list[tuple[LabelledData, LabelledData]]:
    """Return for each fold the rows to train on and the rows to score."""
    if data.units.times is not None:
        return _forward_folds(data, data.units.times, number)
    label, rows = _rarest(data, data.class_rows())
    if rows < number:
        fewer = f"Set folds to {rows}, give" if rows > 1 else "Give"
        raise DataError(
            f"{quote(label)} is too rare for {number}-fold cross-validation: it has "
            f"{count(rows, 'row')}. {fewer} validation rows, or merge it with another class."
        )

    def parts(before: int, size: int) -> np.ndarray:
        cycle = np.roll(np.arange(number, dtype=np.uint8), -before)
        return np.tile(cycle, size // number + 1)[:size]

    dealt = _deal(data, parts, np.random.default_rng([seed, _STREAMS["folds"]]))
    pairs = [
        (data.subset(dealt != fold), _set_aside(data, dealt == fold)) for fold in range(number)
    ]
    if not all(held.size for _, held in pairs):
        linked = "" if data.units.sets is None else ", counting those that share a set as one"
        raise DataError(
            f"{data.name} has fewer groups than the {number} folds{linked}. Lower folds."
        )
    for rest, _ in pairs:
        require_every_class(rest, "outside one fold")
    return pairs


def require_every_class(data: LabelledData, place: str) -> None:
    label, least = _rarest(data, data.class_totals() > 0)
    if not least:
        name = quote(label)
        fault = f"the label {name} never varies" if data.multilabel else f"no row is {name}"
        raise DataError(f"{data.name}: {fault} {place}, so it cannot be learnt.")


def _rarest(data: LabelledData, totals: np.ndarray) -> tuple[Label, int]:
    """Return the class or label that a model needs and has the least of, with its total."""
    sizes = totals.min(0) if data.multilabel else totals
    place = int(np.where(np.isin(np.arange(len(sizes)), data.empty), np.inf, sizes).argmin())
    return data.classes[place], int(sizes[place])


def _set_aside(data: LabelledData, held: np.ndarray) -> LabelledData:
    return replace(data.subset(held), drawn_at_random=data.units.times is None)


def _forward_folds(
    data: LabelledData, times: np.ndarray, number: int
) -> list[tuple[LabelledData, LabelledData]]:
    """Cut the rows into periods, and score each but the first by all before it (Tashman, 2000).

    Rows of one time stay together. A period whose past lacks a class makes no fold.
    """
    moments, sizes = np.unique(times[data.index], return_counts=True)
    middles = (sizes.cumsum() - sizes / 2) / sizes.sum()
    _, firsts = np.unique(np.floor(middles * (number + 1)), return_index=True)
    pairs = []
    for start, stop in pairwise([*moments[firsts[1:]], np.inf]):
        held = data.mask & (times >= start) & (times < stop)
        rest = _apart_from(data.subset(times < start), held)
        if _rarest(rest, rest.class_totals() > 0)[1]:
            pairs.append((rest, _set_aside(data, held)))
    if not pairs:
        cause = "no period of split_by has every class before it. Leave split_by out."
        raise DataError(f"{data.name}: {cause if data.units.groups is None else _NO_EARLIER_GROUP}")
    return pairs


def _latest(data: LabelledData, times: np.ndarray, fraction: float) -> np.ndarray:
    """Rows of one time stay together."""
    active = data.mask
    moments, sizes = np.unique(times[active], return_counts=True)
    later = 1 - sizes.cumsum()[:-1] / sizes.sum()  # the share of the rows after each moment
    last_kept = np.abs(later - fraction).argmin() if len(later) else 0
    return active & (times > moments[last_kept])


def _apart_from(rest: LabelledData, held: np.ndarray) -> LabelledData:
    """Leave out the earlier rows of held groups, which may neither train nor count as later."""
    groups = rest.units.groups
    return rest if groups is None else rest.subset(~np.isin(groups, groups[held]))


def _deal(
    data: LabelledData, parts: Callable[[int, int], np.ndarray], random: np.random.Generator
) -> np.ndarray:
    """A part number for each row: `parts(dealt so far, size)`, shuffled within each stratum."""
    strata, last = _strata(data)
    groups = data.units.groups
    if groups is not None:  # a group counts as its rarest class
        rows, strata = strata, np.full(int(groups.max()) + 1, last, strata.dtype)
        np.minimum.at(strata, groups, rows)
    dealt, before = np.full(len(strata), _LEFT_OUT, np.uint8), 0
    for stratum in range(last):
        members = strata == stratum
        if size := int(np.count_nonzero(members)):
            dealt[members] = random.permuted(parts(before, size))
            before += size
    return dealt if groups is None else dealt[groups]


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
