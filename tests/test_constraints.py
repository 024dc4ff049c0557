"""Bounds, the group lasso, `max_features`, paths, priors and classes with no rows."""

from unittest import mock

import numpy as np
import polars as pl
import pytest
import torch
from pytest import approx
from scipy import sparse
from support import graded, mixed_table, plain_fit, problem, trainer
from torch.utils.data import DataLoader

import torchlogit
from torchlogit import ConfigError, DataError, SeparationError
from torchlogit.examples import path

pytestmark = pytest.mark.filterwarnings("ignore:::lightning", "ignore::torchlogit.MetricWarning")
CANCER = pl.read_csv(path("example:breast_cancer"))
X, Y = CANCER.drop("diagnosis").to_numpy(), (CANCER["diagnosis"] == "malignant").to_numpy()
#: From glmnet 4.1 at lambda = 0.01, with lower.limits = 0 and an upper limit of 0.1 on the second.
GLMNET = {
    "weight_decay": [
        0.2500765,
        0.1,
        0.0349591,
        0.0025028,
        30.240627,
        0,
        8.143619,
        26.85251,
        9.339488,
        0,
    ],
    "l1": [0.3025481, 0.1, 0, 0.0020115, 0, 0, 0.9342073, 63.731278, 4.237411, 0],
}
#: From adelie 1.1 at 0.05, on standardised columns. A group is the three forms of one measurement.
ADELIE = {
    0: [0.4264129, 0.3013042, 0.5142841],
    1: [0.1123333, -0.0093320, 0.1438840],
    7: [0.5758789, 0.0743508, 0.7041020],
}


def each_way(fit):
    """By products with the Hessian, by the Hessian itself, and on sparse rows."""
    with mock.patch(
        "torchlogit.core.solvers.proximal._is_worth_writing_out", lambda *_, **__: False
    ):
        yield fit(np.asarray)
    yield from map(fit, (np.asarray, sparse.csr_array))


def pull_of(fitted, x, y):
    """The gradient of the mean loss and the weight decay, with its sign changed."""
    logits = fitted.logits(x)
    chances = logits.sigmoid() if fitted.family.name == "ovr" else logits.softmax(1)
    return (np.eye(3)[y] - chances.numpy()).T @ x / len(
        y
    ) - fitted.weight_decay * fitted.weight.numpy()


@pytest.mark.parametrize("penalty", GLMNET)
def test_bounds_agree_with_glmnet(penalty):
    bounds = {name: [0, None] for name in CANCER.columns[:10]} | {"Mean_Texture": [0, 0.1]}
    fitted = torchlogit.fit(CANCER[:, :10], Y, bounds=bounds, **{penalty: 0.01})
    assert fitted.weight[0].tolist() == approx(GLMNET[penalty], rel=1e-5, abs=1e-7)
    assert fitted.weight[0, [1, 5]].tolist() == [0.1, 0]


@pytest.mark.parametrize("multiclass", ["softmax", "ovr"])
@pytest.mark.parametrize(("low", "high", "decay"), [(-0.2, 0.3, 0), (0.1, 1, 0.01)])
def test_a_bounded_fit_meets_the_conditions_for_an_optimum(multiclass, low, high, decay):
    x, y = problem(300, 12, 3, signal=3)
    x[x < 0.3] = 0
    options = {"bounds": [low, high], "weight_decay": decay, "multiclass": multiclass}
    for fitted in each_way(lambda store: plain_fit(store(x), y, **options)):
        weight = fitted.weight.numpy()
        assert (weight + pull_of(fitted, x, y)).clip(low, high) == approx(weight, abs=1e-7)
        assert weight.min() == low and weight.max() <= high


def test_a_bound_stops_separation_only_in_its_own_direction():
    x, y = problem(200, 2)
    x[:, 1] = y * (x[:, 1] > 1)
    assert plain_fit(x, y, bounds={1: [None, 4]}).weight[0, 1] == 4
    with pytest.raises(SeparationError, match='"x1"'):
        plain_fit(x, y, bounds={1: [-4, None]})


