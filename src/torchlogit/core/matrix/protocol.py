"""What the objective asks of stored rows, whether they are dense or sparse."""

from collections.abc import Callable, Sequence
from typing import Protocol, Self

import torch
from torch import Tensor


class Multiplier(Protocol):
    """The products that a gradient needs."""

    def times(self, weight: Tensor) -> Tensor:
        """(outputs, features) -> (rows, outputs)"""

    def transposed_times(self, residual: Tensor) -> Tensor:
        """(rows, outputs) -> (outputs, features), in float64 and with no long float32 sum"""

    def quick_transposed_times(self, residual: Tensor) -> Tensor:
        """The same in the dtype of `residual`, for where rounding only slows a solver."""


class Matrix(Multiplier, Protocol):
    """A (rows, features) matrix. No method changes it, so it may be the caller's own memory."""

    @property
    def shape(self) -> tuple[int, int]: ...

    @property
    def values(self) -> Tensor:
        """The stored entries."""

    @property
    def tensor(self) -> Tensor:
        """As `LogisticRegression` takes it: strided, or sparse CSR."""

    def gram(self, weights: Tensor) -> Tensor | None:
        """Return the rows' weighted outer products in float64, each with a last entry of 1.

        That is None unless they have so few entries that it is quicker than making them dense.
        """

    def rough(self) -> Multiplier:
        """Return products of two or three digits, in bfloat16 if the rows are dense."""

    def squared(self, centre: Tensor | None = None) -> Self:
        """The squares of the entries: about any `centre` if they are dense, or else about zero."""

    def occupied(self) -> Tensor:
        """Which columns have stored entries. (features,)"""

    def peaks(self) -> Tensor:
        """Largest magnitude in each column. (features,)"""

    def grouped(self, weight: Tensor, owners: Tensor, groups: int) -> Tensor:
        """x * weight, summed within the group that owns each column. (rows, groups), on the CPU"""

    def row_entries(self) -> Tensor | int:
        """How many each row stores."""

    def take(self, rows: Tensor | slice, entries: int | None = None) -> Self:
        """Knowing how many `entries` those rows store spares the host a wait for a GPU."""

    def columns(self, index: Tensor) -> Self:
        """The columns of an increasing index."""

    def padded(self, columns: int) -> Self:
        """The same rows, with so many columns of zeros after their own."""

    def less(self, other: Self) -> Self:
        """The difference from another matrix of the same shape."""

    def cast(self, dtype: torch.dtype, shift: Tensor | None = None) -> Self:
        """x - shift, subtracted before any digits are dropped."""

    def dense(self, rows: slice = slice(None)) -> Tensor: ...

    def moved(self, move: Callable[[Tensor], Tensor]) -> Self:
        """The same matrix, with `move` applied to every tensor that its products read."""

    def joined(self, others: Sequence[Self]) -> Self:
        """These rows, then those of `others`."""

    def chunk_rows(self, entries: int) -> int:
        """How many rows make an efficient chunk of about this many entries."""
