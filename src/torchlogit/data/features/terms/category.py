"""A category as an indicator for each level."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from torchlogit.data.features.graph import Graph
from torchlogit.data.features.terms.oddities import Oddities, Oddity, blank_notes
from torchlogit.data.features.terms.protocol import (
    MISSING_LEVEL,
    Encoding,
    Entries,
    OfOneColumn,
    Reference,
)
from torchlogit.data.sources.cells import MISSING, is_missing_mark, text_key, whole_number
from torchlogit.data.sources.table import Block, distinct
from torchlogit.errors import count, listing, quote

_UNSEEN = -1  # in place of a level's index
_LEVELS_SHOWN = 3  # so that a description fits on a line
_UNSEEN_SHOWN = 5
# The ways of writing each answer of a flag, which one program may save and another read back.
_FLAGS = (("true", "1", "yes", "t", "y"), ("false", "0", "no", "f", "n"))


@dataclass(frozen=True)
class Category(OfOneColumn):
    """An indicator for each level but the reference. None is the missing level."""

    name: str
    levels: list[str | None]
    shares: list[float]  # of the training rows; an unseen level scores as this mixture
    reference: int | None  # the level with no indicator
    case_sensitive: bool
    baseline: int = 0  # the level that odds ratios are measured against, if every one has a feature

    standardised = ()
    entries = 1

    @property
    def width(self) -> int:
        return len(self.levels) - (self.reference is not None)

    @property
    def features(self) -> list[str]:
        return [self._feature(place) for place in self._kept]

    def reference_level(self) -> Reference:
        kept = self.reference is None
        at = self.baseline if self.reference is None else self.reference
        return Reference(self.levels[at] or MISSING_LEVEL, self._feature(at), at if kept else None)

    def stand_in(self) -> np.ndarray:
        return np.delete(self.shares, [] if self.reference is None else [self.reference])

    def places(self, block: Block) -> np.ndarray:
        """Return the index of each row's level, or -1 for one that training never saw."""
        values, codes = block.derived(self.name, distinct)
        if values == self.levels:  # as in the training rows
            return codes
        spelt = self._spelt_places
        found = [spelt[value] if value in spelt else self._place(value) for value in values]
        return np.array(found, np.int32)[codes]

    def encode(self, block: Block) -> Encoding:
        places = self.places(block)
        unseen = (places == _UNSEEN).nonzero()[0]
        if self.reference is None:
            rows = (places >= 0).nonzero()[0] if len(unseen) else block.rows
            return Encoding([Entries(rows, places[rows] if len(unseen) else places, 1.0)], unseen)
        rows = ((places >= 0) & (places != self.reference)).nonzero()[0]
        places = places[rows]
        return Encoding([Entries(rows, places - (places > self.reference), 1.0)], unseen)

    def inspect(self, block: Block, encoding: Encoding) -> Oddities:
        found: Oddities = Counter()
        if self.levels[-1] is None:
            found[Oddity.BLANK] = int(np.count_nonzero(self.places(block) == len(self.levels) - 1))
        if len(encoding.unseen):
            values, codes = block.derived(self.name, distinct)
            rows = np.bincount(codes[encoding.unseen])
            found[Oddity.UNSEEN] = len(encoding.unseen)
            for at in np.argsort(-rows, kind="stable")[
                : min(_UNSEEN_SHOWN + 1, np.count_nonzero(rows))
            ]:
                found[(values[at] or "").strip() or MISSING_LEVEL] += int(rows[at])
        return +found

    def notes(self, oddities: Oddities, rows: int) -> Iterator[str]:
        if self.levels[-1] is None:
            yield from blank_notes(oddities, rows, self.shares[-1])
        if unseen := oddities[Oddity.UNSEEN]:
            levels = sorted(level for level in oddities if isinstance(level, str))
            levels.sort(key=oddities.__getitem__, reverse=True)
            more = ", ..." if len(levels) > _UNSEEN_SHOWN else ""
            yield (
                f"{count(unseen, 'row')} with a level unseen in training "
                f"({listing(levels[:_UNSEEN_SHOWN])}{more}), scored as the training average."
            )

    def describe(self) -> str:
        shown = shown_levels(self.levels)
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
            "baseline": self.baseline,
        }

    def onnx(self, graph: Graph, weight: np.ndarray) -> str:
        by_level = weight if self.reference is None else np.insert(weight, self.reference, 0, 0)
        return self._onnx_lookup(graph, by_level)

    def _onnx_lookup(self, graph: Graph, by_level: np.ndarray) -> str:
        """`by_level` has a row for each level, and a last one for any other text."""
        names = [*self.levels, *(each for each in self._places if each not in self._spelt_places)]
        places = {each: self._place(each) for name in names for each in self._usual_spellings(name)}
        for mark in graph.missing_marks:
            places |= dict.fromkeys(self._usual_spellings(mark), self._place(None))
        found = graph.node(
            "LabelEncoder",
            graph.strings(self.name),
            domain="ai.onnx.ml",
            keys_strings=list(places),
            values_int64s=list(places.values()),
            default_int64=_UNSEEN,
        )
        return graph.node("Gather", by_level, found)

    @cached_property
    def _kept(self) -> list[int]:
        """The levels that have an indicator."""
        return [place for place in range(len(self.levels)) if place != self.reference]

    @cached_property
    def _spelt_places(self) -> dict[str | None, int]:
        """By each level as it is spelt, which is how nearly every cell is."""
        return dict(zip(self.levels, range(len(self.levels)), strict=True))

    @cached_property
    def _places(self) -> dict[str | None, int]:
        keys = (level_key(level, self.case_sensitive) for level in self.levels)
        places = dict(zip(keys, range(len(self.levels)), strict=True))
        return _aliases(places) | places

    def _feature(self, place: int) -> str:
        return f"{self.name}={self.levels[place] or MISSING_LEVEL}"

    def _place(self, cell: str | None) -> int:
        found = level_key(cell, self.case_sensitive)
        if found not in self._places and is_missing_mark(found):
            found = None
        return self._places.get(found, _UNSEEN)

    def _usual_spellings(self, level: str | None) -> list[str]:
        """ONNX cannot trim or fold text, so it is given these to look up."""
        names = sorted(MISSING) if level is None else [level]
        if level and whole_number(level) is not None:
            names.append(f"{level}.0")
        if level is None or not self.case_sensitive:
            cases = (str.lower, str.upper, str.title, str.capitalize)
            names += [change(name) for name in names for change in cases]
        return [padded for name in names for padded in (name, f" {name}", f"{name} ", f" {name} ")]


