"""What a fit with no penalty must rule out: collinear columns before it, and separation after.

A sample of the rows usually rules out both, and then the rest need not be looked at.
"""

import torch
from torch import Tensor
from torch.nn import functional as F

from torchlogit import limits
from torchlogit.core.matrix.selection import FEWEST_SAMPLE_ROWS
from torchlogit.core.objective.coordinates import Coordinates, bias_part, with_bias
from torchlogit.core.objective.objective import Objective
from torchlogit.core.objective.precision import StoppingRule
from torchlogit.core.objective.problem import Problem
from torchlogit.core.solvers.solver import Solver
from torchlogit.errors import DataError
from torchlogit.results.inference import collinearity, separation

_FINE = StoppingRule.of("coefficients")
_SAMPLE_ROWS_PER_PARAMETER = 10
_SAMPLE_SHARE = 2  # a sample of more than half the rows saves nothing


class Unpenalised:
    def __init__(self, problem: Problem, names: list[str]) -> None:
        self.names = problem.occupied.names(names)
        self.standardised = problem.standardised()
        self.sample = _sample(self.standardised)
        self.problem = problem  # the one to solve
        self.aliases: Tensor | None = None  # as `Classifier` has them

    def hold_redundant_columns(self) -> Tensor:
        """With no penalty to share an effect among collinear columns, the later are held at 0."""
        coordinates, problem = self.standardised.coordinates, self.problem
        if problem.bounds is not None:  # within which one may do what another cannot
            return coordinates.gain[:0].long()
        columns, combinations = collinearity.redundant_columns(
            self.standardised.objective(), self.sample, self.names
        )
        aliases = _aliases(coordinates, combinations)
        if aliases is not None and not problem.occupied.is_selection:
            self.aliases = with_bias(aliases[:, : problem.features], bias_part(aliases))
        if len(columns):
            self.problem = self.problem.holding(columns)
            self.standardised = self.standardised.holding(columns)
            self.sample = _sample(self.standardised)
        return columns

    def check_separation(self, optimum: Tensor) -> None:
        problem, standardised = self.problem, self.standardised
        theta = standardised.theta_from(problem, optimum)
        if self.sample and separation.is_curved(self.sample, theta):
            return
        if problem.precision.aim == "existence":  # a few rows' separation shows only further on
            optimum = Solver(problem.objective().in_float64(), optimum, _FINE).run()
            theta = standardised.theta_from(problem, optimum)
        separation.check_separation(standardised.objective(), theta, self.names)


def with_exempt_checked(problem: Problem, names: list[str]) -> Problem:
    """Only the columns that the penalty spares can be collinear or separate, so fit those alone."""
    columns = (problem.penalty_scale == 0).nonzero()[:, 0]
    if (len(columns) + 1) * problem.family.slopes > limits.UNPENALISED_COEFFICIENTS:
        raise DataError(
            f"unpenalized covers over {limits.UNPENALISED_COEFFICIENTS:,} coefficients, the limit."
        )
    if len(columns) == problem.family.spacings:
        return problem
    alone = problem.restricted(columns)
    own = Unpenalised(alone if alone.bounds is None else alone.standardised(), names)
    held = own.hold_redundant_columns()
    own.check_separation(Solver(own.problem.objective(), own.problem.start(), _FINE).run())
    return problem.holding(columns[held])


def _aliases(coordinates: Coordinates, combinations: Tensor) -> Tensor | None:
    """Return in the user's units the changes of the weights and bias that move no row's logit."""
    (constant,) = (coordinates.gain == 0).nonzero().T
    if not len(constant) + len(combinations):
        return None
    units = F.one_hot(constant, len(coordinates.gain)).double()
    own = with_bias(units, -coordinates.origin[constant] * coordinates.intercept)
    return torch.cat([with_bias(*coordinates.coefficients(combinations)), own]).cpu()


def _sample(problem: Problem) -> Objective | None:
    objective = problem.objective()
    outputs, width = objective.shape
    size = max(FEWEST_SAMPLE_ROWS, _SAMPLE_ROWS_PER_PARAMETER * outputs * width)
    if problem.rows.count <= _SAMPLE_SHARE * size:
        return None
    return objective.sample(problem.start(), size)
