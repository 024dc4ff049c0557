"""The answer is the same by every route. A new feature joins `RECIPES` or `answers_of`."""

import numpy as np
import onnxruntime
import pandas as pd
import polars as pl
import pytest
import torch
from pytest import approx
from support import problem
from torch.nn import functional as F

import torchlogit
from torchlogit import metrics
from torchlogit.torchmetrics import AUROC

pytestmark = pytest.mark.filterwarnings("ignore::torchlogit.TorchlogitWarning")
ROWS = 240


def table(seed=0):
    random = np.random.default_rng(seed)
    dose, flag = random.normal(5, 2, ROWS).round(2), random.random(ROWS) < 0.2
    site = random.choice(["north", "south", "west"], ROWS)
    logits = 0.5 * (dose - 5) + 1.5 * flag - (site == "west")
    return pd.DataFrame(
        {
            "dose": dose,
            "flag": flag.astype(int),
            "site": site,
            "ward": random.integers(30, size=ROWS),
            "w": random.integers(1, 4, ROWS),
            "y": (logits + random.logistic(size=ROWS) > 0).astype(int),
            "grade": np.digitize(logits + random.logistic(size=ROWS), [-1, 1]),
            "race": np.arange(ROWS) // 3,
            "won": np.eye(3, dtype=int)[
                (logits + random.gumbel(size=ROWS)).reshape(-1, 3).argmax(1)
            ].ravel(),
        }
    )


DATA = table()
FEATURES = {"target": "y", "features": ["dose", "flag", "site"]}
RECIPES = {
    "ridge": FEATURES | {"posterior": True},
    "lasso": FEATURES | {"l1": 0.02},
    "tests": {"formula": "y ~ dose * flag + site", "weight_decay": 0, "profile": True},
    "curves": {"formula": "y ~ spline(dose, 3) * flag + site"},
    "clusters": FEATURES | {"weight_decay": 0, "cluster": "ward"},
    "search": FEATURES | {"weight_decay": "auto", "groups": "ward"},
    "ordinal": FEATURES | {"target": "grade", "multiclass": "ordinal", "weight_decay": 0},
    "choice": FEATURES | {"target": "won", "choice": "race", "weight_decay": "auto"},
    "bounds": FEATURES | {"bounds": {"flag": [None, 0.5]}, "prior": {1: 0.1}},
    "terms": FEATURES | {"l1": 0.03, "l1_groups": "terms"},
    "few": FEATURES | {"max_features": 2},
}
each_recipe = pytest.mark.parametrize("recipe", RECIPES.values(), ids=RECIPES)


def answers(data, **options):
    """What each entry point says, as numbers that no spelling of the data should change."""
    return answers_of(torchlogit.fit(data, **options), data)


def answers_of(fitted, data):
    scores = fitted.evaluate(data)
    found = {
        "log_loss": scores["log_loss"],
        "auroc": scores["auroc"],
        "drift": fitted.drift(data)["psi"].to_numpy(),
    }
    if not fitted.family.in_sets:
        found["margins"] = fitted.margins(data)["effect"].to_numpy()
    if fitted.posterior:
        found["information"] = fitted.uncertainty(data)["information"].max()
        found["leverage"] = fitted.influence(data)["leverage"].sum()
        found["bar"] = fitted.choose_coverage(0.8, data)
    if fitted.profiles:
        found["profile"] = fitted.summary().filter(pl.col("term").str.contains("site"))["odds_low"][
            -1
        ]
    if fitted.standard_errors:
        found["anova"] = fitted.anova()["p"].to_numpy()
        found["margins' p"] = fitted.margins(data)["p"].to_numpy()
    return found | {"rows": fitted.predict_proba(data)[:, 1].numpy()}


def assert_same(found, expected, but=()):
    assert found.keys() == expected.keys()
    for name in found.keys() - set(but):
        assert found[name] == approx(expected[name], rel=1e-5, abs=1e-7), name


