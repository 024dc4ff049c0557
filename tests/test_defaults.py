"""What happens with no option set gives the answer that a careful analyst would."""

import warnings
from pathlib import Path

import numpy as np
import polars as pl
import pytest
import statsmodels.api as sm
import torch
from pytest import approx
from scipy import stats
from sklearn.feature_extraction.text import TfidfVectorizer
from support import mixed_table

import torchlogit
from torchlogit import ConfigError, DataError, DataWarning, LeakWarning, OptionWarning

pytestmark = pytest.mark.usefixtures("blank_plots")
TABLE = mixed_table(400)
quietly = pytest.mark.filterwarnings("ignore::torchlogit.TorchlogitWarning")


def notes(call, *arguments, **keywords):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        call(*arguments, **keywords)
    return " ".join(str(each.message) for each in caught)


def test_p_values_come_from_complete_rows_as_statsmodels_has_them():
    table = TABLE.with_columns(city=pl.when(pl.int_range(400) % 50 != 1).then("city"))
    with pytest.warns(DataWarning, match='31 of 400 rows.*24 in "age", 8 in "city"'):
        fitted = torchlogit.fit(table, target="bought", weight_decay=0)
    frame = table.with_columns(y=(pl.col("bought") == "yes").cast(int)).to_pandas()
    peer = sm.formula.logit("y ~ age + city + income", frame).fit(disp=0)
    assert sorted(fitted.summary()["p"]) == approx(sorted(peer.pvalues), rel=1e-5)


def test_missing_chooses_between_filling_dropping_and_refusing():
    filled = torchlogit.fit(TABLE, target="bought", weight_decay=0, missing="mean")
    assert "age=(missing)" in filled.feature_names
    with pytest.warns(DataWarning, match="left out 24 of 400"):
        dropped = torchlogit.fit(TABLE, target="bought", missing="drop")
    torch.testing.assert_close(
        dropped.weight, torchlogit.fit(TABLE.drop_nulls(), target="bought").weight
    )
    with pytest.raises(DataError, match='row 16, column "age" is missing'):
        torchlogit.fit(TABLE[1:], target="bought", missing="error")


def test_a_run_for_p_values_uses_every_row_unless_told_otherwise(cli):
    TABLE.drop("age").write_csv("rows.csv")
    for name, flags, rows in (("all", [], 400), ("most", ["--holdout", 0.25], 300)):
        cli("train", "rows.csv", "--target", "bought", "--weight_decay", 0, "--out", name, *flags)
        assert torchlogit.load(name).statistics["observations"] == rows


ROW = np.arange(40)
SURVEY = {"x": ROW * 7 % 11, "y": ROW * 5 % 7 > 2, "w": 100 + ROW * 13 % 17 * 10.5}


@pytest.mark.parametrize(
    ("options", "errors"),
    [
        ({}, [0.634945207418, 0.102126884953]),
        ({"cluster": ROW % 8}, [0.4354659111931, 0.0949195876565]),
    ],
)
@pytest.mark.filterwarnings("ignore:With only 8 clusters")
def test_survey_weights_give_the_errors_of_rs_svyglm(options, errors):
    options = {"target": "y", "sample_weight": "w", "weight_decay": 0, **options}
    fitted = torchlogit.fit(SURVEY, **options)
    assert fitted.summary()["se"].to_list() == approx(errors, rel=1e-6)
    freedom = (8 if "cluster" in options else 40) - 2
    assert fitted.summary()["p"].to_list() == approx(
        2 * stats.t.sf(abs(fitted.summary()["z"].to_numpy()), freedom)
    )
    assert "lr_p" not in fitted.statistics
    with pytest.raises(ConfigError, match="survey=False"):
        fitted.summary("classical")

    whole = SURVEY | {"w": 2 * SURVEY["w"]}
    declared = torchlogit.fit(whole, **options, survey=True)
    assert declared.summary()["se"].to_list() == approx(errors, rel=1e-6)
    assert (
        torchlogit.fit(whole, **options, survey=False).statistics["observations"]
        == whole["w"].sum()
    )


