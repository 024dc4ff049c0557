"""How one column becomes features.

Each kind learns in two steps, so that blocks and ranks can be added up: `tally` summarises some
rows as a `Counter`, and `learn` turns the summed tally into an encoder.
"""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from torchlogit import limits
from torchlogit.errors import DataError, DataWarning, count, listing, quote, warn
from torchlogit.sources.cells import commonest, find, key
from torchlogit.sources.table import distinct

MISSING_LEVEL = "(missing)"
_VOCABULARY = 2**18


class Entries(NamedTuple):
    """A column's nonzero features, and the rows that hold what training never saw."""

    rows: np.ndarray
    features: np.ndarray | int
    values: np.ndarray | float
    unseen: np.ndarray = np.zeros(0, np.int64)


class Settings(NamedTuple):
    case_sensitive: bool
    drop_reference: bool
    reference: Any
    total: float  # row weight


@dataclass(frozen=True)
class Number:
    """A number or date as it is. A missing one becomes the mean, with an indicator."""

    name: str
    mean: float
    indicator: bool

    @staticmethod
    def tally(cells: pl.Series, weights: np.ndarray) -> Counter[Any]:
        values = cells.to_numpy()  # NaN where missing
        tally: Counter[Any] = Counter({None: cells.null_count()})
        if cells.has_nulls():
            values, weights = (each[~np.isnan(values)] for each in (values, weights))
        if len(values):
            tally[_mean(values, weights)] = weights.sum()
        return tally

    @classmethod
    def learn(cls, name: str, tally: Counter[Any], settings: Settings) -> "Number":
        missing = tally.pop(None, 0)
        mean = _mean(np.array(list(tally)), np.array(list(tally.values()))) if tally else 0.0
        return cls(name, mean, bool(missing))

    @property
    def features(self) -> list[str]:
        return [self.name] + [f"{self.name}={MISSING_LEVEL}"] * self.indicator

    def encode(self, cells: pl.Series) -> list[Entries]:
        values = cells.to_numpy()
        missing = np.isnan(values).nonzero()[0]
        if len(missing):
            values = np.nan_to_num(values.astype(np.float64), nan=self.mean)
        if self.indicator:
            return [Entries(np.arange(len(cells)), 0, values), Entries(missing, 1, 1.0)]
        return [Entries(np.arange(len(cells)), 0, values, unseen=missing)]

    def describe(self) -> str:
        return f"missing becomes {self.mean:.6g}, with an indicator" * self.indicator


@dataclass(frozen=True)
class Category:
    """An indicator for each level. None is the missing level."""

    name: str
    levels: list[str | None]
    shares: list[float]  # of the training rows; an unseen level scores as this mixture
    reference: int | None  # the level with no indicator
    case_sensitive: bool

    @staticmethod
    def tally(cells: pl.Series, weights: np.ndarray) -> Counter[Any]:
        values, codes = distinct(cells)
        return Counter(dict(zip(values, np.bincount(codes, weights).tolist(), strict=True)))

    @classmethod
    def learn(cls, name: str, tally: Counter[Any], settings: Settings) -> "Category":
        spellings: dict[str | None, Counter[str]] = {}
        for cell, weight in tally.items():
            level = key(cell, settings.case_sensitive)
            spellings.setdefault(level, Counter())[(cell or "").strip()] += weight
        if merged := [sorted(seen) for seen in spellings.values() if len(seen) > 1]:
            warn(
                DataWarning, f"Column {quote(name)}: merged spellings such as {listing(merged[0])}."
            )
        order = sorted(spellings, key=_level_order)
        levels = [level and commonest(spellings[level]) for level in order]
        shares = [spellings[level].total() / settings.total for level in order]
        reference = 0 if settings.drop_reference else None
        if settings.reference is not None:
            shown = [level or MISSING_LEVEL for level in levels]
            reference = find(settings.reference, shown, f"reference for {quote(name)}")
        return cls(name, levels, shares, reference, settings.case_sensitive)

    @property
    def features(self) -> list[str]:
        return [f"{self.name}={self.levels[place] or MISSING_LEVEL}" for place in self.kept]

    @cached_property
    def kept(self) -> list[int]:
        return [place for place in range(len(self.levels)) if place != self.reference]

    @cached_property
    def _slots(self) -> dict[str | None, int]:
        keys = [key(level, self.case_sensitive) for level in self.levels]
        return dict.fromkeys(keys, -1) | {keys[place]: at for at, place in enumerate(self.kept)}

    def slot(self, cell: str | None) -> int:
        """A cell's feature: -1 for the reference level, -2 for an unseen one."""
        return self._slots.get(key(cell, self.case_sensitive), -2)

    def encode(self, cells: pl.Series) -> list[Entries]:
        values, codes = distinct(cells)
        features = np.array([self.slot(value) for value in values], np.int32)[codes]
        rows = (features >= 0).nonzero()[0]
        return [Entries(rows, features[rows], 1.0, unseen=(features == -2).nonzero()[0])]

    def describe(self) -> str:
        shown = [level or MISSING_LEVEL for level in self.levels]
        against = "" if self.reference is None else f"; against {quote(shown[self.reference])}"
        return f"{count(len(shown), 'level')}: {listing(shown, 3)}{against}"


