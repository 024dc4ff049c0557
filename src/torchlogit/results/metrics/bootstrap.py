"""Resampling labelled rows, for percentile intervals (Efron, 1979)."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchlogit.data.labels.outcomes import WHICH_WEIGHTS, Weighting, is_whole
from torchlogit.data.labels.units import FEW_UNITS
from torchlogit.errors import MetricWarning, count, warn
from torchlogit.results.metrics.outcomes import Outcomes

USUAL_LEVEL = 0.95
RESAMPLES = 200  # leaves five in each tail of a 95% interval
_FEWEST_DRAWN = 200  # units; a smaller resample's spread would not scale to that of them all
_SEED = 0  # so that the same rows always give the same intervals
_EVERY_ROW = slice(None)


class Sampling(NamedTuple):
    """How some rows were observed."""

    units: Tensor | None = None  # rows that belong together have one number
    weighting: Weighting = "counts"

    def take(self, rows: slice | Tensor) -> "Sampling":
        return self if self.units is None else self._replace(units=self.units[rows])


@dataclass(frozen=True)
class Bootstrap:
    """What is drawn is the unit that was observed.

    That is a group if there are groups, a trial for counts, a copy of a row for weights that count
    rows, and otherwise a row with its weight. A soft label stays with its row. Of more than
    `most_rows`, only about so many are drawn (Bickel, Götze and van Zwet, 1997).
    """

    outcomes: Outcomes
    sampling: Sampling
    most_rows: int | None = None

    @cached_property
    def units(self) -> int:
        """The number of groups, or else of rows."""
        return len(self.outcomes) if self._codes is None else int(self._codes.max()) + 1

    @cached_property
    def drawn(self) -> int:
        """How many of those units a resample has."""
        share = (self.most_rows or len(self.outcomes)) / len(self.outcomes)
        return (
            self.units
            if self.counts
            else min(self.units, max(_FEWEST_DRAWN, round(share * self.units)))
        )

    @cached_property
    def counts(self) -> bool:
        """Whether a row's weight is a number of independent observations."""
        weights = self.outcomes.weights
        counted = self._codes is None and self.sampling.weighting == "counts"
        return counted and weights is not None and is_whole(weights)

    def independent(self, observations: float) -> float:
        """Return how many of some rows or trials can be independent of each other."""
        return observations if self._codes is None else min(observations, self.units)

    def warn_of_doubts(self) -> None:
        if self._codes is not None and self.units < FEW_UNITS:
            warn(
                MetricWarning,
                f"These rows have only {count(self.units, 'group')}, which is too few for "
                "dependable intervals.",
            )
        elif self._codes is None and self.sampling.weighting == "unknown":
            warn(MetricWarning, f"The intervals count each row once, since {WHICH_WEIGHTS}")

    def resamples(self) -> Iterator[tuple[slice | Tensor, Outcomes]]:
        """Yield the rows of each resample, and their outcomes."""
        random, outcomes = np.random.default_rng(_SEED), self.outcomes
        trial_counts = outcomes.trial_counts() if self.counts else None
        for _ in range(RESAMPLES):
            if trial_counts is not None:
                yield _EVERY_ROW, _with_counts(outcomes, _redrawn(trial_counts, random))
            elif self.counts and outcomes.weights is not None:
                yield _EVERY_ROW, replace(outcomes, weights=_redrawn(outcomes.weights, random))
            else:
                rows = torch.from_numpy(random.integers(self.units, size=self.drawn))
                if self._codes is not None:  # each row as often as its group was drawn
                    rows = torch.repeat_interleave(rows.bincount(minlength=self.units)[self._codes])
                yield rows, outcomes.take(rows)

    @cached_property
    def _codes(self) -> Tensor | None:
        units = self.sampling.units
        return None if units is None else units.unique(return_inverse=True)[1]


def unseen_share(observations: float, level: float) -> float:
    """Return the most that could go the other way, if none did (Clopper and Pearson, 1934)."""
    return 1 - ((1 - level) / 2) ** (1 / observations) if observations else 0.0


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
