"""Running a fit's job under a Lightning `Trainer`."""

import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from lightning import Callback, Trainer
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch.callbacks import Checkpoint, ProgressBar

from torchlogit.core.model import LogisticRegression
from torchlogit.errors import ConfigError
from torchlogit.fitting.training import arguments
from torchlogit.fitting.training.callbacks import EarlyStopping
from torchlogit.fitting.training.containment import contained
from torchlogit.fitting.training.full_batch import FullBatch
from torchlogit.fitting.training.job import Job, Trained
from torchlogit.fitting.training.launch import keep_allocator_cache, placement_arguments
from torchlogit.fitting.training.loaders import ValidationBatches
from torchlogit.fitting.training.loggers import Loggers
from torchlogit.fitting.training.minibatches import Minibatches
from torchlogit.fitting.training.module import LogisticModule
from torchlogit.fitting.training.resuming import Resumable
from torchlogit.options.groups import TrainingOptions
from torchlogit.runtime.ranks import peers_alive


def under_trainer(
    job: Job,
    options: TrainingOptions,
    callbacks: Sequence[Callback] = (),
    checkpoint: Path | None = None,
) -> Trained:
    """`callbacks` run beside the user's. With a `checkpoint`, the fit continues from that file."""
    module, method = module_for(job, options)
    stopper = EarlyStopping(options.patience) if options.patience else None
    callbacks = [stopper, *callbacks] if stopper else list(callbacks)
    if checkpoint:
        resumable = Resumable(checkpoint, module, method, stopper, job.problem.rows.ranks)
        resumable.resume()
        callbacks.append(resumable)

    solver = method.solver if isinstance(method, FullBatch) else None
    chosen, loggers = {}, Loggers()
    if isinstance(method, Minibatches):
        chosen = {"lr": method.lr, "batch_size": options.batch_size or method.loader.size}
    if not (solver and solver.converged) and not (stopper and stopper.stopped):
        loggers = _run(job, module, method, options, callbacks, chosen)
    if not module.history:
        raise ConfigError("The trainer's arguments or callbacks stopped it before its first step.")
    if stopper:
        stopper.restore(module)
    if len(module.history) >= options.epochs and not (stopper and stopper.stopped):
        method.finish(options.epochs)

    weight, bias = module.model.coefficients()
    optimum = None
    # A user's callback may have put other weights in the model.
    if (
        solver
        and solver.converged
        and weight.equal(job.problem.coefficients(solver.theta)[0].cpu())
    ):
        optimum = solver.theta
    if not solver:
        bias = job.problem.family.centre(bias, dim=0)
    best_epoch = stopper.best_epoch if stopper else None
    return Trained(weight, bias, module.history, optimum, best_epoch, chosen, loggers)


def module_for(
    job: Job, options: TrainingOptions
) -> tuple[LogisticModule, Minibatches | FullBatch]:
    problem, family = job.problem, job.prepared.family
    # Minibatches are not centred, so columns that needed a shift need float64 instead.
    in_range = problem.moments.in_float32_range() and not problem.coordinates.shift.any()
    narrow = options.minibatch and in_range
    model = LogisticRegression(
        job.prepared.encoder.width,
        family.classes,
        multiclass=family.multiclass,
        bias=problem.coordinates.intercept,
        device=problem.rows.device,
        dtype=problem.rows.dtype if narrow else torch.float64,
    )
    model.assign(*problem.coefficients(job.start))
    method = (Minibatches if options.minibatch else FullBatch)(job, model, options)
    module = LogisticModule(
        model,
        weight_decay=job.strengths.weight_decay,
        l1=job.strengths.l1,
        label_smoothing=problem.family.smoothing,
        solver=options.solver,
        lr=method.optimiser.param_groups[0]["lr"],
    )
    module.method = method
    if options.minibatch and problem.groups is not None:
        module.l1_groups = problem.groups[0, : problem.features]
    module.automatic_optimization = options.minibatch
    return module, method


def _run(
    job: Job,
    module: LogisticModule,
    method: Minibatches | FullBatch,
    options: TrainingOptions,
    callbacks: list[Callback],
    chosen: dict[str, float],
) -> Loggers:
    given = arguments.for_trainer(options)
    placement = placement_arguments(job.problem.rows.ranks, job.problem.rows.device)
    given["callbacks"] = callbacks + given["callbacks"]
    given["plugins"] = given["plugins"] + placement.pop("plugins")
    validation = job.validation and ValidationBatches(job.validation, module.model.linear)
    # A private root, or under SLURM the Trainer would resume from any checkpoint lying about.
    with contained(), tempfile.TemporaryDirectory() as root:
        defaults = _quiet_defaults(given, root, validated=validation is not None)
        if isinstance(method, FullBatch) and not given.get("barebones"):
            defaults["log_every_n_steps"] = 1
        try:
            trainer = Trainer(**defaults | placement | given, max_epochs=options.epochs)
        except (MisconfigurationException, TypeError, ValueError) as error:
            raise ConfigError(f"trainer: {error}") from error
        if job.problem.rows.device.type == "cuda":
            keep_allocator_cache(trainer)
        Loggers(trainer.loggers).log_options(options.values() | chosen | {"trainer": None})
        try:
            with torch.enable_grad(), peers_alive():
                trainer.fit(module, method.loader, validation)
        except MisconfigurationException as error:
            raise ConfigError(f"trainer: {error}") from error
    return Loggers(trainer.loggers, trainer.global_step)


def _quiet_defaults(given: dict[str, Any], root: str, *, validated: bool) -> dict[str, Any]:
    """No output and no files, beyond what the user's own loggers and callbacks make."""
    callbacks = given["callbacks"]
    saves = any(isinstance(each, Checkpoint) for each in callbacks)
    saves = saves or bool(given.get("enable_checkpointing"))
    return {
        "logger": False,
        "enable_checkpointing": saves,
        "enable_progress_bar": any(isinstance(each, ProgressBar) for each in callbacks),
        "enable_model_summary": False,
        "inference_mode": False,
        "num_sanity_val_steps": 0,
        "limit_val_batches": None if validated else 0,
        "default_root_dir": None if saves or given.get("logger") else root,
    }
