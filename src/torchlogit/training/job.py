"""What is to be trained, and what comes back. Nothing here imports Lightning."""

from collections.abc import Callable
from dataclasses import dataclass, field

from torch import Tensor

from torchlogit.features.protocol import Encoder
from torchlogit.matrix.chunk import Chunk
from torchlogit.matrix.rows import Rows
from torchlogit.model.families import Family
from torchlogit.objective.objective import Objective
from torchlogit.objective.penalty import Strengths
from torchlogit.objective.problem import Problem
from torchlogit.solvers.solver import Solver
from torchlogit.solvers.starts import solver_for
from torchlogit.training.loggers import Loggers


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

    def loss(self, weight: Tensor, bias: Tensor) -> float:
        return self._mean(weight, bias, lambda losses: losses)

    def error(self, weight: Tensor, bias: Tensor, loss: float) -> float:
        """The standard error of their `loss`, from its spread over the rows."""
        variance = self._mean(weight, bias, lambda losses: (losses - loss).square())
        return (variance / max(1, self.rows.total - 1)) ** 0.5

    def _mean(self, weight: Tensor, bias: Tensor, of: Callable[[Tensor], Tensor]) -> float:
        weight = self.encoder.extend(weight)

        def values(chunk: Chunk, _: int) -> Tensor:
            return chunk.weighted(of(self.family.loss(chunk.logits(weight, bias), chunk.targets)))

        return self.rows.mean_of(self.rows.across(values))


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
