"""Early stopping and checkpoints, alike for every solver."""

import io
import math
import pickle
import time
from pathlib import Path
from typing import Any

import torch
from lightning import Callback, Trainer
from torch import Tensor

from torchlogit.errors import ConfigError, TorchlogitError
from torchlogit.options import checks
from torchlogit.options.groups import checked
from torchlogit.runtime import files
from torchlogit.runtime.ranks import Ranks
from torchlogit.training.module import LogisticModule, SolverModule


class EarlyStopping(Callback):
    """Stop a `LogisticModule` after `patience` epochs with no better validation log loss.

    Unlike Lightning's own, it ends with the best epoch's weights.
    """

    def __init__(self, patience: int = 10) -> None:
        self.patience = checked("patience", checks.integer(1), patience)
        self.best_loss, self.waited = math.inf, 0
        self.best_epoch: int | None = None
        self.best_weights: dict[str, Tensor] = {}

    @property
    def stopped(self) -> bool:
        return self.waited >= self.patience

    def on_fit_start(self, trainer: Trainer, pl_module: Any) -> None:
        if not isinstance(pl_module, LogisticModule):
            raise ConfigError("This EarlyStopping is for a LogisticModule. Use Lightning's own.")

    def on_train_epoch_end(self, trainer: Trainer, pl_module: Any) -> None:
        if pl_module.val_loss is None:
            if not trainer.enable_validation:
                raise ConfigError("EarlyStopping needs validation data.")
            return
        self.waited += 1
        if pl_module.val_loss < self.best_loss:
            self.best_loss, self.waited = pl_module.val_loss, 0
            self.best_epoch = trainer.current_epoch + pl_module.resumed_at
            self.best_weights = {k: v.clone() for k, v in pl_module.state_dict().items()}
        trainer.should_stop |= self.stopped

    def on_train_end(self, trainer: Trainer, pl_module: Any) -> None:
        self.restore(pl_module)

    def restore(self, module: torch.nn.Module) -> None:
        if self.best_weights:
            module.load_state_dict(self.best_weights)

    def state_dict(self) -> dict[str, Any]:
        # Not the patience: a resumed run keeps the one it is given.
        return {k: getattr(self, k) for k in ("best_loss", "waited", "best_epoch", "best_weights")}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        vars(self).update(state_dict)


class Checkpoints(Callback):
    """Keeps all that a fit needs to continue in one file, replaced atomically."""

    def __init__(self, path: Path, stopper: EarlyStopping | None, ranks: Ranks) -> None:
        self.path, self.stopper, self.ranks = path, stopper, ranks
        self.due = 0.0

    def resume(self, module: SolverModule) -> None:
        """Continue from the file, if there is one. Only rank 0 needs to see it."""
        mine = self.path.read_bytes() if self.ranks.rank == 0 and self.path.exists() else None
        if (content := self.ranks.gather(mine)[0]) is None:
            return
        try:
            state = torch.load(
                io.BytesIO(content), module.minimiser.theta.device, weights_only=True
            )
        except (RuntimeError, pickle.UnpicklingError, EOFError, ValueError) as error:
            raise TorchlogitError(
                f"{self.path} is damaged. Delete it to start the run again."
            ) from error
        module.minimiser.load_state_dict(state["solver"])
        module.model.assign(*module.problem.coefficients(module.minimiser.theta))
        module.history, module.resumed_at = state["history"], len(state["history"])
        if self.stopper:
            self.stopper.load_state_dict(state["stopper"])

    def on_train_epoch_end(self, trainer: Trainer, pl_module: Any) -> None:
        started = time.monotonic()
        if self.ranks.rank == 0 and started >= self.due:
            state = {"solver": pl_module.minimiser.state_dict(), "history": pl_module.history}
            content = io.BytesIO()
            torch.save(state | {"stopper": self.stopper and self.stopper.state_dict()}, content)
            files.write(self.path, content.getvalue())
            # Saving takes at most a twentieth of the time.
            self.due = time.monotonic() + max(0.5, 20 * (time.monotonic() - started))
