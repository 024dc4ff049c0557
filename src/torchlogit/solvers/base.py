"""What the full-batch solvers have in common."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torchlogit import limits
from torchlogit.errors import ConvergenceError
from torchlogit.objective.objective import Objective, Point

#: The relative change in an objective that rounding alone can cause, by the dtype of its products.
NOISE = {torch.float32: 1e-5, torch.float64: 1e-11}
ROUNDING = 1e-14  # a relative distance that rounding may keep float64 from closing
SUFFICIENT = 1e-4  # Armijo's constant: the share of its promised gain that a step must make


@dataclass(frozen=True)
class Accuracy:
    """Distances from the optimal objective, relative to it."""

    gap: float
    promised: bool = True  # whether `gap` must surely be met, or only probably
    polish: float | None = None  # having met it, go on in float64 to about this


ROUGH = Accuracy(1e-2, promised=False)  # a starting point
SEARCH = Accuracy(1e-4, promised=False)  # a candidate on a path
PROMISED = Accuracy(1e-6)
CLOSE = Accuracy(1e-9)  # so that any direction that separates the classes has gone flat
FINE = Accuracy(1e-6, polish=1e-14)  # coefficients good to about 1e-6
EXACT = Accuracy(1e-6, polish=1e-21)


class Solver:
    """Minimises an objective, one `step` for each epoch."""

    def __init__(self, objective: Objective, start: Tensor, accuracy: Accuracy) -> None:
        self.objective, self.accuracy = objective, accuracy
        self.theta = start * objective.coordinates.free
        self.point: Point | None = None  # at theta, once it has been evaluated
        self.losses: list[float] = []  # mean log loss after each epoch
        self.converged = False

    def advance(self) -> Point:
        """Do one epoch's work, and return the point reached."""
        raise NotImplementedError

    def learn_from(self, other: "Solver") -> None:
        """Borrow from a finished solver of the same kind, on nearly the same problem."""

    @torch.inference_mode()  # which takes a quarter off the cost of each small operation
    def step(self) -> None:
        self.point = self.advance()
        self.theta = self.point.theta
        self.losses.append(self.point.loss)

    def run(self, epochs: int = limits.EPOCHS) -> Tensor:
        """Step until the optimum is reached."""
        while not self.converged and len(self.losses) < epochs:
            self.step()
        self.finish(epochs)
        return self.theta

    def finish(self, epochs: int) -> None:
        """Raise unless the result, after all the allowed epochs, can be trusted."""
        if not self.converged:
            raise ConvergenceError(
                f"The fit had not reached the optimum after {epochs:,} epochs. Raise max_epochs, "
                "or weight_decay if the classes are almost separable. To stop short on purpose, "
                "use early_stopping."
            )

    def widen(self) -> bool:
        """Move the products from float32 to float64. False if they already were."""
        narrow = self.objective.rows.dtype != torch.float64
        self.objective = self.objective.in_float64()
        return narrow

    def state_dict(self) -> dict[str, Any]:
        """Tensors and plain values, from which a new solver takes exactly the same steps."""
        wide = self.objective.rows.dtype == torch.float64
        return {"theta": self.theta, "losses": self.losses, "done": self.converged, "wide": wide}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.theta, self.losses, self.converged = state["theta"], state["losses"], state["done"]
        if state["wide"]:
            self.widen()
        self.point = self.objective.evaluate(self.theta)


def stalled() -> ConvergenceError:
    return ConvergenceError(
        "The fit stopped making progress short of the optimum, even in float64. Some columns may "
        "be almost collinear or hold extreme outliers: remove them, or raise weight_decay."
    )
