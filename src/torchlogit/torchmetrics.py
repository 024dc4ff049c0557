"""`torchmetrics.Metric` classes over `torchlogit.metrics`, for users' own Lightning modules.

Each keeps what it is given and calls its function once, so the result cannot depend on batching.
"""

import inspect
from collections.abc import Callable
from typing import ClassVar

import torch
from torch import Tensor
from torchmetrics import Metric
from torchmetrics.utilities import dim_zero_cat

from torchlogit import metrics
from torchlogit.errors import ConfigError, quote, suggest
from torchlogit.results.metrics.inputs import as_actual, as_tensor, as_weights

_FOR_METRIC = (
    *("compute_on_cpu", "compute_with_cache", "sync_on_compute", "dist_sync_on_step"),
    *("process_group", "dist_sync_fn", "distributed_available_fn"),
)


class _Kept(Metric):
    """Keywords such as `average` go to the function, and those such as `sync_on_compute` do not."""

    function: ClassVar[Callable[..., float | Tensor | metrics.ConfusionMatrix]]
    full_state_update = False
    is_differentiable = False
    higher_is_better: bool | None = True
    predicted: list[Tensor]
    actual: list[Tensor]
    weights: list[Tensor]

    def __init__(self, **keywords: object) -> None:
        super().__init__(**{key: keywords.pop(key) for key in _FOR_METRIC if key in keywords})
        _, _, *known = inspect.signature(type(self).function).parameters
        for key in keywords:
            if key not in known:
                raise ConfigError(f"Unknown option {quote(key)}. {suggest(key, known)}")
        self.keywords = keywords
        for name in ("predicted", "actual", "weights"):
            self.add_state(name, [], dist_reduce_fx="cat")

    def update(
        self, predicted: Tensor, actual: Tensor, sample_weight: Tensor | None = None
    ) -> None:
        predicted = as_tensor(predicted, "predicted")
        weights = as_weights(sample_weight, predicted)
        actual = as_actual(actual, predicted)
        if weights is None:
            weights = torch.ones(len(predicted), dtype=torch.float64, device=predicted.device)
        self.predicted.append(predicted.clone())
        self.actual.append(actual.clone())
        self.weights.append(weights.clone())

    def compute(self) -> Tensor:
        if not len(self.weights):
            return torch.tensor(torch.nan, device=self.device)
        predicted, actual, weights = map(dim_zero_cat, (self.predicted, self.actual, self.weights))
        weighted = {} if (weights == 1).all() else {"sample_weight": weights}
        value = type(self).function(predicted, actual, **weighted, **self.keywords)
        if isinstance(value, metrics.ConfusionMatrix):
            value = value.counts
        return torch.as_tensor(value, dtype=torch.float64, device=predicted.device)


class Accuracy(_Kept):
    function = metrics.accuracy


class BalancedAccuracy(_Kept):
    function = metrics.balanced_accuracy


class Precision(_Kept):
    function = metrics.precision


class Recall(_Kept):
    function = metrics.recall


class FPR(_Kept):
    function = metrics.fpr
    higher_is_better = False


class F1(_Kept):
    function = metrics.f1


class MCC(_Kept):
    function = metrics.mcc


class Confusion(_Kept):
    function = metrics.confusion_matrix
    higher_is_better = None


class AUROC(_Kept):
    function = metrics.auroc


class AveragePrecision(_Kept):
    function = metrics.average_precision


class TopKAccuracy(_Kept):
    function = metrics.top_k_accuracy


class LogLoss(_Kept):
    function = metrics.log_loss
    higher_is_better = False


class Brier(_Kept):
    function = metrics.brier
    higher_is_better = False


class PredictionBias(_Kept):
    function = metrics.prediction_bias
    higher_is_better = None


class CalibrationError(_Kept):
    function = metrics.calibration_error
    higher_is_better = False
