"""Calibrating and scoring the logits of any network."""

import numpy as np
import pytest
import torch
from pytest import approx
from sklearn import metrics as peer
from sklearn.linear_model import LogisticRegression
from support import problem
from torch.nn import functional as F

import torchlogit
from torchlogit import metrics


def overconfident(classes, rows=600):
    random = np.random.default_rng(classes)
    true = 1.5 * random.standard_normal((rows, classes))
    y = (true + random.gumbel(size=true.shape)).argmax(1)
    return torch.from_numpy(3 * true + np.arange(classes) / 2), torch.from_numpy(y)


@pytest.mark.parametrize("classes", [2, 5])
@pytest.mark.parametrize("method", ["temperature", "platt", "vector"])
def test_a_calibration_minimises_the_log_loss(method, classes):
    logits, y = overconfident(classes)
    calibrator = torchlogit.calibrate(logits, y, method)
    scale, shift = (each.requires_grad_() for each in calibrator.buffers())
    slopes = torch.autograd.grad(F.cross_entropy(calibrator(logits), y), (scale, shift))
    assert all(slope.abs().max() < 1e-6 for slope in slopes[: 1 if method == "temperature" else 2])
    assert torch.as_tensor(calibrator.temperature).mean().item() == approx(3, rel=0.25)
    assert bool(shift.any()) == (method != "temperature")
    assert calibrator(logits.half()).dtype == torch.float16


@pytest.mark.parametrize("method", ["temperature", "platt", "vector"])
def test_every_row_of_a_large_weighted_and_masked_set_counts(method):
    logits, y = overconfident(40, rows=8000)
    ruled_out = (torch.arange(8000)[:, None] % 7 == torch.arange(40) % 7) & (F.one_hot(y) == 0)
    weights = torch.linspace(0, 2, 8000, dtype=torch.float64)
    masked = logits.masked_fill(ruled_out, -torch.inf)
    calibrator = torchlogit.calibrate(masked, y, method, sample_weight=weights)
    scale, shift = (each.requires_grad_() for each in calibrator.buffers())
    scaled = calibrator(logits).masked_fill(ruled_out, -torch.inf)
    loss = (F.cross_entropy(scaled, y, reduction="none") * weights).mean()
    slopes = torch.autograd.grad(loss, (scale, shift))
    assert all(slope.abs().max() < 1e-5 for slope in slopes[: 1 if method == "temperature" else 2])


@pytest.mark.parametrize("shape", [(-1,), (-1, 1)])
def test_platt_scaling_is_a_logistic_regression_on_the_logit(shape):
    logits, y = overconfident(2)
    z, weights = logits.diff(), np.arange(600) % 3
    expected = LogisticRegression(C=np.inf, tol=1e-12).fit(z, y, weights).decision_function(z)
    calibrator = torchlogit.calibrate(z.view(shape), y, "platt", sample_weight=weights)
    assert calibrator(z.view(shape)) == approx(expected.reshape(shape), abs=1e-5)


def test_a_calibration_that_does_not_exist_is_refused():
    logits, y = overconfident(3)
    with pytest.raises(torchlogit.SeparationError, match="every one of these rows right"):
        torchlogit.calibrate(F.one_hot(y) + logits / 100, y)
    with pytest.raises(torchlogit.DataError, match="no better than chance"):
        torchlogit.calibrate(-logits, y)
    with pytest.raises(torchlogit.DataError, match="No row is of class 2"):
        torchlogit.calibrate(logits, y % 2, "vector")


@pytest.mark.parametrize("classes", [2, 7])
def test_any_logits_get_the_full_table(classes):
    logits, y = overconfident(classes)
    gaps = y.masked_fill(torch.arange(600) >= 500, -100)
    found = metrics.evaluate(logits.view(6, 100, -1).float().requires_grad_(), gaps.view(6, 100))
    p, y = logits.softmax(1)[:500].numpy(), y[:500]
    assert found["rows"] == 500
    assert found["accuracy"] == approx(peer.accuracy_score(y, p.argmax(1)))
    assert found["log_loss"] == approx(peer.log_loss(y, p))
    scores = p if classes > 2 else p[:, 1]
    assert found["auroc"] == approx(peer.roc_auc_score(y, scores, multi_class="ovr"))


def test_logits_beside_a_matrix_of_labels_are_multilabel():
    logits, y = overconfident(3)
    found = metrics.evaluate(logits, F.one_hot(y), soft=False, threshold=0.9, intervals=True)
    assert found["f1"] == approx(
        peer.f1_score(F.one_hot(y), logits.sigmoid() > 0.9, average="macro")
    )
    assert found["intervals"]["f1"][0] < found["f1"] < found["intervals"]["f1"][1]


@pytest.mark.parametrize("mask", [-1e4, -1e9, -torch.inf])
def test_a_masked_class_does_not_move_the_temperature(mask):
    logits, y = overconfident(4)
    masked = F.pad(logits, (0, 6), value=mask)
    expected = torchlogit.calibrate(logits, y).temperature
    assert torchlogit.calibrate(masked, y).temperature == approx(expected)
    with pytest.raises(torchlogit.DataError, match="row 0 .*rule out its label"):
        torchlogit.calibrate(masked, y + 4)


@pytest.mark.parametrize("huge", [1e4, 1e9, torch.inf])
@pytest.mark.parametrize("method", ["temperature", "platt", "vector"])
def test_a_row_that_is_rightly_certain_does_not_move_a_calibration(method, huge):
    logits, y = overconfident(5)
    expected = torchlogit.calibrate(logits[1:], y[1:], method)(logits[1:]).softmax(1)
    logits[0, y[0]] = huge
    found = torchlogit.calibrate(logits, y, method)(logits[1:]).softmax(1)
    assert found == approx(expected, abs=1e-5)


@pytest.mark.parametrize("method", ["temperature", "platt"])
def test_adding_a_huge_number_to_a_whole_row_does_not_move_a_calibration(method):
    logits, y = overconfident(5)
    expected = torchlogit.calibrate(logits, y, method).temperature
    logits[::50] += 1e9
    assert torchlogit.calibrate(logits, y, method).temperature == approx(expected, rel=1e-5)


@pytest.mark.parametrize("classes", [2, 5])
@pytest.mark.parametrize("method", ["platt", "vector"])
def test_logits_that_are_the_same_in_every_row_are_refused(method, classes):
    logits, y = overconfident(classes)
    with pytest.raises(torchlogit.DataError, match="do not vary"):
        torchlogit.calibrate(logits[:1].expand_as(logits), y, method)


def test_logits_that_are_all_certain_and_right_have_no_temperature():
    _, y = overconfident(5)
    with pytest.raises(torchlogit.SeparationError):
        torchlogit.calibrate(1e9 * F.one_hot(y), y)


def test_a_calibrator_has_float64_only_if_the_logits_do():
    x, y = problem(6000, 4, 4)
    logits = torch.from_numpy(x + np.eye(4)[y])
    wide, narrow = (torchlogit.calibrate(each, y, "vector") for each in (logits, logits.float()))
    assert {each.dtype for each in narrow.buffers()} == {torch.float32}  # which MPS can hold
    torch.testing.assert_close(narrow.scale.double(), wide.scale, atol=1e-5, rtol=0)
