"""Formulas and splines. The values called R's are from `glm` and `splines::ns` in R 4.2.2."""

import numpy as np
import onnxruntime
import polars as pl
import pytest
import torch
from matplotlib.figure import Figure
from pytest import approx
from scipy import special
from support import curved_table as table

import torchlogit
from torchlogit import ConfigError, DataError, plots

pytestmark = pytest.mark.filterwarnings("ignore::torchlogit.DataWarning")


def fit(formula, data=None, **options):
    return torchlogit.fit(table() if data is None else data, formula=formula, **options)


def assert_as_in_r(larger, smaller, new, deviance, logits, errors, test):
    assert larger.statistics["deviance"] == approx(deviance, abs=1e-6)
    bounds = special.logit(larger.predict_interval(new).to_numpy())
    assert larger.logits(new)[:, 0] == approx(logits, rel=1e-6)
    assert (bounds[:, 2] - bounds[:, 1]) / (2 * 1.959963984540054) == approx(errors, rel=1e-6)
    assert list(torchlogit.lr_test(smaller, larger).values()) == approx(test, rel=1e-6, abs=0)


@pytest.mark.filterwarnings("ignore::torchlogit.UnseenValueWarning")
def test_splines_and_interactions_agree_with_r_on_titanic(public_data):
    data, formula = public_data / "titanic.csv", "spline(age, 4) * sex + log1p(fare) + C(pclass)"
    larger = fit(formula, data, target="Survived", weight_decay=0)
    new = {"Age": [0.1, 30, 95], "Sex": ["male", "female", "male"], "Fare": [0, 30, 600]}
    assert_as_in_r(
        larger,
        fit("Survived ~ Age + Sex", data, weight_decay=0),
        new | {"Pclass": [3, 2, 1]},
        615.577928428,
        [1.60581280079, 1.55802058008, -1.9399403902],
        [0.769392963411, 0.346529445316, 2.08375285237],
        [134.379020127, 10, 5.95932048775e-24],
    )


@pytest.mark.filterwarnings("ignore::torchlogit.TorchlogitWarning")
def test_splines_agree_with_r_on_default(public_data):
    data = public_data / "default.csv"
    formula = "default ~ spline(balance, 3) + spline(income, df=5) + student:log(income)"
    assert_as_in_r(
        fit(formula, data, weight_decay=0),
        fit("default ~ balance", data, weight_decay=0),
        {"balance": [0, 1500, 3000], "income": [500, 4e4, 9e4], "student": ["Yes", "No", "No"]},
        1562.72388022,
        [-55.7162495003, -2.17762771611, 6.50414535327],
        [24.8036799325, 0.161071715731, 2.24196730526],
        [33.727803269, 9, 9.96840689442e-05],
    )


def test_polynomials_bins_and_nesting_have_rs_coefficients(public_data):
    formula = "Survived ~ poly(Age, 3) + Sex / sqrt(Fare) + bins(SibSp, [0, 1]) - 1"
    found = fit(formula, public_data / "titanic.csv", weight_decay=0).summary()["coef"]
    expected = [-10.55318149237, 7.037235394279, -7.061386708407, -0.535637859243, -2.16343413053]
    expected += [-0.268318627433, -2.408184186221, 0.382978000539, 0.213588496031]
    assert found.to_list() == approx(expected, abs=1e-6)


def test_tied_knots_are_rs_and_a_weight_counts_as_rows():
    x, y = np.r_[1:21, [10] * 25], np.arange(1, 46) * 7 % 3 == 0
    rows = pl.DataFrame({"x": x, "y": y})
    counted = rows.group_by("x", "y").len()
    for data, weights in ((rows, None), (counted, "len")):
        fitted = fit("y ~ spline(x, 4)", data, weight_decay=0, sample_weight=weights, survey=False)
        assert fitted.statistics["deviance"] == approx(56.5060525806)


@pytest.mark.filterwarnings("error::torchlogit.InferenceWarning")
@pytest.mark.parametrize("seed", range(25))
def test_an_unpenalised_design_has_full_rank_and_spans_all_its_cells(seed):
    random, data = np.random.default_rng(seed), table(1500)
    names = ["a", "b", "c", "x", "log(z)", "C(k)"]
    terms = [":".join(random.choice(names, random.integers(1, 4), False)) for _ in range(4)]
    formula = f"y ~ {' + '.join(terms)}{random.choice(['', ' - 1'])}"
    designs = []
    for decay in (0, 1):
        fitted = fit(formula, data, weight_decay=decay)
        designs.append(np.c_[np.ones((1500, int(fitted.intercept))), fitted.encode(data)])
    ranks = [np.linalg.matrix_rank(each) for each in (*designs, np.hstack(designs))]
    assert ranks == [designs[0].shape[1]] * 3


