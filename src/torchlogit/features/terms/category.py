"""A category as an indicator for each level."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, cast

import numpy as np

from torchlogit import limits
from torchlogit.errors import DataError, DataWarning, count, listing, quote, warn
from torchlogit.features.graph import Graph
from torchlogit.features.terms.oddities import Oddities, Oddity, blank_notes
from torchlogit.features.terms.protocol import (
    MISSING_LEVEL,
    Encoding,
    Entries,
    Reference,
    Tally,
    merge_tallies,
)
from torchlogit.sources.cells import (
    MISSING,
    commonest,
    find,
    is_missing_mark,
    key,
    text_key,
    whole_number,
)
from torchlogit.sources.table import Block, distinct

# A cell's slot is the index of its feature, or one of these.
_REFERENCE = -1
_UNSEEN = -2

_LEVELS_SHOWN = 3  # so that a description fits on a line
_UNSEEN_SHOWN = 5
# The ways of writing each answer of a flag, which one program may save and another read back.
_FLAGS = (("true", "1", "yes", "t", "y"), ("false", "0", "no", "f", "n"))
_AS_BOOLEANS = {"true": "true", "1": "true", "false": "false", "0": "false", None: None}
_STARTS_A_NUMBER = frozenset("+-.0123456789")


@dataclass(frozen=True)
class Category:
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
    def columns(self) -> list[str]:
        return [self.name]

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

    def encode(self, block: Block) -> Encoding:
        values, codes = block.derived(self.name, distinct)
        slots = self._slots_of(values)[codes]
        rows = (slots >= 0).nonzero()[0]
        unseen = (slots == _UNSEEN).nonzero()[0]
        return Encoding([Entries(rows, slots[rows], 1.0)], unseen)

    def slopes(self, block: Block, column: str) -> list[Entries]:
        return []

    def inspect(self, block: Block, encoding: Encoding) -> Oddities:
        found: Oddities = Counter()
        if self.levels[-1] is None:
            blank = encoding.entries[0].features == self._spelt_slots[None]
            found[Oddity.BLANK] = int(np.count_nonzero(blank))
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
            "baseline": self.baseline,
        }

    def onnx(self, graph: Graph, weight: np.ndarray) -> str:
        slots: dict[str, int] = {}
        for level in self.levels:
            slots |= {each: self._slot(each) for each in self._usual_spellings(level)}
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
    def _spelt_slots(self) -> dict[str | None, int]:
        """By each level as it is spelt, which is how nearly every cell is."""
        slots = list(range(self.width))
        if self.reference is not None:
            slots.insert(self.reference, _REFERENCE)
        return dict(zip(self.levels, slots, strict=True))

    @cached_property
    def _slots(self) -> dict[str | None, int]:
        slots = {
            _level_key(level, self.case_sensitive): at for level, at in self._spelt_slots.items()
        }
        return _aliases(slots) | slots

    def _feature(self, place: int) -> str:
        return f"{self.name}={self.levels[place] or MISSING_LEVEL}"

    def _slots_of(self, values: list[str | None]) -> np.ndarray:
        if self.reference is None and values == self.levels:  # as in the training rows
            return np.arange(len(values), dtype=np.int32)
        spelt = self._spelt_slots
        found = [spelt[value] if value in spelt else self._slot(value) for value in values]
        return np.array(found, np.int32)

    def _slot(self, cell: str | None) -> int:
        found = _level_key(cell, self.case_sensitive)
        if found not in self._slots and is_missing_mark(found):
            found = None
        return self._slots.get(found, _UNSEEN)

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
    """Its summary has the weight of each spelling."""

    name: str
    case_sensitive: bool
    reference: object = None  # the level that the user named; else it is the first
    order: Sequence[object] = ()  # that the column's own type declares
    has_nulls: bool = False  # whether the source has its own, so that NA is a level like any other

    def summarise(self, block: Block, weights: np.ndarray) -> Tally:
        values, codes = block.derived(self.name, distinct)
        totals = np.bincount(codes, weights).tolist()
        return self._within_limit(dict(zip(values, totals, strict=True)))

    def merge(self, ours: Tally, theirs: Tally) -> Tally:
        return self._within_limit(merge_tallies(ours, theirs))

    def learn(self, summary: Tally, total_weight: float) -> Category:
        keys, levels, weights = self._levels(summary)
        order = self._in_order(keys)
        levels = [levels[at] for at in order]
        shares = (np.array(weights)[order] / total_weight).tolist()
        first = 0
        if self.reference is not None:
            first = find(self.reference, _shown(levels), f"reference for {quote(self.name)}")
        return Category(self.name, levels, shares, None, self.case_sensitive, first)

    def _within_limit(self, tally: Tally) -> Tally:
        if len(tally) - (None in tally) > limits.LEVELS:
            raise DataError(
                f"Column {quote(self.name)} has more than {limits.LEVELS:,} levels, the limit. "
                "List it in ignore, or group its levels."
            )
        return tally

    def _levels(self, tally: Tally) -> tuple[list[str | None], list[str | None], list[float]]:
        """Each level's key, its commonest spelling and its weight."""
        keys = [_level_key(cell, self.case_sensitive) for cell in tally]
        if not self.has_nulls:
            keys = [None if is_missing_mark(each) else each for each in keys]
        different = set(keys)
        if different <= _AS_BOOLEANS.keys() and different & {"true", "false"}:  # files may differ
            keys = [_AS_BOOLEANS[each] for each in keys]
            different = set(keys)
        if len(different) == len(keys):  # as is usual, so that a million levels stay quick
            levels = [each and cell.strip() for each, cell in zip(keys, tally, strict=True)]
            return keys, levels, list(tally.values())

        spellings: dict[str | None, Counter[str]] = {}
        for each, (cell, weight) in zip(keys, tally.items(), strict=True):
            spellings.setdefault(each, Counter()).update({(cell or "").strip(): weight})
        merged = next((alike for each, alike in spellings.items() if each and len(alike) > 1), None)
        if merged is not None:
            example = listing(sorted(merged))
            warn(DataWarning, f"Column {quote(self.name)}: merged spellings such as {example}.")
        levels = [each and commonest(alike) for each, alike in spellings.items()]
        return list(spellings), levels, [alike.total() for alike in spellings.values()]

    def _in_order(self, keys: list[str | None]) -> list[int]:
        """Declared levels, then numbers by size, then text, then missing."""
        spelt = (key(level, self.case_sensitive) for level in self.order)
        declared = {_level_key(level, self.case_sensitive): at for at, level in enumerate(spelt)}
        ranked: list[tuple[int, float, str, int]] = []
        texts, missing = [], []
        for at, each in enumerate(keys):
            if each is None:
                missing.append(at)
            elif each in declared:
                ranked.append((0, declared[each], each, at))
            elif each[0] in _STARTS_A_NUMBER and (size := _size(each)) is not None:
                ranked.append((1, size, each, at))
            else:
                texts.append(at)
        texts.sort(key=cast("list[str]", keys).__getitem__)
        return [entry[-1] for entry in sorted(ranked)] + texts + missing


