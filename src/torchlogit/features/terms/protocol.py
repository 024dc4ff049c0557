"""What a term offers, and how one is learnt."""

from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from torchlogit.features.graph import Graph
from torchlogit.sources.table import Block

MISSING_LEVEL = "(missing)"  # how feature names show a missing value

Tally = Counter[Any]  # row weight by value, such as by level or by word


class Entries(NamedTuple):
    """Nonzero features of a block. A single feature or value holds for all of `rows`."""

    rows: np.ndarray  # in increasing order
    features: np.ndarray | int  # counted from the term's first
    values: np.ndarray | float


class Encoding(NamedTuple):
    """What a term makes of a block."""

    entries: list[Entries]
    unseen: np.ndarray = np.zeros(0, np.int64)  # the rows that hold what training never saw


class Term(Protocol):
    """A learnt rule from columns to features. It holds only data, and never changes."""

    @property
    def name(self) -> str:
        """What `explain` and warnings call it. A term of one plain column has that name."""

    @property
    def columns(self) -> list[str]:
        """The fields that it reads."""

    @property
    def features(self) -> list[str]:
        """Their names."""

    @property
    def standardised(self) -> Sequence[int]:
        """The features that `standardize` applies to. Indicators are penalised as they are."""

    @property
    def unseen_noun(self) -> str:
        """What a warning calls a value that training never saw, such as "a level"."""

    def dropped_feature(self) -> str | None:
        """The name of a feature that was left out, as the reference for the others."""

    def stand_in(self) -> np.ndarray | None:
        """The features that score an unseen row. None if `encode` gives such rows its own.

        A term with a stand-in gets a flag in the scoring matrix, whose coefficient is that of
        these features together. So an unseen row costs one entry, and the matrix stays sparse.
        """

    def encode(self, block: Block) -> Encoding:
        """Of a typed block. `block.place` words the place of a bad value."""

    def describe(self) -> str:
        """What was learnt, for the user. It may be empty."""

    def state(self) -> dict[str, Any]:
        """Plain values for the model file."""

    def onnx(self, graph: Graph, weight: np.ndarray) -> str:
        """Add the nodes that give this term's share of the logits. (rows, outputs)

        `weight` has a row for each feature, then one for the flag if there is a stand-in.
        """


class Learner(Protocol):
    """Learns a term in two steps, so that blocks and ranks can be added up."""

    def count(self, block: Block, weights: np.ndarray, tally: Tally) -> None:
        """Add a block of training rows to `tally`."""

    def learn(self, tally: Tally, total_weight: float) -> Term:
        """From the tally of all training rows."""
