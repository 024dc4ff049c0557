"""SGD and Adam through autograd."""

import math
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchlogit.errors import ConvergenceError
from torchlogit.matrix.rows import Chunk, Rows, join
from torchlogit.objective.objective import Objective, Point
from torchlogit.options.groups import Options
from torchlogit.solvers.base import Solver
from torchlogit.solvers.quadratic import largest_eigenvalue

_MOMENTUM = 0.9
_BUFFER_ENTRIES = 2**22
_PIECE_ENTRIES = 2**16


class Minibatch(Solver):
    """One step is an epoch of minibatches.

    The rate follows a half cosine down to zero at `max_epochs`, and is also halved after any epoch
    that raised the objective.
    """

    resumable = ("epoch", "brake", "value")

    def __init__(self, objective: Objective, start: Tensor, options: Options) -> None:
        super().__init__(objective, start)
        rows = objective.rows
        present = sum(int((chunk.row_weights() > 0).sum()) for chunk in rows.chunks)
        present = sum(rows.ranks.gather(present))
        batch = min(present, options.batch_size or min(1024, max(32, present // 32)))
        self.buffers = min(math.ceil(rows.entries / _BUFFER_ENTRIES) or 1, present // batch)
        self.steps = math.ceil(present / batch / self.buffers)  # in each buffer
        self.options = options
        self.mixed = (options.trainer or {}).get("precision") == "bf16-mixed"

        self.scale = _scale(objective, batch)
        sample = objective.sample(start[:, -1], 10_000) if rows.count > 20_000 else objective
        self.smoothness = _smoothness(sample, self.scale, start)
        self.parameter = (start / self.scale).to(rows.dtype).requires_grad_()
        self.inner: torch.optim.Optimizer
        if options.solver == "sgd":
            # Two limits: the curvature of the mean loss, and the noise of one batch.
            jitter = float(self.scale.square().sum()) / batch
            self.lr = options.lr or 1 / (self.smoothness + jitter / (1 - _MOMENTUM) / 2)
            self.inner = torch.optim.SGD([self.parameter], self.lr, _MOMENTUM, fused=True)
        else:
            calm = min(1, 10 / math.sqrt(rows.width * self.smoothness))
            self.lr = options.lr or 0.3 * calm / math.sqrt(self.buffers * self.steps)
            self.inner = torch.optim.Adam([self.parameter], self.lr, (0.9, 0.99), fused=True)
        self.epoch, self.brake = 0, 1.0
        self.value = self.first_value = sample.evaluate(start).value

    def advance(self) -> Point:
        cosine = (1 + math.cos(math.pi * self.epoch / self.options.epochs)) / 2
        self.inner.param_groups[0]["lr"] = self.lr * cosine * self.brake
        self._train_epoch()
        point = self.objective.evaluate(self.parameter.double() * self.scale)
        if self.objective.penalty.has_l1:  # subgradients hover near zero; this step lands on it
            rate = self.scale**2 / (2 * self.smoothness)
            theta = self.objective.penalty.shrink(point.theta - rate * point.gradient, rate)
            self.parameter.copy_(theta / self.scale)
            point = self.objective.evaluate(theta)
        if not math.isfinite(point.value) or point.value > 1000 * self.first_value:
            raise self._diverged(point.value)
        self.brake *= 0.5 if point.value > self.value else 1.1
        self.brake, self.value, self.epoch = min(1.0, self.brake), point.value, self.epoch + 1
        return point

    def finish(self, epochs: int) -> None:
        if self.value > 1.1 * self.first_value:
            raise self._diverged(self.value)

    def _train_epoch(self) -> None:
        objective, parameter, rows = self.objective, self.parameter, self.objective.rows
        to_weight = (self.scale[:-1] * objective.gain).to(rows.dtype)
        to_bias = torch.cat([-to_weight * objective.centre, self.scale[-1:]]).to(rows.dtype)
        l2 = (objective.penalty.l2 * self.scale**2).to(rows.dtype)
        l1 = (objective.penalty.l1 * self.scale).to(rows.dtype)
        # A fixed divisor: a batch's own weight would make the objective depend on the batch size.
        share = self.buffers * self.steps / rows.total
        zero = torch.zeros_like(parameter)
        mixed = torch.autocast(rows.device.type, torch.bfloat16) if self.mixed else nullcontext()
        for batch in self._batches():
            gradient = zero
            if batch is not None:
                with torch.enable_grad():
                    with mixed:
                        logits = batch.x.linear(parameter[:, :-1] * to_weight)
                    logits = logits + parameter @ to_bias
                    loss = batch.weighted(objective.likelihood.loss(logits, batch.targets)).sum()
                (gradient,) = torch.autograd.grad(loss, parameter)
            parameter.grad = rows.ranks.sum(gradient)[0].mul(share).addcmul_(l2, parameter)
            if objective.penalty.has_l1:
                parameter.grad.addcmul_(l1, parameter.sign())
            self.inner.step()

    def _batches(self) -> Iterator[Chunk | None]:
        """The same number on every rank; None where a rank has no rows for a step."""
        # From the seed and the epoch alone, so a resumed run shuffles as an unbroken one would.
        random = np.random.default_rng(
            [self.options.seed, self.epoch, self.objective.rows.ranks.rank]
        )
        for buffer in _buffers(self.objective.rows, self.buffers, random):
            if buffer is None:
                yield from [None] * self.steps
                continue
            present = (buffer.row_weights() > 0).nonzero()[:, 0]
            order = present[torch.from_numpy(random.permutation(len(present))).to(present.device)]
            for rows in order.tensor_split(self.steps):
                yield buffer.take(rows) if len(rows) else None

    def _diverged(self, value: float) -> ConvergenceError:
        return ConvergenceError(
            f"Training diverged: the objective went from {self.first_value:.3g} to {value:.3g}. "
            f'Lower lr (it was {self.lr:.3g}), leave it unset, or use solver "auto".'
        )

    def state_dict(self) -> dict[str, Any]:
        inner = {"inner": self.inner.state_dict(), "parameter": self.parameter.detach().clone()}
        return {**super().state_dict(), **inner}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        self.parameter.detach().copy_(state_dict["parameter"])
        self.inner.load_state_dict(state_dict["inner"])


def _buffers(rows: Rows, number: int, random: np.random.Generator) -> Iterator[Chunk | None]:
    """Deal short runs of rows from all over the data into buffers that fit in memory."""
    pieces = [
        (chunk, slice(start, start + step))
        for chunk in rows.chunks
        for step in [max(1, _PIECE_ENTRIES * len(chunk) // max(1, chunk.x.values.numel()))]
        for start in range(0, len(chunk), step)
    ]
    # Each buffer gets one of every `number` neighbours, so sorted rows are spread evenly.
    rounds = np.arange(-(-len(pieces) // number) * number).reshape(-1, number)
    for hand in random.permuted(rounds, axis=1).T:
        dealt = [
            chunk.take(span) for chunk, span in (pieces[at] for at in hand[hand < len(pieces)])
        ]
        yield next(iter(replace(rows, chunks=[join(dealt)]))) if dealt else None


def _scale(objective: Objective, batch: int) -> Tensor:
    """theta = scale * parameter. It tames columns where one row, or the penalty, is steep."""
    rows = objective.rows
    peaks = rows.zeros(rows.width)
    for chunk in rows:
        peaks = peaks.maximum(chunk.x.peaks())
    peaks = torch.stack(rows.ranks.gather(peaks.cpu())).amax(0).to(rows.device)
    peaks = (peaks - objective.centre.abs()).abs() * objective.gain
    steepness = 1 + peaks.square() / batch + 4 * objective.penalty.l2[:-1]
    return torch.cat([steepness.rsqrt(), peaks.new_ones(1)])


def _smoothness(objective: Objective, scale: Tensor, start: Tensor) -> float:
    """The largest curvature of the objective in the scaled parameters."""
    product = objective.hessian_product(torch.zeros_like(start))
    # At zero each of k softmax classes has curvature 1 / k, but it can rise to 1 / 2.
    headroom = max(1, len(start) / 4) if objective.likelihood.coupled else 1
    return headroom * largest_eigenvalue(lambda v: scale * product(scale * v), start)