@each_recipe
def test_the_route_does_not_matter(recipe):
    DATA.to_csv("rows.csv", index=False)
    DATA.to_parquet("rows.parquet")
    DATA.to_excel("rows.xlsx", index=False)
    expected = answers(DATA, **recipe)
    for route in ("rows.csv", "rows.parquet", "rows.xlsx", pl.from_pandas(DATA)):
        assert_same(answers(route, **recipe), expected)
    assert_same(answers("rows.csv", read={"stream": True}, **recipe), expected)


@each_recipe
def test_a_columns_zero_unit_and_storage_do_not_matter(recipe):
    expected = answers(DATA, **recipe)
    for flag in (DATA["flag"] > 0, np.where(DATA["flag"], "yes", "no")):
        assert_same(answers(DATA.assign(flag=flag), **recipe), expected)
    for y in (DATA["y"] > 0, np.where(DATA["y"], "Yes", "No"), 2 * DATA["y"] - 1):
        assert_same(answers(DATA.assign(y=y), **recipe), expected)
    moved = answers(DATA.assign(dose=2000 + 1000 * DATA["dose"]), **recipe)
    assert_same(moved, expected, but=["margins"])


def test_a_flag_with_gaps_is_the_same_in_any_storage():
    numbers = DATA["flag"].where(DATA.index % 9 > 0)
    expected = answers(DATA.assign(flag=numbers), **FEATURES)
    found = answers(DATA.assign(flag=numbers.map({0: "no", 1: "yes"})), **FEATURES)
    assert_same(found, expected, but=["margins"])  # of which a level has one for its gaps too


@each_recipe
def test_the_order_of_the_rows_does_not_matter(recipe):
    found = answers(DATA[::-1], **recipe)
    assert_same(found | {"rows": found["rows"][::-1]}, answers(DATA, **recipe))


@pytest.mark.parametrize(
    "name", ["ridge", "lasso", "tests", "curves", "clusters", "ordinal", "bounds", "terms", "few"]
)
def test_a_weight_is_that_many_rows(name):
    repeated = DATA.loc[DATA.index.repeat(DATA["w"])]
    found = answers(DATA, sample_weight="w", survey=False, **RECIPES[name])
    found["rows"] = found["rows"].repeat(DATA["w"])
    assert_same(found, answers(repeated, **RECIPES[name]))


@each_recipe
def test_a_saved_model_its_module_and_its_onnx_graph_agree(recipe):
    data = DATA.assign(flag=np.where(DATA["flag"], "yes", "no"))
    fitted = torchlogit.fit(data, **recipe)
    expected = answers_of(fitted, data)
    fitted.save("model")
    assert_same(answers_of(torchlogit.load("model"), data), expected)
    assert fitted.module(fitted.encode(data)).detach() == approx(fitted.logits(data))
    torchlogit.export_onnx(fitted, "model.onnx")
    inputs = {name: data[name].to_numpy() for name in ("dose", "flag", "site")}
    inputs |= {"race": data["race"].astype(str).to_numpy()} if "choice" in recipe else {}
    found = onnxruntime.InferenceSession("model.onnx").run(None, inputs)[0]
    assert found[:, 1] == approx(expected["rows"])


def test_a_vector_is_the_same_as_a_column():
    data = DATA.assign(y=np.where(DATA["y"], "Sick", "healthy"), o=DATA["w"] / 5)
    data.loc[::7, "y"] = data["y"][::7].str.upper() + " "
    roles = {"sample_weight": "w", "offset": "o", "groups": "ward"}
    columns = torchlogit.cross_validate(data, **FEATURES, **roles)
    vectors = {role: data[name].to_numpy() for role, name in roles.items()}
    beside = torchlogit.cross_validate(data[FEATURES["features"]], data["y"].to_numpy(), **vectors)
    assert beside.classes == columns.classes == ["healthy", "Sick"]
    assert beside.probabilities == approx(columns.probabilities)


def test_a_matrix_is_the_same_as_a_table():
    columns, x = ["dose", "flag"], DATA[["dose", "flag"]].to_numpy()
    matrix = torchlogit.fit(x, DATA["y"], weight_decay=0).margins(x)
    frame = torchlogit.fit(DATA, target="y", features=columns, weight_decay=0).margins(DATA)
    assert matrix.drop("term").to_numpy() == approx(frame.drop("term").to_numpy())


