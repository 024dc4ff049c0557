"""A probe that watches a Lightning model as it trains."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import EarlyStopping

from torchlogit.data.sources.batches import pair
from torchlogit.errors import ConfigError, DataError, MetricWarning, printable, quote, suggest, warn
from torchlogit.options import checks
from torchlogit.options.checks import checked
from torchlogit.results.classifier.classifier import Classifier
from torchlogit.results.metrics.evaluation import METRICS
from torchlogit.tools.probing.extraction import Extractor, Pools, Unpack
from torchlogit.tools.probing.network import Layers, find_layers
from torchlogit.tools.probing.pooling import read_pools
from torchlogit.tools.probing.probes import as_one, named_tests, probe
from torchlogit.tools.probing.recipe import Control, Recipe, labelled_features
from torchlogit.tools.probing.result import layer_name

_WORST = torch.finfo(torch.float32).max  # finite, as EarlyStopping ends a run at infinity


class LinearProbe(Callback):
    """Probe the model as it trains, and in `trainer.validate`, and log `probe/accuracy` and so on.

    The features are the model's output, that of its submodule `layer`, or `features(model, x)`.
    Several probes with one prefix each add their layer to it, as in `probe/encoder/accuracy`.
    The scores are those of `val_loader`, or of cross-validation. Only the loggers get a
    `test_loader`'s, as `probe/test_accuracy` and so on, or for a named one `probe/NAME/accuracy`.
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
        layer: Layers = None,
        pool: Pools = None,
        unpack: Unpack | None = None,
        normalize: bool = False,
        control: Control = False,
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
        self._recipe = Recipe.of(keywords, control=control, refit=refit)
        known = [*METRICS, *self._recipe.control_metrics]
        if unknown := [name for name in self.metrics if name not in known]:
            raise ConfigError(f"Unknown metric {quote(unknown[0])}. {suggest(unknown[0], known)}")
        if control == "types" and val_loader is None:
            raise ConfigError('In LinearProbe, control "types" needs a val_loader.')
        self.loaders = (train_loader, val_loader, test_loader)
        self._tests = named_tests(test_loader)
        if any(isinstance(loader, Iterator) for loader in self._each_loader()):
            raise DataError("LinearProbe reads its loaders many times, so none may be an iterator.")
        read_pools(as_one(pool))
        self.features, self.prefix, self.layer, self.pool = features, prefix, layer, pool
        self.unpack, self.normalize = unpack, normalize
        self.keywords: dict[str, Any] = keywords | {"control": control, "refit": refit}
        self.classifier: Classifier | None = None
        self._probed_at: tuple[int, int] | None = None  # the epoch and the optimiser's step
        self._logged_as = prefix

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        find_layers(pl_module, as_one(self.layer))
        callbacks = getattr(trainer, "callbacks", ())
        namesakes = [c for c in callbacks if isinstance(c, LinearProbe) and c.prefix == self.prefix]
        if sum(each.layer == self.layer for each in namesakes) > 1:
            raise ConfigError(
                f"Two probes would both log {self.prefix}/accuracy. Give each its own prefix."
            )
        shared = len(namesakes) > 1 and self.layer is not None
        self._logged_as = f"{self.prefix}/{layer_name(self.layer)}" if shared else self.prefix
        self._probed_at = None

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """One batch of each loader shows most mistakes."""
        how = (as_one(self.layer), as_one(self.pool), self.normalize, self._unpacking(trainer))
        extractor = Extractor.of(self._backbone(pl_module), *how, pl_module)
        self._recipe.check(extractor, has_held_rows=self.loaders[1] is not None)
        with trainer.precision_plugin.forward_context():
            for loader in self._each_loader():
                labelled_features(extractor, loader, most_batches=1)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Whatever monitors a score would end the run if the first probe failed and left none."""
        for watcher in self._watchers(trainer):
            mode = getattr(watcher, "scheduler", watcher).mode
            worst = torch.tensor(_WORST if mode == "min" else -_WORST)
            trainer.callback_metrics.setdefault(watcher.monitor, worst)

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: object) -> None:
        periods = [getattr(each, "_every_n_train_steps", 0) for each in self._watchers(trainer)]
        periods.append(self.every if self.by_steps else 0)
        if trainer.global_step and any(n and trainer.global_step % n == 0 for n in periods):
            self._probe(trainer, pl_module, in_batch=True)

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        wanted = self._is_watched(trainer) or (self._is_due(trainer) and trainer.is_last_batch)
        if trainer.state.fn == "validate" or (wanted and not trainer.sanity_checking):
            self._probe(trainer, pl_module)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._is_due(trainer) or self._is_watched(trainer):
            self._probe(trainer, pl_module)

    def _each_loader(self) -> list[Any]:
        return [each for each in (*self.loaders[:2], *self._tests.values()) if each is not None]

    def _is_due(self, trainer: Trainer) -> bool:
        return not self.by_steps and (trainer.current_epoch + 1) % self.every == 0

    def _is_watched(self, trainer: Trainer) -> bool:
        """Whether something looks in this epoch. It must find the score of these very weights."""
        periods = (getattr(each, "every_n_epochs", 1) for each in self._watchers(trainer))
        return any(n and (trainer.current_epoch + 1) % n == 0 for n in periods)

    def _watchers(self, trainer: Trainer) -> list[Any]:
        """The callbacks and schedulers that monitor one of our scores."""
        names = [f"{self._logged_as}/{name}" for name in self.metrics]
        schedulers = [each for each in trainer.lr_scheduler_configs if each.reduce_on_plateau]
        everyone = [*getattr(trainer, "callbacks", ()), *schedulers]
        return [each for each in everyone if getattr(each, "monitor", None) in names]

    def _unpacking(self, trainer: Trainer) -> Unpack:
        """With the inputs in the trainer's precision."""

        def unpack(batch: object) -> tuple[Any, Any]:
            x, y = (self.unpack or pair)(batch)
            return trainer.precision_plugin.convert_input(x), y

        return unpack

    def _backbone(self, module: LightningModule) -> Callable[..., Any]:
        return module if self.features is None else partial(self.features, module)

    def _probe(self, trainer: Trainer, module: LightningModule, *, in_batch: bool = False) -> None:
        moment = (0 if self.by_steps else trainer.current_epoch, trainer.global_step)
        if moment == self._probed_at:
            return
        self._probed_at = moment
        train, val, test = self.loaders
        how: dict[str, Any] = {"layer": self.layer, "pool": self.pool, "normalize": self.normalize}
        how |= {"test_loader": test, "unpack": self._unpacking(trainer), "owner": module}
        try:
            with trainer.precision_plugin.forward_context():
                self.classifier = probe(self._backbone(module), train, val, **how, **self.keywords)
        except Exception as error:  # whatever went wrong, the host's run matters more
            cause = printable(f"{type(error).__name__}: {error}", 500)
            warn(MetricWarning, f"The probe at step {trainer.global_step} failed. {cause}")
            for watcher in self._watchers(trainer):
                if isinstance(watcher, EarlyStopping):  # which is about to count the old score
                    watcher.wait_count -= 1
            return
        self._log(trainer, module, self.classifier.validation_metrics, directly=in_batch)
        # These go to the loggers alone, where no checkpoint or scheduler can monitor them.
        for name in self._tests:
            key, logged = ("", "test_") if name is None else (f"{name}/", f"{name}/")
            found = {n: self.classifier.metrics.get(key + n) for n in self.metrics}
            values = {
                f"{self._logged_as}/{logged}{n}": v for n, v in found.items() if v is not None
            }
            for logger in trainer.loggers:
                logger.log_metrics(values, trainer.global_step)

    def _log(
        self, trainer: Trainer, module: LightningModule, found: dict[str, Any], *, directly: bool
    ) -> None:
        if absent := [name for name in self.metrics if name not in found]:
            warn(MetricWarning, f"A probe of these labels has no metric {quote(absent[0])}.")
        values = {f"{self._logged_as}/{n}": found[n] for n in self.metrics if n in found}
        # Lightning would pass a step's values to the loggers only every `log_every_n_steps`.
        module.log_dict(values, logger=False if directly else None, sync_dist=True)
        for logger in trainer.loggers if directly else ():
            logger.log_metrics(values, trainer.global_step)
