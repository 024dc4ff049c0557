"""What is to be trained, and what comes back. Nothing here imports Lightning."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from torchlogit.core.families import Family
from torchlogit.core.matrix.chunk import Chunk
from torchlogit.core.matrix.rows import Rows
from torchlogit.core.objective.objective import Objective
from torchlogit.core.objective.penalty import Strengths
from torchlogit.core.objective.problem import Problem
from torchlogit.core.solvers.solver import Solver
from torchlogit.core.solvers.starts import solver_for
from torchlogit.data.features.protocol import Encoder
from torchlogit.fitting.training.loggers import Loggers


@dataclass(frozen=True)
class Prepared:
    """Training rows, encoded and measured, ready for any penalty."""

    encoder: Encoder
    problem: Problem
    work: float  # as `LabelledData` has it

    @property
    def family(self) -> Family:
        return self.problem.family

    def has_features_of(self, other: "Prepared") -> bool:
        alike = self.encoder == other.encoder or self.encoder.names == other.encoder.names
        return alike and self.problem.occupied.same_as(other.problem.occupied)


@dataclass(frozen=True)
class Validation:
    """Rows that score a model without training it. They have the encoder's extra columns."""

    rows: Rows
    encoder: Encoder
    family: Family
    units: np.ndarray | None = None  # by row id; None if each weight counts independent rows

    def loss(self, weight: Tensor, bias: Tensor) -> float:
        return self.rows.mean_of(self._each(weight, bias, Chunk.weighted))

    def label_losses(self, weight: Tensor, bias: Tensor) -> Tensor:
        """Return the part of a multi-label `loss` that each label has. (labels,)"""
        weight = self.encoder.extend(weight)

        def sums(chunk: Chunk, _: int) -> tuple[Tensor]:
            cells = chunk.logits(weight, bias).reshape(-1, 1), chunk.targets.reshape(-1, 1)
            losses = self.family.loss(*cells).view(len(chunk), -1)
            return (chunk.weighted(losses).sum(0, dtype=torch.float64),)

        return self.rows.summed(self.rows.across(sums))[0].cpu() / self.rows.total

    def error(self, weight: Tensor, bias: Tensor, loss: float) -> float:
        """Return the standard error of their `loss`, from its spread over the sampling units."""
        rows, units = self.rows, self.units
        if units is None:
            squares = self._each(weight, bias, lambda chunk, z: chunk.weighted((z - loss).square()))
            return (rows.mean_of(squares) / max(1, rows.total - 1)) ** 0.5
        sums = np.zeros(units.max() + 1)
        excesses = self._each(weight, bias, lambda chunk, losses: chunk.weighted(losses - loss))
        for chunk, excess in zip(rows.chunks, excesses, strict=True):
            np.add.at(sums, units[chunk.row_ids().cpu().numpy()], excess.cpu().numpy())
        sums = np.sum(rows.ranks.gather(sums), 0)
        number = max(2, int(np.count_nonzero(sums)))
        return float(np.linalg.norm(sums)) * (number / (number - 1)) ** 0.5 / rows.total

    def _each(
        self, weight: Tensor, bias: Tensor, of: Callable[[Chunk, Tensor], Tensor]
    ) -> Iterator[Tensor]:
        """Return a function of each chunk and the losses of its rows."""
        weight = self.encoder.extend(weight)

        def values(chunk: Chunk, _: int) -> Tensor:
            return of(chunk, self.family.loss(chunk.logits(weight, bias), chunk.targets))

        return self.rows.across(values)


@dataclass(frozen=True)
class Job:
    prepared: Prepared
    strengths: Strengths
    init: Tensor | None = None  # the theta that the user asked to begin at
    guess: Tensor | None = None  # a theta from a search, which only a fit to the optimum may use
    validation: Validation | None = None

    @property
    def start(self) -> Tensor:
        """Where a fit begins if its result depends on that."""
        return self.problem.start() if self.init is None else self.init

    @property
    def problem(self) -> Problem:
        return self.prepared.problem

    def objective(self) -> Objective:
        return self.problem.objective(self.strengths)

    def solver(self, *, shortcuts: bool = True) -> Solver:
        """Early stopping needs the whole way from the start, so it takes no `shortcuts`."""
        if shortcuts:
            guesses = [each for each in (self.guess, self.init) if each is not None]
            return solver_for(self.problem, self.strengths, guesses)
        accuracy = self.problem.precision.accuracy
        return Solver(self.objective(), self.start, accuracy, long_steps=False)


@dataclass(frozen=True)
class Trained:
    weight: Tensor  # in the user's units, on the CPU
    bias: Tensor
    history: list[dict[str, float]]
    optimum: Tensor | None  # theta, if these weights are the optimum
    best_epoch: int | None = None
    chosen: dict[str, float] = field(default_factory=dict)  # a minibatch fit's lr and batch_size
    loggers: Loggers = Loggers()
