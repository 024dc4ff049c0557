"""Training rows as a list of chunks: in memory, on a GPU or mapped from disk, on one rank or many.

Everything a solver needs is a sum over chunks, then over ranks, divided once at the end.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from torchlogit.core.matrix.chunk import Chunk
from torchlogit.core.matrix.dense import Dense
from torchlogit.core.matrix.kernels import scratch_like
from torchlogit.runtime import lanes
from torchlogit.runtime.process import cached_property
from torchlogit.runtime.ranks import ONE_PROCESS, Ranks
from torchlogit.runtime.vectors import add_scaled

ResultT = TypeVar("ResultT")

# Bytes of a converted copy, which is cheaper than converting on every pass:
_SETTLED = 2**25  # that are always allowed
_SETTLED_NARROWER = 2**27  # and that are allowed if it is no wider than the stored rows
_BYTES_PER_GATHERED = 32  # a few float64 copies


class _Sizes(NamedTuple):
    """Each is over all ranks."""

    rows: int
    entries: int
    bytes: int  # of the entries, as they are stored
    weight: float
    chunks: int
    fewest_chunks: int  # that any rank has


@dataclass(frozen=True)
class Rows:
    """This rank's chunks. Iterating gives them on `device`, in `dtype`, ready to multiply."""

    chunks: list[Chunk]
    width: int
    device: torch.device
    ranks: Ranks = ONE_PROCESS
    dtype: torch.dtype = torch.float64
    padding: int = 0  # columns of zeros that follow the stored ones, and count in the width
    columns: Tensor | None = None  # of those two kinds, when only some are in use
    stored_width: int | None = None  # if there are such `columns`
    shift: Tensor | None = None  # subtracted from every row
    gain: Tensor | None = None  # which then multiplies every row
    streamed: bool = False  # whether the data is too large to keep much for each row
    room: float = math.inf  # bytes for each kind of working memory; see placement.py
    shared: bool = False  # whether other folds have the same chunks, so that none may copy them
    unsettled: "Rows | None" = None  # the rows that these were converted from, with all digits
    divisor: float | None = None  # if these are some of the rows, the weight of them all

    def __iter__(self) -> Iterator[Chunk]:
        return map(self.converted, self.indices)

    def across(self, work: Callable[[Chunk, int], ResultT]) -> Iterator[ResultT]:
        """Yield `work` of each chunk and its index, in order. On the CPU they share the lanes."""
        return self.each(lambda at: work(self.converted(at), at), self.indices)

    @property
    def indices(self) -> range:
        return range(len(self.chunks))

    def each(self, work: Callable[[int], ResultT], indices: range) -> Iterator[ResultT]:
        """Yield `work` of each index, in order. A GPU has one queue, so it needs no lanes."""
        return (lanes.across if self._on_cpu else map)(work, indices)

    def summed(self, parts: Iterable[Sequence[Tensor]]) -> Sequence[Tensor]:
        """Add up each chunk's tensors, over all ranks. The first chunk's are overwritten."""
        sums: Sequence[Tensor] = ()
        for part in parts:
            sums = list(map(add_scaled, sums, part)) if sums else part
        if not self._sizes.fewest_chunks:  # a rank with no rows learns the shapes from another
            shapes = max(self.ranks.gather([(each.shape, each.dtype) for each in sums]), key=len)
            sums = sums or [self.zeros(*shape).to(dtype) for shape, dtype in shapes]
        return self.ranks.sum(*sums)

    @cached_property
    def _on_cpu(self) -> bool:
        return self.device.type == "cpu"

    @cached_property
    def _ready(self) -> bool:
        """Whether the chunks are stored just as they are multiplied."""
        values = [chunk.x.values for chunk in self.chunks]
        placed = all(each.dtype == self.dtype and each.device == self.device for each in values)
        return placed and self.columns is None and not self.padding and self.in_own_units

    def converted(self, at: int) -> Chunk:
        """Return a chunk that is ready to multiply."""
        if self._ready:
            return self.chunks[at]
        chunk = self.stored(at)
        x = chunk.x.padded(self.padding) if self.padding else chunk.x
        x = x if self.columns is None else x.columns(self.columns)
        if self.gain is not None:  # before a narrower dtype could lose the values
            wide = x.cast(torch.promote_types(x.values.dtype, self.dtype), self.shift).dense()
            lifted = torch.mul(wide, self.gain.to(wide.dtype), out=scratch_like(wide))
            return chunk.with_x(Dense(lifted).cast(self.dtype))
        return chunk.with_x(x.cast(self.dtype, self.shift))

    @property
    def in_own_units(self) -> bool:
        """Whether conversion leaves the stored values as they are."""
        return self.shift is None and self.gain is None

    def on_device(self) -> Iterator[Chunk]:
        """The chunks as stored, without a cast."""
        return map(self.stored, self.indices)

    def stored(self, at: int) -> Chunk:
        """Return a chunk on the device, but with no cast."""
        chunk = self.chunks[at]
        # On the stream that computes, where the allocator reuses each chunk's memory for the next.
        return chunk if chunk.targets.device == self.device else chunk.moved(self._sent)

    def _sent(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.device, non_blocking=True)

    def entries_at_once(self, most: int) -> int:
        """How many numbers a step may gather and work on, where it would like `most`."""
        return int(min(most, self.room / _BYTES_PER_GATHERED))

    def mean_of(self, values: Iterable[Tensor]) -> float:
        """Return the mean over all ranks of each chunk's values, which are already weighted."""
        total = sum((each.sum(dtype=torch.float64) for each in values), self.zeros())
        return self.ranks.sum(total)[0].item() / self.total

    def zeros(self, *shape: int) -> Tensor:
        return torch.zeros(shape, dtype=torch.float64, device=self.device)

    @cached_property
    def _sizes(self) -> _Sizes:
        sums = [c.weights.sum(dtype=torch.float64) for c in self.chunks if c.weights is not None]
        unweighted = sum(len(chunk) for chunk in self.chunks if chunk.weights is None)
        total = unweighted + (sum(torch.stack(sums).tolist()) if sums else 0.0)
        stored = sum(chunk.x.values.numel() for chunk in self.chunks)
        size = sum(chunk.x.values.nbytes for chunk in self.chunks)
        mine = sum(map(len, self.chunks)), stored, size, total, len(self.chunks)
        *counts, chunks = zip(*self.ranks.gather(mine), strict=True)
        return _Sizes._make([*map(sum, counts), sum(chunks), min(chunks)])

    @property
    def count(self) -> int:
        """Rows, over all ranks."""
        return self._sizes.rows

    @property
    def entries(self) -> int:
        """Stored values, over all ranks."""
        return self._sizes.entries

    @property
    def total(self) -> float:
        """The row weight, over all ranks, that a sum is divided by."""
        return self.divisor or self._sizes.weight

    @property
    def chunk_count(self) -> int:
        """Chunks, over all ranks."""
        return self._sizes.chunks

    @property
    def dense(self) -> bool:
        return self.entries > 0.5 * self.count * self.width

    def settled(self) -> "Rows":
        """The same rows, converted once rather than on every pass, where that is little memory.

        All ranks decide alike.
        """
        share = (
            self.width / self.stored_width if self.columns is not None and self.stored_width else 1
        )
        size = self.entries * share * self.dtype.itemsize
        most = min(self.room, _SETTLED_NARROWER if size <= self._sizes.bytes else _SETTLED)
        too_large = size > most * self.ranks.size
        if too_large or self._ready or (self.shared and share == 1):
            return self
        unsettled = self.unsettled or self
        chunks = list(self.across(lambda chunk, _: chunk))
        return replace(
            self, chunks=chunks, padding=0, columns=None, shift=None, gain=None, unsettled=unsettled
        )

    def in_float64(self) -> "Rows":
        if self.dtype == torch.float64:
            return self
        return replace(self.unsettled or self, dtype=torch.float64).settled()

    def with_chunks(self, chunks: list[Chunk]) -> "Rows":
        """Other rows, stored and converted as these are."""
        return replace(self, chunks=chunks, unsettled=None, shared=False)

    def with_padding(self, padding: int) -> "Rows":
        """Return rows that are as they were stored, but for this many columns of zeros."""
        if padding == self.padding:
            return self
        unsettled = self.unsettled and self.unsettled.with_padding(padding)
        width = self.width - self.padding + padding
        return replace(self, width=width, padding=padding, unsettled=unsettled)

    def with_columns(self, columns: Tensor) -> "Rows":
        """Only the columns of an increasing index."""
        stored = columns if self.columns is None else self.columns[columns]
        shift, gain = (each if each is None else each[columns] for each in (self.shift, self.gain))
        unsettled = self.unsettled and self.unsettled.with_columns(columns)
        stored_width = self.width if self.columns is None else self.stored_width
        return replace(
            self,
            columns=stored,
            width=len(columns),
            stored_width=stored_width,
            shift=shift,
            gain=gain,
            unsettled=unsettled,
        )
