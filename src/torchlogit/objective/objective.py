"""Mean log loss plus the penalty, as a function of a solver's parameters."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice
from typing import ClassVar, NamedTuple, Self

import torch
from torch import Tensor

from torchlogit.matrix.chunk import Chunk, join, logits_of
from torchlogit.matrix.rows import Rows
from torchlogit.matrix.selection import picked
from torchlogit.model.families import Family
from torchlogit.objective.coordinates import Coordinates
from torchlogit.objective.penalty import Penalty

_KEPT = 2**26  # rows x outputs; a few such arrays come to 1 GB
_KEPT_WHEN_STREAMED = 2**21
_KEPT_ARRAYS = 5  # logits and curvature at two points, and their change along a step
_SALTS = 97
_BLOCK_ENTRIES = 2**22  # of rows that are made dense at once: 32 MB in float64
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


@dataclass(frozen=True)
class Objective:
    rows: Rows
    family: Family
    penalty: Penalty
    coordinates: Coordinates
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

    def evaluate(self, theta: Tensor) -> Point:
        """One pass. Each chunk gives its logits and its gradient while it is still in cache."""
        loss, gradient = self.rows.zeros(), _Gradient(self, exact=True)
        kept: list[Local] | None = [] if self.keeps_logits else None
        for chunk, logits in self.logits(theta):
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
            yield from zip(self.rows, point.kept, strict=True)
            return
        for chunk, logits in self.logits(point.theta):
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

    def hessian(self, theta: Tensor, rate: float = torch.inf) -> Tensor:
        """Second derivative of the mean loss, as blocks: one, or one for each independent output.

        A finite `rate` estimates it from a sample, in which each row has the chance
        rate x weight x loss. A row's curvature is at most about its loss, so this keeps rare
        classes, and the few rows near the boundary of a nearly separable problem.
        """
        outputs, width = self.shape
        blocks = self.family.blocks
        size = outputs * width // blocks
        total = self.rows.zeros(blocks, size, size)
        for chunk, curvature in self._important(theta, rate):
            weights = chunk.row_weights()
            for rows, x in self.standardised_blocks(chunk, size):
                total += self.family.hessian(x, curvature[rows], weights[rows])
        return self.rows.ranks.sum(total)[0].div_(self.rows.total)

    def _important(self, theta: Tensor, rate: float) -> Iterator[tuple[Chunk, Tensor]]:
        """Each chunk's sample, with its rows' curvature."""

        def masks() -> Iterator[tuple[Chunk, tuple[Tensor, Tensor], Tensor]]:
            for chunk, logits in self.logits(theta):
                losses, _, curvature = self.family.derivatives(logits, chunk.targets)
                chances = chunk.weighted(losses) * rate
                yield chunk, (curvature, chances), (chunk.draws() < chances)[None]

        if rate == torch.inf:
            for chunk, logits in self.logits(theta):
                yield chunk, self.family.derivatives(logits, chunk.targets).curvature
            return
        for chunk, (curvature, chances), _, kept, _, entries in picked(masks, self.rows.device):
            yield chunk.reweighted(kept, chances, entries), curvature[kept]

    def penalised_hessian(self, theta: Tensor, rate: float = torch.inf) -> Tensor:
        blocks = self.hessian(theta, rate)
        l2 = self.penalty.l2.expand(self.shape)
        blocks.diagonal(dim1=1, dim2=2).add_(l2.reshape(len(blocks), -1))
        return blocks

    def standardised_blocks(self, chunk: Chunk, size: int) -> Iterator[tuple[slice, Tensor]]:
        """A chunk's rows as theta multiplies them, few enough at a time to spread `size` wide."""
        step = max(_FEWEST_BLOCK_ROWS, self.rows.entries_at_once(_BLOCK_ENTRIES) // size)
        for start in range(0, len(chunk), step):
            rows = slice(start, start + step)
            yield rows, self.coordinates.standardised(chunk.x.dense(rows))

    def sample(self, bias: Tensor, size: int) -> Self:
        """The objective on about `size` rows, favouring classes that `bias` makes unlikely."""
        rows = self.rows.unsettled or self.rows
        logits = bias.to(self.rows.dtype)
        losses = [
            chunk.weighted(self.family.loss(logits.expand(len(chunk), -1), chunk.targets))
            for chunk in rows.on_device()
        ]
        (total,) = rows.ranks.sum(sum((each.sum() for each in losses), rows.zeros()))
        salt = 1 + rows.count % _SALTS  # a sample of a sample must not repeat the draws
        chances = [each.mul_(size / total) for each in losses]

        def masks() -> Iterator[tuple[Chunk, Tensor, Tensor]]:
            for chunk, own in zip(rows.on_device(), chances, strict=True):
                yield chunk, own, (chunk.draws(salt) < own)[None]

        drawn = picked(masks, rows.device)
        parts = (each.chunk.reweighted(each.rows, each.item, each.entries) for each in drawn)
        groups = iter(lambda: list(islice(parts, max(1, rows.count // size))), [])
        sample = rows.with_chunks([join(group) for group in groups])
        return replace(self, rows=replace(sample, dtype=self.rows.dtype, streamed=False).settled())

    def restricted(self, columns: Tensor) -> Self:
        """The objective of some columns and the bias, with the others held at zero."""
        return replace(
            self,
            rows=self.rows.with_columns(columns).settled(len(columns) / self.rows.width),
            penalty=self.penalty.at(self.coordinates.places(columns)),
            coordinates=self.coordinates.of_columns(columns),
        )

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