def test_a_columns_bound_spares_its_mark_of_a_gap_and_a_level_may_have_its_own():
    bounds = {"age": [1, None], "city=Oslo": [1, None]}
    fitted = torchlogit.fit(mixed_table(), target="bought", bounds=bounds)
    weights = dict(zip(fitted.feature_names, fitted.weight[0].tolist(), strict=True))
    assert (weights["age"], weights["city=Oslo"]) == (1, 1) and fitted.weight[0, 1] != 1
    assert "city=Lima" not in weights  # the reference, or all the levels could move together


def test_the_group_lasso_agrees_with_adelie():
    fitted = torchlogit.fit(X, Y, l1=0.05, l1_groups=np.arange(30) % 10)
    by_group = (fitted.weight[0].numpy() * X.std(0)).reshape(3, 10).T
    assert by_group[[*ADELIE]] == approx(np.array([*ADELIE.values()]), abs=1e-6)
    assert np.count_nonzero(by_group) == 9


@pytest.mark.parametrize("multiclass", ["softmax", "ovr"])
def test_a_group_is_over_all_classes_and_meets_the_conditions_for_an_optimum(multiclass):
    x, y = problem(300, 12, 3, signal=3)
    x, groups = x * (x > 0.3) * np.geomspace(0.1, 3, 12), np.array(list("aabbbcddddef"))
    options = {"l1": 0.02, "l1_groups": groups, "multiclass": multiclass}
    for fitted in each_way(lambda store: plain_fit(store(x), y, **options)):
        assert not fitted.weight.all()
        for own in groups == np.unique(groups)[:, None]:
            weight, pull = fitted.weight.numpy()[:, own], pull_of(fitted, x, y)[:, own]
            reach = 0.02 * own.sum() ** 0.5
            if weight.any():
                assert pull == approx(reach * weight / np.linalg.norm(weight), abs=1e-7)
            assert np.linalg.norm(pull) <= reach + 1e-7


def test_terms_enter_whole():
    options = {"formula": "bought ~ spline(income, 4) + city + noise", "l1_groups": "terms"}
    table = mixed_table().with_columns(noise=pl.Series(list("pqrs") * 75))
    for more, used in (({"l1": 0.02}, 7), ({"max_features": 1}, 4)):
        weight = torchlogit.fit(table, **options, **more).weight[0]
        assert weight[:used].all() and not weight[used:].any()


def test_minibatches_and_a_module_keep_bounds_and_groups():
    x, y = problem(400, 4, signal=3)
    batches = [(torch.tensor(x).float(), torch.tensor(y))] * 150
    slowly = {"solver": "sgd", "batch_size": 100, "max_epochs": 25, "early_stopping": 0}
    for options in ({"bounds": [-0.3, 0.4]}, {"l1": 0.05, "l1_groups": [0, 0, 0, 1]}):
        module = torchlogit.LogisticModule(4, solver="sgd", lr=0.5, **options)
        trainer(max_epochs=1).fit(module, DataLoader(batches, None))
        for fitted in (plain_fit(x, y, **options, **slowly), module.to_classifier()):
            assert fitted.weight == approx(plain_fit(x, y, **options).weight, abs=0.03)


@pytest.mark.parametrize("most", [1, 3, 5])
def test_max_features_refits_the_first_to_enter_glmnets_path(most):
    columns = sorted([27, 22, 20, 7, 21][:most])  # on a grid of 3,000 strengths
    fitted = torchlogit.fit(X, Y, max_features=most)
    assert fitted.weight[0].nonzero()[:, 0].tolist() == columns
    assert fitted.weight[:, columns] == approx(torchlogit.fit(X[:, columns], Y).weight)
    assert fitted.feature_means == approx(X.mean(0))


def test_max_features_picks_within_each_fold():
    x, y = problem(100, 500, signal=0)
    assert torchlogit.cross_validate(x, y, folds=3, max_features=5).metrics["auroc"] < 0.65


