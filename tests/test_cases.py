"""Faults reported against other tools, each with an answer in closed form."""

import math

import numpy as np
import polars as pl
import pytest
import torch
from pytest import approx
from support import coefficients, plain_fit

import torchlogit
from torchlogit import TorchlogitWarning, metrics
from torchlogit.data.labels.loading import load_training
from torchlogit.fitting.preparation import prepare
from torchlogit.options.groups import Options

LN3, LN9 = math.log(3), math.log(9)


def close(values):
    return approx(values, rel=1e-8, abs=1e-9, nan_ok=True)


def positive(classifier, data):
    return classifier.predict_proba(data)[:, 1].tolist()


def test_two_groups_give_their_log_odds(g):
    fitted = plain_fit(*g)
    assert coefficients(fitted) == close([-LN3, LN9])
    assert fitted.summary()["se"][1] == close(1.6329931619)
    assert fitted.evaluate(*g)["log_loss"] == close(0.5623351446)


def test_a_feature_on_a_timestamp_scale(g):
    x, y = 1e9 + 16 * g[0], g[1]
    fitted = plain_fit(x, y)
    assert coefficients(fitted) == close([-137326537.182126, LN9 / 16])
    assert positive(fitted, x[3:5]) == approx([0.25, 0.75], abs=1e-7)
    assert fitted.summary()["se"][1] == close(0.1020620726)
    assert plain_fit(x, y, weight_decay=0.125).weight.item() == close(0.1359147401)


def test_quasi_separation_is_reported_and_firth_is_finite(g):
    x, y = g[0], [0, 0, 0, 1, 1, 1, 1, 1]
    with pytest.raises(torchlogit.SeparationError, match='Quasi.*"x0".*firth=True.*weight_decay'):
        plain_fit(x, y)
    assert coefficients(plain_fit(x, y, weight_decay=0.125)) == close([0.0297001506, 1.0296979676])
    firth = torchlogit.fit(x, y, firth=True)
    assert coefficients(firth) == close([math.log(3 / 7), math.log(21)])
    assert firth.summary()["se"][1] == close(1.9920476822)


@pytest.mark.parametrize(("named", "sign"), [("churn", 1), ("stay", -1), (None, -1)])
def test_the_positive_class_can_be_named(g, named, sign):
    fitted = plain_fit(g[0], np.where(g[1], "churn", "stay"), positive=named)
    assert fitted.positive == fitted.classes[1] == (named or "stay")
    assert coefficients(fitted) == close([-sign * LN3, sign * LN9])
    assert fitted.predict([[0], [1]]).tolist() == ["stay", "churn"]


def test_class_weights_move_decisions_and_leave_probabilities_true():
    x, y = np.repeat([[0.0], [1.0]], [8, 4], axis=0), [1] + [0] * 7 + [1, 1, 0, 0]
    fitted = plain_fit(x, y, class_weight="balanced")
    assert positive(fitted, [[0], [1]]) == close([0.125, 0.5])
    assert fitted.threshold == close(0.25)
    assert fitted.predict([[0], [0.6]]).tolist() == [0, 1]
    assert plain_fit(x, y).predict([[0], [0.6]]).tolist() == [0, 0]


@pytest.mark.parametrize("scale", [1, 10])
def test_row_weights_equal_repeated_rows_and_zero_equals_absent(g, scale):
    x, y = np.vstack([g[0], [[1000]]]), [*g[1], 0]
    weights = scale * np.array([2, 1, 1, 1, 1, 3, 1, 1, 0])
    fitted = plain_fit(x, y, sample_weight=weights, survey=False)
    assert coefficients(fitted) == close([-math.log(4), math.log(20)])
    assert fitted.summary()["se"][1] == close(1.5652475842 / math.sqrt(scale))
    penalised = plain_fit(x, y, sample_weight=weights, weight_decay=0.125)
    assert coefficients(penalised) == close([-0.2717447485, 0.8453774984])


def test_an_unseen_level_scores_as_the_training_average(g):
    table = pl.DataFrame({"colour": np.where(g[0][:, 0], "red", "blue"), "y": g[1]})
    fitted = plain_fit(table, target="y", weight_decay=0.125)
    assert coefficients(fitted) == close([0, -0.5052400863, 0.5052400863])
    for each in (fitted, plain_fit(table, target="y")):
        with pytest.warns(TorchlogitWarning, match='"colour": 2 rows') as caught:
            assert positive(each, pl.DataFrame({"colour": ["green", "teal"]})) == close([0.5, 0.5])
        assert len(caught) == 1


