"""The optimum is reached, against scikit-learn and against exact Newton steps."""

from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from pytest import approx
from scipy import sparse
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import StandardScaler
from support import newton_gap, objective, plain_fit, problem

import torchlogit

seeds = st.integers(0, 10**6)


@given(
    seeds,
    st.integers(10, 200),
    st.integers(1, 30),
    st.integers(2, 5),
    st.floats(-4, 0),
    st.booleans(),
)
def test_answers_equal_scikit_learns(seed, rows, width, classes, exponent, as_sparse):
    x, y = problem(rows, width, classes, seed)
    x[x < -1] = 0
    weights, decay = np.random.default_rng(seed).integers(1, 4, rows), 10**exponent
    ours = plain_fit(
        sparse.csr_matrix(x) if as_sparse else x, y, weight_decay=decay, sample_weight=weights
    )
    peer = LogisticRegression(
        C=1 / (weights.sum() * decay), solver="newton-cg", tol=1e-11, max_iter=1000
    )
    peer.fit(x, y, sample_weight=weights)
    assert ours.weight.numpy() == approx(peer.coef_, abs=1e-5)
    assert ours.predict_proba(x).numpy() == approx(peer.predict_proba(x), abs=1e-6)


def awkward(name, x, y, random):
    if name == "units":
        x *= 10.0 ** random.integers(-6, 7, x.shape[1])
    elif name == "off centre":
        x[:, 0] += 1e5
    elif name == "rare class":
        y[3:][y[3:] == 0] = 1
    elif name == "rare indicators":
        x[:, 1:3] = random.random((len(x), 2)) < 4 / len(x)
    elif name == "constant and duplicate":
        x[:, 3], x[:, 4] = 7.3, x[:, 5]
    elif name == "nearly duplicate":
        x[:, 6] = x[:, 7] + 1e-4 * (x[:, 6] + (y == 1))
    elif name == "outliers":
        x[:, 7] = np.exp(3 * x[:, 7])
    elif name == "periodic":
        x[:, 2] *= np.arange(len(x)) % 10 == 0
    elif name == "sorted":
        order = y.argsort()
        x[:], y[:] = x[order], y[order]


TRICKS = ["units", "off centre", "rare class", "rare indicators", "constant and duplicate"]
TRICKS += ["nearly duplicate", "outliers", "periodic", "sorted"]


