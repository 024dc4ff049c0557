"""Solving and scoring a search's folds at one strength after another, each from the nearest."""

import numpy as np
import torch
from torch import Tensor

from torchlogit.fitting.folds import Fold
from torchlogit.fitting.search_batch import TINY_FOLD, FoldBatch
from torchlogit.objective.coordinates import feature_part
from torchlogit.objective.penalty import Strengths
from torchlogit.objective.precision import Accuracy
from torchlogit.runtime import progress
from torchlogit.solvers.solver import Solver
from torchlogit.solvers.starts import solver_for
from torchlogit.training.job import Prepared

# A candidate is only compared with others, so it needs no proof. But under a weak penalty an
# estimate alone can miss a flat direction, along which the held-out loss is not flat.
_ROUGH = Accuracy(gap=1e-2, estimate=2e-5, proved=False)
_EXACT = Accuracy.of("digits")._replace(proved=False)


class Path:
    """The strengths that have been tried, each with its solutions and its scores."""

    def __init__(
        self, folds: list[Fold], name: str, fixed: Strengths, batch: FoldBatch | None
    ) -> None:
        self.folds = folds
        self.name = name  # of the strength that is searched
        self.fixed = fixed
        self.batch = batch
        self.ahead: dict[float, list[Tensor]] = {}  # solutions from the batch, perhaps never needed
        self.scores: dict[float, dict[str, float]] = {}
        self.solutions: dict[float, list[Tensor]] = {}  # each fold's theta, in its own coordinates
        # Folds whose features are the first one's can borrow its work.
        self.alike = [fold.prepared.has_features_of(folds[0].prepared) for fold in folds]

    @property
    def best(self) -> float:
        return min(self.scores, key=lambda value: (self.scores[value]["val_loss"], -value))

    def strengths(self, value: float) -> Strengths:
        return self.fixed._replace(**{self.name: value})

    @property
    def lines(self) -> list[dict[str, float]]:
        return [self.scores[value] for value in sorted(self.scores, reverse=True)]

    @property
    def _sizes(self) -> list[float]:
        return [fold.validation.rows.total for fold in self.folds]

    def start_for(self, prepared: Prepared, value: float) -> Tensor | None:
        """For the final fit: the folds' mean solution, if their features are its own."""
        pairs = zip(self.folds, self.solutions[value], strict=True)
        known = [
            prepared.problem.theta_from(fold.prepared.problem, theta)
            for fold, theta in pairs
            if fold.prepared.has_features_of(prepared)
        ]
        if not known or (self.name == "l1" and len(known) > 1):  # a mean would not be sparse
            return None
        return torch.stack(known).mean(0)

    def look_ahead(self, values: list[float]) -> None:
        if self.batch:
            self.ahead |= self.batch.solve(values)

    def score(self, value: float) -> float:
        """Solve every fold at this strength, and return the held-out loss."""
        thetas = self.solutions[value] = self.ahead.get(value) or self._solve(value)
        losses = [
            fold.validation.loss(*fold.prepared.problem.coefficients(theta))
            for fold, theta in zip(self.folds, thetas, strict=True)
        ]
        if len(losses) > 1:
            error = np.std(losses, ddof=1) / len(losses) ** 0.5
        else:
            (fold,) = self.folds
            error = fold.validation.error(*fold.prepared.problem.coefficients(thetas[0]), losses[0])
        nonzero = [int(feature_part(theta).count_nonzero()) for theta in thetas]
        self.scores[value] = {
            self.name: value,
            "val_loss": float(np.average(losses, weights=self._sizes)),
            "val_loss_se": float(error),
            "nonzero": float(np.mean(nonzero)),
        }
        return self.scores[value]["val_loss"]

    def accuracy(self, value: float) -> float:
        """Of a candidate that has been scored."""
        line = self.scores[value]
        if "val_accuracy" not in line:
            pairs = zip(self.folds, self.solutions[value], strict=True)
            each = [fold.accuracy(theta) for fold, theta in pairs]
            line["val_accuracy"] = float(np.average(each, weights=self._sizes))
        return line["val_accuracy"]

    def _solve(self, value: float) -> list[Tensor]:
        nearest = min(self.solutions, key=lambda tried: abs(np.log(tried / value)), default=None)
        earlier = None if nearest is None else self.solutions[nearest]
        first = self.folds[0].prepared.problem
        thetas: list[Tensor] = []
        leader: Solver | None = None
        for at, fold in enumerate(self.folds):
            problem = fold.prepared.problem
            guess = problem.start() if earlier is None else earlier[at]
            neighbour = leader if self.alike[at] else None
            if neighbour and earlier is None:
                guess = problem.theta_from(first, neighbour.theta)
            elif neighbour and earlier and self.name == "weight_decay":  # the paths run parallel
                guess = guess + problem.theta_from(first, neighbour.theta - earlier[0])
            accuracy = _EXACT if problem.rows.entries < TINY_FOLD else _ROUGH
            with progress.stage(f"{self.name} {value:.2g}, fold {at + 1} of {len(self.folds)}"):
                solver = solver_for(problem, self.strengths(value), guess, accuracy, neighbour)
                thetas.append(solver.run())
            leader = leader or solver
        return thetas
