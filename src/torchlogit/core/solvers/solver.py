"""The full-batch solver: find a direction, search along it, and ask whether the fit is done."""

from collections.abc import Sequence
from functools import partial
from itertools import pairwise
from typing import Any, Protocol

import torch
from torch import Tensor

from torchlogit import limits
from torchlogit.core.objective.objective import Objective, Point
from torchlogit.core.objective.precision import StoppingRule
from torchlogit.core.solvers import line_search
from torchlogit.core.solvers.duality import duality_gap
from torchlogit.core.solvers.line_search import Step
from torchlogit.core.solvers.newton import Newton
from torchlogit.core.solvers.proximal import Proximal
from torchlogit.core.solvers.stopping import Status, decide
from torchlogit.errors import ConvergenceError
from torchlogit.runtime import progress

_ROUNDINGS = 8  # of the objective: a step that lowers it by less has not been seen to gain


class Direction(Protocol):
    """A way to find steps. It is told of every point that the fit reaches."""

    @property
    def too_coarse(self) -> bool:
        """Whether the Hessian has directions that the products' dtype cannot see."""

    def carried(self, objective: Objective) -> "Direction":
        """Return a direction for the same rows under another penalty, with what this has learnt."""

    def begin(self, objective: Objective, point: Point) -> float:
        """Estimate the relative distance from the optimum, at the start or in a new dtype."""

    def arrive(self, objective: Objective, before: Point, point: Point, length: float) -> float:
        """Estimate the same after a step, of which the line search took this `length`."""

    def propose(self, objective: Objective, point: Point, accuracy: StoppingRule) -> Step:
        """Return the next step from the point that was last arrived at."""

    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: dict[str, Any]) -> None: ...


class Solver:
    """Minimises an objective, one `step` for each epoch.

    Without `long_steps`, it takes no step longer than Newton's, as early stopping needs.
    """

    def __init__(
        self,
        objective: Objective,
        start: Tensor,
        accuracy: StoppingRule,
        *,
        long_steps: bool = True,
    ) -> None:
        self.objective, self.accuracy, self.long_steps = objective, accuracy, long_steps
        self.direction: Direction = Newton() if objective.penalty.smooth else Proximal()
        self.losses: list[float] = []  # the mean log loss after each epoch
        self.estimates: list[float] = []  # of the distance since the last gain; none before a step
        self.converged = False
        theta = objective.penalty.allowed(start * objective.coordinates.free)
        if objective.penalty.smooth:  # as the optimum is, and no step would make it so
            theta = objective.family.centre(theta)
        self.point = self._evaluate(theta)

    @property
    def theta(self) -> Tensor:
        return self.point.theta

    def run(self, epochs: int = limits.EPOCHS) -> Tensor:
        """Step until the optimum is reached, and return it."""
        while not self.converged and len(self.losses) < epochs:
            self.step()
        self.finish(epochs)
        return self.theta

    @torch.inference_mode()  # which takes a quarter off the cost of each small operation
    def step(self) -> None:
        if not self.estimates:
            self._judge(self.direction.begin(self.objective, self.point))
        if not self.converged:
            objective, before = self.objective, self.point
            step = self.direction.propose(objective, before, self.accuracy)
            self.point, length = line_search.search(objective, before, step, self.long_steps)
            estimate = self.direction.arrive(objective, before, self.point, length)
            fall = min(before.value - self.point.value, step.gain) / before.scale
            if (
                fall > _ROUNDINGS * torch.finfo(objective.rows.dtype).eps
                or estimate < self.estimates[0] / 2
            ):
                self.estimates = []
            self._judge(estimate)
        self.losses.append(self.point.loss)
        progress.report_distance(len(self.losses), self.estimates[-1], self.accuracy.estimate)

    def finish(self, epochs: int) -> None:
        """Raise unless the result, after all the allowed epochs, can be trusted."""
        if not self.converged:
            raise ConvergenceError(
                f"The fit had not reached the optimum after {epochs:,} epochs. Raise max_epochs, "
                "or weight_decay if the classes are almost separable. To stop short on purpose, "
                "use early_stopping or a looser tolerance."
            )

    def state_dict(self) -> dict[str, Any]:
        """Return tensors and plain values, from which a new solver takes exactly the same steps."""
        return {
            "theta": self.theta,
            # A long step's logits are its start's plus their change, which rounds differently.
            "logits": self.point.kept and [local.logits for local in self.point.kept],
            "losses": self.losses,
            "estimates": self.estimates,
            "converged": self.converged,
            "float64": self.objective.rows.dtype == torch.float64,
            "direction": self.direction.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.losses, self.estimates = list(state["losses"]), list(state["estimates"])
        self.converged, logits = state["converged"], state["logits"] or ()
        self.direction.load_state_dict(state["direction"])
        if state["float64"]:
            self.objective = self.objective.in_float64()
        rows = self.objective.rows
        same_rows = rows.ranks.size == 1 and [*map(len, logits)] == [*map(len, rows.chunks)]
        self.point = self._evaluate(state["theta"], logits if same_rows else None)

    @torch.inference_mode()
    def _evaluate(self, theta: Tensor, logits: Sequence[Tensor] | None = None) -> Point:
        point = self.objective.evaluate(theta, logits.__getitem__ if logits else None)
        # In the gradient's layout, which for sparse rows is by columns.
        return point._replace(theta=torch.empty_like(point.gradient).copy_(theta))

    def _judge(self, estimate: float) -> None:
        """Act on the verdict at the present point."""
        objective, point = self.objective, self.point
        self.estimates.append(estimate)
        status = Status(
            estimate=estimate,
            # One that doubles is progress too: an outlier is giving up the curvature that it hid.
            idle=sum(not later > 2 * earlier for earlier, later in pairwise(self.estimates)),
            epochs=len(self.losses),
            dtype=objective.rows.dtype,
            too_coarse=self.direction.too_coarse,
            separated=point.is_separated,
        )
        gap = partial(duality_gap, objective, point, self.accuracy, estimate)
        verdict = decide(self.accuracy, status, gap)
        if verdict == "failed":
            raise ConvergenceError(
                "The fit stopped making progress before it was shown to be at the optimum, even "
                "in float64. Some columns may be almost collinear or hold extreme outliers: "
                "remove them, or raise weight_decay."
            )
        self.converged = verdict == "done"
        if verdict == "needs float64":
            self.objective, self.estimates = objective.in_float64(), []
            self.point = self._evaluate(point.theta)
            self._judge(self.direction.begin(self.objective, self.point))
