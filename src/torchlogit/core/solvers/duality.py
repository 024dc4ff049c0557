"""A proof of how far a point is from the optimum.

The rows' residuals are a point of the dual problem, and a penalty turns the gradient there into a
bound: the duality gap. But that needs a gradient of exactly zero for the bias, and for any other
parameter with no penalty. So the residuals are first moved as a Newton step on those parameters
would move them. If no chance changes by more than r times itself, with r at most 1, the moved
residuals are still a point of the dual, and add at most (1 + r) / 2 * step . H step to the gap.

Columns whose penalty is too weak to prove anything join the step. With every column in it, the
bound is Newton's decrement, and the limit on r is what catches an outlier that hides its column.

It is enough to move some of the rows. Their Hessian is smaller, so the bound is looser but holds.
"""

import math
from collections.abc import Iterator
from functools import partial
from itertools import chain, islice

import numpy as np
import torch
from torch import Tensor

from torchlogit.core.matrix.chunk import Chunk
from torchlogit.core.matrix.selection import FEWEST_SAMPLE_ROWS
from torchlogit.core.objective.coordinates import bias_part, feature_part
from torchlogit.core.objective.objective import Local, Objective, Point
from torchlogit.core.objective.precision import StoppingRule
from torchlogit.core.solvers import plans
from torchlogit.core.solvers.preconditioners import of_hessian
from torchlogit.runtime.vectors import inner, read, scalar

_LARGEST_CHANGE = 0.5  # an outlier gives just over 1, which rounding could bring just under
_MARGIN = 2.5  # between a bound that is foreseen and the one that is wanted
_SPARE_FOR_A_PRODUCT = 1000  # so at a gap 1e5 times the estimate, a proof may cost 100 products
_GROWTH = 6  # of the number of columns, from one try to the next


def duality_gap(
    objective: Objective, point: Point, accuracy: StoppingRule, estimate: float, exhausted: bool
) -> float:
    """Bound the relative distance. It may be infinite, if it would have been above the wanted one.

    A fit that is `exhausted` can go no further in float64, so any effort is worth making. Its
    Hessian is believed even if it is singular to that precision.
    """
    violation = objective.penalty.violation(point.theta, point.gradient)
    centred = _centred(objective, violation)
    rough = _penalty_gap(objective, point, centred)
    if rough <= accuracy.gap and not accuracy.proved:
        return rough
    spare = accuracy.gap / estimate if estimate and not exhausted else math.inf
    choices = _weak_columns(objective, point, centred, accuracy.gap, spare)
    if rough <= accuracy.gap:
        choices = chain([(objective.penalty.firmness == 0).nonzero()[:, 0]], choices)
    gap, proved = math.inf, partial(_proved, objective, point, violation, exhausted=exhausted)
    for columns in islice(choices, None if exhausted else 1):
        stride = _stride(objective, len(columns), spare)
        gap = proved(columns, stride)
        if gap > accuracy.gap and stride > 1 and (exhausted or rough <= accuracy.gap):
            gap = proved(columns, 1)  # some chunks may lack a level
        if gap <= accuracy.gap:
            break
    return gap


def _weak_columns(
    objective: Objective, point: Point, centred: Tensor, wanted: float, spare: float
) -> Iterator[Tensor]:
    """Yield ever larger sets of columns, without which the rough gap is small enough.

    They are those that the penalty holds least firmly for their spread. `spare` is how many times
    the estimate the gap may be. The more that is, the less further steps would help, and so the
    more a Hessian may cost.
    """
    rows, firmness = objective.rows, objective.penalty.firmness
    if not (objective.penalty.smooth or spare == math.inf):  # its own steps soon end the matter
        return
    ratios = (firmness / feature_part(objective.variances)).where(firmness > 0, -1)
    budget, size = plans.CHEAP / 4 + spare / _SPARE_FOR_A_PRODUCT, int((firmness == 0).sum())
    while size < rows.width:
        size = min(rows.width, _GROWTH * max(size, _GROWTH))
        moved_rows = rows.count // _stride(objective, size, spare)
        if not plans.hessian_cost(objective, size, moved_rows) < budget:
            return
        columns = ratios.topk(size, largest=False).indices.sort().values
        if _MARGIN * _penalty_gap(objective, point, centred, columns) <= wanted:
            yield columns


def _stride(objective: Objective, columns: int, spare: float) -> int:
    """Return one in how many chunks to move, if the bound may be `spare` times the estimate."""
    rows, parameters = objective.rows, objective.family.slopes * (columns + 1)
    fewest = max(FEWEST_SAMPLE_ROWS, plans.HESSIAN_ROWS * parameters // objective.family.blocks)
    return max(1, int(min(spare / _MARGIN, rows.count / fewest, rows.chunk_count)))


def rough_gap(objective: Objective, point: Point, violation: Tensor) -> float:
    """Foresee the bound without reading the rows, as if the bias moved them all alike."""
    return _penalty_gap(objective, point, _centred(objective, violation))


def _centred(objective: Objective, violation: Tensor) -> Tensor:
    if not (objective.coordinates.as_stored and objective.coordinates.intercept):
        return violation
    return torch.addcmul(violation, bias_part(violation)[:, None], objective.means, value=-1)


def _penalty_gap(
    objective: Objective, point: Point, violation: Tensor, without: Tensor | None = None
) -> float:
    if without is not None and len(without):
        violation = violation.index_fill(1, without, 0)
    (gap,) = read(scalar(objective.penalty.gap(point.theta, violation, point.value)))
    return gap / point.scale


def _proved(
    objective: Objective,
    point: Point,
    violation: Tensor,
    columns: Tensor,
    stride: int,
    *,
    exhausted: bool,
) -> float:
    """Return the bound from a step on the bias and `columns`, which moves every so many chunks."""
    (few, there), penalty = objective.thinned(point, stride), objective.penalty
    hessian = of_hessian(few, there, penalty.l2, columns)
    places, step = objective.coordinates.places(columns), torch.zeros_like(violation)
    own = hessian.solve(objective.family, violation[:, places].to(few.rows.dtype))
    step.index_copy_(1, places, -own.double())
    change = _largest_change(few, there, step, bias_only=not len(columns))
    if exhausted and not (penalty.firmness * feature_part(objective.coordinates.free)).any():
        change = _LARGEST_CHANGE  # as rows that can be separated would never let the fit end
    if not ((hessian.sound or exhausted) and change <= _LARGEST_CHANGE):
        return math.inf
    gap = (1 + change) / 2 * abs(read(inner(violation, step))[0]) / point.scale
    if len(columns) == objective.rows.width:
        return gap
    moved = point.gradient + few.hessian_product(there, step)
    return gap + _penalty_gap(objective, point, penalty.violation(point.theta, moved), columns)


def _largest_change(objective: Objective, point: Point, step: Tensor, *, bias_only: bool) -> float:
    """Return the most that a step changes any row's chance of anything, as a share of it."""
    if bias_only:
        return 2 * bias_part(step).abs().max().item()
    change_of = objective.change_of(step)

    def largest(chunk: Chunk, local: Local) -> Tensor:
        chance, change = objective.family.against_rest(*local, change_of(chunk.x))
        change = change.abs().where(chunk.weighted(chance) > 0, 0)
        return change.max() if len(chunk) else change.sum()

    mine = read(*map(scalar, objective.across(point, largest)))
    # NumPy's maximum is NaN if any value is, which then fails the proof.
    return float(np.max(objective.rows.ranks.gather(np.max(mine, initial=0))))
