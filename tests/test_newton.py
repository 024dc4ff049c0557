"""The smooth solver on awkward problems: its answers, and its work counted in passes."""

import os
import runpy
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from pytest import approx
from scipy import optimize, sparse, special
from sklearn import datasets
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import scale
from support import newton_gap, objective, plain_fit, problem

import torchlogit
from torchlogit.core.matrix.dense import Dense
from torchlogit.core.objective.objective import Objective
from torchlogit.core.solvers import plans, preconditioners
from torchlogit.data.labels.loading import load_training
from torchlogit.fitting.preparation import chosen_family, prepare
from torchlogit.options.groups import Options

DIFFERENTIAL = runpy.run_path(str(Path(__file__).parents[1] / "scripts" / "differential.py"))
QUICK_SHAPES = [(300, 10, 2), (500, 20, 4), (60, 150, 2), (50, 80, 5)]


@pytest.fixture
def passes(monkeypatch):
    """A list that gains an item for each gradient and each product with the Hessian."""
    made = []

    def counted(method):
        def call(*arguments):
            made.append(method.__name__)
            return method(*arguments)

        return call

    for name in ("evaluate", "hessian_product"):
        monkeypatch.setattr(Objective, name, counted(getattr(Objective, name)))
    return made


@pytest.mark.parametrize("seed", range(33))
def test_awkward_problems_agree_with_a_float64_newton(seed):
    case = DIFFERENTIAL["make_case"](seed, QUICK_SHAPES)
    assert DIFFERENTIAL["verdict"](case, case.fit())[1] == ""


def test_the_differential_run_notices_a_fit_that_is_short():
    case = DIFFERENTIAL["make_case"](0, QUICK_SHAPES)
    fitted = case.fit()
    assert DIFFERENTIAL["gap"](case, replace(fitted, weight=0.99 * fitted.weight)) > 1e-6


def raw_cancer():
    return datasets.load_breast_cancer(return_X_y=True)


def scaled_digits():
    x, y = datasets.load_digits(return_X_y=True)
    return scale(x), y


def heavy_counts():
    random = np.random.default_rng(0)
    x = DIFFERENTIAL["heavy_counts"](random, 3000, 600)
    y = x @ random.standard_normal(600) + random.logistic(size=3000) > 0
    return sparse.csr_array(x), y.astype(int)


def few_wide_rows():
    return problem(100, 1751, 12)


def many_classes():
    random = np.random.default_rng(0)
    y = np.arange(3000) % 300
    return random.standard_normal((300, 8))[y] + random.standard_normal((3000, 8)), y


@pytest.mark.parametrize(
    ("make", "most"),
    [
        (raw_cancer, 15),
        (scaled_digits, 80),
        (heavy_counts, 65),
        (few_wide_rows, 35),
        (many_classes, 36),
    ],
)
def test_passes_are_few_and_end_where_the_gradient_vanishes(make, most, passes):
    x, y = make()
    fitted = torchlogit.fit(x, y, standardize=False)
    assert len(passes) <= most
    weight = fitted.weight.numpy()
    residual = (fitted.predict_proba(x).numpy() - np.eye(y.max() + 1)[y])[:, -len(weight) :]
    gradient = (x.T @ residual).T + weight  # of the summed loss, with C = 1
    loss = fitted.history[-1]["train_loss"] * len(y)
    assert (gradient**2).sum() / 2 < 1e-5 * (
        loss + (weight**2).sum() / 2
    )  # a loose bound on the gap


@pytest.mark.parametrize(
    ("kind", "classes", "options", "most"),
    [
        ("rare_pixels", 10, {}, 60),
        ("huge_rows", 30, {}, 200),
        ("huge_rows", 30, {"standardize": False}, 400),
        ("correlated", 10, {"weight_decay": 1e-8}, 550),
        ("correlated", 200, {}, 70),
    ],
)
def test_hard_kinds_of_data_take_few_products(kind, classes, options, most, passes):
    random = np.random.default_rng(0)
    x = DIFFERENTIAL[kind](random, 8000, 100 if classes < 100 else 40).astype("f4")
    logits = DIFFERENTIAL["true_features"](x, None) @ random.normal(size=(x.shape[1], classes))
    y = (logits / 2 + random.gumbel(size=logits.shape)).argmax(1)
    torchlogit.fit(x, y, **options)
    assert passes.count("hessian_product") <= most


def test_blocks_take_only_memory_that_is_free(monkeypatch):
    x, y = problem(4000, 300, 200)
    options = Options(standardize=False)
    data = load_training(x.astype("f4"), y, options)
    made = prepare(data, chosen_family(data, options), options, torch.device("cpu")).problem
    for free, best in ((10**9, "blocks"), (10**8, "rotated")):  # the blocks take 72 MB
        monkeypatch.setattr(
            "torchlogit.core.matrix.placement.free_bytes", lambda _, free=free: free
        )
        assert plans.ladder(made.objective())[-1].kind == best


