"""How far to go along a step."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from torchlogit.core.matrix.chunk import Chunk
from torchlogit.core.objective.objective import Local, Objective, Point
from torchlogit.core.objective.precision import NOISE
from torchlogit.runtime.process import cached_property
from torchlogit.runtime.vectors import Scalar, inner, read, scalar

ScalarT = TypeVar("ScalarT", float, Tensor)

TRIES = 30  # of shorter and shorter steps, before a direction is given up
_SUFFICIENT = 1e-4  # Armijo's constant: the share of its first slope that a step must keep up
_FAR = 3e-3  # of one output's share of the objective: a gain that is worth trying other lengths for
_POOR, _GOOD = 0.7, 1.1  # of its promised gain: a step that is worth shortening, or stretching
_STRETCH = 1.5  # between one length and the next
_LANE_LOGITS = 2**14  # in a chunk; the loss of fewer is mostly Python, which lanes cannot share
_FLUNG = 0.1  # a chance that a step raises to this, from far less, costs more than was foreseen


class Step(NamedTuple):
    change: Tensor  # of theta
    gain: float  # how much the quadratic model says that it lowers the objective
    end: Tensor | None = None  # theta after the whole step, where rounding must not miss a bound


def allowed_rise(promised: ScalarT, noise: ScalarT) -> ScalarT:
    """Return the most that the objective may rise, for a step whose slope `promised` a fall."""
    return _SUFFICIENT * promised + noise


def search(objective: Objective, point: Point, step: Step, long_steps: bool) -> tuple[Point, float]:
    """Return a better point along a step, and its length. That is zero if there is none."""
    change, length, line = step.change.double(), 1.0, None
    slope = -2 * step.gain  # as at the lowest point of any quadratic
    noise = NOISE[objective.rows.dtype] * point.scale
    linear = point.kept is not None and objective.sums_over_rows and objective.penalty.smooth
    if long_steps and linear and step.gain > _FAR * point.scale / len(change):
        line = _Line.of(objective, point, change)
        if len(change) > 1 and not line.value(1) < point.value - _POOR * step.gain:
            line = min(line.with_outputs_shortened(), line, key=lambda each: each.value(1))
        change, length = line.change, line.best_length(step.gain)
    for _ in range(TRIES if slope < 0 else 0):
        theta = point.theta.add(change, alpha=length)
        theta = step.end if length == 1 and step.end is not None else theta
        trial = objective.evaluate(theta, partial(line.logits, length) if line else None)
        rise = trial.value - point.value
        if rise <= allowed_rise(length * slope, -noise):
            return trial, length
        if math.isfinite(rise):
            # Rounding can hide a small change, but not the slope there. A convex objective has
            # fallen if it is still going down, and probably has if the slope has levelled out.
            violation = objective.penalty.violation(theta, trial.gradient)
            (slope_there,) = read(inner(violation, change))
            downhill = slope_there <= 0 and objective.sums_over_rows
            if downhill or (rise <= allowed_rise(length * slope, noise) and slope_there < -slope):
                return trial, length
        if step.gain <= noise and rise <= noise and length < 1:
            break
        length *= _shrinkage(rise, length * slope)
    return point, 0.0


class _Part(NamedTuple):
    """A chunk without its rows, which may be a converted copy."""

    targets: Tensor
    weights: Tensor | None
    local: Local
    change: Tensor  # of its logits, along the whole step


@dataclass(frozen=True)
class _Line:
    """The objective along a step. Logits are linear in theta, so trying a length reads no data."""

    objective: Objective
    point: Point
    change: Tensor
    parts: list[_Part]
    known: dict[float, float] = field(default_factory=dict)

    @classmethod
    def of(cls, objective: Objective, point: Point, change: Tensor) -> "_Line":
        change_of = objective.change_of(change)

        def part(chunk: Chunk, local: Local) -> _Part:
            return _Part(chunk.targets, chunk.weights, local, change_of(chunk.x))

        return cls(objective, point, change, list(objective.across(point, part)))

    def logits(self, length: float, at: int) -> Tensor:
        return torch.add(self.parts[at].local.logits, self.parts[at].change, alpha=length)

    def value(self, length: float) -> float:
        if length not in self.known:
            # A GPU also works out the lengths that may be asked for next, to wait only once.
            lengths = [length]
            if not self.change.is_cpu:
                lengths += [_STRETCH * length, _STRETCH * (_STRETCH * length), length / _STRETCH]
            values = read(*map(self._evaluate, lengths))
            self.known.update(
                zip(lengths, (math.inf if math.isnan(v) else v for v in values), strict=True)
            )
        return self.known[length]

    def best_length(self, gain: float) -> float:
        """Far from the optimum the loss flattens as rows are fitted, so longer steps often pay.

        A step that gains far less than it promised has flung some rows into the flat tails.
        """
        start, length = self.point.value, 1.0
        if _POOR * gain < start - self.value(1) < _GOOD * gain:
            return length
        for _ in range(TRIES):
            if self.value(length) < start:
                break
            length *= _shrinkage(self.value(length) - start, -2 * length * gain)
        if length < 1 or start - self.value(1) > gain:
            while length < TRIES and self.value(_STRETCH * length) < self.value(length):
                length *= _STRETCH
        if start - self.value(length) < _POOR * length * gain:
            while self.value(length / _STRETCH) < self.value(length):
                length /= _STRETCH
        return length

    def with_outputs_shortened(self) -> "_Line":
        """Shorten the step of only those outputs that fling rows, each to its own best length.

        With hundreds of classes some class does so at every step, and would hold back the others.
        """
        lengths = _STRETCH ** -torch.arange(TRIES // 2).to(self.change)
        gains = torch.linalg.vecdot(self.point.gradient, self.change).abs_()[:, None] / 2
        foreseen = (gains + gains.mean() / 10) * lengths * (lengths - 2)
        least = min(_FLUNG, gains.mean().item() * self.objective.rows.total / 100)
        shares = lengths[(foreseen + self._unforeseen(lengths, least)).argmin(1)]
        change = self.objective.family.centre(self.change * shares[:, None])
        parts = [part._replace(change=part.change * shares.to(part.change)) for part in self.parts]
        return replace(self, change=change, parts=parts, known={})

    def _unforeseen(self, lengths: Tensor, least: float) -> Tensor:
        """Return the loss beyond the quadratic model's, if one output moved. (outputs, lengths)

        It is summed over only the chances that the step multiplies, and raises above `least`.
        """
        family, rows = self.objective.family, self.objective.rows

        def of_part(at: int) -> tuple[Tensor]:
            part, total = self.parts[at], rows.zeros(len(self.change), len(lengths))
            chance, change = family.against_rest(*part.local, part.change)
            flung = (change > _STRETCH) & (change.exp().mul_(chance) > least)
            flung_rows, outputs = flung.nonzero(as_tuple=True)
            p = chance[flung_rows, outputs, None]
            tried = change[flung_rows, outputs, None] * lengths.to(p)
            real = torch.logaddexp(p.log() + tried, (-p).log1p())
            excess = real - p * tried * (1 + (1 - p) * tried / 2)
            if part.weights is not None:
                excess *= part.weights[flung_rows, None]
            return (total.index_add_(0, outputs, excess.double()),)

        return self._summed(of_part)[0] / rows.total

    def _summed(self, work: Callable[[int], tuple[Tensor]]) -> Sequence[Tensor]:
        rows = self.objective.rows
        worth_lanes = self.parts and self.parts[0].change.numel() >= _LANE_LOGITS
        return rows.summed((rows.each if worth_lanes else map)(work, rows.indices))

    def _evaluate(self, length: float) -> Scalar:
        rows = self.objective.rows

        def loss(at: int) -> tuple[Tensor]:
            part = self.parts[at]
            losses = self.objective.family.loss(self.logits(length, at), part.targets)
            return ((losses if part.weights is None else losses * part.weights).sum().double(),)

        (total,) = self._summed(loss)
        linear, square = self._penalty_terms
        penalty = self.point.value - self.point.loss + length * (linear + length * square)
        return scalar(total) / rows.total + penalty

    @cached_property
    def _penalty_terms(self) -> tuple[Scalar, Scalar]:
        pulled = self.objective.penalty.l2 * self.change
        return inner(pulled, self.point.theta), inner(pulled, self.change) / 2


def _shrinkage(rise: float, promised: float) -> float:
    """Aim at the lowest point of a parabola through what is known, between a tenth and a half."""
    if not math.isfinite(rise):
        return 1e-3
    lowest = -promised / (2 * (rise - promised)) if rise > promised else 0.5
    return min(0.5, max(0.1, lowest))
