"""What a reader must know before trusting a report's numbers."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from torch import Tensor

from torchlogit.core.families import EVEN
from torchlogit.errors import listing, quote
from torchlogit.results.metrics.confusion import amount
from torchlogit.results.metrics.evaluation import Scored
from torchlogit.results.metrics.inputs import chosen
from torchlogit.results.metrics.outcomes import totals_of
from torchlogit.results.metrics.probabilities import calibration_of

_CHANCE_ERRORS = 3  # standard errors that chance rarely exceeds; more classes add to it
_SMALL_BIAS = 0.02  # a smaller bias hardly matters, however certain it is,
_SMALL_RELATIVE_BIAS = 0.1  # unless it is this much of a rare class's rate
_OVERCONFIDENT = 0.05  # of the rows; a smaller excess hardly matters
_WEAK_AUROC = 0.6  # little above the 0.5 of chance
_FEW_ROWS = 10  # with fewer, one row moves a class's recall by more than a tenth
_FEW_FOUND = 0.1  # a recall under this finds almost none of a class
_MOST_NAMED = 5  # classes in one sentence


def alarms(
    scored: Scored, results: dict[str, Any], bounds: dict[str, list[float]], *, intercept: bool
) -> list[str]:
    """`bounds` has intervals of the main metrics. An alarm must hold across the whole of one."""
    found = [*missed_classes(scored)]
    if results.get("scored_on") == "training":
        found.append("These are the rows the model was trained on, so the metrics are optimistic.")
    if results.get("scored_on") == "source":
        found.append("This data trained the model, so the metrics are optimistic.")
    observed = totals_of(
        lambda _, part: part.cells(), scored.probabilities, scored.outcomes.observations()
    )
    observations = observed.weights.reshape(-1)  # for each class or label
    found += _bias(scored, observations, intercept)
    found += _weakness(scored, results, bounds)
    found += _overconfidence(scored, results)
    found += _scarcity(scored, observations)
    return found


def missed_classes(scored: Scored) -> Iterator[str]:
    """Name the classes that the model hardly ever finds, whether or not one is the positive."""
    if scored.family.in_sets:
        return
    cells = scored.confusion.cells
    counted = scored if scored.sampling.weighting == "counts" else replace(scored, weights=None)
    missed = (cells.recall() < _FEW_FOUND) & (counted.confusion.cells.support() >= _FEW_ROWS)
    if not missed.any():
        return
    names = listing(chosen(scored.classes, missed), _MOST_NAMED)
    found, total = (amount(float(each[missed].sum())) for each in (cells.tp, cells.support()))
    advice = "a threshold or class_weight" if scored.family.thresholded else "class_weight"
    never = not (cells.tp + cells.fp)[missed].any()
    yield (
        f"The model {'never predicts' if never else 'finds almost none of'} {names}: it catches "
        f"{found} of {total}. Try {advice}."
    )


def _bias(scored: Scored, observations: Tensor, intercept: bool) -> Iterator[str]:
    """A prediction bias that is both beyond chance and large enough to matter."""
    bias = scored.class_values("prediction_bias")
    mean = totals_of(lambda p, _: p, scored.probabilities, scored.outcomes).means().reshape(-1)
    rate = mean - bias
    variance = (rate * (1 - rate)).maximum(mean * (1 - mean))
    standard_error = (variance / observations).sqrt()
    by_chance = (_CHANCE_ERRORS + math.log10(len(bias))) * standard_error
    harmless = (_SMALL_RELATIVE_BIAS * rate.minimum(1 - rate)).clamp(max=_SMALL_BIAS)
    large = bias.abs() > by_chance.maximum(harmless)
    if not large.any():
        return
    worst = int(bias.abs().where(large, 0).argmax())
    cause = "These rows may differ from the training rows."
    if not intercept:
        cause += " With no intercept, a model can be biased even on those."
    yield (
        f"Large prediction bias: the mean probability of {quote(_labels(scored)[worst])} is "
        f"{mean[worst]:.3f}, but its rate here is {rate[worst]:.3f}. {cause}"
    )


def _weakness(
    scored: Scored, results: dict[str, Any], bounds: dict[str, list[float]]
) -> Iterator[str]:
    aims_at_accuracy = results.get("threshold", EVEN) == EVEN and "accuracy" in bounds
    aims_at_accuracy &= not any(missed_classes(scored))  # which has said so already
    if "expected_cost" in bounds and bounds["expected_cost"][0] >= results["baseline_cost"]:
        yield "The decisions cost more than giving every row the same answer."
    elif aims_at_accuracy and bounds["accuracy"][1] <= results["baseline_accuracy"]:
        baseline = "chance" if scored.family.in_sets else "always answering the majority class"
        yield f"Accuracy is no better than {baseline}."
    if "auroc" in bounds and bounds["auroc"][1] < _WEAK_AUROC:
        yield f"The model barely ranks the rows: AUROC is {results['auroc']:.2f}; chance is 0.5."
    if isinstance(goal := results.get("goal"), dict) and "cost_fp" not in goal:
        ((name, bound),) = goal.items()
        low, high = bounds.get(name.partition("_")[2], (0, 1))
        if high < bound if name.startswith("min") else low > bound:
            yield f"These rows miss the threshold's goal, {name} {bound:g}, by more than chance."


def _overconfidence(scored: Scored, results: dict[str, Any]) -> Iterator[str]:
    if scored.family.thresholded or scored.rule.class_weights or not scored.outcomes.hard:
        return
    curve = calibration_of(scored.probabilities, scored.outcomes, bins=1)
    sure, right = float(curve.predicted), float(curve.observed)
    by_chance = _CHANCE_ERRORS * math.sqrt(0.25 / results["rows"])
    if sure - right > max(by_chance, _OVERCONFIDENT):
        yield (
            f"The model is too sure: its answers have a mean probability of {sure:.2f}, but "
            f'{right:.0%} are right. Try weight_decay="auto".'
        )


def _scarcity(scored: Scored, observations: Tensor) -> Iterator[str]:
    unlabelled = observations == 0
    if unlabelled.any():
        yield f"No row has a label for {_named(scored, unlabelled)}, so the metrics leave that out."
    support_is_counted = scored.weights is None or scored.outcomes.trial_counts() is not None
    few = (scored.class_values("support") < _FEW_ROWS) & ~unlabelled
    if support_is_counted and few.any():
        yield (
            f"The metrics of these classes are rough, as each has fewer than {_FEW_ROWS} rows "
            f"here: {_named(scored, few)}."
        )


def _labels(scored: Scored) -> list[object]:
    """Those that `per_class` covers."""
    return scored.classes[1:] if scored.family.has_positive else scored.classes


def _named(scored: Scored, mask: Tensor) -> str:
    return listing(chosen(_labels(scored), mask), _MOST_NAMED)
