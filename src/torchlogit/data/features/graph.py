"""The ONNX graph that encoders and terms add to, as a protocol, so that they need no onnx."""

from collections.abc import Sequence
from typing import Protocol

from numpy.typing import ArrayLike

from torchlogit.errors import ConfigError, listing


class Graph(Protocol):
    """Each method returns the name of a value in the graph. A column is an input only once."""

    @property
    def missing_marks(self) -> Sequence[str]:
        """The cells that `read.missing` named in training."""

    def numbers(self, column: str) -> str:
        """A table's column as doubles, with NaN for missing. (rows, 1)"""

    def strings(self, column: str) -> str:
        """A table's column as text. (rows,)"""

    def matrix(self, width: int) -> str:
        """An array model's one input, as doubles. (rows, width)"""

    def node(self, operator: str, *operands: ArrayLike, **attributes: object) -> str:
        """Apply an ONNX operator. An operand is the name of an earlier value, or a constant."""

    def log_sigmoid(self, z: str) -> str:
        """The log of the sigmoid of an earlier value, with all of float64's digits."""


def not_exportable(columns: Sequence[str]) -> ConfigError:
    """ONNX has no operators that would read text and dates as we do."""
    return ConfigError(
        f"Text, date and list columns cannot be exported to ONNX: {listing(columns)}. "
        "Train without them, or turn them into numbers first."
    )
