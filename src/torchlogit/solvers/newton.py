"""The full-batch solver for smooth objectives: truncated Newton (Dembo and Steihaug, 1983).

Each step solves the Newton equations roughly, by preconditioned conjugate gradients, whose products
need no exponentials and only float32. A preconditioner that is the Hessian itself gives the step
directly.

A fit stops once its distance from the optimum is proved small by the duality gap, or estimated so
by Newton's decrement times a margin. The estimate counts only after a calm step, and from a
faithful preconditioner if one is affordable, or else a new one. `_is_met` is that rule;
`_is_solved` and `_goal` only foresee it, to end conjugate gradients at the right moment.
"""

import math
from contextlib import nullcontext
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from torchlogit.errors import ConvergenceError
from torchlogit.objective.coordinates import bias_part, feature_part, with_bias
from torchlogit.objective.objective import Objective, Point
from torchlogit.runtime.devices import rough_products
from torchlogit.solvers import distance, line_search, starts
from torchlogit.solvers.base import ROUGH, ROUNDING, Accuracy, Solver, stalled
from torchlogit.solvers.linear_algebra import Remainder, conjugate_gradients
from torchlogit.solvers.preconditioners import Preconditioner
from torchlogit.solvers.preconditioning import FAITHFUL_MARGIN, FAST, Preconditioning
from torchlogit.solvers.scalars import Scalar, inner, read

# Conjugate gradients leave a share of the squared residual that shrinks with the distance, which
# keeps Newton's fast convergence (Eisenstat and Walker, 1996).
_LOOSEST, _TIGHTEST = 0.2, 1e-4
_FORCING = 0.5  # times the square root of the distance
_MODEL_ERROR = 10  # times the square of a step's gain: about the distance that it must leave
_OVERSHOOT = 0.7  # of the distance that would just do, so that one more step is seldom needed
_FEWEST_ALLOWED, _MOST_ALLOWED = 10, 250  # products in one step

# Distances are relative to the objective.
_ROUGH_MARGIN = 1e5  # how much a preconditioner that is not faithful may understate one
_UNPROMISED_MARGIN = 5  # and how much one usually does
_IMPOSSIBLE = 1  # a borrowed preconditioner that promises more has missed some curvature
_FAR = 3e-3  # a step that promises this much is worth trying at other lengths
_NEAR = 1e-2  # from here on the duality gap is worth working out
_CALM = 0.05  # the `collapse` of a step whose quadratic model can be believed
_EXACT = 1e-26  # a distance that only an exact solution has
_ROUNDING_SHOWS = 1e-6  # float32 may keep a distance from falling below this, whatever is asked for
_SEPARATED = 1e-13  # with no penalty, a loss this low will fall for ever
_PATIENCE = 5  # steps near the optimum that do not halve the distance, before rounding is blamed
_FLOAT32_PIVOT = 1e-5  # a Hessian with a smaller one has directions that float32 cannot see
_LARGEST_COLLAPSE = 50  # exp of more might overflow, and no margin that wide is of any use

_STALE_TRIES, _FRESH_TRIES = 2, 40  # of the line search; a stale preconditioner is replaced instead
_ROUGH_EPOCHS = 15  # a problem that needs more may be too ill-conditioned for TF32
_START_EPOCHS = 60  # a smaller problem that needs more is given up


@dataclass
class Progress:
    decrement: float = math.inf  # Newton's: the distance, as the preconditioner sees it
    proof: float = math.inf  # the duality gap
    contraction: float = 0.0  # of the decrement, by the last step
    direct: bool = True  # whether the preconditioner alone gives good steps
    calm: bool = False  # whether the last step was
    best: float = math.inf  # decrement
    stuck: int = 0  # steps since that was halved


