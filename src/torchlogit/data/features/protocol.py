"""What an encoder offers: the step from a user's data to a matrix, saved with the model."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import numpy as np
from torch import Tensor

from torchlogit.core.matrix.protocol import Matrix
from torchlogit.data.features.graph import Graph
from torchlogit.data.sources.arrays import Array, require_finite
from torchlogit.data.sources.protocol import Source
from torchlogit.options.groups import Options

if TYPE_CHECKING:
    from torchlogit.data.features.terms.protocol import Reference
    from torchlogit.data.sources.table import Table


class Encoded(NamedTuple):
    """Some rows of a source, as features."""

    ids: range | Tensor  # each row's index in the source
    x: Matrix


class Encoder(Protocol):
    """A scoring matrix has extra columns at its end, which flag values that training never saw."""

    @property
    def width(self) -> int:
        """The number of features, without the flags."""

    @property
    def names(self) -> list[str]:
        """Of the features."""

    def wanted(self) -> list[str]:
        """The table columns that this reads."""

    def list_columns(self) -> list[str]:
        """Those of them whose every cell is a list."""

    def scaled(self) -> np.ndarray:
        """Whether `standardize` applies to each feature."""

    def exempt(self, options: Options) -> np.ndarray:
        """Whether `unpenalized` names each feature."""

    def named(self, name: str, option: str) -> np.ndarray:
        """Return the features of the column, term or feature that an option names."""

    def bases(self) -> np.ndarray:
        """Say which features are of a curve's basis, and so mean nothing one at a time."""

    def term_names(self) -> list[str]: ...

    def containers(self) -> list[list[int]]:
        """Return for each term the indices of the interactions that contain it, or its columns."""

    def owners(self) -> Tensor:
        """For each column of a scoring matrix, the index of its term."""

    def categories(self) -> "list[tuple[slice, Reference]]":
        """The features of each category, and the level that they are measured against."""

    def prepare(self, source: Source) -> "Array | Table":
        """New data, with its columns matched and typed as in training."""

    def encode(
        self, source: Source, active: np.ndarray | None, *, scoring: bool = False
    ) -> Iterator[Encoded]:
        """This rank's active rows of a prepared source. An array's may not be finite."""

    def extend(self, weight: Tensor) -> Tensor:
        """`weight`, with coefficients for the flags of a scoring matrix."""

    def fold(self, x: Tensor) -> Tensor:
        """A dense scoring matrix, with each flag spread over its term's features."""

    def describe(self) -> list[tuple[str, str, str]]:
        """Each column, its kind, and how it was understood."""

    def is_sound(self) -> bool:
        """Say whether the parts that came from a model file fit each other."""

    def state(self) -> dict[str, Any]:
        """Plain values for the model file."""

    def onnx(self, graph: Graph, weight: np.ndarray) -> str:
        """Add the nodes that give the logits without their bias. (rows, outputs)

        `weight` is extended and transposed: (features and flags, outputs).
        """


def scoring_rows(encoder: Encoder, source: Source, active: np.ndarray | None) -> Iterator[Encoded]:
    """The scoring matrix of a prepared source, refusing values that are not finite."""
    for encoded in encoder.encode(source, active, scoring=True):
        require_finite(encoded.x, encoded.ids, source.name)
        yield encoded
