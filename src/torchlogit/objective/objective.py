"""Mean log loss plus the penalty, as a function of standardised parameters.

`theta` is (outputs, features + 1) in float64, bias last, and multiplies (x - mean) / deviation.
The standardising is folded into the weights of each product, so the data is not copied.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import islice
from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.nn import functional as F

from torchlogit.matrix.rows import Chunk, Rows, join
from torchlogit.model.likelihood import Likelihood
from torchlogit.objective.penalty import Penalty

_BLOCK_ENTRIES = 2**22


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
    centre: Tensor  # of `rows` as they are iterated: their mean, or for some columns the median
    gain: Tensor  # 1 / deviation, or 0 for a column whose coefficient is held at 0

    @property
    def shape(self) -> tuple[int, int]:
        return self.likelihood.outputs, self.rows.width + 1

    def evaluate(self, theta: Tensor) -> Point:
        """One pass. Each chunk gives its logits and its gradient while it is still in cache."""
        loss, pulled = self.rows.zeros(), self.rows.zeros(*self.shape)
        for chunk, logits in self.logits(theta):
            losses, residual = self.likelihood.loss_and_residual(logits, chunk.targets)
            loss += chunk.weighted(losses).sum(dtype=torch.float64)
            _pull_back(pulled, chunk, residual)
        loss, pulled = self.rows.ranks.sum(loss, pulled)
        loss = loss / self.rows.total  # Sum, then divide: ranks hold different numbers of rows.
        gradient = self._standardised(pulled).addcmul_(self.penalty.l2, theta)
        mean, value = torch.stack([loss, loss + self.penalty.value(theta)]).tolist()
        return Point(theta, mean, value, gradient)

    def linear(self, theta: Tensor) -> tuple[Tensor, Tensor]:
        """The weight and bias that give theta's logits from the rows."""
        weight = theta[:, :-1] * self.gain
        return weight, theta[:, -1] - weight @ self.centre

    def logits(self, theta: Tensor) -> Iterator[tuple[Chunk, Tensor]]:
        weight, bias = (part.to(self.rows.dtype) for part in self.linear(theta))
        for chunk in self.rows:
            yield chunk, chunk.x.times(weight).add_(bias)

    def hessian_product(self, theta: Tensor) -> Callable[[Tensor], Tensor]:
        """v -> H v, at one pass each. Keeps a number for each row and output."""
        kept = [self.likelihood.curvature(z, chunk.targets) for chunk, z in self.logits(theta)]

        def product(direction: Tensor) -> Tensor:
            pulled = self.rows.zeros(*self.shape)
            for (chunk, change), curvature in zip(self.logits(direction), kept, strict=True):
                _pull_back(pulled, chunk, curvature(change))
            (pulled,) = self.rows.ranks.sum(pulled)
            return self._standardised(pulled).addcmul_(self.penalty.l2, direction)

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
                total += self.likelihood.hessian(F.pad(x, (0, 1), value=1.0), *parts)
        return self.rows.ranks.sum(total)[0].div_(self.rows.total)

    def standardised_blocks(
        self, chunk: Chunk, size: int, columns: Tensor | None = None
    ) -> Iterator[tuple[slice, Tensor]]:
        """A chunk's standardised rows, dense, few enough at a time to spread `size` wide."""
        x, centre, gain = chunk.x, self.centre, self.gain
        if columns is not None:
            x, centre, gain = x.columns(columns), centre[columns], gain[columns]
        centre, gain = centre.to(self.rows.dtype), gain.to(self.rows.dtype)
        step = max(256, _BLOCK_ENTRIES // size)
        for start in range(0, len(chunk), step):
            rows = slice(start, start + step)
            yield rows, (x.take(rows).dense() - centre).mul_(gain)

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
        rows, with_bias = self.rows, F.pad(columns, (0, 1), value=self.rows.width)
        shift = None if rows.shift is None else rows.shift[columns]
        penalty, some = (
            self.penalty,
            replace(rows, columns=columns, width=len(columns), shift=shift),
        )
        return replace(
            self,
            rows=some.settled(some.width / rows.width),
            penalty=replace(penalty, l2=penalty.l2[with_bias], l1=penalty.l1[with_bias]),
            centre=self.centre[columns],
            gain=self.gain[columns],
        )

    def in_float64(self) -> Self:
        return replace(self, rows=replace(self.rows, dtype=torch.float64))

    def _standardised(self, pulled: Tensor) -> Tensor:
        """From sums against the rows as stored to a mean gradient in theta, in place."""
        pulled[:, :-1].addcmul_(pulled[:, -1:], self.centre, value=-1).mul_(self.gain)
        return pulled.div_(self.rows.total)


def _pull_back(total: Tensor, chunk: Chunk, residual: Tensor) -> None:
    residual = chunk.weighted(residual)
    total[:, :-1].add_(chunk.x.transposed_times(residual))
    total[:, -1].add_(residual.sum(0))
