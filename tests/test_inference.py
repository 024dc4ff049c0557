"""Penalty selection, standard errors, separation and explanations."""

import numpy as np
import polars as pl
import pytest
import statsmodels.api as sm
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from pytest import approx
from scipy import optimize, sparse
from support import mixed_table, plain_fit, problem

import torchlogit
from torchlogit import SeparationError, TorchlogitWarning
from torchlogit.data.labels import splits
from torchlogit.data.labels.loading import load_training
from torchlogit.options import groups
from torchlogit.options.groups import Options

X, Y = problem(400, 3)
X = X * [1, 1000, 0.01] + [0, 5000, 1]
CLUSTERS = np.arange(400) % 23


@pytest.mark.parametrize(
    ("errors", "peer"),
    [
        ("classical", {}),
        ("robust", {"cov_type": "HC0"}),
        ("cluster", {"cov_type": "cluster", "cov_kwds": {"groups": CLUSTERS}, "use_t": True}),
    ],
)
def test_a_saved_models_summary_equals_statsmodels(errors, peer):
    torchlogit.fit(X, Y, weight_decay=0, cluster=CLUSTERS).save("model.safetensors")
    fitted = torchlogit.load("model.safetensors")
    table, reference = fitted.summary(errors), sm.Logit(Y, sm.add_constant(X)).fit(disp=0, **peer)
    assert table["term"].to_list() == ["Intercept", "x0", "x1", "x2"]
    expected = np.column_stack(
        [
            reference.params,
            reference.bse,
            reference.tvalues,
            reference.pvalues,
            np.exp(reference.params),
            reference.conf_int(),
        ]
    )
    assert table.select("coef", "se", "z", "p", "odds_ratio", "low", "high").to_numpy() == approx(
        expected, rel=1e-6
    )
    names = {
        "log_likelihood": "llf",
        "aic": "aic",
        "bic": "bic",
        "mcfadden_r2": "prsquared",
        "lr_statistic": "llr",
        "lr_p": "llr_pvalue",
    }
    assert [fitted.statistics[name] for name in names] == approx(
        [getattr(reference, n) for n in names.values()], rel=1e-5
    )


@pytest.mark.parametrize(("errors", "kind"), [("classical", "nonrobust"), ("robust", "HC0")])
def test_softmax_is_summarised_against_its_first_class_as_mnlogit_is(errors, kind):
    x, y = problem(500, 3, 4)
    fitted, reference = (
        plain_fit(x, y),
        sm.MNLogit(y, sm.add_constant(x)).fit(disp=0, cov_type=kind),
    )
    table = fitted.summary(errors)
    assert table["class"].to_list() == [1] * 4 + [2] * 4 + [3] * 4
    assert table["coef"].to_numpy() == approx(reference.params.T.ravel(), rel=1e-6)
    assert table["se"].to_numpy() == approx(reference.bse.T.ravel(), rel=1e-6)
    assert fitted.statistics["aic"] == approx(reference.aic)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"l1": 0.01},
        {"weight_decay": 0, "early_stopping": 2},
        {"weight_decay": 0, "solver": "adam"},
    ],
)
def test_a_penalised_or_early_stopped_fit_has_no_p_values(options):
    with pytest.warns(TorchlogitWarning, match="not valid.*weight_decay=0"):
        table = torchlogit.fit(X, Y, **options).summary()
    assert table["p"].count() == table["se"].count() == 0
    assert table["odds_ratio"].to_numpy() == approx(np.exp(table["coef"].to_numpy()))


def test_a_large_fit_computes_standard_errors_only_when_asked(monkeypatch):
    monkeypatch.setattr(groups, "_CHEAP", 100)
    with pytest.warns(TorchlogitWarning, match="inference=True"):
        assert plain_fit(X, Y).summary()["se"].count() == 0
    assert plain_fit(X, Y, inference=True).summary()["se"].count() == 4


def separated(x, y):
    """By a linear program over every direction."""
    design, classes = sm.add_constant(x, has_constant="add"), y.max() + 1
    differences = np.eye(classes)[y][:, None] - np.eye(classes)
    margins = (differences[:, :, :, None] * design[:, None, None]).reshape(len(y) * classes, -1)
    return (
        optimize.linprog(-margins.sum(0), -margins, np.zeros(len(margins)), bounds=(-1, 1)).fun
        < -1e-6
    )


@pytest.mark.filterwarnings("ignore::torchlogit.TorchlogitWarning")
@given(
    st.integers(0, 10**6), st.integers(8, 60), st.sampled_from([2, 3]), st.sampled_from([1, 5, 20])
)
@example(
    seed=39, rows=39, classes=3, signal=5
)  # a strong predictor is flat beside a separating one
def test_separation_is_reported_exactly_when_a_linear_program_finds_it(seed, rows, classes, signal):
    x, y = problem(rows, 3, classes, seed, signal)
    x[:, 0] = x[:, 0] > 1
    try:
        plain_fit(x * [1, 1e5, 1e-5], y)
    except SeparationError:
        assert separated(x, y)
    else:
        assert not separated(x, y)


