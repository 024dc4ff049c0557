"""What an encoder offers: the step from a user's data to a design matrix, saved with the model."""

from collections.abc import Iterator
from typing import Any, NamedTuple, Protocol

import numpy as np
from torch import Tensor

from torchlogit.matrix.protocol import Matrix


class Encoded(NamedTuple):
    ids: range | Tensor  # each row's place in the data
    x: Matrix


class Encoder(Protocol):
    """When scoring, a design has extra columns at its end, which flag unseen category levels."""

    @property
    def width(self) -> int: ...

    @property
    def names(self) -> list[str]: ...

    def wanted(self) -> list[str]:
        """The table columns that this reads."""

    def scaled(self) -> np.ndarray:
        """Which features `standardize` applies to."""

    def spans(self) -> dict[str, list[int]]:
        """For each of the user's columns, its columns in a scoring design."""

    def prepare(self, source: Any) -> Any:
        """New data, with its columns matched and typed as in training."""

    def encode(
        self, source: Any, active: np.ndarray | None, *, scoring: bool = False
    ) -> Iterator[Encoded]:
        """This rank's active rows of a prepared source."""

    def extend(self, weight: Tensor) -> Tensor:
        """`weight`, with coefficients for the extra columns of a scoring design."""

    def fold(self, x: Tensor) -> Tensor:
        """A dense scoring design, with its extra columns spread over their features."""

    def describe(self) -> list[tuple[str, str, str]]:
        """Each column, its kind, and how it was understood."""

    def state(self) -> dict[str, Any]:
        """Plain values for the model file."""


def restore(state: dict[str, Any]) -> Encoder:
    if state["kind"] == "table":
        from torchlogit.features.table_encoder import TableEncoder

        return TableEncoder.restore(state)
    from torchlogit.features.array_encoder import ArrayEncoder

    return ArrayEncoder(int(state["width"]), bool(state["sparse"]), state["first_index"])