def test_labels_need_not_be_indices(g):
    y = [-1, -1, 7, 40, -1, 7, 40, 40]
    fitted = plain_fit(g[0], y)
    assert fitted.classes == [-1, 7, 40]
    assert fitted.predict_proba([[0], [1]]).flatten().tolist() == close(
        [0.5, 0.25, 0.25, 0.25, 0.25, 0.5]
    )
    assert fitted.predict([[0], [1]]).tolist() == [-1, 40]
    with pytest.warns(TorchlogitWarning, match="undefined for class 7"):  # which is never predicted
        assert fitted.evaluate(g[0], y)["log_loss"] == close(1.0397207708)
    assert coefficients(plain_fit(g[0], 2 * g[1] - 1)) == close([-LN3, LN9])


def test_the_penalty_is_on_the_mean_loss_and_spares_the_bias(g):
    expected = close([-0.3343601988, 0.6687203975])
    assert coefficients(plain_fit(*g, weight_decay=0.125)) == expected
    assert coefficients(plain_fit(*g, weight_decay=None)) == expected
    assert (
        coefficients(plain_fit(np.vstack([g[0]] * 2), [*g[1]] * 2, weight_decay=0.125)) == expected
    )
    lasso = torchlogit.fit(*g, l1=0.0625, standardize=False)
    assert coefficients(lasso) == close([math.log(3 / 5), 1.0216512475])


def test_softmax_is_applied_once():
    module = torchlogit.LogisticModule(1, 3).double()
    module.model.assign(torch.zeros(3, 1), torch.tensor([math.log(8), 0, 0], dtype=torch.float64))
    x, y = torch.zeros(1, 1), torch.tensor([0])
    assert module.model.predict_proba(x)[0].tolist() == close([0.8, 0.1, 0.1])
    assert module.training_step((x, y)).item() == close(0.2231435513)
    assert metrics.log_loss(module(x), y) == close(0.2231435513)


def test_saturated_logits_keep_their_order():
    logits, y = torch.tensor([41.0, 42, 43, 44]), [0, 1, 0, 1]
    assert metrics.auroc(logits, y) == 0.75
    assert metrics.average_precision(logits, y) == close(5 / 6)
    assert metrics.log_loss(logits, y) == close(21)


@pytest.mark.parametrize("size", [4, 2, 1])
def test_logits_are_never_taken_for_probabilities(size):
    logits, y = torch.tensor([0.2, 0.4, -1, -0.5]).double(), torch.tensor([1, 1, 0, 0])
    kinds = torchlogit.torchmetrics
    auroc, loss, accuracy = kinds.AUROC(), kinds.LogLoss(), kinds.Accuracy()
    for batch, labels in zip(logits.split(size), y.split(size), strict=True):
        auroc.update(batch, labels)
        loss.update(batch, labels)
        accuracy.update(batch > 0, labels)
    assert [m.compute().item() for m in (auroc, accuracy, loss)] == approx([1, 1, 0.4746231984])
    with pytest.raises(torchlogit.DataError, match="between 0 and 1"):
        metrics.brier(logits, y)


def test_auroc_of_one_class_is_undefined():
    p = torch.tensor([0.2, 0.6, 0.9], dtype=torch.float64)
    assert math.isnan(metrics.auroc(p, [1, 1, 1])) and math.isnan(metrics.auroc(p, [0, 0, 0]))
    assert metrics.log_loss(p.logit(), [1, 1, 1]) == close(0.7418746840)
    p, y = [[0.7, 0.2, 0.1], [0.6, 0.3, 0.1], [0.2, 0.7, 0.1], [0.3, 0.5, 0.2]], [0, 0, 1, 1]
    assert metrics.auroc(p, y, average=None).tolist() == close([1, 1, math.nan])
    with pytest.warns(TorchlogitWarning, match="class 2"):
        assert metrics.auroc(p, y) == 1


