"""How `fit` trains with SGD or Adam.

The `nn.Linear` holds the user's units throughout, and its batches are the user's rows. Only the
optimiser's step is taken in standardised coordinates, where one rate suits every column.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import SGD, Adam, Optimizer

from torchlogit.core.model import LogisticRegression
from torchlogit.core.objective.objective import Point
from torchlogit.core.objective.problem import Problem
from torchlogit.errors import ConvergenceError
from torchlogit.fitting.training.job import Job
from torchlogit.fitting.training.loaders import ShuffledBatches
from torchlogit.fitting.training.rates import ADAM_BETAS, MOMENTUM, Landscape
from torchlogit.options.groups import TrainingOptions
from torchlogit.runtime import progress
from torchlogit.runtime.ranks import Ranks

_BRAKE, _RELEASE = 0.5, 1.1  # on the rate, after an epoch that raised the objective or lowered it
_BLOWN_UP = (
    1000  # times the objective at the start, or with no features: no later epoch will mend this
)
_WORSE_THAN_NOTHING = (
    1.1  # times the objective at the start, or with no features, when the last epoch is over
)


class Minibatches:
    """The rate follows a half cosine down to zero at `max_epochs` (Loshchilov and Hutter, 2017)."""

    def __init__(self, job: Job, model: LogisticRegression, options: TrainingOptions) -> None:
        problem, weight = job.problem.standardised(), model.linear.weight
        self.problem, self.model, self.epochs = problem, model, options.epochs
        self.objective = problem.objective(job.strengths)
        rows = replace(problem.stored.with_padding(0), dtype=weight.dtype)
        self.loader = ShuffledBatches(rows, options.batch_size, options.seed)
        start = problem.theta_from(job.problem, job.start)
        self.landscape = Landscape.of(self.objective, start, problem.start(), self.loader.size)
        self.penalty_scale = problem.penalty_scale[: problem.features].to(weight.dtype)
        # Fixed, as a batch's own weight would make the objective depend on the batch size.
        # Each rank divides by its share of it, since DDP takes the mean of their gradients.
        self.batch_weight = rows.total / len(self.loader) / rows.ranks.size

        self.optimiser: Optimizer
        if options.solver == "sgd":
            self.lr = options.lr or self.landscape.sgd_rate(self.loader.size)
            self.optimiser = SGD(model.parameters(), self.lr, MOMENTUM, fused=True)
        else:
            self.lr = options.lr or self.landscape.adam_rate(len(self.loader))
            self.optimiser = Adam(model.parameters(), self.lr, ADAM_BETAS, fused=True)
        steps = _Standardised(model.linear, problem, self.landscape.scale)
        self.optimiser.register_step_pre_hook(steps.enter)
        self.optimiser.register_step_post_hook(steps.leave)
        self.brake, self.value = 1.0, self.landscape.start_value
        self.yardstick = max(self.value, self.landscape.cold_value)

    def mean_loss(self, losses: Tensor, weights: Tensor | None) -> Tensor:
        weighted = losses if weights is None else losses * weights.to(losses.dtype)
        return weighted.sum() / self.batch_weight

    def penalised(self, weight: Tensor) -> Tensor:
        return weight * self.penalty_scale

    @torch.no_grad()
    def end_epoch(self, ranks: Ranks) -> float:
        """Judge the epoch on all the rows, set the next one's rate, and return the loss."""
        coefficients = (each.to(self.problem.rows.device) for each in self.model.coefficients())
        point = self.objective.evaluate(self.problem.theta(*coefficients))
        if not self.objective.penalty.smooth:
            point = self._proximal_step(point)
        if not point.value <= _BLOWN_UP * self.yardstick:
            raise self._diverged(point.value)
        self.brake = min(1.0, self.brake * (_BRAKE if point.value > self.value else _RELEASE))
        self.value = point.value
        self.loader.epoch += 1
        progress.report_count("epoch", self.loader.epoch, self.epochs)
        cosine = (1 + math.cos(math.pi * self.loader.epoch / self.epochs)) / 2
        self.optimiser.param_groups[0]["lr"] = self.lr * cosine * self.brake
        return point.loss

    def finish(self, epochs: int) -> None:
        """Raise unless the result, after all the allowed epochs, can be trusted."""
        if self.value > _WORSE_THAN_NOTHING * self.yardstick:
            raise self._diverged(self.value)

    def state_dict(self) -> dict[str, Any]:
        return {"epoch": self.loader.epoch, "brake": self.brake, "value": self.value}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.loader.epoch, self.brake, self.value = state["epoch"], state["brake"], state["value"]

    def _proximal_step(self, point: Point) -> Point:
        """Subgradients leave a coefficient hovering near zero; this step lands on it."""
        rate = self.landscape.scale**2 / (2 * self.landscape.smoothness)
        theta = self.objective.penalty.proximal(point.theta - rate * point.gradient, rate)
        self.model.assign(*self.problem.coefficients(theta))
        return self.objective.evaluate(theta)

    def _diverged(self, value: float) -> ConvergenceError:
        return ConvergenceError(
            f"Training diverged: the objective went from {self.landscape.start_value:.3g} to "
            f'{value:.3g}. Lower lr (it was {self.lr:.3g}), leave it unset, or use solver "auto".'
        )


class _Standardised:
    """Hooks that change a layer's coordinates for the length of each optimiser step."""

    def __init__(self, linear: nn.Linear, problem: Problem, scale: Tensor) -> None:
        dtype, coordinates, own = linear.weight.dtype, problem.coordinates, slice(problem.features)
        self.linear = linear
        self.origin = coordinates.origin[own].to(dtype)
        self.gain = (scale[own] * coordinates.gain[own]).to(dtype)  # weight = gain * parameter
        self.bounds = None if problem.bounds is None else problem.bounds[:, own].to(dtype)
        self.divisor = self.gain.where(self.gain > 0, 1)

    def enter(
        self, optimiser: Optimizer, arguments: tuple[Any, ...], keywords: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        # Lightning runs the forward and backward passes as a closure, which needs the user's units.
        closure: Callable[[], Tensor] = keywords["closure"]
        loss = closure()
        weight, bias = self.linear.weight, self.linear.bias
        with torch.no_grad():
            if bias is not None:
                bias.addmv_(weight, self.origin)
            weight.div_(self.divisor)
            if weight.grad is not None:
                if bias is not None and bias.grad is not None:
                    weight.grad.addr_(bias.grad, self.origin, alpha=-1)
                weight.grad.mul_(self.gain)
        return arguments, {"closure": lambda: loss}

    def leave(self, *_: object) -> None:
        weight, bias = self.linear.weight, self.linear.bias
        with torch.no_grad():
            weight.mul_(self.gain)
            if self.bounds is not None:
                weight.clamp_(*self.bounds)
            if bias is not None:
                bias.addmv_(weight, self.origin, alpha=-1)
