"""Directions for a penalty that is not smooth: proximal Newton on a working set of columns.

The method is that of Lee, Sun and Saunders (2014). It wants standardised coordinates.
"""

import math
from dataclasses import dataclass, field, fields
from typing import Any

import torch
from torch import Tensor

from torchlogit.objective.coordinates import feature_part
from torchlogit.objective.objective import Objective, Point
from torchlogit.objective.penalty import Lasso
from torchlogit.objective.precision import Accuracy
from torchlogit.runtime.vectors import inner, read, scalar
from torchlogit.solvers import plans
from torchlogit.solvers.by_products import ByProducts
from torchlogit.solvers.line_search import Step
from torchlogit.solvers.quadratic import ByColumns, WrittenOut

Model = WrittenOut | ByColumns | ByProducts

_LARGEST_WRITTEN = 4000  # coefficients; factoring a larger Hessian costs more than its products
_STEP_PRODUCTS = 300  # about what a step takes if the Hessian is not written out
_SMALLEST_SET = 30  # columns; fewer would save nothing but cost more epochs
_FIRST_SHARE = 10  # one in this many of the columns that want to be in use may always join
_LOOSEST, _TIGHTEST = 0.1, 1e-3  # the share of a model's violation that its solution may leave
_STILL = 1e-3  # a step that gains less, and leaves less of its violation, needs no new Hessian
_LEAST_DAMPING = {torch.float32: 1e-6, torch.float64: 1e-12}  # of the diagonal: about the rounding
_MOST_DAMPING = 1e-4  # far from the optimum, where it keeps conjugate gradients short


@dataclass
class Proximal:
    gain: float = math.inf  # that the last step promised, relative to the objective
    places: Tensor | None = None  # the last working set, if its Hessian will serve again
    hessian: Tensor | None = None
    crawled: bool = False  # whether coordinate descent on sparse columns has proved too slow
    too_coarse = False
    _violation: Tensor | None = field(default=None, repr=False)  # at the present point; not saved

    def carried(self, objective: Objective) -> "Proximal":
        return Proximal(crawled=self.crawled)

    def begin(self, objective: Objective, point: Point) -> float:
        self._violation = None
        return self.gain

    def propose(self, objective: Objective, point: Point, accuracy: Accuracy) -> Step:
        if self._violation is None:
            self._violation = objective.penalty.violation(point.theta, point.gradient)
        places, model = self._model(objective, point, self._violation)
        theta, gradient = point.theta.gather(1, places), point.gradient.gather(1, places)
        penalty, share = objective.penalty.at(places), min(_LOOSEST, max(_TIGHTEST, self.gain**0.5))
        assert isinstance(penalty, Lasso)
        target = model.minimum(penalty, theta, gradient, share)
        self.crawled |= isinstance(model, ByColumns) and model.crawled
        change = target - theta
        (slope,) = read(inner(gradient, change) + scalar(penalty.kink_rise(theta, target)))
        self.gain = abs(slope) / 2 / point.scale
        return Step(torch.zeros_like(point.theta).scatter_(1, places, change), -slope / 2)

    def arrive(self, objective: Objective, before: Point, point: Point, length: float) -> float:
        """The distance was about the step's gain, and shrinks with the squared violation."""
        assert self._violation is not None
        earlier = self._violation
        self._violation = objective.penalty.violation(point.theta, point.gradient)
        was, now = read(inner(earlier, earlier), inner(self._violation, self._violation))
        if not (self.gain < _STILL and now <= _STILL * was):
            self.places = self.hessian = None
        return self.gain * now / was if was else 0.0

    def state_dict(self) -> dict[str, Any]:
        return {each.name: getattr(self, each.name) for each in fields(self) if each.repr}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _violation=None)

    def _model(self, objective: Objective, point: Point, violation: Tensor) -> tuple[Tensor, Model]:
        """Return each output's working set, as places in theta, and the quadratic model on it."""
        assert isinstance(objective.penalty, Lasso)
        used = feature_part(objective.penalty.in_use(point.theta))
        urgency = feature_part(violation).abs().masked_fill_(used, torch.inf)
        known, hessian = self.places, self.hessian
        if known is not None and hessian is not None and _covers(known, urgency):
            return known, WrittenOut(hessian)
        self.places = self.hessian = None
        columns = _working_set(urgency, used, objective.rows.count)
        places, damping = (
            objective.coordinates.places(columns),
            _LEAST_DAMPING[objective.rows.dtype],
        )
        if not self.crawled and ByColumns.serves(objective):
            return places, ByColumns(objective, point, places, damping)
        if _is_worth_writing_out(objective, columns):
            model = WrittenOut.of(objective, point, places, damping)
            self.places, self.hessian = places, model.blocks
            return places, model
        part = objective.restricted(shared := columns.unique()).settled()
        places = objective.coordinates.places(shared).expand(len(columns), -1)
        damping = max(damping, min(_MOST_DAMPING, self.gain / 50))
        return places, ByProducts(part, point.theta.gather(1, places), damping)


def _covers(places: Tensor, urgency: Tensor) -> bool:
    return not urgency.scatter(1, feature_part(places), 0).any()


def _working_set(urgency: Tensor, used: Tensor, rows: int) -> Tensor:
    """Return for each output its columns in use, and as many again of those that most want to be.

    All outputs get as many as the one that needs most. (outputs, columns)
    """
    in_use, wanted = torch.stack([used.sum(1), urgency.count_nonzero(1)]).amax(1).tolist()
    least = max(_SMALLEST_SET, min(rows, wanted // _FIRST_SHARE)) // len(used) ** 0.5
    size = int(max(1, min(wanted, max(2 * in_use, least))))
    return urgency.topk(size, sorted=False).indices.sort().values


def _is_worth_writing_out(objective: Objective, columns: Tensor) -> bool:
    side = columns.numel() // objective.family.blocks
    if side <= _STEP_PRODUCTS:  # as each product is at least a 300th of the Hessian's work
        return True
    part = objective.restricted(columns.unique())
    cost = plans.hessian_cost(part, columns.shape[1], part.rows.count)
    return side <= _LARGEST_WRITTEN and cost <= _STEP_PRODUCTS
