"""Ways to minimise an objective."""

from torch import Tensor

from torchlogit.objective.objective import Objective
from torchlogit.options.groups import Options
from torchlogit.solvers.base import Accuracy, Solver
from torchlogit.solvers.minibatch import Minibatch
from torchlogit.solvers.proximal import ProximalNewton
from torchlogit.solvers.quasi_newton import QuasiNewton

__all__ = ["Accuracy", "Solver", "make_solver"]


def make_solver(
    objective: Objective, start: Tensor, accuracy: Accuracy, options: Options
) -> Solver:
    if options.minibatch:
        return Minibatch(objective, start, options)
    method = ProximalNewton if objective.penalty.has_l1 else QuasiNewton
    return method(objective, start, accuracy)
