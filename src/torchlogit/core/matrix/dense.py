"""Rows stored as one strided tensor."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from torchlogit.core.matrix import kernels
from torchlogit.runtime.process import ignoring

_CENTRE_ROWS = 9  # whose median is near enough to the centre, and which no outlier can move


@dataclass(frozen=True)
class Dense:
    values: Tensor

    @property
    def shape(self) -> tuple[int, int]:
        return self.values.shape[0], self.values.shape[1]

    @property
    def tensor(self) -> Tensor:
        return self.values

    def times(self, weight: Tensor) -> Tensor:
        return kernels.forward(self.values, weight)

    def transposed_times(self, residual: Tensor) -> Tensor:
        return kernels.exact_backward(self.values, residual)

    def quick_transposed_times(self, residual: Tensor) -> Tensor:
        return kernels.backward(self.values, residual)

    def gram(self, weights: Tensor) -> None:
        return None

    def rough(self) -> "_Rough":
        x = self.values
        centre = x[:: 1 + len(x) // _CENTRE_ROWS].median(0).values
        return _Rough(torch.sub(x, centre, out=kernels.scratch_like(x, torch.bfloat16)), centre)

    def squared(self, centre: Tensor | None = None) -> "Dense":
        x, squares = self.values, kernels.scratch_like(self.values)
        if centre is None:
            return Dense(torch.mul(x, x, out=squares))
        return Dense(torch.sub(x, centre, out=squares).square_())

    def occupied(self) -> Tensor:
        return self.values.new_ones(self.shape[1], dtype=torch.bool)

    def peaks(self) -> Tensor:
        return self.values.abs().amax(0)

    def grouped(self, weight: Tensor, owners: Tensor, groups: int) -> Tensor:
        return weight.new_zeros(self.shape[0], groups).index_add_(
            1, owners, self.values.cpu() * weight
        )

    def row_entries(self) -> int:
        return self.shape[1]

    def take(self, rows: Tensor | slice, entries: int | None = None) -> "Dense":
        x = self.values
        if isinstance(rows, slice) or not x.is_contiguous():  # `index_select` would copy it all
            return Dense(x[rows])
        return Dense(x.index_select(0, rows))

    def columns(self, index: Tensor) -> "Dense":
        if len(index) == self.shape[1]:
            return self
        return Dense(self.values.gather(1, index.expand(self.shape[0], -1)))

    def padded(self, columns: int) -> "Dense":
        x = self.values
        wide = kernels.scratch(x, (len(x), x.shape[1] + columns))
        wide[:, : x.shape[1]], wide[:, x.shape[1] :] = x, 0
        return Dense(wide)

    def less(self, other: "Dense") -> "Dense":
        dtype = torch.promote_types(self.values.dtype, torch.float32)
        return Dense(self.values.to(dtype) - other.values.to(dtype))

    def cast(self, dtype: torch.dtype, shift: Tensor | None = None) -> "Dense":
        x = self.values
        if shift is None:
            return Dense(kernels.cast(x, dtype))
        wide = torch.float64 if x.element_size() > 4 else dtype
        return Dense(kernels.scratch_like(x, wide).copy_(x).sub_(shift.to(wide))).cast(dtype)

    def dense(self, rows: slice = slice(None)) -> Tensor:
        return self.values[rows]

    def moved(self, move: Callable[[Tensor], Tensor]) -> "Dense":
        return Dense(move(self.values))

    def joined(self, others: Sequence["Dense"]) -> "Dense":
        return Dense(torch.cat([part.values for part in (self, *others)]))

    def chunk_rows(self, entries: int) -> int:
        return max(256, entries // self.shape[1])


@dataclass(frozen=True)
class _Rough:
    """Rows in bfloat16, centred first so that its few digits go on how they differ."""

    centred: Tensor
    centre: Tensor

    def times(self, weight: Tensor) -> Tensor:
        rounded = weight.bfloat16()
        return kernels.forward(self.centred, rounded).to(weight.dtype).add_(weight @ self.centre)

    def transposed_times(self, residual: Tensor) -> Tensor:
        return self.quick_transposed_times(residual).double()

    def quick_transposed_times(self, residual: Tensor) -> Tensor:
        sums = kernels.backward(self.centred, residual.bfloat16()).to(residual.dtype)
        return sums.addr_(residual.sum(0), self.centre)


def share_memory(array: np.ndarray) -> Tensor:
    """A tensor over an array's own memory, which we only read; a copy where torch cannot share."""
    if not array.dtype.isnative or any(s < 0 or s % array.itemsize for s in array.strides):
        array = array.astype(array.dtype.newbyteorder("="), order="C")
    if array.flags.writeable:
        return torch.from_numpy(array)
    with ignoring("The given NumPy array is not writable"):
        return torch.from_numpy(array)