@pytest.mark.parametrize(
    "options",
    [
        {"formula": "y ~ spline(dose, 3) + flag + site", "weight_decay": "auto", "threshold": "f1"},
        FEATURES | {"sample_weight": "w", "survey": True, "class_weight": "balanced"},
        FEATURES | {"sample_weight": "w", "firth": True},
        FEATURES | {"max_features": 2, "prior": {1: 0.1}},
    ],
)
def test_held_out_rows_do_not_move_their_folds_model(options):
    first = torchlogit.cross_validate(DATA, folds=3, **options)
    held, other = pd.Series(first.fold_of == 0), table(1)
    other = other.assign(dose=100 * other["dose"], w=other["w"] + 50.5, y=DATA["y"])
    second = torchlogit.cross_validate(DATA.mask(held, other, axis=0), folds=3, **options)
    one, two = first.classifiers[0], second.classifiers[0]
    assert two.predict_proba(DATA) == approx(one.predict_proba(DATA), rel=1e-7)
    assert (two.weight_decay, two.threshold) == approx((one.weight_decay, one.threshold))


def spellings(y, classes):
    """Labels of which every seventh is absent, in each way that they can be given."""
    absent = torch.arange(len(y)) % 7 == 0
    one_hot = F.one_hot(y, classes)
    return ~absent, [
        y.masked_fill(absent, -100),
        y.float().masked_fill(absent, torch.nan),
        one_hot.masked_fill(absent[:, None], -100),
        one_hot.float().masked_fill(absent[:, None], torch.nan),
    ]


@pytest.mark.parametrize("classes", [2, 3])
def test_every_reader_takes_labels_alike(classes):
    x, y = (torch.from_numpy(each) for each in problem(120, classes=classes))
    kept, given = spellings(y, classes)
    fitted = torchlogit.fit(x[kept], y[kept])
    logits, decided = fitted.logits(x), torch.from_numpy(fitted.predict(x))
    expected = fitted.evaluate(x[kept], y[kept])
    temperature = torchlogit.calibrate(logits[kept], y[kept]).temperature
    module = torchlogit.LogisticModule(fitted.module)
    for labels in given:
        assert torchlogit.fit(x, labels).weight == approx(fitted.weight)
        for found in (fitted.evaluate(x, labels), metrics.evaluate(logits, labels)):
            assert [found[name] for name in fitted.scored(x, y).names] == approx(
                [expected[name] for name in fitted.scored(x, y).names]
            )
        assert metrics.balanced_accuracy(decided, labels) == approx(expected["balanced_accuracy"])
        assert metrics.auroc(fitted.predict_proba(x), labels) == approx(expected["auroc"])
        assert AUROC()(fitted.predict_proba(x), labels).item() == approx(expected["auroc"])
        assert torchlogit.calibrate(logits, labels).temperature == approx(temperature)
        assert module.training_step((x, labels)).item() == approx(expected["log_loss"])
    for labels in given[:2]:
        assert torchlogit.fit_many(x, labels)[0].weight == approx(fitted.weight, abs=1e-4)


@pytest.mark.parametrize("intercept", [True, False])
def test_ties_are_the_same_in_many_fits(intercept):
    x, y = problem(90, classes=3)
    many = torchlogit.fit_many(x + 1, y / 2, sample_weight=np.ones((2, 90)), intercept=intercept)
    assert not many.alone
    assert many[1].weight == approx(
        torchlogit.fit(x + 1, y / 2, intercept=intercept).weight, abs=1e-4
    )


