"""Metrics against torchmetrics, and against scikit-learn for weights and degenerate input."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx
from sklearn import metrics as sk
from torchmetrics import functional as tm

import torchlogit
from torchlogit import DataError, metrics

seeds = st.integers(0, 10**6)
tasks = st.sampled_from(["binary", "multiclass", "multilabel"])
averages = st.sampled_from(["macro", "micro", "weighted", None])


def sample(seed, task, rows=60):
    """Probabilities with many ties, decisions and labels; every class occurs in both."""
    random = np.random.default_rng(seed)
    if task == "multiclass":
        p = random.integers(1, 5, (rows, 4)) + np.arange(4) / 11
        p, labels = p / p.sum(1, keepdims=True), random.integers(4, size=(2, rows))
        labels[:, :4] = np.arange(4)
    else:
        shape = (rows,) if task == "binary" else (rows, 4)
        p, labels = (
            (random.integers(7, size=shape) + 0.45) / 7,
            random.integers(2, size=(2, *shape)),
        )
        labels[:, 0], labels[:, 1] = 0, 1
    return torch.from_numpy(p), *torch.from_numpy(labels)


def same(ours, theirs):
    assert np.asarray(ours) == approx(np.asarray(theirs), abs=1e-6)


@given(seeds, tasks, averages)
def test_decision_metrics_equal_torchmetrics(seed, task, average):
    _, decided, actual = sample(seed, task)
    peer = {"task": task, "num_classes": 4, "num_labels": 4}
    same(metrics.confusion_matrix(decided, actual), tm.confusion_matrix(decided, actual, **peer))
    same(metrics.accuracy(decided, actual), tm.accuracy(decided, actual, average="micro", **peer))
    same(metrics.mcc(decided, actual), tm.matthews_corrcoef(decided, actual, **peer))
    ours = {} if task == "binary" else {"average": average}
    for mine, theirs in (
        (metrics.precision, tm.precision),
        (metrics.recall, tm.recall),
        (metrics.f1, tm.f1_score),
    ):
        same(mine(decided, actual, **ours), theirs(decided, actual, average=average, **peer))
    same(
        metrics.fpr(decided, actual, **ours),
        1 - tm.specificity(decided, actual, average=average, **peer),
    )


@given(seeds, tasks, averages)
def test_ranking_metrics_equal_torchmetrics(seed, task, average):
    p, _, actual = sample(seed, task)
    peer = {"task": task, "num_classes": 4, "num_labels": 4}
    if (task, average) != ("multiclass", "micro"):
        ours = {} if task == "binary" else {"average": average}
        for mine, theirs in (
            (metrics.auroc, tm.auroc),
            (metrics.average_precision, tm.average_precision),
        ):
            same(mine(p, actual, **ours), theirs(p, actual, average=average, **peer))
    first = (lambda v: v) if task == "binary" else (lambda v: v[0])
    roc, pr = first(metrics.roc_curve(p, actual)), first(metrics.pr_curve(p, actual))
    for mine, theirs in zip(roc[:2], tm.roc(p, actual, **peer), strict=False):
        same(mine, first(theirs))
    for mine, theirs in zip(pr[:2], tm.precision_recall_curve(p, actual, **peer), strict=False):
        same(mine, first(theirs)[:-1].flip(0))


@given(seeds)
def test_probability_metrics_equal_torchmetrics_and_scikit_learn(seed):
    for task in ("binary", "multiclass"):
        p, decided, actual = sample(seed, task)
        same(
            metrics.calibration_error(p, actual, 17),
            tm.calibration_error(p, actual, task, 17, num_classes=4),
        )
        same(metrics.brier(p, actual), sk.brier_score_loss(actual, p))
        same(
            metrics.log_loss(p.logit() if task == "binary" else p.log(), actual),
            sk.log_loss(actual, p),
        )
        same(
            metrics.balanced_accuracy(decided, actual),
            tm.recall(
                decided, actual, "multiclass", num_classes=int(actual.max()) + 1, average="macro"
            ),
        )
    same(metrics.top_k_accuracy(p, actual, 2), tm.accuracy(p, actual, task, num_classes=4, top_k=2))
    same(metrics.prediction_bias(p, actual), p.mean(0) - actual.bincount() / len(actual))
    same(
        metrics.auroc(p, actual, average="micro"),
        sk.roc_auc_score(actual, p, multi_class="ovr", average="micro"),
    )


@given(seeds, tasks)
def test_a_weight_of_two_is_the_row_twice_and_zero_is_no_row(seed, task):
    p, decided, actual = sample(seed, task)
    weights = torch.from_numpy(np.random.default_rng(seed).integers(4, size=len(p)))
    weights[:4] = 1
    decisions = [
        "accuracy",
        "precision",
        "recall",
        "fpr",
        "f1",
        "mcc",
        "balanced_accuracy",
        "confusion_matrix",
    ]
    scores = [
        "auroc",
        "average_precision",
        "brier",
        "prediction_bias",
        "calibration_error",
        "bias_by_bucket",
    ]
    for names, predicted in ((decisions, decided), (scores, p), (["log_loss"], p - 0.5)):
        for metric in (getattr(metrics, name) for name in names):
            repeated = (each.repeat_interleave(weights, 0) for each in (predicted, actual))
            same(metric(predicted, actual, sample_weight=weights), metric(*repeated))


@given(seeds)
def test_a_threshold_read_off_a_curve_reproduces_its_point(seed):
    p, _, actual = sample(seed, "binary")
    for fpr, tpr, threshold in zip(*metrics.roc_curve(p, actual), strict=True):
        same(
            [metrics.fpr(p > threshold, actual), metrics.recall(p > threshold, actual)], [fpr, tpr]
        )
    for precision, _, threshold in zip(*metrics.pr_curve(p, actual), strict=True):
        same(metrics.precision(p > threshold, actual), precision)


@given(seeds, tasks, st.integers(1, 60))
def test_metric_classes_do_not_depend_on_batching(seed, task, size):
    p, decided, actual = sample(seed, task)
    kinds = torchlogit.torchmetrics
    for metric, function, predicted in (
        (kinds.F1(average="macro"), lambda *v: metrics.f1(*v, average="macro"), decided),
        (kinds.MCC(), metrics.mcc, decided),
        (kinds.AveragePrecision(), metrics.average_precision, p),
        (kinds.CalibrationError(), metrics.calibration_error, p),
    ):
        for batch in zip(predicted.split(size), actual.split(size), strict=True):
            metric.update(*batch)
        same(metric.compute(), function(predicted, actual))


def counted(tp, tn, fp, fn):
    return [1] * tp + [0] * tn + [1] * fp + [0] * fn, [1] * tp + [0] * tn + [0] * fp + [1] * fn


def test_worked_values():
    assert metrics.recall(*counted(5, 6, 3, 2)) == approx(5 / 7)
    assert metrics.precision(*counted(3, 4, 2, 1)) == approx(0.6)
    assert metrics.bias_by_bucket([0.2, 0.3, 0.9], [0, 1, 1], bins=2).tolist() == approx(
        [-0.25, -0.1]
    )
    assert metrics.top_k_accuracy([[1, 1, 1, 1]], [2], k=1) == 0.25


def test_the_confusion_matrix_names_its_cells_and_axes():
    matrix = metrics.confusion_matrix(*counted(5, 6, 3, 2))
    assert (matrix.tp, matrix.tn, matrix.fp, matrix.fn) == (5, 6, 3, 2)
    assert str(matrix).split() == "actual \\ predicted 0 1 0 TN 6 FP 3 1 FN 2 TP 5".split()  # noqa: SIM905


def test_decisions_can_be_the_users_own_labels():
    decided, actual = ["spam", "ham", "spam"], ["spam", "spam", "spam"]
    assert metrics.recall(decided, actual, positive="spam") == approx(2 / 3)
    assert metrics.precision(decided, actual, positive="ham") == 0
    assert metrics.accuracy([-1, 40, 7], [-1, 7, 7]) == approx(2 / 3)
    with pytest.raises(DataError, match="name one as positive"):
        metrics.f1(decided, actual)


def test_undefined_is_nan_and_a_constant_predictor_has_no_correlation():
    assert math.isnan(metrics.precision([0, 0], [0, 1]))
    assert math.isnan(metrics.accuracy([], []))
    assert metrics.mcc([1] * 10, [1] * 9 + [0]) == 0


@pytest.mark.parametrize(
    ("metric", "predicted", "actual", "message"),
    [
        (metrics.accuracy, [0.2, 0.9], [0, 1], "not scores or probabilities"),
        (metrics.accuracy, [math.nan, 1], [0, 1], "NaN at row 0"),
        (metrics.auroc, [0.2, 0.9], [0, 1, 1], "2 predictions, but actual has 3"),
        (metrics.auroc, [0, 1], [0.2, 0.9], "must hold 0 or 1"),
        (metrics.log_loss, [1.0, 2.0], [-1, 1], "row 0 .*must be 0 or 1, not -1"),
        (metrics.log_loss, [[1.0, 2, 3]], [3], "index from 0 to 2"),
    ],
)
def test_bad_input_is_refused(metric, predicted, actual, message):
    with pytest.raises(DataError, match=message):
        metric(predicted, actual)