def test_a_score_at_the_threshold_is_negative(g):
    fitted = plain_fit(*g)
    fitted.weight, fitted.bias = torch.ones(1, 1).double(), torch.zeros(1).double()
    x, y = [[-LN3], [0], [0], [LN3]], [0, 0, 1, 1]
    results = fitted.evaluate(x, y)
    assert [results[k] for k in ("tp", "fp", "tn", "fn", "precision", "recall")] == [
        1,
        0,
        2,
        1,
        1,
        0.5,
    ]
    assert results["auroc"] == 0.875
    assert math.isnan(fitted.evaluate(x, y, threshold=positive(fitted, x)[-1])["precision"])
    assert fitted.predict(torch.tensor([[1e-8], [1e-30]])).tolist() == [1, 1]


def test_the_penalty_is_chosen_by_log_loss(g):
    x, y = np.vstack([g[0]] * 2), [*g[1]] * 2
    fitted = plain_fit(x, y, weight_decay=[10, 1, 0.1, 0.01], folds=2, groups=np.repeat([0, 1], 8))
    losses = [0.6915992078, 0.6788735271, 0.6150894959, 0.5656834822]
    assert [point["val_loss"] for point in fitted.path] == close(losses)
    assert fitted.weight_decay == 0.01
    assert coefficients(fitted) == close([-0.9124530817, 1.8249061633])


@pytest.mark.parametrize("size", [1, 2, 4])
def test_weights_are_not_normalised_within_a_batch(size):
    x, y = np.zeros((4, 1)), [0, 0, 0, 1]
    options = {"solver": "sgd", "batch_size": size, "early_stopping": 0, "max_epochs": 60}
    assert positive(plain_fit(x, y, sample_weight=[1, 1, 1, 3], **options), x[:1]) == approx(
        [0.5], abs=0.02
    )
    weighted = plain_fit(x, y, class_weight={0: 1, 1: 3}, **options)
    assert positive(weighted, x[:1]) == approx([0.25], abs=0.02)
    assert metrics.log_loss([-LN3] * 4, y, sample_weight=[1, 1, 1, 3]) == close(0.8369882168)


def test_a_constant_column_gets_no_coefficient(g):
    x = np.hstack([g[0], np.full((8, 1), 7.3)])
    assert coefficients(plain_fit(x, g[1], weight_decay=0.125)) == close(
        [-0.3343601988, 0.6687203975, 0]
    )
    with pytest.warns(TorchlogitWarning, match='"x1": constant'):
        fitted = plain_fit(x, g[1])
    assert coefficients(fitted) == close([-LN3, LN9, 0])
    assert math.isnan(fitted.summary()["se"][2])


def test_columns_are_matched_by_name(g):
    table = pl.DataFrame({"u": [*g[0][:, 0]] * 2, "v": [0] * 8 + [1] * 8, "y": [*g[1]] * 2})
    fitted = plain_fit(table, target="y")
    assert coefficients(fitted) == close([-LN3, LN9, 0])
    assert positive(fitted, pl.DataFrame({"v": [0, 1], "u": [1, 0]})) == close([0.75, 0.25])
    with pytest.raises(torchlogit.DataError, match='no column "v"'):
        fitted.predict(table.drop("v"))


def test_worked_values_of_the_model():
    model = torchlogit.LogisticRegression(3)
    model.assign(torch.tensor([[2.0, -1, 5]]), torch.tensor([1.0]))
    x = torch.tensor([[0.0, 10, 2], [2, 5, 0]])  # the second lies on w.x + b = 0
    assert model(x).flatten().tolist() == [1, 0]
    assert model.predict_proba(x)[:, 1].tolist() == approx([0.731, 0.5], abs=5e-4)


def test_the_gradient_of_the_log_likelihood_is_the_summed_residual_times_x():
    x, y = torch.tensor([[-1.0], [1], [1], [-1]]).double(), torch.tensor([0, 1, 0, 0])
    family = torchlogit.LogisticRegression(1).family
    problem = prepare(load_training(x, y, Options()), family, Options(), x.device).problem
    gradient = problem.objective().evaluate(torch.tensor([[0.5, 0.25]]).double()).gradient
    residual = y - (0.5 * x[:, 0] + 0.25).sigmoid()
    assert (-4 * gradient[0]).tolist() == close([(residual @ x).item(), residual.sum().item()])
