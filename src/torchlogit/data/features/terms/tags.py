"""A column of lists of texts: an indicator for each tag."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import polars as pl

from torchlogit import limits
from torchlogit.data.columns.tokens import Counted, counted
from torchlogit.data.features.graph import Graph, not_exportable
from torchlogit.data.features.terms.oddities import Oddities
from torchlogit.data.features.terms.protocol import (
    Encoding,
    Entries,
    OfOneColumn,
    Tally,
    merge_tallies,
)
from torchlogit.data.sources.table import Block
from torchlogit.errors import DataError, count, listing, quote

_TAGS_SHOWN = 3  # so that a description or a note fits on a line


@dataclass(frozen=True)
class Tags(OfOneColumn):
    name: str
    tags: list[str]

    standardised = ()
    entries = 1

    @property
    def width(self) -> int:
        return len(self.tags)

    @property
    def features(self) -> list[str]:
        return [f"{self.name}={tag}" for tag in self.tags]

    def encode(self, block: Block) -> Encoding:
        known = block.derived(self.name, _counted_tags).of_known(pl.Enum(self.tags))
        rows, places = known.tocoo().coords
        return Encoding([Entries(rows, places, 1.0)])

    def inspect(self, block: Block, encoding: Encoding) -> Oddities:
        tags = block.derived(self.name, _counted_tags).tokens
        return Counter(tags.filter(~tags.is_in(self.tags)).head(_TAGS_SHOWN).to_list())

    def notes(self, oddities: Oddities, rows: int) -> Iterator[str]:
        if oddities:
            yield f"ignored tags unseen in training, such as {listing([*oddities][:_TAGS_SHOWN])}."

    def describe(self) -> str:
        return f"{count(self.width, 'tag')}: {listing(self.tags, _TAGS_SHOWN)}"

    def state(self) -> dict[str, Any]:
        return {"tags": self.tags}

    def onnx(self, graph: Graph, weight: np.ndarray) -> str:
        raise not_exportable(self.columns)


@dataclass(frozen=True)
class TagsLearner:
    name: str

    def summarise(self, block: Block, weights: np.ndarray) -> Tally:
        return dict.fromkeys(block.derived(self.name, _counted_tags).tokens.to_list(), 1.0)

    def merge(self, ours: Tally, theirs: Tally) -> Tally:
        return merge_tallies(ours, theirs)

    def learn(self, summary: Tally, total_weight: float) -> Tags:
        if len(summary) > limits.LEVELS:
            raise DataError(
                f"Column {quote(self.name)} has more than {limits.LEVELS:,} tags, the limit. "
                "List it in ignore."
            )
        return Tags(self.name, sorted(summary))


def _counted_tags(cells: pl.Series) -> Counted:
    return counted(cells.list.drop_nulls())
