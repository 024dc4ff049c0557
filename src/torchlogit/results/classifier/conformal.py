"""Sets of classes that hold the true one at a chosen rate: split conformal prediction.

A class is in a row's set if its probability reaches one bar, which gives the smallest sets on
average (Sadinle, Lei and Wasserman, 2019).
"""

import math

import torch

from torchlogit.errors import ConfigError, DataError, count
from torchlogit.results.metrics.bootstrap import Bootstrap
from torchlogit.results.metrics.evaluation import Scored

_ROUNDING = 1e-9  # of a probability or a count, so that another product cannot move a tied row out


def least_probability(scored: Scored, coverage: float) -> float:
    """Return the bar that a new row's true class reaches at least that often.

    For a multi-label model, all of the row's labels must reach it.
    """
    if scored.family.in_sets:
        raise ConfigError("Conformal sets are of classes, which a choice does not have.")
    p, outcomes = scored.family.probabilities(scored.logits), scored.outcomes
    weights = p.new_ones(len(p)) if scored.weights is None else scored.weights
    bootstrap = Bootstrap(outcomes, scored.sampling)
    observations = float(weights.sum()) if bootstrap.counts else bootstrap.units
    if scored.family.exclusive:
        p, weights = p.flatten(), outcomes.class_amounts().flatten()
    else:
        p = p.masked_fill(~(outcomes.cells() > 0), 1).amin(1)
    share = coverage * (1 + 1 / observations) * (1 - _ROUNDING)  # the new row is one more
    if share > 1:
        fewest = math.ceil(coverage / (1 - coverage) * (1 - _ROUNDING))
        unit = "row" if scored.sampling.units is None else "group"
        raise DataError(f"A coverage of {coverage:g} needs at least {count(fewest, unit)}.")
    ranked, order = p.sort(descending=True)
    covered = weights[order].cumsum(0)
    return float(ranked[torch.searchsorted(covered, share * covered[-1])]) * (1 - _ROUNDING)
