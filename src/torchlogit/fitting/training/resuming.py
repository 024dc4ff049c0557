"""Keeping all that a fit needs to continue in one file, which is replaced atomically."""

import io
import pickle
import time
from pathlib import Path
from typing import Any

import torch
from lightning import Callback, LightningModule, Trainer

from torchlogit.errors import TorchlogitError
from torchlogit.fitting.training.callbacks import EarlyStopping
from torchlogit.fitting.training.full_batch import FullBatch
from torchlogit.fitting.training.minibatches import Minibatches
from torchlogit.fitting.training.module import LogisticModule
from torchlogit.runtime import files
from torchlogit.runtime.ranks import Ranks

_SHORTEST_GAP = 0.5  # seconds between two saves
_WORK_TO_SAVING = 20  # so that saving takes at most a twentieth of the time


class Resumable(Callback):
    def __init__(
        self,
        path: Path,
        module: LogisticModule,
        method: Minibatches | FullBatch,
        stopper: EarlyStopping | None,
        ranks: Ranks,
    ) -> None:
        self.path, self.module, self.ranks = path, module, ranks
        self.parts: dict[str, Any] = {
            "model": module.model,
            "method": method,
            "optimiser": method.optimiser,
        }
        if stopper:
            self.parts["stopper"] = stopper
        self.progress: dict[str, Any] | None = None  # the Trainer's counts of epochs and steps
        self.due = 0.0

    def resume(self) -> None:
        """Continue from the file, if there is one. Only rank 0 needs to see it."""
        mine = self.path.read_bytes() if self.ranks.rank == 0 and self.path.exists() else None
        content = self.ranks.gather(mine)[0]
        if content is None:
            return
        device = self.module.model.linear.weight.device
        try:
            state = torch.load(io.BytesIO(content), device, weights_only=True)
            for name, part in self.parts.items():
                part.load_state_dict(state[name])
        except (RuntimeError, pickle.UnpicklingError, EOFError, ValueError, KeyError) as error:
            raise TorchlogitError(
                f"{self.path} is damaged, or from another version. Delete it to start again."
            ) from error
        self.module.history, self.progress = state["history"], state["progress"]

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if self.progress:
            _set_progress(trainer, self.progress)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        started = time.monotonic()
        whole_epoch = len(self.module.history) > trainer.current_epoch
        if self.ranks.rank != 0 or started < self.due or not whole_epoch:
            return
        state = {name: part.state_dict() for name, part in self.parts.items()}
        state["history"] = self.module.history
        state["progress"] = {"epochs": len(self.module.history), "steps": trainer.global_step}
        content = io.BytesIO()
        torch.save(state, content)
        files.write(self.path, content.getvalue())
        ended = time.monotonic()
        self.due = ended + max(_SHORTEST_GAP, _WORK_TO_SAVING * (ended - started))


def _set_progress(trainer: Trainer, progress: dict[str, Any]) -> None:
    """So that `max_epochs`, `max_steps` and callbacks count on from where the run stopped."""
    epochs: Any = trainer.fit_loop.epoch_progress.current
    epochs.ready = epochs.started = epochs.processed = epochs.completed = progress["epochs"]
    loop = trainer.fit_loop.epoch_loop
    if trainer.lightning_module.automatic_optimization:
        steps = loop.automatic_optimization.optim_progress.optimizer.step
    else:
        steps = loop.manual_optimization.optim_step_progress
    steps.total.ready = steps.total.completed = progress["steps"]
