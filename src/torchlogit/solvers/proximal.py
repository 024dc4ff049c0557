"""Directions for a penalty that is not smooth: proximal Newton on a working set of columns.

The method is that of Lee, Sun and Saunders (2014). It wants standardised coordinates.
"""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torchlogit.objective.coordinates import feature_part
from torchlogit.objective.objective import Objective, Point
from torchlogit.objective.precision import Accuracy
from torchlogit.runtime.vectors import inner, read, scalar
from torchlogit.solvers import plans
from torchlogit.solvers.line_search import Step
from torchlogit.solvers.quadratic import ExplicitModel, ImplicitModel, Model, Subproblem

_LARGEST_EXPLICIT = 2500  # coefficients; factoring a larger Hessian costs more than its products
_SMALLEST_SET = 50  # columns; fewer would save nothing but cost more epochs
_FIRST_SHARE = 10  # one in this many of the columns that want to be in use may always join
_LOOSEST, _TIGHTEST = 0.1, 1e-3  # the share of a model's violation that its solution may leave
_STILL = 1e-3  # a step that gains less, and leaves less of its violation, needs no new Hessian
_LEAST_DAMPING = {torch.float32: 1e-6, torch.float64: 1e-12}  # of the diagonal: about the rounding
_MOST_DAMPING = 1e-4  # far from the optimum, where it keeps conjugate gradients short


@dataclass
class Proximal:
    gain: float = math.inf  # that the last step promised, relative to the objective
    columns: Tensor | None = None  # the last working set, if its Hessian will serve again
    hessian: Tensor | None = None
    too_coarse = False

    def begin(self, objective: Objective, point: Point) -> float:
        return self.gain

    def propose(self, objective: Objective, point: Point, accuracy: Accuracy) -> Step:
        columns, model = self._model(objective, point)
        places = objective.coordinates.places(columns)
        penalty, theta = objective.penalty.at(places), point.theta[:, places]
        problem = Subproblem(model, penalty, theta, point.gradient[:, places])
        target = torch.zeros_like(point.theta)
        target[:, places] = problem.solve(min(_LOOSEST, max(_TIGHTEST, self.gain**0.5)))
        change, kinks = target - point.theta, penalty.kink_rise(theta, target[:, places])
        (slope,) = read(inner(point.gradient, change) + scalar(kinks))
        self.gain = abs(slope) / 2 / point.scale
        return Step(change, -slope / 2)

    def arrive(self, objective: Objective, before: Point, point: Point, length: float) -> float:
        """The distance was about the step's gain, and shrinks with the squared violation."""
        violations = (objective.penalty.violation(p.theta, p.gradient) for p in (before, point))
        was, now = read(*(inner(each, each) for each in violations))
        if not (self.gain < _STILL and now <= _STILL * was):
            self.columns = self.hessian = None
        return self.gain * now / was if was else 0.0

    def state_dict(self) -> dict[str, Any]:
        return dict(vars(self))

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update(state)

    def _model(self, objective: Objective, point: Point) -> tuple[Tensor, Model]:
        """Return a working set, and the quadratic model of the loss on it."""
        columns, outputs = _working_set(objective, point), len(point.theta)
        known = self.columns is not None and torch.isin(columns, self.columns).all()
        if known and self.columns is not None and self.hessian is not None:
            return self.columns, ExplicitModel(self.hessian, outputs)
        part = objective.restricted(columns).settled()
        theta = point.theta[:, objective.coordinates.places(columns)]
        damping = _LEAST_DAMPING[part.rows.dtype]
        small = theta.numel() <= _LARGEST_EXPLICIT * part.family.blocks
        if small and plans.hessian_cost(part, len(columns), part.rows.count) <= plans.CHEAP**2:
            model = ExplicitModel.of(part, theta, damping)
            self.columns, self.hessian = columns, model.blocks
            return columns, model
        self.columns = self.hessian = None
        return columns, ImplicitModel(part, theta, max(damping, min(_MOST_DAMPING, self.gain / 50)))


def _working_set(objective: Objective, point: Point) -> Tensor:
    """Return the columns in use, and as many again of those that most want to be."""
    violation = objective.penalty.violation(point.theta, point.gradient)
    used = feature_part(objective.penalty.face(point.theta).free.any(0))
    urgency = feature_part(violation).abs().amax(0).masked_fill(used, torch.inf)
    in_use, wanted = torch.stack([used.sum(), (urgency > 0).sum()]).tolist()
    size = max(1, min(wanted, max(2 * in_use, _SMALLEST_SET, wanted // _FIRST_SHARE)))
    return urgency.topk(size).indices.sort().values
