"""A block of the Hessian for each output, estimated from a few rows and kept up to date.

In real data a few rows have enormous leverage: a rarely lit pixel, once standardised, or a
transformer's first token. So a row is drawn for an output in proportion to its curvature times its
leverage on that output's exact diagonal (after Drineas, Mahoney and Muthukrishnan, 2006).

Such rows also gain and lose their curvature from one step to the next, so the blocks go stale at
once. Each is mended by adding or subtracting only the rows whose weight has doubled or halved.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from torchlogit.matrix import kernels
from torchlogit.matrix.chunk import Chunk
from torchlogit.matrix.selection import Picked, picked
from torchlogit.objective.coordinates import feature_part, with_bias
from torchlogit.objective.objective import Objective, Point
from torchlogit.solvers.linear_algebra import cholesky
from torchlogit.solvers.preconditioners import (
    Preconditioner,
    curvatures,
    inverse_of,
    leverages,
    raise_missed,
    survey,
)

_WORTH_MENDING = 0.05  # a row's change of leverage, as a share of a drawn row's
_TRUSTED = 1e-4  # of a sum's largest value: less than this, left by subtracting, has no digits
_ROUNDINGS = 1000  # of the diagonal, added so that a mended block still has a factor
_GATHERED = 2**22  # entries of rows to work on at once; an eighth as many, of blocks, stay in cache


@dataclass
class Blocks:
    """This rank's sums of weighted outer products of centred rows, each with a 1 for the bias.

    One array has the sums above its diagonal, and their Cholesky factors on and below it.
    """

    centre: Tensor  # (features,)
    triangles: Tensor  # (blocks, features + 1, features + 1)
    sampled: Tensor  # the sums' diagonals, (blocks, features + 1)
    exact: Tensor  # the diagonals over all the rows
    peak: Tensor  # the largest that those have been
    held: list[Tensor]  # for each chunk, each row's weight in each block, if there is room for it
    rank: int

    @classmethod
    def empty(cls, objective: Objective, point: Point, count: int) -> "Blocks":
        """Measure the columns for `count` blocks: one for each output, or one for them all."""
        rows, width = objective.rows, objective.shape[1]
        found = survey(objective, point, spread=True, shared=count == 1)
        spread = found.spread + found.total[:, None] * (found.mean - found.centre).square()
        exact = with_bias(spread, found.total).to(rows.dtype).contiguous()
        triangles, sampled = exact.new_zeros(count, width, width), torch.zeros_like(exact)
        return cls(
            found.centre.to(rows.dtype), triangles, sampled, exact, exact, [], rows.ranks.rank
        )

    def is_mendable(self, objective: Objective, ridge: Tensor) -> bool:
        """Say whether it knows its rows, which it may not after resuming, and has its digits."""
        rows = objective.rows
        same_rows = [*map(len, self.held)] == [*map(len, rows.chunks)]
        known = all(rows.ranks.gather(same_rows and self.rank == rows.ranks.rank))
        return known and bool((_TRUSTED * self.peak <= self.exact + ridge).all())

    def mend(self, objective: Objective, point: Point, ridge: Tensor, sample: int) -> None:
        """Make each block the estimate at this point, from about `sample` rows."""
        rows, shared = objective.rows, len(self.triangles) == 1
        inverse = inverse_of(self.exact + ridge, rows.dtype)
        exact, kept = torch.zeros_like(self.exact), []
        for chunk, curvature in curvatures(objective, point, shared=shared):
            squares = chunk.x.squared(self.centre)
            exact += with_bias(squares.quick_transposed_times(curvature), curvature.sum(0))
            if objective.keeps_logits:
                kept.append(leverages(squares, inverse))
        (exact,) = rows.ranks.sum(exact)
        rates = sample / torch.linalg.vecdot(exact, inverse)
        self.exact = exact.div_(rows.total)
        self.peak = self.peak.maximum(self.exact)

        def changes() -> Iterator[tuple[Chunk, tuple[Tensor, Tensor], Tensor]]:
            for at, (chunk, curvature) in enumerate(curvatures(objective, point, shared=shared)):
                leverage = kept[at] if kept else leverages(chunk.x.squared(self.centre), inverse)
                held = self.held[at] if self.held else torch.zeros_like(curvature)
                change, worth = _change(held, curvature, leverage * rates, chunk.draws())
                yield chunk, (held, change), worth.T

        self.triangles.diagonal(dim1=1, dim2=2).copy_(self.sampled)
        gatherer, now_held = _Gatherer(self, objective), []
        for some in picked(changes, rows.device):
            (held, change), places = some.item, (some.rows, some.groups)
            gatherer.add(some, change[places] / rows.total)
            if objective.keeps_logits:
                now_held.append(held.index_put_(places, held[places] + change[places]))
        gatherer.flush()
        self.held, self.sampled = now_held, self.triangles.diagonal(dim1=1, dim2=2).clone()

    def factored(self, objective: Objective, ridge: Tensor) -> Preconditioner:
        """Return the preconditioner, which shares these blocks' memory until they next change."""
        dtype, free = objective.rows.dtype, objective.coordinates.free
        lower = free.new_ones(len(free), len(free)).tril_()
        step = (
            1
            + objective.rows.entries_at_once(_GATHERED // (8 if free.is_cpu else 1))
            // lower.numel()
        )
        for part, exact in zip(self.triangles.split(step), self.exact.split(step), strict=True):
            factors, _ = cholesky(_summed(objective, part, exact, ridge).mT, dtype)
            torch.where(lower, factors, part, out=part)
        return Preconditioner(with_bias(self.centre, 0.0)[None], free.to(dtype), self.triangles)


def shared(objective: Objective, point: Point, ridge: Tensor, sample: int) -> Tensor:
    """Return the upper half of one block for all outputs, in float64. (features, features)"""
    blocks = Blocks.empty(objective, point, 1)
    blocks.mend(objective, point, ridge, sample)
    (block,) = _summed(objective, blocks.triangles, blocks.exact, ridge)
    return feature_part(feature_part(block).T).T.double()


def _change(held: Tensor, curvature: Tensor, rate: Tensor, draws: Tensor) -> tuple[Tensor, Tensor]:
    """Return how each row's weight in each block should change, and where that is worth doing.

    A row is drawn with the chance rate x curvature, and weighted so that the sum is unbiased.
    """
    chance = (rate * curvature).clamp_(max=1)
    due = (curvature / chance).where(draws.to(chance)[:, None] < chance, 0)
    change = due - held
    far = (due > 2 * held) | (held > 2 * due)
    return change, far & (rate.mul_(change).abs_() > _WORTH_MENDING)


def _summed(objective: Objective, triangles: Tensor, exact: Tensor, ridge: Tensor) -> Tensor:
    """Return some blocks over all the ranks, with the ridge. Only their upper halves hold."""
    (blocks,) = objective.rows.ranks.sum(triangles.clone())
    if not objective.coordinates.all_free:
        free = objective.coordinates.free
        blocks.mul_(free).mul_(free[:, None])
    diagonal = blocks.diagonal(dim1=1, dim2=2)
    raise_missed(diagonal, exact)
    diagonal.mul_(1 + _ROUNDINGS * torch.finfo(blocks.dtype).eps).add_(ridge)
    return blocks


class _Gatherer:
    """Rows wait here until a block has enough of them, since a product of a few is overhead."""

    def __init__(self, blocks: Blocks, objective: Objective) -> None:
        self.blocks = blocks
        entries = max(objective.rows.entries_at_once(_GATHERED), blocks.triangles.numel() // 8)
        self.most = entries // objective.shape[1]  # rows
        self.queues: list[list[tuple[Tensor, Tensor]]] = [[] for _ in blocks.triangles]
        self.waiting = 0

    def add(self, some: Picked[tuple[Tensor, Tensor]], weights: Tensor) -> None:
        """Add a chunk's rows, which come in a group for each block. A row may be in many."""
        x, together = some.chunk.x, len(weights) <= self.most
        rows = x.take(some.rows, some.entries).dense() if together else some.rows
        parts = zip(self.queues, rows.split(some.sizes), weights.split(some.sizes), strict=True)
        for queue, part, own in parts:
            if len(own):
                queue.append((part if together else x.take(part).dense(), own))
                self.waiting += len(own)
            if self.waiting > self.most and not together:
                self.flush()
        if self.waiting > self.most:
            self.flush()

    def flush(self) -> None:
        for queue, total in zip(self.queues, self.blocks.triangles, strict=True):
            if queue:
                x, weights = (torch.cat(parts) for parts in zip(*queue, strict=True))
                kernels.add_upper_gram(total, with_bias(x.sub_(self.blocks.centre), 1.0), weights)
            queue.clear()
        self.waiting = 0
