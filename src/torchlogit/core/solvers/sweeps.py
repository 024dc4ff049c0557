"""Cyclic coordinate descent on a quadratic plus an L1 term (Friedman and others, 2010).

Each coordinate takes a few nanoseconds, so these loops are compiled. Import this module only where
it is used: loading Numba and compiling take about a second, once in a process, and write no file.

Both functions change `theta` in place. They sweep until one sweep gains at most `share` of what the
first did, and say whether that came within `most` sweeps.
"""

import numpy as np
from numba import njit

#: Successive over-relaxation (Young, 1950). Correlated columns then need far fewer sweeps.
_RELAXATION = 1.4

# Sums may be reordered, so that they use vector instructions.
_compiled = njit(nogil=True, error_model="numpy", fastmath={"reassoc", "contract"})


@_compiled
def _best(value: float, slope: float, curvature: float, l1: float) -> float:
    """Return the coordinate's next value, a little beyond its best if no other moves."""
    curvature /= _RELAXATION
    pull = value * curvature - slope
    if -l1 <= pull <= l1:
        return 0.0
    return value - (slope + l1 if pull > 0 else slope - l1) / curvature


@_compiled
def over_hessian(
    hessian: np.ndarray,
    l1: np.ndarray,
    theta: np.ndarray,
    gradient: np.ndarray,
    share: float,
    most: int,
) -> bool:
    """Sweep with the Hessian written out. The `gradient` is kept up to date too."""
    goal = 0.0
    for sweep in range(most):
        gain = 0.0
        for at in range(len(theta)):
            best = _best(theta[at], gradient[at], hessian[at, at], l1[at])
            change, theta[at] = best - theta[at], best
            if change != 0:
                gain += change * change * hessian[at, at]
                for other in range(len(theta)):
                    gradient[other] += change * hessian[at, other]
        goal = goal if sweep else share * gain
        if gain <= goal:
            return True
    return False


@_compiled
def over_columns(
    starts: np.ndarray,
    rows: np.ndarray,
    values: np.ndarray,
    curvature: np.ndarray,
    means: np.ndarray,
    spreads: np.ndarray,
    ridge: np.ndarray,
    l1: np.ndarray,
    theta: np.ndarray,
    start: np.ndarray,
    gradient: np.ndarray,
    pulls: np.ndarray,
    share: float,
    most: int,
) -> bool:
    """Sweep over compressed sparse columns, centred on their `means` without being filled in.

    The Hessian is that of rows with this `curvature`, plus a `ridge`. `spreads` is its diagonal.
    The `gradient` is at `start`. `pulls` begins as zeros, and ends as each row's curvature times
    the change of its logit, before centring.
    """
    goal = pulled = 0.0
    for sweep in range(most):
        gain = 0.0
        for at in range(len(theta)):
            slope = gradient[at] + ridge[at] * (theta[at] - start[at]) - means[at] * pulled
            for entry in range(starts[at], starts[at + 1]):
                slope += values[entry] * pulls[rows[entry]]
            best = _best(theta[at], slope, spreads[at], l1[at])
            change, theta[at] = best - theta[at], best
            if change != 0:
                gain += change * change * spreads[at]
                for entry in range(starts[at], starts[at + 1]):
                    pull = change * values[entry] * curvature[rows[entry]]
                    pulls[rows[entry]] += pull
                    pulled += pull
        goal = goal if sweep else share * gain
        if gain <= goal:
            return True
    return False
