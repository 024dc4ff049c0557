"""Training rows as a list of chunks: in memory, on a GPU or mapped from disk, on one rank or many.

Everything a solver needs is a sum over chunks, then over ranks, divided once at the end.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from torchlogit.matrix.protocol import Matrix
from torchlogit.runtime.ranks import ONE_PROCESS, Ranks

_GOLDEN = 0.6180339887498949
_SETTLED_ENTRIES = 2**25


@dataclass(frozen=True)
class Chunk:
    x: Matrix
    targets: Tensor
    weights: Tensor | None  # None is all ones; a boolean mask leaves rows out without a copy
    ids: range | Tensor  # each row's place in the data set

    def __len__(self) -> int:
        return len(self.targets)

    def weighted(self, values: Tensor) -> Tensor:
        """`values`, one row of them for each row here, times the row weights."""
        if self.weights is None:
            return values
        weights = self.weights.to(values.dtype)
        return values * (weights if values.ndim == 1 else weights[:, None])

    def row_weights(self) -> Tensor:
        return self.weighted(self.x.values.new_ones(len(self)))

    def row_ids(self) -> Tensor:
        if isinstance(self.ids, Tensor):
            return self.ids
        return torch.arange(self.ids.start, self.ids.stop, device=self.targets.device)

    def take(self, rows: Tensor | slice) -> "Chunk":
        def part(values: Tensor) -> Tensor:
            return values[rows] if isinstance(rows, slice) else values.index_select(0, rows)

        ids: range | Tensor
        if isinstance(self.ids, Tensor):
            ids = part(self.ids)
        else:
            ids = self.ids[rows] if isinstance(rows, slice) else rows + self.ids.start
        weights = None if self.weights is None else part(self.weights)
        return Chunk(self.x.take(rows), part(self.targets), weights, ids)

    def sample(self, chances: Tensor, salt: int) -> tuple["Chunk", Tensor]:
        """Keep each row with its chance, reweighted so that sums stay unbiased.

        The draw depends on the row's id alone, so any chunking or sharding keeps the same rows.
        Multiples of an irrational number fall in step with no periodic pattern in the data.
        """
        draws = self.row_ids().double().add_(0.5).mul_((_GOLDEN + salt) ** 0.5).frac_()
        kept = (draws < chances).nonzero()[:, 0]
        chunk = self.take(kept)
        return replace(chunk, weights=chunk.weighted(1 / chances[kept].clamp(max=1))), kept

    def important(self, losses: Tensor, rate: float) -> tuple["Chunk", Tensor | slice]:
        """A sample in which each row has the chance rate x weight x loss.

        A row's curvature is at most about its loss, so this keeps rare classes and the few rows
        near the boundary that hold all the curvature of a nearly separable problem.
        """
        if rate == torch.inf:
            return self, slice(None)
        return self.sample(self.weighted(losses) * rate, salt=0)

    def moved(self, move: Callable[[Tensor], Tensor]) -> "Chunk":
        weights = None if self.weights is None else move(self.weights)
        ids = move(self.ids) if isinstance(self.ids, Tensor) else self.ids
        return Chunk(self.x.moved(move), move(self.targets), weights, ids)


def join(chunks: list[Chunk]) -> Chunk:
    """One chunk from several, of which all or none have weights."""
    weights = [chunk.weights for chunk in chunks if chunk.weights is not None]
    return Chunk(
        chunks[0].x.joined([chunk.x for chunk in chunks[1:]]),
        torch.cat([chunk.targets for chunk in chunks]),
        torch.cat(weights) if weights else None,
        torch.cat([chunk.row_ids() for chunk in chunks]),
    )


@dataclass(frozen=True)
class Rows:
    """This rank's chunks. Iterating gives them on `device`, in `dtype`, ready to multiply."""

    chunks: list[Chunk]
    width: int
    device: torch.device
    ranks: Ranks = ONE_PROCESS
    dtype: torch.dtype = torch.float64
    columns: Tensor | None = None  # of the stored chunks, when only some are in use
    shift: Tensor | None = None  # subtracted from every row

    def __iter__(self) -> Iterator[Chunk]:
        for chunk in self.on_device():
            x = chunk.x if self.columns is None else chunk.x.columns(self.columns)
            yield Chunk(x.cast(self.dtype, self.shift), chunk.targets, chunk.weights, chunk.ids)

    def on_device(self) -> Iterator[Chunk]:
        """The chunks as stored, without a cast."""
        if all(chunk.targets.device == self.device for chunk in self.chunks):
            return iter(self.chunks)
        return _prefetched(self.chunks, self.device)

    def zeros(self, *shape: int) -> Tensor:
        return torch.zeros(shape, dtype=torch.float64, device=self.device)

    @cached_property
    def _sizes(self) -> list[float]:
        sizes = [0.0, 0.0, 0.0]
        for chunk in self.chunks:
            total = len(chunk) if chunk.weights is None else chunk.weights.double().sum().item()
            added = (len(chunk), chunk.x.values.numel(), total)
            sizes = [old + new for old, new in zip(sizes, added, strict=True)]
        return [sum(each) for each in zip(*self.ranks.gather(sizes), strict=True)]

    @property
    def count(self) -> int:
        """Rows, over all ranks."""
        return int(self._sizes[0])

    @property
    def entries(self) -> int:
        """Stored values, over all ranks."""
        return int(self._sizes[1])

    @property
    def total(self) -> float:
        """Row weight, over all ranks."""
        return self._sizes[2]

    @property
    def dense(self) -> bool:
        return self.entries > 0.5 * self.count * self.width

    def settled(self, share: float = 1.0) -> "Rows":
        """The same rows, converted once rather than on every pass, where that is little memory.

        `share` of the stored columns are in use. All ranks decide alike.
        """
        if self.entries * share > _SETTLED_ENTRIES * self.ranks.size:
            return self
        return replace(self, chunks=list(self), columns=None, shift=None)


def _prefetched(chunks: list[Chunk], device: torch.device) -> Iterator[Chunk]:
    """Copy each chunk from pinned memory on a side stream, while the one before is computed."""
    copying, computing = torch.cuda.Stream(device), torch.cuda.current_stream(device)

    def send(tensor: Tensor) -> Tensor:
        with torch.cuda.stream(copying):
            sent = tensor.pin_memory().to(device, non_blocking=True)
        sent.record_stream(computing)
        return sent

    computed: list[torch.cuda.Event] = []
    for chunk in chunks:
        if len(computed) == 2:  # or the host would run ahead and fill the device
            computed.pop(0).synchronize()
        sent = chunk.moved(send)
        computing.wait_stream(copying)
        yield sent
        computed.append(computing.record_event())
