"""What the report's threshold slider needs to know."""

import torch

from torchlogit.results.metrics.evaluation import Scored
from torchlogit.results.metrics.ranking import by_class

_SLIDER_STEPS = 200  # about one for every other pixel
_FINE_STEPS = 10_000  # within the first of those steps, for a rare class
_LOW_THRESHOLD = 0.05  # below this, a threshold calls for the fine steps


def slider_counts(scored: Scored) -> dict[str, object]:
    """Exact counts at every stop of the slider, one of which is the model's own threshold."""
    threshold = scored.rule.thresholds[0]
    stops = _stops(threshold)
    own = stops.index(threshold)
    negatives, positives = by_class(scored.probabilities, scored.outcomes)
    levels = torch.tensor(stops, dtype=torch.float64)
    tn = negatives.below(levels, or_equal=True).tolist()
    fn = positives.below(levels, or_equal=True).tolist()
    # The rule decides by the logit where a probability may have rounded to the threshold.
    tn[own] = scored.confusion.tn
    fn[own] = scored.confusion.fn
    return {
        "stops": stops,
        "own": own,
        "tn": tn,
        "fn": fn,
        "negatives": negatives.total,
        "positives": positives.total,
        "costs": scored.rule.costs,
    }


def _stops(threshold: float) -> list[float]:
    stops = {step / _SLIDER_STEPS for step in range(_SLIDER_STEPS + 1)}
    if threshold < _LOW_THRESHOLD:
        stops |= {step / _FINE_STEPS for step in range(_FINE_STEPS // _SLIDER_STEPS)}
    return sorted(stops | {threshold})
