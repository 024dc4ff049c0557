"""Truncated Newton for many problems at once: the method of `newton.py`, without its shortcuts.

Each fit has its own step lengths, and ends only when the duality gap proves it done. It then leaves
the batch, so a hard one does not slow the others. One that is still unproved after a fair amount of
work is handed back as unsolved.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from torchlogit.objective.batch import Batch, Points, dot
from torchlogit.solvers.base import NOISE, SUFFICIENT
from torchlogit.solvers.batch_preconditioning import Axes, turn_cost
from torchlogit.solvers.distance import duality_gaps
from torchlogit.solvers.linear_algebra import Operator
from torchlogit.solvers.preconditioners import Preconditioner

_MOST_STEPS, _MOST_PRODUCTS = 50, 600  # past these, the solver for one problem does better
_MOST_PRODUCTS_IN_STEP = 40
_FLOAT32_STEPS = 15  # whose inner products are rough; a fit that needs more may be ill-conditioned
_LOOSEST, _TIGHTEST = 0.05, 1e-5  # the share of the squared residual that a step may leave
_OVERSHOOT = 0.1  # of the gap that would just do, so that one more step is seldom needed
_QUORUM = 0.8  # of the fits, whose steps must be good enough; the others catch up later
_LEAVERS = 0.2  # the share of the fits that must be done before copying the rest pays
_HALVINGS = 30  # of a step, before it is given up
_CHEAP_TURN = 3  # products: the most that a turn of the axes may cost before any work is done
_GPU_BURST = 3  # products between looks at the residuals


class Solutions(NamedTuple):
    theta: Tensor
    value: Tensor
    residual: Tensor  # as `Points` has it
    solved: Tensor  # (fits,)


class Steps(NamedTuple):
    steps: Tensor
    products: int


def minimise(batch: Batch, points: Points, gap: float) -> Solutions:
    """Each fit, from its point to within `gap` of its optimum, relatively."""
    start = points.theta
    solved = torch.zeros_like(points.value, dtype=torch.bool)
    results = Solutions(start.clone(), points.value.clone(), points.residual.clone(), solved)
    places = torch.arange(len(batch), device=start.device)
    axes, products, next_turn = Axes.of(batch), 0, turn_cost(batch) - _CHEAP_TURN
    for step in range(1, _MOST_STEPS + 1):
        if products >= next_turn:
            axes, next_turn = Axes.turned(batch, points), products + 2 * turn_cost(batch)
        gradient, preconditioner = batch.gradient(points), axes.preconditioner(batch, points)
        distance = duality_gaps(gradient, batch.l2, preconditioner) / points.value
        going = ((distance > gap) & distance.isfinite()).nonzero()[:, 0]
        last = not len(going) or step == _MOST_STEPS or products >= _MOST_PRODUCTS
        if last or len(going) <= (1 - _LEAVERS) * len(batch):
            reached = (points.theta, points.value, points.residual, distance <= gap)
            for result, values in zip(results, reached, strict=True):
                result.index_copy_(0, places, values)
            if last:
                break
            batch, points, axes = batch.take(going), points.take(going), axes.take(going)
            gradient, distance, places = gradient[going], distance[going], places[going]
            preconditioner = axes.preconditioner(batch, points)
        dtype = torch.float32 if step <= _FLOAT32_STEPS else torch.float64
        steps, spent = _conjugate_gradients(
            batch.hessian(points, dtype),
            preconditioner.cast(dtype).solve,
            gradient.to(dtype).neg(),
            _forcing(points, gradient, preconditioner).maximum(_OVERSHOOT * gap / distance),
        )
        steps = steps.double()
        if batch.family.relative:  # float32 leaves a sum that no later step would take away
            steps -= steps.mean(1, keepdim=True)
        changes, slope = steps @ batch.x.mT, dot(gradient, steps)
        points = _line_search(batch, points, steps, changes, slope, _HALVINGS)
        products += spent
    return results


def solve_hessian(batch: Batch, points: Points, target: Tensor, share: float, most: int) -> Tensor:
    """H^-1 target, until `share` of each fit's squared residual is left, or for `most` products."""
    axes = Axes.turned(batch, points) if turn_cost(batch) < most else Axes.of(batch)
    precondition = axes.preconditioner(batch, points).solve
    shares = torch.full_like(points.value, share)
    times = batch.hessian(points, torch.float64)
    return _conjugate_gradients(times, precondition, target, shares, most, quorum=1).steps


def _forcing(points: Points, gradient: Tensor, preconditioner: Preconditioner) -> Tensor:
    """The nearer the optimum, the more exactly a step is solved (Eisenstat and Walker, 1996)."""
    decrement = dot(gradient, preconditioner.solve(gradient)).abs_() / points.value
    return decrement.clamp_(_TIGHTEST, _LOOSEST)


def _conjugate_gradients(
    times: Operator,
    precondition: Operator,
    target: Tensor,
    shares: Tensor,
    most: int = _MOST_PRODUCTS_IN_STEP,
    quorum: float = _QUORUM,
) -> Steps:
    """Until a `quorum` of the fits have no more than their `shares` of the squared residual."""
    solution, residual = torch.zeros_like(target), target.clone()
    direction = precondition(residual)
    size = dot(residual, direction)
    goal = shares * size
    for products in range(1, most + 1):
        bent = times(direction)
        # A fit that is far past its goal stands still, as rounding could lead it astray.
        length = _ratios(size * (size > _TIGHTEST * goal), dot(direction, bent))
        solution.addcmul_(direction, length)
        residual.addcmul_(bent, length, value=-1)
        ahead = precondition(residual)
        size, previous = dot(residual, ahead), size
        looks = target.is_cpu or products % _GPU_BURST == 0
        if looks and (size > goal).sum() <= (1 - quorum) * len(target):
            break
        direction = ahead.addcmul_(direction, _ratios(size, previous))
    return Steps(solution, products)


def _ratios(above: Tensor, below: Tensor) -> Tensor:
    """In a shape that multiplies theta; zero where rounding has made either useless."""
    return (above / below).nan_to_num_(0, 0, 0).relu_()[:, None, None]


def _line_search(
    batch: Batch, points: Points, steps: Tensor, changes: Tensor, slope: Tensor, tries: int
) -> Points:
    """The steps that do not gain enough are halved. `changes` of the logits spare a product."""
    trial = batch.evaluate(points.theta + steps, points.logits + changes)
    allowed = SUFFICIENT * slope + NOISE[torch.float64] * points.value
    poor = (trial.value - points.value > allowed).nonzero()[:, 0]
    if len(poor) and tries:
        steps, changes, slope = (each[poor] / 2 for each in (steps, changes, slope))
        shorter = _line_search(
            batch.take(poor), points.take(poor), steps, changes, slope, tries - 1
        )
        for whole, part in zip(trial, shorter, strict=True):
            whole.index_copy_(0, poor, part)
    return trial
