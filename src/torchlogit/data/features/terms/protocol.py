"""What a term offers, and how one is learnt."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from torchlogit.data.features.graph import Graph
from torchlogit.data.features.terms.oddities import Oddities
from torchlogit.data.sources.table import Block

MISSING_LEVEL = "(missing)"  # how feature names show a missing value

Summary = TypeVar("Summary")
Tally = dict[Any, float]  # row weight by value, such as by level or by word


class Entries(NamedTuple):
    """Nonzero features of a block. A single feature or value holds for all of `rows`."""

    rows: np.ndarray  # in increasing order
    features: np.ndarray | int  # counted from the term's first
    values: np.ndarray | float


class Encoding(NamedTuple):
    """What a term makes of a block."""

    entries: list[Entries]
    unseen: np.ndarray = np.zeros(0, np.int64)  # the rows that hold what training never saw


class Reference(NamedTuple):
    level: str
    feature: str  # its name as one
    place: int | None  # among the term's features; None if it was left out of them
    levels: int | None = None  # the first features, if only so many are measured against it


class Term(Protocol):
    """A learnt rule from columns to features. It holds only data, and never changes."""

    @property
    def name(self) -> str:
        """What `explain` and warnings call it. A term of one plain column has that name."""

    @property
    def columns(self) -> list[str]:
        """The fields that it reads."""

    @property
    def width(self) -> int:
        """The number of features."""

    @property
    def entries(self) -> int:
        """About how many of them a row has that are not zero."""

    @property
    def features(self) -> list[str]:
        """Their names."""

    @property
    def standardised(self) -> Sequence[int]:
        """The features that `standardize` applies to. Indicators are penalised as they are."""

    def reference_level(self) -> Reference | None:
        """The level that its features are measured against, if they are levels."""

    def stand_in(self) -> np.ndarray | None:
        """The features that score an unseen row. None if `encode` gives such rows its own.

        A term with a stand-in gets a flag in the scoring matrix, whose coefficient is that of
        these features together. So an unseen row costs one entry, and the matrix stays sparse.
        """

    def encode(self, block: Block) -> Encoding:
        """Of a typed block. `block.place` words the place of a bad value."""

    def slopes(self, block: Block, column: str) -> list[Entries]:
        """The features' derivatives by a column that it reads. Entries of one place add up."""

    def inspect(self, block: Block, encoding: Encoding) -> Oddities:
        """How rows that are being scored differ from the training rows."""

    def notes(self, oddities: Oddities, rows: int) -> Iterator[str]:
        """What to tell the user, from the sum of `inspect` over this many rows."""

    def describe(self) -> str:
        """What was learnt, for the user. It may be empty."""

    def state(self) -> dict[str, Any]:
        """Plain values for the model file."""

    def onnx(self, graph: Graph, weight: np.ndarray) -> str:
        """Add the nodes that give this term's share of the logits. (rows, outputs)

        `weight` has a row for each feature, then one for the flag if there is a stand-in.
        """


class OfOneColumn:
    """What holds for most terms that are named for their one column. Each overrides the rest."""

    name: str

    @property
    def columns(self) -> list[str]:
        return [self.name]

    def reference_level(self) -> Reference | None:
        return None

    def stand_in(self) -> np.ndarray | None:
        return None

    def slopes(self, block: Block, column: str) -> list[Entries]:
        return []


class Learner(Protocol[Summary]):
    """Learns a term from a summary of the rows, so that blocks and ranks can be added up."""

    def summarise(self, block: Block, weights: np.ndarray) -> Summary:
        """Of a block of training rows."""

    def merge(self, ours: Summary, theirs: Summary) -> Summary:
        """Of both. It may change `ours`."""

    def learn(self, summary: Summary, total_weight: float) -> Term:
        """From the summary of all training rows."""


def whole_entries(term: Term, encoding: Encoding) -> list[Entries]:
    """With the stand-in's features written out for the unseen rows, in place of a flag."""
    stand_in, unseen = term.stand_in(), encoding.unseen
    if stand_in is None or not len(unseen):
        return encoding.entries
    features, values = (np.tile(each, len(unseen)) for each in (np.arange(term.width), stand_in))
    return [*encoding.entries, Entries(unseen.repeat(term.width), features, values)]


def merge_tallies(ours: Tally, theirs: Tally) -> Tally:
    for value, weight in theirs.items():
        ours[value] = ours.get(value, 0.0) + weight
    return ours


def flattened(
    entries: Sequence[Entries], dtype: DTypeLike
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The row, feature and value of every entry."""
    entries = entries or [Entries(np.zeros(0, np.int32), 0, 0.0)]
    lengths = [len(each.rows) for each in entries]
    rows = _joined([each.rows for each in entries], lengths, np.int32)
    features = _joined([each.features for each in entries], lengths, np.int32)
    return rows, features, _joined([each.values for each in entries], lengths, dtype)


def _joined(parts: Sequence[ArrayLike], lengths: Sequence[int], dtype: DTypeLike) -> np.ndarray:
    """A part that is one number is repeated to its length."""
    arrays = [np.broadcast_to(part, length) for part, length in zip(parts, lengths, strict=True)]
    return np.concatenate(arrays, dtype=dtype, casting="unsafe")
