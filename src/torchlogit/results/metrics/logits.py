"""The full table of metrics for the logits of any network."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchlogit.core.families import EVEN, family_of
from torchlogit.data.labels.coded import Coded
from torchlogit.data.labels.outcomes import weighting_of
from torchlogit.data.labels.units import Units
from torchlogit.data.sources.arrays import as_vector
from torchlogit.errors import ConfigError, DataError
from torchlogit.results.metrics import inputs
from torchlogit.results.metrics.bootstrap import USUAL_LEVEL, Sampling
from torchlogit.results.metrics.evaluation import Scored
from torchlogit.results.metrics.inputs import Values
from torchlogit.results.metrics.rule import Rule
from torchlogit.runtime.devices import own_modes


def evaluate(
    logits: Values,
    y: Values,
    *,
    sample_weight: Values | None = None,
    threshold: float = EVEN,
    soft: bool | None = None,
    groups: Values | None = None,
    survey: bool | None = None,
    intervals: bool | float = False,
) -> dict[str, Any]:
    """What `Classifier.evaluate` gives. Labels of -100 are left out.

    One logit for each row, or two, is a binary model, and more are a softmax. A `y` in the shape of
    the logits holds classes if each row sums to 1, and is otherwise multi-label, unless `soft` says
    which. The intervals resample whole `groups`, which for logits of tokens are their texts.
    """
    level = USUAL_LEVEL if intervals is True else intervals
    if not (0 <= threshold <= 1 and 0 <= level < 1):
        raise ConfigError("threshold and the level of intervals must be between 0 and 1.")
    with own_modes():
        return scored_logits(
            logits, y, sample_weight, threshold, soft=soft, groups=groups, survey=survey
        ).results(level)


def scored_logits(
    logits: Values,
    y: Values,
    sample_weight: Values | None = None,
    threshold: float = EVEN,
    *,
    soft: bool | None = None,
    groups: Values | None = None,
    survey: bool | None = None,
) -> Scored:
    """On the CPU. Logits of (rows, tokens, classes) give a row for each token."""
    if not isinstance(logits, Tensor):
        logits = inputs.as_array(logits, "logits")
    shape = tuple(logits.shape[:-1] if logits.ndim > 2 else logits.shape[:1])
    if logits.ndim > 2:
        groups = np.arange(len(logits)) if groups is None else groups
        y, logits = _by_token(y, shape, "y"), logits.reshape(-1, logits.shape[-1])
        if sample_weight is not None:
            sample_weight = _by_token(sample_weight, shape, "sample_weight")
    logits = logits.cpu() if isinstance(logits, Tensor) else logits
    scores, outcomes, rows = inputs.labelled_rows(logits, y, sample_weight, "logits", soft)
    sampling = Sampling()
    if groups is not None:
        column = Coded.of(_by_token(groups, shape, "groups"))
        units = Units.of([column], None, case_sensitive=False).groups
        sampling = Sampling(torch.from_numpy(units)[rows])
    if outcomes.weights is not None:  # a row of no weight was not observed, as for `fit`
        kept = outcomes.weights > 0
        scores, outcomes, sampling = scores[kept], outcomes.take(kept), sampling.take(kept)
    if not len(scores):
        raise DataError("There are no labelled rows.")
    scores = scores.double().reshape(len(scores), -1)
    if outcomes.classes == 2:  # a softmax of two logits is the sigmoid of their difference
        scores, outcomes = scores.diff(), outcomes.column(1)
    multilabel = outcomes.actual.ndim == 2 and outcomes.classes is None
    family = family_of(max(2, scores.shape[1]), "multilabel" if multilabel else "softmax")
    if not family.thresholded and threshold != EVEN:
        raise ConfigError("threshold is for two classes or multi-label.")
    rule = Rule(family, [threshold] * family.outputs if family.thresholded else [])
    targets, weights = outcomes.actual, outcomes.weights
    sampling = sampling._replace(weighting=weighting_of(weights, targets, survey))
    return Scored(rule, list(range(family.classes)), scores, targets, weights, sampling=sampling)


def _by_token(given: Values, shape: tuple[int, ...], name: str) -> np.ndarray:
    """Return a row for each token, from one for each token or one value for each text."""
    values = as_vector(given, name)
    if values.shape[: len(shape)] == shape:
        return values.reshape(-1, *values.shape[len(shape) :])
    if values.shape == shape[:1] and name != "y":
        return values[np.arange(shape[0]).repeat(math.prod(shape[1:]))]
    raise DataError(f"{name} must begin with the shape {shape}, not {values.shape}.")
