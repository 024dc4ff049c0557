"""Estimates that are right by default, and NaN or a note where the rows cannot give one."""

import math
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from pytest import approx
from support import curved_table, problem

import torchlogit
from torchlogit import ConfigError, DataError, DataWarning, InferenceWarning, MetricWarning, metrics

pytestmark = pytest.mark.usefixtures("blank_plots")
DATA = curved_table(500).to_pandas().drop(columns="k")


def two_by_two(exposed, unexposed):
    """Each pair counts the cases and the others."""
    counts = [*exposed, *unexposed]
    return pd.DataFrame(
        {"x": np.repeat([1, 1, 0, 0], counts), "y": np.repeat([1, 0, 1, 0], counts)}
    )


def fit(formula, data=DATA, **options):
    return torchlogit.fit(data, formula=formula, **{"weight_decay": 0, **options})


def test_whole_weights_give_no_tests_until_they_are_explained():
    weights = np.random.default_rng(0).integers(2000, 90_000, 500)
    unsaid = fit("y ~ x", sample_weight=weights)
    with pytest.warns(InferenceWarning, match="survey=False for counts"):
        assert unsaid.summary()["p"].is_null().all()
    with pytest.warns(MetricWarning, match="count each row once"):
        low, high = unsaid.evaluate(DATA, sample_weight=weights, intervals=True)["intervals"]["f1"]
    assert high - low > 0.05
    survey, counts = (fit("y ~ x", sample_weight=weights, survey=each) for each in (True, False))
    assert survey.summary()["se"][1] > 100 * counts.summary()["se"][1]


def test_the_margin_of_a_zero_or_one_column_is_a_change():
    rows = two_by_two((9, 1), (10, 90))
    assert fit("y ~ x", rows).margins(rows)["effect"][0] == approx(0.9 - 0.1)


def test_margins_say_when_they_lack_the_training_weights():
    rows = pd.DataFrame({"arm": list("AABB"), "site": list("pqpq"), "y": [600, 3, 560, 20]})
    sizes = np.array([5000, 60, 5000, 60])
    fitted = fit("y ~ arm * site", rows, trials=sizes)
    assert fitted.margins(rows, sample_weight=sizes)["effect"][0] == approx((580 - 603) / 5060)
    with pytest.warns(DataWarning, match="lacks the weights or trials"):
        fitted.margins(rows)


@pytest.mark.filterwarnings("ignore:Collinear columns")
def test_what_the_rows_do_not_settle_is_nan():
    rows = DATA.query("a != 'p' or c != 'u'").assign(born=lambda t: 2020 - t["x"])
    fit("y ~ a * c + x + born + z", rows).save("model")
    fitted = torchlogit.load("model")
    assert np.isfinite(fitted.predict_interval(rows).to_numpy()).all()
    new = rows[:3].assign(a=["p", "q", "q"], c="u", born=rows["born"][:3] + np.array([0, 0, 1]))
    with pytest.warns(InferenceWarning, match="2 rows cannot be estimated"):
        assert fitted.predict_interval(new)["low"].is_nan().to_list() == [True, False, True]
    with pytest.warns(InferenceWarning, match="No margin can be estimated"):
        margins = fitted.margins(rows)
    assert margins.filter(margins["se"].is_not_nan())["term"].to_list() == ["z"]


def test_anova_does_not_depend_on_a_reference_level_or_a_zero():
    expected = fit("y ~ x * b").anova()["statistic"].to_list()
    moved = fit("y ~ x * b", DATA.assign(x=DATA["x"] + 50), reference={"b": "t"})
    assert moved.anova()["statistic"].to_list() == approx(expected)


@pytest.mark.parametrize(
    ("smaller", "larger", "nested"),
    [
        ("a * c", "a + b * c", False),
        ("log(z)", "z + x + b", False),
        ("spline(x, 3)", "spline(x, 4) + b", False),
        ("x", "0 + x + z + x:z", False),
        ("poly(x, 2)", "poly(x, 3)", True),
        ("x + a", "spline(x, 3) * a", True),
        ("a + c", "a:c", True),
    ],
)
def test_lr_test_knows_which_models_are_nested(smaller, larger, nested):
    models = fit(f"y ~ {smaller}"), fit(f"y ~ {larger}")
    if nested:
        assert torchlogit.lr_test(*models)["df"] >= 1
    else:
        with pytest.raises(ConfigError, match="cannot make every smaller model"):
            torchlogit.lr_test(*models)


@pytest.mark.parametrize("classes", [2, 3])
def test_a_perfect_score_on_a_few_rows_has_a_wide_interval(classes):
    y = torch.arange(3 * classes) % classes
    found = metrics.evaluate(5.0 * torch.eye(classes)[y] - 1, y, intervals=True)["intervals"]
    assert all(low < high for low, high in found.values())
    assert found["balanced_accuracy"] == approx([0.025 ** (1 / 3), 1])  # Clopper and Pearson's
    assert found["f1"][0] < 0.5 and found["auroc"][0] < 0.5


def test_episodes_that_are_all_perfect_have_an_interval():
    y = np.arange(40) % 2
    _, accuracy, low, high = torchlogit.few_shot(np.eye(2)[y], y, 1, 2, 5).row(0)
    assert (accuracy, low, high) == approx((1, 40 / (40 + 1.96**2), 1), rel=1e-4)  # Wilson's


def test_a_handful_of_whole_numbers_is_named_where_there_are_tests():
    rows = DATA.assign(race=np.arange(500) % 3 + 1, visits=np.arange(500) % 4)
    with pytest.warns(DataWarning, match='a few whole values in "race", "visits"') as notes:
        fit("y ~ race + visits + x", rows)
    assert len(notes) == 1
    fit("y ~ C(race) + poly(visits, 2)", rows)
    fit("y ~ race", rows, weight_decay=0.1)