def test_a_rare_separating_indicator_is_found_among_many_rows():
    x, y = problem(100_000, 5)
    x[:, 3] = 0
    x[np.flatnonzero(y)[[5, 900]], 3] = 1
    with pytest.raises(SeparationError, match='Quasi-complete separation: "x3" can'):
        plain_fit(x.astype(np.float32), y)


def test_a_strong_predictor_is_not_separation():
    x = np.linspace(-1, 1, 2001)[:, None]
    y = (x[:, 0] > 0).astype(int)
    y[[999, 1002]] = 1, 0
    assert plain_fit(x, y).weight.item() > 500


def test_collinear_columns_are_named_and_the_later_one_is_held():
    x = np.column_stack([X, X[:, 0] - X[:, 1] + 4])
    with pytest.warns(TorchlogitWarning, match='"x3" follows from "x0", "x1"'):
        table = plain_fit(x, Y).summary()
    assert table["se"][:4].to_list() == approx(plain_fit(X, Y).summary()["se"].to_list())
    assert table["coef"][4] == 0 and np.isnan(table["se"][4])


def test_a_year_and_its_square_are_not_collinear():
    year = 2000.0 + np.arange(400) % 20
    centred = plain_fit(np.column_stack([year - 2010, (year - 2010) ** 2]), Y)
    assert plain_fit(np.column_stack([year, year**2]), Y).summary()["z"][2] == approx(
        centred.summary()["z"][2], rel=1e-4
    )


@pytest.mark.parametrize("multiclass", ["binary", "softmax"])
def test_contributions_add_up_to_the_logit(multiclass):
    table = mixed_table().with_columns(shop=(pl.int_range(300) % 90).cast(str) + "s")
    target = "bought" if multiclass == "binary" else "city"
    for rows in (table, table.drop("shop")):  # sparse, then dense
        fitted = torchlogit.fit(rows, target=target)
        parts = fitted.explain(rows).drop("class", strict=False)
        assert parts.columns == ["baseline", *rows.drop(target).columns]
        assert parts.sum_horizontal().to_numpy() == approx(fitted.logits(rows).flatten().numpy())
        income = fitted.weight[0, fitted.feature_names.index("income")].item()
        assert parts["income"][0] == approx(income * (rows["income"][0] - rows["income"].mean()))


@pytest.mark.filterwarnings("ignore::torchlogit.TorchlogitWarning")
@pytest.mark.parametrize("name", ["weight_decay", "l1"])
def test_the_path_equals_separate_fits_that_each_learn_their_own_encoding(name):
    table = mixed_table(200).with_columns(shop=(pl.int_range(200) ** 2 % 67).cast(str) + "s")
    fitted = torchlogit.fit(table, target="bought", folds=3, **{name: [0.1, 0.01]})
    folds = splits.folds(load_training(table, None, Options(target="bought")), 3, seed=0)
    for point in fitted.path:
        total = 0
        for rest, held in folds:
            alone = torchlogit.fit(
                table.filter(rest.active),
                target="bought",
                categorical=["shop"],
                **{name: point[name]},
            )
            total += alone.evaluate(table.filter(held.active))["log_loss"] * held.size
        assert point["val_loss"] == approx(total / 200, rel=1e-6)


@pytest.mark.parametrize(
    ("name", "signal", "store"),
    [
        ("weight_decay", 0.2, np.asarray),
        ("weight_decay", 30, sparse.csr_matrix),
        ("l1", 2, np.asarray),
    ],
)
def test_auto_is_as_good_as_a_wide_fine_grid_and_then_refits(name, signal, store):
    x, y = problem(3000, 30, 3, signal=signal)
    train, options = (store(x[:1500]), y[:1500]), {"validation": (x[1500:], y[1500:])}
    chosen, grid = (
        torchlogit.fit(*train, **options, **{name: v}) for v in ("auto", np.logspace(-7, 2, 28))
    )
    assert chosen.history[-1]["val_loss"] <= grid.history[-1]["val_loss"] * 1.002
    direct = torchlogit.fit(*train, **{name: getattr(chosen, name)})
    torch.testing.assert_close(chosen.weight, direct.weight, atol=1e-6, rtol=1e-6)


def test_the_search_widens_when_the_best_is_at_an_end():
    x, y = problem(200, 100, signal=0)
    fitted = torchlogit.fit(x, y, weight_decay="auto")
    assert fitted.weight_decay > 1  # it begins at 0.1


@given(st.integers(0, 1000), st.booleans())
def test_folds_are_stratified_cover_each_row_once_and_keep_groups_whole(seed, grouped):
    x, y = problem(200, 2, 3, seed, signal=0)
    groups = np.arange(200) // 4
    data = load_training(x, y, Options(groups=groups if grouped else None))
    held = np.array([fold.active for _, fold in splits.folds(data, 5, seed)])
    assert (held.sum(0) == 1).all()
    if grouped:
        assert all(set(groups[mask]).isdisjoint(groups[~mask]) for mask in held)
    else:
        assert np.ptp([np.bincount(y[mask]) for mask in held], axis=0).max() <= 1


def test_a_class_too_rare_for_the_folds_is_named():
    with pytest.raises(
        torchlogit.DataError, match="7 is too rare for 5-fold.* 3 rows. Set folds to 3"
    ):
        torchlogit.fit(X, [7] * 3 + [*Y[3:]], weight_decay="auto")
