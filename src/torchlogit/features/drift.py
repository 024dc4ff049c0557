"""How the values of a table's column differ from those that a term was learnt from.

The measure is the population stability index, the sum over bins of (now - then) * log(now / then),
which is Jeffreys's divergence (1946).
"""

from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple, Protocol

import numpy as np

from torchlogit.errors import quote
from torchlogit.features.terms.category import Category
from torchlogit.features.terms.curve import OfNumber
from torchlogit.features.terms.number import Number
from torchlogit.features.terms.protocol import Term
from torchlogit.features.terms.text import Text
from torchlogit.sources.table import Block

_EMPTY = 1e-4  # stands for a share of zero, whose logarithm is infinite
_RARE = 0.02  # of the rows; rarer levels share a bin, or their noise would add up


class Drift(NamedTuple):
    psi: float | None  # None if the model has no summary to compare with
    change: str


class Bins(Protocol):
    """A column's values, sorted into bins."""

    @property
    def names(self) -> list[str]:
        """Of the bins."""

    @property
    def shares(self) -> list[float]:
        """Of the training rows."""

    def places(self, block: Block) -> np.ndarray:
        """Each row's bin."""


def bins_of(term: Term) -> Bins | str:
    """Or else why there are none."""
    term = term.source if isinstance(term, OfNumber) else term
    if isinstance(term, Category):
        return _Levels(term)
    if isinstance(term, Number) and term.cuts is not None:
        return _Ranges(term)
    if isinstance(term, Text) and term.blank_share is not None:
        return _Texts(term)
    if isinstance(term, Number | Text):
        return "not known: the model was saved without a summary of this column. Fit it again"
    return "not known: lists have no summary"


def compared(bins: Bins, counts: np.ndarray) -> Drift:
    """The change that is named is the rise that adds most to the index."""
    then, now = np.array(bins.shares), counts / counts.sum()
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
        self.category = replace(category, reference=None)
        shares = np.array(category.shares)
        common = np.flatnonzero(shares >= _RARE)
        self.by_level = np.full(len(shares), len(common))
        self.by_level[common] = np.arange(len(common))
        self.shares = [*shares[common].tolist(), float(shares[shares < _RARE].sum()), 0.0]
        levels = [category.levels[at] for at in common]
        self.names = ["blank" if level is None else quote(level) for level in levels]
        self.names += ["rare levels", "unseen levels or blank"]

    def places(self, block: Block) -> np.ndarray:
        (entries,) = self.category.encode(block).entries
        places = np.full(len(block.rows), len(self.shares) - 1)
        places[entries.rows] = self.by_level[entries.features]
        return places


class _Texts:
    def __init__(self, text: Text) -> None:
        self.text, blank = text, text.blank_share or 0.0
        self.names = ["blank", "with no known word", "with known words"]
        self.shares = [blank, 0.0, 1 - blank]

    def places(self, block: Block) -> np.ndarray:
        (entries,), unknown = self.text.encode(block)
        places = np.zeros(len(block.rows), np.int64)
        places[unknown], places[entries.rows] = 1, 2
        return places
