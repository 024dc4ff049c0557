"""Which preconditioners a problem could use, and what each would cost.

Costs are counted in products with the Hessian. They come from sizes alone, so a result never
depends on a clock.
"""

import math
from typing import Literal, NamedTuple, get_args

from torchlogit.core.matrix.kernels import ELEMENTWISE, product_work
from torchlogit.core.matrix.placement import hessian_fits
from torchlogit.core.matrix.selection import largest_sample
from torchlogit.core.objective.objective import Objective

Kind = Literal["diagonal", "rotated", "blocks", "whole"]  # from the roughest to the best

_CALLS = 2e7  # the Python around one product or one block, in the unit of `ELEMENTWISE`

_DEARER_THAN_A_WAIT = 1e9  # a product's work
CHEAP = 10  # the most that a preconditioner may cost before any work has shown the need
_LARGEST_BLOCK = 6_100  # its side: an unpenalised fit's Hessian must fit
_BLOCK_ROWS = 6  # for each feature, in a block's sample; half as many if that is most of the rows
HESSIAN_ROWS = 50  # for each parameter, beyond which a sample is nearly the Hessian itself


class Plan(NamedTuple):
    kind: Kind
    rows: int  # in the sample that it is estimated from
    cost: float  # to build it
    upkeep: float  # the least that it costs to bring up to date

    @property
    def rank(self) -> int:
        return get_args(Kind).index(self.kind)


#: Products alone never make it due again, since it changes little until the objective does.
DIAGONAL = Plan("diagonal", 0, 2, math.inf)


def ladder(objective: Objective) -> list[Plan]:
    """Return the plans that fit in memory and are worth trying, from the cheapest to the best."""
    outputs, width = objective.shape
    plans = [DIAGONAL]
    blocks = _blocks(objective, outputs) if fits(objective, width, outputs + 3) else None
    if outputs > 1 and fits(objective, width, 8):
        rotated = _rotated(objective)
        if blocks is None or rotated.cost <= min(CHEAP, blocks.cost / 2):
            plans.append(rotated)
    whole = _whole(objective)
    if blocks and blocks.cost < 0.75 * whole.cost:
        plans.append(blocks)
    if whole.cost < math.inf:
        plans.append(whole)
    return plans


def burst(objective: Objective) -> int:
    """Return how many products a GPU makes before the host waits, at the risk of wasting some."""
    return 3 if _product(objective) < _DEARER_THAN_A_WAIT else 1


def hessian_cost(objective: Objective, columns: int, rows: int) -> float:
    """Return the cost of the Hessian by the bias and so many columns, or infinity if too large."""
    blocks = objective.family.blocks
    size = objective.family.slopes * (columns + 1) // blocks
    if not fits(objective, size, 6 * blocks):  # summed, and factored, in float64
        return math.inf
    return blocks * gram_cost(objective, rows, size)


def fits(objective: Objective, side: int, copies: int) -> bool:
    """Say whether there is memory for so many square matrices, and they can be factored."""
    return side <= _LARGEST_BLOCK and hessian_fits(objective.rows, copies * side**2)


def gram_cost(objective: Objective, rows: int, width: int) -> float:
    """Return the cost of gathering dense rows, multiplying them by themselves, and a factor."""
    flops = 1.4 * rows * width**2 + 0.7 * width**3  # a factor runs at half a product's speed
    elements = (rows * width + 2 * width**2) * ELEMENTWISE / 2
    return (_CALLS + (flops + elements) * objective.rows.dtype.itemsize / 4) / _product(objective)


def _whole(objective: Objective) -> Plan:
    rows, (outputs, width) = objective.rows, objective.shape
    sample = HESSIAN_ROWS * outputs * width // objective.family.blocks
    exact = 0.5 + hessian_cost(objective, rows.width, rows.count)
    sampled = 4 + hessian_cost(objective, rows.width, sample)  # with the passes that choose it
    by_rows = objective.sums_over_rows and not objective.family.in_sets  # which are drawn singly
    if 2 * sampled < exact and sample <= largest_sample(rows) and by_rows:
        return Plan("whole", sample, sampled, sampled)
    return Plan("whole", rows.count, exact, 1 if exact <= CHEAP / 2 else exact)


def _blocks(objective: Objective, blocks: int) -> Plan:
    width, count = objective.shape[1], objective.rows.count
    rows = min(_BLOCK_ROWS * width, max(_BLOCK_ROWS * width // 2, count // 3))
    curved = min(rows, int(count / blocks**0.5))  # each of many classes curves in few of the rows
    cost, upkeep = (2 + blocks * gram_cost(objective, some, width) for some in (curved, 0))
    return Plan("blocks", rows, cost + 1, upkeep if objective.keeps_logits else cost)


def _rotated(objective: Objective) -> Plan:
    """Plan one block, its eigenvectors, and a pass that turns the rows to them."""
    shared, width = _blocks(objective, 1), objective.shape[1]
    flops = (20 * width + 2 * objective.rows.count) * width**2
    cost = shared.cost + 2 + flops / _product(objective)
    return Plan("rotated", shared.rows, cost, cost)


def _product(objective: Objective) -> float:
    rows, (outputs, width) = objective.rows, objective.shape
    work = product_work(rows.count + width, rows.entries, outputs, dense=rows.dense)
    return _CALLS + work * rows.dtype.itemsize / 4
