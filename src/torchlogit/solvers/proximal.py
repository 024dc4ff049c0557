"""The full-batch solver for L1 and elastic net: proximal Newton on a working set of columns.

The method is that of Lee, Sun and Saunders (2014).
"""

import math
from typing import Any

import torch
from torch import Tensor

from torchlogit.objective.coordinates import feature_part
from torchlogit.objective.objective import Objective, Point
from torchlogit.solvers.base import NOISE, ROUNDING, SUFFICIENT, Accuracy, Solver, stalled
from torchlogit.solvers.plans import gram_cost, hessian_fits, product_cost
from torchlogit.solvers.quadratic import ExplicitModel, ImplicitModel, Lasso, Model
from torchlogit.solvers.scalars import inner, read, scalar

_POLISHED = 1e-10  # a breach of the optimality conditions, as a share of l1, not worth a step
_LARGEST_EXPLICIT = 2500  # coefficients; factoring a larger Hessian costs more than its products
_EXPLICIT_PRODUCTS = 100  # what an explicit Hessian is worth
_FLOAT32_EPOCHS = 15  # a problem that needs more is too ill-conditioned for it
_SMALLEST_SET = 50  # columns; fewer would save nothing but cost more epochs
_FIRST_SHARE = 10  # one in this many of the columns that want to be in use may always join
_LOOSEST, _TIGHTEST = 0.1, 1e-3  # the share of a model's violation that its solution may leave
_DAMPING = {torch.float32: 1e-6, torch.float64: 1e-12}  # of the diagonal: about the rounding
_MOST_DAMPING = 1e-4  # far from the optimum, where it keeps conjugate gradients short
_HALVINGS = 40  # of a step, before it is given up

# As multiples of the gap that is asked for:
_CLOSE, _STUCK = 0.1, 0.01  # a step's promise that ends the fit; and one that should still halve
_VIOLATION = 100  # the breach of the optimality conditions that may remain


class ProximalNewton(Solver):
    def __init__(self, objective: Objective, start: Tensor, accuracy: Accuracy) -> None:
        super().__init__(objective, start, accuracy)
        self.decrement = math.inf  # what the last step promised, relative to the objective

    def advance(self) -> Point:
        point = self.point or self.objective.evaluate(self.theta.clone())
        target = self._newton_point(point)
        l1 = (self.objective.penalty.l1 * (target.abs() - point.theta.abs())).sum()
        (promised,) = read(inner(point.gradient, target - point.theta) + scalar(l1))
        trial = self._search(point, target, promised)
        previous, self.decrement = self.decrement, abs(promised) / point.value
        self.point = trial or point

        # An unpolished fit ends as soon as it is close. Any other goes on in float64 until the
        # optimality conditions hold, or until it is stuck on rounding.
        gap = self.accuracy.gap
        stuck = trial is None or previous / 2 <= self.decrement <= _STUCK * gap
        violation = self._violation(self.point)
        close = self.decrement <= _CLOSE * gap and violation <= _VIOLATION * gap
        rounded = stuck and self.decrement <= ROUNDING  # as when l1 is no larger than the rounding
        if close and not self.accuracy.polish:
            self.converged = True
        elif (stuck or len(self.losses) > _FLOAT32_EPOCHS) and self.widen():
            self.point, self.decrement = self.objective.evaluate(self.point.theta), math.inf
        elif (close and (stuck or violation <= _POLISHED)) or rounded:
            self.converged = True
        elif trial is None:
            raise stalled()
        return self.point

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"decrement": self.decrement}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.decrement = state["decrement"]

    def _violation(self, point: Point) -> float:
        """The worst breach of the optimality conditions over all columns, as a share of l1."""
        penalty = self.objective.penalty
        violation = feature_part(penalty.violation(point.theta, point.gradient)).abs()
        l1 = feature_part(penalty.l1)
        return float((violation / l1.where(l1 > 0, l1.max()).clamp(min=1e-300)).max())

    def _newton_point(self, point: Point) -> Tensor:
        columns = self._working_set(point)
        index = self.objective.coordinates.places(columns)
        objective, theta = self.objective.restricted(columns), point.theta[:, index]
        lasso = Lasso(
            self._model(objective, theta), objective.penalty, theta, point.gradient[:, index]
        )
        target = torch.zeros_like(point.theta)
        target[:, index] = lasso.solve(min(_LOOSEST, max(_TIGHTEST, self.decrement**0.5)))
        return target

    def _working_set(self, point: Point) -> Tensor:
        """The columns in use, and as many again of those that most want to be."""
        violation = self.objective.penalty.violation(point.theta, point.gradient)
        used = feature_part((point.theta != 0).any(0) | (self.objective.penalty.l1 == 0))
        urgency = feature_part(violation).abs().amax(0).masked_fill(used, torch.inf)
        in_use, wanted = torch.stack([used.sum(), (urgency > 0).sum()]).tolist()
        size = max(1, min(wanted, max(2 * in_use, _SMALLEST_SET, wanted // _FIRST_SHARE)))
        return urgency.topk(size).indices.sort().values

    def _model(self, objective: Objective, theta: Tensor) -> Model:
        rows, (outputs, width) = objective.rows, objective.shape
        size = outputs * width if objective.family.relative else width
        cost = outputs * width // size * gram_cost(objective, rows.count, size)
        least = _DAMPING[rows.dtype]
        entries = outputs * width * size * torch.float64.itemsize // rows.dtype.itemsize
        fits = size <= _LARGEST_EXPLICIT and hessian_fits(objective, entries)
        if fits and cost <= _EXPLICIT_PRODUCTS * product_cost(objective):
            return ExplicitModel(objective, theta, least)
        return ImplicitModel(objective, theta, max(least, min(_MOST_DAMPING, self.decrement / 100)))

    def _search(self, point: Point, target: Tensor, promised: float) -> Point | None:
        rounding = NOISE[self.objective.rows.dtype] * point.value
        for halvings in range(_HALVINGS):
            size = 0.5**halvings
            trial = self.objective.evaluate(torch.lerp(point.theta, target, size))
            change = trial.value - point.value
            if change <= SUFFICIENT * size * promised or max(change, -promised) <= rounding:
                return trial
        return None
