"""How far to go along a Newton step."""

import math

import torch
from torch import Tensor

from torchlogit.objective.objective import Objective, Point
from torchlogit.solvers.base import NOISE, SUFFICIENT
from torchlogit.solvers.scalars import Scalar, inner, read, scalar

_STRETCH = 1.5
_LENGTHS_AT_ONCE = 4
_BETTER_THAN_PROMISED = 1.1  # which shows that the curvature is falling along the step
_ENOUGH = 0.7  # of the promised gain, for each unit of length
_SHORTEST, _LONGEST = 1e-4, 30  # times the Newton step
_FLATTER = 0.9  # of the first slope: Wolfe's constant


def search(
    objective: Objective, point: Point, step: Tensor, gain: float, tries: int, *, stretch: bool
) -> Point | None:
    """A better point along a `step` that promises `gain`. With `stretch`, longer ones are tried."""
    step = step.double()
    slope = -2 * gain  # as at the lowest point of any quadratic
    if not slope < 0:
        return None
    noise = NOISE[objective.rows.dtype] * point.loss
    length = 1.0
    if stretch and point.kept is not None and objective.sums_over_rows:
        length = _best_length(_Line(objective, point, step), point.value, gain)
    for _ in range(tries):
        trial = objective.evaluate(point.theta.add(step, alpha=length))
        change = trial.value - point.value
        if change <= SUFFICIENT * length * slope and change < -noise:
            return trial
        # Rounding hides so small a change, but not that the slope has levelled out.
        if change <= noise:
            (slope_there,) = read(inner(trial.gradient, step))
            still_downhill = change <= 0 and slope_there <= 0  # so a gain, by convexity
            if abs(slope_there) <= -_FLATTER * slope or still_downhill:
                return trial
        length *= _shrinkage(change, length * slope)
    return None


class _Line:
    """The objective along a step. Logits are linear in theta, so trying a length reads no data."""

    def __init__(self, objective: Objective, point: Point, step: Tensor) -> None:
        assert point.kept is not None
        self.objective = objective
        # Not the chunks themselves, which may hold converted copies of their rows.
        self.parts = [
            (chunk.targets, chunk.weights, local.logits, change)
            for (chunk, change), local in zip(objective.changes(step), point.kept, strict=True)
        ]
        pulled = objective.penalty.l2 * step
        self.penalty = (
            point.value - point.loss,
            inner(pulled, point.theta),
            inner(pulled, step) / 2,
        )
        self.known: dict[float, float] = {}

    def value(self, length: float) -> float:
        if length not in self.known:
            # A GPU also works out the longer steps that may be asked for next, to wait only once.
            lengths = [length]
            while self.objective.rows.device.type != "cpu" and len(lengths) < _LENGTHS_AT_ONCE:
                lengths.append(_STRETCH * lengths[-1])
            self.known |= zip(lengths, read(*map(self._value, lengths)), strict=True)
        return self.known[length]

    def _value(self, length: float) -> Scalar:
        rows, total = self.objective.rows, self.objective.rows.zeros()
        for targets, weights, logits, change in self.parts:
            losses = self.objective.family.loss(torch.add(logits, change, alpha=length), targets)
            total += (losses if weights is None else losses * weights).sum()
        constant, linear, square = self.penalty
        penalty = constant + length * (linear + length * square)
        return scalar(rows.ranks.sum(total)[0]) / rows.total + penalty


def _best_length(line: _Line, value: float, gain: float) -> float:
    """Far from the optimum the log loss flattens as rows are fitted, so longer steps often pay."""
    length, reached = 1.0, line.value(1)
    if reached < value - _BETTER_THAN_PROMISED * gain:
        while length < _LONGEST and (further := line.value(_STRETCH * length)) < reached:
            length, reached = _STRETCH * length, further
        return length
    # A step that gains far less than it promised has flung some rows into the flat tails.
    while not reached < value - _ENOUGH * length * gain and length > _SHORTEST:
        length *= _shrinkage(reached - value, -2 * length * gain)
        reached = line.value(length)
    return length


def _shrinkage(change: float, promised: float) -> float:
    """To the lowest point of a parabola through what is known, kept between a tenth and a half."""
    if not math.isfinite(change):
        return 1e-3
    lowest = -promised / (2 * (change - promised)) if change > promised else 0.5
    return min(0.5, max(0.1, lowest))
