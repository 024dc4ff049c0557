"""Ways to minimise an objective. They are plain Python, and know nothing of Lightning."""

from torch import Tensor

from torchlogit.objective.objective import Objective
from torchlogit.objective.problem import Problem
from torchlogit.solvers.base import CLOSE, EXACT, FINE, PROMISED, Accuracy, Solver
from torchlogit.solvers.newton import Newton
from torchlogit.solvers.proximal import ProximalNewton

__all__ = ["Accuracy", "Solver", "accuracy_of", "make_solver"]


def make_solver(
    objective: Objective, start: Tensor, accuracy: Accuracy, shortcuts: bool = True
) -> Solver:
    """With `shortcuts`, a cold start may first solve a smaller problem, and steps may be long."""
    if objective.penalty.has_l1:
        return ProximalNewton(objective, start, accuracy)
    return Newton(objective, start, accuracy, shortcuts=shortcuts)


def accuracy_of(problem: Problem) -> Accuracy:
    by_aim = {"promise": PROMISED, "existence": CLOSE, "coefficients": FINE, "digits": EXACT}
    return by_aim[problem.precision.aim]