@pytest.mark.parametrize("options", [{}, {"firth": True}])
def test_the_scale_of_survey_weights_changes_nothing(options):
    tables = [SURVEY | {"w": SURVEY["w"] * scale} for scale in (2, 2000)]
    fits = [
        torchlogit.fit(t, target="y", sample_weight="w", survey=True, **options) for t in tables
    ]
    torch.testing.assert_close(fits[0].weight, fits[1].weight)
    low, high = fits[1].evaluate(tables[1], intervals=True)["intervals"]["auroc"]
    assert high - low > 0.2  # as for 40 rows


@quietly
@pytest.mark.parametrize("intercept", [True, False])
@pytest.mark.parametrize("target", ["bought", "band"])
def test_penalised_odds_ratios_tend_to_the_unpenalised_ones(intercept, target):
    table = TABLE.with_columns(
        shop=pl.format("s{}", pl.int_range(400) % 2), band=pl.int_range(400) * 7 % 11 % 3
    )
    options = {"target": target, "features": ["shop", "city", "income"], "intercept": intercept}
    options["reference"] = {"city": "Oslo"}
    exact = torchlogit.fit(table, **options, weight_decay=0).summary()
    nearly = torchlogit.fit(table, **options, weight_decay=1e-9).summary()
    references = nearly.filter(pl.col("term").str.ends_with("=" + pl.col("reference")))
    assert references["odds_ratio"].unique().to_list() == [1]
    others = nearly.join(references, on="term", how="anti", maintain_order="left")
    assert others["term", "reference"].equals(exact["term", "reference"])
    assert others["coef"].to_list() == approx(exact["coef"].to_list(), abs=1e-4)
    assert set(exact.filter(term="city=Lima")["reference"]) == {"Oslo"}


@pytest.mark.parametrize("label", ["Total", "bought", "yse", "37"])
def test_a_stray_label_does_not_make_two_classes_three(label):
    Path("rows.csv").write_text(TABLE.write_csv() + f"40,Oslo,5,{label}\n")
    with pytest.raises(DataError, match=f'line 402, column "bought": the label "{label}"'):
        torchlogit.fit("rows.csv", target="bought")
    assert (
        len(torchlogit.fit("rows.csv", target="bought", classes=["no", "yes", label]).classes) == 3
    )


def test_a_total_is_no_class_whatever_its_weight_or_container():
    labels = ["no", "yes"] * 50 + ["Total"] * 2
    with pytest.raises(DataError, match='row 100.*"Total" has only 2 rows'):
        torchlogit.fit(np.arange(102.0)[:, None], labels)
    table = {"x": range(102), "n": [1] * 100 + [50, 50], "y": labels}
    with pytest.raises(DataError, match='"Total"'):
        torchlogit.fit(table, target="y", sample_weight="n")


def test_a_rare_label_among_several_classes_is_named():
    Path("rows.csv").write_text(TABLE.write_csv() + "40,Olso,5,no\n")
    with pytest.warns(DataWarning, match='"Olso" have at most 1 row'):
        torchlogit.fit("rows.csv", target="city")
    with pytest.warns(DataWarning, match="row 20.*0.5 is the only one"):
        torchlogit.fit({"x": np.arange(21) % 3, "y": [0, 1] * 10 + [0.5]}, target="y")


def sentences(rows, seed=0):
    random = np.random.default_rng(seed)
    words = [f"w{number}" for number in range(30)] + ["Café", "it's", "a"]
    return [" ".join(random.choice(words, random.integers(4, 9))) for _ in range(rows)]


@quietly
@pytest.mark.parametrize("beside", [{}, {"id": range(100)}])
def test_a_lone_column_of_sentences_is_text(beside):
    fitted = torchlogit.fit({"message": sentences(100), **beside}, [0, 1] * 50)
    assert "message:café" in fitted.feature_names