@pytest.mark.parametrize(("name", "allowed"), [("l1", 0.02), ("weight_decay", 0.1)])
def test_a_search_keeps_the_coefficients_of_its_path(name, allowed):
    x, y = problem(600, 5, 3, signal=2)
    torchlogit.fit(x, y, **{name: [0.1, 0.01]}).save("model")
    table = torchlogit.load("model").coefficient_path()
    for strength, term, coef, label in table.iter_rows():
        expected = torchlogit.fit(x, y, **{name: strength}).weight[label, int(term[1:])]
        assert coef == approx(expected.item(), abs=allowed / 10 + allowed * abs(coef))
    assert len(table) > 15
    lines = torchlogit.plots.coefficient_path(torchlogit.load("model")).lines
    assert len(lines) == len(table) // 2 + 1


def test_one_standard_error_looks_on_a_grid_as_fine_as_glmnets():
    fitted = torchlogit.fit(*problem(300, 8), l1="1se", folds=3)
    best = min(fitted.path, key=lambda line: line["val_loss"])
    stronger = [line for line in fitted.path if line["l1"] > fitted.l1]
    assert stronger[-1]["l1"] < 1.048 * fitted.l1
    assert min(line["val_loss"] for line in stronger) > best["val_loss"] + best["val_loss_se"]


@pytest.mark.parametrize("classes", [2, 3])
def test_a_prior_reweights_the_probabilities_by_bayes_rule(classes):
    x, y = problem(300, 3, classes)
    seen = np.bincount(y) / len(y)
    shares = np.r_[0.9, 0.1 * seen[1:] / seen[1:].sum()]
    expected = torchlogit.fit(x, y).predict_proba(x).numpy() * shares / seen
    fitted = torchlogit.fit(x, y, prior={0: 0.9})
    assert fitted.predict_proba(x).numpy() == approx(expected / expected.sum(1, keepdims=True))
    assert fitted.prior == approx(shares)


def test_a_goal_and_a_cross_validation_are_for_the_rows_that_a_prior_describes():
    x, y = problem(20_000, 2, signal=2)
    kept = (y == 0) | (np.arange(len(y)) % 10 == 0)
    rare, options = (x[kept], y[kept]), {"prior": {1: y[kept].mean()}}
    fitted = torchlogit.fit(x, y, threshold={"min_precision": 0.5}, **options)
    assert fitted.evaluate(*rare)["precision"] == approx(0.5, abs=0.04)
    found = torchlogit.cross_validate(x, y, folds=2, **options).metrics["log_loss"]
    assert found == approx(fitted.evaluate(*rare)["log_loss"], rel=0.05)


@pytest.mark.parametrize("present", [[0, 1, 3], [1, 3]])
def test_a_class_with_no_rows_is_as_in_fit_many(present):
    x, y = problem(100, 3, len(present))
    y = np.array(present)[y]
    fitted = torchlogit.fit(x, y, classes=range(5))
    assert fitted.predict_proba(x) == approx(
        torchlogit.fit_many(x, y[None], num_classes=5).predict_proba(x)[0], abs=1e-5
    )


