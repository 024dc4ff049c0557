"""Scoring labelled rows, and the metrics of the result."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from torchlogit.core.families import Family
from torchlogit.core.families.choice import Sets
from torchlogit.errors import ConfigError, MetricWarning, listing, muted, quote, suggest, warn
from torchlogit.results.metrics import confusion, ranking
from torchlogit.results.metrics.bootstrap import Sampling
from torchlogit.results.metrics.confusion import ConfusionMatrix
from torchlogit.results.metrics.inputs import chosen, refuse_nan
from torchlogit.results.metrics.intervals import intervals_of
from torchlogit.results.metrics.outcomes import Outcomes
from torchlogit.results.metrics.probabilities import (
    brier_of,
    calibration_error_of,
    calibration_of,
    log_loss_of,
    prediction_bias_of,
)
from torchlogit.results.metrics.ranking import class_scores
from torchlogit.results.metrics.rule import Rule
from torchlogit.results.metrics.sets import Standing, log_odds

_DECIDED_ROWS = 2**18  # decided at a time, so that temporaries stay small
_MOST_LISTED_CELLS = 10**6  # a larger confusion matrix would swamp the results
_TOP_CLASSES = 5  # the k of top_5_accuracy


class Subgroups(NamedTuple):
    levels: list[Any]  # None is missing
    codes: Tensor  # of each row


@dataclass(frozen=True)
class Scored:
    """Labelled rows as a model sees them. `Outcomes` describes the forms of `targets`."""

    rule: Rule
    classes: list[Any]
    logits: Tensor
    targets: Tensor
    weights: Tensor | None = None
    decided: Tensor | None = None  # in place of the rule's, as when each fold had its own
    subgroups: Subgroups | None = None
    sampling: Sampling = Sampling()
    standing: Standing | None = None  # of rows that compete in sets
    prior: Sequence[float] = ()  # the shares of the classes, if the rows were weighted to them
    is_subgroup: bool = False  # which also has its share of positives as a metric

    def within(self, codes: np.ndarray) -> "Scored":
        """Return these rows, whose logits are scores, as they fare in the sets of `codes`."""
        sets, scores = Sets.of(torch.from_numpy(codes)), self.logits[:, 0]
        standing = Standing.of(scores, sets, self.targets)
        return replace(self, logits=log_odds(scores, sets)[:, None], standing=standing)

    @property
    def family(self) -> Family:
        return self.rule.family

    @cached_property
    def outcomes(self) -> Outcomes:
        return Outcomes.of(self.family, self.targets, self.weights)

    @property
    def class_logits(self) -> Tensor:
        """Float64, in the shape of `probabilities`."""
        logits = self.family.class_logits(self.logits.double())
        refuse_nan(logits, "A logit")
        return logits[:, 0] if self.family.has_positive else logits

    @cached_property
    def probabilities(self) -> Tensor:
        """(rows,) of the positive class for binary, else (rows, classes)."""
        if self.family.thresholded:
            return self.class_logits.sigmoid()
        p = self.class_logits.softmax(1)
        refuse_nan(p, "A probability")  # as an infinite logit gives
        return p

    @cached_property
    def scores(self) -> Tensor:
        """In the shape and order of `probabilities`, but telling apart those that saturate."""
        if self.family.thresholded:
            return self.class_logits
        return torch.cat(list(class_scores(self.class_logits))).T

    @cached_property
    def areas(self) -> Tensor:
        """Each class's AUROC and average precision, from one sort. (2, classes)"""
        if self.family.thresholded:
            columns = (column for column, _ in ranking.each_column(self.scores, self.outcomes))
        else:  # a few classes at a time, as the scores of them all would double the memory
            columns = (column for some in class_scores(self.class_logits) for column in some)
        sides = (
            ranking.by_class(each, self.outcomes.column(at)) for at, each in enumerate(columns)
        )
        areas = (ranking.auroc_of, ranking.average_precision_of)
        return torch.stack([torch.stack([area(*pair) for area in areas]) for pair in sides], 1)

    @cached_property
    def confusion(self) -> ConfusionMatrix:
        counts = self._counts(slice(_DECIDED_ROWS))
        for start in range(_DECIDED_ROWS, len(self.logits), _DECIDED_ROWS):
            counts += self._counts(slice(start, start + _DECIDED_ROWS))
        return ConfusionMatrix(counts, self.classes)

    @cached_property
    def per_class(self) -> dict[str, Tensor]:
        """Only the positive class for binary."""
        return {name: self.class_values(name) for name in _CLASS_VALUES}

    def class_values(self, name: str) -> Tensor:
        """One entry of `per_class`, without computing the others."""
        if name not in self._known_class_values:
            self._known_class_values[name] = _CLASS_VALUES[name](self).reshape(-1).cpu()
        return self._known_class_values[name]

    def decisions(self, rows: slice = slice(None)) -> Tensor:
        return self.rule.decide(self.logits[rows]) if self.decided is None else self.decided[rows]

    def metric(self, name: str) -> float:
        """One of `metric_names`, computing only what it needs."""
        names = self.names
        if name not in names:
            raise ConfigError(
                f"A {self.family.name} model of {len(self.classes)} classes has no metric "
                f"{quote(name)}. {suggest(name, names)}"
            )
        return self.value_of(name)

    def value_of(self, name: str) -> float:
        """Return a metric, even one that this family does not list."""
        if self.rule.costs and name in _COSTS:
            return float(_COSTS[name](_cells(self), *self.rule.costs).sum())
        if self.standing is not None and name in _OF_CHOSEN:
            values = _OF_CHOSEN[name](self.logits[:, 0], self.standing)
            chosen_weights = self.outcomes.amounts()[1]
            return float(values @ chosen_weights / chosen_weights.sum())
        if name == "event_rate":
            support = self.confusion.cells.support()
            return float(support[1] / support.sum())
        return float(METRICS[name](self))

    @property
    def names(self) -> list[str]:
        """Of the metrics that apply."""
        has_rate = self.is_subgroup and self.family.has_positive and not self.family.in_sets
        names = ["event_rate"] * has_rate + metric_names(self.family)
        return [*names, *(_COSTS if self.rule.costs else ())]

    def numbers(self) -> dict[str, float]:
        return {name: self.metric(name) for name in self.names}

    def take(self, rows: slice | Tensor) -> "Scored":
        weights, decided = (
            each if each is None else each[rows] for each in (self.weights, self.decided)
        )
        own = (self.logits[rows], self.targets[rows], weights, decided)
        sampling, standing = self.sampling.take(rows), self.standing and self.standing.take(rows)
        return Scored(self.rule, self.classes, *own, sampling=sampling, standing=standing)

    def intervals(
        self, level: float, names: list[str] | None = None, most_rows: int | None = None
    ) -> dict[str, list[float]]:
        """Return bootstrap intervals. `most_rows` bounds the size of a resample, to save time."""
        return intervals_of(self, level, names or self.names, most_rows)

    def by_subgroup(self) -> dict[Any, "Scored"]:
        if self.subgroups is None:
            return {}
        levels, codes = self.subgroups
        members = codes.argsort(stable=True).split(codes.bincount(minlength=len(levels)).tolist())
        found = {
            level: replace(self.take(rows), is_subgroup=True)
            for level, rows in zip(levels, members, strict=True)
            if len(rows)
        }
        return dict(sorted(found.items(), key=lambda pair: _level_order(pair[0])))

    def results(self, level: float | None = None) -> dict[str, Any]:
        """Everything `Classifier.evaluate` returns, as plain values."""
        results: dict[str, Any] = {"rows": len(self.logits), "classes": self.classes}
        if self.weights is not None:
            results["total_weight"] = float(self.weights.sum())
        results |= {"prior": list(self.prior)} if self.prior else {}
        if self.standing is not None:
            results["sets"] = int(self.targets.sum())
        elif self.family.has_positive:
            results |= {"positive": self.classes[1], "threshold": self.rule.thresholds[0]}
        elif not self.family.exclusive:
            results["threshold"] = self.rule.thresholds
        if self.rule.goal:
            results["goal"] = self.rule.goal
        results |= self.numbers()
        if self.standing is None:
            results |= self._decided()
        if note := self.undefined():
            warn(MetricWarning, note)
        if level:
            results |= {"interval_level": level, "intervals": self.intervals(level)}
        if self.subgroups is not None:
            with muted():  # a small group lacks some class as a matter of course
                results["groups"] = {
                    k: each.results(level) for k, each in self.by_subgroup().items()
                }
        return results

    def _decided(self) -> dict[str, Any]:
        matrix, results = self.confusion, dict[str, Any]()
        if matrix.counts.numel() <= _MOST_LISTED_CELLS:
            results["confusion_matrix"] = matrix.counts.tolist()
        if self.family.has_positive:
            return results | {"tp": matrix.tp, "fp": matrix.fp, "fn": matrix.fn, "tn": matrix.tn}
        return results | {"per_class": {name: v.tolist() for name, v in self.per_class.items()}}

    def undefined(self) -> str | None:
        """Which classes some of the means leave out."""
        gaps = torch.stack(list(self.per_class.values())).isnan().any(0)
        if self.family.has_positive or not gaps.any():
            return None
        names = listing(chosen(self.classes, gaps))
        return (
            f"Some metrics are undefined for class {names} (absent from these rows, or never "
            "predicted); their means are over the other classes."
        )

    @cached_property
    def _known_class_values(self) -> dict[str, Tensor]:
        return {}

    def _counts(self, rows: slice) -> Tensor:
        return confusion.counts_of(self.decisions(rows), self.outcomes.take(rows))


