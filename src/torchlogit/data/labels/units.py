"""The sampling unit: which rows belong together, and their order in time.

Every split, fold, resample and standard error asks this, so `groups` and `cluster` hold in all.
"""

from dataclasses import dataclass
from functools import reduce

import numpy as np

from torchlogit.data.labels.coded import Coded
from torchlogit.data.sources.cells import key

#: With fewer units than this, tests and intervals are too confident (Cameron and Miller, 2015).
FEW_UNITS = 20


@dataclass(frozen=True)
class Units:
    """Each array has a value for every row. None is for rows that are independent, or timeless."""

    groups: np.ndarray | None = None  # rows that share a group or a cluster have one number
    clusters: np.ndarray | None = None  # for standard errors: `cluster`, or else `groups`
    times: np.ndarray | None = None
    names: frozenset[str] = frozenset()  # of the clusters, by which other data may share them
    sets: Coded | None = None  # from `choice`, each of which is within one group
    dated: bool = False  # whether the times are days since 1970, and not the user's own numbers

    @classmethod
    def of(
        cls,
        columns: list[Coded],
        times: np.ndarray | None,
        choice: Coded | None = None,
        *,
        case_sensitive: bool,
    ) -> "Units":
        """`columns` has those of `groups` and `cluster` that were given, in that order."""
        dated = times is not None and times.dtype.kind == "M"
        if times is not None and dated:
            times = (times - np.datetime64(0, "s")) / np.timedelta64(1, "D")
        numbered = [_numbered(each, case_sensitive) for each in columns]
        codes = [each.codes for each in numbered]
        sets = None if choice is None else _numbered(choice, case_sensitive)
        if sets is not None:
            codes.append(sets.codes)
        if sets is not None and times is not None:  # a set is as late as its latest row
            latest = np.full(sets.codes.max() + 1, np.nan)
            np.fmax.at(latest, sets.codes, times)
            times = latest[sets.codes]
        groups = reduce(_linked, codes) if codes else None
        if not numbered:
            return cls(groups, times=times, sets=sets, dated=dated)
        names = frozenset(map(str, numbered[-1].values))
        # A set is one observation, so clusters that it spans are not independent.
        clusters = numbered[-1].codes if sets is None else _linked(numbered[-1].codes, sets.codes)
        return cls(groups, clusters, times, names, sets, dated)


def count_units(codes: np.ndarray) -> int:
    return int(np.count_nonzero(np.bincount(codes)))


def _numbered(column: Coded, case_sensitive: bool) -> Coded:
    """Number the units by their names, so that neither the format nor the rows' order matters.

    A row with no name is a unit by itself.
    """
    keys = [str(each) if type(each) is int else key(each, case_sensitive) for each in column.values]
    names = sorted(each for each in dict.fromkeys(keys) if each is not None)
    numbers: dict[str | None, int] = dict(zip([None, *names], range(-1, len(names)), strict=True))
    codes = np.fromiter(map(numbers.__getitem__, keys), np.int64, len(keys))[column.codes]
    nameless = np.flatnonzero(codes < 0)
    codes[nameless] = len(names) + np.arange(len(nameless))
    return Coded(names, codes)


def _linked(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Number the smallest sets of rows that divide no unit of either kind."""
    from scipy.sparse import coo_array, csgraph  # here, so that other fits need not load it

    second = second + first.max() + 1
    size = second.max() + 1
    links = coo_array((np.ones(len(first), bool), (first, second)), (size, size))
    return csgraph.connected_components(links, directed=False)[1][first]
