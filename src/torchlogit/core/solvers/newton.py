"""Directions for a smooth objective: truncated Newton (Dembo and Steihaug, 1983).

Each step solves the Newton equations roughly, by preconditioned conjugate gradients, whose products
need no exponentials and only float32. The whole Hessian gives the step directly, for as long as its
steps are fast. A better preconditioner is bought once it is likely to save what it costs.
"""

import math
from contextlib import nullcontext
from dataclasses import dataclass, field, fields, replace
from functools import partial
from typing import Any

from torch import Tensor

from torchlogit.core.objective.coordinates import feature_part, with_bias
from torchlogit.core.objective.objective import Objective, Point
from torchlogit.core.objective.precision import StoppingRule
from torchlogit.core.solvers import blocks, duality, plans, preconditioners
from torchlogit.core.solvers.blocks import Blocks
from torchlogit.core.solvers.line_search import Step
from torchlogit.core.solvers.linear_algebra import Iterate, Operator, conjugate_gradients, forcing
from torchlogit.core.solvers.plans import CHEAP, Plan
from torchlogit.core.solvers.preconditioners import Preconditioner
from torchlogit.limits import TOLERANCE
from torchlogit.runtime.devices import rough_products
from torchlogit.runtime.vectors import inner, read

_SAVED = 0.4  # the share of the products to come that a new preconditioner is expected to save
_FAST = 0.02  # the share of the distance that a step leaves if its Hessian is nearly right
_MOVED = 0.2  # a fall of the objective, after which the curvature has changed
_BLOCKED = 0.1  # a step that must be cut to this length has run into rows that it could not see
_MENDED_EARLY = 3  # times sooner than products would repay it, as fresh blocks also step better
_FIRST_DAMPING = 200  # as a ridge on standardised columns, for the summed loss
_DAMPING_DECAY = 3  # for each whole step, and twice for one that was stretched or gained little
_STEP_PRODUCTS = 1000  # the most in one step, even with nothing better to be had


