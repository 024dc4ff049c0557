"""Solving and scoring a search's folds at one strength after another, each from the nearest."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from torchlogit.core.objective.penalty import Strengths
from torchlogit.core.objective.precision import StoppingRule
from torchlogit.core.solvers.solver import Direction
from torchlogit.core.solvers.starts import solver_for
from torchlogit.fitting.folds import Fold
from torchlogit.fitting.leave_one_out import LeaveOneOut
from torchlogit.fitting.search_batch import TINY_FOLD, FoldBatch
from torchlogit.fitting.training.job import Prepared
from torchlogit.runtime import progress

ResultT = TypeVar("ResultT")

# A candidate is only compared with others, so it needs no proof. But under a weak penalty an
# estimate alone can miss a flat direction, along which the held-out loss is not flat.
_ROUGH = StoppingRule(gap=1e-2, estimate=2e-5, proved=False)  # its loss is right to about 0.1%
_COARSE = StoppingRule(gap=1, estimate=1e-3, proved=False)  # and to about 1%
_EXACT = StoppingRule.of("digits")._replace(proved=False)
_POOR = 0.04  # a held-out loss this far above the best need only be coarse
_PARABOLA = 3  # points
_MOST_AMPLIFIED = 8  # times the solutions' errors, in their continuation; even steps give 7
_MOST_SIDE_BY_SIDE = 2**24  # logits and entries of blocks, that each fold works on
_LEAST_SIDE_BY_SIDE = 2e5  # entries x outputs; a smaller fold is mostly Python


class Path:
    """The strengths that have been tried, each with its solutions and its scores."""

    def __init__(
        self,
        folds: Sequence[Fold | LeaveOneOut],
        name: str,
        fixed: Strengths,
        batch: FoldBatch | None,
        *,
        hasty: bool,
    ) -> None:
        self.folds = folds
        self.name = name  # of the strength that is searched
        self.fixed = fixed
        self.batch = batch
        self.hasty = hasty  # whether a candidate of poor loss can only be passed over
        self.ahead: dict[float, list[Tensor]] = {}  # solutions from the batch, perhaps never needed
        self.scores: dict[float, dict[str, float]] = {}
        self.solutions: dict[float, list[Tensor]] = {}  # each fold's theta, in its own coordinates
        self.coarse: set[float] = set()  # the strengths whose solutions are only `_COARSE`
        self.directions: dict[int, Direction] = {}  # each fold's latest, for its preconditioner
        self._label_losses: dict[float, Tensor] = {}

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
        return [fold.size for fold in self.folds]

    def start_for(self, prepared: Prepared, value: float) -> Tensor | None:
        """For the final fit: a solution from the folds, if their features are its own."""
        pairs = zip(self.folds, self.solutions[value], strict=True)
        known = [
            prepared.problem.theta_from(fold.prepared.problem, theta)
            for fold, theta in pairs
            if fold.prepared.has_features_of(prepared)
        ]
        if not known or self.strengths(value).l1:  # then a mean would not be sparse
            return known[0] if known else None
        return torch.stack(known).mean(0)

    def fits_of(self, prepared: Prepared) -> dict[float, Tensor]:
        """Return the theta of all the rows at each strength, in the order of `lines`.

        Under a weight decay the folds' mean is near enough, if they all have the same features.
        """
        alike = all(fold.prepared.has_features_of(prepared) for fold in self.folds)
        thetas: dict[float, Tensor] = {}
        for value in sorted(self.scores, reverse=True):
            strengths, start = self.strengths(value), self.start_for(prepared, value)
            if start is None or strengths.l1 or not alike:
                guesses = [*list(thetas.values())[-1:], *([] if start is None else [start])]
                with progress.stage(f"{self.name} {value:.2g}, all the rows"):
                    start = solver_for(prepared.problem, strengths, guesses, _ROUGH).run()
            thetas[value] = start
        return thetas

    def look_ahead(self, values: list[float]) -> None:
        if self.batch:
            self.ahead |= self.batch.solve(values)

    def score(self, value: float) -> float:
        """Solve every fold at this strength, and return the held-out loss.

        A poor candidate may be left `coarse`. Scoring it again makes it like the others.
        """
        is_new = value not in self.ahead and value not in self.solutions
        coarse = self.hasty and is_new and self._is_foreseen_as_poor(value)
        losses = self._losses(value, _COARSE if coarse else _ROUGH)
        if coarse and not self._is_poor(float(np.average(losses, weights=self._sizes))):
            coarse, losses = False, self._losses(value, _ROUGH)
        (self.coarse.add if coarse else self.coarse.discard)(value)
        thetas = self.solutions[value]
        if len(losses) > 1:
            error = np.std(losses, ddof=1) / len(losses) ** 0.5
        else:
            (fold,) = self.folds
            error = fold.error(thetas[0], self.strengths(value), losses[0])
        pairs = zip(self.folds, thetas, strict=True)
        nonzero = [int(t[:, : fold.prepared.problem.features].count_nonzero()) for fold, t in pairs]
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
            each = [fold.accuracy(theta) for fold, theta in self._held_out(value)]
            line["val_accuracy"] = float(np.average(each, weights=self._sizes))
        return line["val_accuracy"]

    def label_losses(self, value: float) -> Tensor:
        """Return each label's held-out loss, for a candidate that has been scored. (labels,)"""
        if value not in self._label_losses:
            each = [
                fold.validation.label_losses(*fold.prepared.problem.coefficients(theta))
                for fold, theta in self._held_out(value)
            ]
            self._label_losses[value] = torch.from_numpy(np.average(each, 0, self._sizes))
        return self._label_losses[value]

    def _held_out(self, value: float) -> Iterator[tuple[Fold, Tensor]]:
        """Yield each fold with its solution, for scores that need real held-out rows."""
        for fold, theta in zip(self.folds, self.solutions[value], strict=True):
            assert isinstance(fold, Fold), "leave-one-out gives only a loss"
            yield fold, theta

    def _losses(self, value: float, accuracy: StoppingRule) -> list[float]:
        thetas = self.solutions[value] = self.ahead.get(value) or self._solve(value, accuracy)

        def loss(at: int) -> float:
            return self.folds[at].loss(thetas[at], self.strengths(value))

        return list(self._each_fold(loss))

    def _solve(self, value: float, accuracy: StoppingRule) -> list[Tensor]:
        """Solve each fold from its own path alone, so that no held-out row can reach its model."""
        shares = self._shares(value)

        def solve(at: int) -> Tensor:
            problem = self.folds[at].prepared.problem
            terms = [share * self.solutions[tried][at] for tried, share in shares.items()]
            guesses = [sum(terms[1:], terms[0])] if terms else []
            own = _EXACT if problem.rows.entries < TINY_FOLD else accuracy
            with progress.stage(f"{self.name} {value:.2g}, fold {at + 1} of {len(self.folds)}"):
                earlier = self.directions.pop(at, None)
                solver = solver_for(problem, self.strengths(value), guesses, own, earlier)
                solver.run()
            self.directions[at] = solver.direction
            return solver.theta

        return list(self._each_fold(solve))

    def _each_fold(self, work: Callable[[int], ResultT]) -> Iterator[ResultT]:
        """Run the folds side by side, if that is worth their memory. Ranks must keep in step."""
        problem = self.folds[0].prepared.problem
        rows, outputs = problem.rows, problem.family.outputs
        numbers = outputs * (rows.count + rows.width * (rows.width if rows.dense else 1))
        worth = numbers <= _MOST_SIDE_BY_SIDE and rows.entries * outputs >= _LEAST_SIDE_BY_SIDE
        return (rows.each if worth and rows.ranks.size == 1 else map)(work, range(len(self.folds)))

    def _shares(self, value: float) -> dict[float, float]:
        """Return the shares of the nearest solutions that continue a fold's path to this strength.

        The path is close to a parabola in the log of a weight decay. A lasso's has corners.
        """
        nearest = _nearest(self.solutions, value)
        smooth = self.name == "weight_decay" and not self.fixed.l1 and value not in nearest
        return _continuation(nearest[: _PARABOLA if smooth else 1], value)

    def _is_foreseen_as_poor(self, value: float) -> bool:
        nearest = _nearest(self.scores, value)[:_PARABOLA]
        shares = _continuation(nearest, value).items()
        loss = sum(share * self.scores[tried]["val_loss"] for tried, share in shares)
        return len(nearest) == _PARABOLA and self._is_poor(loss)

    def _is_poor(self, loss: float) -> bool:
        return loss > (1 + _POOR) * self.scores[self.best]["val_loss"]


def _nearest(known: Iterable[float], value: float) -> list[float]:
    """Sort strengths by their distance from this one, in the log."""
    return sorted(known, key=lambda tried: abs(np.log(tried / value)))


def _continuation(known: list[float], value: float) -> dict[float, float]:
    """Return Lagrange's weights, in the log of the strength. Far beyond them, only the nearest."""
    places = np.log(np.array(known) / value)
    shares = np.linalg.pinv(np.vander(places))[-1] if known else places
    if abs(shares).sum() > _MOST_AMPLIFIED:
        return {known[0]: 1.0}
    return dict(zip(known, shares.tolist(), strict=True))
