"""A number or date as a feature."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from torchlogit.data.features.graph import Graph
from torchlogit.data.features.terms.oddities import SURPRISE, Oddities, Oddity, blank_notes
from torchlogit.data.features.terms.protocol import MISSING_LEVEL, Encoding, Entries, OfOneColumn
from torchlogit.data.features.terms.values import Distribution, onnx_values
from torchlogit.data.sources.table import Block
from torchlogit.errors import count

_VALUE = 0  # the feature that holds the number
_INDICATOR = 1  # the feature that says it was missing

# New rows do go beyond a long-tailed column's range, but seldom in numbers, or by very much.
# Each has a distance in widths of the range, and the share of the rows that may lie so far out.
_OUTSIDE = {Oddity.OUTSIDE: (1, 0.05), Oddity.WELL_OUTSIDE: (5, 0.005), Oddity.FAR_OUTSIDE: (20, 0)}
_SAMPLE = 4096  # values from which a column's deciles are known to about 1% of its rows
_DECILES = np.arange(1, 10) / 10
_LEAST_DAYS = 365  # in a range of dates, as new rows are nearly always later
_SHRUNK, _SHRUNK_SHARE = 3, 0.5  # times smaller than any in training, in this share of the rows
_SMALL = 0.2  # of the mean; rows that are all below this are suspect, if there are enough


@dataclass(frozen=True)
class Number(OfOneColumn):
    """A number as it is. A missing one becomes the mean, with an indicator if training had any."""

    name: str
    mean: float
    indicator: bool
    # Of the training rows. The oldest model files have none of these.
    low: float | None = None
    high: float | None = None
    blank_share: float | None = None
    is_date: bool = False
    # For `drift`: about the deciles, and the share of the values up to each.
    cuts: list[float] | None = None
    shares_below: list[float] | None = None
    zero_or_one: bool = False  # whether the training rows had both, and nothing else

    standardised = (_VALUE,)
    entries = 1

    @property
    def width(self) -> int:
        return 1 + self.indicator

    @property
    def features(self) -> list[str]:
        return [self.name, f"{self.name}={MISSING_LEVEL}"][: self.width]

    def encode(self, block: Block) -> Encoding:
        values = block.numbers_in(self.name)
        missing = np.isnan(values).nonzero()[0]
        if len(missing):
            values = values.astype(np.float64)
            values[missing] = self.mean
        numbers = Entries(block.rows, _VALUE, values)
        if self.indicator:
            return Encoding([numbers, Entries(missing, _INDICATOR, 1.0)])
        return Encoding([numbers]) if self.blank_share else Encoding([numbers], unseen=missing)

    def slopes(self, block: Block, column: str) -> list[Entries]:
        return [Entries((~np.isnan(block.numbers_in(column))).nonzero()[0], _VALUE, 1.0)]

    def inspect(self, block: Block, encoding: Encoding) -> Oddities:
        values, low, high = block.numbers_in(self.name), self.low, self.high
        missing = np.isnan(values).nonzero()[0]
        found: Oddities = Counter({Oddity.BLANK: len(missing)} if len(missing) else None)
        # A constant column has no weight, so its new values change nothing.
        if low is None or high is None or low == high or len(missing) == len(values):
            return found
        least, most = np.fmin.reduce(values), np.fmax.reduce(values)
        is_size = low >= 0 and not self.is_date
        if is_size and 0 < most < _SMALL * self.mean:
            found[Oddity.SMALL] = len(values) - len(missing)
        if low <= least and most <= high:
            return found
        width = max(high - low, _LEAST_DAYS if self.is_date else 0)
        widths = np.maximum(low - values, values - high) / width
        for oddity, (distance, _) in _OUTSIDE.items():
            found[oddity] = int(np.count_nonzero(widths > distance))
        if is_size:
            found[Oddity.SHRUNK] = int(np.count_nonzero((values != 0) & (_SHRUNK * values < low)))
        return found

    def notes(self, oddities: Oddities, rows: int) -> Iterator[str]:
        if self.indicator or self.blank_share:
            yield from blank_notes(oddities, rows, self.blank_share)
        elif blank := oddities[Oddity.BLANK]:
            yield (
                f"{count(blank, 'row')} with a missing value unseen in training, scored as the "
                "training average."
            )
        outside, shrunk = oddities[Oddity.OUTSIDE], oddities[Oddity.SHRUNK]
        many = any(oddities[oddity] > share * rows for oddity, (_, share) in _OUTSIDE.items())
        question = "" if self.is_date else " Has its unit changed?"
        if many or shrunk >= _SHRUNK_SHARE * rows:
            yield (
                f"{count(max(outside, shrunk), 'row')} far outside the training range, "
                f"{self.shown(self.low)} to {self.shown(self.high)}.{question}"
            )
        elif self._are_all_small(oddities[Oddity.SMALL], rows - oddities[Oddity.BLANK]):
            yield f"every value is far below the training mean, {self.mean:.6g}.{question}"

    def describe(self) -> str:
        if self.indicator:
            return f"missing becomes {self.shown(self.mean)}, with an indicator"
        return ""

    def state(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key != "name"}

    def onnx(self, graph: Graph, weight: np.ndarray) -> str:
        cells, missing = onnx_values(graph, self.name, ())
        if_missing = self.mean * weight[_VALUE]
        if self.indicator:
            if_missing = if_missing + weight[_INDICATOR]
        return graph.node("Where", missing, if_missing, graph.node("Mul", cells, weight[_VALUE]))

    def _are_all_small(self, small: int, rows: int) -> bool:
        """By Markov's inequality, at least `larger` of the training rows were not small."""
        if small < rows or not self.high:
            return False
        larger = (1 - _SMALL) * self.mean / self.high
        return small * larger > SURPRISE

    def shown(self, value: float | None) -> str:
        if self.is_date and value is not None:
            return str(np.datetime64(int(value // 1), "D"))
        return f"{value:.6g}"


class NumberSummary(NamedTuple):
    weight: float = 0.0  # of the rows that have a value
    mean: float = 0.0
    low: float = np.inf
    high: float = -np.inf
    blank_weight: float = 0.0
    sample: Distribution = Distribution(np.zeros(0), np.zeros(0))
    zero_or_one: bool = True  # whether every value is


@dataclass(frozen=True)
class NumberLearner:
    name: str
    is_date: bool = False

    def summarise(self, block: Block, weights: np.ndarray) -> NumberSummary:
        values, blank_weight = block.numbers_in(self.name), 0.0
        low = values.min()
        if low != low:  # NaN, as a missing value is
            missing = np.isnan(values)
            blank_weight = float(weights[missing].sum())
            values, weights = values[~missing], weights[~missing]
            if not len(values):
                return NumberSummary(blank_weight=blank_weight)
            low = values.min()
        weight = float(weights.sum())
        mean = float(np.einsum("i,i", values, weights)) / weight
        high = float(values.max())
        zero_or_one = bool(low >= 0 and high <= 1 and ((values == 0) | (values == 1)).all())
        if len(values) > _SAMPLE:
            values, weights = (each[_sample_of(len(each))] for each in (values, weights))
            weights = weights * (weight / weights.sum())
        sample = Distribution.of(values, weights)
        return NumberSummary(weight, mean, float(low), high, blank_weight, sample, zero_or_one)

    def merge(self, ours: NumberSummary, theirs: NumberSummary) -> NumberSummary:
        weight = ours.weight + theirs.weight
        mean = (ours.weight * ours.mean + theirs.weight * theirs.mean) / weight if weight else 0.0
        low, high = min(ours.low, theirs.low), max(ours.high, theirs.high)
        sample = ours.sample.merged(theirs.sample, 2 * _SAMPLE)
        blank_weight = ours.blank_weight + theirs.blank_weight
        zero_or_one = ours.zero_or_one and theirs.zero_or_one
        return NumberSummary(weight, mean, low, high, blank_weight, sample, zero_or_one)

    def learn(self, summary: NumberSummary, total_weight: float) -> Number:
        low, high = (summary.low, summary.high) if summary.weight else (0.0, 0.0)
        # Clipped, or rounding could make a constant column vary where it was filled.
        mean = min(max(summary.mean, low), high)
        blank_share = summary.blank_weight / total_weight
        known = (self.name, mean, blank_share > 0, low, high, blank_share, self.is_date)
        return Number(*known, *_deciles(summary.sample), summary.zero_or_one and low < high)


@lru_cache(maxsize=4)
def _sample_of(rows: int) -> np.ndarray:
    return np.sort(np.random.default_rng(0).choice(rows, _SAMPLE, replace=False))


def _deciles(sample: Distribution) -> tuple[list[float], list[float]]:
    """Values of the sample, each with the share up to and including it. The last is not the top."""
    if len(sample.values) < 2:
        return sample.values.tolist(), [1.0] * len(sample.values)
    shares = np.cumsum(sample.weights)
    shares /= shares[-1]
    places = sorted({*np.searchsorted(shares[:-2], _DECILES).tolist()})
    return sample.values[places].tolist(), shares[places].tolist()
