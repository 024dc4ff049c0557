"""Directions for a penalty that is not smooth: proximal Newton on a working set of columns.

The method is that of Lee, Sun and Saunders (2014). It wants standardised coordinates.
"""

import math
from dataclasses import dataclass, field, fields, replace
from typing import Any

import torch
from torch import Tensor

from torchlogit.core.objective.coordinates import feature_part, with_bias
from torchlogit.core.objective.lasso import Lasso
from torchlogit.core.objective.objective import Objective, Point
from torchlogit.core.objective.precision import StoppingRule
from torchlogit.core.solvers import plans
from torchlogit.core.solvers.by_groups import ByGroups
from torchlogit.core.solvers.by_products import ByProducts
from torchlogit.core.solvers.line_search import Step
from torchlogit.core.solvers.quadratic import ByColumns, WrittenOut
from torchlogit.runtime.vectors import inner, read, scalar

Model = WrittenOut | ByColumns | ByProducts

_LARGEST_WRITTEN = 4000  # coefficients; factoring a larger Hessian costs more than its products
_STEP_PRODUCTS = 300  # about what a step takes if the Hessian is not written out
_FEWEST_JOINING = 30  # columns; fewer would save nothing but cost more epochs
_FIRST_SHARE = 10  # one in this many of the columns that want to be in use may always join
_LOOSEST, _TIGHTEST = 0.1, 1e-3  # the share of a model's violation that its solution may leave
_STILL = 1e-3  # a step that gains less, and leaves less of its violation, needs no new Hessian
_COUPLED_GROWTH = 0.3  # of a working set, if all outputs share one Hessian; otherwise it doubles
_FLOAT32_GAIN = 1e-10  # a step that gains less is mostly the rounding of float32's gradient
_RIDGE_DECAY = 3  # for each whole step
_LEAST_DAMPING = {torch.float32: 1e-6, torch.float64: 1e-12}  # of the diagonal: about the rounding
_MOST_DAMPING = 1e-4  # far from the optimum, where it keeps conjugate gradients short


