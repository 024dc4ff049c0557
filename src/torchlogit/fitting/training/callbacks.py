"""Early stopping that ends with the best weights."""

import math
from typing import Any

from lightning import Callback, LightningModule, Trainer
from torch import Tensor, nn

from torchlogit.errors import ConfigError
from torchlogit.fitting.training.module import LogisticModule
from torchlogit.options import checks
from torchlogit.options.checks import checked


class EarlyStopping(Callback):
    """Stop a `LogisticModule` after `patience` epochs with no better validation log loss.

    Unlike Lightning's own, it ends with the best epoch's weights. Of several validation loaders it
    follows the first.
    """

    def __init__(self, patience: int = 10) -> None:
        self.patience = checked("patience", checks.integer(1), patience)
        self._has_run = False
        self._forget()

    def _forget(self) -> None:
        self.best_loss, self.waited = math.inf, 0
        self.best_epoch: int | None = None
        self.best_weights: dict[str, Tensor] = {}

    @property
    def stopped(self) -> bool:
        return self.waited >= self.patience

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        """Start each fit afresh, as its rows may be others. A checkpoint is loaded afterwards."""
        if stage == "fit":
            if self._has_run:
                self._forget()
            self._has_run = True

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not isinstance(pl_module, LogisticModule):
            raise ConfigError("This EarlyStopping is for a LogisticModule. Use Lightning's own.")

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        loss = pl_module.val_loss
        if trainer.state.fn == "fit" and isinstance(loss, float) and loss < self.best_loss:
            self.best_loss, self.best_epoch = loss, trainer.current_epoch
            self.best_weights = {
                name: value.clone()
                for name, value in pl_module.state_dict().items()
                if not name.startswith("backbone.")  # which is frozen
            }

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not trainer.enable_validation:
            raise ConfigError("EarlyStopping needs validation data.")
        if pl_module.val_loss is not None:
            self.waited = trainer.current_epoch - (self.best_epoch or 0)
            trainer.should_stop |= self.stopped

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.restore(pl_module)

    def restore(self, module: nn.Module) -> None:
        module.load_state_dict(self.best_weights, strict=False)

    def state_dict(self) -> dict[str, Any]:
        # Not the patience: a resumed run keeps the one it is given.
        return {k: getattr(self, k) for k in ("best_loss", "waited", "best_epoch", "best_weights")}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        vars(self).update(state_dict)
