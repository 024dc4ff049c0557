"""A probe that watches a Lightning model as it trains."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from lightning import Callback, LightningModule, Trainer

from torchlogit.classifier.classifier import Classifier
from torchlogit.errors import ConfigError, DataError, MetricWarning, printable, quote, suggest, warn
from torchlogit.metrics.evaluation import METRICS
from torchlogit.options import checks
from torchlogit.options.groups import checked
from torchlogit.probing.extraction import Extractor, Pools, Unpack
from torchlogit.probing.features import Recipe, labelled_features, probe
from torchlogit.probing.network import find_layers
from torchlogit.probing.pooling import read_pools

_WORST = torch.finfo(torch.float32).max  # finite, as EarlyStopping ends a run at infinity


class LinearProbe(Callback):
    """Probe the model as it trains, and in `trainer.validate`, and log `probe/accuracy` and so on.

    The features are the model's output, that of its submodule `layer`, or `features(model, x)`.
    Several probes with one prefix each add their layer to it, as in `probe/encoder/accuracy`.
    Other keywords are `probe`'s. The latest result is kept as `classifier`.
    """

    def __init__(
        self,
        train_loader: Any,
        val_loader: Any = None,
        *,
        every_n_epochs: int | None = None,
        every_n_steps: int | None = None,
        metrics: Sequence[str] = ("accuracy", "log_loss"),
        features: Callable[[Any, Any], Any] | None = None,
        prefix: str = "probe",
        test_loader: Any = None,
        layer: str | None = None,
        pool: Pools = None,
        unpack: Unpack | None = None,
        normalize: bool = False,
        control: bool = False,
        refit: bool = False,
        **keywords: Any,
    ) -> None:
        # A mistake should fail now, and not after an epoch of the host's training.
        if every_n_epochs is not None and every_n_steps is not None:
            raise ConfigError("Give every_n_epochs or every_n_steps, not both.")
        self.by_steps = every_n_steps is not None
        name, every = ("steps", every_n_steps) if self.by_steps else ("epochs", every_n_epochs)
        self.every = checked(f"every_n_{name}", checks.integer(1), 1 if every is None else every)
        self.metrics = checked("metrics", checks.names, metrics)
        known = [*METRICS, "control_accuracy"] if control else list(METRICS)
        if unknown := [name for name in self.metrics if name not in known]:
            raise ConfigError(f"Unknown metric {quote(unknown[0])}. {suggest(unknown[0], known)}")
        self.loaders = (train_loader, val_loader, test_loader)
        if any(isinstance(loader, Iterator) for loader in self.loaders):
            raise DataError("LinearProbe reads its loaders many times, so none may be an iterator.")
        Recipe.of(keywords, control=control, refit=refit)
        self.features, self.prefix, self.layer, self.pools = (
            features,
            prefix,
            layer,
            read_pools(pool),
        )
        self.unpack, self.normalize = unpack, normalize
        self.keywords: dict[str, Any] = keywords | {"control": control, "refit": refit}
        self.classifier: Classifier | None = None
        self._probed_at: tuple[int, int] | None = None  # the epoch and the optimiser's step
        self._logged_as = prefix

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        find_layers(pl_module, self.layer)
        callbacks = getattr(trainer, "callbacks", ())
        namesakes = [c for c in callbacks if isinstance(c, LinearProbe) and c.prefix == self.prefix]
        if sum(each.layer == self.layer for each in namesakes) > 1:
            raise ConfigError(
                f"Two probes would both log {self.prefix}/accuracy. Give each its own prefix."
            )
        shared = len(namesakes) > 1 and self.layer is not None
        self._logged_as = f"{self.prefix}/{self.layer}" if shared else self.prefix
        self._probed_at = None

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """One batch of each loader shows most mistakes."""
        how = (self.layer, self.pools, self.normalize, self.unpack, pl_module)
        extractor = Extractor.of(self._backbone(pl_module), *how)
        with trainer.precision_plugin.forward_context():
            for loader in self.loaders:
                if loader is not None:
                    labelled_features(extractor, loader, most_batches=1)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """A callback that monitors a score would end the run if it looked before there was one."""
        for watcher in self._watchers(trainer):
            worst = torch.tensor(_WORST if watcher.mode == "min" else -_WORST)
            trainer.callback_metrics.setdefault(watcher.monitor, worst)

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: object) -> None:
        if self.by_steps and trainer.global_step and trainer.global_step % self.every == 0:
            self._probe(trainer, pl_module)

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # A callback that looks after a validation must find the score of these very weights.
        watched = bool(self._watchers(trainer))
        due = watched if self.by_steps else self._in_due_epoch(trainer)
        wanted = due and (watched or trainer.is_last_batch) and not trainer.sanity_checking
        if wanted or trainer.state.fn == "validate":
            self._probe(trainer, pl_module)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not self.by_steps and self._in_due_epoch(trainer):
            self._probe(trainer, pl_module)

    def _in_due_epoch(self, trainer: Trainer) -> bool:
        return (trainer.current_epoch + 1) % self.every == 0

    def _watchers(self, trainer: Trainer) -> list[Any]:
        names = [f"{self._logged_as}/{name}" for name in self.metrics]
        callbacks = getattr(trainer, "callbacks", ())
        return [each for each in callbacks if getattr(each, "monitor", None) in names]

    def _backbone(self, module: LightningModule) -> Callable[..., Any]:
        return module if self.features is None else partial(self.features, module)

    def _probe(self, trainer: Trainer, module: LightningModule) -> None:
        moment = (0 if self.by_steps else trainer.current_epoch, trainer.global_step)
        if moment == self._probed_at:
            return
        self._probed_at = moment
        train, val, test = self.loaders
        how: dict[str, Any] = {"layer": self.layer, "pool": self.pools, "normalize": self.normalize}
        how |= {"test_loader": test, "unpack": self.unpack, "owner": module}
        try:
            with trainer.precision_plugin.forward_context():
                self.classifier = probe(self._backbone(module), train, val, **how, **self.keywords)
        except Exception as error:  # whatever went wrong, the host's run matters more
            cause = printable(f"{type(error).__name__}: {error}", 500)
            warn(MetricWarning, f"The probe at step {trainer.global_step} failed. {cause}")
            return
        self._log(trainer, module, self.classifier.metrics)

    def _log(self, trainer: Trainer, module: LightningModule, found: dict[str, Any]) -> None:
        if absent := [name for name in self.metrics if name not in found]:
            warn(MetricWarning, f"A probe of these labels has no metric {quote(absent[0])}.")
        values = {f"{self._logged_as}/{n}": found[n] for n in self.metrics if n in found}
        # Lightning would pass a step's values to the loggers only every `log_every_n_steps`.
        directly = self.by_steps and trainer.state.fn == "fit"
        module.log_dict(values, logger=False if directly else None, sync_dist=True)
        for logger in trainer.loggers if directly else ():
            logger.log_metrics(values, trainer.global_step)
