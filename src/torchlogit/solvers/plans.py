"""Which preconditioners a problem could use, and what each would cost.

Costs are rough seconds on two ordinary cores. Only their ratios matter, and they come from sizes
alone, so a result never depends on a clock.
"""

from typing import Literal, NamedTuple

import torch

from torchlogit.objective.objective import Objective

Kind = Literal["diagonal", "shared", "rotated", "blocks", "whole"]

_CALLS = 1.2e-4  # the Python around one product or one block
_FLOP = 6e-12  # in a large float32 matrix product
_READ = 2.5e-10  # a dense float32 entry, for both halves of a product
_SPARSE_READ = 1.5e-9  # a sparse one
_EIGENVECTOR_FLOPS = 20  # times the cube of the side, at a product's speed
_SPARSE_FLOP = 5e-11
_ELEMENTWISE = 2e-9  # a few simple operations on one number

_LARGEST_FACTORS = 2**27  # entries of all the blocks together: 512 MB in float32
_LARGEST_BLOCK = 6_100  # its side: an unpenalised fit's Hessian must fit
_HESSIAN_COPIES, _HESSIAN_ROOMS = 3, 2
_ROWS_PER_FEATURE = (3, 12, 50, 200)  # the sizes of sample to estimate a block from
_FAITHFUL_ROWS = 50  # for each feature, beyond which a sample is nearly the Hessian itself
_SAMPLE_OVERHEAD = 2  # a sample of more than half the rows saves nothing


class Plan(NamedTuple):
    kind: Kind
    rows: int  # to estimate the blocks from; 0 for none
    cost: float
    faithful: bool = False  # whether it is close to the Hessian in every direction


def product_cost(objective: Objective) -> float:
    """Of one pass over the data."""
    rows, (outputs, width) = objective.rows, objective.shape
    read, flop = (_READ, _FLOP) if rows.dense else (_SPARSE_READ, _SPARSE_FLOP)
    work = (
        rows.entries * (read + 4 * outputs * flop) + (rows.count + width) * outputs * _ELEMENTWISE
    )
    return _CALLS + _slowness(objective) * work


def gram_cost(objective: Objective, rows: int, width: int) -> float:
    """Of gathering dense rows, multiplying them by themselves and factoring the result."""
    flops = 1.4 * rows * width**2 + 0.7 * width**3  # a factor runs at half a product's speed
    elements = (rows * width + 2 * width**2) * _ELEMENTWISE / 2
    return _CALLS + _slowness(objective) * (flops * _FLOP + elements)


def hessian_fits(objective: Objective, entries: int) -> bool:
    """Whether a GPU's plan has memory for blocks of this many entries, while they are factored."""
    rows = objective.rows
    return _HESSIAN_COPIES * entries * rows.dtype.itemsize <= _HESSIAN_ROOMS * rows.room


def ladder(objective: Objective) -> list[Plan]:
    """From the cheapest to the best."""
    outputs, width = objective.shape
    plans = [Plan("diagonal", 0, 2 * product_cost(objective))]
    if width > _LARGEST_BLOCK or not hessian_fits(objective, width**2):
        return plans
    if outputs * width**2 > _LARGEST_FACTORS or not hessian_fits(objective, outputs * width**2):
        shared = _sized(objective, "shared", 1, width)[0]
        return [*plans, shared, _rotated(objective, shared)]
    blocks = _sized(objective, "blocks", outputs, width)
    if not objective.family.relative:
        return plans + blocks
    # Blocks leave out how the classes pull on each other, which more rows would not mend.
    plans += [plan._replace(faithful=False) for plan in blocks[:2]]
    if outputs * width <= _LARGEST_BLOCK and hessian_fits(objective, (outputs * width) ** 2):
        whole = _sized(objective, "whole", 1, outputs * width)
        plans = [plan for plan in plans if plan.cost < whole[0].cost] + whole
    return plans


def _rotated(objective: Objective, shared: Plan) -> Plan:
    """The shared block's eigenvectors, and one pass in which the rows are turned to them."""
    rows, width = objective.rows, objective.shape[1]
    flops = _EIGENVECTOR_FLOPS * width**3 + 2 * rows.count * width**2
    cost = shared.cost + product_cost(objective) + _slowness(objective) * flops * _FLOP
    return Plan("rotated", shared.rows, cost)


def _sized(objective: Objective, kind: Kind, blocks: int, width: int) -> list[Plan]:
    """Plans of one kind, from more and more rows."""
    count, one_pass = objective.rows.count, product_cost(objective)

    def plan(rows: int) -> Plan:
        surveys = 2.5 if rows < count else 1  # a sample also needs the exact diagonal
        cost = surveys * one_pass + blocks * gram_cost(objective, rows, width)
        faithful = kind != "shared" and rows >= min(count, _FAITHFUL_ROWS * width)
        return Plan(kind, rows, cost, faithful)

    everything = plan(count)
    samples = [plan(rows * width) for rows in _ROWS_PER_FEATURE if rows * width < count]
    return [p for p in samples if _SAMPLE_OVERHEAD * p.cost < everything.cost] + [everything]


def _slowness(objective: Objective) -> float:
    return 2 if objective.rows.dtype == torch.float64 else 1
