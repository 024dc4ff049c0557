"""Keeping a preconditioner that is worth its cost.

A better one is bought once the products spent without it would have paid for it. So an easy problem
never builds a Hessian, and a small or hard one ends up with Newton's method itself.
"""

import math
from dataclasses import asdict, dataclass
from typing import Any

from torchlogit.objective.coordinates import feature_part
from torchlogit.objective.objective import Objective, Point
from torchlogit.solvers import plans, preconditioners
from torchlogit.solvers.preconditioners import Preconditioner

FAITHFUL_MARGIN = 10  # the least: rounding and a ridge can overstate some curvature this much
FAST = 0.02  # a step that leaves this share of the distance needs no better preconditioner

# Work is counted in products.
_CHEAP = 14  # the most that the first one may cost
_NEGLIGIBLE = 4  # what conjugate gradients would spend on one step with a stale Hessian
_UPGRADE_SHARE = 0.4  # of the work done with blocks, that better ones may cost
_PROOF_SHARE = 5  # times all the work so far, that may be spent to be sure of the optimum
_MOVED = 0.2  # a fall of the objective, after which the curvature has changed


@dataclass
class Record:
    level: int = 0  # on the ladder of plans
    value: float = math.inf  # the objective where the preconditioner was built
    steps: int = 0  # since then
    work: float = 0.0  # since then
    level_work: float = 0.0  # since its level was reached
    total_work: float = 0.0
    margin: float | None = None  # the most that it may overstate any curvature; None if unknown
    borrowed: bool = False  # from other rows, which may lack a column that these have

    @property
    def fresh(self) -> bool:
        """Whether building it again would give the same."""
        return self.steps == 0 and not self.borrowed

    @property
    def faithful(self) -> bool:
        return self.margin is not None


class Preconditioning:
    def __init__(self, objective: Objective) -> None:
        self.ladder = plans.ladder(objective)
        self.product_cost = plans.product_cost(objective)
        self.count = objective.rows.count
        self.current: Preconditioner | None = None
        self.record = Record()

    def build(self, objective: Objective, point: Point, level: int) -> Preconditioner:
        plan, record = self.ladder[level], self.record
        record.value = point.value
        several_blocks = plan.kind == "blocks" and len(point.theta) > 1
        if several_blocks and not record.total_work and not feature_part(point.theta).any():
            # With no weights yet, the outputs' curvatures differ only in scale.
            plan, record.value = plan._replace(kind="shared", faithful=False), math.inf
        self.current = None  # free its memory first
        self.current = preconditioners.build(objective, point, plan)
        if level != record.level:
            record.level, record.level_work = level, 0.0
        record.work, record.steps, record.margin = 0.0, 0, self._margin(plan)
        record.borrowed = False
        return self.current

    def borrow(self, other: "Preconditioning") -> None:
        """From a solver of some of the same rows."""
        theirs = other.ladder[other.record.level]
        alike = [at for at, plan in enumerate(self.ladder) if plan.kind == theirs.kind]
        self.current, self.record.level = other.current, min(alike, default=0)
        self.record.margin = other.record.margin and self._margin(theirs)
        self.record.borrowed = True

    def charge(self, products: float) -> None:
        """Count a step."""
        record = self.record
        record.steps += 1
        record.work += products
        record.level_work += products
        record.total_work += products

    def due(self, point: Point, contraction: float) -> int | None:
        """The level to build at now, if any. The last step left `contraction` of the distance."""
        record = self.record
        level = max(record.level, self._affordable(self._upgrade_budget()))
        moved = record.value - point.value > _MOVED * point.loss
        if not record.steps:
            return None
        if not record.faithful:
            return level if moved or level > record.level else None
        paid_for = self._cost(level) <= max(_NEGLIGIBLE, record.work)
        return level if contraction > FAST and (moved or paid_for) else None

    def first_level(self) -> int:
        return self._affordable(_CHEAP)

    def faithful_level(self) -> int | None:
        """The first whose estimate of the distance is sound, unless it costs far too much."""
        budget = _PROOF_SHARE * max(_CHEAP, self.record.total_work)
        levels = range(self.record.level, len(self.ladder))
        return next(
            (at for at in levels if self.ladder[at].faithful and self._cost(at) <= budget), None
        )

    def products_to_next_level(self) -> float:
        level = self.record.level + 1
        if level == len(self.ladder):
            return math.inf
        share = _UPGRADE_SHARE if self.record.level else 1
        return self._cost(level) / share - self.record.level_work

    def state_dict(self) -> dict[str, Any]:
        return {"record": asdict(self.record), "current": self.current and vars(self.current)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.record, self.current = Record(**state["record"]), Preconditioner(**state["current"])
        # With less free memory on a GPU than before, the ladder is shorter.
        self.record.level = min(self.record.level, len(self.ladder) - 1)

    def _upgrade_budget(self) -> float:
        return self.record.level_work * (_UPGRADE_SHARE if self.record.level else 1)

    def _cost(self, level: int) -> float:
        return self.ladder[level].cost / self.product_cost

    def _affordable(self, products: float) -> int:
        return max(at for at in range(len(self.ladder)) if at == 0 or self._cost(at) <= products)

    def _margin(self, plan: plans.Plan) -> float | None:
        """A row that a sample holds stands in for all those that it does not."""
        return self.count / plan.rows if plan.faithful else None