class Newton(Solver):
    def __init__(
        self, objective: Objective, start: Tensor, accuracy: Accuracy, *, shortcuts: bool = True
    ) -> None:
        assert objective.coordinates.as_stored
        super().__init__(objective, start, accuracy)
        self.shortcuts = shortcuts
        self.preconditioning = Preconditioning(objective)
        self.progress = Progress()
        self.descent = start  # the preconditioner's own step from the latest point

    @property
    def preconditioner(self) -> Preconditioner:
        assert self.preconditioning.current is not None
        return self.preconditioning.current

    def advance(self) -> Point:
        point = self.point or self._begin()
        while not self.converged:
            point = self._refreshed(point)
            fresh = self.preconditioning.record.fresh
            step, gain = self._direction(point)
            far = self.shortcuts and gain > _FAR * point.loss
            tries = _FRESH_TRIES if fresh else _STALE_TRIES
            if trial := line_search.search(self.objective, point, step, gain, tries, stretch=far):
                self._arrive(point, trial)
                return self._finished(trial)
            point = self._recover(point, fresh)
        return point

    def learn_from(self, other: Solver) -> None:
        assert isinstance(other, Newton)
        if other.objective.rows.dtype == self.objective.rows.dtype:
            self.preconditioning.borrow(other.preconditioning)

    def state_dict(self) -> dict[str, Any]:
        own = {"progress": asdict(self.progress), "kept": self.preconditioning.state_dict()}
        return super().state_dict() | own

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        assert self.point is not None
        self.preconditioning.load_state_dict(state["kept"])
        self._measure(self.point)
        self.progress = Progress(**state["progress"])

    # Starting

    def _begin(self) -> Point:
        if self.objective.family.relative:
            self.theta = self.theta - self.theta.mean(0)
        cold = not feature_part(self.theta).any()
        if cold and self.shortcuts and self.objective.sums_over_rows:
            self.theta = self._shortcut()
        point = self.objective.evaluate(self.theta)
        # In the gradient's layout, which for sparse rows is by columns.
        point = point._replace(theta=torch.empty_like(point.gradient).copy_(point.theta))
        kept = self.preconditioning
        if kept.record.borrowed:
            kept.record.value = point.value
            self._measure(point)
        if not self.progress.decrement <= _IMPOSSIBLE:
            point = self._build(point, max(kept.record.level, kept.first_level()))
        self._judge(point)
        return point

    def _shortcut(self) -> Tensor:
        """A better start than theta, from a smaller problem if there is one."""
        if size := starts.sample_size(self.objective):
            sample = Newton(self.objective.sample(bias_part(self.theta), size), self.theta, ROUGH)
            if point := sample._attempt():
                point = sample.objective.evaluate(point.theta + sample.descent)
                sample._build(point, len(sample.preconditioning.ladder) - 1)
                if sample.objective.rows.dtype == torch.float64:
                    self.widen()
                self.learn_from(sample)
                return point.theta
        elif span := starts.Span.of(self.objective):
            start = with_bias(self.theta[:, : span.objective.rows.width], bias_part(self.theta))
            few = Newton(span.objective, start, self.accuracy)
            if point := few._attempt():
                return span.expand(point.theta)
        return self.theta

    def _attempt(self) -> Point | None:
        """The optimum, if there is one and it comes easily."""
        try:
            self.run(_START_EPOCHS)
        except ConvergenceError:
            return None
        return None if self.point is None or _is_separated(self.point) else self.point

    # One step

    def _refreshed(self, point: Point) -> Point:
        """With float64 products or a new preconditioner, if either is due."""
        kept, progress = self.preconditioning, self.progress
        polishing = self.accuracy.polish and progress.decrement <= self.accuracy.gap
        if (polishing or progress.stuck >= _PATIENCE) and self.widen():
            return self._widened(point, rebuild=not polishing)
        level = self._level_to_vouch()
        if level is None:
            level = kept.due(point, progress.contraction)
        return point if level is None else self._build(point, level)

    def _level_to_vouch(self) -> int | None:
        """Where to build, if the fit seems done but this preconditioner cannot vouch for that."""
        kept, progress, gap = self.preconditioning, self.progress, self.accuracy.gap
        margin = kept.record.margin
        vouches = margin is not None and margin <= _ROUGH_MARGIN
        if vouches or not self.accuracy.promised or progress.proof <= gap:
            return None
        if progress.decrement * self._margin(FAITHFUL_MARGIN) > gap:
            return None
        if (faithful := kept.faithful_level()) is not None:
            return faithful
        # An old one may remember the huge curvature of an outlier that has since been fitted.
        seems_done = progress.decrement * self._margin() <= gap
        return kept.record.level if seems_done and not kept.record.fresh else None

    def _direction(self, point: Point) -> tuple[Tensor, float]:
        """The step, and how much it promises to lower the objective."""
        kept, progress = self.preconditioning, self.progress
        if self._is_direct():
            kept.charge(1)
            return self.descent, progress.decrement * _scale(point)
        allowed = min(_MOST_ALLOWED, max(_FEWEST_ALLOWED, kept.products_to_next_level()))

        def enough(left: Remainder) -> bool:
            return left.products >= allowed or self._is_solved(point, left)

        times = partial(self.objective.hessian_product, point)
        target = point.gradient.to(self.objective.rows.dtype).neg()
        precondition = self.preconditioner.solve
        # A rough step is only a slower one, since the gradient where it lands is exact.
        with rough_products() if len(self.losses) < _ROUGH_EPOCHS else nullcontext():
            solved = conjugate_gradients(times, precondition, target, enough, self.descent)
        kept.charge(1 + solved.products)
        return solved.solution, solved.gain

    def _is_solved(self, point: Point, left: Remainder) -> bool:
        """Whether conjugate gradients may end: the step will finish the fit, or is good enough."""
        gap = _OVERSHOOT * self.accuracy.gap
        decrement = left.share * self.progress.decrement
        # What the quadratic model gets wrong will be left however well it is solved.
        gain = left.gain / _scale(point)
        forcing = min(_LOOSEST, max(_TIGHTEST, _FORCING * math.sqrt(gain)))
        could_finish = _MODEL_ERROR * gain**2 <= self._goal()
        if not could_finish:
            return left.share <= forcing
        if left.share <= _TIGHTEST**2:
            return True
        if self.accuracy.polish and self.objective.rows.dtype == torch.float64:
            return decrement <= _OVERSHOOT * self.accuracy.polish and left.share <= _LOOSEST
        if decrement > gap or left.share > _LOOSEST:
            return False
        if decrement * self._margin() <= gap:
            return True
        (proof,) = read(distance.duality_gap(self.objective, left.residual, self.preconditioner))
        return proof / _scale(point) <= gap

    def _arrive(self, before: Point, point: Point) -> None:
        record, progress = self.preconditioning.record, self.progress
        previous = progress.decrement
        self._measure(point)
        progress.contraction = progress.decrement / previous
        progress.direct = progress.direct and progress.contraction <= FAST
        near = progress.decrement <= max(self.accuracy.gap, _ROUNDING_SHOWS)
        halved = progress.decrement <= progress.best / 2 or not near
        progress.best = progress.decrement if halved else progress.best
        progress.stuck = 0 if halved else progress.stuck + 1

        needs_estimate = self.accuracy.promised and progress.proof > self.accuracy.gap
        close = progress.decrement * self._margin() <= self.accuracy.gap
        if needs_estimate and (record.faithful or close):
            collapse = min(_LARGEST_COLLAPSE, distance.collapse(self.objective, before, point))
            progress.calm = collapse <= _CALM
            record.margin = record.margin and record.margin * math.exp(collapse)
        self._judge(point)

    def _finished(self, point: Point) -> Point:
        """A polished fit takes a last direct step unchecked, as it changes only the last digits."""
        if (
            self.converged
            and self.accuracy.polish
            and self._is_direct()
            and not _is_separated(point)
        ):
            return point._replace(theta=point.theta + self.descent)
        return point

    def _is_direct(self) -> bool:
        return self.preconditioning.record.faithful and self.progress.direct

    def _recover(self, point: Point, fresh: bool) -> Point:
        """No length of the step helped. Try what is left, in the order of its cost."""
        kept = self.preconditioning
        if self.widen():
            return self._widened(point, rebuild=True)
        if not fresh:
            return self._build(point, kept.record.level)
        if self._is_met() or self.progress.decrement <= ROUNDING:
            self.converged = True
            return point
        if kept.record.level + 1 < len(kept.ladder):
            return self._build(point, kept.record.level + 1)
        raise stalled()

    def _widened(self, point: Point, *, rebuild: bool) -> Point:
        point = self.objective.evaluate(point.theta)
        self.progress.stuck, self.progress.best = 0, math.inf
        if rebuild:
            return self._build(point, self.preconditioning.record.level)
        self.preconditioning.current = self.preconditioner.cast(torch.float64)
        self._measure(point)
        return point

    def _build(self, point: Point, level: int) -> Point:
        kept = self.preconditioning
        coarse = kept.build(self.objective, point, level).pivot < _FLOAT32_PIVOT
        if coarse and kept.record.faithful and self.widen():
            return self._widened(point, rebuild=True)
        self.progress.direct, self.progress.calm = True, False
        self._measure(point)
        return point

    # Stopping

    def _measure(self, point: Point) -> None:
        gradient = point.gradient.to(self.objective.rows.dtype)
        self.descent = self.preconditioner.solve(gradient).neg_()
        progress = self.progress
        decrement = inner(gradient, self.descent) / -2 / _scale(point)
        proof: Scalar = math.inf
        if isinstance(decrement, Tensor) or decrement <= _NEAR:  # a GPU cannot tell without a wait
            gap = distance.duality_gap(self.objective, point.gradient, self.preconditioner)
            proof = gap / _scale(point)
        decrement, progress.proof = read(decrement, proof)
        progress.decrement = abs(decrement)  # rounding can give it either sign near zero
        if not progress.decrement <= _NEAR:
            progress.proof = math.inf

    def _judge(self, point: Point) -> None:
        progress, polish = self.progress, self.accuracy.polish
        if polish and self._is_direct() and progress.contraction:
            polish /= max(progress.contraction, FAST**2)  # the last step will do the rest
        rounded = progress.stuck >= _PATIENCE and self.objective.rows.dtype == torch.float64
        done = self._is_met() and (polish is None or progress.decrement <= polish or rounded)
        exact = progress.decrement <= (ROUNDING if rounded else _EXACT)
        self.converged = done or exact or _is_separated(point)

    def _is_met(self) -> bool:
        """Whether the gap asked for is proved, or else estimated in a way that can be believed."""
        kept, progress, gap = self.preconditioning, self.progress, self.accuracy.gap
        if progress.proof <= gap:
            return True
        just_built = kept.record.steps <= 1 and not kept.record.borrowed
        best_there_is = kept.record.faithful or (just_built and kept.faithful_level() is None)
        believed = not self.accuracy.promised or (progress.calm and best_there_is)
        return believed and progress.decrement * self._margin() <= gap

    def _margin(self, faithful: float | None = None) -> float:
        """How many times the decrement the distance may be."""
        margin = self.preconditioning.record.margin
        if not self.accuracy.promised:
            return _UNPROMISED_MARGIN
        return _ROUGH_MARGIN if margin is None else faithful or max(FAITHFUL_MARGIN, margin)

    def _goal(self) -> float:
        """The decrement at which the fit will probably be done."""
        progress = self.progress
        margin = min(_ROUGH_MARGIN, self._margin(), progress.proof / progress.decrement)
        goal = self.accuracy.gap / max(1, margin)
        if self.accuracy.polish and self.objective.rows.dtype == torch.float64:
            goal = min(goal, self.accuracy.polish)
        return goal


def _scale(point: Point) -> float:
    """What distances are relative to. Firth's objective can be below the loss, or negative."""
    return max(point.value, point.loss, torch.finfo(torch.float64).tiny)


def _is_separated(point: Point) -> bool:
    return point.value == point.loss <= _SEPARATED
