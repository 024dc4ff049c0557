"""A probe that watches a Lightning model as it trains."""

from collections.abc import Callable
from typing import Any

from lightning import Callback, LightningModule, Trainer

from torchlogit.classifier.classifier import Classifier
from torchlogit.errors import ConfigError
from torchlogit.options import checks
from torchlogit.options.groups import checked
from torchlogit.probing.extraction import find_layer
from torchlogit.probing.features import probe, probe_options


class LinearProbe(Callback):
    """Every `every_n_epochs`, probe the model and log `probe/accuracy` and `probe/log_loss`.

    The features are the model's output, that of its submodule `layer`, or `features(model, x)`.
    Several probes with one prefix each add their layer to it, as in `probe/encoder/accuracy`.
    Other keywords are `probe`'s. The latest result is kept as `classifier`.
    """

    def __init__(
        self,
        train_loader: Any,
        val_loader: Any,
        *,
        every_n_epochs: int = 1,
        features: Callable[[Any, Any], Any] | None = None,
        prefix: str = "probe",
        **keywords: Any,
    ) -> None:
        self.loaders, self.features, self.prefix = (train_loader, val_loader), features, prefix
        self.every_n_epochs = checked("every_n_epochs", checks.integer(1), every_n_epochs)
        self.keywords = keywords
        # A misspelling should fail now, and not after an epoch of the host's training.
        probe_options(
            {k: v for k, v in keywords.items() if k not in ("layer", "unpack", "test_loader")}
        )
        self.classifier: Classifier | None = None
        self._probed_at: int | None = None
        self._logged_as = prefix

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        layer = self.keywords.get("layer")
        if layer is not None:
            find_layer(pl_module, layer)
        callbacks = getattr(trainer, "callbacks", ())
        namesakes = [c for c in callbacks if isinstance(c, LinearProbe) and c.prefix == self.prefix]
        if sum(each.keywords.get("layer") == layer for each in namesakes) > 1:
            raise ConfigError(
                f"Two probes would both log {self.prefix}/accuracy. Give each its own prefix."
            )
        shared = len(namesakes) > 1 and layer is not None
        self._logged_as = f"{self.prefix}/{layer}" if shared else self.prefix

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # ModelCheckpoint may look at the end of validation, which comes before the epoch's end.
        if trainer.state.fn == "fit" and not trainer.sanity_checking and trainer.is_last_batch:
            self.on_train_epoch_end(trainer, pl_module)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        due = (trainer.current_epoch + 1) % self.every_n_epochs == 0
        if not due or self._probed_at == trainer.current_epoch:
            return
        features = self.features
        backbone: Any = pl_module if features is None else lambda x: features(pl_module, x)
        with trainer.precision_plugin.forward_context():
            self.classifier = probe(backbone, *self.loaders, owner=pl_module, **self.keywords)
        self._probed_at = trainer.current_epoch
        for name in ("accuracy", "log_loss"):
            value = self.classifier.metrics[name]
            pl_module.log(f"{self._logged_as}/{name}", value, sync_dist=True)

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._probed_at = None
