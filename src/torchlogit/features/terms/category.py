"""A category as an indicator for each level."""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from torchlogit import limits
from torchlogit.errors import DataError, DataWarning, count, listing, quote, warn
from torchlogit.features.graph import Graph
from torchlogit.features.terms.protocol import MISSING_LEVEL, Encoding, Entries, Tally
from torchlogit.sources.cells import MISSING, commonest, find, key, whole_number
from torchlogit.sources.table import Block, distinct

# A cell's slot is the index of its feature, or one of these.
_REFERENCE = -1
_UNSEEN = -2

_LEVELS_SHOWN = 3  # so that a description fits on a line


@dataclass(frozen=True)
class Category:
    """An indicator for each level but the reference. None is the missing level."""

    name: str
    levels: list[str | None]
    shares: list[float]  # of the training rows; an unseen level scores as this mixture
    reference: int | None  # the level with no indicator
    case_sensitive: bool

    standardised = ()
    unseen_noun = "a level"

    @property
    def columns(self) -> list[str]:
        return [self.name]

    @property
    def features(self) -> list[str]:
        return [self._feature(place) for place in self._kept]

    def dropped_feature(self) -> str | None:
        return None if self.reference is None else self._feature(self.reference)

    def stand_in(self) -> np.ndarray:
        return np.array(self.shares)[self._kept]

    def encode(self, block: Block) -> Encoding:
        values, codes = block.derived(self.name, distinct)
        slots = np.array([self._slot(value) for value in values], np.int32)[codes]
        rows = (slots >= 0).nonzero()[0]
        unseen = (slots == _UNSEEN).nonzero()[0]
        return Encoding([Entries(rows, slots[rows], 1.0)], unseen)

    def describe(self) -> str:
        shown = _shown(self.levels)
        text = f"{count(len(shown), 'level')}: {listing(shown, _LEVELS_SHOWN)}"
        if self.reference is not None:
            text += f"; against {quote(shown[self.reference])}"
        return text

    def state(self) -> dict[str, Any]:
        return {
            "levels": self.levels,
            "shares": self.shares,
            "reference": self.reference,
            "case_sensitive": self.case_sensitive,
        }

    def onnx(self, graph: Graph, weight: np.ndarray) -> str:
        slots: dict[str, int] = {}
        for level in self.levels:
            slots |= dict.fromkeys(self._usual_spellings(level), self._slot(level))
        flag = len(weight) - 1
        places = graph.node(
            "LabelEncoder",
            graph.strings(self.name),
            domain="ai.onnx.ml",
            keys_strings=list(slots),
            values_int64s=list(slots.values()),
            default_int64=flag,
        )
        # The reference's slot, -1, picks this last row of zeros.
        with_reference = np.pad(weight, ((0, 1), (0, 0)))
        return graph.node("Gather", with_reference, places)

    @cached_property
    def _kept(self) -> list[int]:
        """The levels that have an indicator."""
        return [place for place in range(len(self.levels)) if place != self.reference]

    @cached_property
    def _slots(self) -> dict[str | None, int]:
        keys = [key(level, self.case_sensitive) for level in self.levels]
        slots = dict.fromkeys(keys, _REFERENCE)
        slots.update((keys[place], feature) for feature, place in enumerate(self._kept))
        return slots

    def _feature(self, place: int) -> str:
        return f"{self.name}={self.levels[place] or MISSING_LEVEL}"

    def _slot(self, cell: str | None) -> int:
        return self._slots.get(key(cell, self.case_sensitive), _UNSEEN)

    def _usual_spellings(self, level: str | None) -> list[str]:
        """ONNX cannot trim or fold text, so it is given these to look up."""
        names = sorted(MISSING) if level is None else [level]
        if level and whole_number(level) is not None:
            names.append(f"{level}.0")
        if level is None or not self.case_sensitive:
            cases = (str.lower, str.upper, str.title, str.capitalize)
            names += [change(name) for name in names for change in cases]
        return [padded for name in names for padded in (name, f" {name}", f"{name} ", f" {name} ")]


@dataclass(frozen=True)
class CategoryLearner:
    """Its tally has the weight of each spelling."""

    name: str
    case_sensitive: bool
    drop_first: bool  # whether the first level is the reference, where none is named
    reference: object = None  # the level that the user named

    def count(self, block: Block, weights: np.ndarray, tally: Tally) -> None:
        values, codes = block.derived(self.name, distinct)
        totals = np.bincount(codes, weights).tolist()
        tally.update(dict(zip(values, totals, strict=True)))
        if len(tally) > limits.LEVELS:
            raise DataError(
                f"Column {quote(self.name)} has more than {limits.LEVELS:,} levels, the limit. "
                "List it in ignore, or group its levels."
            )

    def learn(self, tally: Tally, total_weight: float) -> Category:
        spellings = self._spellings_by_key(tally)
        keys = sorted(spellings, key=_level_order)
        levels = [None if each is None else commonest(spellings[each]) for each in keys]
        shares = [spellings[each].total() / total_weight for each in keys]
        return Category(self.name, levels, shares, self._reference(levels), self.case_sensitive)

    def _spellings_by_key(self, tally: Tally) -> dict[str | None, Counter[str]]:
        spellings: dict[str | None, Counter[str]] = {}
        for cell, weight in tally.items():
            alike = spellings.setdefault(key(cell, self.case_sensitive), Counter())
            alike[(cell or "").strip()] += weight
        merged = next((alike for alike in spellings.values() if len(alike) > 1), None)
        if merged is not None:
            example = listing(sorted(merged))
            warn(DataWarning, f"Column {quote(self.name)}: merged spellings such as {example}.")
        return spellings

    def _reference(self, levels: list[str | None]) -> int | None:
        if self.reference is not None:
            return find(self.reference, _shown(levels), f"reference for {quote(self.name)}")
        return 0 if self.drop_first else None


def _shown(levels: list[str | None]) -> list[str]:
    return [level or MISSING_LEVEL for level in levels]


def _level_order(level: str | None) -> tuple[int, float, str]:
    """Numbers by size, then text, then missing."""
    if level is None:
        return 2, 0, ""
    try:
        return 0, float(level), level
    except ValueError:
        return 1, 0, level
