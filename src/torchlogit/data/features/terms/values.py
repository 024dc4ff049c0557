"""A column's numbers through a formula's transforms, and how the training rows spread over them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from torchlogit.data.features.graph import Graph
from torchlogit.data.sources.table import Block
from torchlogit.errors import DataError

_MOST_VALUES = 2**20  # that are kept of a column; of more, an even selection stands for the rest
_COUNT_DIGITS = 6  # so that weights which were scaled to whole numbers count as those


class _Transform(NamedTuple):
    apply: Callable[[np.ndarray], np.ndarray]
    undo: Callable[[np.ndarray], np.ndarray]
    slope: Callable[[np.ndarray], np.ndarray]
    onnx: Callable[[Graph, str], str]
    domain: str


_TRANSFORMS = {
    "log": _Transform(np.log, np.exp, np.reciprocal, lambda g, x: g.node("Log", x), "above 0"),
    "log1p": _Transform(
        np.log1p,
        np.expm1,
        lambda x: 1 / (1 + x),
        lambda g, x: g.node("Log", g.node("Add", x, 1.0)),
        "above -1",
    ),
    "sqrt": _Transform(
        np.sqrt,
        np.square,
        lambda x: 0.5 / np.sqrt(x),
        lambda g, x: g.node("Sqrt", x),
        "of 0 or more",
    ),
}


def transformed(block: Block, column: str, transforms: Sequence[str]) -> np.ndarray:
    """In float64, with NaN for missing."""
    values = block.numbers_in(column).astype(np.float64, copy=False)
    for name in transforms:
        with np.errstate(all="ignore"):
            values, given = _TRANSFORMS[name].apply(values), values
        if (bad := ~np.isfinite(values) & ~np.isnan(given)).any():
            row = int(bad.argmax())
            raise DataError(
                f"{block.place(row, column)}: {name} needs a number {_TRANSFORMS[name].domain}, "
                f"not {given[row]:g}. Correct the row, or change the formula."
            )
    return values


def untransformed(values: np.ndarray, transforms: Sequence[str]) -> np.ndarray:
    for name in reversed(transforms):
        values = _TRANSFORMS[name].undo(values)
    return values


def transform_slopes(block: Block, column: str, transforms: Sequence[str]) -> np.ndarray:
    """The derivative of `transformed` by the column."""
    values = block.numbers_in(column).astype(np.float64, copy=False)
    slopes = np.ones(len(values))
    with np.errstate(divide="ignore"):
        for transform in map(_TRANSFORMS.__getitem__, transforms):
            slopes, values = slopes * transform.slope(values), transform.apply(values)
    return slopes


def onnx_values(graph: Graph, column: str, transforms: Sequence[str]) -> tuple[str, str]:
    """The transformed values, and whether each cell is missing. Both are (rows, 1)."""
    values = cells = graph.numbers(column)
    for name in transforms:
        values = _TRANSFORMS[name].onnx(graph, values)
    return values, graph.node("Not", graph.node("Equal", cells, cells))  # only NaN is not itself


def onnx_places(graph: Graph, values: str, edges: np.ndarray) -> str:
    """As `np.searchsorted(edges, values)`. (rows, 1) -> (rows,)"""
    above = graph.node("Where", graph.node("Greater", values, edges), 1, 0)
    return graph.node("ReduceSum", above, [1], keepdims=0)


@dataclass(frozen=True)
class Distribution:
    """Different values in order, each with the weight of its rows."""

    values: np.ndarray
    weights: np.ndarray

    @classmethod
    def of(cls, values: np.ndarray, weights: np.ndarray) -> "Distribution":
        present = ~np.isnan(values)
        distinct, places = np.unique(values[present], return_inverse=True)
        return cls(distinct, np.bincount(places, weights[present], len(distinct)))

    def merged(self, other: "Distribution", most: int = _MOST_VALUES) -> "Distribution":
        pairs = ((self.values, other.values), (self.weights, other.weights))
        return Distribution.of(*map(np.concatenate, pairs)).thinned(most)

    def thinned(self, most: int) -> "Distribution":
        """If it has more values, half that many quantiles, from the least value to the greatest."""
        if len(self.values) <= most:
            return self
        ends = np.cumsum(self.weights)
        chosen = self.values[np.searchsorted(ends, np.linspace(0, ends[-1], most // 2))]
        return Distribution.of(chosen, np.full(len(chosen), ends[-1] / len(chosen)))

    def mean(self, values: np.ndarray) -> np.ndarray:
        """Of something with a row for each value."""
        return np.einsum("v,v...->...", self.weights, values) / self.weights.sum()

    def cuts(self, parts: int) -> np.ndarray:
        """The quantiles between equal parts, as R's default has them if a weight counts rows."""
        ends = np.cumsum(self.weights).round(_COUNT_DIGITS)
        places = max(ends[-1] - 1, 0) * np.arange(1, parts) / parts
        below, above = (
            self.values[np.searchsorted(ends[:-1], place, "right")]
            for place in (np.floor(places), np.floor(places) + 1)
        )
        return below + places % 1 * (above - below)
