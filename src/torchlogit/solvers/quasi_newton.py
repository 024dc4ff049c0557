"""The full-batch solver for smooth objectives: L-BFGS under a preconditioner that improves.

An iteration is one pass over the data. The preconditioner is rebuilt when progress is slow, each
time for about as much work as has been spent so far. So an easy problem never pays for an exact
Hessian, and a hard or small one ends up as Newton's method.
"""

import math
from typing import Any

import torch
from torch import Tensor

from torchlogit.objective.coordinates import bias_part, feature_part, with_bias
from torchlogit.objective.objective import Objective, Point
from torchlogit.solvers import curvature, preconditioners, stopping
from torchlogit.solvers.base import ROUGH, Accuracy, Solver, dot, noise, stalled

_FIRST_BUDGET = 3.0  # passes
_FLOAT32_EPOCHS = 25  # with a faithful preconditioner, more means that rounding is in the way
_SAMPLE_ENTRIES = 10**7
_OVERSHOOT = 0.8  # of the first slope: how steeply uphill a step may end
_EXACT = 1e-26  # a relative decrement that only an exact solution gives
_SEPARATED = 1e-13  # with no penalty, a loss this low will fall for ever


class QuasiNewton(Solver):
    resumable = ("point", "direction", "pairs", "decrements", "work", "built", "reached")

    def __init__(self, objective: Objective, start: Tensor, accuracy: Accuracy) -> None:
        super().__init__(objective, start)
        self.accuracy = accuracy
        self.preconditioner: preconditioners.Preconditioner | None = None
        self.point: Point | None = None
        self.direction = torch.zeros_like(start)
        self.pairs: list[tuple[Tensor, Tensor, Tensor]] = []  # step, change of gradient, 1 / dot
        self.decrements: list[float] = []  # the predicted distance to the optimum, by iteration
        self.work = 0.0  # in passes
        self.built: dict[str, Any] = {"iteration": 0, "value": math.inf, "plan": ("", 0, 0, 0.0)}
        self.reached = False  # the accuracy asked for, with perhaps some polishing to go

    def advance(self) -> Point:
        point = self.point or self._begin()
        while not self.converged:
            # Only a fresh preconditioner deserves a long search: an old one is replaced instead.
            fresh = self._age() == 0
            trial = self._search(point, tries=60 if fresh else 2)
            if trial:
                point = self._accept(point, trial)
                break
            if self.reached:
                self.converged = True
            elif not fresh or self.widen():
                point = self._rebuild(self._evaluate(point.theta) if fresh else point, forget=True)
            else:
                raise stalled()
        self.point = point
        return point

    def learn_from(self, other: Solver) -> None:
        assert isinstance(other, QuasiNewton)
        self.preconditioner, self.built["plan"] = other.preconditioner, other.built["plan"]

    def _begin(self) -> Point:
        rows, (outputs, width) = self.objective.rows, self.objective.shape
        size = min(rows.count // 10, _SAMPLE_ENTRIES * rows.count // max(1, rows.entries))
        theta = self.theta - self.theta.mean(0) * self.objective.likelihood.coupled
        if size >= max(5000, 30 * outputs * width) and not feature_part(theta).any():
            theta = self._start_from_sample(size)
        point = self._evaluate(theta)
        self.decrements.append(math.inf)
        if self.preconditioner is None:
            return self._rebuild(point, forget=True)
        self.built["value"] = point.value
        self._aim(point)
        return point

    def _start_from_sample(self, size: int) -> Tensor:
        """Solve a tenth of the rows roughly, and take over its answer and its preconditioner."""
        sample = QuasiNewton(self.objective.sample(bias_part(self.theta), size), self.theta, ROUGH)
        for _ in range(30):
            point = sample.advance()
            if sample.converged:
                if sample.built["value"] - point.value > 1e-3 * point.loss:
                    sample._rebuild(point, forget=True)
                self.preconditioner = sample.preconditioner
                if sample.objective.rows.dtype == torch.float64:
                    self.widen()
                return point.theta if point.loss > _SEPARATED else self.theta.clone()
        return self.theta.clone()

    def _evaluate(self, theta: Tensor) -> Point:
        self.work += 1
        return self.objective.evaluate(theta)

    def _search(self, point: Point, tries: int) -> Point | None:
        """Backtrack along the direction. Near the optimum, trust the slope over the value."""
        slope, size = -2 * self.decrements[-1], 1.0
        for _ in range(tries):
            trial = self._evaluate(point.theta.add(self.direction, alpha=size))
            change = trial.value - point.value
            if change <= 1e-4 * size * slope and change < 0:
                return trial
            if change <= (rounding := noise(self.objective) * point.loss):
                # Still going downhill proves a gain, by convexity. Past the bottom it does not.
                levelled = dot(trial.gradient, self.direction).item() / slope
                if 0 <= levelled < 1 - 1e-6 or (
                    -_OVERSHOOT <= levelled < 0 and change <= rounding / 100
                ):
                    return trial
            lowest = -slope * size / (2 * (change - slope * size)) if change > 0 else 0.5
            size *= min(0.5, max(0.1, lowest)) if math.isfinite(change) else 1e-3
        return None

    def _accept(self, old: Point, point: Point) -> Point:
        step, change = point.theta - old.theta, point.gradient - old.gradient
        bend = dot(step, change)
        memory = min(30, max(5, 2**21 // step.numel()))
        self.pairs = [*self.pairs[1 - memory :], (step, change, (1 / bend).where(bend > 0, 0))]
        self.decrements.append(math.inf)
        self._aim(point)
        return self._rebuild(point, forget=False) if self._rebuild_is_due(point) else point

    def _plan(self) -> curvature.Plan:
        last = curvature.Plan(*self.built["plan"])
        chosen = curvature.plan(self.objective, max(_FIRST_BUDGET, self.work / 2))
        return last if last.kind == "blocks" != chosen.kind else chosen

    def _rebuild_is_due(self, point: Point) -> bool:
        """When progress is slow, the last one has earned its cost, and a new one would differ."""
        assert self.preconditioner is not None
        last = curvature.Plan(*self.built["plan"])
        fast = self.decrements[-1] <= 0.02 * self.decrements[-2] and self._plan().cost > 1
        if self.converged or fast or self._age() < last.cost - 1:
            return False
        return self.preconditioner.faithful or self._moved(point) or self._plan().improves_on(last)

    def _age(self) -> int:
        """Iterations since the preconditioner was built."""
        return len(self.decrements) - self.built["iteration"]

    def _moved(self, point: Point) -> bool:
        return self.built["value"] - point.value > 0.03 * point.loss

    def _rebuild(self, point: Point, *, forget: bool) -> Point:
        faithful = self.preconditioner is not None and self.preconditioner.faithful
        if faithful and len(self.decrements) > _FLOAT32_EPOCHS and self.widen():
            point, forget = self._evaluate(point.theta), True
        chosen = self._plan()
        self.preconditioner = None  # free its memory first
        try:
            self.preconditioner = curvature.build(self.objective, point, chosen)
        except preconditioners.Float32TooCoarse:
            self.widen()
            return self._rebuild(self._evaluate(point.theta), forget=True)
        if forget or self._moved(point) or self.preconditioner.faithful:
            self.pairs = []
        self.work += chosen.cost
        self.built = {
            "iteration": len(self.decrements),
            "value": point.value,
            "plan": tuple(chosen),
        }
        self._aim(point)
        return point

    def _aim(self, point: Point) -> None:
        """Find the next direction by the two-loop recursion, and judge whether it is needed."""
        assert self.preconditioner is not None
        step, shares = point.gradient.clone(), []
        for moved, change, inverse in reversed(self.pairs):
            shares.append(dot(moved, step) * inverse)
            step.addcmul_(change, shares[-1], value=-1)
        step = self.preconditioner.solve(step)
        if self.pairs and not self.preconditioner.faithful:  # correct its scale by the last step
            _, change, inverse = self.pairs[-1]
            ratio = inverse * dot(change, self.preconditioner.solve(change))
            step /= ratio.where(ratio > 0, 1)
        for (moved, change, inverse), share in zip(self.pairs, reversed(shares), strict=True):
            step.addcmul_(moved, share - dot(change, step) * inverse)
        if self.objective.likelihood.coupled:  # the optimum's classes sum to zero; stay there
            step -= step.mean(0)
        self.direction = step.neg_()
        self._judge(point)

    def _judge(self, point: Point) -> None:
        assert self.preconditioner is not None
        # The penalty's curvature alone bounds the gap. The bias counts as the weakest column.
        l2, squares = feature_part(self.objective.penalty.l2), point.gradient.square().sum(0)
        bound = (squares / with_bias(l2, l2.min())).sum()
        both = torch.stack([dot(point.gradient, self.direction).abs(), bound]) / 2
        decrement, bound = both.tolist()
        self.decrements[-1] = decrement

        scale, gap = max(point.value, point.loss, 1e-300), self.accuracy.gap
        relative, faithful = (
            [each / scale for each in self.decrements],
            self.preconditioner.faithful,
        )
        gain = (self.built["value"] - point.value) / scale
        close = stopping.looks_close(relative, self._age(), gain, faithful, self.accuracy)
        if close and self.pairs:  # a step that overshot leaves a pair that hides the way back
            plain = dot(point.gradient, self.preconditioner.solve(point.gradient)).item() / 2
            close = 5 * plain <= gap * scale
        proved = max(bound, 5 * decrement) <= gap * scale
        self.reached = close or proved or relative[-1] <= _EXACT
        polished = not self.accuracy.polish or stopping.is_polished(relative, faithful)
        self.converged = (self.reached and polished) or point.value == point.loss <= _SEPARATED

    def state_dict(self) -> dict[str, Any]:
        preconditioner = preconditioners.flattened(self.preconditioner)
        return super().state_dict() | {"preconditioner": preconditioner}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        self.preconditioner = preconditioners.rebuilt(state_dict["preconditioner"])