@pytest.mark.parametrize(
    ("formula", "terms"),
    [
        ("y ~ a * x - a", ["x", "a:x"]),
        ("y~x:a+A:X+x", ["x", "x:a"]),
        ("y ~ . - X - b - c - k + log(`x`)", ["z", "a", "log(x)"]),
        ("y ~ (a + b + x)^2 - a:b", ["a", "b", "x", "a:x", "b:x"]),
        ("y ~ x + x:(a + 1) + 0", ["x", "x:a"]),
        ("y ~ bins(log( z ), count = 3) + poly(x,2)", ["bins(log(z), 3)", "poly(x, 2)"]),
    ],
)
def test_operators_multiply_out_as_in_r(formula, terms):
    data = table().with_columns(pl.col("x").abs())
    fitted = fit(formula, data)
    assert fitted.explain(data).columns == ["baseline", *terms]
    assert fitted.intercept == ("0" not in formula)


@pytest.mark.parametrize(
    ("formula", "error", "message"),
    [
        ("y ~ __import__('os').mkdir('ran')", ConfigError, "cannot"),
        ("y ~ {open('ran', 'w')}", ConfigError, "only functions"),
        ("y ~ spline(x, open('ran', 'w'))", ConfigError, "write it as"),
        ("y ~ log(x + 1)", ConfigError, "no arithmetic"),
        ("y ~ x + offset(z)", ConfigError, "the option offset"),
        ("y ~ x +", ConfigError, "cannot be read"),
        ("y ~ x | a", ConfigError, "cannot be read"),
        ("log(y) ~ x", ConfigError, "left side"),
        ("y ~ 1", ConfigError, "no term"),
        ("y ~ poly(x, 99)", ConfigError, "from 1 to 12"),
        ("y ~ bins(x, [2, 1])", ConfigError, "increasing"),
        ("y ~ " + "*".join(f"(a{i} + b{i} + c{i})" for i in range(8)), ConfigError, "20,000 terms"),
        ("y ~ " + "(x + " * 99 + "x" + ")" * 99, ConfigError, "nested"),
        ("y ~ . - xx", DataError, 'no column "xx" .*Did you mean "x"'),
        ("y ~ y + x", ConfigError, "also the target"),
        ("y ~ log(a)", DataError, "needs numbers"),
        ("y ~ spline(k, 3)", DataError, "needs 4 different values"),
        ("y ~ log(k)", DataError, r'row .*column "k": log needs a number above 0, not 0'),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_formula_is_refused_and_never_run(formula, error, message, tmp_path):
    with pytest.raises(error, match=message):
        fit(formula)
    assert not list(tmp_path.iterdir())


RICH = "y ~ spline(x, 4) * a + b:poly(log(z), 2):c + bins(z, 3) * c + sqrt(z) + log1p(z):C(k)"


@pytest.mark.filterwarnings("ignore::torchlogit.UnseenValueWarning")
@pytest.mark.parametrize(("decay", "gaps"), [(None, True), (None, False), (0, False)])
def test_every_term_is_saved_explained_and_exported(decay, gaps):
    fitted = fit(RICH, table(900, gaps=gaps), weight_decay=decay)
    new = table(60, seed=1, gaps=True).with_columns(
        pl.col("b").replace("r", "new"), 3 * pl.col("x")
    )
    fitted.save("model")
    loaded, logits = torchlogit.load("model"), fitted.logits(new)
    assert loaded.logits(new).equal(logits) and loaded.feature_names == fitted.feature_names
    assert loaded.explain(new).sum_horizontal().to_numpy() == approx(logits[:, 0].numpy())
    torchlogit.export_onnx(loaded, "model.onnx")
    feed = {name: new[name].to_numpy() for name in "xzabc"}
    feed["k"] = new["k"].cast(pl.String).to_numpy()
    (found,) = onnxruntime.InferenceSession("model.onnx").run(["probabilities"], feed)
    assert found[:, 1] == approx(logits[:, 0].sigmoid().numpy())


def test_an_unseen_level_in_an_interaction_is_named_and_scored_as_the_average():
    data = table()
    fitted = fit("y ~ x:b", data)
    with pytest.warns(torchlogit.UnseenValueWarning, match='column "b".*"new"'):
        logit = fitted.logits({"x": [2.0], "b": ["new"]})
    assert logit.item() == approx(fitted.logits(data.with_columns(x=2.0)).mean().item())


def test_a_streamed_file_gives_the_same_terms(monkeypatch):
    table(3000, gaps=True).write_parquet("rows.parquet", row_group_size=500)
    monkeypatch.setattr("torchlogit.data.sources.columnar._BLOCK_CELLS", 3000)
    whole, streamed = (fit(RICH, "rows.parquet", read={"stream": s}) for s in (False, True))
    assert streamed.logits(table(50)) == approx(whole.logits(table(50)), abs=1e-4)


def test_knots_are_learnt_from_the_training_rows_alone():
    data = table().with_columns(w=pl.col("x") < 3)
    kept = fit("y ~ spline(x, 3)", data.filter("w"))
    weighted = fit("y ~ spline(x, 3)", data, sample_weight=data["w"])
    assert weighted.weight == approx(kept.weight)


def test_one_option_gives_an_additive_model():
    train, test = table(3000), table(3000, seed=1)
    plain, curved = (
        torchlogit.fit(train, target="y", splines=n, weight_decay="auto") for n in (None, 4)
    )
    assert curved.encoder.term_names() == ["spline(x, 4)", "spline(z, 4)", "a", "b", "c", "k"]
    assert curved.evaluate(test)["log_loss"] < plain.evaluate(test)["log_loss"] - 0.005


def test_a_wide_interaction_stays_sparse():
    ids = np.random.default_rng(0).integers(300, size=(2, 2000))
    data = table(2000).with_columns(i=ids[0], j=ids[1])
    fitted = fit("y ~ C(i):C(j) + C(i):spline(x, 3)", data)
    (encoded,) = fitted.encoder.encode(fitted.encoder.prepare(fitted.open(data)), None)
    assert fitted.encoder.width > 80_000 and encoded.x.values.numel() <= 4 * 2000


def test_an_effect_is_drawn_with_its_interval():
    data = table()
    fitted = fit("y ~ spline(x, 3) * a + b", data, weight_decay=0)
    ax = plots.effect(fitted, "spline(x, 3):a", Figure().subplots())
    x, drawn = ax.lines[2].get_data()
    logits = fitted.logits({"x": x, "a": ["q"] * len(x), "b": ["r"] * len(x)})[:, 0]
    average = fitted.logits(data.with_columns(b=pl.lit("r"))).mean()
    assert ax.lines[2].get_label() == "a=q" and np.asarray(drawn) == approx(logits - average)

    ax = plots.effect(fitted, "b", Figure().subplots())
    (_, low), (_, high) = ax.collections[0].get_segments()[0]
    shares = torch.tensor([(data["b"] == level).mean() for level in "st"], dtype=torch.float64)
    error = (shares @ fitted.covariance[5:7, 5:7] @ shares).sqrt()
    assert high - low == approx(2 * 1.959964 * error)


def test_a_penalised_interaction_does_not_depend_on_a_numbers_zero_or_unit():
    data = table()
    moved = data.with_columns(pl.col("x") + 2000, pl.col("z") * 1e4)
    ours, theirs = (fit("y ~ x * a * z", rows).predict_proba(rows) for rows in (data, moved))
    assert ours == approx(theirs)


def test_a_rare_level_does_not_escape_the_penalty_in_an_interaction():
    train, test = (table(600, seed).with_columns(i=np.arange(600) % 200) for seed in (0, 1))
    losses = [fit(f"y ~ C(i) {sign} z", train).evaluate(test)["log_loss"] for sign in "+*"]
    assert losses[1] < losses[0] + 0.05


@pytest.mark.parametrize("formula", ["y ~ x:a", "y ~ x * a", "y ~ a + x:z:a", "y ~ x * z - 1"])
def test_a_weak_penalty_leaves_the_model_that_the_formula_names(formula):
    weak, none = (fit(formula, weight_decay=d).predict_proba(table()) for d in (1e-10, 0))
    assert weak == approx(none, abs=1e-4)


def test_a_column_in_an_interaction_is_drawn_with_its_partners():
    ax = plots.effect(fit("y ~ x * a + b"), "X", Figure().subplots())
    assert [line.get_label() for line in ax.lines[1:]] == ["a=p", "a=q"]


@pytest.mark.filterwarnings("ignore::torchlogit.InferenceWarning")
def test_margins_name_every_bin_and_leave_out_missing_numbers():
    data = table(gaps=True)
    fitted = fit("y ~ bins(x, [2.25]) + bins(x, [3.5]) + z", data, weight_decay=0, missing="mean")
    found, complete = (fitted.margins(rows) for rows in (data, data.drop_nans()))
    assert found["term"].to_list() == ["x=(2.25, 3.5]", "x=(3.5, inf]", "z"]
    assert found["effect"].to_list() == approx(complete["effect"].to_list())
    with pytest.raises(DataError, match=r"sqrt\(k\) has no slope"):
        fit("y ~ sqrt(k)", weight_decay=0).margins(data)