@dataclass
class Newton:
    plan: Plan = plans.DIAGONAL
    preconditioner: Preconditioner | None = None
    blocks: Blocks | None = None  # that the preconditioner was made from, kept to be mended
    ridge: Tensor | None = None  # that the preconditioner has
    staleness: float = 0  # of the preconditioner: 0 where it was made, and 1 once it is due again
    products: int = 0  # in the last step, if the preconditioner is still of the same kind
    fallen: float = 0  # the objective's relative fall since the preconditioner was made
    decrement: float = math.inf  # Newton's: the relative distance, as the preconditioner sees it
    contraction: float = 0  # the share of the decrement that the last step left
    damping: float = 0  # a ridge that shortens early steps (Levenberg, 1944; Marquardt, 1963)
    # These two follow from the others, and are not saved.
    _descent: Tensor | None = field(default=None, repr=False)  # the preconditioner's own step
    _ladder: list[Plan] = field(default_factory=list, repr=False)

    @property
    def too_coarse(self) -> bool:
        return self.preconditioner is not None and not self.preconditioner.sound

    def carried(self, objective: Objective) -> "Newton":
        """Return a direction for the same rows under another weight decay. It takes this one over.

        The curvature changes little along a path, so the preconditioner only needs the new ridge.
        """
        known, ridge = self.preconditioner, objective.penalty.l2
        if known is None or self.ridge is None or known.scale.dtype != objective.rows.dtype:
            return Newton()
        if self.plan.kind == "blocks":  # which take it on when they are next mended
            ridge = self.ridge
        else:
            known = known.with_more_ridge(ridge - self.ridge)
        return replace(self, preconditioner=known, ridge=ridge, contraction=0, damping=0)

    def begin(self, objective: Objective, point: Point) -> float:
        self._ladder, known = plans.ladder(objective), self.preconditioner
        if known is not None and known.scale.dtype == objective.rows.dtype:
            self._measure(objective, point)
            if self.decrement <= 1:  # one that promises more has missed some curvature
                return self.decrement
        self.blocks = None
        affordable = [plan for plan in self._ladder if plan.cost <= max(CHEAP, self.plan.cost)]
        cold = known is None and not feature_part(point.theta).any()
        if cold and len(point.theta) > 1 and affordable[-1].kind != "whole":
            if objective.rows.dense:  # and no more than the curvature that each output has
                self.damping = min(_FIRST_DAMPING / objective.rows.count, 1 / len(point.theta))
            # With no weights yet all rows have the same curvature, which the first step changes.
            affordable = [plan for plan in affordable if plan.kind != "blocks"]
        self._refresh(objective, point, affordable[-1])
        return self.decrement

    def propose(self, objective: Objective, point: Point, accuracy: StoppingRule) -> Step:
        if self._descent is None:  # as after resuming
            self._ladder = plans.ladder(objective)
            self._measure(objective, point)
        gap = 0.0
        # A fit that goes on to the last digits will have its proof before it gets there.
        near = self.decrement < _FAST or (accuracy.proved and accuracy.gap > TOLERANCE)
        if near and accuracy.estimate > accuracy.gap**2:
            gap = duality.rough_gap(objective, point, point.gradient)
        if plan := self._due(self._goal(accuracy, gap)):
            self._refresh(objective, point, plan)
        assert self._descent is not None
        own = Step(self._descent, self.decrement * point.scale)
        return own if self._is_direct() else self._solve(objective, point, accuracy, gap) or own

    def arrive(self, objective: Objective, before: Point, point: Point, length: float) -> float:
        fall = max(0, before.value - point.value) / point.scale
        self.fallen += fall
        self.staleness += (self.products + 1) / self._price(fall)
        if self.plan.kind in ("diagonal", "whole"):  # the others cost too much to renew so soon
            self.staleness += fall / _MOVED
        if length < 1:  # the step flung some rows, whose curvature is now quite different
            self.staleness += 1
        else:
            held_back = length > 1 or fall < _FAST**2
            self.damping /= _DAMPING_DECAY**2 if held_back else _DAMPING_DECAY
        # Nearer the optimum than the usual tolerance, it is rounding that cuts a step short.
        if length < _BLOCKED and self.decrement > TOLERANCE:
            self._damp(objective, before, point.theta - before.theta)
        if not length:  # which may be the fault of blocks that have lost their digits
            self.blocks = None
        previous = self.decrement
        self._measure(objective, point)
        self.contraction = self.decrement / previous if previous else 1
        return self.decrement

    def state_dict(self) -> dict[str, Any]:
        state = {each.name: getattr(self, each.name) for each in fields(self) if each.repr}
        parts = {name: state[name] and vars(state[name]) for name in ("preconditioner", "blocks")}
        return state | parts | {"plan": tuple(self.plan)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _descent=None)
        self.plan = Plan(*state["plan"])
        self.preconditioner = Preconditioner(**state["preconditioner"])
        self.blocks = state["blocks"] and Blocks(**state["blocks"])

    def _damp(self, objective: Objective, before: Point, taken: Tensor) -> None:
        """Raise the damping until a step like the last would no longer count as blocked."""
        fall, size = read(inner(before.gradient, taken), inner(taken * objective.variances, taken))
        if fall < 0 < size:
            self.damping = max(self.damping, min(1, _BLOCKED * -fall / size))
        else:  # no length helped
            self.damping = max(
                _DAMPING_DECAY**4 * self.damping, before.scale * self.decrement / 100
            )

    def _is_direct(self) -> bool:
        return self.plan.kind == "whole" and not self.products and self.contraction <= _FAST

    def _price(self, fall: float) -> float:
        """Return the products that a preconditioner should serve, before it is worth renewing."""
        if self.blocks:  # the share of the rows to mend is about twice the root of the fall
            cost = self.plan.upkeep + 2 * fall**0.5 * self.plan.cost
            return min(self.plan.cost, cost) / _MENDED_EARLY
        return self.plan.upkeep

    def _goal(self, accuracy: StoppingRule, gap: float) -> float:
        """Return the decrement at which the fit will probably be done, given its rough `gap`."""
        goal = accuracy.estimate
        if gap:
            goal = min(goal, accuracy.gap * self.decrement / gap)
        return goal if goal < self.decrement else _FAST * self.decrement  # as a proof has failed

    def _due(self, goal: float) -> Plan | None:
        """Return the plan to make a new preconditioner by, if one would pay."""
        if not (self.staleness and goal):
            return None
        steps = math.log(self.decrement / goal) / max(1, -math.log(self.contraction or 1))
        saving = _SAVED * steps * (self.products + 1)
        worth = [p for p in self._ladder if p.rank >= self.plan.rank and p.cost <= saving]
        if self._is_direct():
            return worth[-1] if worth else None
        if better := [plan for plan in worth if plan.rank > self.plan.rank]:
            return better[-1] if better[-1].cost <= CHEAP else better[0]
        nearly_done = (
            self.plan.rank and saving < self._price(self.fallen) / 2 and self.contraction < 1
        )
        if nearly_done or self.staleness < 1:
            return None
        return [plan for plan in self._ladder if plan.rank <= self.plan.rank][-1]

    def _refresh(self, objective: Objective, point: Point, plan: Plan) -> None:
        ridge = objective.penalty.l2
        if self.damping:
            ridge = ridge + self.damping * objective.variances
        self.ridge, self.preconditioner = ridge, None  # which frees its memory first
        if plan.kind != "whole":
            ridge = ridge + objective.spacing_curvature(point)
        if not (plan == self.plan and self.blocks and self.blocks.is_mendable(objective, ridge)):
            self.blocks = None
        if plan.kind == "diagonal":
            self.preconditioner = preconditioners.diagonal(objective, point, ridge)
        elif plan.kind == "rotated":
            shared = blocks.shared(objective, point, ridge, plan.rows)
            self.preconditioner = preconditioners.rotated(objective, point, ridge, shared)
        elif plan.kind == "blocks":
            self.blocks = self.blocks or Blocks.empty(objective, point, len(point.theta))
            self.blocks.mend(objective, point, ridge, plan.rows)
            self.preconditioner = self.blocks.factored(objective, ridge)
        else:  # its own step is taken only if it is exact
            with rough_products() if plan.cost > CHEAP else nullcontext():
                self.preconditioner = preconditioners.whole(objective, point, ridge, plan.rows)
            self.products, self.contraction = 0, float(plan.rows < objective.rows.count)
        self.plan, self.staleness, self.fallen = plan, 0, 0
        self._measure(objective, point)

    def _measure(self, objective: Objective, point: Point) -> None:
        assert self.preconditioner is not None
        gradient = point.gradient.to(objective.rows.dtype)
        self._descent = self.preconditioner.solve(objective.family, gradient).neg_()
        (product,) = read(inner(gradient, self._descent))
        self.decrement = abs(product) / 2 / point.scale  # rounding can give it either sign

    def _damped(self, objective: Objective, point: Point) -> Operator:
        """Return the product with the Hessian and the damping.

        What is damped of the bias is the logit at the columns' means, as the preconditioner has it.
        """
        times = partial(objective.hessian_product, point)
        if not self.damping:
            return times
        ridge = with_bias(feature_part(objective.variances), 0.0).to(objective.rows.dtype)
        mean = with_bias(feature_part(objective.means), 1.0).to(ridge)
        mean *= objective.coordinates.intercept

        def damped(direction: Tensor) -> Tensor:
            product = times(direction).addcmul_(ridge, direction, value=self.damping)
            return product.addr_(direction @ mean, mean, alpha=self.damping)

        return damped

    def _solve(
        self, objective: Objective, point: Point, accuracy: StoppingRule, gap: float
    ) -> Step | None:
        """Return the step that conjugate gradients find, unless rounding defeats them."""
        assert self.preconditioner is not None
        dtype, goal = objective.rows.dtype, self._goal(accuracy, gap)
        times = self._damped(objective, point)
        better = [plan.cost for plan in self._ladder if plan.rank > self.plan.rank]
        if self.staleness and self.plan.rank:  # so is a new one of the same kind
            better.append(2 * self._price(0))
        allowed = max(CHEAP, min([_STEP_PRODUCTS, *better]))
        gain = 0.0  # relative to the objective

        def enough(iterate: Iterate) -> bool:
            nonlocal gain
            share, gain = read(iterate.share, iterate.gain / point.scale)
            if iterate.products >= allowed or share <= forcing(0) ** 2:
                return True
            # The quadratic model's own error is some ten times the square of its gain. While that
            # is over the goal, another step is needed however well this one is solved.
            if 10 * gain**2 > goal:
                # If the last step fell far short of its model, exactness would be wasted.
                return share <= max(forcing(gain), forcing(1) * min(1, self.contraction))
            left = 2 * share * self.decrement  # with a margin, to spare one more step
            if share > forcing(1) or left > accuracy.estimate:
                return False
            if left <= goal or gap <= accuracy.gap:
                return left <= goal
            return 2 * duality.rough_gap(objective, point, iterate.residual) <= accuracy.gap

        precondition = partial(self.preconditioner.solve, objective.family)
        target = -point.gradient.to(dtype)
        # A rough step is only a slower one, since the gradient where it lands is exact.
        with rough_products():
            solved = conjugate_gradients(
                times, precondition, target, enough, self._descent, burst=plans.burst(objective)
            )
        self.products = solved.products
        return Step(solved.solution, gain * point.scale) if gain > 0 else None
