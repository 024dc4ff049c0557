"""Mean log loss plus the penalty, as a function of a solver's parameters."""

import math
import sys
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple, Self, TypeVar

import torch
from torch import Tensor
from torch.nn import functional as F

from torchlogit.core.families import Family
from torchlogit.core.matrix.chunk import Chunk, logits_of
from torchlogit.core.matrix.kernels import bfloat16_pays
from torchlogit.core.matrix.protocol import Multiplier
from torchlogit.core.matrix.rows import Rows
from torchlogit.core.matrix.selection import drawn
from torchlogit.core.model import shifted
from torchlogit.core.objective.coordinates import Coordinates, bias_part, feature_part, with_bias
from torchlogit.core.objective.penalty import Penalty
from torchlogit.runtime.lanes import library_threads
from torchlogit.runtime.vectors import in_slices, read, scalar

ResultT = TypeVar("ResultT")

_SEPARATED = 1e-13  # a mean loss that leaves no row in any doubt
_KEPT = 2**26  # rows x outputs; a few such arrays come to 1 GB
_KEPT_WHEN_STREAMED = 2**21
_KEPT_ARRAYS = 5  # logits and curvature at two points, and their change along a step
_BLOCK_ENTRIES = 2**19  # of rows that are made dense at once, few enough to stay in cache
_GPU_BLOCK_ENTRIES = 2**22  # and enough to hide the cost of launching their kernels
_FEWEST_BLOCK_ROWS = 256  # a product of fewer is mostly overhead
_LARGEST_FOR_A_LANE = 2048  # the side of a Hessian, beyond which a copy for each lane is too much


class Local(NamedTuple):
    """A chunk at some theta."""

    logits: Tensor
    curvature: Tensor  # as `Derivatives` has it


class Point(NamedTuple):
    theta: Tensor
    loss: float  # mean log loss
    value: float  # with the penalty
    gradient: Tensor  # of all but the L1 term
    kept: list[Local] | None = None  # for each chunk, unless that would be too much memory

    @property
    def scale(self) -> float:
        """What distances are relative to. Firth's objective can be below the loss, or negative."""
        return max(self.value, self.loss, sys.float_info.min)

    @property
    def is_separated(self) -> bool:
        """Whether there is no penalty, and a loss so low that it would fall for ever."""
        return self.value == self.loss <= _SEPARATED


Located = Point | Tensor  # a point, or only its theta