@dataclass
class Proximal:
    gain: float = math.inf  # that the last step promised, relative to the objective
    places: Tensor | None = None  # the last working set, if its Hessian will serve again
    hessian: Tensor | None = None
    ridge: float = 0  # that shortens steps after one has flung some rows (Levenberg, 1944)
    crawled: bool = False  # whether coordinate descent on sparse columns has proved too slow
    _violation: Tensor | None = field(default=None, repr=False)  # at the present point; not saved

    @property
    def too_coarse(self) -> bool:
        return self.gain < _FLOAT32_GAIN

    def carried(self, objective: Objective) -> "Proximal":
        return Proximal(crawled=self.crawled)

    def begin(self, objective: Objective, point: Point) -> float:
        self._violation = None
        return self.gain

    def propose(self, objective: Objective, point: Point, accuracy: StoppingRule) -> Step:
        if self._violation is None:
            self._violation = objective.penalty.violation(point.theta, point.gradient)
        if self.ridge:  # which only the model reads
            more = self.ridge * with_bias(feature_part(objective.variances), 0.0)
            damped = replace(objective.penalty, l2=objective.penalty.l2 + more)
            objective = replace(objective, penalty=damped)
        places, model = self._model(objective, point, self._violation)
        theta, gradient = point.theta.gather(1, places), point.gradient.gather(1, places)
        penalty, share = objective.penalty.at(places), min(_LOOSEST, max(_TIGHTEST, self.gain**0.5))
        assert isinstance(penalty, Lasso)
        target = model.minimum(penalty, theta, gradient, share)
        self.crawled |= isinstance(model, ByColumns) and model.crawled
        change = target - theta
        (slope,) = read(inner(gradient, change) + scalar(penalty.kink_rise(theta, target)))
        self.gain = abs(slope) / 2 / point.scale
        end = point.theta.clone().scatter_(1, places, target)
        return Step(end - point.theta, -slope / 2, end)

    def arrive(self, objective: Objective, before: Point, point: Point, length: float) -> float:
        """The distance was about the step's gain, and shrinks with the squared violation."""
        assert self._violation is not None
        earlier = self._violation
        self._violation = objective.penalty.violation(point.theta, point.gradient)
        was, now = read(inner(earlier, earlier), inner(self._violation, self._violation))
        if not (self.gain < _STILL and now <= _STILL * was):
            self.places = self.hessian = None
        if 0 < length < 1 and self.gain > _STILL:
            taken = point.theta - before.theta
            (size,) = read(inner(taken, taken))
            # This much more curvature along the step would have given it that length.
            missing = 2 * self.gain * before.scale * length * (1 - length) / size
            self.ridge = max(self.ridge * _RIDGE_DECAY, missing)
        else:
            self.ridge = self.ridge / _RIDGE_DECAY if self.gain > _STILL**2 else 0
        return self.gain * now / was if was else 0.0

    def state_dict(self) -> dict[str, Any]:
        return {each.name: getattr(self, each.name) for each in fields(self) if each.repr}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _violation=None)

    def _model(self, objective: Objective, point: Point, violation: Tensor) -> tuple[Tensor, Model]:
        """Return each output's working set, as places in theta, and the quadratic model on it."""
        penalty = objective.penalty
        assert isinstance(penalty, Lasso)
        used = feature_part(penalty.in_use(point.theta))
        urgency = feature_part(penalty.urgency(violation)).masked_fill_(used, torch.inf)
        written_out = ByGroups if penalty.couples else WrittenOut
        known, hessian = self.places, self.hessian
        if known is not None and hessian is not None and _covers(known, urgency):
            return known, written_out(hessian)
        self.places = self.hessian = None
        columns = _working_set(objective, urgency, used)
        if penalty.couples and (least := urgency[0, columns[0]].min()) > 0:
            columns = (urgency[0] >= least).nonzero().T.expand(len(columns), -1)  # whole groups
        places = objective.coordinates.places(columns)
        damping = _LEAST_DAMPING[objective.rows.dtype]
        if not (self.crawled or penalty.couples) and ByColumns.serves(objective):
            return places, ByColumns(objective, point, places, damping)
        if _is_worth_writing_out(objective, columns, as_one=penalty.couples):
            model = written_out.of(objective, point, places, damping)
            self.places, self.hessian = places, model.blocks
            return places, model
        part = objective.restricted(shared := columns.unique()).settled()
        places = objective.coordinates.places(shared).expand(len(columns), -1)
        damping = max(damping, min(_MOST_DAMPING, self.gain / 50))
        return places, ByProducts(part, point.theta.gather(1, places), damping)


def _covers(places: Tensor, urgency: Tensor) -> bool:
    return not urgency.scatter(1, feature_part(places), 0).any()


def _working_set(objective: Objective, urgency: Tensor, used: Tensor) -> Tensor:
    """Return for each output its columns in use, and some of those that most want to be.

    All outputs get as many as the one that needs most. (outputs, columns)
    """
    in_use, wanted = torch.stack([used.sum(1), urgency.count_nonzero(1)]).amax(1).tolist()
    together = objective.family.slopes / objective.family.blocks  # which share one Hessian
    first = max(_FEWEST_JOINING, min(objective.rows.count, wanted // _FIRST_SHARE))
    joining = max(first / together**0.5, in_use * (1 if together == 1 else _COUPLED_GROWTH))
    size = max(1, min(wanted, in_use + math.ceil(joining)))
    return urgency.topk(size, sorted=False).indices.sort().values


def _is_worth_writing_out(objective: Objective, columns: Tensor, *, as_one: bool) -> bool:
    side = columns.numel() // (1 if as_one else objective.family.blocks)
    if side <= _STEP_PRODUCTS:  # as each product is at least a 300th of the Hessian's work
        return True
    part = objective.restricted(columns.unique())
    cost = plans.hessian_cost(part, columns.shape[1], part.rows.count)
    return side <= _LARGEST_WRITTEN and cost <= _STEP_PRODUCTS
