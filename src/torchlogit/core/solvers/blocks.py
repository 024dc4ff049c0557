"""A block of the Hessian for each output, estimated from a few rows and kept up to date.

In real data a few rows have enormous leverage: a rarely lit pixel, once standardised, or a
transformer's first token. So a row is drawn for an output in proportion to its curvature times its
leverage on that output's exact diagonal (after Drineas, Mahoney and Muthukrishnan, 2006).

Such rows also gain and lose their curvature from one step to the next, so the blocks go stale at
once. Each is mended by adding or subtracting only the rows whose weight has doubled or halved.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from torchlogit.core.matrix import kernels
from torchlogit.core.matrix.chunk import Chunk
from torchlogit.core.matrix.rows import Rows
from torchlogit.core.matrix.selection import picked
from torchlogit.core.objective.coordinates import feature_part, with_bias
from torchlogit.core.objective.objective import Objective, Point
from torchlogit.core.solvers.linear_algebra import cholesky, shares_of
from torchlogit.core.solvers.preconditioners import (
    Preconditioner,
    inverse_of,
    leverages,
    raise_missed,
    survey,
    weighted_curvature,
)
from torchlogit.runtime.devices import rough_products

_WORTH_MENDING = 0.05  # a row's change of leverage, as a share of a drawn row's
_TRUSTED = 1e-4  # of a sum's largest value: less than this, left by subtracting, has no digits
_ROUNDINGS = 1000  # of the diagonal, added so that a mended block still has a factor
_GATHERED = 2**23  # entries of rows or blocks to work on at once
_FACTORED_IN_CACHE = 2**18  # entries of blocks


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
        local_of, kept = objective.locals_at(point), {}

        def diagonal(chunk: Chunk, at: int) -> tuple[Tensor]:
            curvature = weighted_curvature(objective, chunk, local_of(chunk, at), shared=shared)
            squares = chunk.x.squared(self.centre)
            if objective.keeps_logits:
                kept[at] = leverages(squares, inverse)
            return (with_bias(squares.quick_transposed_times(curvature), curvature.sum(0)),)

        (exact,) = rows.summed(rows.across(diagonal))
        rates = sample / torch.linalg.vecdot(exact, inverse)
        self.exact = exact.div_(rows.total)
        self.peak = self.peak.maximum(self.exact)

        def mark(at: int) -> tuple[Chunk, Tensor, tuple[Tensor, Tensor]]:
            chunk = rows.converted(at)
            curvature = weighted_curvature(objective, chunk, local_of(chunk, at), shared=shared)
            leverage = kept[at] if kept else leverages(chunk.x.squared(self.centre), inverse)
            held = self.held[at] if self.held else torch.zeros_like(curvature)
            change = _change(held, curvature, leverage * rates, chunk.draws())
            return chunk, change.abs().amax(1) > 0, (held, change)

        def gather(some: Chunk, places: Tensor, found: tuple[Tensor, Tensor]) -> _Mending:
            held, change = found
            x = with_bias(some.x.dense().sub_(self.centre), 1.0)
            return _Mending(x, change.T.index_select(1, places).div_(rows.total), held + change)

        self.triangles.diagonal(dim1=1, dim2=2).copy_(self.sampled)
        most = max(rows.entries_at_once(_GATHERED), self.triangles.numel() // 8)
        waiting, size, now_held = [], 0, []
        for mending in picked(rows, mark, gather):
            waiting.append(mending[:2])
            if objective.keeps_logits:
                now_held.append(mending.held)
            size += mending.x.numel() + mending.weights.numel()
            if size > most:
                self._add(rows, waiting)
                size = 0
        self._add(rows, waiting)
        self.held, self.sampled = now_held, self.triangles.diagonal(dim1=1, dim2=2).clone()

    def _add(self, rows: Rows, waiting: list[tuple[Tensor, Tensor]]) -> None:
        """Add the rows that are waiting to the blocks that they have a weight in, and drop them.

        They wait until there are many, since a product of a few is mostly overhead.
        """
        if not waiting:
            return
        x = kernels.stacked([x for x, _ in waiting])
        weights = torch.cat([weights for _, weights in waiting], 1)
        waiting.clear()
        signs = torch.stack([weights > 0, weights < 0], 1)
        sizes = signs.count_nonzero(2).tolist()
        totals = [added + removed for added, removed in sizes]
        blocks, _, places = signs.nonzero_static(size=sum(totals), fill_value=0).T
        roots = weights[blocks, places, None].abs_().sqrt_().split(totals)
        own_places = places.split(totals)

        def add(block: int) -> None:
            scaled = x.index_select(0, own_places[block]).mul_(roots[block])
            for sign, part in zip((1, -1), scaled.split(sizes[block]), strict=True):
                kernels.add_gram(self.triangles[block], part, sign)

        with rough_products():
            list(rows.each(add, range(len(sizes))))

    def factored(self, objective: Objective, ridge: Tensor) -> Preconditioner:
        """Return the preconditioner, which shares these blocks' memory until they next change."""
        rows, free = objective.rows, objective.coordinates.free
        lower = free.new_ones(len(free), len(free)).tril_()
        entries = _FACTORED_IN_CACHE if free.is_cpu else rows.entries_at_once(_GATHERED)
        shares = shares_of(self.triangles, entries)

        def factor(at: int) -> None:
            part, exact = self.triangles[shares[at]], self.exact[shares[at]]
            factors, _ = cholesky(_summed(objective, part, exact, ridge).mT, rows.dtype)
            torch.where(lower, factors, part, out=part)

        # Ranks must exchange their blocks in one order.
        list((rows.each if rows.ranks.size == 1 else map)(factor, range(len(shares))))
        centre = with_bias(self.centre, 0.0)[None]
        return Preconditioner(centre, free.to(rows.dtype), self.triangles)


class _Mending(NamedTuple):
    """The rows of a chunk whose weights change."""

    x: Tensor  # centred, and with a 1 for the bias
    weights: Tensor  # to add in each block, (blocks, rows)
    held: Tensor  # as `Blocks` has it, for the whole chunk


def shared(objective: Objective, point: Point, ridge: Tensor, sample: int) -> Tensor:
    """Return the upper half of one block for all outputs, in float64. (features, features)"""
    blocks = Blocks.empty(objective, point, 1)
    blocks.mend(objective, point, ridge, sample)
    (block,) = _summed(objective, blocks.triangles, blocks.exact, ridge)
    return feature_part(feature_part(block).T).T.double()


def _change(held: Tensor, curvature: Tensor, rate: Tensor, draws: Tensor) -> Tensor:
    """Return how each row's weight in each block should change, or 0 if that is not worth doing.

    A row is drawn with the chance rate x curvature, and weighted so that the sum is unbiased.
    """
    chance = (rate * curvature).clamp_(torch.finfo(rate.dtype).tiny, 1)
    due = (curvature / chance).mul_(chance.gt_(draws.to(chance)[:, None]))
    change = due - held
    size = change.abs()
    doubled_or_halved = due.minimum(held).lt_(size)
    return change.mul_(doubled_or_halved).mul_(size.mul_(rate).gt_(_WORTH_MENDING))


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