def test_sparse_rows_sorted_by_label_reach_the_optimum():
    random, rows = np.random.default_rng(1), 400_000
    edges = [(0, 2), (2, 7), (7, 307)]
    columns = np.stack([random.integers(*edge, rows) for edge in edges], 1).ravel()
    x = sparse.csr_array((np.ones(3 * rows, "f4"), columns, np.arange(0, 3 * rows + 1, 3)))
    y = (x @ random.standard_normal((307, 3)) + random.gumbel(size=(rows, 3))).argmax(1)
    x, y = x[y.argsort(kind="stable")], np.sort(y)

    def objective(flat):
        weight, bias = np.split(flat.reshape(3, -1), [-1], axis=1)
        logs = special.log_softmax(x @ weight.T + bias.T, 1)
        residual = np.exp(logs) - np.eye(3)[y]
        gradient = np.c_[(x.T @ residual).T + weight, residual.sum(0)]
        return (weight**2).sum() / 2 - logs[np.arange(rows), y].sum(), gradient.ravel()

    fitted = torchlogit.fit(x, y)
    ours = np.c_[fitted.weight, fitted.bias].ravel()
    limits = {"ftol": 0, "maxiter": 15}
    best = optimize.minimize(objective, ours, jac=True, method="L-BFGS-B", options=limits)
    assert objective(ours)[0] == approx(best.fun, rel=1e-6)


def test_rare_levels_with_widely_spread_weights_do_not_stall():
    random = np.random.default_rng(0)
    x = DIFFERENTIAL["rare_levels"](random, 11_000, 200).astype("f4")
    y = (x @ random.standard_normal(200) + random.logistic(size=11_000) > 0).astype(int)
    weights = 10 ** random.uniform(-6, 6, 11_000)
    case = DIFFERENTIAL["Case"](x, y, weights, 1 / weights.sum(), True, False)
    fitted = case.fit()
    assert len(fitted.history) <= 40
    assert DIFFERENTIAL["gap"](case, fitted) <= 1e-6


def test_a_smaller_team_of_threads_than_planned_gives_the_same_answer():
    x, y = problem(5000, 200, 5)
    np.savez("rows.npz", x=x.astype("f4"), y=y)
    code = "import torchlogit; torchlogit.fit('rows.npz', standardize=False).save('model')"
    limits = {"OMP_NUM_THREADS": "2", "OMP_THREAD_LIMIT": "1", "ONEDNN_MAX_CPU_ISA": "AVX2"}
    subprocess.run([sys.executable, "-c", code], env=os.environ | limits, timeout=120, check=True)
    assert newton_gap(x.astype("f4"), y, torchlogit.load("model")) < 1e-6


def test_empty_sparse_columns_change_nothing():
    x, y = problem(400, 30, 3)
    narrow = sparse.csr_array(x * (x > 0.5))
    wide = sparse.csr_array((narrow.data, narrow.indices * 1000, narrow.indptr), (400, 30_000))
    expected, fitted = torchlogit.fit(narrow, y), torchlogit.fit(wide, y)
    torch.testing.assert_close(fitted.weight[:, ::1000], expected.weight)
    assert fitted.weight.count_nonzero() == expected.weight.numel()


@pytest.mark.parametrize(
    ("rows", "share", "hidden"),
    [
        *((300, share, hidden) for share in (0, 0.002, 0.3) for hidden in (False, True)),
        *((210_000, *case) for case in ((0, True), (0.002, False), (0.3, True))),
    ],
)
def test_rows_that_a_column_separates_are_named_however_few(rows, share, hidden):
    x, y = problem(rows, 10)
    marked = 1 + int(share * rows)
    x[:, 3] = np.arange(rows) < marked
    y[:marked] = 1
    if hidden:  # then only the difference of two columns separates
        x[:, 4] = x[:, 4] > 0
        x[:, 3] += x[:, 4]
    with pytest.raises(torchlogit.SeparationError, match='Quasi-complete separation: .*"x3"'):
        torchlogit.fit(x.astype("f4"), y, weight_decay=0, inference=False)


def test_a_large_fit_with_no_penalty_and_no_errors_equals_scikit_learns():
    x, y = problem(250_000, 10)
    x = x.astype("f4")
    peer = LogisticRegression(C=np.inf, solver="newton-cholesky", tol=1e-12).fit(x.astype(float), y)
    fitted = torchlogit.fit(x, y, weight_decay=0, inference=False)
    assert fitted.weight.numpy() == approx(peer.coef_, abs=1e-4)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("classes", [2, 3])
def test_an_indicator_that_the_first_sample_misses_is_still_fitted(seed, classes):
    x, y = problem(60_000, 5, classes, seed)
    marked = np.random.default_rng(seed).choice(60_000, 3, replace=False)
    x[:, 4] = 0
    x[marked, 4], y[marked] = 1, np.arange(3) % classes
    fitted = plain_fit(x, y)
    assert len(fitted.history) <= 15
    shares = fitted.predict_proba(x[marked]).sum(0).tolist()
    assert shares == approx(np.bincount(y[marked]), abs=1e-5)  # the indicator's own equation


