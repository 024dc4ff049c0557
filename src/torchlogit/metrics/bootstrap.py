"""Resampling labelled rows, for percentile intervals (Efron, 1979)."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from torchlogit.metrics.outcomes import Outcomes

USUAL_LEVEL = 0.95
RESAMPLES = 200  # leaves five in each tail of a 95% interval
_EVERY_ROW = slice(None)


def resamples(
    outcomes: Outcomes, seed: int, size: int | None = None
) -> Iterator[tuple[slice | Tensor, Outcomes]]:
    """The rows of each resample, and their outcomes.

    What is drawn is the unit that was observed: a trial for counts, a copy of a row for whole
    weights, and otherwise a row with its weight. A soft label stays with its row. With a `size`,
    only that many rows are drawn, each with its weight.
    """
    random = np.random.default_rng(seed)
    weights = outcomes.weights
    trial_counts = outcomes.trial_counts()
    for _ in range(RESAMPLES):
        if size:
            rows = torch.from_numpy(random.integers(len(outcomes), size=size))
            yield rows, outcomes.take(rows)
        elif trial_counts is not None:
            yield _EVERY_ROW, _with_counts(outcomes, _redrawn(trial_counts, random))
        elif weights is not None and weights_count(outcomes):
            yield _EVERY_ROW, replace(outcomes, weights=_redrawn(weights, random))
        else:
            rows = torch.from_numpy(random.integers(len(outcomes), size=len(outcomes)))
            yield rows, outcomes.take(rows)


def weights_count(outcomes: Outcomes) -> bool:
    """Whether the weights are numbers of observations, as `resamples` takes them."""
    weights = outcomes.weights
    return weights is None or not weights.frac().any()


def unanimous_interval(rate: float, trials: float, level: float) -> list[float]:
    """For a rate of 0 or 1, which no resample can change (Clopper and Pearson, 1934)."""
    least = ((1 - level) / 2) ** (1 / trials)
    return [least, 1.0] if rate else [0.0, 1 - least]


def _redrawn(counts: Tensor, random: np.random.Generator) -> Tensor:
    """As many things as `counts` holds, drawn from them with replacement."""
    total = int(counts.sum())
    drawn = random.multinomial(total, (counts.flatten() / total).numpy())
    return torch.from_numpy(drawn).double().view(counts.shape)


def _with_counts(outcomes: Outcomes, counts: Tensor) -> Outcomes:
    trials = counts.sum(1)
    shares = counts / trials.clamp(min=1)[:, None]  # a row that was not drawn has no weight
    actual = shares[:, 1] if outcomes.classes is None else shares
    return replace(outcomes, actual=actual, weights=trials)
