"""Cross-validation, splits by time, subgroups, costs, reasons and drift."""

import html
import json
from pathlib import Path

import numpy as np
import polars as pl
import pytest
import torch
from pytest import approx
from sklearn import metrics as peer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from support import ROOT, curved_table, mixed_table, problem

import torchlogit
from torchlogit import ConfigError, DataError, metrics

COSTS = {"cost_fp": 1, "cost_fn": 4}


@pytest.mark.parametrize("classes", [2, 3])
def test_each_row_is_scored_as_scikit_learn_scores_it_without_that_fold(classes):
    x, y = problem(200, 4, classes)
    y = np.where(np.arange(200) == 7, -100, y)
    with pytest.warns(torchlogit.DataWarning, match="1 row"):
        found = torchlogit.cross_validate(x * [1, 10, 100, 1000], y, folds=4)
    assert found.probabilities[7].isnan().all() and found.folds["rows"].sum() == 199
    losses = []
    for fold in range(4):
        rest, held = (found.fold_of != fold) & (y >= 0), found.fold_of == fold
        model = make_pipeline(StandardScaler(), LogisticRegression(tol=1e-10)).fit(x[rest], y[rest])
        assert found.probabilities[held] == approx(model.predict_proba(x[held]), abs=1e-5)
        losses.append(peer.log_loss(y[held], model.predict_proba(x[held])))
    assert found.metrics["log_loss"] == approx(np.mean(losses), rel=1e-5)


def test_nothing_that_a_fold_chooses_depends_on_its_own_rows():
    data, options = curved_table(), {"target": "y", "weight_decay": "auto", "threshold": COSTS}
    found = torchlogit.cross_validate(data, folds=3, splines=3, **options)
    held = pl.Series(found.fold_of == 0)
    changed = data.with_columns(x=pl.when(held).then(pl.col("x") * 9).otherwise("x"))
    again = torchlogit.cross_validate(changed, folds=3, splines=3, **options)
    for name in ("weight_decay", "threshold"):
        assert again.folds[name][0] == found.folds[name][0]
        assert again.folds[name][1] != found.folds[name][1]
    assert again.classifiers[0].weight.equal(found.classifiers[0].weight)
    assert found.metrics["expected_cost"] < 1


def test_no_fold_divides_a_group():
    groups = np.arange(300) // 6
    found = torchlogit.cross_validate(*problem(), groups=groups)
    assert (found.fold_of.reshape(50, 6).std(1) == 0).all()


def test_a_cross_validated_run_saves_the_model_of_every_row(cli):
    data = curved_table()
    data.write_csv("rows.csv")
    options = ["--target", "y", "--threshold", "{cost_fp: 1, cost_fn: 4}", "--by", "a"]
    status, printed, _ = cli("train", "rows.csv", *options, "--cv", 4, "--out", "run")
    results = json.loads(Path("run/metrics.json").read_text())
    found = torchlogit.cross_validate(data, folds=4, target="y", threshold=COSTS)
    assert status == 0 and results["scored_on"] == "cross-validation"
    assert results["expected_cost"] == approx(found.metrics["expected_cost"])
    assert results["expected_cost"] == approx((results["fp"] + 4 * results["fn"]) / 400)
    assert results["groups"]["p"]["rows"] == (data["a"] == "p").sum()
    saved = torchlogit.load("run")
    assert saved.goal == COSTS and saved.weight == approx(torchlogit.fit(data, target="y").weight)
    page = Path("run/report.html").read_text()
    assert (
        page.index("least cost")
        < page.index("Largest coefficients")
        < page.index("Cost by threshold")
    )
    assert "least cost, at 1 for a false positive and 4 for a false negative" in printed
    thresholds = found.folds["threshold"]
    assert f"own fold's, from {thresholds.min():.4g} to {thresholds.max():.4g}" in printed

    for command in (
        ["evaluate", "run", "rows.csv"],
        ["threshold", "run", "rows.csv", "--out", "m"],
    ):
        assert "rows.csv trained this model" in cli(*command)[2]
    data.with_columns(pl.col("x") + 1).write_csv("other.csv")
    assert "trained this model" not in cli("evaluate", "run", "other.csv")[2]


