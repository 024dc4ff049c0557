"""A fit's encoded rows as loaders for a Trainer. Batches are cut whole, never row by row."""

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor, nn

from torchlogit.core.matrix.chunk import Chunk, join
from torchlogit.core.matrix.rows import Rows
from torchlogit.fitting.training.batch import Minibatch
from torchlogit.fitting.training.job import Validation

_BUFFER_ENTRIES = 2**22  # shuffled at once: 16 MB in float32
_RUN_ENTRIES = 2**16  # read in one piece, which keeps reading from a disk fast
_BATCHES_IN_AN_EPOCH = 32  # by default, within these sizes:
_SMALLEST_BATCH, _LARGEST_BATCH = 32, 1024


class AllRows:
    """A loader whose one batch is itself: this rank's `rows`, which a step reads in chunks."""

    def __init__(self, rows: Rows) -> None:
        self.rows = rows

    def __len__(self) -> int:
        return 1

    def __iter__(self) -> Iterator["AllRows"]:
        yield self

    def to(self, *_: object, **__: object) -> "AllRows":
        """For Lightning. The rows are already placed."""
        return self


class ShuffledBatches:
    """Every rank has the same number of batches, and some may be empty.

    The order comes from the seed and `epoch` alone, so a resumed run shuffles as an unbroken one.
    """

    def __init__(self, rows: Rows, batch_size: int | None, seed: int) -> None:
        mine = sum(int(_counted(chunk).sum()) for chunk in rows.chunks)
        present = sum(rows.ranks.gather(mine))
        usual = min(_LARGEST_BATCH, max(_SMALLEST_BATCH, present // _BATCHES_IN_AN_EPOCH))
        self.rows, self.seed, self.epoch = rows, seed, 0
        self.size = min(present, batch_size or usual)  # over all ranks
        self.buffers = min(math.ceil(rows.entries / _BUFFER_ENTRIES) or 1, present // self.size)
        self.steps = math.ceil(present / self.size / self.buffers)  # in each buffer
        self.empty = _empty_batch(rows)

    def __len__(self) -> int:
        return self.buffers * self.steps

    def __iter__(self) -> Iterator[Minibatch]:
        random = np.random.default_rng([self.seed, self.epoch, self.rows.ranks.rank])
        for buffer in self._buffers(random):
            if buffer is None:
                yield from [self.empty] * self.steps
                continue
            present = _counted(buffer).nonzero()[:, 0]
            order = torch.from_numpy(random.permutation(len(present))).to(present.device)
            if buffer.in_sets:  # each set's rivals follow its first
                places = order[buffer.targets.cumsum(0) - 1]
                yield from self._cut(buffer.take(places.argsort(stable=True)))
            else:
                yield from self._cut(buffer.take(present[order]))

    def _cut(self, shuffled: Chunk) -> list[Minibatch]:
        """Into nearly equal batches. All at once, while this code is still in the cache."""
        size, longer = divmod(len(shuffled), self.steps)
        starts = [step * size + min(step, longer) for step in range(self.steps + 1)]
        parts = shuffled.cut([slice(*ends) for ends in pairwise(starts)])
        return [Minibatch.of(shuffled.take(p)) if p.start < p.stop else self.empty for p in parts]

    def _buffers(self, random: np.random.Generator) -> Iterator[Chunk | None]:
        """Deal short runs of rows from all over the data into buffers that fit in memory."""
        runs = [(chunk, span) for chunk in self.rows.chunks for span in _runs(chunk)]
        # Each buffer gets one of every few neighbours, so sorted rows are spread evenly.
        rounds = np.arange(math.ceil(len(runs) / self.buffers) * self.buffers)
        for hand in random.permuted(rounds.reshape(-1, self.buffers), axis=1).T:
            dealt = [
                chunk.take(span) for chunk, span in (runs[at] for at in hand[hand < len(runs)])
            ]
            yield next(iter(self.rows.with_chunks([join(dealt)]))) if dealt else None


class ValidationBatches:
    """A batch for each chunk, and at least one on every rank."""

    def __init__(self, validation: Validation, linear: nn.Linear) -> None:
        self.validation, self.linear = validation, linear
        self.empty = _empty_batch(validation.rows, linear.in_features)

    def __len__(self) -> int:
        return max(1, len(self.validation.rows.chunks))

    def __iter__(self) -> Iterator[Minibatch]:
        if not self.validation.rows.chunks:
            yield self.empty
        for chunk in self.validation.rows:
            yield Minibatch.of(self._narrowed(chunk))

    def _narrowed(self, chunk: Chunk) -> Chunk:
        """The model has no weights for levels unseen in training, so their part is an offset."""
        width = self.linear.in_features
        if chunk.x.shape[1] == width:
            return chunk
        columns = torch.arange(chunk.x.shape[1], device=chunk.targets.device)
        weight = self.validation.encoder.extend(self.linear.weight.detach().double())
        offset = chunk.x.columns(columns[width:]).times(weight[:, width:])
        if chunk.offset is not None:
            offset += chunk.offset[:, None]
        return replace(chunk, x=chunk.x.columns(columns[:width]), offset=offset)


def _counted(chunk: Chunk) -> Tensor:
    """Mark one row of each observation that has any weight."""
    return chunk.targets > 0 if chunk.in_sets else chunk.row_weights() > 0


def _runs(chunk: Chunk) -> list[slice]:
    step = max(1, _RUN_ENTRIES * len(chunk) // max(1, chunk.x.values.numel()))
    return chunk.blocks(step)


def _empty_batch(rows: Rows, width: int | None = None) -> Minibatch:
    """For a rank with no rows left, which must still take the step. Another may know its form."""
    mine: list[Tensor] = [chunk.targets[:0].cpu().clone() for chunk in rows.chunks[:1]]
    targets = next(each for rank in rows.ranks.gather(mine) for each in rank)
    return Minibatch(rows.zeros(0, width or rows.width), targets.to(rows.device))