def are_answers(levels: Sequence[str | None]) -> bool:
    """Say whether two levels are a flag's yes and no, in either order."""
    return all(any(str(level).lower() in flag for level in levels) for flag in _FLAGS)


def level_key(cell: str | None, case_sensitive: bool) -> str | None:
    """A full stop after a word makes no new level."""
    found = text_key(cell or "", case_sensitive)
    return found[:-1] if found and found[-1] == "." and found[-2:-1].isalpha() else found


def _aliases(places: dict[str | None, int]) -> dict[str | None, int]:
    """What levels become on a trip through another program: true is 1, and 02139 is 2139."""
    levels = [level for level in places if level is not None]
    aliases: dict[str | None, int] = {}
    if len(levels) <= len(_FLAGS):
        answers = [[level for level in levels if level.lower() in flag] for flag in _FLAGS]
        if sum(map(bool, answers)) == len(levels):
            for flag, found in zip(_FLAGS, answers, strict=True):
                aliases |= {spelling: places[level] for spelling in flag for level in found}
    padded = [level for level in levels if level[0] == "0" and level.isdigit()]
    if len({len(level) for level in padded}) == 1:
        aliases |= {level.lstrip("0") or "0": places[level] for level in padded}
    return aliases


def shown_levels(levels: list[str | None]) -> list[str]:
    return [level or MISSING_LEVEL for level in levels]