def metric_names(family: Family) -> list[str]:
    """The names that `Scored.metric` takes for this family, and the keys of `numbers`."""
    if family.in_sets:
        return [*_OF_CHOSEN, "auroc", "average_precision", "brier", "calibration_error"]
    applies = {
        "mean_rank_error": family.ordered,
        "quadratic_kappa": family.ordered,
        "exact_match": not family.exclusive,
        "micro_f1": not family.exclusive,
        "top_5_accuracy": family.exclusive and family.classes > _TOP_CLASSES,
    }
    return [name for name in METRICS if applies.get(name, True)]


def _cells(scored: Scored) -> confusion.Cells:
    cells = scored.confusion.cells
    if scored.family.has_positive:
        return confusion.Cells(*(cell[1:] for cell in cells))
    return cells


def _level_order(level: object) -> tuple[bool, float, str]:
    """Numbers by size, even if a file spelt them, then texts, then missing."""
    try:
        return False, float(str(level)), ""
    except ValueError:
        return level is None, math.inf, str(level)


def _class_mean(name: str) -> Callable[[Scored], Tensor]:
    return lambda scored: scored.class_values(name).nanmean()


def _largest_bias(scored: Scored) -> Tensor:
    bias = scored.class_values("prediction_bias")
    sizes = bias.abs().nan_to_num(-1)  # a label with no labelled cell has no bias
    return bias[sizes.argmax()]


