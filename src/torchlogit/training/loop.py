"""Driving a solver with a Lightning `Trainer`."""

import inspect
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from lightning import Callback, Trainer
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch.callbacks import Checkpoint, ProgressBar
from lightning.pytorch.loggers import Logger
from torch import Tensor

from torchlogit.errors import ConfigError, quote, suggest
from torchlogit.fitting.problem import Problem, Validation
from torchlogit.model.regression import LogisticRegression
from torchlogit.options import checks
from torchlogit.options.groups import Options, checked
from torchlogit.solvers import Solver
from torchlogit.training.callbacks import Checkpoints, EarlyStopping
from torchlogit.training.containment import contained
from torchlogit.training.launch import placement
from torchlogit.training.module import SolverModule

_ARGUMENTS = list(inspect.signature(Trainer.__init__).parameters)[1:]
_OURS = ("accelerator", "devices", "num_nodes", "strategy", "precision", "max_epochs")


@dataclass(frozen=True)
class Trained:
    weight: Tensor
    bias: Tensor
    history: list[dict[str, float]]
    best_epoch: int | None = None
    optimal: bool = True


@dataclass(frozen=True)
class Loop:
    """Runs a solver under Lightning, with these callbacks beside the user's."""

    callbacks: Sequence[Callback] = field(default_factory=tuple)
    checkpoint: Path | None = None

    def __call__(
        self,
        solver: Solver,
        problem: Problem,
        validation: Validation | None,
        options: Options,
    ) -> Trained:
        rows, structure, given = problem.rows, problem.structure, trainer_arguments(options)
        model = LogisticRegression(
            rows.width,
            structure.classes,
            multiclass=structure.multiclass,
            device=rows.device,
            dtype=torch.float64,
        )
        module = SolverModule(model, solver, problem, validation, logs=bool(given))
        stopper = EarlyStopping(options.patience) if options.patience else None
        callbacks = [*filter(None, [stopper]), *self.callbacks]
        if self.checkpoint:
            callbacks.append(checkpoints := Checkpoints(self.checkpoint, stopper, rows.ranks))
            checkpoints.resume(module)

        if not solver.converged and not (stopper and stopper.stopped):
            callbacks += given.pop("callbacks", [])
            _run(module, options.epochs - module.resumed_at, callbacks, given)
        if stopper:
            stopper.restore(module)
        if len(module.history) >= options.epochs and not (stopper and stopper.stopped):
            solver.finish(options.epochs)
        weight, bias = (parameter.detach().cpu() for parameter in model.parameters())
        best = stopper.best_epoch if stopper else None
        # A user's callback may have put other weights in the model.
        untouched = weight.equal(problem.coefficients(solver.theta)[0].cpu())
        return Trained(weight, bias, module.history, best, solver.converged and untouched)


def plain_loop(
    solver: Solver,
    problem: Problem,
    validation: Validation | None,
    options: Options,
) -> Trained:
    """The same steps with no Trainer, for use inside someone else's."""
    weight, bias = problem.coefficients(solver.run(options.epochs))
    history = [{"epoch": epoch, "train_loss": loss} for epoch, loss in enumerate(solver.losses)]
    return Trained(weight.cpu(), bias.cpu(), history, optimal=solver.converged)


def check_trainer(options: Options) -> None:
    """Refuse a misspelt argument before any work is done."""
    for key in options.trainer or {}:
        if key not in _ARGUMENTS:
            raise ConfigError(f"Unknown trainer argument {quote(key)}. {suggest(key, _ARGUMENTS)}")
    precision = str((options.trainer or {}).get("precision", "32"))
    checked(
        "trainer.precision",
        checks.choice("32", "32-true", "64", "64-true", "bf16-mixed"),
        precision,
    )


def trainer_arguments(options: Options) -> dict[str, Any]:
    given = {key: value for key, value in (options.trainer or {}).items() if key not in _OURS}
    for key, base in (("logger", Logger), ("callbacks", Callback)):
        if not isinstance(value := given.get(key, False), bool | None):
            given[key] = [
                _built(each, base)
                for each in (value if isinstance(value, list | tuple) else [value])
            ]
        elif key == "callbacks":
            given.pop(key, None)
    return given


def _run(module: SolverModule, epochs: int, callbacks: list[Any], given: dict[str, Any]) -> None:
    rows = module.problem.rows
    # A private root, or under SLURM the Trainer would resume from any checkpoint lying about.
    with contained(), tempfile.TemporaryDirectory() as root:
        saves = any(isinstance(each, Checkpoint) for each in callbacks)
        saves = saves or bool(given.get("enable_checkpointing"))
        arguments = {
            "logger": False,
            "enable_checkpointing": saves,
            "enable_progress_bar": any(isinstance(each, ProgressBar) for each in callbacks),
            "enable_model_summary": False,
            "inference_mode": False,
            "use_distributed_sampler": False,
            "log_every_n_steps": 1,
            "limit_val_batches": 0,
            "default_root_dir": None if saves or given.get("logger") else root,
            **placement(rows.ranks, rows.device),
        }
        try:
            trainer = Trainer(**arguments | given, max_epochs=epochs, callbacks=callbacks)
        except (MisconfigurationException, TypeError, ValueError) as error:
            raise ConfigError(f"trainer: {error}") from error
        with torch.enable_grad():  # or DistributedDataParallel would not set itself up
            trainer.fit(module, train_dataloaders=[0])


def _built(spec: Any, base: type) -> Any:
    """An object as it is, or from a config's {class_path: NAME, init_args: {...}}."""
    if not isinstance(spec, Mapping | str):
        return spec
    spec = {"class_path": spec} if isinstance(spec, str) else spec
    home, _, name = str(spec.get("class_path")).rpartition(".")
    home = home or f"lightning.pytorch.{base.__name__.lower()}s"
    try:
        kind = getattr(import_module(home), name)
        if not issubclass(kind, base) or spec.keys() - {"class_path", "init_args"}:
            raise TypeError(f"it must be a Lightning {base.__name__}, as class_path and init_args")
        return kind(**spec.get("init_args", {}))
    except (ImportError, AttributeError, TypeError, ValueError, MisconfigurationException) as error:
        raise ConfigError(
            f"trainer: cannot make {quote(spec.get('class_path'))}: {error}"
        ) from error
