"""How far a point is from the optimum: a bound that holds with an L2 penalty, and a guard."""

import torch
from torch import Tensor

from torchlogit.objective.coordinates import bias_part, feature_part
from torchlogit.objective.objective import Objective, Point
from torchlogit.solvers.preconditioners import Preconditioner
from torchlogit.solvers.scalars import Scalar, scalar

_BIAS_MARGIN = 10  # the bias's curvature is known only from the last preconditioner


def duality_gap(objective: Objective, gradient: Tensor, preconditioner: Preconditioner) -> Scalar:
    return scalar(duality_gaps(gradient, objective.penalty.l2_like(gradient)[None], preconditioner))


def duality_gaps(gradient: Tensor, l2: Tensor, preconditioner: Preconditioner) -> Tensor:
    """An upper bound on the distance, for one fit or each of a batch. Infinite without a penalty.

    The residuals are a point of the dual problem once they sum to zero, as they do at the best
    bias. The gap there is sum(gradient^2 / l2) / 2 (Boyd and Vandenberghe, 2004, section 9.1.2).
    Moving to that bias centres the gradient, and itself gains a little.
    """
    by_bias = bias_part(gradient)[..., None]
    squares = torch.addcmul(gradient, preconditioner.centre, by_bias, value=-1).square_()
    by_weights = (feature_part(squares).sum(-2) / feature_part(l2)[..., 0, :]).sum(-1)
    by_biases = (bias_part(squares) * bias_part(preconditioner.inverse)).sum(-1)
    return torch.add(by_weights, by_biases, alpha=_BIAS_MARGIN).nan_to_num(torch.inf, torch.inf) / 2


def collapse(objective: Objective, before: Point, after: Point) -> float:
    """The log of the largest factor by which any row's curvature fell.

    A Hessian from `before` overstates the one at `after` by no more than that factor. And a Newton
    step is trustworthy only while it is small: an extreme row that is nearly fitted has almost no
    loss but most of its column's curvature, which it gives up by a factor of e at each step.
    """
    largest: Tensor = objective.rows.zeros() + 1
    pairs = zip(objective.at(before), objective.at(after), strict=True)
    for (chunk, old), (_, new) in pairs:
        ratios = (old.curvature / new.curvature).nan_to_num_(0)
        if chunk.weights is not None:
            ratios.mul_(chunk.weights[:, None] > 0)
        if len(chunk):
            largest = largest.maximum(ratios.max())
    return max(objective.rows.ranks.gather(largest.log().item()))
