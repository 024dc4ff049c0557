"""`max_features`: keeping the columns that are first to enter the lasso's path."""

from dataclasses import replace

import torch
from torch import Tensor

from torchlogit.core.objective.coordinates import feature_part
from torchlogit.core.objective.lasso import Lasso
from torchlogit.core.objective.penalty import Strengths
from torchlogit.core.objective.precision import StoppingRule
from torchlogit.core.objective.problem import Problem
from torchlogit.core.solvers.starts import solver_for
from torchlogit.errors import ConfigError

_STEP = 0.8  # from one strength to the next, until too many columns are in
_TIED = 1 + 1e-4  # columns that enter at strengths this close enter together
_WEAKEST = 1e-6  # of the strongest: a column that is still out has nothing to add
_ACCURACY = StoppingRule(gap=1e-4, estimate=1e-10, proved=False)


def strongest_l1(problem: Problem) -> float:
    """Return the weakest L1 penalty that keeps every coefficient that it touches at zero."""
    objective = problem.objective(Strengths(l1=1.0))
    assert isinstance(objective.penalty, Lasso)
    gradient = objective.evaluate(objective.penalty.allowed(problem.start())).gradient
    return float(objective.penalty.pull(gradient).max())


def first_to_enter(problem: Problem, most: int, *, by_group: bool) -> Tensor:
    """Mark at most so many of the user's columns, or `by_group` so many whole groups of them.

    Those that have no penalty are in from the start.
    """
    problem, features = problem.standardised(), problem.features
    groups = torch.arange(features, device=problem.rows.device)
    if problem.groups is not None:
        groups = problem.groups[0, :features]

    def size(columns: Tensor) -> int:
        return len(groups[columns].unique()) if by_group else int(columns.sum())

    entered = problem.penalty_scale[:features] == 0
    if size(entered) > most:
        raise ConfigError(f"unpenalized names more columns than max_features, which is {most:,}.")
    candidates = entered | problem.penalised[:features]
    if size(candidates) <= most:
        return torch.ones_like(entered)
    top = strong = strongest_l1(problem)
    weak, theta, late = 0.0, problem.start(), torch.zeros(features, device=groups.device)
    while size(entered) < most and strong > max(_TIED * weak, _WEAKEST * top):
        l1 = (strong * weak) ** 0.5 if weak else _STEP * strong
        theta = solver_for(problem, Strengths(l1=l1), [theta], _ACCURACY).run()
        sizes = feature_part(theta)[:, :features].abs().amax(0)
        if size(now := entered | (sizes > 0)) > most:
            weak, late = l1, sizes * ~entered
        else:
            strong, entered = l1, now
    for column in late.argsort(descending=True, stable=True)[: int(late.count_nonzero())]:
        if size(now := entered | (groups == groups[column])) <= most:  # of a tie, the largest
            entered = now
    if late.any() and not entered.any():
        first = size(groups == groups[late.argmax()])
        raise ConfigError(f"The first group to enter has {first:,} columns, over max_features.")
    return entered


def keeping(problem: Problem, columns: Tensor, *, every_column: bool) -> Problem:
    """Return the problem of the marked columns. With `every_column`, the others are only held."""
    if every_column or not columns.any():
        return problem.holding((~columns).nonzero()[:, 0])
    kept = torch.cat([columns, columns.new_ones(problem.family.spacings)]).nonzero()[:, 0]
    return replace(problem.restricted(kept), precision=problem.precision.widened())