@pytest.mark.parametrize(
    "right", ["x + x^2", "x**2", "x:x", "log(z) * log(z)", "I(x^2)", "(x - 1)^2", "x:z:x", "x^0.5"]
)
def test_a_square_in_a_formula_is_refused_with_the_way_to_write_it(right):
    with pytest.raises(ConfigError, match=r"poly\("):
        fit(f"y ~ {right}")


@pytest.mark.parametrize(
    ("right", "intercept"),  # as R 4's `terms` has them
    [
        ("x + (z - 1)", False),
        ("(x + z - 1)^2", False),
        ("(0 + x) * z", False),
        ("x - (z - 1)", True),
    ],
)
def test_brackets_keep_or_drop_the_intercept_as_in_r(right, intercept):
    assert fit(f"y ~ {right}").intercept == intercept


def test_ties_leave_no_sliver_of_a_bin():
    term = np.r_[np.repeat([12, 24, 36, 48, 60], [100, 100, 200, 200, 400]), 72]
    fitted = fit("y ~ bins(term, 5)", {"term": term, "y": np.arange(1001) % 4 == 0})
    assert min(fitted.encoder.terms[0].shares) > 0.09


@pytest.mark.filterwarnings("ignore:.*left out")
def test_the_training_table_has_not_drifted_though_rows_were_dropped():
    rows = DATA.assign(z=DATA["z"].where(DATA["x"] < 3.5), b=DATA["b"].where(DATA.index % 9 > 0))
    fitted = fit("y ~ x + z + b", rows)
    assert fitted.drift(rows)["psi"].to_list() == approx([0, 0, 0], abs=1e-12)
    assert fitted.drift(rows.assign(z=math.nan)).row(0)[:2] > ("z", 1)


def test_drift_is_seen_among_many_rare_levels():
    rows = DATA.assign(shop=[f"s{at % 80}" for at in range(500)])
    found = torchlogit.fit(rows, target="y").drift(rows.assign(shop="s7"))
    assert found["column"][0] == "shop" and found["psi"][0] > 1


def test_missing_the_rarer_class_is_said_first_and_our_own_holdout_needs_no_note(cli):
    rows = DATA.assign(y=np.where(DATA.index % 8, "good", "bad"))
    rows.assign(b=[f"rare{at}" if at < 30 else "r" for at in range(500)]).to_csv(
        "t.csv", index=False
    )
    _, out, errors = cli("train", "t.csv", "--target", "y", "--weight_decay", 1, "--out", "run")
    assert 'never predicts "bad": it catches 0 of 13' in out.split("metric")[0]
    assert "unseen" not in errors
    page = Path("run/report.html").read_text(encoding="utf-8")
    assert "never predicts" in page.split('class="alarm"')[1][:100]


def test_each_label_has_its_own_penalty():
    x, easy = problem(300, 30, signal=10)
    y = np.c_[easy, np.random.default_rng(1).integers(2, size=300)]
    fitted = torchlogit.fit(x, y, weight_decay="auto")
    weak, strong = fitted.label_penalties
    assert 30 * weak < strong
    for label, decay in enumerate(fitted.label_penalties):
        alone = torchlogit.fit(x, y[:, label], weight_decay=decay)
        assert fitted.weight[label] == approx(alone.weight[0], abs=1e-4)


def test_pairs_give_one_model_whichever_is_listed_first():
    gap = problem(200, 3)[0] + [2, 0, 0]
    expected = torchlogit.fit(gap, np.ones(200, int), intercept=False)
    for swapped in (1, 100, 200):
        sign = np.where(np.arange(200) < swapped, -1, 1)
        found = torchlogit.fit(gap * sign[:, None], sign > 0, intercept=False)
        assert found.weight == approx(expected.weight)
    assert torchlogit.fit(gap, np.ones(200, int), intercept=False, weight_decay="auto").path


@pytest.mark.parametrize("call", [torchlogit.calibrate, metrics.evaluate, metrics.log_loss])
def test_probabilities_are_not_taken_for_logits(call):
    x, y = problem(100, 3, classes=3)
    with pytest.raises(DataError, match="they are probabilities"):
        call(torch.tensor(x).softmax(1), y)


def test_a_temperature_scales_with_the_logits():
    x, y = problem(500, 1)
    logits = torchlogit.fit(x, y).logits(x)
    assert torchlogit.calibrate(1e6 * logits, y).temperature == approx(
        1e6 * torchlogit.calibrate(logits, y).temperature
    )


def test_a_tie_does_not_make_whole_weights_counts():
    y, weights = np.r_[0.5, DATA["y"][1:]], 2 * np.arange(500, 1000)
    assert not torchlogit.fit(
        DATA[["x"]].to_numpy(), y, sample_weight=weights, weight_decay=0
    ).standard_errors


def test_rows_of_no_weight_do_not_narrow_an_interval():
    y, weights = np.arange(600) % 2, 1.5 * (np.arange(600) < 6)
    found = metrics.evaluate(4.0 * y - 2, y, sample_weight=weights, intervals=True)
    assert found["intervals"]["accuracy"] == approx([0.025 ** (1 / 6), 1])


@pytest.mark.filterwarnings("ignore:Collinear columns")
def test_anova_leaves_out_what_turns_on_a_levels_name():
    rows = DATA.assign(within=DATA["a"] + DATA["b"])
    assert fit("y ~ a + within", rows).anova()["p"].is_nan().to_list() == [True, False]
    one, other = (fit("y ~ poly(x, 2) + a + x:a", reference={"a": each}).anova() for each in "pq")
    assert one["statistic"].to_list() == approx(other["statistic"].to_list())
