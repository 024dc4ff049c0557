"""Truncated Newton for many problems at once: the method of `newton.py`, without its shortcuts.

Each fit has its own step lengths, and ends only when its duality gap says so. It then leaves
the batch, so a hard one does not slow the others. One that is still unproved after a fair amount of
work is handed back as unsolved.
"""

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from torchlogit.core.objective.batch import Batch, Points, dot
from torchlogit.core.objective.coordinates import bias_part
from torchlogit.core.objective.penalty import Penalty
from torchlogit.core.objective.precision import NOISE
from torchlogit.core.solvers.batched_axes import Axes, turn_cost
from torchlogit.core.solvers.line_search import TRIES, allowed_rise
from torchlogit.core.solvers.linear_algebra import Iterate, conjugate_gradients
from torchlogit.core.solvers.preconditioners import Preconditioner

_MOST_STEPS, _MOST_PRODUCTS = 50, 600  # past these, the solver for one problem does better
_STEP_PRODUCTS = 40  # the most in one step
_FLOAT32_STEPS = 15  # whose inner products are rough; a fit that needs more may be ill-conditioned
_LOOSEST, _TIGHTEST = 0.05, 1e-5  # the share of the squared residual that a step may leave
_MARGIN = 10  # on the gap that a step aims for, and on the biases' part of it
_STRAGGLERS = 0.2  # the share of the fits that need not keep up, or that are not worth a copy
_CHEAP_TURN = 3  # products: the most that a turn of the axes may cost before any work is done


class Solutions(NamedTuple):
    theta: Tensor
    value: Tensor
    residual: Tensor  # as `Points` has it
    solved: Tensor  # (fits,)


def minimise(batch: Batch, points: Points, gap: float) -> Solutions:
    """Each fit, from its point to within `gap` of its optimum, relatively."""
    start = points.theta
    unsolved = torch.zeros_like(points.value, dtype=torch.bool)
    results = Solutions(start.clone(), points.value.clone(), points.residual.clone(), unsolved)
    places = torch.arange(len(batch), device=start.device)
    axes, products, next_turn = Axes.of(batch), 0, turn_cost(batch) - _CHEAP_TURN
    for step in range(1, _MOST_STEPS + 1):
        if products >= next_turn:
            axes, next_turn = Axes.turned(batch, points), products + 2 * turn_cost(batch)
        gradient, preconditioner = batch.gradient(points), axes.preconditioner(batch, points)
        distance = _gaps(batch, points, gradient, preconditioner)
        going = ((distance > gap) & distance.isfinite()).nonzero()[:, 0]
        last = not len(going) or step == _MOST_STEPS or products >= _MOST_PRODUCTS
        if last or len(going) <= (1 - _STRAGGLERS) * len(batch):
            reached = (points.theta, points.value, points.residual, distance <= gap)
            for result, values in zip(results, reached, strict=True):
                result.index_copy_(0, places, values)
            if last:
                break
            batch, points, axes = batch.take(going), points.take(going), axes.take(going)
            gradient, distance, places = gradient[going], distance[going], places[going]
            preconditioner = axes.preconditioner(batch, points)
        dtype = torch.float32 if step <= _FLOAT32_STEPS else torch.float64
        # The nearer the optimum, the more exactly a step is solved (Eisenstat and Walker, 1996).
        decrement = (
            dot(gradient, preconditioner.solve(batch.family, gradient)).abs_() / points.value
        )
        shares = decrement.clamp_(_TIGHTEST, _LOOSEST).maximum(gap / _MARGIN / distance)
        target, stragglers = -gradient.to(dtype), _STRAGGLERS * len(batch)
        solved = _solve(batch, points, preconditioner, target, shares, _STEP_PRODUCTS, stragglers)
        # float32 leaves a sum over a softmax's classes that no later step would take away.
        steps = batch.family.centre(solved.solution.double())
        points = _line_search(batch, points, steps, steps @ batch.x.mT, dot(gradient, steps), TRIES)
        products += solved.products
    return results


def solve_hessian(batch: Batch, points: Points, target: Tensor, share: float, most: int) -> Tensor:
    """H^-1 target, until `share` of each fit's squared residual is left, or for `most` products."""
    axes = Axes.turned(batch, points) if turn_cost(batch) < most else Axes.of(batch)
    shares = torch.full_like(points.value, share)
    return _solve(
        batch, points, axes.preconditioner(batch, points), target, shares, most, 0
    ).solution


def _gaps(batch: Batch, points: Points, gradient: Tensor, diagonal: Preconditioner) -> Tensor:
    """Return each fit's relative duality gap, with its biases moved as their own curvature says.

    That ignores how a softmax's biases pull on each other, so their part is given a margin.
    """
    centred = diagonal.centred(gradient)
    by_biases = (bias_part(centred).square() * bias_part(diagonal.scale)).sum(-1) / 2
    by_weights = Penalty(batch.l2).gap(points.theta, centred, points.value)
    return (by_weights + _MARGIN * by_biases).nan_to_num_(torch.inf, torch.inf) / points.value


def _solve(
    batch: Batch,
    points: Points,
    preconditioner: Preconditioner,
    target: Tensor,
    shares: Tensor,
    most: int,
    stragglers: float,
) -> Iterate:
    """Go on until all fits but the `stragglers` have only their `shares` of the residual left."""

    def enough(iterate: Iterate) -> bool:
        behind = (shares[:, None, None] < iterate.share).sum()
        return iterate.products >= most or bool(behind <= stragglers)

    times = batch.hessian(points, target.dtype)
    precondition = partial(preconditioner.cast(target.dtype).solve, batch.family)
    return conjugate_gradients(
        times, precondition, target, enough, dot=lambda a, b: dot(a, b)[:, None, None]
    )


def _line_search(
    batch: Batch, points: Points, steps: Tensor, changes: Tensor, slope: Tensor, tries: int
) -> Points:
    """The steps that do not gain enough are halved. `changes` of the logits spare a product."""
    trial = batch.evaluate(points.theta + steps, points.logits + changes)
    allowed = allowed_rise(slope, NOISE[torch.float64] * points.value)
    poor = (trial.value - points.value > allowed).nonzero()[:, 0]
    if len(poor) and tries:
        steps, changes, slope = (each[poor] / 2 for each in (steps, changes, slope))
        shorter = _line_search(
            batch.take(poor), points.take(poor), steps, changes, slope, tries - 1
        )
        for whole, part in zip(trial, shorter, strict=True):
            whole.index_copy_(0, poor, part)
    return trial