@quietly
@pytest.mark.parametrize(
    ("unit", "sizes"), [("words", (1, 2)), ("words", (2, 3)), ("chars", (2, 5)), ("chars", (4, 4))]
)
def test_n_grams_are_scikit_learns(unit, sizes):
    notes = sentences(60)
    fitted = torchlogit.fit({"t": notes}, [0, 1] * 30, text={"t": {unit: sizes}})
    analyser = "word" if unit == "words" else "char_wb"
    pattern = r"\w+" if unit == "words" else None
    peer = TfidfVectorizer(analyzer=analyser, ngram_range=sizes, token_pattern=pattern).fit(notes)
    places = {name: at for at, name in enumerate(fitted.feature_names)}
    shape = "t:{}" if unit == "words" else "t:[{}]"
    order = [places[shape.format(gram)] for gram in peer.get_feature_names_out()]
    assert len(order) == len(places)
    new = [*sentences(20, seed=1), "", notes[0].replace(" ", " \t ")]
    assert fitted.encode({"t": new})[:, order].numpy() == approx(peer.transform(new).toarray())


@pytest.mark.parametrize(
    ("texts", "new"),
    [
        (["这本书很好", "服务很差", "电影很好", "味道很差"], ["味道很好", "电影很差"]),
        (["この本は良い", "店は悪い", "映画は良い", "味は悪い"], ["味は良い", "映画は悪い"]),
        (["หนังสือดี", "บริการแย่", "อาหารดี", "ราคาแย่"], ["โรงเรียนดี", "โรงเรียนแย่"]),
    ],
)
def test_scripts_without_spaces_need_no_option(texts, new):
    fitted = torchlogit.fit({"t": texts}, [1, 0, 1, 0], text=["t"])
    assert fitted.predict({"t": new}).tolist() == [1, 0]


@pytest.mark.parametrize("rows", [2000, 30_000])
def test_a_nearly_perfect_column_is_a_possible_leak_and_a_strong_one_is_not(rows):
    random = np.random.default_rng(0)
    left = np.sort(random.random(rows) < 0.25)
    noisy = left ^ (random.random(rows) < 0.015)
    table = {
        "reason": np.where(noisy, "price", None),
        "refund": noisy * random.uniform(5, 50, rows),
        "gap": np.where(noisy, np.nan, random.normal(size=rows)),
        "strong": 2.5 * left + random.normal(size=rows),
    }
    with pytest.warns(LeakWarning, match='frame: "reason", "refund", "gap" alone'):
        torchlogit.fit(table, left)


def test_each_label_of_a_multi_label_target_can_leak():
    table = TABLE.with_columns(old=pl.col("income") > 50_000)
    with pytest.warns(LeakWarning, match='"income" alone'):
        torchlogit.fit(table, target=["bought", "old"])


def test_a_column_that_reaches_zero_is_seen_to_shrink():
    ages = np.random.default_rng(0).uniform(0, 80, 500)
    fitted = torchlogit.fit({"age": ages}, [0, 1] * 250)
    assert "far below the training mean" in notes(fitted.predict, {"age": ages[:50] / 100})
    assert notes(fitted.predict, {"age": [1, 2, 0.5]}) == ""


def customers(rows, seed):
    random = np.random.default_rng(seed)
    return pl.DataFrame(
        {
            "charge": random.uniform(20, 120, rows),
            "spend": np.where(random.random(rows) < 0.1, np.nan, random.lognormal(0, 1.5, rows)),
            "plan": random.choice(["basic", "gold", None], rows).tolist(),
            "joined": np.datetime64("2024-01-01") + random.integers(0, 60, rows) + 60 * seed,
            "note": sentences(rows, seed),
        }
    )


@pytest.fixture(scope="module")
def watching():
    return torchlogit.fit(customers(500, 0), [0, 1] * 250, text=["note"])


