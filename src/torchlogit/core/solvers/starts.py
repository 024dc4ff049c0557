"""Where a fit starts: at a guess, or at the optimum of a smaller problem."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import torch
from torch import Tensor

from torchlogit.core.matrix import kernels
from torchlogit.core.matrix.chunk import join
from torchlogit.core.matrix.dense import Dense
from torchlogit.core.matrix.placement import hessian_fits
from torchlogit.core.matrix.selection import FEWEST_SAMPLE_ROWS, drawn, largest_sample
from torchlogit.core.objective.coordinates import Coordinates, bias_part, feature_part, with_bias
from torchlogit.core.objective.objective import Objective
from torchlogit.core.objective.penalty import Penalty, Strengths
from torchlogit.core.objective.precision import StoppingRule
from torchlogit.core.objective.problem import Problem
from torchlogit.core.solvers import plans, preconditioners
from torchlogit.core.solvers.linear_algebra import cholesky
from torchlogit.core.solvers.newton import Newton
from torchlogit.core.solvers.solver import Direction, Solver
from torchlogit.errors import ConvergenceError
from torchlogit.runtime import progress

_SAMPLE_SHARE = 10  # a sample has at most one row in this many
_SAMPLE_ROWS = 30  # for each parameter; with fewer, its optimum is not near that of all the rows
_ROUGH = StoppingRule(math.inf, 1e-5, proved=False)  # so that its Hessian serves all the rows well
_SPAN_PRODUCTS = 40  # the most that the span may cost: about what a fit without it takes
_SPAN_MARGIN = 100  # times nearer, as the whole problem estimates its distance more roughly
_EPOCHS = 60  # a smaller problem that needs more is given up


def solver_for(
    problem: Problem,
    strengths: Strengths,
    guesses: Sequence[Tensor] = (),
    accuracy: StoppingRule | None = None,
    earlier: Direction | None = None,
) -> Solver:
    """Return a solver that starts at the best guess, unless that is no better than no features.

    An `earlier` direction has solved the same problem at other strengths, and is used up.
    """
    objective, cold = problem.objective(strengths), problem.start()
    accuracy = accuracy or problem.precision.accuracy
    warm = (Solver(objective, guess, accuracy) for guess in guesses if feature_part(guess).any())
    solver = min(warm, key=lambda each: each.point.value, default=None)
    if not objective.sums_over_rows:  # then its value cannot be had from losses, or from a sample
        return solver or Solver(objective, cold, accuracy)
    if solver and solver.point.value <= problem.base_loss:
        if earlier:
            with torch.inference_mode():
                solver.direction = earlier.carried(objective)
        return solver
    if objective.penalty.smooth:
        with suppress(ConvergenceError):
            if start := _from_sample(objective, cold, accuracy) or _from_span(
                objective, cold, accuracy
            ):
                return start
    return Solver(objective, cold, accuracy)


def _from_sample(objective: Objective, cold: Tensor, accuracy: StoppingRule) -> Solver | None:
    """With many rows for each parameter, solve some of them, and go on with their Hessian."""
    rows = objective.rows
    size = min(rows.count // _SAMPLE_SHARE, largest_sample(rows))
    if size < max(FEWEST_SAMPLE_ROWS, _SAMPLE_ROWS * cold.numel()):
        return None
    losses = objective.base_losses(cold)
    base_loss = rows.mean_of(losses)
    sample = replace(objective, rows=drawn(rows, losses, size))
    few = _from_sample(sample, cold, _ROUGH) or Solver(sample, cold, _ROUGH)
    with progress.stage("a sample"):
        few.run(_EPOCHS)
    if few.point.is_separated:
        return None
    if few.objective.rows.dtype == torch.float64:
        objective = objective.in_float64()
    solver, plan = Solver(objective, few.theta, accuracy), plans.ladder(objective)[-1]
    if not solver.point.value <= base_loss:
        return None
    if plan.kind == "whole":
        with torch.inference_mode():
            hessian = preconditioners.of_hessian(few.objective, few.point, objective.penalty.l2)
        solver.direction = Newton(plan, hessian, ridge=objective.penalty.l2)
    return solver


def _from_span(objective: Objective, cold: Tensor, accuracy: StoppingRule) -> Solver | None:
    """With fewer rows than features, solve the same problem with a feature for each row.

    An L2-penalised optimum is a combination of the rows (the representer theorem). If L is the
    Cholesky factor of the rows' inner products, its rows are those rows in an orthonormal basis.
    """
    rows, stored, l2 = objective.rows, objective.coordinates, feature_part(objective.penalty.l2)
    wide = rows.dense and rows.count < rows.width and rows.ranks.size == 1
    if not (wide and plans.gram_cost(objective, rows.width, rows.count) <= _SPAN_PRODUCTS):
        return None
    if not (hessian_fits(rows, 3 * rows.entries) and l2.min() > 0):
        return None
    chunk = join(list(rows))
    x = chunk.x.dense()
    mean = x.mean(0) * stored.intercept
    scale = l2.rsqrt() * feature_part(stored.free)
    scaled = (x - mean).mul_(scale.to(x.dtype))
    factor = cholesky(kernels.gram(scaled.T), x.dtype)[0].contiguous()

    zeros, few = rows.zeros(len(x)), rows.with_chunks([chunk.with_x(Dense(factor))])
    spanned = Objective(
        replace(few, width=len(x), columns=None, shift=None, gain=None),
        objective.family,
        Penalty(with_bias(zeros + 1, bias_part(objective.penalty.l2))),
        Coordinates.stored(zeros, zeros + 1, intercept=stored.intercept),
        means=with_bias(zeros, 0.0),
        variances=with_bias(factor.square().mean(0).double(), 1.0),
    )
    start = with_bias(feature_part(cold)[:, : len(x)], bias_part(cold))
    inner = StoppingRule(accuracy.gap, accuracy.estimate / _SPAN_MARGIN, proved=False)
    theta = Solver(spanned, start, inner).run(_EPOCHS)
    shares = torch.linalg.solve_triangular(factor.T.double(), feature_part(theta).T, upper=True)
    weight = (shares.T.to(x.dtype) @ scaled).double() * scale
    return Solver(objective, with_bias(weight, bias_part(theta) - weight @ mean.double()), accuracy)
