"""The Lightning module, for `fit` and for a user's own Trainer alike."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Self

import torch
from lightning import LightningModule
from lightning.pytorch.utilities import CombinedLoader
from torch import Tensor, nn
from torch.optim import SGD, Adam, Optimizer

from torchlogit.core.model import LogisticRegression, shifted
from torchlogit.core.objective.group_lasso import norms
from torchlogit.data.sources.batches import pair, sole_input
from torchlogit.errors import ConfigError, DataError
from torchlogit.fitting.training import settings
from torchlogit.fitting.training.batch import IndexWatch, Minibatch, checked_batch, unpack
from torchlogit.fitting.training.full_batch import FullBatch
from torchlogit.fitting.training.minibatches import Minibatches
from torchlogit.fitting.training.own_batches import OwnBatches
from torchlogit.fitting.training.tally import Evaluation
from torchlogit.options import checks
from torchlogit.options.checks import checked
from torchlogit.options.groups import Options
from torchlogit.options.keywords import Label
from torchlogit.results.classifier.classifier import Classifier
from torchlogit.runtime.ranks import Ranks

Method = OwnBatches | Minibatches | FullBatch


class LogisticModule(LightningModule):
    """Logistic regression on batches of (x, y), (x, y, weight) or (x, y, weight, offset).

    A batch may also be a mapping, with its labels under "labels", "label" or "y".

    It logs `train_loss`, `val_loss` and `test_loss`: weighted means over the epoch, without the
    penalty. Unlike `fit`, it takes features as they come, so scale them first.

    Args:
        model: A `LogisticRegression`, compiled or not, or its number of features.
        num_classes: Of a model that is made here, as are the next three.
        in_features: The number of features, if `model` is not given.
        multiclass: "softmax", "ovr", "multilabel", "ordinal", "choice" or a nesting of class
            indices. For a choice, x is (sets, candidates, features) and y the chosen one's index.
        bias: Whether the model has an intercept.
        weight_decay: The strength of the L2 penalty, which spares the bias.
        l1: The strength of the L1 penalty.
        l1_groups: A group for each feature, which makes that penalty the group lasso.
        bounds: [low, high] for every weight, or a mapping from a feature's index to those.
        label_smoothing: The share of each label that is spread over all classes.
        pos_weight: Multiplies the loss of positives: one number, or one for each label.
        solver: "adam" or "sgd".
        lr: The learning rate; by default 0.01 for Adam and 0.1 for SGD.
        metrics: Names from `Classifier.evaluate`, logged as `val_NAME` and `test_NAME`.
        backbone: Makes the features from x. It is frozen, and stays in eval mode.
    """

    def __init__(
        self,
        model: nn.Module | int | None = None,
        num_classes: int = 2,
        *,
        in_features: int = 0,
        multiclass: str | list[Any] = "softmax",
        bias: bool = True,
        weight_decay: float = 0.0,
        l1: float = 0.0,
        l1_groups: Sequence[int | str] | None = None,
        bounds: Sequence[float | None] | dict[Any, Sequence[float | None]] | None = None,
        label_smoothing: float = 0.0,
        pos_weight: float | Sequence[float] | Tensor | None = None,
        solver: str = "adam",
        lr: float | None = None,
        metrics: Sequence[str] = (),
        backbone: nn.Module | None = None,
    ) -> None:
        super().__init__()
        if not isinstance(model, nn.Module):
            width = checked("in_features", checks.integer(0), model or in_features)
            model = LogisticRegression(width, num_classes, multiclass=multiclass, bias=bias)
        # Only the plain model is a submodule, so that checkpoints are the same either way.
        self.model = settings.plain_model(model)
        self._compiled = () if model is self.model else (model,)
        self.backbone = settings.frozen(backbone)

        family = self.model.family
        self.weight_decay = checked("weight_decay", checks.number(0), weight_decay)
        self.l1 = checked("l1", checks.number(0), l1)
        self.solver = checked("solver", checks.choice("sgd", "adam", "auto"), solver)
        self.lr = settings.learning_rate(lr, self.solver)
        self.metrics = metrics = settings.metrics(metrics, family)
        label_smoothing = checked("label_smoothing", checks.number(0, 1), label_smoothing)
        pos_weight = settings.pos_weight(pos_weight, family)
        positives = None if pos_weight is None else torch.tensor(pos_weight, dtype=torch.float64)
        options = Options.of({"l1_groups": l1_groups, "bounds": bounds})
        l1_groups, bounds = settings.plain(options.l1_groups), settings.plain(options.bounds)
        groups, limits = settings.constraints(options, self.model.linear.in_features)
        self.l1_groups: Tensor | None
        self.bounds: Tensor | None
        self.register_buffer("l1_groups", groups, persistent=False)
        self.register_buffer("bounds", limits, persistent=False)
        if family.in_sets and (label_smoothing or pos_weight):
            raise ConfigError("A choice takes no label_smoothing or pos_weight.")
        self.family = replace(family, smoothing=label_smoothing, pos_weight=positives)

        # Lightning reads the arguments from this frame, so they must describe the model as it is.
        in_features, num_classes = self.model.linear.in_features, family.classes
        multiclass, bias = settings.plain(family.multiclass), self.model.linear.bias is not None
        weight_decay, l1, lr = self.weight_decay, self.l1, self.lr
        self.save_hyperparameters(ignore=["model", "backbone"])
        self._fixed_by_subclass = settings.fixed_by_subclass(self)

        self.method: Method = OwnBatches()  # `fit` knows its rows beforehand, and sets another
        self.history: list[dict[str, float]] = []
        self.val_loss: float | None = None  # the latest of this epoch, on the first loader
        self.has_offset = False  # whether it has trained on batches with offsets
        self._index_watches = (IndexWatch(), IndexWatch())  # for evaluation and for training
        self._epoch_is_open = False
        self._evaluations: dict[int, Evaluation] = {}  # those under way, by loader

    def forward(self, x: Tensor | Mapping[str, Any]) -> Tensor:
        """Logits, without any offset."""
        rows = sole_input(x) if self.backbone is None else settings.features(self.backbone, x)
        if rows.shape[-1] != (width := self.model.linear.in_features):
            raise DataError(f"x must have {width} features, but its shape is {tuple(rows.shape)}.")
        (model,) = self._compiled or (self.model,)
        return model(rows)

    def to_classifier(self, classes: Sequence[Label] | None = None) -> Classifier:
        """A copy of the trained head. With a backbone, it takes that backbone's features."""
        model = self.model
        classifier = Classifier.of_layer(model.linear, classes, model.family, *model.coefficients())
        classifier.weight_decay, classifier.l1 = self.weight_decay, self.l1
        classifier.history = [dict(epoch) for epoch in self.history]
        classifier.data_spec = replace(classifier.data_spec, has_offset=self.has_offset)
        return classifier

    # Steps

    def configure_optimizers(self) -> Optimizer:
        if not isinstance(self.method, OwnBatches):
            return self.method.optimiser
        if self.solver == "auto":
            raise ConfigError(
                'solver "auto" needs all the rows at once: use torchlogit.fit(..., trainer={...}). '
                'On your own batches, use solver "adam" or "sgd".'
            )
        # The optimiser's own decay stays 0: it would shrink the bias too.
        kind = Adam if self.solver == "adam" else SGD
        return kind([each for each in self.parameters() if each.requires_grad], self.lr)

    def training_step(self, batch: Any, batch_idx: int = 0) -> Tensor | None:
        if isinstance(self.method, FullBatch):
            optimiser: Any = self.optimizers()
            optimiser.step()
            self.trainer.should_stop |= self.method.solver.converged
            return None
        logits, (_, y, weight, offset) = self._scored(batch)
        if offset is not None and not self.has_offset:
            is_padding = self.family.in_sets and not offset.nan_to_num(neginf=0).any()
            self.has_offset = not is_padding
        loss = self.method.mean_loss(self.family.loss(logits, y), weight)
        if self.weight_decay or self.l1:
            penalised = self.method.penalised(self.model.linear.weight)
            loss = loss.add(penalised.square().sum(), alpha=self.weight_decay / 2)
            if self.l1:
                loss = loss.add(self._l1_norm(penalised), alpha=self.l1)
        return loss

    def validation_step(self, batch: Any, batch_idx: int = 0, dataloader_idx: int = 0) -> None:
        self._evaluate(batch, batch_idx, dataloader_idx)

    def test_step(self, batch: Any, batch_idx: int = 0, dataloader_idx: int = 0) -> None:
        self._evaluate(batch, batch_idx, dataloader_idx)

    def predict_step(self, batch: Any, batch_idx: int = 0, dataloader_idx: int = 0) -> Tensor:
        """Probabilities, (rows, classes). A batch is x, or as for training."""
        batch = pair(batch) if isinstance(batch, Mapping) else batch
        parts = batch if isinstance(batch, list | tuple) else [batch]
        named = dict(zip(Minibatch._fields, parts, strict=False))
        return self.model.family.probabilities(shifted(self(named["x"]), named.get("offset")))

    def __setattr__(self, name: str, value: Any) -> None:
        # Lightning sets this some twenty times a step, and `nn.Module` would search each value
        # for parameters, which comes to a tenth of the step.
        if name == "_current_fx_name":
            self.__dict__[name] = value
        else:
            super().__setattr__(name, value)

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        if self.backbone is not None:
            self.backbone.eval()
        return self

    # Epochs

    def on_train_epoch_start(self) -> None:
        self.val_loss = None

    def on_train_batch_end(self, outputs: Any, batch: Any, batch_idx: int) -> None:
        if not self._epoch_is_open:
            self._epoch_is_open = True
        if self.bounds is not None:
            self.model.linear.weight.detach().clamp_(*self.bounds)
        # Now, so that validation and every callback's end of the epoch see the finished epoch.
        trainer = self.trainer
        last_batch = trainer.is_last_batch or batch_idx + 1 == trainer.num_training_batches
        if last_batch or trainer.global_step == trainer.max_steps:
            self._close_epoch()

    def on_train_epoch_end(self) -> None:
        if self._epoch_is_open:  # it was cut short
            self._close_epoch()

    def on_validation_epoch_end(self) -> None:
        self._close_evaluations()

    def on_test_epoch_end(self) -> None:
        self._close_evaluations()

    # Checkpoints

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint["history"], checkpoint["has_offset"] = self.history, self.has_offset
        for name in self._fixed_by_subclass:  # or loading would pass it a second time
            checkpoint.get(self.CHECKPOINT_HYPER_PARAMS_KEY, {}).pop(name, None)
        if isinstance(self.method, OwnBatches):
            checkpoint["own_batches"] = self.method.state_dict()

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        weights = checkpoint["state_dict"]
        if self.backbone is None and any(name.startswith("backbone.") for name in weights):
            raise ConfigError(
                "This checkpoint has a backbone's weights, but not its code. Pass the network as "
                "load_from_checkpoint(path, backbone=...)."
            )
        if weights["model.linear.weight"].dtype == torch.float64:
            self.model.double()  # or loading would round the weights
        self.history = checkpoint.get("history", [])
        self.has_offset = checkpoint.get("has_offset", False)
        if "own_batches" in checkpoint:
            self.method.load_state_dict(checkpoint["own_batches"])

    # What the steps share

    @property
    def _ranks(self) -> Ranks:
        return Ranks(self.trainer.global_rank, self.trainer.world_size)

    def _l1_norm(self, weight: Tensor) -> Tensor:
        if (groups := self.l1_groups) is None:
            return weight.abs().sum()
        sizes = torch.zeros_like(weight[0]).index_add_(0, groups, torch.ones_like(weight[0]))
        return (norms(weight, groups) * sizes.sqrt()).sum()

    def _scored(self, batch: object) -> tuple[Tensor, Minibatch]:
        """The logits, by `forward` as a subclass may have it, and the batch made sound."""
        sound = batch if isinstance(batch, Minibatch) else unpack(batch)
        # Under autocast the product is in half precision, which is too coarse for a loss.
        logits = self(sound.x).to(self.model.linear.weight.dtype)
        if sound is not batch:
            self._index_watches[self.training].check(sound.weight)
            sound = checked_batch(sound, self.model.family, logits.shape)
        return shifted(logits, sound.offset), sound

    def _close_epoch(self) -> None:
        self._epoch_is_open = False
        loss = self.method.end_epoch(self._ranks)
        self.history.append({"epoch": len(self.history), "train_loss": loss})
        if self.trainer.enable_validation:
            self.history[-1]["val_loss"] = math.nan if self.val_loss is None else self.val_loss
        if not math.isnan(loss):
            self._log("train_loss", loss)

    @torch.compiler.disable  # which would compile again for each batch that is kept
    def _evaluate(self, batch: object, batch_idx: int, index: int) -> None:
        loaders, sizes = self._loaders()
        if index not in self._evaluations or batch_idx == 0:
            self._evaluations[index] = Evaluation(loaders[index], self.device, self.metrics)
        logits, (_, y, weight, _) = self._scored(batch)
        self._evaluations[index].add(logits, y, self.family.loss(logits, y), weight)
        # Logged now, the values belong to this loader's own results.
        if batch_idx + 1 == sizes[index]:
            self._close_evaluations()

    def _close_evaluations(self) -> None:
        stage = "test" if self.trainer.testing else "val"
        several = len(self._loaders()[0]) > 1
        for index in list(self._evaluations):
            values = self._evaluations.pop(index).close(self._ranks, stage, self.model.family)
            suffix = f"/dataloader_idx_{index}" if several else ""  # as Lightning names them
            for name, value in values.items():
                self._log(f"{stage}_{name}{suffix}", value)
            if index == 0 and self.trainer.state.fn == "fit" and not self.trainer.sanity_checking:
                self.val_loss = values["loss"]
                if self.history and not self._epoch_is_open:
                    self.history[-1]["val_loss"] = self.val_loss

    def _loaders(self) -> tuple[list[object], list[int | float]]:
        """The loaders being evaluated, and each one's number of batches."""
        trainer = self.trainer
        loaders: Any = trainer.test_dataloaders if trainer.testing else trainer.val_dataloaders
        sizes = trainer.num_test_batches if trainer.testing else trainer.num_val_batches
        if len(sizes) == 1:
            wrapped = isinstance(loaders, list | tuple) and len(loaders) == 1
            return [loaders[0] if wrapped else loaders], sizes
        return list(CombinedLoader(getattr(loaders, "iterables", loaders)).flattened), sizes

    def _log(self, name: str, value: float) -> None:
        """The value is final and the same on every rank. As a float it would lose digits."""
        dtype = torch.float32 if self.device.type == "mps" else torch.float64
        self.log(
            name,
            torch.tensor(value, dtype=dtype, device=self.device),
            prog_bar=True,
            on_step=False,
            on_epoch=True,
            sync_dist=True,
            add_dataloader_idx=False,
            batch_size=1,
        )
