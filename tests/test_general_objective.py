"""No intercept, offsets, soft labels, counts, missing labels, class order and warm starts."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pytest
import statsmodels.api as sm
import torch
from pytest import approx
from scipy import sparse, special
from sklearn.linear_model import LogisticRegression
from support import coefficients, mixed_table, plain_fit, problem
from torch import nn
from torch.nn import functional as F

import torchlogit
from torchlogit import ConfigError, DataError, DataWarning, SeparationError

RANDOM = np.random.default_rng(0)
X, Y = problem(300, 4)
X3, Y3 = problem(300, 4, 3)
OFFSET = RANDOM.normal(1, 1, 300)
TRIALS = RANDOM.integers(1, 9, 300)
SUCCESSES = RANDOM.binomial(TRIALS, special.expit(X[:, 0] - 0.5))
SHARES = special.softmax(X3[:, :3] + RANDOM.normal(size=(300, 3)), 1)
CONVERGED = {"solver": "newton-cholesky", "tol": 1e-12}

each_storage = pytest.mark.parametrize(
    "store", [np.asarray, sparse.csr_array], ids=["dense", "csr"]
)


def glm(x, y, intercept=True, **keywords):
    design = sm.add_constant(x) if intercept else x
    return sm.GLM(y, design, sm.families.Binomial(), **keywords)


def assert_same_table(fitted, peer, errors="classical"):
    table = fitted.summary(errors)
    assert table["coef"].to_numpy() == approx(peer.params, abs=1e-7)
    assert table["se"].to_numpy() == approx(peer.bse, rel=1e-6)


# Each feature, through every solver

CASES = {
    "no intercept": (X + 1, Y, {"intercept": False}),
    "softmax with no intercept": (X3 + 1, Y3, {"intercept": False}),
    "offset": (X, Y, {"offset": OFFSET}),
    "probabilities": (X, SHARES[:, 0], {}),
    "class probabilities": (X3, SHARES, {"soft": True}),
    "counts": (X, SUCCESSES, {"trials": TRIALS}),
    "smoothing": (X3, Y3, {"label_smoothing": 0.2}),
    "missing cells": (X, np.where(SHARES.max(1)[:, None] / 5 > SHARES, np.nan, SHARES > 0.3), {}),
}


def torchs_loss(x, y, options, weight, bias):
    logits, y = torch.tensor(x) @ weight.T + bias, torch.tensor(y)
    if options.get("soft") or (len(weight) > 1 and y.ndim == 1):
        return F.cross_entropy(logits, y, label_smoothing=options.get("label_smoothing", 0.0))
    logits = logits + torch.tensor(options.get("offset", np.zeros(300)))[:, None]
    trials = torch.tensor(options.get("trials", np.ones(300)))[:, None]
    shares = y.reshape(300, -1).double() / trials
    losses = F.binary_cross_entropy_with_logits(logits, shares.nan_to_num(0), reduction="none")
    return (losses * trials * ~shares.isnan()).sum() / trials.sum()


@pytest.mark.parametrize("case", CASES)
@each_storage
@pytest.mark.parametrize("l1", [0, 0.02])
def test_the_optimum_meets_the_conditions_of_torchs_own_loss(case, store, l1):
    x, y, options = CASES[case]
    fitted = plain_fit(store(x), y, weight_decay=0.01, l1=l1, **options)
    weight, bias = (each.clone().requires_grad_() for each in (fitted.weight, fitted.bias))
    torchs_loss(x, y, options, weight, bias).backward()
    slope, zero = weight.grad + 0.01 * fitted.weight, fitted.weight == 0
    assert (slope + l1 * fitted.weight.sign())[~zero].abs().max() < 1e-7
    assert (slope[zero].abs() <= l1).all()
    assert (bias.grad.abs() < 1e-7).all() if fitted.intercept else not fitted.bias.any()


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize(("solver", "store"), [("sgd", sparse.csr_array), ("adam", np.asarray)])
def test_minibatches_approach_the_same_optimum(case, solver, store):
    x, y, options = CASES[case]
    steps = {"solver": solver, "early_stopping": 0, "max_epochs": 25, "batch_size": 75}
    best, reached = (
        torchs_loss(x, y, options, each.weight, each.bias) + 0.025 * each.weight.square().sum()
        for more in ({}, steps)
        for each in [plain_fit(store(x), y, weight_decay=0.05, **options, **more)]
    )
    assert reached.item() == approx(best.item(), rel=2e-3)


@pytest.mark.parametrize("case", ["offset", "probabilities", "counts", "missing cells"])
def test_the_searchs_held_out_loss_is_that_of_the_same_objective(case):
    x, y, options = CASES[case]
    fitted = plain_fit(x, y, weight_decay=[0.1], validation={"x": x, "y": y, **options}, **options)
    expected = torchs_loss(x, y, options, fitted.weight, fitted.bias).item()
    assert [fitted.path[0]["val_loss"], fitted.history[-1]["val_loss"]] == approx([expected] * 2)
    assert torchlogit.fit(x, y, weight_decay="auto", threshold="f1", **options).path


# No intercept


@each_storage
@pytest.mark.parametrize(("x", "y"), [(X, Y), (X3, Y3)], ids=["binary", "softmax"])
def test_no_intercept_equals_scikit_learn_with_a_constant_and_a_far_column(store, x, y):
    x = np.c_[x + np.array([0, 3, 1e4, 0]), np.full(300, 2.0), np.zeros(300)]
    fitted = torchlogit.fit(store(x), y, intercept=False, standardize=False)
    peer = LogisticRegression(fit_intercept=False, **CONVERGED).fit(x, y)
    assert fitted.weight.numpy() == approx(peer.coef_, abs=1e-6) and not fitted.bias.any()


def test_with_no_intercept_columns_are_scaled_but_not_centred():
    x = np.c_[X * [1, 100, 0.01, 1] + 2, np.ones(300)]
    scaled = x / np.sqrt(np.mean(x**2, 0))
    peer = LogisticRegression(fit_intercept=False, **CONVERGED).fit(scaled, Y)
    fitted = torchlogit.fit(x, Y, intercept=False)
    assert fitted.predict_proba(x).numpy() == approx(peer.predict_proba(scaled), abs=1e-7)
    fitted.save("model.safetensors")
    module = torchlogit.load("model.safetensors").module
    assert module.linear.bias is None
    torch.testing.assert_close(module(torch.tensor(x)), fitted.logits(x))


def test_no_intercept_has_the_standard_errors_and_null_model_of_r():
    fitted, peer = plain_fit(X + 1, Y, intercept=False), glm(X + 1, Y, intercept=False).fit()
    assert_same_table(fitted, peer)
    assert fitted.statistics["aic"] == approx(peer.aic)
    assert fitted.statistics["null_log_likelihood"] == approx(300 * np.log(0.5))
    assert fitted.statistics["lr_df"] == 4
    softmax = plain_fit(X3, Y3, intercept=False).summary()
    assert softmax["se"].to_numpy() == approx(sm.MNLogit(Y3, X3).fit(disp=0).bse.T.ravel())


def test_with_no_intercept_the_first_category_keeps_every_level():
    table = mixed_table().select("city", "bought")
    fitted = plain_fit(table, target="bought", intercept=False)
    rates = table.group_by("city").agg((pl.col("bought") == "yes").mean()).sort("city")
    assert fitted.weight[0].sigmoid().tolist() == approx(rates["bought"].to_list())


# Offsets


@each_storage
def test_an_offset_equals_statsmodels(store):
    fitted, model = plain_fit(store(X), Y, offset=OFFSET), glm(X, Y, offset=OFFSET)
    peer = model.fit()
    assert_same_table(fitted, peer)
    assert_same_table(fitted, model.fit(cov_type="HC0"), "robust")
    assert fitted.statistics["null_log_likelihood"] == approx(peer.llnull)
    assert fitted.predict_proba(X, offset=OFFSET)[:, 1].numpy() == approx(peer.fittedvalues)
    assert fitted.evaluate(X, Y, offset=OFFSET)["log_loss"] == approx(-peer.llf / 300)


def test_a_model_trained_with_an_offset_is_never_scored_without_one():
    fitted = torchlogit.fit(X, Y, offset=OFFSET)
    for score in (fitted.predict, fitted.explain, lambda x: fitted.evaluate(x, Y)):
        with pytest.raises(DataError, match="trained with an offset"):
            score(X)
    torch.testing.assert_close(fitted.logits(X, offset=0), fitted.module(torch.tensor(X)))


def test_an_offset_column_is_read_again_by_every_way_of_scoring(cli):
    table = pl.DataFrame({"a": X[:, 0], "Prior": OFFSET, "y": Y})
    table.write_csv("rows.csv")
    exact = ["--weight_decay", 0, "--holdout", 0]
    assert (
        cli("train", "rows.csv", "--target", "y", "--offset", "Prior", *exact, "--out", "run")[0]
        == 0
    )
    fitted, expected = torchlogit.load("run"), glm(X[:, 0], Y, offset=OFFSET).fit().fittedvalues
    assert fitted.feature_names == ["a"]
    assert pl.read_csv(cli("predict", "run", "rows.csv")[1].encode())["p_1"].to_numpy() == approx(
        expected
    )
    assert special.expit(fitted.explain(table).sum_horizontal().to_numpy()) == approx(expected)
    without = pl.read_csv(cli("predict", "run", "rows.csv", "--offset", 0)[1].encode())["p_1"]
    assert special.logit(without.to_numpy()) == approx(special.logit(expected) - OFFSET)
    with pytest.raises(DataError, match='no column "Prior"'):
        fitted.predict(table.drop("Prior"))


# Soft labels and counts


def test_probabilities_as_labels_equal_statsmodels():
    fitted, model = plain_fit(X, SHARES[:, 0]), glm(X, SHARES[:, 0])
    assert fitted.classes == [0, 1]
    assert_same_table(fitted, model.fit())
    assert_same_table(fitted, model.fit(cov_type="HC0"), "robust")
    assert fitted.statistics["deviance"] == approx(model.fit().deviance)
    assert coefficients(plain_fit(X, SHARES[:, 0], positive=0)) == approx(-model.fit().params)


@pytest.mark.parametrize("rows", [8, 300])
@pytest.mark.parametrize(
    "spelt", [lambda p: f"{p:.3f}", lambda p: f"{p:.3f}".replace(".", ","), lambda p: f"{p:.1%}"]
)
def test_probabilities_are_read_from_a_file_in_any_spelling(rows, spelt):
    shares = np.r_[0, 1, RANDOM.permutation(1000)[: rows - 2] / 1000]
    lines = [f"{x};{spelt(p)}" for x, p in zip(range(5, 5 + rows), shares, strict=True)]
    Path("rows.csv").write_text("\n".join(["x;p", *lines, "3;"]))
    with pytest.warns(DataWarning, match="1 row with no label"):
        fitted = plain_fit("rows.csv", target="p")
    assert coefficients(fitted) == approx(glm(np.arange(5, 5 + rows), shares).fit().params)


def test_declared_classes_are_not_probabilities():
    fitted = torchlogit.fit(X3, Y3 / 2, classes=[0, 0.5, 1])
    assert fitted.classes == [0, 0.5, 1]
    assert fitted.evaluate(X3, Y3 / 2)["f1"] == torchlogit.fit(X3, Y3).evaluate(X3, Y3)["f1"]


@pytest.mark.parametrize("multiclass", ["softmax", "ovr", [["a", "c"], "b"]])
def test_class_probabilities_equal_each_row_repeated_for_each_class(multiclass):
    given = {"weight_decay": 0.01, "multiclass": multiclass}
    table = pl.DataFrame(np.c_[X3, SHARES], [*"pqrs", *"abc"], orient="row")
    fitted = plain_fit(table, target=["a", "b", "c"], soft=True, **given)
    x, y = X3.repeat(3, 0), np.tile(["a", "b", "c"], 300)
    repeated = plain_fit(x, y, sample_weight=SHARES.ravel(), **given)
    torch.testing.assert_close(fitted.weight, repeated.weight)
    expected = repeated.evaluate(x, y, sample_weight=SHARES.ravel())
    found = fitted.evaluate(table)
    assert [found[k] for k in ("log_loss", "auroc")] == approx(
        [expected[k] for k in ("log_loss", "auroc")]
    )
    assert fitted.evaluate(table, y[:300])["rows"] == 300  # hard labels will do too


def test_two_columns_of_probabilities_are_a_binary_model():
    fitted = plain_fit(X, np.c_[1 - SHARES[:, 0], SHARES[:, 0]], soft=True, classes=["n", "p"])
    assert fitted.positive == "p"
    assert coefficients(fitted) == approx(glm(X, SHARES[:, 0]).fit().params)


@each_storage
def test_binomial_counts_equal_statsmodels(store):
    clusters = np.arange(300) % 20
    fitted = plain_fit(store(X), SUCCESSES, trials=TRIALS, cluster=clusters)
    model = glm(X, np.c_[SUCCESSES, TRIALS - SUCCESSES])
    peer = model.fit()
    assert_same_table(fitted, peer)
    assert_same_table(fitted, model.fit(cov_type="HC0"), "robust")
    assert_same_table(
        fitted, model.fit(cov_type="cluster", cov_kwds={"groups": clusters}), "cluster"
    )
    expected = {"log_likelihood": peer.llf, "null_log_likelihood": peer.llnull, "aic": peer.aic}
    expected |= {"deviance": peer.deviance, "bic": peer.bic_llf, "observations": 300}
    assert {name: fitted.statistics[name] for name in expected} == approx(expected)


@pytest.mark.parametrize("options", [{}, {"firth": True}, {"l1": 0.01}])
def test_binomial_counts_equal_a_row_for_each_trial(options):
    table = pl.DataFrame({"a": X[:, 0], "b": X[:, 1], "n": TRIALS, "k": SUCCESSES})
    table = pl.concat([table, table.head(1).with_columns(n=pl.lit(0, int), k=pl.lit(0, int))])
    outcomes = np.concatenate([np.arange(n) < k for n, k in zip(TRIALS, SUCCESSES, strict=True)])
    expanded = (X[:, :2].repeat(TRIALS, 0), outcomes.astype(int))
    fitted = torchlogit.fit(table, target="k", trials="n", **options)
    repeated = torchlogit.fit(*expanded, **options)
    assert coefficients(fitted) == approx(coefficients(repeated))
    found, expected = fitted.evaluate(table), repeated.evaluate(*expanded)
    for name in ("log_loss", "auroc", "f1", "brier", "tp"):
        assert found[name] == approx(expected[name])


def test_only_rows_that_are_all_one_class_can_be_separated():
    x = np.repeat([[0.0], [1.0]], 2, 0)
    assert plain_fit(x, [0.2, 0.4, 1, 0.999]).weight.item() == approx(
        special.logit(0.9995) - special.logit(0.3)
    )
    with pytest.raises(SeparationError):
        plain_fit(x, [0.2, 0.4, 1, 1])
    with pytest.raises(SeparationError):
        plain_fit(x, [[0.2, 0.3, 0.5]] * 2 + [[0.5, 0.5, 0]] * 2, soft=True)


def test_label_smoothing_makes_separated_classes_finite_and_has_no_p_values():
    fitted = plain_fit([[0.0], [0], [1], [1]], [0, 0, 1, 1], label_smoothing=0.1)
    assert fitted.predict_proba([[0.0], [1]])[:, 1].tolist() == approx([0.05, 0.95])
    with pytest.warns(torchlogit.InferenceWarning, match="label_smoothing"):
        assert fitted.summary()["p"].null_count() == 2


# Rows and cells with no label

GAPS = np.arange(300) % 7 == 0
UNLABELLED = {
    "NaN": np.where(GAPS, np.nan, Y3),
    "-100": torch.tensor(np.where(GAPS, -100, Y3)),
    "masked": np.ma.array(Y3 + 50 * GAPS, mask=GAPS),
    "None": [None if gap else "abc"[label] for gap, label in zip(GAPS, Y3, strict=True)],
    "null": pl.Series(Y3).set(pl.Series(GAPS), None),
    "NA": pd.Series(Y3, dtype="Int64").mask(GAPS),
}


@pytest.mark.parametrize("form", UNLABELLED)
def test_rows_with_no_label_are_left_out_and_counted(form):
    expected = torchlogit.fit(X3[~GAPS], Y3[~GAPS])
    with pytest.warns(DataWarning, match="left out 43 rows with no label"):
        fitted = torchlogit.fit(X3, UNLABELLED[form])
        assert fitted.evaluate(X3, UNLABELLED[form])["rows"] == 257
    torch.testing.assert_close(fitted.weight, expected.weight)


def test_minus_100_is_a_label_among_other_negative_numbers_or_when_declared():
    assert torchlogit.fit(X3, np.array([-100, -1, 5])[Y3]).classes == [-100, -1, 5]
    fitted = torchlogit.fit(X, 100 * Y - 100, classes=[0, -100])
    assert fitted.positive == -100 and fitted.evaluate(X, 100 * Y - 100)["rows"] == 300


@pytest.mark.parametrize("mark", [np.nan, -100, "table"])
def test_a_multi_label_cell_with_no_label_leaves_the_rest_of_its_row(mark):
    y = np.c_[Y, np.where(GAPS, np.nan if mark == "table" else mark, Y3 == 0)]
    if mark == "table":
        pl.DataFrame(np.c_[X, y], [*"pqrs", "u", "v"], orient="row").fill_nan(None).write_csv(
            "d.csv"
        )
    fitted = plain_fit("d.csv", target=["u", "v"]) if mark == "table" else plain_fit(X, y)
    peers = [glm(X, Y).fit(), glm(X[~GAPS], Y3[~GAPS] == 0).fit()]
    assert np.c_[fitted.bias, fitted.weight] == approx(np.stack([each.params for each in peers]))


def test_the_differentiable_fit_leaves_out_rows_with_no_label():
    x = torch.tensor(X[:20], requires_grad=True)
    with pytest.warns(DataWarning):
        weight, _ = torchlogit.differentiable_fit(x, np.where(GAPS, -100, Y)[:20])
    expected, _ = torchlogit.differentiable_fit(x[~GAPS[:20]], Y[:20][~GAPS[:20]])
    torch.testing.assert_close(*(torch.autograd.grad(each.sum(), x) for each in (weight, expected)))


# The order of the classes

SIZES = np.array(["small", "medium", "large"])[Y3]
ORDER = ["small", "medium", "large"]


@pytest.mark.parametrize(
    "fit",
    [
        lambda: torchlogit.fit(X3, SIZES, classes=ORDER),
        lambda: torchlogit.fit(X3, pd.Categorical(SIZES, [*ORDER, "unused"], ordered=True)),
        lambda: torchlogit.fit(X3, pl.Series(SIZES, dtype=pl.Enum(ORDER))),
        lambda: torchlogit.fit(
            pd.DataFrame(X3).assign(y=pd.Categorical(SIZES, ORDER, ordered=True)), target="y"
        ),
    ],
)
def test_a_declared_order_is_that_of_the_probabilities(fit):
    fitted = fit()
    assert fitted.classes == ORDER
    torch.testing.assert_close(fitted.weight, torchlogit.fit(X3, Y3).weight)


def test_the_last_of_two_declared_classes_is_positive(cli):
    labels = pd.Categorical(np.where(Y, "case", "control"), ["control", "case"], ordered=True)
    assert torchlogit.fit(X, labels, threshold="f1").positive == "case"
    assert torchlogit.fit(X, labels, positive="control").positive == "control"
    assert torchlogit.fit(X, labels.as_unordered()).positive == "case"
    assert torchlogit.fit(X, np.asarray(labels)).positive == "control"
    pl.DataFrame({"x": X[:, 0], "y": Y}).write_csv("rows.csv")
    cli("train", "rows.csv", "--target", "y", "--classes", "[1, 0]", "--out", "run")
    assert torchlogit.load("run").classes == [1, 0]


# Warm starts


@pytest.mark.parametrize("options", [{}, {"l1": 0.01}, {"intercept": False}, {"weight_decay": 0}])
def test_a_fit_from_its_own_optimum_is_done_at_once_in_any_class_order(options):
    cold = torchlogit.fit(X3, SIZES, **options)
    warm = torchlogit.fit(X3, SIZES, classes=ORDER, init=cold, **options)
    assert len(warm.history) <= 2 < len(cold.history)
    torch.testing.assert_close(warm.predict_proba(X3).flip(1), cold.predict_proba(X3))


def test_a_wild_start_reaches_the_same_optimum():
    layer = nn.Linear(4, 3)
    nn.init.constant_(layer.weight[0], 1e6)
    fitted = torchlogit.fit(X3, Y3, init=torchlogit.Classifier.from_linear(layer))
    torch.testing.assert_close(fitted.weight, torchlogit.fit(X3, Y3).weight)


def test_minibatches_start_from_a_saved_model_by_the_names_of_its_features(cli):
    table = mixed_table()
    earlier = torchlogit.fit(table.filter(pl.col("city") != "Oslo"), target="bought", positive="no")
    earlier.save("earlier.safetensors")
    table.select(table.columns[::-1]).write_csv("rows.csv")
    still = ["--solver", "sgd", "--lr", 1e-12, "--max_epochs", 1, "--init", "earlier.safetensors"]
    assert cli("train", "rows.csv", "--target", "bought", *still, "--out", "run")[0] == 0
    fitted = torchlogit.load("run")
    expected = dict(zip(earlier.feature_names, (-earlier.weight[0]).tolist(), strict=True))
    found = dict(zip(fitted.feature_names, fitted.weight[0].tolist(), strict=True))
    assert found == approx(expected | {"city=Oslo": 0}, abs=1e-9)


# A layer trained elsewhere


@pytest.mark.parametrize(("outputs", "bias"), [(1, True), (2, True), (3, False)])
def test_any_linear_layer_becomes_a_classifier(outputs, bias, cli):
    import onnxruntime

    layer, x = nn.Linear(4, outputs, bias), torch.tensor(X3).float()
    classes = ORDER[: max(2, outputs)]
    expected = F.pad(layer(x), (int(outputs == 1), 0)).softmax(1).detach().double()
    made = torchlogit.Classifier.from_linear(layer, classes)
    nn.init.zeros_(layer.weight)  # which the copy must not follow
    made.save("model.safetensors")
    loaded, y = torchlogit.load("model.safetensors"), np.array(classes)[Y3 % len(classes)]
    torch.testing.assert_close(loaded.predict_proba(x), expected, atol=1e-6, rtol=0)
    assert loaded.evaluate(x, y)["accuracy"] == approx(
        np.mean(np.array(classes)[expected.argmax(1)] == y)
    )
    torchlogit.export_onnx(loaded, "model.onnx")
    probabilities, _ = onnxruntime.InferenceSession("model.onnx").run(None, {"x": x.numpy()})
    assert probabilities == approx(expected.numpy(), abs=1e-6)
    if outputs == 1:
        loaded.choose_threshold({"min_recall": 0.9}, x, y)
        assert loaded.evaluate(x, y)["recall"] >= 0.9
        torchlogit.write_report(loaded, x, y, path="report.html")
        assert "Learning curves" not in Path("report.html").read_text()


def test_a_run_on_counts_scores_its_holdout_by_trials(cli):
    pl.DataFrame({"x": X[:, 0], "n": TRIALS, "k": SUCCESSES}).write_csv("rows.csv")
    given = ["--target", "k", "--trials", "n", "--test", "rows.csv"]
    assert cli("train", "rows.csv", *given, "--out", "run")[0] == 0
    results = json.loads(Path("run/metrics.json").read_text())
    assert (results["rows"], results["tp"] + results["fn"]) == approx((300, SUCCESSES.sum()))


@pytest.mark.parametrize(
    ("y", "options", "message"),
    [
        (Y3, {"offset": OFFSET}, "offset is for two classes"),
        (
            Y,
            {"offset": np.where(GAPS, np.nan, 0)},
            r"row 0 \(from 0\): an offset must be a finite number, not missing",
        ),
        (Y, {"offset": OFFSET[:5]}, "300 rows, but offset has 5"),
        (Y, {"offset": "prior"}, "names a column"),
        (Y, {"offset": OFFSET, "validation": (X, Y)}, "trained with an offset"),
        (SUCCESSES + 1, {"trials": TRIALS}, "must count the successes among"),
        (SUCCESSES / TRIALS, {"trials": TRIALS}, "give the trials as sample_weight"),
        (SUCCESSES, {"trials": TRIALS + 0.5}, "trials must be a whole number"),
        (np.ones(300), {"trials": np.arange(300)}, "label is 1, but .* among 0 trials"),
        (TRIALS, {"trials": TRIALS}, "no row is 0"),
        (SIZES, {"trials": TRIALS}, "must hold numbers of successes"),
        (np.c_[Y, Y], {"trials": 3}, "one column of successes"),
        (SHARES / 2, {"soft": True}, "sum to 0.5, not 1"),
        (X3[:, :3], {"soft": True}, "Apply a softmax"),
        (np.where(SHARES < 0.01, np.nan, SHARES), {"soft": True}, "row 5 .*not missing"),
        (Y3, {"soft": True}, "a column of probabilities for each class"),
        (np.c_[Y3 - 1, Y], {}, "-1 beside 0"),
        (SIZES, {"classes": ORDER[:2]}, "must name each label"),
        (SIZES, {"classes": [*ORDER[1:], "huge"]}, "must name each label"),
        (Y, {"classes": [0, 0]}, "different labels"),
        (Y, {"classes": [0, 1], "positive": 0}, "must end with it"),
        (Y, {"label_smoothing": 2}, "between 0 and 1"),
        (Y, {"label_smoothing": 0.1, "weight_decay": 0, "inference": True}, "label_smoothing"),
        (Y, {"init": nn.Linear(4, 1)}, "from_linear"),
        (Y, {"init": torchlogit.Classifier.from_linear(nn.Linear(5, 1))}, "init has 5 features"),
        (Y3, {"init": torchlogit.Classifier.from_linear(nn.Linear(4, 1))}, "init is a binary"),
        (SIZES, {"init": torchlogit.Classifier.from_linear(nn.Linear(4, 3))}, "has the classes 0"),
    ],
)
def test_bad_input_gets_an_error_that_names_the_cause(y, options, message):
    with pytest.raises((ConfigError, DataError), match=message):
        torchlogit.fit(X, y, **options)


def test_a_bad_count_in_a_file_is_named_by_its_line():
    Path("rows.csv").write_text("x,n,k\n1,3,1\n2,3,4\n3,3,2\n")
    with pytest.raises(DataError, match='line 3, column "k": the label is 4'):
        torchlogit.fit("rows.csv", target="k", trials="n")


def test_counts_are_never_scored_as_single_trials_unasked():
    table = pl.DataFrame({"x": X[:, 0], "n": 20, "k": Y})
    with pytest.raises(DataError, match='no column "n"'):
        torchlogit.fit(table, target="k", trials="n").evaluate(table.drop("n"))
    fitted = torchlogit.fit(X, Y, trials=table["n"])
    with pytest.raises(DataError, match="trained on counts"):
        fitted.evaluate(X, Y)
    assert fitted.evaluate(X, Y, trials=20)["total_weight"] == 6000


@pytest.mark.parametrize("labels", [(0, 1), ("0", "1"), (-1, 1), ("no", "yes")])
def test_a_probability_is_of_yes_whichever_class_is_positive(labels):
    fitted = torchlogit.fit(X, np.array(labels)[Y], positive=labels[0])
    assert fitted.evaluate(X, 0.1 + 0.8 * Y)["auroc"] > 0.6


def test_minus_100_is_no_label_among_signed_multi_label_cells():
    y = np.c_[Y, np.where(GAPS, np.nan, Y3 == 0)]
    signed = np.nan_to_num(2 * y - 1, nan=-100).astype(int)
    torch.testing.assert_close(torchlogit.fit(X, signed).weight, torchlogit.fit(X, y).weight)


def test_a_warm_start_keeps_its_predictions_under_another_reference_level():
    table = mixed_table()
    earlier = torchlogit.fit(table, target="bought")
    still = {"solver": "sgd", "lr": 1e-12, "max_epochs": 1, "early_stopping": 0}
    fitted = plain_fit(table, target="bought", init=earlier, **still)
    torch.testing.assert_close(fitted.logits(table), earlier.logits(table))
