"""Some encoded rows with their targets: as many as stay in cache, or fill a GPU."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn import functional as F

from torchlogit.core.matrix.protocol import Matrix, Multiplier

_GOLDEN = 0.6180339887498949  # any irrational number would do
_CACHED_LOGITS = 2**17  # with many classes they outgrow the rows, and should stay in cache too
_FEWEST_ROWS = 1024  # or a chunk's time would go on Python


def logits_of(x: Multiplier, weight: Tensor, bias: Tensor, offset: Tensor | None = None) -> Tensor:
    """What `LogisticRegression.forward` gives, by the faster products that need no autograd."""
    logits = x.times(weight)
    logits = logits.add_(bias) if len(bias) == len(weight) else (logits.T + bias[:, None]).T
    return logits if offset is None else logits.add_(offset[:, None])


@dataclass(frozen=True)
class Chunk:
    x: Matrix
    targets: Tensor
    weights: Tensor | None  # None is all ones; a boolean mask leaves rows out without a copy
    ids: range | Tensor  # each row's place in the data set
    offset: Tensor | None = None  # added to the logit of a binary model
    in_sets: bool = False  # whether the rows are a choice's rivals, each with its set's id

    def __len__(self) -> int:
        return len(self.targets)

    def logits(self, weight: Tensor, bias: Tensor) -> Tensor:
        return logits_of(self.x, weight, bias, self.offset)

    def with_x(self, x: Matrix) -> "Chunk":
        return Chunk(x, self.targets, self.weights, self.ids, self.offset, self.in_sets)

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

    def take(self, rows: Tensor | slice, entries: int | None = None) -> "Chunk":
        def part(values: Tensor) -> Tensor:
            return values[rows] if isinstance(rows, slice) else values.index_select(0, rows)

        ids: range | Tensor
        if isinstance(self.ids, Tensor):
            ids = part(self.ids)
        else:
            ids = self.ids[rows] if isinstance(rows, slice) else rows + self.ids.start
        weights = None if self.weights is None else part(self.weights)
        offset = None if self.offset is None else part(self.offset)
        x = self.x.take(rows, entries)
        return Chunk(x, part(self.targets), weights, ids, offset, self.in_sets)

    def cut(self, parts: list[slice]) -> list[slice]:
        """Move cuts of these rows on to where a set begins. Some parts may become empty."""
        if not self.in_sets or len(parts) < 2:
            return parts
        firsts = F.pad(self.targets.nonzero()[:, 0], (0, 1), value=len(self))
        wanted = firsts.new_tensor([part.start for part in parts])
        starts = firsts[torch.searchsorted(firsts, wanted)].tolist()
        return [slice(*ends) for ends in pairwise([*starts, len(self)])]

    def blocks(self, rows: int) -> list[slice]:
        """Cut these rows into parts of about so many, which divide no set."""
        parts = self.cut([slice(start, start + rows) for start in range(0, len(self), rows)])
        return [part for part in parts if part.start < part.stop]

    def draws(self, salt: int = 0) -> Tensor:
        """A number in [0, 1) for each row, which serves as a random one.

        It depends on the row's id alone, so any chunking or sharding draws the same rows.
        Multiples of an irrational number fall in step with no periodic pattern in the data.
        """
        return self.row_ids().double().add_(0.5).mul_((_GOLDEN + salt) ** 0.5).frac_()

    def moved(self, move: Callable[[Tensor], Tensor]) -> "Chunk":
        weights = None if self.weights is None else move(self.weights)
        ids = move(self.ids) if isinstance(self.ids, Tensor) else self.ids
        offset = None if self.offset is None else move(self.offset)
        return Chunk(self.x.moved(move), move(self.targets), weights, ids, offset, self.in_sets)


def join(chunks: list[Chunk]) -> Chunk:
    """One chunk from several, of which all or none have weights, and likewise offsets."""
    offsets = [chunk.offset for chunk in chunks if chunk.offset is not None]
    weights = [chunk.weights for chunk in chunks if chunk.weights is not None]
    return Chunk(
        chunks[0].x.joined([chunk.x for chunk in chunks[1:]]),
        torch.cat([chunk.targets for chunk in chunks]),
        torch.cat(weights) if weights else None,
        _joined_ids(chunks),
        torch.cat(offsets) if offsets else None,
        chunks[0].in_sets,
    )


def _joined_ids(chunks: list[Chunk]) -> range | Tensor:
    """Neighbouring ranges make a range, which takes no memory."""
    spans = [chunk.ids for chunk in chunks if isinstance(chunk.ids, range)]
    if len(spans) == len(chunks) and all(a.stop == b.start for a, b in pairwise(spans)):
        return range(spans[0].start, spans[-1].stop)
    return torch.cat([chunk.row_ids() for chunk in chunks])


def rows_in_cache(outputs: int) -> int:
    """How many rows a chunk on the CPU may have, for the sake of their logits."""
    return max(_FEWEST_ROWS, _CACHED_LOGITS // outputs)
