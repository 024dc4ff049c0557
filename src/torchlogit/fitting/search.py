"""Choosing a penalty along a warm-started path, scored on held-out rows.

The path runs from strong to weak, as in glmnet (Friedman, Hastie and Tibshirani, 2010).
"""

import math
from collections.abc import Callable, Sequence
from functools import cached_property, reduce
from itertools import accumulate
from operator import mul
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchlogit.core.objective.coordinates import feature_part
from torchlogit.core.objective.penalty import Strengths
from torchlogit.core.objective.problem import Problem
from torchlogit.data.labels.labelled import LabelledData
from torchlogit.fitting.folds import Fold
from torchlogit.fitting.leave_one_out import LeaveOneOut
from torchlogit.fitting.path import Path
from torchlogit.fitting.search_batch import FoldBatch
from torchlogit.fitting.selection import strongest_l1
from torchlogit.fitting.training.job import Prepared
from torchlogit.options.groups import Options, is_searched
from torchlogit.results.classifier.paths import PathCoefficients

_RATIO = {"weight_decay": 10**0.5, "l1": 10**0.25}  # between neighbouring candidates
_MOST_CANDIDATES = 60
_ACCURACY_PATIENCE = 2  # weaker candidates that must be no more accurate than the chosen one
_AHEAD = 8  # candidates in one batch, which is as many as most walks need
_CLEARLY_WORSE = 0.02  # one loss this far above the best ends the walk
_WORSE = 0.001  # and so do two in a row this far above it
_NEGLIGIBLE = 1e-4  # a relative gain in held-out loss that is not worth another fit
_FAR_WORSE = 0.1  # a loss this far above the best is no plateau
_NARROW_SHARE = 4  # the narrowest column in this many must be in play before the walk can end,
_IN_PLAY = 0.01  # at a penalty this small beside its variance, or for l1 its deviation
_LOSS_PER_CURVATURE = 2  # roughly, for the mean of each over the rows
_SIGNIFICANT = 6  # a squared z-score, beyond the largest that so many columns give by chance
_WIDEST_COLUMNS = 10  # whose variance sets the first weight decay
_FINEST = 100 ** (1 / 99)  # between neighbours on the finer of glmnet's two default grids
_PATH_COEFFICIENTS = 2000  # that are kept along a path, so that a model file stays small
_UPWARD_REACH = 1e3  # how far above the first weight decay a flat path is followed


class ChosenPenalty(NamedTuple):
    strengths: Strengths
    start: Tensor | None  # for the final fit, from the folds' solutions
    path: list[dict[str, float]]
    by_label: Sequence[Strengths] = ()  # where each label of a multi-label model has its own
    coefficients: PathCoefficients | None = None
    fold_starts: Sequence[Tensor] = ()  # each fold's rough solution, where the folds chose

    @property
    def label_penalties(self) -> list[float]:
        """Each label's strength of the penalty that was searched."""
        return [getattr(each, next(iter(self.path[0]))) for each in self.by_label]


def choose_penalty(
    data: LabelledData,
    prepared: Prepared,
    own: Fold | None,
    folds: Callable[[], list[Fold]],
    options: Options,
) -> ChosenPenalty:
    """As given, or the best on the user's validation rows (`own`), or else across `folds`."""
    decay = options.weight_decay
    if decay is None:
        rows = data.observed
        decay = 0.0 if options.l1 or options.firth else 1 / max(rows.total_weight, rows.size)
    given = {"weight_decay": decay, "l1": options.l1}
    fixed = Strengths(**{name: v for name, v in given.items() if isinstance(v, float)})
    name = next((name for name, value in given.items() if is_searched(value)), None)
    if name is None:
        return ChosenPenalty(fixed, None, [])
    candidates = getattr(options, name)

    given_rows = [own] if own and options.validation is not None else []
    wants_loo = options.folds == "loo" and not given_rows
    singly = LeaveOneOut.of(data, prepared, options) if wants_loo else None
    held_out = [] if singly else given_rows or folds()
    smooth = name == "weight_decay" and not fixed.l1
    batch = FoldBatch.of(data, held_out, options) if smooth and held_out else None
    by_loss = candidates == "auto" and options.select != "accuracy"
    # A Trainer runs one fit, under one penalty.
    each_label = by_loss and data.multilabel and not options.needs_trainer
    each_label = each_label and not (options.l1_groups or singly)
    scored_on = [singly] if singly else held_out
    path = Path(scored_on, name, fixed, batch, hasty=by_loss and not each_label)

    search = Search(path)
    search.run(candidates)
    chosen = path.best
    if options.select == "accuracy":
        chosen = search.most_accurate(extend=not isinstance(candidates, list))
    elif candidates == "1se":
        chosen = search.within_one_error()
    own_best = [*map(path.strengths, search.best_for_each_label())] if each_label else []

    along = path.fits_of(prepared)
    start = along[chosen] if path.strengths(chosen).l1 else path.start_for(prepared, chosen)
    kept = _kept_coefficients(prepared.problem, list(along.values()))
    fold_starts = [] if singly or given_rows else path.solutions[chosen]
    return ChosenPenalty(path.strengths(chosen), start, path.lines, own_best, kept, fold_starts)


