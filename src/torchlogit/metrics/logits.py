"""The full table of metrics for the logits of any network."""

from typing import Any

import torch
from torch import Tensor

from torchlogit.errors import ConfigError, DataError
from torchlogit.metrics import inputs
from torchlogit.metrics.bootstrap import USUAL_LEVEL
from torchlogit.metrics.evaluation import Scored
from torchlogit.metrics.inputs import Values
from torchlogit.metrics.rule import Rule
from torchlogit.model.families import EVEN, NO_LABEL, family_of
from torchlogit.runtime.devices import own_modes


def evaluate(
    logits: Values,
    y: Values,
    *,
    sample_weight: Values | None = None,
    threshold: float = EVEN,
    soft: bool = False,
    intervals: bool | float = False,
) -> dict[str, Any]:
    """What `Classifier.evaluate` gives. Labels of -100 are left out.

    One logit for each row, or two, is a binary model, and more are a softmax. A `y` in the shape of
    the logits is multi-label, or with `soft` holds class probabilities.
    """
    level = USUAL_LEVEL if intervals is True else intervals
    if not (0 <= threshold <= 1 and 0 <= level < 1):
        raise ConfigError("threshold and the level of intervals must be between 0 and 1.")
    with own_modes():
        return scored_logits(logits, y, sample_weight, threshold, soft=soft).results(level)


def scored_logits(
    logits: Values,
    y: Values,
    sample_weight: Values | None = None,
    threshold: float = EVEN,
    *,
    soft: bool = False,
) -> Scored:
    """On the CPU. Logits of (rows, tokens, classes) give a row for each token."""
    if isinstance(logits, Tensor) and isinstance(y, Tensor) and logits.ndim > 2:
        logits, y = logits.flatten(0, -2), y.flatten(0, logits.ndim - 2)
    scores = inputs.as_tensor(logits, "logits").cpu()
    actual, weights = inputs.as_actual(y, scores), inputs.as_weights(sample_weight, scores)
    if actual.dtype != torch.bool and (absent := actual == NO_LABEL).any():
        if actual.ndim == 2:
            actual = actual.double().masked_fill(absent, torch.nan)
        else:
            scores, actual = scores[~absent], actual[~absent]
            weights = None if weights is None else weights[~absent]
    if not len(scores):
        raise DataError("There are no labelled rows.")
    scores, outcomes = inputs.scored(scores, actual, weights, "logits", soft)
    scores = scores.double().reshape(len(scores), -1)
    if outcomes.classes == 2:  # a softmax of two logits is the sigmoid of their difference
        scores, outcomes = scores.diff(), outcomes.column(1)
    multilabel = outcomes.actual.ndim == 2 and outcomes.classes is None
    family = family_of(max(2, scores.shape[1]), "multilabel" if multilabel else "softmax")
    if not family.thresholded and threshold != EVEN:
        raise ConfigError("threshold is for two classes or multi-label.")
    rule = Rule(family, [threshold] * family.outputs if family.thresholded else [])
    return Scored(rule, list(range(family.classes)), scores, outcomes.actual, outcomes.weights)
