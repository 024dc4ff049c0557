"""Finding a category's levels, their spellings and their order."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import cast

import numpy as np

from torchlogit import limits
from torchlogit.data.features.terms.category import Category, level_key, shown_levels
from torchlogit.data.features.terms.protocol import Tally, merge_tallies
from torchlogit.data.sources.cells import (
    SHEET_ERRORS,
    commonest,
    find,
    is_missing_mark,
    key,
    with_answers_merged,
)
from torchlogit.data.sources.table import Block, distinct
from torchlogit.errors import DataError, DataWarning, listing, quote, warn

_STARTS_A_NUMBER = frozenset("+-.0123456789")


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
            first = find(self.reference, shown_levels(levels), f"reference for {quote(self.name)}")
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
        keys = [level_key(cell, self.case_sensitive) for cell in tally]
        if not self.has_nulls:
            if errors := SHEET_ERRORS.intersection(each.lower() for each in keys if each):
                raise DataError(
                    f"Column {quote(self.name)} has the spreadsheet error {min(errors).upper()}. "
                    "Correct it or, if it means missing, add it to read.missing."
                )
            keys = [None if is_missing_mark(each) else each for each in keys]
        keys = with_answers_merged(keys)
        if len(set(keys)) == len(keys):  # as is usual, so that a million levels stay quick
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
        declared = {level_key(level, self.case_sensitive): at for at, level in enumerate(spelt)}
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


def _size(level: str) -> float | None:
    try:
        size = float(level)
    except ValueError:
        return None
    return size if size == size else None
