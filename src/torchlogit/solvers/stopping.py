"""Deciding that a quasi-Newton run is close enough to the optimum.

The Newton decrement, g . H^-1 g / 2, estimates the distance left in any units, but only as well
as the preconditioner knows H. Each rule here guards against one way in which it may not.
"""

import math
from collections.abc import Sequence
from itertools import pairwise

from torchlogit.solvers.base import SEARCH, Accuracy

_NEAR_ROUNDING = 1e-18  # a relative decrement at which float64's noise begins to show
_ROUNDING = 1e-23  # and one that is all noise


def looks_close(
    decrements: Sequence[float], age: int, gain: float, faithful: bool, accuracy: Accuracy
) -> bool:
    """All relative to the objective. `gain` is its fall in the `age` steps since the last build."""
    last = decrements[-1]
    if 30 * last > accuracy.gap:  # a sample of rows can overstate curvature this much
        return False
    # Curvature may have collapsed since the build. For the exponential tail of log loss, the
    # distance so hidden is at most sqrt(decrement x gain). Collapse takes many slow steps, so it
    # is ruled out while every step has been fast.
    steps = list(pairwise(decrements[-age - 1 :]))
    fast = len(steps) > 1 and all(after <= before / 50 for before, after in steps)
    if not fast and math.sqrt(last * max(0.0, gain)) > accuracy.gap:
        return False
    # An approximation can be wrong in any direction, so only a long run of short steps will do.
    window = max(8 if accuracy.gap < SEARCH.gap else 2, len(decrements) // 4)
    return faithful or sum(decrements[-window:]) <= accuracy.gap / 2


def is_polished(decrements: Sequence[float], faithful: bool) -> bool:
    """Whether float64 has no more to give."""
    # Above rounding, a decrement that stops falling may be about to rise, as an outlier lets go.
    window = 25 if not faithful else 3 if decrements[-1] <= _NEAR_ROUNDING else 12
    stuck = min(decrements[-window:]) > 0.5 * min(decrements[:-window], default=math.inf)
    return stuck or decrements[-1] <= _ROUNDING
