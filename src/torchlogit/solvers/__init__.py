"""Ways to minimise an objective. They are plain Python, and know nothing of Lightning."""

from torch import Tensor

from torchlogit.objective.objective import Objective
from torchlogit.objective.problem import Problem
from torchlogit.solvers.base import EXACT, PROMISED, Accuracy, Solver
from torchlogit.solvers.proximal import ProximalNewton
from torchlogit.solvers.quasi_newton import QuasiNewton

__all__ = ["Accuracy", "Solver", "accuracy_of", "make_solver"]


def make_solver(objective: Objective, start: Tensor, accuracy: Accuracy) -> Solver:
    method = ProximalNewton if objective.penalty.has_l1 else QuasiNewton
    return method(objective, start, accuracy)


def accuracy_of(problem: Problem) -> Accuracy:
    return EXACT if problem.precision.polish else PROMISED