@pytest.mark.parametrize("groups", [None, "person"])
def test_split_by_holds_out_the_latest_rows(cli, groups):
    days = np.random.default_rng(0).permutation(400) // 4
    dates = pl.Series(np.datetime64("2024-01-01") + days).dt.strftime("%d %b %Y")
    data = curved_table().with_columns(day=dates, person=(days + 5) // 10)
    data.write_csv("rows.csv")
    options = ["--groups", groups] if groups else ["--ignore", "person"]
    out = cli("train", "rows.csv", "--target", "y", "--split_by", "day", *options, "--out", "run")[
        1
    ]
    period = 'the latest by "day", from 2024-03-21 to 2024-04-09'
    assert period in out and period in html.unescape(Path("run/report.html").read_text("utf-8"))
    earlier = data.filter(days < (75 if groups else 80)).drop("day", "person")
    assert torchlogit.load("run").weight == approx(torchlogit.fit(earlier, target="y").weight)


def test_each_subgroup_has_the_metrics_of_its_own_rows():
    data = mixed_table().with_columns(region=pl.Series(["North", "south", None] * 100))
    fitted = torchlogit.fit(data, target="bought", ignore=["region"])
    found = fitted.evaluate(data, by="city")["groups"]
    assert list(found) == ["Lima", "Oslo", "Pune"]
    for city, metrics_there in found.items():
        own = data.filter(city=city)
        alone = fitted.evaluate(own) | {"event_rate": (own["bought"] == "yes").mean()}
        rounded = {key: approx(v, rel=1e-12) for key, v in alone.items() if isinstance(v, float)}
        assert metrics_there == alone | rounded
    assert list(fitted.evaluate(data, by="region")["groups"]) == ["North", "south", None]
    x, y = problem()
    assert torchlogit.fit(x, y).evaluate(x, y, by=y)["groups"][1]["rows"] == y.sum()


def test_gains_and_cost_by_hand():
    found = metrics.gains([0.9, 0.8, 0.5, 0.5, 0.5, 0.1], [1, 0, 1, 1, 0, 0], 3)
    assert found.gain == approx([1 / 3, (1 + 2 * 2 / 3) / 3, 1])
    assert found.lift[0] == approx(1)
    assert metrics.expected_cost([1, 1, 0, 0, 0], [0, 1, 1, 1, 0], 2, 5) == approx(12 / 5)


def test_intervals_from_smaller_resamples_are_as_wide_as_theory_says():
    x, y = problem(40_000, signal=2)
    scored = torchlogit.fit(x, y).scored(x, y)
    accuracy, (low, high) = (
        scored.metric("accuracy"),
        scored.intervals(0.95, ["accuracy"], 2000)["accuracy"],
    )
    assert low < accuracy < high
    assert high - low == approx(3.92 * (accuracy * (1 - accuracy) / 40_000) ** 0.5, rel=0.2)


@pytest.mark.parametrize("target", ["y", "b"])
def test_reasons_are_the_largest_contributions_toward_the_prediction(cli, target):
    data = curved_table()
    data.write_csv("rows.csv")
    fitted = torchlogit.fit(data, target=target, threshold=0.7 if target == "y" else 0.5)
    fitted.save("model")
    found = pl.read_csv(
        cli("predict", "model", "rows.csv", "--reasons", 7, "--keep", "k")[1].encode()
    )
    parts = fitted.explain(data).drop("baseline", "class", strict=False)
    shares = parts.to_numpy().reshape(400, -1, parts.width)
    shares = (
        np.concatenate([-shares, shares], 1)
        if target == "y"
        else shares - shares.mean(1, keepdims=True)
    )
    for row, line in enumerate(found.iter_rows(named=True)):
        pushes = shares[row, fitted.classes.index(line["prediction"])]
        expected = [parts.columns[at] for at in np.argsort(-pushes) if pushes[at] > 0]
        assert [line[f"reason_{n}"] for n in range(1, 8)] == (expected + [None] * 7)[:7]


def test_drift_ranks_the_columns_that_moved(cli):
    train, new = curved_table(2000), curved_table(2000, seed=1)
    torchlogit.fit(train, formula="y ~ spline(x, 3) + z:a + b + k").save("model")
    fitted = torchlogit.load("model")
    assert fitted.drift(train)["psi"].max() < 1e-12 and fitted.drift(new)["psi"].max() < 0.03
    new = new.with_columns(pl.col("x") + 0.5, pl.col("b").replace("r", "w"))
    new.write_csv("rows.csv")
    found = pl.read_csv(cli("drift", "model", "rows.csv", "--csv")[1].encode())
    assert found["column"].to_list()[:2] == ["b", "x"] and "unseen" in found["change"][0]
    edges = np.quantile(train["x"], np.linspace(0, 1, 11)[1:-1])
    now = np.bincount(np.searchsorted(edges, new["x"])) / 2000
    assert found["psi"][1] == approx(((now - 0.1) * np.log(now / 0.1)).sum(), rel=0.03)


def test_drift_of_a_matrix_and_of_models_that_lack_summaries():
    x, y = problem()
    found = torchlogit.fit(x, y).drift(x + x.std(0) * [0, 0, 0.5, 0, 0])
    assert found.row(0)[:2] == ("x2", approx(0.25)) and found["psi"][1] < 1e-12
    with pytest.raises(ConfigError, match="trained elsewhere"):
        torchlogit.Classifier.from_linear(torch.nn.Linear(5, 1)).drift(x)
    old = torchlogit.load(ROOT / "tests/fixtures/format-1/unpenalised.safetensors")
    with pytest.warns(torchlogit.InferenceWarning, match='no summary of "size"'):
        found = old.drift({"size": [1.0, 2.0], "colour": ["red", "red"]})
    assert (
        found["psi"].is_null().to_list() == [False, True] and "Fit it again" in found["change"][1]
    )


def test_what_cannot_be_split_is_refused():
    data = mixed_table()
    with pytest.raises(DataError, match="split_by needs dates or numbers"):
        torchlogit.fit(data, target="bought", split_by="city", validation=0.2)
    with pytest.raises(DataError, match='"age": split_by is missing'):
        torchlogit.fit(data, target="bought", split_by="age", validation=0.2)
    with pytest.raises(DataError, match="no period of split_by has every class before it"):
        torchlogit.cross_validate(data, target="bought", split_by=np.zeros(len(data)))


def test_groups_that_all_span_the_latest_rows_and_an_init_that_knows_the_folds_are_refused():
    (x, y), rows = problem(), np.arange(300)
    with pytest.raises(DataError, match="every group has some of the latest rows"):
        torchlogit.fit(x, y, split_by=rows, groups=rows % 10, validation=0.2)
    with pytest.raises(ConfigError, match="init was trained on these rows"):
        torchlogit.cross_validate(x, y, init=torchlogit.fit(x, y), solver="adam")


def test_drift_counts_weights_and_sees_beyond_the_training_range():
    data = curved_table().with_columns(w=1 + 19 * (pl.col("x") > 3), flag=(pl.col("z") > 1) * 1)
    fitted = torchlogit.fit(data, target="y", sample_weight="w")
    assert fitted.drift(data)["psi"].max() < 1e-12
    assert fitted.drift(data.with_columns(pl.col("flag") * 1000))["change"][0].startswith(
        "far above 1:"
    )
    x, weights = data.select("x", "z").to_numpy(), data["w"]
    fitted = torchlogit.fit(x, data["y"], sample_weight=weights)
    assert fitted.drift(x, sample_weight=weights)["psi"].max() < 1e-12