@dataclass(frozen=True)
class Text:
    """Word counts times inverse document frequency, scaled to unit length in each row."""

    name: str
    words: list[str]
    idf: list[float]

    @staticmethod
    def tally(cells: pl.Series, weights: np.ndarray) -> Counter[Any]:
        pairs = _words(cells).unique(maintain_order=True)
        words, codes = distinct(pairs["word"])
        totals = np.bincount(codes, weights[pairs["row"].to_numpy()])
        return Counter(dict(zip(words, totals.tolist(), strict=True)))

    @classmethod
    def learn(cls, name: str, tally: Counter[Any], settings: Settings) -> "Text":
        words = sorted(sorted(tally, key=lambda word: (-tally[word], word))[:_VOCABULARY])
        if len(tally) > len(words):
            warn(
                DataWarning,
                f"Column {quote(name)}: kept the commonest {len(words):,} of {len(tally):,} words.",
            )
        documents = np.array([tally[word] for word in words])
        return cls(name, words, (np.log((1 + settings.total) / (1 + documents)) + 1).tolist())

    @property
    def features(self) -> list[str]:
        return [f"{self.name}:{word}" for word in self.words]

    def encode(self, cells: pl.Series) -> list[Entries]:
        slot = pl.col("word").cast(pl.Enum(self.words), strict=False).to_physical().cast(pl.Int32)
        counts = _words(cells).with_columns(slot).drop_nulls().group_by("row", "word").len()
        rows, words, times = (part.to_numpy() for part in counts.sort("row", "word"))
        values = times * np.array(self.idf)[words]
        return [Entries(rows, words, values / np.sqrt(np.bincount(rows, values**2))[rows])]

    def describe(self) -> str:
        return f"{count(len(self.words), 'word')}, TF-IDF"


Column = Number | Category | Text
KINDS: dict[str, type[Column]] = {
    "number": Number,
    "date": Number,
    "category": Category,
    "text": Text,
}


def check_levels(name: str, levels: int) -> None:
    if levels > limits.LEVELS:
        raise DataError(
            f"Column {quote(name)} has more than {limits.LEVELS:,} levels, the limit. "
            "List it in ignore, or group its levels."
        )


def _mean(values: np.ndarray, weights: np.ndarray) -> float:
    # Clipped, or rounding could make a constant column vary where it was filled.
    return float(np.clip(np.average(values, weights=weights), values.min(), values.max()))


def _level_order(level: str | None) -> tuple[int, float, str]:
    """Numbers by size, then text, then missing."""
    if level is None:
        return 2, 0, ""
    try:
        return 0, float(level), level
    except ValueError:
        return 1, 0, level


def _words(cells: pl.Series) -> pl.DataFrame:
    words = cells.str.normalize("NFC").str.to_lowercase().str.extract_all(r"\w+")
    return pl.DataFrame({"word": words}).with_row_index("row").explode("word").drop_nulls()