_COSTS = {"expected_cost": confusion.Cells.cost, "baseline_cost": confusion.Cells.baseline_cost}
_CLASS_VALUES: dict[str, Callable[[Scored], Tensor]] = {
    "precision": lambda s: _cells(s).precision(),
    "recall": lambda s: _cells(s).recall(),
    "fpr": lambda s: _cells(s).fpr(),
    "f1": lambda s: _cells(s).f1(),
    "auroc": lambda s: s.areas[0],
    "average_precision": lambda s: s.areas[1],
    "prediction_bias": lambda s: prediction_bias_of(s.probabilities, s.outcomes),
    "support": lambda s: _cells(s).support(),
}
#: The metrics of sets, as a value for each row. Their mean is over the chosen rows.
_OF_CHOSEN: dict[str, Callable[[Tensor, Standing], Tensor]] = {
    "log_loss": lambda logits, _: -F.logsigmoid(logits),
    "accuracy": lambda _, standing: standing.share,
    "baseline_accuracy": lambda _, standing: standing.chance,
    "mean_reciprocal_rank": lambda _, standing: standing.reciprocal_rank,
}

METRICS: dict[str, Callable[[Scored], float | Tensor]] = {
    "log_loss": lambda s: log_loss_of(s.class_logits, s.outcomes),
    "accuracy": lambda s: confusion.accuracy_of(s.confusion),
    "baseline_accuracy": lambda s: confusion.baseline_accuracy_of(s.confusion),
    "balanced_accuracy": lambda s: confusion.balanced_accuracy_of(s.confusion),
    "precision": _class_mean("precision"),
    "recall": _class_mean("recall"),
    "fpr": _class_mean("fpr"),
    "f1": _class_mean("f1"),
    "auroc": _class_mean("auroc"),
    "average_precision": _class_mean("average_precision"),
    "mcc": lambda s: confusion.mcc_of(s.confusion),
    "brier": lambda s: brier_of(s.probabilities, s.outcomes),
    "calibration_error": lambda s: calibration_error_of(
        calibration_of(s.probabilities, s.outcomes)
    ),
    "prediction_bias": _largest_bias,
    "mean_rank_error": lambda s: confusion.mean_rank_error_of(s.confusion),
    "quadratic_kappa": lambda s: confusion.quadratic_kappa_of(s.confusion),
    "exact_match": lambda s: confusion.exact_match_of(s.decisions(), s.outcomes),
    "micro_f1": lambda s: s.confusion.cells.summed().f1(),
    "top_5_accuracy": lambda s: ranking.top_k_accuracy_of(s.class_logits, s.outcomes, _TOP_CLASSES),
}


def without_nan(value: object) -> object:
    """For JSON, which has no NaN."""
    if isinstance(value, dict):
        return {key: without_nan(each) for key, each in value.items()}
    if isinstance(value, list):
        return [without_nan(each) for each in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return value