@pytest.mark.parametrize("classes", [2, 3])
def test_separation_by_a_slight_difference_of_two_columns_is_named(classes):
    random = np.random.default_rng(0)
    x, y = random.standard_normal((20_000, 4)), random.integers(classes, size=20_000)
    x[:, 0] = x[:, 1] = np.round(100 * x[:, 0])
    x[:10, 1] += 1
    y[:10] = np.arange(10) % (classes - 1)
    with pytest.raises(torchlogit.SeparationError, match='Quasi-complete separation: "x[01]", "x'):
        plain_fit(x.astype("f4"), y)


@pytest.mark.parametrize("options", [{}, {"multiclass": "ovr"}, {"intercept": False}])
def test_classes_with_no_room_for_a_block_each_share_eigenvectors(monkeypatch, options):
    random = np.random.default_rng(0)
    y = np.arange(6000) % 12
    own = random.normal(size=(12, 30))[y] / 2 + random.lognormal(0, 0.5, (12, 30))[
        y
    ] * random.normal(size=(6000, 30))
    x = np.c_[
        own @ (random.normal(size=(30, 30)) * np.logspace(0, -2, 30)[:, None]), np.full(6000, 3)
    ]
    expected = torchlogit.fit(x, y, **options)

    monkeypatch.setattr(plans, "hessian_fits", lambda rows, entries: entries <= 10 * 32**2)
    with mock.patch.object(preconditioners, "rotated", wraps=preconditioners.rotated) as rotated:
        fitted = torchlogit.fit(x, y, max_epochs=20, **options)
    assert rotated.called
    torch.testing.assert_close(
        fitted.predict_proba(x), expected.predict_proba(x), atol=5e-3, rtol=0
    )


@pytest.mark.parametrize("seed", range(3))
def test_far_outliers_do_not_end_a_fit_that_has_only_the_diagonal(monkeypatch, seed):
    random = np.random.default_rng(seed)
    x = random.normal(size=(12_000, 200))
    y = x[:, :20].sum(1) / 4 + random.logistic(size=len(x)) > 0
    x[np.arange(5), np.arange(5)] = np.where(y[:5], 1e8, -1e8)
    options = {"weight_decay": 1e-9, "standardize": False}
    expected = torchlogit.fit(x.astype("f4"), y, **options)
    monkeypatch.setattr(plans, "_LARGEST_BLOCK", 0)  # as for very wide rows
    fitted = torchlogit.fit(x.astype("f4"), y, **options)
    assert fitted.history[-1]["train_loss"] == pytest.approx(
        expected.history[-1]["train_loss"], 1e-6
    )


def test_an_unpenalised_fit_does_not_wander_in_float32s_rounding():
    random = np.random.default_rng(0)
    z = random.standard_normal((6000, 40))
    logits = z @ random.standard_normal((40, 12)) * 15 / 40**0.5
    y = (logits + random.gumbel(size=logits.shape)).argmax(1)
    axes = np.linalg.qr(random.standard_normal((40, 40)))[0]
    x = ((z * np.geomspace(1, 0.01, 40)) @ axes).astype(np.float32) + 2
    assert len(plain_fit(x, y, weight_decay=0, inference=False).history) < 30


@pytest.mark.parametrize("spoil", [0, 5, 1e4], ids=["plain", "off centre", "an outlier"])
def test_bfloat16_products_reach_the_same_optimum(monkeypatch, spoil):
    x, y = problem(3000, 24, 32)
    x[0 if spoil > 10 else slice(None)] += spoil
    x, rough, used = x.astype("f4"), Dense.rough, []
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": True})
    monkeypatch.setattr(Dense, "rough", lambda self: used.append(1) or rough(self))
    fitted = torchlogit.fit(x, y, weight_decay=1e-4, standardize=False)
    assert used and newton_gap(x, y, fitted) < 1e-6


def test_columns_too_small_for_float32_do_not_send_a_fit_to_float64(monkeypatch):
    x, y = problem(20_000, 40, 4)
    units = np.where(np.arange(40) < 3, 1e-30, 1)
    expected, evaluate, dtypes = torchlogit.fit(x.astype("f4"), y), Objective.evaluate, set()
    monkeypatch.setattr(
        Objective, "evaluate", lambda self, *a: dtypes.add(self.rows.dtype) or evaluate(self, *a)
    )
    fitted = torchlogit.fit((x * units).astype("f4"), y)
    assert dtypes == {torch.float32}
    assert fitted.weight.numpy() * units == approx(expected.weight.numpy(), abs=1e-3)


@pytest.mark.parametrize(
    "options",
    [{"l1": 1e-3}, {"weight_decay": 0}, {"weight_decay": [1e-3, 1e-4]}, {"intercept": False}],
)
def test_columns_too_small_for_float32_give_the_same_predictions(options):
    x, y = problem(20_000, 40, 4)
    tiny = (x * np.where(np.arange(40) < 3, 1e-30, 1)).astype("f4")
    ours, expected = (torchlogit.fit(each, y, **options) for each in (tiny, x.astype("f4")))
    losses = [objective(a, y, m.weight, m.bias) for a, m in ((tiny, ours), (x, expected))]
    assert losses[0] == approx(losses[1], rel=1e-5)
