"""How `fit` runs the full-batch solver under a Trainer: one step, on all the rows, each epoch."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch.optim import Optimizer

from torchlogit.core.model import LogisticRegression
from torchlogit.core.solvers.solver import Solver
from torchlogit.fitting.training.job import Job
from torchlogit.fitting.training.loaders import AllRows
from torchlogit.options.groups import TrainingOptions
from torchlogit.runtime.lanes import lanes
from torchlogit.runtime.ranks import Ranks


class FullBatch:
    def __init__(self, job: Job, model: LogisticRegression, options: TrainingOptions) -> None:
        with _cores(job):
            self.solver = job.solver(shortcuts=not options.patience)
        self.loader = AllRows(job.problem.rows)
        self.optimiser = _SolverSteps(self.solver, job, model)

    def end_epoch(self, ranks: Ranks) -> float:
        return self.solver.losses[-1]

    def finish(self, epochs: int) -> None:
        self.solver.finish(epochs)

    def state_dict(self) -> dict[str, Any]:
        # Kept apart from the optimiser's, which would cast every tensor to the model's dtype.
        return self.solver.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.solver.load_state_dict(state)


def _cores(job: Job) -> AbstractContextManager[None]:
    """Take the lanes up again, for between the steps the user's code has the threads."""
    return lanes(job.prepared.work if job.problem.rows.device.type == "cpu" else 0)


class _SolverSteps(Optimizer):
    """Takes the solver's next step, and puts the result in the model."""

    def __init__(self, solver: Solver, job: Job, model: LogisticRegression) -> None:
        super().__init__(model.parameters(), {"lr": 1.0})  # a Newton step is taken whole
        self.solver, self.job, self.model = solver, job, model

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        if closure is not None:  # Lightning always passes one
            closure()
        with torch.no_grad(), _cores(self.job):
            self.solver.step()
            self.model.assign(*self.job.problem.coefficients(self.solver.theta))