@pytest.mark.parametrize("multiclass", ["softmax", "ovr", "ordinal"])
@pytest.mark.parametrize("present", [[2], [0, 3], [1, 2, 4]])
def test_a_class_with_no_rows_is_never_predicted_and_changes_no_other(multiclass, present):
    x, y = graded(90, 2, len(present))
    options = {
        "multiclass": multiclass,
        "class_weight": "balanced",
        "weight_decay": [0.1],
        "folds": 2,
    }
    torchlogit.fit(x, np.array(present)[y], classes=range(5), **options).save("model")
    fitted = torchlogit.load("model")
    expected = torchlogit.fit(x, y, **options).predict_proba(x) if present[1:] else 1
    assert fitted.predict_proba(x)[:, present] == approx(expected, abs=1e-9)
    assert set(fitted.predict(10 * x)) <= set(present)
    assert np.isfinite(fitted.evaluate(x, np.arange(90) % 5)["log_loss"])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"bounds": [1, 0]}, "low <= high"),
        ({"bounds": {"x9": [0, 1]}}, 'bounds names "x9"'),
        ({"bounds": [0, 1], "weight_decay": 0, "inference": True}, "bounds or max_features"),
        ({"bounds": [0, 1], "l1": 0.1, "l1_groups": "terms"}, "does not go with l1_groups"),
        ({"l1": 0.1, "l1_groups": [0, 1]}, "2 values, but the matrix has 5"),
        ({"max_features": 2, "l1": 0.1}, "does not go with l1"),
        ({"max_features": 1, "unpenalized": [0, 1]}, "more columns than max_features"),
        ({"prior": {0: 0.5, 1: 0.2}}, "sum to 0.7"),
        ({"max_features": 2, "bounds": [0.1, None]}, "bounds must allow that"),
        ({"max_features": 2, "l1_groups": [0] * 5}, "first group to enter has 5"),
        ({"classes": [0, 1, 2], "bounds": [0, 1]}, "no row is 2"),
        ({"prior": {7: 0.5}}, "prior names 7"),
    ],
)
def test_a_bad_option_is_refused_with_its_cause(options, message):
    with pytest.raises((ConfigError, DataError), match=message):
        torchlogit.fit(*problem(), **options)


def test_validation_rows_may_have_any_shares_under_a_prior():
    x, y = problem(20_000, 2, signal=2)
    kept = (y == 0) | (np.arange(len(y)) % 10 == 0)
    options = {"prior": {1: y[kept].mean()}, "threshold": "f1"}
    sampled, real = (
        torchlogit.fit(x, y, validation=(x[k], y[k]), **options) for k in (y >= 0, kept)
    )
    assert real.threshold == approx(sampled.threshold, abs=0.06)
    assert real.history[-1]["val_loss"] == approx(sampled.history[-1]["val_loss"], rel=0.03)


def test_counts_under_a_prior_are_scored_as_their_trials_are():
    x, y = graded(200, 2, 4)
    rows, options = np.arange(200), {"prior": {1: 0.05}, "folds": 2, "weight_decay": 0.01}
    counted = torchlogit.cross_validate(x, y, trials=3, **options).metrics
    singly = (np.arange(3) < y[:, None]).ravel()
    expanded = torchlogit.cross_validate(x.repeat(3, 0), singly, groups=rows.repeat(3), **options)
    assert counted["log_loss"] == approx(expanded.metrics["log_loss"], rel=0.1)


@pytest.mark.parametrize("options", [{"prior": {1: 0.02}}, {"classes": [0, 1, 2]}])
def test_a_probe_is_scored_as_a_cross_validation_is(options):
    x, y = map(torch.from_numpy, problem(100, 2))
    found = torchlogit.probe(torch.nn.Identity(), [(x, y)], weight_decay=0.1, **options).metrics
    expected = torchlogit.cross_validate(x, y, weight_decay=0.1, **options).metrics
    assert found["log_loss"] == approx(expected["log_loss"])


def test_an_empty_class_has_no_line_and_no_errors_and_suits_the_command_line(cli, blank_plots):
    x, y = problem(200, 2, 3)
    options = {"classes": [9, 0, 1, 2], "weight_decay": 0, "cluster": np.arange(200) % 40}
    torchlogit.fit(x, y, **options).save("model")
    with pytest.warns(torchlogit.InferenceWarning, match="no row is 9"):
        table = torchlogit.load("model").summary()
    assert table["coef"].to_numpy() == approx(
        torchlogit.fit(x, y, weight_decay=0).summary()["coef"]
    )
    unbiased = torchlogit.fit(x, y, classes=range(4), intercept=False)
    assert unbiased.module.predict_proba(torch.tensor(x)).detach() == approx(
        unbiased.predict_proba(x)
    )
    assert cli("train", "example:infert", "--classes", "[0, 1, 2]", "--out", "run")[0] == 0
