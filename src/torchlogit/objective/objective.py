"""Mean log loss plus the penalty, as a function of a solver's parameters."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import islice
from typing import NamedTuple, Self

import torch
from torch import Tensor

from torchlogit.matrix.chunk import Chunk, join, logits_of
from torchlogit.matrix.rows import Rows
from torchlogit.model.likelihood import Likelihood
from torchlogit.objective.coordinates import Coordinates
from torchlogit.objective.hessian import hessian_blocks
from torchlogit.objective.penalty import Penalty

_BLOCK_ENTRIES = 2**22  # of rows that are made dense at once: 32 MB in float64
_FEWEST_BLOCK_ROWS = 256  # a product of fewer is mostly overhead


class Point(NamedTuple):
    theta: Tensor
    loss: float  # mean log loss
    value: float  # with the penalty
    gradient: Tensor  # of all but the L1 term


@dataclass(frozen=True)
class Objective:
    rows: Rows
    likelihood: Likelihood
    penalty: Penalty
    coordinates: Coordinates

    @property
    def shape(self) -> tuple[int, int]:
        """Of theta."""
        return self.likelihood.outputs, len(self.coordinates.free)

    def evaluate(self, theta: Tensor) -> Point:
        """One pass. Each chunk gives its logits and its gradient while it is still in cache."""
        loss, gradient = self.rows.zeros(), _Gradient(self)
        for chunk, logits in self.logits(theta):
            losses, residual = self.likelihood.loss_and_residual(logits, chunk.targets)
            loss += chunk.weighted(losses).sum(dtype=torch.float64)
            gradient.add(chunk, residual)
        # Sum, then divide: ranks hold different numbers of rows.
        loss, summed = self.rows.ranks.sum(loss, gradient.total())
        loss = loss / self.rows.total
        mean, value = torch.stack([loss, loss + self.penalty.value(theta)]).tolist()
        return Point(theta, mean, value, self._penalised(summed, theta))

    def logits(self, theta: Tensor) -> Iterator[tuple[Chunk, Tensor]]:
        weight, bias = self._linear(theta)
        for chunk in self.rows:
            yield chunk, chunk.logits(weight, bias)

    def changes(self, direction: Tensor) -> Iterator[tuple[Chunk, Tensor]]:
        """How a step of theta moves the logits. Offsets play no part."""
        weight, bias = self._linear(direction)
        for chunk in self.rows:
            yield chunk, logits_of(chunk.x, weight, bias)

    def hessian_product(self, theta: Tensor) -> Callable[[Tensor], Tensor]:
        """v -> H v, at one pass each. Keeps a number for each row and output."""
        kept = [self.likelihood.curvature(z, chunk.targets) for chunk, z in self.logits(theta)]

        def product(direction: Tensor) -> Tensor:
            gradient = _Gradient(self)
            for (chunk, change), curvature in zip(self.changes(direction), kept, strict=True):
                gradient.add(chunk, curvature(change))
            (summed,) = self.rows.ranks.sum(gradient.total())
            return self._penalised(summed, direction)

        return product

    def hessian(self, theta: Tensor, rate: float = torch.inf) -> Tensor:
        """Second derivative of the mean loss, as blocks: one, or one for each independent output.

        A finite `rate` estimates it from a sample, as in `Chunk.important`.
        """
        outputs, width = self.shape
        blocks = 1 if self.likelihood.coupled else outputs
        size = outputs * width // blocks
        total = self.rows.zeros(blocks, size, size)
        for chunk, logits in self.logits(theta):
            if rate < torch.inf:
                losses = self.likelihood.loss_and_residual(logits, chunk.targets)[0]
                chunk, kept = chunk.important(losses, rate)
                logits = logits[kept]
            weights = chunk.row_weights()
            for rows, x in self.standardised_blocks(chunk, size):
                parts = (logits[rows], chunk.targets[rows], weights[rows])
                total += hessian_blocks(self.likelihood, x, *parts)
        return self.rows.ranks.sum(total)[0].div_(self.rows.total)

    def standardised_blocks(
        self, chunk: Chunk, size: int, columns: Tensor | None = None
    ) -> Iterator[tuple[slice, Tensor]]:
        """A chunk's rows as theta multiplies them, few enough at a time to spread `size` wide."""
        x, coordinates = chunk.x, self.coordinates
        if columns is not None:
            x, coordinates = x.columns(columns), coordinates.of_columns(columns)
        step = max(_FEWEST_BLOCK_ROWS, _BLOCK_ENTRIES // size)
        for start in range(0, len(chunk), step):
            rows = slice(start, start + step)
            yield rows, coordinates.standardised(x.take(rows).dense())

    def sample(self, bias: Tensor, size: int) -> Self:
        """The objective on about `size` rows, favouring classes that `bias` makes unlikely."""

        def losses(chunk: Chunk) -> Tensor:
            logits = bias.to(self.rows.dtype).expand(len(chunk), -1)
            return chunk.weighted(self.likelihood.loss_and_residual(logits, chunk.targets)[0])

        total = self.rows.zeros()
        for chunk in self.rows.on_device():
            total += losses(chunk).sum()
        rate = size / self.rows.ranks.sum(total)[0].item()
        salt = 1 + self.rows.count % 97  # a sample of a sample must not repeat the draws
        parts = (chunk.sample(losses(chunk) * rate, salt)[0] for chunk in self.rows.on_device())
        groups = iter(lambda: list(islice(parts, max(1, self.rows.count // size))), [])
        chunks = [join(group) for group in groups]
        return replace(self, rows=replace(self.rows, chunks=chunks))

    def restricted(self, columns: Tensor) -> Self:
        """The objective of some columns and the bias, with the others held at zero."""
        rows = self.rows
        shift = None if rows.shift is None else rows.shift[columns]
        some = replace(rows, columns=columns, width=len(columns), shift=shift)
        return replace(
            self,
            rows=some.settled(some.width / rows.width),
            penalty=self.penalty.at(self.coordinates.places(columns)),
            coordinates=self.coordinates.of_columns(columns),
        )

    def in_float64(self) -> Self:
        return replace(self, rows=replace(self.rows, dtype=torch.float64))

    def _linear(self, theta: Tensor) -> tuple[Tensor, Tensor]:
        weight, bias = self.coordinates.linear(theta)
        return weight.to(self.rows.dtype), bias.to(self.rows.dtype)

    def _penalised(self, summed: Tensor, theta: Tensor) -> Tensor:
        """The mean of a summed gradient, plus that of the L2 term. In place."""
        return summed.div_(self.rows.total).addcmul_(self.penalty.l2, theta)


class _Gradient:
    """Adds up this rank's gradient in float64, from each chunk's derivative by its logits."""

    def __init__(self, objective: Objective) -> None:
        rows, outputs = objective.rows, objective.likelihood.outputs
        self.coordinates = objective.coordinates
        self.by_weight = rows.zeros(outputs, rows.width)
        self.by_bias = rows.zeros(outputs)

    def add(self, chunk: Chunk, residual: Tensor) -> None:
        residual = chunk.weighted(residual)
        self.by_weight += chunk.x.transposed_times(residual)
        self.by_bias += residual.sum(0)

    def total(self) -> Tensor:
        return self.coordinates.gradient(self.by_weight, self.by_bias)
