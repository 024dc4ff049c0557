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
from torchlogit.features.terms.oddities import Oddity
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

    def counts(self, block: Block) -> np.ndarray: ...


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
    change = f"{bins.names[worst]}: {now[worst]:.1%} of rows, against {then[worst]:.1%} in training"
    return Drift(float(parts.sum()), change)


class _Ranges:
    def __init__(self, number: Number) -> None:
        self.number, self.cuts = number, number.cuts or []
        blank = number.blank_share or 0.0
        shares = np.diff([0, *(number.shares_below or ()), 1]) * (1 - blank)
        self.shares = [*shares.tolist(), blank]
        shown = [number.shown(cut) for cut in self.cuts]
        between = [f"above {low}, up to {high}" for low, high in pairwise(shown)]
        ends = [f"up to {shown[0]}", *between, f"above {shown[-1]}"] if shown else ["filled in"]
        self.names = [*ends, "blank"]

    def counts(self, block: Block) -> np.ndarray:
        values = block.numbers_in(self.number.name)
        places = np.where(np.isnan(values), len(self.cuts) + 1, np.searchsorted(self.cuts, values))
        return np.bincount(places, minlength=len(self.shares))


class _Levels:
    def __init__(self, category: Category) -> None:
        self.category = replace(category, reference=None)
        shares = np.array(category.shares)
        common = np.flatnonzero(shares >= _RARE)
        self.places = np.full(len(shares), len(common))
        self.places[common] = np.arange(len(common))
        self.shares = [*shares[common].tolist(), float(shares[shares < _RARE].sum()), 0.0]
        levels = [category.levels[at] for at in common]
        self.names = ["blank" if level is None else quote(level) for level in levels]
        self.names += ["rare levels", "unseen levels or blank"]

    def counts(self, block: Block) -> np.ndarray:
        (entries,), unseen = self.category.encode(block)
        known = np.bincount(self.places[entries.features], minlength=len(self.shares) - 1)
        return np.append(known, len(unseen))


class _Texts:
    def __init__(self, text: Text) -> None:
        self.text, blank = text, text.blank_share or 0.0
        self.names = ["blank", "with no known word", "with known words"]
        self.shares = [blank, 0.0, 1 - blank]

    def counts(self, block: Block) -> np.ndarray:
        found = self.text.inspect(block, self.text.encode(block))
        blank, unknown = found[Oddity.BLANK], found[Oddity.UNSEEN]
        return np.array([blank, unknown, len(block.rows) - blank - unknown])
