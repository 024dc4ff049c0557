"""Splines and polynomials, each written as a polynomial on every interval between some edges."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from torchlogit.data.features.graph import Graph
from torchlogit.data.features.terms.values import Distribution, onnx_places

_DEGREE = 3  # of a spline, which stays continuous if a knot is repeated up to this many times
_GRAM_VALUES = 2**12  # enough to make a spline's features nearly uncorrelated
_BEND_DECAY = 1.5  # the spread of each bend is this many times that of the next
_FLOOR = 1e-12  # of the largest variance among a spline's features


@dataclass(frozen=True)
class Basis:
    """Functions of t = (x - origin) / scale. Piece i ends at edge i, and the last has no end."""

    origin: float
    scale: float
    edges: list[float]  # in t
    coefficients: list[list[list[float]]]  # (powers of t - the piece's start, pieces, features)

    @property
    def width(self) -> int:
        return len(self.coefficients[0][0])

    def at(self, x: np.ndarray) -> np.ndarray:
        """(rows,) -> (rows, features)"""
        return self._evaluated(self._table, x)

    def slopes(self, x: np.ndarray) -> np.ndarray:
        powers = np.arange(1, len(self._table))[:, None, None]
        return self._evaluated(self._table[1:] * powers / self.scale, x)

    def onnx(self, graph: Graph, x: str, weight: np.ndarray) -> str:
        """`at(x) @ weight`, which is itself a polynomial on each piece."""
        t = graph.node("Div", graph.node("Sub", x, self.origin), self.scale)
        pieces = onnx_places(graph, t, np.array(self.edges or [np.inf]))
        t = graph.node("Sub", t, graph.node("Gather", self._starts[:, None], pieces))
        total, *lower = (
            graph.node("Gather", table, pieces) for table in self._table[::-1] @ weight
        )
        for each in lower:
            total = graph.node("Add", graph.node("Mul", total, t), each)
        return total

    @cached_property
    def _table(self) -> np.ndarray:
        return np.array(self.coefficients)

    @cached_property
    def _starts(self) -> np.ndarray:
        return np.array([0.0, *self.edges])

    def _evaluated(self, table: np.ndarray, x: np.ndarray) -> np.ndarray:
        """By Horner's rule."""
        t = (x - self.origin) / self.scale
        pieces = np.searchsorted(self.edges, t)
        t = (t - self._starts[pieces])[:, None]
        total = table[-1].take(pieces, 0)
        for lower in table[-2::-1]:
            total *= t
            total += lower.take(pieces, 0)
        return total


LINE = Basis(0.0, 1.0, [], [[[0.0]], [[1.0]]])


def polynomial(spread: Distribution, degree: int) -> Basis:
    """As R's `poly`: orthonormal over the rows, by the three-term recurrence (Forsythe, 1957)."""
    origin = float(spread.mean(spread.values))
    scale = float(np.abs(spread.values - origin).max())
    t = (spread.values - origin) / scale
    # Each polynomial is kept both as its values and as its coefficients.
    values, before = np.ones_like(t), np.zeros_like(t)
    table, link = np.eye(degree + 2, degree + 1, -1), 0.0  # after a row of zeros, the constant
    for power in range(1, degree + 1):
        centre = spread.mean(t * values**2)
        following = (t - centre) * values - link * before
        size = math.sqrt(spread.mean(following**2))
        last, earlier = table[power], table[power - 1]
        table[power + 1] = (np.roll(last, 1) - centre * last - link * earlier) / size
        values, before, link = following / size, values, size
    columns = table[2:].T / math.sqrt(spread.weights.sum())
    return Basis(origin, scale, [], columns[:, None].tolist())


def natural_spline(spread: Distribution, freedom: int, *, repeats: bool) -> Basis:
    """It spans what R's `ns` does: cubic between knots, straight outside, and zero at the lowest x.

    The first feature is x less its lowest value. The others are the bends: uncorrelated with it and
    each other, from the smoothest up (Demmler and Reinsch, 1975). Each is smaller than the last, so
    a penalty draws the curve toward a straight line. `repeats` says whether knots may coincide.
    """
    from scipy.interpolate import BSpline
    from scipy.linalg import null_space

    origin, scale = float(spread.values[0]), float(np.ptp(spread.values))
    knots = (_knots(spread, freedom, _DEGREE if repeats else 1) - origin) / scale
    edges = np.unique([0, *knots, 1])
    ends = np.ones(_DEGREE + 1)
    splines = BSpline(np.r_[0 * ends, knots, ends], np.eye(freedom + _DEGREE), _DEGREE)
    # Each B-spline's Taylor coefficients: left of 0, from each edge, and so right of 1.
    starts = np.r_[0, edges]
    table = np.stack([splines(starts, nu) / math.factorial(nu) for nu in range(_DEGREE + 1)])
    constraints = np.concatenate([table[0, [0, -1]], table[2, [0, -1]]])
    table[2:, [0, -1]] = 0
    bends = table @ null_space(constraints / np.abs(constraints).max(1, keepdims=True))
    line = np.zeros((*table.shape[:2], 1))
    line[0, :, 0], line[1] = starts * scale, scale
    rough = Basis(origin, scale, edges.tolist(), np.concatenate([line, bends], 2).tolist())
    if freedom == 1:
        return rough
    bends = _smoothest_first(rough, spread.thinned(_GRAM_VALUES))
    bends /= _BEND_DECAY ** np.arange(1, freedom)
    return Basis(origin, scale, edges.tolist(), np.concatenate([line, bends], 2).tolist())


def _knots(spread: Distribution, freedom: int, most_repeats: int) -> np.ndarray:
    """At quantiles of the rows; or where ties spoil those, at quantiles of the different values."""
    knots = spread.cuts(freedom)
    inside = (knots > spread.values[0]) & (knots < spread.values[-1])
    if inside.all() and np.unique(knots, return_counts=True)[1].max(initial=0) <= most_repeats:
        return knots
    return Distribution(spread.values, np.ones_like(spread.weights)).cuts(freedom)


def _smoothest_first(rough: Basis, spread: Distribution) -> np.ndarray:
    """The bends of a line and its bends, with a variance of 1. (powers, pieces, bends)"""
    table, features = np.array(rough.coefficients), rough.at(spread.values)
    features -= spread.mean(features)
    covariance = features.T @ (features * (spread.weights / spread.weights.sum())[:, None])
    slopes = covariance[0, 1:] / covariance[0, 0]
    variances, axes = np.linalg.eigh(covariance[1:, 1:] - np.outer(covariance[1:, 0], slopes))
    whitening = axes / np.sqrt(variances.clip(min=_FLOOR * variances.max()))
    bends = (table[..., 1:] - table[..., :1] * slopes) @ whitening
    # Second derivatives are straight on each piece, so Simpson's rule integrates their products.
    lengths = np.diff(rough.edges)[:, None]
    samples = [
        (2 * bends[2, 1:-1] + 6 * bends[3, 1:-1] * lengths * place) * np.sqrt(lengths * share)
        for place, share in ((0, 1 / 6), (0.5, 4 / 6), (1, 1 / 6))
    ]
    bends = bends @ np.linalg.svd(np.concatenate(samples), full_matrices=False).Vh[::-1].T
    return bends * np.where(bends[1, 0] < 0, -1, 1)  # so that every fold has the same signs
