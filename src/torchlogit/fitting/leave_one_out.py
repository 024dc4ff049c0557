"""`folds="loo"`: a search's one fold, in which each row is scored as if it had been left out."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from torchlogit.core.objective.penalty import Strengths
from torchlogit.core.objective.problem import Problem
from torchlogit.data.labels.labelled import LabelledData
from torchlogit.errors import ConfigError, OptionWarning, warn
from torchlogit.fitting.training.job import Prepared
from torchlogit.options.groups import Options
from torchlogit.results.inference.curvature import Curvature, form_for
from torchlogit.results.inference.influence import left_out

_WHOLE_WORK = 1e10  # for each candidate, beyond which a softmax's blocks must do


@dataclass(frozen=True)
class LeaveOneOut:
    """It scores a solution as `Fold` does."""

    prepared: Prepared
    standardised: Problem
    weights: Tensor  # by row id
    are_counts: bool  # whether a weight is so many rows, of which only one is left out
    errors: dict[Strengths, float] = field(default_factory=dict)

    @classmethod
    def of(cls, data: LabelledData, prepared: Prepared, options: Options) -> "LeaveOneOut | None":
        """Return None, with a note, if the Hessian is too large for its scores to be trusted."""
        if data.units.groups is not None or data.units.times is not None:
            raise ConfigError(
                'folds="loo" leaves out single rows, so it cannot keep to groups, cluster, choice '
                "or split_by. Give a number of folds."
            )
        problem = prepared.problem.standardised()
        if not options.l1 and form_for(problem.objective(), _WHOLE_WORK) == "diagonal":
            warn(OptionWarning, 'There are too many features for folds="loo", so five were used.')
            return None
        weights = torch.from_numpy(data.mask * (1.0 if data.weights is None else data.weights))
        are_counts = data.weighting == "counts" and data.trials is None
        return cls(prepared, problem, weights.to(problem.rows.device), are_counts)

    @property
    def size(self) -> float:
        return self.standardised.rows.total

    def loss(self, theta: Tensor, strengths: Strengths) -> float:
        problem, objective = self.standardised, self.standardised.objective(strengths)
        if problem is not self.prepared.problem:
            theta = problem.theta_from(self.prepared.problem, theta)
        rows = left_out(Curvature.of(objective, theta, _WHOLE_WORK), one_copy=self.are_counts)
        weights = self.weights[rows.ids.long()]
        losses = rows.left_out_loss.where(weights > 0, 0)
        mean = problem.rows.mean_of([weights * losses])
        squares = problem.rows.mean_of([weights * rows.weights * (losses - mean).square()])
        self.errors[strengths] = (squares / self.size) ** 0.5
        return mean

    def error(self, theta: Tensor, strengths: Strengths, loss: float) -> float:
        return self.errors[strengths]
