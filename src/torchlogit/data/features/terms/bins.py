"""A number cut into intervals, which then act as the levels of a category."""

from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from torchlogit.data.features.graph import Graph
from torchlogit.data.features.terms.curve import OfNumber, Summary, ValuesLearner
from torchlogit.data.features.terms.number import Number
from torchlogit.data.features.terms.protocol import MISSING_LEVEL, Encoding, Entries, Reference
from torchlogit.data.features.terms.values import Distribution, onnx_places, onnx_values
from torchlogit.data.sources.table import Block
from torchlogit.errors import DataError, count, quote

_SLIVER = 0.2  # of an even share of the rows: a bin with less joins its neighbour


@dataclass(frozen=True)
class Bins(OfNumber):
    """A bin includes its upper edge. Missing is a last level, if training had any."""

    edges: list[float]
    shares: list[float]  # of the training rows; a missing value that was unseen scores as this mix
    reference: int | None = None  # 0 if the first bin has no indicator

    baseline = 0
    standardised = ()
    entries = 1

    @classmethod
    def restore(cls, name: str, source: dict[str, Any], **state: Any) -> "Bins":
        return cls(name, Number(**source), **state)

    @property
    def levels(self) -> list[str]:
        bounds = ["-inf", *map(self.shown, self.edges), "inf"]
        return [*(f"({a}, {b}]" for a, b in pairwise(bounds)), MISSING_LEVEL][: len(self.shares)]

    @property
    def width(self) -> int:
        return len(self.shares) - self._dropped

    @property
    def features(self) -> list[str]:
        return [self._feature(level) for level in self.levels[self._dropped :]]

    def reference_level(self) -> Reference:
        first = self.levels[0]
        return Reference(first, self._feature(first), None if self._dropped else 0)

    def stand_in(self) -> np.ndarray:
        return np.array(self.shares[self._dropped :])

    def encode(self, block: Block) -> Encoding:
        values = self.values(block)
        places = np.where(
            np.isnan(values), len(self.edges) + 1, np.searchsorted(self.edges, values)
        )
        slots = places - self._dropped
        rows = ((slots >= 0) & (slots < self.width)).nonzero()[0]
        return Encoding([Entries(rows, slots[rows], 1.0)], (slots == self.width).nonzero()[0])

    def slopes(self, block: Block, column: str) -> list[Entries]:
        return []

    def describe(self) -> str:
        return count(len(self.edges) + 1, "bin")

    def onnx(self, graph: Graph, weight: np.ndarray) -> str:
        values, missing = onnx_values(graph, self.source.name, self.transforms)
        by_level = np.pad(weight, ((self._dropped, 0), (0, 0)))  # and last the flag
        places = onnx_places(graph, values, np.array(self.edges or [np.inf]))
        shares = graph.node("Gather", by_level, places)
        return graph.node("Where", missing, by_level[len(self.edges) + 1], shares)

    @property
    def _dropped(self) -> int:
        return int(self.reference is not None)

    def _feature(self, level: str) -> str:
        return f"{self.name}={level}"


def _even_edges(spread: Distribution, bins: int) -> np.ndarray:
    """Return the quantiles, without those that ties have left next to a sliver of the rows."""
    edges = np.unique(spread.cuts(bins))
    while len(edges) > 1:
        sizes = np.bincount(np.searchsorted(edges, spread.values), spread.weights, len(edges) + 1)
        least = int(sizes.argmin())
        if sizes[least] >= _SLIVER * sizes.sum() / bins:
            break
        edges = np.delete(edges, min(least, len(edges) - 1))
    return edges


@dataclass(frozen=True)
class BinsLearner(ValuesLearner):
    def learn(self, summary: Summary, total_weight: float) -> Bins:
        source, spread = self.plain.learn(summary[0], total_weight), summary[1]
        self.require_values(spread, 2)
        size = self.factor.size
        edges = _even_edges(spread, size) if isinstance(size, int) else np.array(size)
        # A bin with no training row joins the next one, or else the last.
        used, places = np.unique(np.searchsorted(edges, spread.values), return_inverse=True)
        shares = (np.bincount(places, spread.weights) / total_weight).tolist()
        if len(used) == 1:
            raise DataError(
                f"{quote(self.factor.name)} puts every row in one bin. Change its edges."
            )
        if source.indicator:
            shares.append(source.blank_share)
        return Bins(
            self.factor.name, source, self.factor.transforms, edges[used[:-1]].tolist(), shares
        )
