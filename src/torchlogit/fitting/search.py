"""Choosing a penalty along a warm-started path, scored on held-out rows."""

import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchlogit.classifier.evaluation import score
from torchlogit.data import splits
from torchlogit.data.labelled import LabelledData
from torchlogit.errors import TorchlogitWarning
from torchlogit.fitting.problem import Problem, Validation
from torchlogit.model.structure import Structure
from torchlogit.options.groups import Options, is_searched
from torchlogit.solvers import Solver, make_solver
from torchlogit.solvers.base import SEARCH

_RATIO = {"weight_decay": 10**0.5, "l1": 10**0.25}  # between neighbouring candidates
_MOST_CANDIDATES = 60


@dataclass
class Fold:
    problem: Problem
    held: LabelledData
    validation: Validation
    solutions: dict[float, Tensor] = field(default_factory=dict)  # by the strength searched

    @classmethod
    def of(cls, problem: Problem, held: LabelledData) -> "Fold":
        return cls(problem, held, Validation.of(held, problem))


class Choice(NamedTuple):
    penalty: dict[str, float]  # weight_decay and l1
    start: Tensor
    path: list[dict[str, float]]


def make_folds(
    data: LabelledData, structure: Structure, options: Options, device: torch.device
) -> list[Fold]:
    """Each with its own encoding and scaling. Folds of a matrix share its memory, under masks."""
    with _no_notices():
        pairs = splits.folds(data, options.folds, options.seed)
        return [Fold.of(Problem.of(rest, structure, options, device), held) for rest, held in pairs]


def choose_penalty(
    data: LabelledData,
    problem: Problem,
    own: Fold | None,
    folds: Callable[[], list[Fold]],
    options: Options,
) -> Choice:
    """As given, or the best on the user's validation rows (`own`), or else across `folds`."""
    decay = options.weight_decay
    if decay is None:
        decay = 0.0 if options.l1 or options.firth else 1 / max(data.total_weight, data.size)
    penalty = {"weight_decay": decay, "l1": options.l1}
    if not any(map(is_searched, penalty.values())):
        return Choice(penalty, problem.start(), [])
    search = Search([own] if own and options.validation is not None else folds(), penalty, options)
    path = search.run()
    # Early stopping and minibatch schedules are meant to begin at zero.
    start = problem.start() if options.patience or options.minibatch else search.start_for(problem)
    return Choice(penalty | {search.name: search.best}, start, path)


def out_of_fold(
    folds: list[Fold], penalty: dict[str, float], options: Options
) -> tuple[Tensor, ...]:
    """As `score` gives, with each row scored by a model that did not train on it."""
    parts = []
    for fold in folds:
        problem = fold.problem
        solver = make_solver(
            problem.objective(**penalty), problem.start(), problem.accuracy, options
        )
        weight, bias = problem.coefficients(solver.run(options.epochs))
        with _no_notices():
            parts.append(score(problem.encoder, weight, bias, fold.held))
    return tuple(map(torch.cat, zip(*parts, strict=True)))


def _no_notices() -> AbstractContextManager[Any]:
    """The full fit says what there is to say, and a level that one fold lacks is no news."""
    return warnings.catch_warnings(action="ignore", category=TorchlogitWarning)


