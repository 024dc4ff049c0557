"""Every class of `torchlogit.torchmetrics`, over batches, against another library."""

import math

import numpy as np
import pytest
import torch
from pytest import approx
from sklearn import metrics as sk
from torch.nn import functional as F
from torchmetrics import Metric
from torchmetrics import functional as tm

from torchlogit import torchmetrics as ours

CLASSES = 6
TASKS = ("binary", "multiclass", "multilabel")


def peer(function, **fixed):
    def call(predicted, actual, task):
        sizes = {"num_labels" if task == "multilabel" else "num_classes": CLASSES}
        return function(predicted, actual, task=task, **sizes, **fixed)

    return call


def false_positive_rate(decided, actual, task):
    return 1 - peer(tm.specificity, average="macro")(decided, actual, task)


def balanced_accuracy(decided, actual, task):
    columns = zip(decided.view(len(actual), -1).T, actual.view(len(actual), -1).T, strict=True)
    return np.mean([sk.balanced_accuracy_score(y, each) for each, y in columns])


def log_loss(logits, actual, task):
    if task == "multiclass":
        return F.cross_entropy(logits, actual)
    return F.binary_cross_entropy_with_logits(logits, actual.double())


def brier(p, actual, task):
    if task == "multilabel":
        p, actual = p.flatten(), actual.flatten()
    return sk.brier_score_loss(actual, p)


def prediction_bias(p, actual, task):
    outcomes = F.one_hot(actual) if task == "multiclass" else actual
    return p.mean(0) - outcomes.double().mean(0)


def calibration_error(p, actual, task):
    if task == "multilabel":
        p, actual, task = p.flatten(), actual.flatten(), "binary"
    return tm.calibration_error(p, actual, task, n_bins=10, num_classes=CLASSES)


# What each class takes, its reference, and the tasks that it is for.
CHECKS = {
    "Accuracy": ("decisions", peer(tm.accuracy, average="micro"), TASKS),
    "BalancedAccuracy": ("decisions", balanced_accuracy, TASKS),
    "Precision": ("decisions", peer(tm.precision, average="macro"), TASKS),
    "Recall": ("decisions", peer(tm.recall, average="macro"), TASKS),
    "FPR": ("decisions", false_positive_rate, TASKS),
    "F1": ("decisions", peer(tm.f1_score, average="macro"), TASKS),
    "MCC": ("decisions", peer(tm.matthews_corrcoef), TASKS),
    "Confusion": ("decisions", peer(tm.confusion_matrix), TASKS),
    "AUROC": ("probabilities", peer(tm.auroc), TASKS),
    "AveragePrecision": ("probabilities", peer(tm.average_precision), TASKS),
    "TopKAccuracy": ("logits", peer(tm.accuracy, top_k=5), ["multiclass"]),
    "LogLoss": ("logits", log_loss, TASKS),
    "Brier": ("probabilities", brier, TASKS),
    "PredictionBias": ("probabilities", prediction_bias, TASKS),
    "CalibrationError": ("probabilities", calibration_error, TASKS),
}


def sample(task, rows=200):
    """Unbalanced classes and a biased model, so that no two metrics agree by symmetry."""
    random = np.random.default_rng(0)
    shape = (rows,) if task == "binary" else (rows, CLASSES)
    logits = torch.from_numpy(random.normal(size=shape))
    if task == "multiclass":
        noise = torch.from_numpy(random.gumbel(size=shape) + np.linspace(0, 1.5, CLASSES))
        actual, decisions, p = (logits + noise).argmax(1), logits.argmax(1), logits.softmax(1)
    else:
        noise = torch.from_numpy(random.logistic(size=shape))
        actual, decisions, p = (logits + noise > 1).long(), (logits > 0).long(), logits.sigmoid()
    return {"logits": logits, "decisions": decisions, "probabilities": p}, actual


def over_batches(metric, *columns):
    for batch in zip(*(column.split(37) for column in columns), strict=True):
        metric.update(*batch)
    return metric.compute().numpy()


def test_every_class_has_a_check():
    classes = {
        name
        for name, value in vars(ours).items()
        if isinstance(value, type) and issubclass(value, Metric) and value is not Metric
    }
    assert {name for name in classes if not name.startswith("_")} == set(CHECKS)


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize(
    ("name", "task"), [(name, task) for name, (*_, tasks) in CHECKS.items() for task in tasks]
)
def test_a_class_equals_its_reference(name, task, weighted):
    takes, reference, _ = CHECKS[name]
    inputs, actual = sample(task)
    columns = [inputs[takes], actual]
    copies = torch.arange(len(actual)) % 3 if weighted else 1
    expected = reference(*(column.repeat_interleave(copies, 0) for column in columns), task)
    if weighted:
        columns.append(copies)
    assert over_batches(getattr(ours, name)(), *columns) == approx(np.asarray(expected), abs=1e-6)


def test_classes_take_soft_labels_and_unlabelled_cells():
    inputs, actual = sample("multilabel")
    logits, shares = inputs["logits"], inputs["logits"].flip(0).softmax(1)
    found = over_batches(ours.LogLoss(soft=True), logits, shares)
    assert found == approx(F.cross_entropy(logits, shares).item())
    known = shares > 0.1
    found = over_batches(ours.LogLoss(), logits, actual.double().where(known, math.nan))
    assert found == approx(log_loss(logits[known], actual[known], "binary").item())


def test_the_classes_say_which_way_is_better_and_take_torchmetrics_keywords():
    from torchlogit.torchmetrics import F1, LogLoss

    assert (F1.higher_is_better, LogLoss.higher_is_better) == (True, False)
    assert not F1(sync_on_compute=False, average="macro").sync_on_compute
