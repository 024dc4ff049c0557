"""How the values of a table's column differ from those that a term was learnt from.

The measure is the population stability index, the sum over bins of (now - then) * log(now / then),
which is Jeffreys's divergence (1946).
"""

from itertools import pairwise
from typing import NamedTuple, Protocol

import numpy as np

from torchlogit.data.features.terms.category import Category
from torchlogit.data.features.terms.curve import underlying
from torchlogit.data.features.terms.number import Number
from torchlogit.data.features.terms.protocol import Term
from torchlogit.data.features.terms.text import Text
from torchlogit.data.sources.cells import is_missing_mark, key
from torchlogit.data.sources.table import Block, distinct
from torchlogit.errors import listing

_EMPTY = 1e-4  # stands for a share of zero, whose logarithm is infinite
_RARE = 0.02  # of the rows; rarer levels share bins, or their noise would add up
_SHARED = 0.1  # and each such bin has about this many, as one between a number's deciles does
_LEVELS_SHOWN = 3


class Drift(NamedTuple):
    psi: float | None  # None if the model has no summary to compare with
    change: str


class Histogram(Protocol):
    """A column's values, sorted into bins. The last is for blanks."""

    @property
    def names(self) -> list[str]:
        """Of the bins."""

    @property
    def shares(self) -> list[float]:
        """Of the training rows."""

    def places(self, block: Block) -> np.ndarray:
        """Each row's bin."""


def histogram_of(term: Term) -> Histogram | str:
    """Or else why there are none."""
    term = underlying(term)
    if isinstance(term, Category):
        return _Levels(term)
    if isinstance(term, Number) and term.cuts is not None:
        return _Ranges(term)
    if isinstance(term, Text) and term.blank_share is not None:
        return _Texts(term)
    if isinstance(term, Number | Text):
        return "not known: the model was saved without a summary of this column. Fit it again"
    return "not known: lists have no summary"


def compared(bins: Histogram, counts: np.ndarray, left_out: float = 0.0) -> Drift:
    """Name the rise that adds most to the index. A share was `left_out` of training as blank."""
    then, now = np.array(bins.shares) * (1 - left_out), counts / counts.sum()
    then[-1] += left_out
    parts = (now - then) * np.log(now.clip(min=_EMPTY) / then.clip(min=_EMPTY))
    worst = int(np.where(now >= then, parts, -1).argmax())
    shares = f"{now[worst]:.1%} of rows, against {then[worst]:.1%} of those that trained the model"
    return Drift(float(parts.sum()), f"{bins.names[worst]}: {shares}")


class _Ranges:
    """The first and last of its ranges lie beyond that of the training rows, by as much again."""

    def __init__(self, number: Number) -> None:
        assert number.low is not None and number.high is not None
        cuts, blank = number.cuts or [], number.blank_share or 0.0
        self.column = number.name
        width = number.high - number.low
        self.edges = [np.nextafter(number.low - width, -np.inf), *cuts, number.high + width]
        shares = np.diff([0, 0, *(number.shares_below or ()), 1, 1]) * (1 - blank)
        self.shares = [*shares.tolist(), blank]
        low, high, *shown = map(number.shown, [number.low, number.high, *cuts])
        between = [f"above {a}, up to {b}" for a, b in pairwise(shown)]
        inside = [f"up to {shown[0]}", *between, f"above {shown[-1]}"] if shown else ["filled in"]
        self.names = [f"far below {low}", *inside, f"far above {high}", "blank"]

    def places(self, block: Block) -> np.ndarray:
        values = block.numbers_in(self.column)
        return np.where(np.isnan(values), len(self.edges) + 1, np.searchsorted(self.edges, values))


class _Levels:
    def __init__(self, category: Category) -> None:
        self.category = category
        levels = [level for level in category.levels if level is not None]
        shares = np.array(category.shares[: len(levels)])
        rare = shares < _RARE
        # Common levels have a bin each, and rare ones fill further bins in turn.
        order = np.where(
            rare, len(levels) + (shares * rare).cumsum() // _SHARED, range(len(levels))
        )
        by_level = np.unique(order, return_inverse=True)[1]
        members: list[list[str]] = [[] for _ in range(by_level.max(initial=-1) + 1)]
        for level, place in zip(levels, by_level.tolist(), strict=True):
            members[place].append(level)
        blank = [len(members) + 1] * (len(category.levels) - len(levels))
        self.by_level = np.array([*by_level, *blank, len(members)])  # and last for the unseen
        self.shares = np.bincount(self.by_level[:-1], category.shares, len(members) + 2).tolist()
        self.names = [*(listing(each, _LEVELS_SHOWN) for each in members), "unseen levels", "blank"]

    def places(self, block: Block) -> np.ndarray:
        known = self.category.places(block)
        places = self.by_level[known]
        if len(unseen := np.flatnonzero(known < 0)):
            values, codes = block.derived(self.category.name, distinct)
            is_blank = np.array([is_missing_mark(key(value)) for value in values])
            places[unseen] += is_blank[codes[unseen]]
        return places


class _Texts:
    def __init__(self, text: Text) -> None:
        self.text, blank = text, text.blank_share or 0.0
        self.names = ["with known words", "with no known word", "blank"]
        self.shares = [1 - blank, 0.0, blank]

    def places(self, block: Block) -> np.ndarray:
        (entries,), unknown = self.text.encode(block)
        places = np.full(len(block.rows), 2)
        places[unknown], places[entries.rows] = 1, 0
        return places
