"""What every solver has in common."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torchlogit import limits
from torchlogit.errors import ConvergenceError
from torchlogit.objective.objective import Objective, Point


@dataclass(frozen=True)
class Accuracy:
    gap: float  # allowed distance from the optimal objective, relative to it
    polish: bool = False  # having got there, go on while float64 allows


ROUGH = Accuracy(1e-2)  # a starting point
SEARCH = Accuracy(1e-4)  # a candidate on a path
PROMISED = Accuracy(1e-6)
EXACT = Accuracy(1e-6, polish=True)


class Solver:
    """Minimises an objective, one `step` for each epoch."""

    #: The attributes that a checkpoint must hold: tensors, plain values and containers of them.
    resumable: tuple[str, ...] = ()

    def __init__(self, objective: Objective, start: Tensor) -> None:
        self.objective = objective
        self.theta = start * objective.coordinates.free
        self.losses: list[float] = []  # mean log loss after each epoch
        self.converged = False

    def advance(self) -> Point:
        """Do one epoch's work, and return the point reached."""
        raise NotImplementedError

    def learn_from(self, other: "Solver") -> None:
        """Borrow from a finished solver of the same kind, on nearly the same problem."""

    def step(self) -> None:
        point = self.advance()
        self.theta = point.theta
        self.losses.append(point.loss)

    def run(self, epochs: int = limits.EPOCHS) -> Tensor:
        """Step until the optimum is reached."""
        for _ in range(epochs):
            self.step()
            if self.converged:
                break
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

    def state_dict(self) -> dict[str, Any]:
        state = {name: getattr(self, name) for name in ("losses", "converged", *self.resumable)}
        plain = {key: tuple(v) if isinstance(v, Point) else v for key, v in state.items()}
        wide = self.objective.rows.dtype == torch.float64
        return {**plain, "theta": self.theta.clone(), "float64": wide}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        for name in ("losses", "converged", *self.resumable):
            value = state_dict[name]
            setattr(self, name, Point(*value) if name == "point" and value else value)
        self.theta = state_dict["theta"]
        if state_dict["float64"]:
            self.objective = self.objective.in_float64()

    def widen(self) -> bool:
        """Move the products from float32 to float64. False if they already were."""
        narrow = self.objective.rows.dtype != torch.float64
        self.objective = self.objective.in_float64()
        return narrow


def stalled() -> ConvergenceError:
    return ConvergenceError(
        "The fit stopped making progress short of the optimum, even in float64. Some columns may "
        "be almost collinear or hold extreme outliers: remove them, or raise weight_decay."
    )


def noise(objective: Objective) -> float:
    """The relative change in the objective that rounding alone can cause."""
    return 1e-11 if objective.rows.dtype == torch.float64 else 1e-5


def dot(a: Tensor, b: Tensor) -> Tensor:
    return torch.dot(a.reshape(-1), b.reshape(-1))
