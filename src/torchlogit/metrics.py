"""Metrics as functions of (predicted, actual). None guesses what it is given; undefined is NaN.

All take tensors, arrays or lists, and `sample_weight`. `average` is "macro", "micro", "weighted",
or None for a tensor with a value for each class. By default two classes give the value for the
positive one, and more give the macro mean. A label of NaN or -100 is no label.

Metrics of scores, logits and probabilities also take a fractional `actual`, where a row counts as
that share of a row in each class. A 2-D `actual` holds classes if each row sums to 1, and is
otherwise multi-label. `soft` says which instead.
"""

from torchlogit.results.metrics.confusion import ConfusionMatrix
from torchlogit.results.metrics.decisions import (
    accuracy,
    balanced_accuracy,
    confusion_matrix,
    expected_cost,
    f1,
    fpr,
    mcc,
    precision,
    recall,
)
from torchlogit.results.metrics.logits import evaluate
from torchlogit.results.metrics.probabilities import (
    bias_by_bucket,
    brier,
    calibration_curve,
    calibration_error,
    log_loss,
    prediction_bias,
)
from torchlogit.results.metrics.ranking import (
    auroc,
    average_precision,
    gains,
    pr_curve,
    roc_curve,
    top_k_accuracy,
)

__all__ = [
    "ConfusionMatrix",
    "accuracy",
    "auroc",
    "average_precision",
    "balanced_accuracy",
    "bias_by_bucket",
    "brier",
    "calibration_curve",
    "calibration_error",
    "confusion_matrix",
    "evaluate",
    "expected_cost",
    "f1",
    "fpr",
    "gains",
    "log_loss",
    "mcc",
    "pr_curve",
    "precision",
    "prediction_bias",
    "recall",
    "roc_curve",
    "top_k_accuracy",
]