def _kept_coefficients(problem: Problem, thetas: list[Tensor]) -> PathCoefficients:
    """Return the coefficients that move the logits most somewhere along a path."""
    deviations = problem.occupied.spread(problem.moments.deviation[: problem.features])
    effects = reduce(torch.maximum, (problem.coefficients(theta)[0].abs() for theta in thetas))
    effects = (effects * deviations).flatten()
    places = (
        effects.topk(min(_PATH_COEFFICIENTS, int(effects.count_nonzero()))).indices.sort().values
    )
    values = torch.stack([problem.coefficients(theta)[0].flatten()[places] for theta in thetas])
    return PathCoefficients(places.cpu(), values.cpu())


class Search:
    """Walks from strong penalties to weak ones, until the held-out loss has clearly turned."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.problem = path.folds[0].prepared.problem  # which stands for them all

    def run(self, candidates: str | list[float]) -> None:
        if isinstance(candidates, list):
            self.path.look_ahead(candidates)
            for value in sorted(set(candidates), reverse=True):
                self.path.score(value)
        else:
            ratio = _RATIO[self.path.name]
            top, floor = self._range()
            self._walk(top, 1 / ratio, floor)
            if self.path.best == top and self.path.name == "weight_decay":
                self._walk(top * ratio, ratio, top * _UPWARD_REACH)
            self._refine(ratio)

    def most_accurate(self, *, extend: bool) -> float:
        """Accuracy often peaks at a weaker penalty than log loss does, so the walk may `extend`."""

        def rank(value: float) -> tuple[float, float]:
            return -self.path.accuracy(value), self.path.scores[value]["val_loss"]

        while True:
            chosen = min(self.path.scores, key=rank)
            near_end = chosen in sorted(self.path.scores)[:_ACCURACY_PATIENCE]
            if not (extend and near_end and len(self.path.scores) < _MOST_CANDIDATES):
                return chosen
            self.path.score(min(self.path.scores) / _RATIO[self.path.name])

    def best_for_each_label(self) -> list[float]:
        """The labels share no weight, so each takes its own best. The walk goes on for them."""
        path, ratio = self.path, _RATIO[self.path.name]
        while True:
            values = sorted(path.scores, reverse=True)
            losses = torch.stack([path.label_losses(value) for value in values])
            best = losses.argmin(0)
            # A step beyond either end is worth its fits while the last one gained for some label.
            gains = torch.stack([losses[1] - losses[0], losses[-2] - losses[-1]])
            at_ends = torch.stack([best == 0, best == len(values) - 1])
            stronger, weaker = (at_ends & (gains > _WORSE * losses[0])).any(1).tolist()
            if len(values) >= _MOST_CANDIDATES or not (stronger or weaker):
                return [values[at] for at in best.tolist()]
            path.score(values[0] * ratio if stronger else values[-1] / ratio)

    def within_one_error(self) -> float:
        """The strongest whose loss is within a standard error of the best (Breiman, 1984)."""
        best, ratio = self.path.scores[self.path.best], _RATIO[self.path.name]
        bound, furthest = (
            best["val_loss"] + best["val_loss_se"],
            max(self.path.scores) * _UPWARD_REACH,
        )
        while True:
            chosen = max(
                value for value, line in self.path.scores.items() if line["val_loss"] <= bound
            )
            stronger = min((value for value in self.path.scores if value > chosen), default=None)
            if stronger is None and chosen < furthest and self.path.scores[chosen]["nonzero"]:
                self.path.score(chosen * ratio)
            elif stronger is not None and stronger > _FINEST * chosen:
                self.path.score((chosen * stronger) ** 0.5)
            else:
                return chosen

    def _range(self) -> tuple[float, float]:
        """Where to start, and the strength below which a flat path has nothing more to give."""
        problem = self.problem
        rows = problem.rows.count
        if not problem.penalised.any():
            return 1.0, 1.0
        if self.path.name == "l1":
            top = max(1e-12, strongest_l1(problem))
            return top, min(top / 100, float(self._spreads.median()) / rows)
        variances = self._spreads.square()
        top = float(variances.topk(min(_WIDEST_COLUMNS, len(variances))).values.mean()) / 10
        on_grid = 10 ** (round(2 * np.log10(top)) / 2)
        return on_grid, float(variances.min()) / rows / 10

    def _walk(self, value: float, ratio: float, bound: float) -> None:
        losses: list[float] = []
        while len(self.path.scores) < _MOST_CANDIDATES:
            if not len(losses) % _AHEAD:
                self.path.look_ahead(list(accumulate([ratio] * (_AHEAD - 1), mul, initial=value)))
            losses.append(self.path.score(value))
            best = self.path.scores[self.path.best]["val_loss"]
            excess = [loss / best - 1 for loss in losses[-2:]]
            turned = excess[-1] > _CLEARLY_WORSE or (len(losses) > 1 and min(excess) > _WORSE)
            past = value <= bound if ratio < 1 else value >= bound
            flat = len(losses) > 1 and losses[-2] - losses[-1] < _NEGLIGIBLE * losses[0]
            seems_over = turned or (past and flat)
            if seems_over and not (ratio < 1 and self._is_plateau(value, excess[-1])):
                return
            value *= ratio

    @cached_property
    def _spreads(self) -> Tensor:
        """Of the penalised columns, in the units in which their coefficients are penalised."""
        problem = self.problem
        moments, coordinates = problem.moments, problem.coordinates
        gain = moments.gain if coordinates.intercept else moments.uncentred_gain
        return (1 / (gain * problem.penalty_scale))[problem.penalised]

    def _is_plateau(self, value: float, excess: float) -> bool:
        """Columns of very different sizes come into play one after another, as the penalty weakens,
        and the held-out loss can level off or rise in between.
        """
        if not len(self._spreads):
            return False
        narrow = float(self._spreads.sort().values[len(self._spreads) // _NARROW_SHARE])
        in_play = value <= _IN_PLAY * (narrow if self.path.name == "l1" else narrow**2)
        # Sparse columns are narrow because they are rare, and rare ones seldom repay the walk.
        dense = self.problem.rows.dense
        if dense and not in_play and excess < _FAR_WORSE:
            return True
        holds_back = self._holds_back(value)
        if holds_back and value in self.path.coarse:  # which may be only its error
            self.path.score(value)
            return self._holds_back(value)
        return holds_back

    def _holds_back(self, value: float) -> bool:
        """Whether a column plainly has more to give: Rao's score test, on the first fold."""
        problem, theta = self.problem, self.path.solutions[value][0]
        objective = problem.objective()
        point = objective.evaluate(theta)
        gradient = objective.penalty.violation(theta, point.gradient)  # less what a bound takes up
        spread = problem.moments.deviation * problem.coordinates.gain
        curvature = spread.square() * point.loss / _LOSS_PER_CURVATURE / len(theta)
        scores = feature_part(gradient).square() / curvature * problem.rows.count
        by_chance = _SIGNIFICANT + 2 * math.log(scores.numel())
        return bool(scores.nan_to_num(0, posinf=0).max() > by_chance)

    def _refine(self, ratio: float) -> None:
        """Try the lowest point of the parabola through the best candidate and its neighbours."""
        values = sorted(self.path.scores)
        at = values.index(self.path.best)
        if 0 < at < len(values) - 1:
            below, best, above = (self.path.scores[v]["val_loss"] for v in values[at - 1 : at + 2])
            curvature = below - 2 * best + above
            offset = (below - above) / (2 * curvature) if curvature > 0 else 0
            if curvature * offset**2 / 2 > _NEGLIGIBLE * best:
                self.path.score(self.path.best * ratio**offset)