@settings(max_examples=14)
@given(
    seeds,
    st.sets(st.sampled_from(TRICKS)),
    st.sampled_from([2, 3]),
    st.sampled_from([1e-9, 1e-5, 1e-2]),
    st.sampled_from([1, 40]),
)
def test_large_float32_fits_reach_the_optimum_of_awkward_data(seed, tricks, classes, decay, signal):
    x, y = problem(180_000 // (classes - 1), 12, classes, seed, signal)
    for name in sorted(tricks):
        awkward(name, x, y, np.random.default_rng(seed))
    x = x.astype(np.float32)
    assert newton_gap(x, y, plain_fit(x, y, weight_decay=decay)) < 1e-6


@pytest.mark.parametrize(
    ("rows", "width", "classes", "decay", "signal"),
    [
        (30, 200, 3, 1e-4, 1),
        (700, 3100, 2, 1e-3, 1),
        (8000, 40, 10, 1e-8, 100),
        (4000, 600, 2, 1e-6, 30),
    ],
)
def test_wide_and_nearly_separable_fits_reach_the_optimum(rows, width, classes, decay, signal):
    x, y = problem(rows, width, classes, signal=signal)
    x = (x + 3 * x[:, :1]).astype(np.float32)
    assert newton_gap(x, y, plain_fit(x, y, weight_decay=decay)) < 1e-6


@pytest.mark.parametrize("rows", [300, 250_000])
@pytest.mark.parametrize(("size", "every"), [(1e5, 10**6), (1e8, 10**6), (1e11, 10**6), (1e7, 100)])
def test_extreme_rows_that_are_easy_to_fit_do_not_hide_their_columns_signal(rows, size, every):
    x, y = problem(rows, 9, signal=2)
    extreme = np.arange(rows) % every == 7
    weights = np.where(extreme, 0, 1)
    expected = plain_fit(x, y, weight_decay=1e-4 / weights.mean(), sample_weight=weights)
    column = int(expected.weight.abs().argmax())
    x[extreme, column], y[extreme] = size, expected.weight[0, column] > 0
    fitted = plain_fit(x.astype(np.float32), y, weight_decay=1e-4)
    torch.testing.assert_close(fitted.weight, expected.weight, atol=1e-3, rtol=0)


@pytest.mark.parametrize("classes", [2, 3])
def test_large_sparse_fits_equal_scikit_learns(classes):
    random = np.random.default_rng(0)
    rows, columns = (
        np.repeat(np.arange(60_000), 45),
        (20_000 ** random.random(60_000 * 45)).astype(int),
    )
    x = sparse.csr_matrix((np.full(len(rows), 0.15, np.float32), (rows, columns)))
    y = (
        x @ random.standard_normal((x.shape[1], classes)) + random.gumbel(size=(60_000, classes))
    ).argmax(1)
    ours = torchlogit.fit(x, y, weight_decay=1e-4)
    peer = LogisticRegression(C=1 / 6, solver="newton-cg", tol=1e-8).fit(x.astype(float), y)
    best = objective(x, y, peer.coef_, peer.intercept_, 1e-4)
    assert objective(x, y, ours.weight, ours.bias, 1e-4) == approx(best, rel=1e-6)


@given(
    seeds,
    st.sampled_from([2, 3, 4]),
    st.sampled_from([(40, 80), (200, 10)]),
    st.floats(-3, -1),
    st.sampled_from([0, 0.01]),
    st.booleans(),
)
def test_l1_meets_the_optimality_conditions_with_exact_zeros(
    seed, classes, shape, exponent, decay, as_sparse
):
    x, y = problem(*shape, classes, seed)
    x[:, 1], l1 = x[:, 0], 10**exponent
    fitted = plain_fit(sparse.csr_matrix(x) if as_sparse else x, y, l1=l1, weight_decay=decay)
    weight = fitted.weight.numpy()
    residual = (fitted.predict_proba(x).numpy() - np.eye(classes)[y])[:, -len(weight) :]
    gradient = residual.T @ x / len(x) + decay * weight
    assert np.abs(residual.mean(0)).max() < 1e-8
    assert np.all(np.abs(gradient[weight == 0]) <= l1 * (1 + 1e-6))
    assert gradient[weight != 0] == approx(-l1 * np.sign(weight[weight != 0]), rel=1e-5)


@pytest.mark.parametrize("classes", [2, 3])
@pytest.mark.parametrize("multiclass", ["softmax", "ovr"])
def test_a_strong_l1_with_no_intercept_leaves_nothing(classes, multiclass):
    fitted = plain_fit(*problem(classes=classes), l1=10, intercept=False, multiclass=multiclass)
    assert not fitted.weight.any()


@pytest.mark.parametrize("classes", [2, 3])
def test_elastic_net_equals_saga(classes):
    x, y = problem(300, 20, classes)
    peer = LogisticRegression(
        C=1 / (300 * 0.04), l1_ratio=0.5, solver="saga", tol=1e-10, max_iter=10**4, random_state=0
    )
    if getattr(peer, "penalty", None) == "l2":  # before scikit-learn 1.8, which ignored l1_ratio
        peer.set_params(penalty="elasticnet")
    peer.fit(x, y)
    ours = plain_fit(x, y, l1=0.02, weight_decay=0.02)
    assert ours.weight.numpy() == approx(peer.coef_, abs=1e-6)
    assert np.array_equal(ours.weight == 0, peer.coef_ == 0) and (peer.coef_ == 0).any()


def test_l1_on_thousands_of_sparse_columns_checks_them_all():
    random = np.random.default_rng(0)
    x = sparse.random_array((20_000, 6000), density=0.005, random_state=random, format="csr")
    y = (x @ random.standard_normal(6000) + random.logistic(size=20_000) > 0).astype(int)
    fitted = torchlogit.fit(x, y, l1=6e-5)
    weight, gradient = (
        fitted.weight[0].numpy(),
        x.T @ (fitted.predict_proba(x)[:, 1].numpy() - y) / len(y),
    )
    assert 2000 < np.count_nonzero(weight) < 5000
    assert np.abs(gradient[weight == 0]).max() <= 6e-5 * 1.0001
    assert gradient[weight != 0] == approx(-6e-5 * np.sign(weight[weight != 0]), rel=1e-4)


def test_the_default_is_c_of_one_on_standardised_columns():
    x, y = problem(classes=3)
    x = x * [1e-8, 1, 1e8, 5, 1] + [0, 100, 0, 0, 0]
    scaled = StandardScaler().fit_transform(x)
    peer = LogisticRegression(solver="newton-cg", tol=1e-12).fit(scaled, y)
    assert torchlogit.fit(x, y).predict_proba(x).numpy() == approx(
        peer.predict_proba(scaled), abs=1e-7
    )


@pytest.mark.parametrize("scale", [1e-25, 1e25])
def test_large_float32_fits_do_not_depend_on_extreme_units(scale):
    x, y = problem(300_000, 8)
    scaled = (x * [scale, *[1] * 7]).astype(np.float32)
    expected = torchlogit.fit(x, y).predict_proba(x[:50])
    torch.testing.assert_close(
        torchlogit.fit(scaled, y).predict_proba(scaled[:50]), expected, atol=1e-3, rtol=0
    )


def test_weights_that_sum_to_one_keep_the_default_penalty():
    x, y = problem()
    assert torchlogit.fit(x, y, sample_weight=np.full(300, 1 / 300)).weight_decay == approx(1 / 300)
    assert torchlogit.fit(x, y, sample_weight=np.full(300, 2)).weight_decay == approx(1 / 600)


def test_running_out_of_epochs_is_an_error():
    with pytest.raises(torchlogit.ConvergenceError, match="after 2 epochs. Raise max_epochs"):
        torchlogit.fit(*problem(), max_epochs=2)


@pytest.mark.parametrize("solver", ["sgd", "adam"])
@pytest.mark.parametrize(
    ("classes", "store", "l1"),
    [(2, np.asarray, 0), (3, sparse.csr_matrix, 0), (2, np.asarray, 0.02)],
)
def test_minibatches_minimise_the_same_objective_on_sorted_unscaled_rows(
    solver, classes, store, l1
):
    x, y = problem(600, 6, classes)
    x, y = (x * [1, 1000, 0.01, 1, 1, 1] + 5)[y.argsort()], np.sort(y)
    options = {"weight_decay": 0.01, "l1": l1, "sample_weight": 1 + np.arange(600) % 3}
    fits = [
        plain_fit(store(x), y, **options, **more)
        for more in ({}, {"solver": solver, "early_stopping": 0, "max_epochs": 40})
    ]
    best, reached = (objective(x, y, each.weight, each.bias, **options) for each in fits)
    assert reached == approx(best, rel=2e-3)
    assert (fits[1].weight == 0).any() == bool(l1)


def test_bfloat16_minibatches_come_close_to_the_optimum():
    x, y = problem(30_000, 40, 3)
    x, options = x.astype(np.float32), {"solver": "adam", "early_stopping": 0, "max_epochs": 10}
    full, mixed = (
        torchlogit.fit(x, y, **options, trainer=t) for t in (None, {"precision": "bf16-mixed"})
    )
    assert not torch.equal(full.weight, mixed.weight)
    assert mixed.history[-1]["train_loss"] == approx(
        torchlogit.fit(x, y).history[-1]["train_loss"], rel=2e-3
    )


def test_a_diverging_run_fails_with_advice():
    with pytest.raises(torchlogit.ConvergenceError, match="diverged.*Lower lr"):
        torchlogit.fit(*problem(), solver="sgd", lr=1e6)


def test_one_seed_gives_one_result():
    first, again, other = (
        torchlogit.fit(*problem(), solver="adam", seed=seed) for seed in (1, 1, 2)
    )
    assert torch.equal(first.weight, again.weight)
    assert not torch.equal(first.weight, other.weight)


@pytest.mark.parametrize("solver", ["auto", "sgd", "adam"])
def test_early_stopping_restores_the_best_epoch(solver):
    x, y = problem(160, 60)
    fitted = plain_fit(x[:80], y[:80], solver=solver, validation=(x[80:], y[80:]), early_stopping=3)
    losses = [epoch["val_loss"] for epoch in fitted.history]
    assert fitted.best_epoch == np.argmin(losses) == len(losses) - 4
    assert fitted.evaluate(x[80:], y[80:])["log_loss"] == approx(min(losses))


@given(seeds, st.sampled_from(["ovr", "softmax"]), st.booleans(), st.booleans())
@settings(max_examples=8)
def test_each_of_the_lassos_models_meets_the_conditions_for_an_optimum(
    seed, multiclass, intercept, elastic
):
    x, y = problem(400, 30, 3, seed, signal=3)
    x[x < 0.3] = 0
    options = {"l1": 0.005, "weight_decay": 0.01 * elastic, "intercept": intercept}
    with mock.patch(
        "torchlogit.core.solvers.proximal._is_worth_writing_out", lambda *_, **__: False
    ):
        fits = [plain_fit(x, y, multiclass=multiclass, **options)]
    for rows in (x, sparse.csr_array(x)):
        fits.append(plain_fit(rows, y, multiclass=multiclass, **options))
    for fitted in fits:
        logits, weight = fitted.logits(x), fitted.weight.numpy()
        chances = logits.sigmoid() if multiclass == "ovr" else logits.softmax(1)
        pull = (np.eye(3)[y] - chances.numpy()).T @ x / len(y) - fitted.weight_decay * weight
        assert pull[weight != 0] == approx(0.005 * np.sign(weight[weight != 0]), abs=1e-7)
        assert abs(pull).max() < 0.005 + 1e-7 and (weight == 0).any()