@pytest.mark.parametrize("weight", [-1.0, np.nan, np.inf])
def test_every_reader_refuses_a_bad_weight_in_the_same_words(weight):
    x, y = (torch.from_numpy(each) for each in problem(30))
    weights = torch.ones(30).index_fill(0, torch.tensor(4), weight)
    fitted = torchlogit.fit(x, y)
    calls = [
        lambda: torchlogit.fit(x, y, sample_weight=weights),
        lambda: torchlogit.fit_many(x, y, sample_weight=weights),
        lambda: fitted.margins(x, sample_weight=weights),
        lambda: fitted.drift(x, sample_weight=weights),
        lambda: metrics.accuracy(y, y, sample_weight=weights),
        lambda: torchlogit.calibrate(x[:, 0], y, sample_weight=weights),
        lambda: torchlogit.LogisticModule(fitted.module).training_step((x, y, weights)),
    ]
    for call in calls:
        with pytest.raises(torchlogit.DataError, match="row 4 .*must be finite, and 0 or more"):
            call()


def test_a_factors_order_holds_in_a_frame_a_vector_and_a_file():
    y = pd.Categorical(np.where(DATA["y"], "case", "control"), ["control", "case"])
    data = DATA.assign(y=y, site=pd.Categorical(DATA["site"], ["west", "north", "south"]))
    data.to_parquet("rows.parquet")
    data.to_feather("rows.feather")
    for route in (data, "rows.parquet", "rows.feather"):
        fitted = torchlogit.fit(route, formula="y ~ site", weight_decay=0)
        assert (fitted.positive, fitted.feature_names) == ("case", ["site=north", "site=south"])
    assert torchlogit.fit(DATA[["dose"]], y).positive == "case"


def test_the_spellings_of_yes_are_one_label():
    words = np.where(DATA["y"], "TRUE", "FALSE").astype(object)
    words[::2] = DATA["y"][::2].astype(str)
    DATA.assign(y=words).to_csv("rows.csv", index=False)
    expected = torchlogit.fit(DATA, **FEATURES)
    for fitted in (
        torchlogit.fit("rows.csv", **FEATURES),
        torchlogit.fit(DATA[FEATURES["features"]], words),
    ):
        assert fitted.weight == approx(expected.weight)
        assert (
            fitted.evaluate(DATA, DATA["y"].to_numpy())["auroc"]
            == expected.evaluate("rows.csv")["auroc"]
        )
    assert metrics.accuracy(words, np.where(DATA["y"], "yes", "no")) == 1


@pytest.mark.parametrize("right", ["flag / dose", "dose:flag"])
def test_a_flag_keeps_both_slopes_where_no_other_term_has_one(right):
    fitted = [
        torchlogit.fit(
            DATA.assign(flag=np.where(DATA["flag"], *words)),
            formula=f"y ~ {right}",
            weight_decay=decay,
        )
        for words, decay in ((("yes", "no"), 1e-9), (("yes", "no"), 0))
    ]
    data = DATA.assign(flag=DATA["flag"] > 0)
    assert fitted[0].predict_proba(data) == approx(fitted[1].predict_proba(data), abs=1e-5)


def test_masks_gaps_and_marks_in_text_are_no_label_to_anyone():
    x, y = problem(60)
    expected = torchlogit.fit(x[1:], y[1:])
    scores = expected.logits(x)
    masked = np.ma.array(y, mask=np.arange(60) == 0)
    for labels in (masked, [None, *y[1:]], pd.array([None, *(y[1:] > 0)], "boolean")):
        assert metrics.auroc(scores, labels) == metrics.auroc(scores[1:], y[1:])
        assert metrics.evaluate(scores, labels)["rows"] == 59
        assert torchlogit.fit_many(x, labels)[0].weight == approx(expected.weight, abs=1e-4)
    assert torchlogit.fit(x, ["-100", *y[1:].astype(str)]).weight == approx(expected.weight)
    assert np.isnan(AUROC()(scores, torch.full((60,), -100)))


def test_one_hot_decisions_are_classes_and_token_labels_must_match_their_logits():
    decided, actual = np.eye(3)[[0, 1, 2, 0]], np.eye(3)[[0, 1, 2, 1]]
    assert metrics.accuracy(decided, actual) == 3 / 4
    assert metrics.accuracy(decided, actual, soft=False) == 10 / 12
    with pytest.raises(torchlogit.DataError, match=r"y must begin with the shape \(4, 5\)"):
        metrics.evaluate(torch.zeros(4, 5, 3), torch.zeros(5, 4))
