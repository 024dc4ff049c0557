"""From probabilities to decisions."""

import math
from collections.abc import Mapping, Sequence
from typing import TypeGuard

import numpy as np
import torch
from torch import Tensor

from torchlogit.core.families import EVEN, Family
from torchlogit.data.labels.labelled import LabelledData
from torchlogit.data.labels.labels import natural_positive
from torchlogit.data.sources.cells import find
from torchlogit.errors import (
    ConfigError,
    DataError,
    MetricWarning,
    OptionWarning,
    count,
    listing,
    quote,
    warn,
)
from torchlogit.options.groups import DecisionOptions
from torchlogit.options.keywords import Label
from torchlogit.results.metrics.confusion import Cells
from torchlogit.results.metrics.outcomes import Outcomes
from torchlogit.results.metrics.ranking import sweep
from torchlogit.results.metrics.rule import Rule

Goal = str | dict[str, float]  # "f1", two costs, or a bound such as {"min_recall": 0.8}
Threshold = float | list[float]  # a list has one for each label

_LEAST_GAP = 1e-13  # probabilities closer than this, relatively, may swap places by rounding
_ROUNDING = 1e-14  # rates that differ by less are equal; it also weighs a tie-breaker
_FEW_POSITIVES = 5  # with fewer, one row moves recall by more than a fifth


def is_goal(threshold: Threshold | Goal) -> TypeGuard[Goal]:
    return isinstance(threshold, str | dict)


def check_threshold(threshold: Threshold | Goal, family: Family) -> None:
    if family.in_sets and threshold != EVEN:
        raise ConfigError("A choice has no threshold: the highest score in each set is chosen.")
    if not family.thresholded and threshold != EVEN:
        raise ConfigError(
            f"threshold is for two classes or multi-label, but there are {family.classes} "
            "classes. Use class_weight to move decisions."
        )
    if isinstance(threshold, list) and len(threshold) != family.outputs:
        raise ConfigError(f"threshold has {len(threshold)} values; {family.outputs} are needed.")


def fixed_rule(family: Family, threshold: Threshold, weights: Tensor | None = None) -> Rule:
    """`weights` multiply the probabilities before deciding: (classes,), or (2, labels)."""
    check_threshold(threshold, family)
    if not family.thresholded:
        return Rule(family, [], None if weights is None else weights.tolist())
    values = threshold if isinstance(threshold, list) else [threshold] * family.outputs
    if weights is not None:
        no, yes = weights.view(2, -1)
        given = weights.new_tensor(values)
        values = (given * no / (given * no + (1 - given) * yes)).tolist()
    return Rule(family, values)


def planned_rule(
    family: Family, data: LabelledData, options: DecisionOptions, prior: Sequence[float] = ()
) -> Rule:
    """Return the rule as far as it is known before training, so a bad goal is refused early."""
    check_threshold(options.threshold, family)
    if isinstance(options.threshold, float | list):
        return fixed_rule(
            family, options.threshold, _class_weights(options.class_weight, data, prior)
        )
    require_positive(family, data.classes, named=data.order_declared)
    if options.class_weight:
        warn(
            OptionWarning,
            "class_weight has no effect here: the threshold goal alone sets the decisions.",
        )
    return fixed_rule(family, EVEN)


def require_positive(family: Family, classes: list[Label], *, named: bool) -> None:
    """A goal for whichever label happens to sort last could be the opposite of what was meant."""
    if family.has_positive and not named and natural_positive(classes) != 1:
        raise ConfigError(f"A threshold goal needs positive: fit with one of {listing(classes)}.")


def _class_weights(
    given: str | Mapping[Label, float] | None, data: LabelledData, prior: Sequence[float]
) -> Tensor | None:
    if given is None:
        return None
    totals = torch.from_numpy(np.array(prior) if prior else data.class_totals())
    if isinstance(given, str):  # "balanced"
        return (totals.mean(0) / totals).where(totals > 0, 1)
    weights = torch.ones_like(totals)
    named = weights.view(-1, len(data.classes))[-1]  # for multi-label, each label's positives
    for label, weight in given.items():
        named[find(label, data.classes, "class_weight")] = weight
    return weights


def chosen_rule(
    family: Family,
    goal: Goal,
    classes: list[Label],
    logits: Tensor,
    targets: Tensor,
    weights: Tensor | None = None,
) -> Rule:
    """The thresholds that best meet `goal` on rows that did not train the model."""
    check_threshold(goal, family)
    outcomes = Outcomes.of(family, targets, weights)
    p = logits.sigmoid()
    thresholds = [
        _choose(goal, p[:, place].contiguous(), outcomes.column(place), label)
        for place, label in enumerate(classes[-family.outputs :])
    ]
    costs = None
    if isinstance(goal, dict) and "cost_fp" in goal:
        costs = [goal["cost_fp"], goal["cost_fn"]]
    return Rule(family, thresholds, goal=goal, costs=costs)


def _choose(goal: Goal, p: Tensor, outcomes: Outcomes, label: object) -> float:
    levels, fp, tp = sweep(p, outcomes)
    negatives, positives = fp[-1], tp[-1]
    if not (positives > 0 and negatives > 0):
        raise DataError(
            f"Choosing a threshold needs rows that are {quote(label)} and rows that are not."
        )
    # Halfway to the next score, so that rounding in a later product cannot move a row across.
    lower = levels.clamp(min=0)
    upper = torch.cat([levels.new_ones(1), lower[:-1]])
    usable = (upper - lower > _LEAST_GAP * upper) | (tp + fp == 0)
    halfway = ((lower + upper) / 2)[usable]
    tp, fp = tp[usable], fp[usable]
    best = _best_point(goal, Cells(tp, fp, positives - tp, negatives - fp), label)
    _warn_of_few_positives(outcomes, label)
    return float(halfway[best])


def _warn_of_few_positives(outcomes: Outcomes, label: object) -> None:
    _, yes = outcomes.observations().amounts()
    rows = math.ceil(yes.sum())
    if rows < _FEW_POSITIVES:
        warn(
            MetricWarning,
            f"The threshold for {quote(label)} rests on only {count(rows, 'positive row')}.",
        )


def _best_point(goal: Goal, cells: Cells, label: object) -> int:
    """Points run from the highest threshold down, and the first of equals wins."""
    if isinstance(goal, str):  # "f1"
        return int(cells.f1().argmax())
    if "cost_fp" in goal:
        return int(cells.cost(goal["cost_fp"], goal["cost_fn"]).argmin())
    ((name, bound),) = goal.items()
    return _best_within(name, bound, cells, label)


def _best_within(name: str, bound: float, cells: Cells, label: object) -> int:
    """The best point that keeps one rate within its bound."""
    precision = cells.precision().nan_to_num(0)
    recall = cells.recall()
    tie_breaker = _ROUNDING * recall
    direction, _, rate_name = name.partition("_")
    rate = {"precision": precision, "recall": recall, "fpr": cells.fpr()}[rate_name]
    merit = precision + tie_breaker if rate_name == "recall" else recall
    slack = rate - bound if direction == "min" else bound - rate

    useful = cells.tp > 0
    allowed = useful & (slack >= -_ROUNDING)
    if not allowed.any():
        nearest = int((slack + tie_breaker).masked_fill(~useful, -torch.inf).argmax())
        raise DataError(
            f"No threshold meets {name} {bound:g} for {quote(label)}. The best possible "
            f"{rate_name} is {rate[nearest]:.4g}, at recall {recall[nearest]:.4g}."
        )
    return int(merit.masked_fill(~allowed, -torch.inf).argmax())