@pytest.mark.parametrize("rows", [1, 3, 50, 5000])
def test_scoring_is_quiet_on_ordinary_new_rows(watching, rows):
    assert notes(watching.predict, customers(rows, 1)) == ""


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (pl.col("charge") * 100, '"charge": 50 rows far outside the training range, 20'),
        (pl.col("charge") / 100, "Has its unit changed?"),
        (pl.col("charge").shift(fill_value=99_999), '"charge": 1 row far outside'),
        (-pl.col("charge"), '"charge": 50 rows far outside'),
        (pl.col("charge").shift(fill_value=999), '"charge": 1 row far outside'),
        (pl.col("joined").dt.offset_by("100y"), "range, 2024-01-01 to 2024-02-29."),
        (pl.lit(None).alias("spend"), '"spend": blank in 50 of 50 rows'),
        (pl.lit(None).alias("plan"), '"plan": blank in 50 of 50 rows'),
        (pl.lit("").alias("note"), '"note": blank in 50 of 50 rows'),
        (pl.col("plan").replace("gold", "platinum"), 'unseen in training ("platinum")'),
        (pl.lit("hola mundo").alias("note"), '"note": 50 rows with no word known'),
    ],
)
def test_scoring_names_a_column_that_has_changed(watching, change, message):
    watching.save("model.safetensors")
    loaded = torchlogit.load("model.safetensors")
    assert message in notes(loaded.predict, customers(50, 1).with_columns(change))


@pytest.mark.parametrize(
    "options",
    [
        {"features": {"age": {"wiggles": 4}}},
        {"ignore": {"age": False}},
        {"text": {"city": {"letters": [1, 2]}}},
        {"text": {"city": {"words": [2, 1]}}},
        {"text": {"city": "words"}},
        {"survey": True},
        {"max_epochs": 30, "trainer": {"max_epochs": 60}},
    ],
)
def test_a_value_that_cannot_be_used_is_refused(options):
    with pytest.raises(ConfigError, match=next(iter(options))):
        torchlogit.fit(TABLE, target="bought", **options)


@pytest.mark.parametrize(
    "options",
    [
        {"folds": 10},
        {"folds": 3, "weight_decay": "auto", "validation": 0.2},
        {"groups": np.arange(400) % 20},
        {"read": {"sheet": "a"}},
        {"cluster": np.arange(400) % 20},
        {"select": "accuracy"},
        {"soft": True},
        {"text": ["city"], "formula": "age"},
        {"categorical": ["city"], "formula": "age"},
    ],
)
def test_an_option_with_no_effect_is_named(options):
    with pytest.warns(OptionWarning, match=f"{next(iter(options))}.* had no effect"):
        torchlogit.fit(TABLE, target="bought", **options)


def test_configs_and_repeated_flags_add_up(cli):
    TABLE.with_columns(a=1, b=2).write_csv("rows.csv")
    Path("a.yaml").write_text("weight_decay: 0.125\nl1: 1\nread: {case_sensitive: true}\n")
    Path("b.yaml").write_text("data: rows.csv\ntarget: bought\nl1: 0\nread: {decimal: .}\n")
    flags = [
        "--ignore",
        "[a, b]",
        "--ignore",
        "age",
        "--relabel",
        "{no: n}",
        "--relabel",
        "{yes: y}",
    ]
    assert cli("train", "--config", "a.yaml", "--config", "b.yaml", *flags, "--out", "run")[0] == 0
    fitted = torchlogit.load("run")
    assert (fitted.weight_decay, fitted.l1, fitted.classes) == (0.125, 0, ["n", "y"])
    assert fitted.encoder.wanted() == ["city", "income"]
    assert fitted.data_spec.read.case_sensitive and fitted.data_spec.read.decimal == "."


def columns_of_many_sizes(standardize):
    random = np.random.default_rng(0)
    x = random.normal(size=(400, 21))
    y = 2 * x[:, 0] + random.logistic(size=400) > 0
    sizes = 10.0 ** random.uniform(-9, 9, 21) if standardize else [0.1] + [1000] * 20
    return x * sizes, y


@pytest.mark.parametrize("name", ["weight_decay", "l1"])
@pytest.mark.parametrize("case", ["cancer", "raw", "standardised"])
def test_the_search_finds_the_lowest_point_of_a_whole_grid(name, case):
    standardize = case == "standardised"
    data = ("example:breast_cancer",) if case == "cancer" else columns_of_many_sizes(standardize)

    def lowest(strength):
        fitted = torchlogit.fit(*data, standardize=standardize, **{name: strength})
        return min(point["val_loss"] for point in fitted.path)

    assert lowest("auto") < 1.01 * lowest([10.0**-power for power in range(6)])
