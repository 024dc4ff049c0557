"""The products of several terms' features."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from torchlogit.data.features.graph import Graph
from torchlogit.data.features.terms.oddities import Oddities
from torchlogit.data.features.terms.protocol import (
    Encoding,
    Entries,
    Term,
    flattened,
    whole_entries,
)
from torchlogit.data.sources.table import Block
from torchlogit.errors import count


class _Features(NamedTuple):
    """Entries in the order of their rows."""

    rows: np.ndarray
    features: np.ndarray
    values: np.ndarray
    width: int


@dataclass(frozen=True)
class Interaction:
    """A cell is one feature of each factor, with the last factor's changing fastest.

    The factors have every level. A cell's pattern says which of them are off their reference level,
    and the cells of a `dropped` pattern get no feature, because earlier terms already span them.
    """

    factors: Sequence[Term]
    dropped: Sequence[Sequence[int]] = ()  # each lists places among the factors

    @property
    def name(self) -> str:
        return ":".join(factor.name for factor in self.factors)

    @property
    def columns(self) -> list[str]:
        return list(dict.fromkeys(name for factor in self.factors for name in factor.columns))

    @property
    def width(self) -> int:
        return len(self._kept)

    @property
    def entries(self) -> int:
        return math.prod(factor.entries for factor in self.factors)

    @property
    def features(self) -> list[str]:
        cells = list(product(*(factor.features for factor in self.factors)))
        return [":".join(cells[at]) for at in self._kept]

    @cached_property
    def standardised(self) -> list[int]:
        """Those with a factor that is in the user's units."""
        marks = (np.isin(np.arange(each.width), each.standardised) for each in self.factors)
        return reduce(np.logical_or.outer, marks).ravel()[self._kept].nonzero()[0].tolist()

    def reference_level(self) -> None:
        return None

    def stand_in(self) -> None:
        return None

    def encode(self, block: Block) -> Encoding:
        encodings = [factor.encode(block) for factor in self.factors]
        parts = list(map(whole_entries, self.factors, encodings))
        unseen = reduce(np.union1d, (encoding.unseen for encoding in encodings))
        return Encoding(self._product(parts, len(block.rows)), unseen)

    def slopes(self, block: Block, column: str) -> list[Entries]:
        """By the product rule."""
        parts = [whole_entries(factor, factor.encode(block)) for factor in self.factors]
        found = []
        for at, factor in enumerate(self.factors):
            if column in factor.columns and (own := factor.slopes(block, column)):
                found += self._product([*parts[:at], own, *parts[at + 1 :]], len(block.rows))
        return found

    def inspect(self, block: Block, encoding: Encoding) -> Oddities:
        return Counter()  # the encoder asks the factors

    def notes(self, oddities: Oddities, rows: int) -> Iterator[str]:
        return iter(())

    def describe(self) -> str:
        return count(self.width, "product")

    def state(self) -> dict[str, Any]:
        return {"dropped": self.dropped}  # the catalogue adds the factors

    def onnx(self, graph: Graph, weight: np.ndarray) -> str:
        by_cell = np.zeros((len(self._slots), weight.shape[1]))
        by_cell[self._kept] = weight
        first, *others = self.factors
        # The first factor picks the weights of all the rest, and each of those then sums its own.
        width = by_cell.size // first.width
        total = _share(graph, first, by_cell.reshape(first.width, width))
        for factor in others:
            width //= factor.width
            features = graph.node("Unsqueeze", _share(graph, factor, np.eye(factor.width)), [2])
            grid = graph.node("Reshape", total, [-1, factor.width, width])
            total = graph.node("ReduceSum", graph.node("Mul", grid, features), [1], keepdims=0)
        return total

    @cached_property
    def _kept(self) -> np.ndarray:
        """The cells that have a feature."""
        bits = []
        for at, factor in enumerate(self.factors):
            reference = factor.reference_level()
            off = reference is not None and np.arange(factor.width) != reference.place
            bits.append(np.broadcast_to(off, factor.width) * 2**at)
        patterns = reduce(np.add.outer, bits).ravel()
        dropped = [sum(2**at for at in pattern) for pattern in self.dropped]
        return np.flatnonzero(~np.isin(patterns, dropped))

    @cached_property
    def _slots(self) -> np.ndarray:
        """Each cell's feature, or -1."""
        slots = np.full(math.prod(factor.width for factor in self.factors), -1)
        slots[self._kept] = np.arange(self.width)
        return slots

    def _product(self, parts: Sequence[Sequence[Entries]], height: int) -> list[Entries]:
        ordered = []
        for factor, entries in zip(self.factors, parts, strict=True):
            rows, features, values = flattened(entries, np.float64)
            runs = sum(len(each.rows) > 0 for each in entries)  # each is in order by itself
            order = rows.argsort(kind="stable") if runs > 1 else slice(None)
            ordered.append(_Features(rows[order], features[order], values[order], factor.width))
        rows, cells, values, _ = reduce(lambda a, b: _pairs(a, b, height), ordered)
        slots = self._slots[cells]
        kept = np.flatnonzero(slots >= 0)
        return [Entries(rows[kept], slots[kept], values[kept])]


def factors_of(term: Term) -> Sequence[Term]:
    return term.factors if isinstance(term, Interaction) else [term]


def _pairs(first: _Features, second: _Features, height: int) -> _Features:
    """Each entry of the first with each entry of the second that is in its row."""
    ours, theirs = _partners(first.rows, second.rows, height)
    features = first.features[ours] * second.width + second.features[theirs]
    values = first.values[ours] * second.values[theirs]
    return _Features(first.rows[ours], features, values, first.width * second.width)


def _partners(
    first: np.ndarray, second: np.ndarray, height: int
) -> tuple[np.ndarray | slice, np.ndarray]:
    """The places of each pair of entries that share a row, from the entries' rows."""
    if np.array_equal(second, np.arange(height)):  # as a number or a category nearly always gives
        return slice(None), first
    sizes = np.bincount(second, minlength=height)
    repeats = sizes[first]
    ours = np.repeat(np.arange(len(repeats)), repeats)
    return ours, np.arange(len(ours)) + (sizes.cumsum()[first] - repeats.cumsum())[ours]


def _share(graph: Graph, factor: Term, weight: np.ndarray) -> str:
    """The factor's features times `weight`, in ONNX."""
    stand_in = factor.stand_in()
    return factor.onnx(
        graph, weight if stand_in is None else np.vstack([weight, stand_in @ weight])
    )
