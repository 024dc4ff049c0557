"""Cyclic coordinate descent on a quadratic plus an L1 term (Friedman and others, 2010).

Each coordinate takes a few nanoseconds, so these loops are compiled. Import this module only where
it is used: loading Numba and compiling take about a second, once in a process, and write no file.

The sweeps change `theta` in place. They sweep until one sweep gains at most `share` of what the
first did, and say whether that came within `most` sweeps.
"""

import numpy as np
from numba import njit

#: Successive over-relaxation (Young, 1950). Correlated columns then need far fewer sweeps.
_RELAXATION = 1.4
_ROOT_STEPS, _ROOT_ROUNDING = 50, 1e-14  # Newton's method for a group's norm ends at either

# Sums may be reordered, so that they use vector instructions.
_compiled = njit(nogil=True, error_model="numpy", fastmath={"reassoc", "contract"})


@_compiled
def _best(
    value: float, slope: float, curvature: float, l1: float, low: float, high: float
) -> float:
    """Return the coordinate's next value, a little beyond its best if no other moves."""
    curvature /= _RELAXATION
    pull = value * curvature - slope
    best = (
        0.0 if -l1 <= pull <= l1 else value - (slope + l1 if pull > 0 else slope - l1) / curvature
    )
    return min(max(best, low), high)


@njit(inline="always")
def _move(
    hessian: np.ndarray, theta: np.ndarray, gradient: np.ndarray, at: int, value: float
) -> float:
    """Set one coordinate, bring the gradient up to date, and return what that gained."""
    change, theta[at] = value - theta[at], value
    if change != 0:
        for other in range(len(theta)):
            gradient[other] += change * hessian[at, other]
    return change * change * hessian[at, at]


@_compiled
def over_hessian(
    hessian: np.ndarray,
    l1: np.ndarray,
    low: np.ndarray,
    high: np.ndarray,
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
            best = _best(theta[at], gradient[at], hessian[at, at], l1[at], low[at], high[at])
            gain += _move(hessian, theta, gradient, at, best)
        goal = goal if sweep else share * gain
        if gain <= goal:
            return True
    return False


@_compiled
def _best_norm(pulls: np.ndarray, curvatures: np.ndarray, start: int, stop: int) -> float:
    """Return the norm at which a group is at its best, as `GroupLasso.proximal` finds it."""
    norm = 0.0
    for _ in range(_ROOT_STEPS):
        total = slope = 0.0
        for at in range(start, stop):
            inverse = 1 / (curvatures[at] * norm + 1)
            total += (pulls[at] * inverse) ** 2
            slope += (pulls[at] * inverse) ** 2 * inverse * curvatures[at]
        if total <= 1 + _ROOT_ROUNDING:
            break
        norm += total * (total**0.5 - 1) / slope
    return norm


@_compiled
def over_groups(
    hessian: np.ndarray,
    starts: np.ndarray,
    theta: np.ndarray,
    gradient: np.ndarray,
    pulls: np.ndarray,
    curvatures: np.ndarray,
    share: float,
    most: int,
) -> bool:
    """Sweep over groups whose own blocks are diagonal, and whose norms are the penalty.

    The first group has no penalty. The `gradient` is kept up to date. The next two are scratch.
    """
    goal = 0.0
    for sweep in range(most):
        gain = 0.0
        for group in range(len(starts) - 1):
            start, stop = starts[group], starts[group + 1]
            for at in range(start, stop):
                curvatures[at] = hessian[at, at] / _RELAXATION
                pulls[at] = curvatures[at] * theta[at] - gradient[at]
            norm = _best_norm(pulls, curvatures, start, stop) if group else np.inf
            for at in range(start, stop):
                best = pulls[at] / (curvatures[at] + 1 / norm)
                gain += _move(hessian, theta, gradient, at, best)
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
    low: np.ndarray,
    high: np.ndarray,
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
            best = _best(theta[at], slope, spreads[at], l1[at], low[at], high[at])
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
