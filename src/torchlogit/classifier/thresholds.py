"""From probabilities to decisions."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torchlogit.data.labelled import LabelledData
from torchlogit.data.labels import natural_positive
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
from torchlogit.metrics.decisions import Cells
from torchlogit.metrics.ranking import sweep
from torchlogit.model.structure import Structure
from torchlogit.options.groups import Options
from torchlogit.sources.cells import find


@dataclass(frozen=True)
class Rule:
    """A threshold for each yes/no output, or else the likeliest class after weighting."""

    structure: Structure
    thresholds: list[float]
    class_weights: list[float] | None = None

    def decide(self, logits: Tensor) -> Tensor:
        """Class indices (rows,), or for multi-label 0 and 1 (rows, labels)."""
        if not self.structure.thresholded:
            scores = self.structure.class_logits(logits)
            if self.class_weights:
                scores = scores + logits.new_tensor(self.class_weights).log()
            return scores.argmax(1)
        thresholds = logits.new_tensor(self.thresholds)
        # At one half the logit's sign is exact, where its sigmoid may have rounded.
        yes = torch.where(thresholds == 0.5, logits > 0, logits.sigmoid() > thresholds)
        return (yes[:, 0] if self.structure.kind == "binary" else yes).to(torch.uint8)


def is_goal(threshold: Any) -> bool:
    return isinstance(threshold, str | dict)


def check_threshold(threshold: Any, structure: Structure) -> None:
    if not structure.thresholded and threshold != 0.5:
        raise ConfigError(
            f"threshold is for two classes or multi-label, but there are {structure.classes} "
            "classes. Use class_weight to move decisions."
        )
    if isinstance(threshold, list) and len(threshold) != structure.outputs:
        raise ConfigError(f"threshold has {len(threshold)} values; {structure.outputs} are needed.")


def fixed_rule(structure: Structure, threshold: Any, weights: Tensor | None = None) -> Rule:
    """`weights` multiply the probabilities before deciding: (classes,), or (2, labels)."""
    check_threshold(threshold, structure)
    if not structure.thresholded:
        return Rule(structure, [], None if weights is None else weights.tolist())
    values = threshold if isinstance(threshold, list) else [threshold] * structure.outputs
    if weights is not None:
        no, yes = weights.view(2, -1)
        given = weights.new_tensor(values)
        values = (given * no / (given * no + (1 - given) * yes)).tolist()
    return Rule(structure, values)


def planned_rule(structure: Structure, data: LabelledData, options: Options) -> Rule:
    """The rule, as far as it is known before training. A bad goal is refused now, not after."""
    check_threshold(options.threshold, structure)
    if not is_goal(options.threshold):
        return fixed_rule(structure, options.threshold, _class_weights(options.class_weight, data))
    require_positive(structure, data.classes, named=options.positive is not None)
    if options.class_weight:
        warn(
            OptionWarning,
            "class_weight has no effect here: the threshold goal alone sets the decisions.",
        )
    return fixed_rule(structure, 0.5)


def require_positive(structure: Structure, classes: list[Any], *, named: bool) -> None:
    """A goal for whichever label happens to sort last could be the opposite of what was meant."""
    if structure.kind == "binary" and not named and natural_positive(classes) is None:
        raise ConfigError(f"A threshold goal needs positive: fit with one of {listing(classes)}.")


def _class_weights(given: Any, data: LabelledData) -> Tensor | None:
    if given is None:
        return None
    totals = torch.from_numpy(data.class_totals())
    if given == "balanced":
        return totals.mean(0) / totals
    weights = torch.ones_like(totals)
    for label, weight in given.items():  # for multi-label, of that label's positives
        weights.view(-1, len(data.classes))[-1, find(label, data.classes, "class_weight")] = weight
    return weights


def chosen_rule(
    structure: Structure,
    goal: Any,
    classes: list[Any],
    logits: Tensor,
    targets: Tensor,
    weights: Tensor | None = None,
) -> Rule:
    """The thresholds that best meet `goal` on rows that did not train the model."""
    check_threshold(goal, structure)
    labels = classes[-structure.outputs :]
    columns = zip(logits.sigmoid().T, targets.reshape(logits.shape).bool().T, labels, strict=True)
    return Rule(structure, [_choose(goal, p, truth, weights, label) for p, truth, label in columns])


def _choose(goal: Any, p: Tensor, truth: Tensor, weights: Tensor | None, label: Any) -> float:
    levels, fp, tp = sweep(p.contiguous(), truth, weights)
    if not (tp[-1] > 0 and fp[-1] > 0):
        raise DataError(
            f"Choosing a threshold needs rows that are {quote(label)} and rows that are not."
        )
    # Halfway to the next score, so that rounding in a later product cannot move a row across.
    lower = levels.clamp(min=0)
    upper = torch.cat([levels.new_ones(1), lower[:-1]])
    usable = (upper - lower > 1e-13 * upper) | (tp + fp == 0)
    cells = Cells(*(cell[usable] for cell in (tp, fp, tp[-1] - tp, fp[-1] - fp)))
    threshold = float(((lower + upper) / 2)[usable][_best_point(goal, cells, label)])
    if (rows := int(truth.sum())) < 5:
        warn(
            MetricWarning,
            f"The threshold for {quote(label)} rests on only {count(rows, 'positive row')}.",
        )
    return threshold


def _best_point(goal: Any, cells: Cells, label: Any) -> int:
    """Points run from the highest threshold down, and the first of equals wins."""
    if goal == "f1":
        return int(cells.f1().argmax())
    if "cost_fp" in goal:
        return int((goal["cost_fp"] * cells.fp + goal["cost_fn"] * cells.fn).argmin())
    ((name, bound),) = goal.items()
    precision, recall = cells.precision().nan_to_num(0), cells.recall()
    measure, merit, sign = {
        "min_precision": (precision, recall, 1),
        "min_recall": (recall, precision + 1e-14 * recall, 1),
        "max_fpr": (cells.fpr(), recall, -1),
    }[name]
    useful = cells.tp > 0
    allowed = useful & (sign * (measure - bound) >= -1e-14)
    if not allowed.any():
        best = int((sign * measure + 1e-14 * recall).masked_fill(~useful, -2).argmax())
        raise DataError(
            f"No threshold meets {name} {bound:g} for {quote(label)}. The best possible "
            f"{name[4:]} is {measure[best]:.4g}, at recall {recall[best]:.4g}."
        )
    return int(merit.masked_fill(~allowed, -1).argmax())
