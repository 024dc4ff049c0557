"""A number or date as a feature."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from torchlogit.features.graph import Graph
from torchlogit.features.terms.protocol import MISSING_LEVEL, Encoding, Entries, Tally
from torchlogit.sources.table import Block

_VALUE = 0  # the feature that holds the number
_INDICATOR = 1  # the feature that says it was missing


@dataclass(frozen=True)
class Number:
    """A number as it is. A missing one becomes the mean, with an indicator if training had any."""

    name: str
    mean: float
    indicator: bool

    standardised = (_VALUE,)
    unseen_noun = "a missing value"

    @property
    def columns(self) -> list[str]:
        return [self.name]

    @property
    def features(self) -> list[str]:
        if self.indicator:
            return [self.name, f"{self.name}={MISSING_LEVEL}"]
        return [self.name]

    def dropped_feature(self) -> None:
        return None

    def stand_in(self) -> None:
        return None

    def encode(self, block: Block) -> Encoding:
        values = block.cells(self.name).to_numpy()
        missing = np.isnan(values).nonzero()[0]
        if len(missing):
            values = np.nan_to_num(values.astype(np.float64), nan=self.mean)
        numbers = Entries(np.arange(len(values)), _VALUE, values)
        if self.indicator:
            return Encoding([numbers, Entries(missing, _INDICATOR, 1.0)])
        return Encoding([numbers], unseen=missing)

    def describe(self) -> str:
        if self.indicator:
            return f"missing becomes {self.mean:.6g}, with an indicator"
        return ""

    def state(self) -> dict[str, Any]:
        return {"mean": self.mean, "indicator": self.indicator}

    def onnx(self, graph: Graph, weight: np.ndarray) -> str:
        cells = graph.numbers(self.name)
        missing = graph.node("Not", graph.node("Equal", cells, cells))  # only NaN is not itself
        if_missing = self.mean * weight[_VALUE]
        if self.indicator:
            if_missing = if_missing + weight[_INDICATOR]
        return graph.node("Where", missing, if_missing, graph.node("Mul", cells, weight[_VALUE]))


@dataclass(frozen=True)
class NumberLearner:
    """Its tally has each block's weight under that block's mean, and the gaps under None."""

    name: str

    def count(self, block: Block, weights: np.ndarray, tally: Tally) -> None:
        cells = block.cells(self.name)
        values = cells.to_numpy()  # NaN where missing
        if cells.has_nulls():
            tally[None] += cells.null_count()
            present = ~np.isnan(values)
            values = values[present]
            weights = weights[present]
        if len(values):
            tally[_mean(values, weights)] += weights.sum()

    def learn(self, tally: Tally, total_weight: float) -> Number:
        means = [mean for mean in tally if mean is not None]
        weights = [tally[mean] for mean in means]
        mean = _mean(np.array(means), np.array(weights)) if means else 0.0
        return Number(self.name, mean, indicator=tally[None] > 0)


def _mean(values: np.ndarray, weights: np.ndarray) -> float:
    # Clipped, or rounding could make a constant column vary where it was filled.
    return float(np.clip(np.average(values, weights=weights), values.min(), values.max()))