@dataclass(frozen=True)
class Objective:
    rows: Rows
    family: Family
    penalty: Penalty
    coordinates: Coordinates
    means: Tensor  # of the columns as theta multiplies them, with 0 for the bias
    variances: Tensor  # likewise, with 1 for the bias
    sums_over_rows: ClassVar[bool] = True  # whether the value is the losses and the penalty alone

    @property
    def shape(self) -> tuple[int, int]:
        """Of theta."""
        return self.family.slopes, self.rows.width + 1

    @property
    def keeps_logits(self) -> bool:
        """Whether a few numbers for each row and output may stay in memory between passes."""
        most = self.rows.room / (_KEPT_ARRAYS * self.rows.dtype.itemsize)
        if most == math.inf:  # as the CPU's memory is not planned
            most = _KEPT_WHEN_STREAMED if self.rows.streamed else _KEPT
        return self.rows.count * self.family.outputs <= most * self.rows.ranks.size

    def evaluate(self, theta: Tensor, known: Callable[[int], Tensor] | None = None) -> Point:
        """Make one pass, in which each chunk gives its logits and gradient while it is in cache.

        The logits may be `known` already, by the chunk's index.
        """
        weight, bias = self.linear(theta)
        kept: dict[int, Local] | None = {} if self.keeps_logits else None

        def sums(chunk: Chunk, at: int) -> tuple[Tensor, ...]:
            logits = known(at) if known else chunk.logits(weight, bias)
            losses, residual, curvature = self.family.derivatives(logits, chunk.targets)
            if kept is not None:
                kept[at] = Local(logits, curvature)
            loss = chunk.weighted(losses).sum(dtype=torch.float64)
            return loss, *self._pulled(chunk.x, chunk.weighted(residual), torch.float64)

        # Sum, then divide: ranks hold different numbers of rows.
        loss, by_weight, by_bias = self.rows.summed(self.rows.across(sums))
        gradient = self._penalised(by_weight, by_bias, theta)
        total, penalty = read(scalar(loss), scalar(self.penalty.value(theta)))
        mean = total / self.rows.total
        locals_ = None if kept is None else [kept[at] for at in range(len(kept))]
        return Point(theta, mean, mean + penalty, gradient, locals_)

    def logits(self, theta: Tensor) -> Iterator[tuple[Chunk, Tensor]]:
        weight, bias = self.linear(theta)
        for chunk in self.rows:
            yield chunk, chunk.logits(weight, bias)

    def change_of(self, direction: Tensor) -> Callable[[Multiplier], Tensor]:
        """Return how a step of theta moves the logits of some rows. Offsets play no part."""
        weight, bias = self.linear(direction)
        return lambda x: logits_of(x, weight, bias)

    def across(self, point: Located, work: Callable[[Chunk, Local], ResultT]) -> Iterator[ResultT]:
        """Yield `work` of each chunk, with what was kept of it here or is worked out again."""
        local_of = self.locals_at(point)
        return self.rows.across(lambda chunk, at: work(chunk, local_of(chunk, at)))

    def locals_at(self, point: Located) -> Callable[[Chunk, int], Local]:
        """Return the logits and curvature at a point or a theta, by the chunk and its index."""
        theta, kept = (point.theta, point.kept) if isinstance(point, Point) else (point, None)
        if kept is not None:
            return lambda _, at: kept[at]
        weight, bias = self.linear(theta)

        def local(chunk: Chunk, _: int) -> Local:
            logits = chunk.logits(weight, bias)
            return Local(logits, self.family.derivatives(logits, chunk.targets).curvature)

        return local

    def hessian_product(self, point: Point, direction: Tensor) -> Tensor:
        """Return H v, in one pass. For a `direction` in float32 it is quick, and may be rough."""
        change_of, dtype = self.change_of(direction), direction.dtype
        rough = dtype == torch.float32 and bfloat16_pays(self.rows.device, len(direction))

        def sums(chunk: Chunk, local: Local) -> tuple[Tensor, Tensor]:
            x = chunk.x.rough() if rough else chunk.x
            curved = self.family.hessian_product(local.curvature, change_of(x))
            return self._pulled(x, chunk.weighted(curved), dtype)

        by_weight, by_bias = self.rows.summed(self.across(point, sums))
        return self._penalised(by_weight, by_bias, direction)

    def _pulled(self, x: Multiplier, residual: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """Return the derivatives by the weight and biases, in `dtype`, from that by the logits."""
        along = self.family.by_slope(residual)
        if dtype == residual.dtype:
            return x.quick_transposed_times(along), residual.sum(0)
        return x.transposed_times(along), residual.sum(0).double()

    def spacing_curvature(self, point: Point) -> Tensor | float:
        """Return what the family's spacings add to the Hessian's diagonal. (features + 1,)"""
        if not self.family.spacings:
            return 0.0

        def sums(chunk: Chunk, local: Local) -> tuple[Tensor]:
            variances = chunk.weighted(self.family.spacing_variances(local.curvature))
            return (variances.sum(0, dtype=torch.float64),)

        (total,) = self.rows.summed(self.across(point, sums))
        return F.pad(total / self.rows.total, (self.rows.width - len(total), 1))

    def scores(self, theta: Tensor) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """Yield some observations at a time: their ids, weights and gradients of the loss.

        An observation is a row or a set, and its gradient is by theta, flattened.
        """
        for chunk, logits in self.logits(theta):
            residual = self.family.derivatives(logits, chunk.targets).residual
            ids, weights = chunk.row_ids(), chunk.row_weights()
            for part, x in self.standardised_blocks(chunk, theta.numel()):
                scores = self.family.by_slope(residual[part])[:, :, None] * x[:, None]
                self.family.packed_gradient(feature_part(scores), residual[part])
                found = ids[part], weights[part], scores.flatten(1)
                yield _by_set(chunk.targets[part], *found) if chunk.in_sets else found

    def _penalised(self, by_weight: Tensor, by_bias: Tensor, theta: Tensor) -> Tensor:
        """Return the mean of the rows' summed gradients, with that of the weight decay."""
        gradient = self.coordinates.gradient(*self.family.packed_gradient(by_weight, by_bias))
        total = self.rows.total
        l2 = self.penalty.l2_like(theta)
        in_slices(lambda own, *decay: own.div_(total).addcmul_(*decay), gradient, l2, theta)
        return gradient

    def hessian(
        self, point: Located, centre: Tensor | None = None, columns: Tensor | None = None
    ) -> Tensor:
        """Return the second derivative of the mean loss, as the family's blocks.

        It may be about another `centre`, and by the bias and only some `columns`. Those are the
        same for all outputs, or else (outputs, columns).
        """
        coordinates, own, (outputs, width) = self.coordinates, None, self.shape
        if columns is not None:
            width = columns.shape[-1] + 1
            if columns.ndim > 1:
                columns, own = columns.unique(return_inverse=True)
                own = with_bias(own, len(columns))
            coordinates = coordinates.of_columns(columns)
        size = outputs * width // self.family.blocks
        spread = size if own is None else outputs * width  # of a row, as it is multiplied
        by_entries = self.family.separable and outputs == 1 and not self.rows.dense

        def total(chunk: Chunk, local: Local) -> tuple[Tensor]:
            chunk = chunk if columns is None else chunk.with_x(chunk.x.columns(columns))
            weights, blocks = chunk.row_weights(), None
            if by_entries and (gram := chunk.x.gram(weights * local.curvature[:, 0])) is not None:
                return (coordinates.standardised_gram(gram, centre)[None].contiguous(),)
            for rows in self.blocks(chunk, spread):
                x = coordinates.standardised(chunk.x.dense(rows), centre)
                x = x if own is None else x.T.contiguous()[own].permute(2, 0, 1)
                part = self.family.hessian(x, local.curvature[rows], weights[rows])
                blocks = part.double() if blocks is None else blocks.add_(part)
            return (self.rows.zeros(self.family.blocks, size, size) if blocks is None else blocks,)

        with library_threads() if size > _LARGEST_FOR_A_LANE else nullcontext():
            return self.rows.summed(self.across(point, total))[0].div_(self.rows.total)

    def penalised_hessian(self, theta: Tensor) -> Tensor:
        blocks = self.hessian(theta)
        blocks.diagonal(dim1=1, dim2=2).view(self.shape).add_(self.penalty.l2)
        return blocks

    def standardised_blocks(self, chunk: Chunk, size: int) -> Iterator[tuple[slice, Tensor]]:
        """Yield a chunk's rows as theta multiplies them, in `blocks`."""
        for rows in self.blocks(chunk, size):
            yield rows, self.coordinates.standardised(chunk.x.dense(rows))

    def blocks(self, chunk: Chunk, size: int) -> list[slice]:
        """Cut a chunk's rows into blocks that can be spread `size` wide."""
        entries = _BLOCK_ENTRIES if chunk.targets.is_cpu else _GPU_BLOCK_ENTRIES
        step = max(_FEWEST_BLOCK_ROWS, size, self.rows.entries_at_once(entries) // size)
        return chunk.blocks(step)

    @property
    def neutral(self) -> Tensor:
        """The theta at which all classes are as likely, and the rows curve most."""
        family, zeros = self.family, self.rows.zeros(*self.shape)
        if not family.spacings:
            return zeros
        even = family.base_logits(self.rows.zeros(family.classes) + 1)
        return with_bias(*family.packed(zeros[:, : -1 - family.spacings], even))

    def base_losses(self, cold: Tensor) -> list[Tensor]:
        """Return each chunk's weighted losses at a theta with no features. It reads no rows."""
        bias = self.family.biases(feature_part(cold), bias_part(cold)).to(self.rows.dtype)

        def losses(at: int) -> Tensor:
            chunk = self.rows.stored(at)
            logits = shifted(bias.expand(len(chunk), -1), chunk.offset)
            return chunk.weighted(self.family.loss(logits, chunk.targets))

        return list(self.rows.each(losses, self.rows.indices))

    def sample(self, cold: Tensor, size: int) -> Self:
        """Return the objective on about `size` rows, favouring those that `cold` fits badly."""
        return replace(self, rows=drawn(self.rows, self.base_losses(cold), size))

    def sample_at(self, point: Point, importances: list[Tensor], size: int) -> tuple[Self, Point]:
        """Return the objective on rows that are `drawn`, with the point as they see it."""
        few = replace(self, rows=drawn(self.rows, importances, size))
        return few, point._replace(kept=list(few.rows.across(few.locals_at(point.theta))))

    def thinned(self, point: Point, stride: int) -> tuple[Self, Point]:
        """Return the part of the objective that every so many chunks make up, with the point."""
        if stride == 1:
            return self, point
        rows = replace(self.rows.with_chunks(self.rows.chunks[::stride]), divisor=self.rows.total)
        return replace(self, rows=rows), point._replace(kept=point.kept and point.kept[::stride])

    def restricted(self, columns: Tensor) -> Self:
        """The objective of some columns and the bias, with the others held at zero."""
        places = self.coordinates.places(columns)
        return replace(
            self,
            rows=self.rows.with_columns(columns),
            penalty=self.penalty.at(places),
            coordinates=self.coordinates.of_columns(columns),
            means=self.means[places],
            variances=self.variances[places],
        )

    def settled(self) -> Self:
        """Return the same objective, with its rows converted once where that is little memory."""
        return replace(self, rows=self.rows.settled())

    def in_float64(self) -> Self:
        return replace(self, rows=self.rows.in_float64())

    def linear(self, theta: Tensor) -> tuple[Tensor, Tensor]:
        """Return the weight that multiplies the rows, and each output's bias."""
        dtype = self.rows.dtype
        weight, bias = self.coordinates.linear(
            theta.to(dtype) if self.coordinates.as_stored else theta
        )
        return weight.to(dtype), self.family.biases(weight, bias).to(dtype)


def _by_set(
    firsts: Tensor, ids: Tensor, weights: Tensor, scores: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Return each set's id, its weight, and the mean of its rivals' scores."""
    _, sizes = (numbers := firsts.cumsum(0) - 1).unique_consecutive(return_counts=True)
    sums = scores.new_zeros(len(sizes), scores.shape[1]).index_add_(0, numbers, scores)
    return ids[firsts > 0], weights[firsts > 0] * sizes, sums / sizes[:, None]
