"""The way into training. Lightning is imported only by a fit that has work for a Trainer."""

from collections.abc import Sequence
from dataclasses import replace

from torchlogit.core.objective.penalty import Strengths
from torchlogit.fitting.training.job import Job, Trained
from torchlogit.options.groups import TrainingOptions
from torchlogit.runtime.lanes import library_threads
from torchlogit.runtime.ranks import ONE_PROCESS, Ranks


def join_ranks(options: TrainingOptions) -> Ranks:
    """Refuse a bad Trainer argument before any work is done, and start the processes asked for."""
    if not options.trainer:
        return ONE_PROCESS
    from torchlogit.fitting.training import arguments, launch

    arguments.check(options)
    return launch.assemble(options)


def train(job: Job, options: TrainingOptions) -> Trained:
    if not options.needs_trainer:
        return _solve(job, options.epochs)
    from torchlogit.fitting.training.trainer import under_trainer

    with library_threads():  # as a Trainer runs the user's own code
        return under_trainer(job, options)


def with_own_penalties(
    trained: Trained, job: Job, by_label: Sequence[Strengths], epochs: int
) -> Trained:
    """Give each output of a multi-label optimum the weights that its own strengths lead to."""
    if not by_label:
        return trained
    weight, bias, guess = trained.weight.clone(), trained.bias.clone(), trained.optimum
    for strengths in sorted(set(by_label) - {job.strengths}, reverse=True):
        own = _solve(Job(job.prepared, strengths, guess=guess), epochs)
        labels = [at for at, each in enumerate(by_label) if each == strengths]
        weight[labels], bias[labels], guess = own.weight[labels], own.bias[labels], own.optimum
    return replace(trained, weight=weight, bias=bias)


def _solve(job: Job, epochs: int) -> Trained:
    """The steps that `LogisticModule` would take, without it."""
    solver = job.solver()
    history: list[dict[str, float]] = []
    while not solver.converged and len(history) < epochs:
        solver.step()
        history.append({"epoch": len(history), "train_loss": solver.losses[-1]})
        if job.validation:
            history[-1]["val_loss"] = job.validation.loss(*job.problem.coefficients(solver.theta))
    solver.finish(epochs)
    weight, bias = job.problem.coefficients(solver.theta)
    return Trained(weight.cpu(), bias.cpu(), history, solver.theta)
