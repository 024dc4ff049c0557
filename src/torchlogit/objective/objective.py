"""Mean log loss plus the penalty, as a function of a solver's parameters."""

import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple, Self

import torch
from torch import Tensor

from torchlogit.matrix.chunk import Chunk, logits_of
from torchlogit.matrix.rows import Rows
from torchlogit.matrix.selection import drawn
from torchlogit.model.families import Family
from torchlogit.model.regression import shifted
from torchlogit.objective.coordinates import Coordinates
from torchlogit.objective.penalty import Penalty

_SEPARATED = 1e-13  # a mean loss that leaves no row in any doubt
_KEPT = 2**26  # rows x outputs; a few such arrays come to 1 GB
_KEPT_WHEN_STREAMED = 2**21
_KEPT_ARRAYS = 5  # logits and curvature at two points, and their change along a step
_BLOCK_ENTRIES = 2**19  # of rows that are made dense at once, few enough to stay in cache
_FEWEST_BLOCK_ROWS = 256  # a product of fewer is mostly overhead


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
        return self.family.outputs, self.rows.width + 1

    @property
    def keeps_logits(self) -> bool:
        """Whether a few numbers for each row and output may stay in memory between passes."""
        most: float = _KEPT_WHEN_STREAMED if self.rows.streamed else _KEPT
        most = min(most, self.rows.room / (_KEPT_ARRAYS * self.rows.dtype.itemsize))
        return self.rows.count * self.family.outputs <= most * self.rows.ranks.size

    def evaluate(self, theta: Tensor, known: Iterable[Tensor] | None = None) -> Point:
        """Make one pass, in which each chunk gives its logits and gradient while it is in cache.

        The chunks' logits may be `known` already.
        """
        parts = self.logits(theta) if known is None else zip(self.rows, known, strict=True)
        loss, gradient = self.rows.zeros(), _Gradient(self, exact=True)
        kept: list[Local] | None = [] if self.keeps_logits else None
        for chunk, logits in parts:
            losses, residual, curvature = self.family.derivatives(logits, chunk.targets)
            loss += chunk.weighted(losses).sum(dtype=torch.float64)
            gradient.add(chunk, residual)
            if kept is not None:
                kept.append(Local(logits, curvature))
        # Sum, then divide: ranks hold different numbers of rows.
        loss, summed = self.rows.ranks.sum(loss, gradient.total())
        total, penalty = torch.stack([loss, self.penalty.value(theta)]).tolist()
        mean = total / self.rows.total
        summed.div_(self.rows.total).addcmul_(self.penalty.l2, theta)
        return Point(theta, mean, mean + penalty, summed, kept)

    def logits(self, theta: Tensor) -> Iterator[tuple[Chunk, Tensor]]:
        weight, bias = self.linear(theta)
        for chunk in self.rows:
            yield chunk, chunk.logits(weight, bias)

    def changes(self, direction: Tensor) -> Iterator[tuple[Chunk, Tensor]]:
        """How a step of theta moves the logits. Offsets play no part."""
        weight, bias = self.linear(direction)
        for chunk in self.rows:
            yield chunk, logits_of(chunk.x, weight, bias)

    def at(self, point: Point) -> Iterator[tuple[Chunk, Local]]:
        """Each chunk at this point: as it was kept, or else worked out again."""
        if point.kept is not None:
            return zip(self.rows, point.kept, strict=True)
        return self.at_theta(point.theta)

    def at_theta(self, theta: Tensor) -> Iterator[tuple[Chunk, Local]]:
        """Yield each chunk with its logits and curvature, in one pass."""
        for chunk, logits in self.logits(theta):
            yield chunk, Local(logits, self.family.derivatives(logits, chunk.targets).curvature)

    def hessian_product(self, point: Point, direction: Tensor) -> Tensor:
        """H v, in one pass. It is quicker, and less exact, for a `direction` in float32."""
        weight, bias = self.linear(direction)
        gradient = _Gradient(self, exact=direction.dtype != self.rows.dtype)
        for chunk, local in self.at(point):
            change = logits_of(chunk.x, weight, bias)
            gradient.add(chunk, self.family.hessian_product(local.curvature, change))
        (summed,) = self.rows.ranks.sum(gradient.total())
        return summed.div_(self.rows.total).addcmul_(self.penalty.l2_like(direction), direction)

    def hessian(self, theta: Tensor) -> Tensor:
        """Return the second derivative of the mean loss, as the family's blocks."""
        return self.hessian_of(self.at_theta(theta))

    def hessian_of(
        self, parts: Iterable[tuple[Chunk, Local]], centre: Tensor | None = None
    ) -> Tensor:
        """Return the same from each chunk and its curvature, perhaps about another `centre`."""
        outputs, width = self.shape
        size = outputs * width // self.family.blocks
        total = self.rows.zeros(self.family.blocks, size, size)
        for chunk, local in parts:
            weights = chunk.row_weights()
            for rows, x in self.standardised_blocks(chunk, size, centre):
                total += self.family.hessian(x, local.curvature[rows], weights[rows])
        return self.rows.ranks.sum(total)[0].div_(self.rows.total)

    def penalised_hessian(self, theta: Tensor) -> Tensor:
        blocks = self.hessian(theta)
        blocks.diagonal(dim1=1, dim2=2).view(self.shape).add_(self.penalty.l2)
        return blocks

    def standardised_blocks(
        self, chunk: Chunk, size: int, centre: Tensor | None = None
    ) -> Iterator[tuple[slice, Tensor]]:
        """A chunk's rows as theta multiplies them, few enough at a time to spread `size` wide."""
        step = max(_FEWEST_BLOCK_ROWS, size, self.rows.entries_at_once(_BLOCK_ENTRIES) // size)
        for start in range(0, len(chunk), step):
            rows = slice(start, start + step)
            yield rows, self.coordinates.standardised(chunk.x.dense(rows), centre)

    def base_losses(self, bias: Tensor) -> Iterator[Tensor]:
        """Yield each chunk's weighted losses under a model with no features. It reads no rows."""
        for chunk in self.rows.on_device():
            logits = shifted(bias.to(self.rows.dtype).expand(len(chunk), -1), chunk.offset)
            yield chunk.weighted(self.family.loss(logits, chunk.targets))

    def sample(self, bias: Tensor, size: int) -> Self:
        """Return the objective on about `size` rows, favouring those that `bias` fits badly."""
        return replace(self, rows=drawn(self.rows, list(self.base_losses(bias)), size))

    def sample_at(self, point: Point, importances: list[Tensor], size: int) -> tuple[Self, Point]:
        """Return the objective on rows that are `drawn`, with the point as they see it."""
        few = replace(self, rows=drawn(self.rows, importances, size))
        return few, point._replace(kept=[local for _, local in few.at_theta(point.theta)])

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
        """The weight and bias that multiply the rows."""
        if self.coordinates.as_stored:
            return self.coordinates.linear(theta.to(self.rows.dtype))
        weight, bias = self.coordinates.linear(theta)
        return weight.to(self.rows.dtype), bias.to(self.rows.dtype)


class _Gradient:
    """Adds up this rank's gradient, from each chunk's derivative by its logits."""

    def __init__(self, objective: Objective, *, exact: bool) -> None:
        self.objective = objective
        self.dtype = torch.float64 if exact else objective.rows.dtype
        self.sums: tuple[Tensor, Tensor] | None = None  # by the weight, and by the bias

    def add(self, chunk: Chunk, residual: Tensor) -> None:
        residual = chunk.weighted(residual)
        if self.dtype == residual.dtype:
            by_weight, by_bias = chunk.x.quick_transposed_times(residual), residual.sum(0)
        else:
            by_weight, by_bias = chunk.x.transposed_times(residual), residual.sum(0).double()
        if self.sums is None:
            self.sums = by_weight, by_bias
        else:
            self.sums = self.sums[0].add_(by_weight), self.sums[1].add_(by_bias)

    def total(self) -> Tensor:
        if self.sums is None:  # this rank has no rows
            return self.objective.rows.zeros(*self.objective.shape).to(self.dtype)
        return self.objective.coordinates.gradient(*self.sums)
