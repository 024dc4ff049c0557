"""A column of equally long lists of numbers, such as embeddings: a feature for each place."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from torchlogit.data.features.graph import Graph, not_exportable
from torchlogit.data.features.terms.oddities import Oddities, Oddity
from torchlogit.data.features.terms.protocol import Encoding, Entries, OfOneColumn
from torchlogit.data.sources.table import Block
from torchlogit.errors import DataError, count, quote

_ADVICE = "Give them one length, or train with this column in ignore."


@dataclass(frozen=True)
class Vector(OfOneColumn):
    """A missing number, or a whole missing list, becomes the mean."""

    name: str
    means: list[float]

    @property
    def width(self) -> int:
        return len(self.means)

    @property
    def entries(self) -> int:
        return self.width

    @property
    def features(self) -> list[str]:
        return [f"{self.name}[{at}]" for at in range(self.width)]

    @property
    def standardised(self) -> range:
        return range(self.width)

    def encode(self, block: Block) -> Encoding:
        values = as_matrix(block, self.name, self.width)
        missing = np.isnan(values)
        if missing.any():
            values = np.where(missing, self.means, values)
        entries = [Entries(block.rows, at, column) for at, column in enumerate(values.T)]
        return Encoding(entries, unseen=missing.any(1).nonzero()[0])

    def inspect(self, block: Block, encoding: Encoding) -> Oddities:
        return Counter({Oddity.BLANK: len(encoding.unseen)})

    def notes(self, oddities: Oddities, rows: int) -> Iterator[str]:
        if blank := oddities[Oddity.BLANK]:
            yield f"{count(blank, 'row')} with missing values, scored as the training average."

    def describe(self) -> str:
        return count(self.width, "number")

    def state(self) -> dict[str, Any]:
        return {"means": self.means}

    def onnx(self, graph: Graph, weight: np.ndarray) -> str:
        raise not_exportable(self.columns)


class _Sums(NamedTuple):
    """For each place, over the rows that have a value there. Empty if no row has a list."""

    values: np.ndarray
    weights: np.ndarray


@dataclass(frozen=True)
class VectorLearner:
    name: str

    def summarise(self, block: Block, weights: np.ndarray) -> _Sums:
        values = as_matrix(block, self.name)
        present = ~np.isnan(values)
        sums = np.einsum("r,rc->c", weights, np.where(present, values, 0))
        return _Sums(sums, np.einsum("r,rc->c", weights, present))

    def merge(self, ours: _Sums, theirs: _Sums) -> _Sums:
        widths = len(ours.values), len(theirs.values)
        if not all(widths):
            return ours if widths[0] else theirs
        if widths[0] != widths[1]:
            raise DataError(
                f"Column {quote(self.name)} has lists of {widths[0]:,} numbers and of "
                f"{widths[1]:,}. {_ADVICE}"
            )
        return _Sums(ours.values + theirs.values, ours.weights + theirs.weights)

    def learn(self, summary: _Sums, total_weight: float) -> Vector:
        means = summary.values / np.where(summary.weights > 0, summary.weights, 1)
        return Vector(self.name, means.tolist())


def as_matrix(block: Block, column: str, width: int | None = None) -> np.ndarray:
    """With NaN for missing. Without `width`, the first list sets it. (rows, width)"""
    cells = block.cells(column)
    lengths = cells.list.len().fill_null(0).to_numpy()
    filled = lengths > 0
    width = int(lengths[filled.argmax()]) if width is None else width
    if (odd := filled & (lengths != width)).any():
        row = int(odd.argmax())
        raise DataError(
            f"{block.place(row, column)} has {count(int(lengths[row]), 'number')}, "
            f"but other rows have {width:,}. {_ADVICE}"
        )
    values = cells.explode(empty_as_null=False, keep_nulls=False).to_numpy()
    values = values.reshape(np.count_nonzero(filled), width)
    if not filled.all():
        present, values = values, np.full((len(cells), width), np.nan, values.dtype)
        values[filled] = present
    if (infinite := np.isinf(values).any(1)).any():
        raise DataError(f"{block.place(int(infinite.argmax()), column)} has an infinite value.")
    return values
