"""Rows stored as compressed sparse rows (CSR)."""

from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from torchlogit.core.matrix.dense import share_memory
from torchlogit.core.matrix.kernels import cast, scratch_like
from torchlogit.runtime.process import cached_property, ignoring

_LONGEST_RUN = 256  # entries; a sum of thousands of like terms in float32 is off in its 4th digit
_ENTRIES_PER_COLUMN = 8  # the fewest in a chunk, as each one returns a whole gradient
_SPARSE_PRODUCT = 200  # the time of one in a sparse Gram matrix, against one in a dense one
_SPARSE_ROW = 20  # and of handling a row, in those sparse products
_CACHED_ENTRIES = 2**18  # up to here a transpose is made in cache, and soon repays its cost


@dataclass(frozen=True)
class Sparse:
    """CSR with sorted, distinct indices in each row."""

    starts: Tensor  # (rows + 1,)
    indices: Tensor
    values: Tensor
    width: int
    known_transpose: "Sparse | None" = None

    @classmethod
    def of(cls, matrix: Any) -> "Sparse":
        """From a scipy CSR matrix in canonical form, sharing its memory."""
        arrays = (matrix.indptr, matrix.indices, matrix.data)
        starts, indices, values = map(share_memory, arrays)
        return cls(starts, indices, values, matrix.shape[1])

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.starts) - 1, self.width

    @cached_property
    def transpose(self) -> "Sparse":
        """A second CSR: torch multiplies by a transposed view some thirty times slower."""
        if self.known_transpose:
            return self.known_transpose
        if self.values.is_cpu:
            return self._from_scipy(self.scipy().T.tocsr())
        columns, order = self.indices.sort(stable=True)
        edges = torch.arange(self.width + 1, dtype=columns.dtype, device=columns.device)
        starts = torch.searchsorted(columns, edges).to(self.starts.dtype)
        return Sparse(starts, self._rows()[order], self.values[order], self.shape[0])

    def _rows(self) -> Tensor:
        """Of each entry."""
        return torch.repeat_interleave(self.starts.diff(), output_size=len(self.values))

    def times(self, weight: Tensor) -> Tensor:
        if len(weight) == 1:
            return (self.tensor @ weight[0])[:, None]
        # On a GPU, `embedding_bag` would give the whole of a long row to one thread.
        if weight.dtype == torch.float64 or not weight.is_cpu:
            return self.tensor @ weight.T.contiguous()
        return F.embedding_bag(
            self.indices,
            weight.T.contiguous(),
            self.starts[:-1],
            mode="sum",
            per_sample_weights=self.values,
        )

    def transposed_times(self, residual: Tensor) -> Tensor:
        if self._scatters(residual):
            return self._scattered(cast(self.values, torch.float64), residual)
        return self._columns.sums(residual)

    def quick_transposed_times(self, residual: Tensor) -> Tensor:
        if self._scatters(residual):
            return self._scattered(self.values, residual)
        return self.transpose.times(residual.T).T

    def gram(self, weights: Tensor) -> Tensor | None:
        if not self.values.is_cpu or not self.shape[0]:
            return None
        lengths = self.starts.diff().double()
        if _SPARSE_PRODUCT * (lengths.square().mean() + _SPARSE_ROW) > self.width**2:
            return None
        x, weights = self.scipy().astype(np.float64), weights.double()
        scaled = x * weights.numpy()[:, None]
        sums = torch.from_numpy(scaled.sum(0))
        products = torch.cat([torch.from_numpy((x.T @ scaled).toarray()), sums[None]])
        return torch.cat([products, torch.cat([sums, weights.sum()[None]])[:, None]], 1)

    def rough(self) -> "Sparse":
        return self

    def _scatters(self, residual: Tensor) -> bool:
        """Say whether to do without the transpose. For one output it is hardly faster."""
        return residual.shape[1] == 1 and residual.is_cpu and len(self.values) > _CACHED_ENTRIES

    def _scattered(self, values: Tensor, residual: Tensor) -> Tensor:
        """Multiply by the transpose of a matrix that has these `values` in the same places."""
        flipped = copy(self._flipped_view)
        flipped.data = values.numpy()
        return torch.from_numpy(flipped @ residual[:, 0].to(values.dtype).numpy())[None]

    @cached_property
    def _flipped_view(self) -> Any:
        return self.scipy().T

    def squared(self, centre: Tensor | None = None) -> "Sparse":
        flipped = self._transpose_if_made()
        flipped = flipped and replace(flipped, values=flipped.values.square(), known_transpose=None)
        squares = torch.square(self.values, out=scratch_like(self.values))
        return Sparse(self.starts, self.indices, squares, self.width, flipped)

    @cached_property
    def _columns(self) -> "_Runs":
        return _Runs.of(self.transpose)

    def occupied(self) -> Tensor:
        occupied = self.values.new_zeros(self.width, dtype=torch.bool)
        return occupied.index_fill_(0, self.indices.long(), True)

    def peaks(self) -> Tensor:
        zeros = self.values.new_zeros(self.width)
        return zeros.scatter_reduce_(0, self.indices.long(), self.values.abs(), "amax")

    def grouped(self, weight: Tensor, owners: Tensor, groups: int) -> Tensor:
        places = (self._rows().long(), owners[self.indices])
        products = self.values * weight[self.indices]
        return weight.new_zeros(self.shape[0], groups).index_put_(places, products, accumulate=True)

    def row_entries(self) -> Tensor:
        return self.starts.diff()

    def take(self, rows: Tensor | slice, entries: int | None = None) -> "Sparse":
        if isinstance(rows, slice):
            start, stop, _ = rows.indices(self.shape[0])
            if stop - start == self.shape[0]:
                return self
            starts = self.starts[start : stop + 1]
            span = slice(*torch.stack([starts[0], starts[-1]]).tolist())
            return Sparse(starts - starts[0], self.indices[span], self.values[span], self.width)
        lengths = self.starts[rows + 1] - self.starts[rows]
        starts = _offsets(lengths)
        places = (self.starts[rows] - starts[:-1]).repeat_interleave(lengths, output_size=entries)
        places += torch.arange(len(places), dtype=places.dtype, device=places.device)
        indices, values = (part.index_select(0, places) for part in (self.indices, self.values))
        return Sparse(starts, indices, values, self.width)

    def columns(self, index: Tensor) -> "Sparse":
        if len(index) == self.width:
            return self
        if not len(index):
            return Sparse(torch.zeros_like(self.starts), self.indices[:0], self.values[:0], 0)
        flipped = self._transpose_if_made()
        if flipped is None and self.values.is_cpu:
            return self._from_scipy(self.scipy()[:, index.cpu().numpy()])
        flipped = (flipped or self.transpose).take(index)  # which reads only these columns
        return replace(flipped.transpose, known_transpose=flipped)

    def padded(self, columns: int) -> "Sparse":
        flipped = self._transpose_if_made()
        if flipped is not None:
            starts = torch.cat([flipped.starts, flipped.starts[-1:].expand(columns)])
            flipped = Sparse(starts, flipped.indices, flipped.values, flipped.width)
        return Sparse(self.starts, self.indices, self.values, self.width + columns, flipped)

    def less(self, other: "Sparse") -> "Sparse":
        return self._from_scipy((self.scipy() - other.scipy()).sorted_indices())

    def cast(self, dtype: torch.dtype, shift: Tensor | None = None) -> "Sparse":
        if shift is not None:
            # Only columns far from zero are shifted, and those have few zeros to lose.
            from scipy import sparse

            ones = sparse.csr_array(np.ones((self.shape[0], 1)))
            offset = ones @ sparse.csr_array(shift.cpu().numpy()[None])
            return self._from_scipy((self.scipy() - offset).sorted_indices()).cast(dtype)
        if dtype == self.values.dtype:
            return self
        flipped = self._transpose_if_made()
        flipped = flipped and flipped.cast(dtype)
        return Sparse(self.starts, self.indices, cast(self.values, dtype), self.width, flipped)

    def dense(self, rows: slice = slice(None)) -> Tensor:
        start, stop, _ = rows.indices(self.shape[0])
        if stop - start < self.shape[0] and self.values.is_cpu:
            return self.take(rows).dense()
        # Finding these rows' entries would make the host wait, so the rest go to two spare rows.
        places = (self._rows().clamp_(start - 1, stop).sub_(start - 1), self.indices)
        padded = self.values.new_zeros(stop - start + 2, self.width)
        return padded.index_put_(places, self.values)[1:-1]

    def moved(self, move: Callable[[Tensor], Tensor]) -> "Sparse":
        def one(matrix: Sparse, flipped: Sparse | None) -> Sparse:
            starts, indices, values = map(move, (matrix.starts, matrix.indices, matrix.values))
            return Sparse(starts, indices, values, matrix.width, flipped)

        return one(self, one(self.transpose, None))

    def joined(self, others: Sequence["Sparse"]) -> "Sparse":
        parts = (self, *others)
        starts = _offsets(torch.cat([part.starts.diff() for part in parts]))
        indices = torch.cat([part.indices for part in parts])
        return Sparse(starts, indices, torch.cat([part.values for part in parts]), self.width)

    def chunk_rows(self, entries: int) -> int:
        entries = max(entries, _ENTRIES_PER_COLUMN * self.width)
        return max(256, entries * self.shape[0] // max(1, len(self.values)))

    @cached_property
    def tensor(self) -> Tensor:
        with ignoring("Sparse (CSR tensor support|invariant checks)"):
            return torch.sparse_csr_tensor(
                self.starts,
                self.indices,
                self.values,
                self.shape,
                device=self.values.device,
                check_invariants=False,  # checked once, where the data comes in
            )

    def scipy(self) -> Any:
        from scipy import sparse

        arrays = (part.cpu().numpy() for part in (self.values, self.indices, self.starts))
        return sparse.csr_array(tuple(arrays), shape=self.shape)

    def _transpose_if_made(self) -> "Sparse | None":
        return self.known_transpose or vars(self).get("transpose")

    def _from_scipy(self, matrix: Any) -> "Sparse":
        result, device = Sparse.of(matrix), self.values.device
        starts, indices = (part.to(self.starts) for part in (result.starts, result.indices))
        return Sparse(starts, indices, result.values.to(device), result.width)


@dataclass(frozen=True)
class _Runs:
    """A transposed matrix whose long rows are cut into runs, short enough to add in float32."""

    matrix: Sparse  # a row for each run
    owners: Tensor | None = None  # the column that each run is part of; None if none was cut
    columns: int = 0

    @classmethod
    def of(cls, transpose: Sparse) -> "_Runs":
        starts, columns = transpose.starts, transpose.shape[0]
        short = starts.is_cpu and starts.diff().max() <= _LONGEST_RUN
        if short or transpose.values.dtype == torch.float64:
            return cls(transpose)
        # A run ends with its column or with a block of entries, so their number needs no counting.
        blocks = starts // _LONGEST_RUN
        runs = columns + len(transpose.values) // _LONGEST_RUN
        owners = torch.repeat_interleave(blocks.diff() + 1, output_size=runs)
        block = torch.arange(runs, dtype=starts.dtype, device=starts.device) - owners
        cuts = starts.index_select(0, owners).maximum(_LONGEST_RUN * block)
        matrix = Sparse(
            torch.cat([cuts, starts[-1:]]), transpose.indices, transpose.values, transpose.width
        )
        return cls(matrix, owners.long(), columns)

    def sums(self, residual: Tensor) -> Tensor:
        """(rows, outputs) -> (outputs, columns), in float64"""
        sums = self.matrix.times(residual.T).double()
        if self.owners is None:
            return sums.T
        places = self.owners[:, None].expand_as(sums)
        return sums.new_zeros(self.columns, sums.shape[1]).scatter_add_(0, places, sums).T


def _offsets(lengths: Tensor) -> Tensor:
    return F.pad(lengths.cumsum(0, dtype=lengths.dtype), (1, 0))
