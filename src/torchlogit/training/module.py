"""The Lightning modules."""

import math
from typing import Any

import torch
from lightning import LightningModule
from torch import Tensor

from torchlogit.errors import ConvergenceError, DataError
from torchlogit.fitting.problem import Problem, Validation
from torchlogit.metrics.inputs import check_indices
from torchlogit.model.likelihood import likelihood_of
from torchlogit.model.regression import LogisticRegression
from torchlogit.options import checks
from torchlogit.options.groups import checked
from torchlogit.solvers import Solver


class LogisticModule(LightningModule):
    """Logistic regression for your own `Trainer`, on batches of (x, y) or (x, y, weight).

    `model` is a `LogisticRegression`, or its number of features. `y` holds class indices, or 0
    and 1 for each label. It logs `train_loss`, `val_loss` and `test_loss`: weighted means over the
    epoch, without the penalty. Unlike `fit`, it takes features as they come, so scale them first.
    """

    def __init__(
        self,
        model: LogisticRegression | int | None = None,
        num_classes: int = 2,
        *,
        in_features: int = 0,
        multiclass: Any = "softmax",
        weight_decay: float = 0.0,
        solver: str = "adam",
        lr: float | None = None,
    ) -> None:
        super().__init__()
        if not isinstance(model, LogisticRegression):
            model = LogisticRegression(model or in_features, num_classes, multiclass=multiclass)
        self.model = model
        self.weight_decay = checked("weight_decay", checks.number(0), weight_decay)
        self.solver = checked("solver", checks.choice("sgd", "adam"), solver)
        self.lr = checked(
            "lr", checks.number(0, strict=True), lr or (0.01 if solver == "adam" else 0.1)
        )
        self.likelihood = likelihood_of(model.structure, torch.device("cpu"))
        self.history: list[dict[str, float]] = []
        self.val_loss: float | None = None  # of the current epoch
        self.resumed_at = 0  # epochs done before the Trainer started counting
        self._sums: dict[str, Tensor] = {}  # by stage: loss, weight, rows
        self._mean_weight: Tensor | None = None

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        structure = self.model.structure
        checkpoint["history"] = self.history
        checkpoint[self.CHECKPOINT_HYPER_PARAMS_KEY] = {  # for `load_from_checkpoint`
            "model": self.model.linear.in_features,
            "num_classes": structure.classes,
            "multiclass": structure.multiclass,
            **{name: getattr(self, name) for name in ("weight_decay", "solver", "lr")},
        }

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self.history = checkpoint["history"]

    def forward(self, x: Tensor) -> Tensor:
        return self.model(x)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        # The optimiser's own decay stays 0: it would shrink the bias too.
        return (torch.optim.Adam if self.solver == "adam" else torch.optim.SGD)(
            self.parameters(), self.lr
        )

    def training_step(self, batch: Any, batch_idx: int = 0) -> Tensor | None:
        loss = self._summed_loss(batch, "train")
        # Not the batch's own weight, or the objective would depend on the batch size.
        _, weight, rows = self._sums["train"]
        mean_weight = weight / rows if self._mean_weight is None else self._mean_weight
        loss = loss / (len(batch[0]) * mean_weight.clamp(min=1e-30).to(loss))
        return loss + self.weight_decay / 2 * self.model.linear.weight.square().sum()

    def validation_step(self, batch: Any, batch_idx: int = 0) -> None:
        self._summed_loss(batch, "val")

    def test_step(self, batch: Any, batch_idx: int = 0) -> None:
        self._summed_loss(batch, "test")

    def predict_step(self, batch: Any, batch_idx: int = 0) -> Tensor:
        return self.model.predict_proba(batch if isinstance(batch, Tensor) else batch[0])

    def on_train_epoch_start(self) -> None:
        self.val_loss = None

    def on_train_epoch_end(self) -> None:
        if "train" in self._sums:
            self._record(self._close("train"))

    def on_validation_epoch_end(self) -> None:
        self.val_loss = self._close("val")

    def on_test_epoch_end(self) -> None:
        self._close("test")

    def _unpacked(self, batch: Any) -> tuple[Tensor, Tensor, Tensor | None]:
        if not isinstance(batch, list | tuple) or len(batch) not in (2, 3):
            raise DataError("Each batch must be (x, y) or (x, y, weight).")
        (x, y, *rest), structure = batch, self.model.structure
        multilabel, width = structure.kind == "multilabel", self.model.linear.in_features
        shape = (len(x), structure.outputs) if multilabel else (len(x),)
        if x.shape[1:] != (width,) or y.numel() != math.prod(shape):
            raise DataError(
                f"A batch must have x of shape {(len(x), width)} and y of shape {shape}, "
                f"not {tuple(x.shape)} and {tuple(y.shape)}."
            )
        check_indices(y, 2 if multilabel else structure.classes, "y")
        if rest and (rest[0].numel() != len(x) or not (rest[0] >= 0).all()):
            raise DataError("A batch's weights must be one number, 0 or more, for each row.")
        return x, y.reshape(shape), rest[0].flatten() if rest else None

    def _summed_loss(self, batch: Any, stage: str) -> Tensor:
        x, y, weights = self._unpacked(batch)
        losses = self.likelihood.loss(self(x), y)
        weight = torch.ones_like(losses) if weights is None else weights.to(losses)
        loss = (losses * weight).sum()
        sums = torch.stack([loss.detach(), weight.sum(), loss.new_tensor(len(x))])
        self._sums[stage] = self._sums.get(stage, 0) + (sums if sums.is_mps else sums.double())
        return loss

    def _close(self, stage: str) -> float:
        # Sum, then divide: ranks hold different numbers of rows.
        loss, weight, rows = self.trainer.strategy.reduce(self._sums.pop(stage), reduce_op="sum")
        if stage == "train":
            self._mean_weight = weight / rows
        if not loss.isfinite():
            raise ConvergenceError(
                f"The {stage} loss is not finite. Check x for NaN, scale it, or lower lr."
            )
        self.log(f"{stage}_loss", loss / weight, prog_bar=True, sync_dist=True)
        return float(loss / weight)

    def _record(self, train_loss: float) -> None:
        scored = {} if self.val_loss is None else {"val_loss": self.val_loss}
        self.history.append({"epoch": len(self.history), "train_loss": train_loss, **scored})


class SolverModule(LogisticModule):
    """How `fit` trains: an epoch is one step of a solver that holds the data."""

    def __init__(
        self,
        model: LogisticRegression,
        solver: Solver,
        problem: Problem,
        validation: Validation | None,
        *,
        logs: bool,
    ) -> None:
        super().__init__(model)
        self.automatic_optimization = False
        self.minimiser, self.problem, self.validation, self.logs = solver, problem, validation, logs
        model.assign(*problem.coefficients(solver.theta))

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return self.minimiser

    def training_step(self, batch: Any, batch_idx: int = 0) -> None:
        optimiser: Any = self.optimizers()
        with torch.no_grad():
            optimiser.step()
            coefficients = self.problem.coefficients(self.minimiser.theta)
            self.model.assign(*coefficients)
            self.val_loss = self.validation.loss(*coefficients) if self.validation else None
        self._record(self.minimiser.losses[-1])
        for name, value in list(self.history[-1].items())[1:] if self.logs else ():
            loss = self.minimiser.theta.new_tensor(value)
            self.log(name, loss, prog_bar=True, on_step=True, on_epoch=False)
        self.trainer.should_stop |= self.minimiser.converged