class Search:
    """Walks from strong penalties to weak ones, until the held-out loss has clearly turned."""

    def __init__(self, folds: list[Fold], penalty: dict[str, Any], options: Options) -> None:
        self.folds, self.penalty = folds, penalty
        self.name = "l1" if is_searched(penalty["l1"]) else "weight_decay"
        self.options = replace(
            options, solver="auto", lr=None, batch_size=None, max_epochs=None, trainer=None
        )
        self.path: dict[float, dict[str, float]] = {}
        # Folds whose features are the first one's can borrow its work.
        names = folds[0].problem.encoder.names
        self.alike = [fold.problem.encoder.names == names for fold in folds]

    @property
    def best(self) -> float:
        return min(self.path, key=lambda value: (self.path[value]["val_loss"], -value))

    def run(self) -> list[dict[str, float]]:
        candidates = self.penalty[self.name]
        if isinstance(candidates, list):
            for value in sorted(set(candidates), reverse=True):
                self._try(value)
        else:
            ratio, (top, floor) = _RATIO[self.name], self._range()
            self._walk(top, 1 / ratio, floor)
            if self.best == top and self.name == "weight_decay":
                self._walk(top * ratio, ratio, top * 1e3)
            self._refine(ratio)
        return [self.path[value] for value in sorted(self.path, reverse=True)]

    def start_for(self, problem: Problem) -> Tensor:
        """For the final fit: the folds' mean solution, if their features are its own."""
        names = problem.encoder.names
        known = [f.solutions[self.best] for f in self.folds if f.problem.encoder.names == names]
        if not known or (self.name == "l1" and len(known) > 1):  # a mean would not be sparse
            return problem.start()
        return torch.stack(known).mean(0)

    def _range(self) -> tuple[float, float]:
        """Where to start, and the strength below which a flat path has nothing more to give."""
        problem = self.folds[0].problem
        free = problem.base.gain > 0
        stretch, rows = problem.stretch[free], problem.rows.count
        if not len(stretch):
            return 1.0, 1.0
        if self.name == "l1":  # the weakest penalty that keeps every coefficient at zero
            gradient = problem.objective(0.0).evaluate(problem.start()).gradient
            top = max(1e-12, float((gradient[:, :-1][:, free].abs() / stretch).max()))
            return top, min(top / 100, 1 / rows / float(stretch.median()))
        variances = stretch**-2
        top = float(variances.topk(min(10, len(variances))).values.mean()) / 10
        return 10 ** (round(2 * np.log10(top)) / 2), float(variances.min()) / rows / 10

    def _walk(self, value: float, ratio: float, bound: float) -> None:
        losses: list[float] = []
        while len(self.path) < _MOST_CANDIDATES:
            losses.append(self._try(value))
            best = self.path[self.best]["val_loss"]
            worse = [loss / best - 1 for loss in losses[-2:]]
            turned = worse[-1] > 0.02 or (len(losses) > 1 and min(worse) > 0.001)
            past = value <= bound if ratio < 1 else value >= bound
            flat = len(losses) > 1 and losses[-2] - losses[-1] < 1e-4 * losses[0]
            if turned or (past and flat):
                return
            value *= ratio

    def _refine(self, ratio: float) -> None:
        """Try the lowest point of the parabola through the best candidate and its neighbours."""
        values = sorted(self.path)
        at = values.index(self.best)
        if 0 < at < len(values) - 1:
            below, best, above = (self.path[v]["val_loss"] for v in values[at - 1 : at + 2])
            bend = below - 2 * best + above
            offset = (below - above) / (2 * bend) if bend > 0 else 0
            if bend * offset**2 / 2 > 1e-4 * best:
                self._try(self.best * ratio**offset)

    def _try(self, value: float) -> float:
        nearest = min(self.path, key=lambda tried: abs(np.log(tried / value)), default=None)
        penalty, losses, nonzero = {**self.penalty, self.name: value}, [], []
        leader: Solver | None = None
        for fold, alike in zip(self.folds, self.alike, strict=True):
            problem = fold.problem
            start = problem.start() if nearest is None else fold.solutions[nearest]
            if leader and alike and nearest is None:
                start = leader.theta
            elif leader and alike and nearest and self.name == "weight_decay":
                start = (
                    start + leader.theta - self.folds[0].solutions[nearest]
                )  # paths run parallel
            accuracy = problem.accuracy if problem.rows.entries < 20_000 else SEARCH
            solver = make_solver(problem.objective(**penalty), start, accuracy, self.options)
            if leader and alike:
                solver.learn_from(leader)
            fold.solutions[value] = solver.run(self.options.epochs)
            leader = leader or solver
            losses.append(fold.validation.loss(*problem.coefficients(solver.theta)))
            nonzero.append(int(solver.theta[:, :-1].count_nonzero()))
        loss = float(
            np.average(losses, weights=[fold.validation.rows.total for fold in self.folds])
        )
        error = np.std(losses, ddof=1) / len(losses) ** 0.5 if losses[1:] else 0
        self.path[value] = {
            self.name: value,
            "val_loss": loss,
            "val_loss_se": float(error),
            "nonzero": float(np.mean(nonzero)),
        }
        return loss