def _level_key(cell: str | None, case_sensitive: bool) -> str | None:
    """A full stop after a word makes no new level."""
    found = text_key(cell or "", case_sensitive)
    return found[:-1] if found and found[-1] == "." and found[-2:-1].isalpha() else found


def _aliases(slots: dict[str | None, int]) -> dict[str | None, int]:
    """What levels become on a trip through another program: true is 1, and 02139 is 2139."""
    levels = [level for level in slots if level is not None]
    aliases: dict[str | None, int] = {}
    if len(levels) <= len(_FLAGS):
        answers = [[level for level in levels if level.lower() in flag] for flag in _FLAGS]
        if sum(map(bool, answers)) == len(levels):
            for flag, found in zip(_FLAGS, answers, strict=True):
                aliases |= {spelling: slots[level] for spelling in flag for level in found}
    padded = [level for level in levels if level[0] == "0" and level.isdigit()]
    if len({len(level) for level in padded}) == 1:
        aliases |= {level.lstrip("0") or "0": slots[level] for level in padded}
    return aliases


def _shown(levels: list[str | None]) -> list[str]:
    return [level or MISSING_LEVEL for level in levels]


def _size(level: str) -> float | None:
    try:
        size = float(level)
    except ValueError:
        return None
    return size if size == size else None
