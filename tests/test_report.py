"""The HTML report, in a real browser where there is one, and its plots."""

import re
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from matplotlib.figure import Figure
from playwright.sync_api import sync_playwright
from pytest import approx
from scipy import stats
from support import curved_table, mixed_table, problem

import torchlogit
from torchlogit import ConfigError, plots
from torchlogit.tools.report.alarms import alarms

#: The middle of each marker that the slider moves, from the corner of its plot.
PLACES = """[...document.querySelectorAll("[id^=marker-]")].flatMap(marker => {
    const own = marker.getBoundingClientRect();
    const plot = marker.closest("svg").getBoundingClientRect();
    return [own.x - plot.x, own.y - plot.y];
})"""


@pytest.fixture(scope="module")
def browser():
    program = shutil.which("chromium") or shutil.which("chromium-browser")
    if not program:
        pytest.skip("no Chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


def opened(browser):
    """The page, and the script errors, dialogs and requests that it has caused."""
    page, events = browser.new_page(), []
    for kind in ("pageerror", "dialog", "request"):
        page.on(kind, events.append)
    page.goto(Path("report.html").absolute().as_uri())
    return page, events


@pytest.mark.parametrize("soft", [False, True])
def test_the_slider_shows_what_evaluate_gives(browser, soft):
    x, y = problem(500, 2, signal=3)
    fitted = torchlogit.fit(x, y, threshold=0.3125)
    data = fitted.labelled(x, y)
    if soft:
        data = replace(data, targets=0.125 + 0.75 * y)
    torchlogit.write_report(fitted, data, path="report.html")
    page, events = opened(browser)

    def check(threshold):
        expected = fitted.evaluate(data, threshold=threshold)
        for name in (
            "threshold",
            "tp",
            "fp",
            "tn",
            "fn",
            "accuracy",
            "precision",
            "recall",
            "fpr",
            "f1",
        ):
            assert float(page.inner_text(f"#{name}")) == approx(expected[name], abs=6e-5)

    check(0.3125)
    page.fill("#slider", "161")
    check(0.8)
    page.click("#reset")
    check(0.3125)
    assert "Decision boundary" in page.inner_text("body")
    assert len(events) == 1  # the request for the page itself


def test_the_slider_shows_the_cost_and_moves_the_points_to_where_a_report_would_draw_them(browser):
    x, y = problem(500, 3, signal=3)
    fitted = torchlogit.fit(x, y, threshold={"cost_fp": 1, "cost_fn": 5})

    torchlogit.write_report(fitted, x[1:], y[1:], path="report.html", threshold=0.8)
    page, _ = opened(browser)
    expected = page.evaluate(PLACES)
    torchlogit.write_report(fitted, x[1:], y[1:], path="report.html")
    page, events = opened(browser)
    page.fill("#slider", "161")
    cost = fitted.evaluate(x[1:], y[1:], threshold=0.8)["expected_cost"]
    assert float(page.inner_text("#expected_cost")) == approx(cost, abs=6e-5) and len(events) == 1
    assert len(expected) == 8 and page.evaluate(PLACES) == approx(expected, abs=1.5)


@pytest.mark.filterwarnings("ignore::torchlogit.MetricWarning")
def test_no_alarm_rests_on_a_few_unlucky_rows_and_no_rare_level_leads_the_coefficients():
    table = mixed_table(600).with_row_index()
    rare = pl.when(pl.col("index") < 60, bought="yes", city="Oslo").then(pl.lit("Rare"))
    table = table.with_columns(city=rare.otherwise("city")).drop("index")
    fitted = torchlogit.fit(table, target="bought", weight_decay=1e-5)
    names = [
        text.get_text()
        for text in plots.coefficients(fitted, Figure().subplots(), 1).get_yticklabels()
    ]
    assert fitted.feature_names[fitted.weight.argmax()] == "city=Rare" and names != ["city=Rare"]
    new = mixed_table(200, seed=1).with_columns(guess=fitted.predict(mixed_table(200, seed=1)))
    unlucky = new.group_by("bought", "guess", maintain_order=True).head(6)
    torchlogit.write_report(fitted, unlucky, path="report.html")
    assert 'class="alarm"' not in Path("report.html").read_text(encoding="utf-8")
    x, y = problem(1000, signal=3)
    dots = plots.calibration(torchlogit.fit(x, y), x, y, Figure().subplots()).lines[1].get_xdata()
    p = np.sort(torchlogit.fit(x, y).predict_proba(x)[:, 1])
    assert dots == approx(p.reshape(10, 100).mean(1))


def test_users_text_stays_text(browser):
    names = ["</script><script>alert(1)</script>", r"$x^2 \frac$", "_中文<b>"]
    table = mixed_table().with_columns(pl.col("bought").replace({"yes": names[0], "no": names[1]}))
    table = table.rename({"income": names[2], "age": "$a^2$"})
    torchlogit.write_report(torchlogit.fit(table, target="bought"), table, path="report.html")
    page, events = opened(browser)
    assert len(events) == 1 and page.locator("script").count() == 1
    assert all(name in page.inner_text("body") for name in names)
    drawn = page.locator("svg text").all_text_contents()
    assert {names[2], "$a^2$", f"actually {names[1]}"} <= set(drawn)


@pytest.mark.filterwarnings("ignore::torchlogit.TorchlogitWarning")
@pytest.mark.parametrize(("rows", "classes"), [(1_000_000, 2), (3000, 100)])
def test_the_page_stays_small(rows, classes):
    x, y = problem(rows, 2, classes, signal=3)
    torchlogit.write_report(torchlogit.fit(x[:3000], y[:3000]), x, y, path="report.html")
    assert Path("report.html").stat().st_size < 1_000_000


def test_a_large_prediction_bias_leads_the_page_and_a_sound_model_raises_no_alarm(cli):
    table = mixed_table(2000)
    torchlogit.fit(table[:1000], target="bought", weight_decay="auto").save("model.safetensors")
    shifted = pl.concat([table[1000:], table[1000:].filter(bought="yes")])
    for rows, raised in ((table[1000:], 0), (shifted, 1)):
        rows.write_csv("rows.csv")
        cli("evaluate", "model.safetensors", "rows.csv", "--report", "report.html", "--intervals")
        page = Path("report.html").read_text(encoding="utf-8")
        assert (
            len(re.findall('class="alarm">Large prediction bias', page))
            == page.count('class="alarm"')
            == raised
        )
        assert "Choice of penalty" in page and "95% interval" in page


def test_plots_draw_the_operating_point_and_the_stopping_epoch_on_the_given_axes():
    x, y = problem()
    fitted = torchlogit.fit(x, y, solver="adam", threshold=0.3)
    results, (roc, pr, curves, matrix) = fitted.evaluate(x, y), Figure().subplots(4)
    assert plots.roc(fitted, x, y, ax=roc) is roc
    assert roc.lines[-1].get_xydata()[0] == approx([results["fpr"], results["recall"]])
    assert np.trapezoid(*roc.lines[1].get_data()[::-1]) == approx(results["auroc"], abs=1e-3)
    point = plots.precision_recall(fitted, x, y, ax=pr).lines[-1].get_xydata()[0]
    assert point == approx([results["recall"], results["precision"]])
    assert plots.learning_curves(fitted, ax=curves).lines[-1].get_xdata()[0] == fitted.best_epoch
    cells = [int(text.get_text()) for text in plots.confusion(fitted, x, y, ax=matrix).texts]
    assert cells == [results[name] for name in ("tn", "fp", "fn", "tp")]


def test_a_model_trained_elsewhere_has_no_learning_curves_and_no_known_penalty():
    x, y = problem()
    fitted = torchlogit.fit(x, y)
    plain = replace(
        fitted,
        history=[],
        weight_decay=0,
        intercept=False,
        feature_deviations=fitted.feature_deviations.new_ones(5),
    )
    for classifier in (fitted, plain):
        torchlogit.write_report(classifier, x, y, path="report.html")
        page = Path("report.html").read_text(encoding="utf-8")
        for claim in ("weight decay", "per standard deviation"):
            assert (claim in page) == (classifier is fitted)
        assert ("has no intercept" in page) == (classifier is plain)
        assert "Learning curves" not in page  # as the solver simply reached the optimum
    torchlogit.write_report(torchlogit.fit(x, y, early_stopping=1), x, y, path="report.html")
    assert "Learning curves" in Path("report.html").read_text(encoding="utf-8")
    with pytest.raises(ConfigError, match="no training history"):
        plots.learning_curves(plain)


def test_the_report_and_the_plots_take_the_keywords_of_evaluate():
    x, y = problem(width=2)
    fitted, how = torchlogit.fit(x, y), {"sample_weight": 1 + y, "survey": False, "threshold": 0.3}
    results = fitted.evaluate(x, y, **how)
    torchlogit.write_report(fitted, x, y, path="report.html", **how)
    assert f'id="tp">{results["tp"]:g}<' in Path("report.html").read_text(encoding="utf-8")
    assert fitted.threshold == 0.5
    texts = plots.confusion(fitted, x, y, ax=Figure().subplots(), **how).texts
    assert float(texts[-1].get_text()) == results["tp"]
    curves = (plots.roc, plots.precision_recall, plots.calibration)
    for plot in (*curves, plots.score_distributions, plots.decision_boundary):
        with pytest.raises(ConfigError, match="Unknown option"):
            plot(fitted, x, y, weight=y)


def test_a_softmax_that_is_too_sure_of_itself_is_named():
    x, y = problem(800, 60, 4)
    for decay in (1e-6, 1):
        fitted = torchlogit.fit(x[:200], y[:200], weight_decay=decay)
        scored = fitted.scored(x[200:], y[200:])
        found = alarms(scored, scored.results(), {}, intercept=True)
        assert any("too sure" in alarm for alarm in found) == (decay < 1)


@pytest.mark.parametrize("decay", [0, 0.01])
def test_a_spline_is_one_curve_near_the_top_and_odds_ratios_lead_where_they_exist(decay):
    table = curved_table()
    fitted = torchlogit.fit(table, formula="y ~ spline(x, 4) + z + a", weight_decay=decay)
    torchlogit.write_report(fitted, table, path="report.html")
    page = Path("report.html").read_text(encoding="utf-8")
    titles = re.findall("<h2>([^<]+)", page)
    leading = ["Odds ratios"] * (not decay) + ["Largest coefficients", "Effect of spline(x, 4)"]
    assert titles[: len(leading)] == leading and "4)[1]" not in page
    if not decay:
        assert page.index("Odds ratios") < page.index('class="cards"')
        assert f"{fitted.anova().filter(term='spline(x, 4)')['p'][0]:.5g}" in page


def test_a_rug_has_a_tick_for_each_row_that_has_a_value():
    table = curved_table(200, gaps=True)
    fitted = torchlogit.fit(table, formula="y ~ spline(x, 4)")
    rug = plots.effect(fitted, "x", Figure().subplots(), data=table.drop("y")).lines[-1]
    assert sorted(rug.get_xdata()) == approx(sorted(table["x"].drop_nans()))


def test_each_subgroup_has_its_event_rate_with_an_interval(blank_plots):
    x, y = problem(900, signal=2)
    y[:100], groups = 0, np.repeat(["none", "some"], [100, 800])
    fitted = torchlogit.fit(x, y)
    found = fitted.evaluate(x, y, by=groups, intervals=True)["groups"]
    assert [own["event_rate"] for own in found.values()] == approx([0, y[100:].mean()])
    for own, rows in zip(found.values(), (y[:100], y[100:]), strict=True):
        exact = stats.binomtest(rows.sum(), len(rows)).proportion_ci()
        assert own["intervals"]["event_rate"] == approx(list(exact), abs=0.01)
    torchlogit.write_report(fitted, x, y, by=groups, path="report.html")
    assert "0.000 to 0.036" in Path("report.html").read_text(encoding="utf-8")


@pytest.mark.parametrize("stream", [False, True])
def test_a_run_draws_the_curve_of_a_date(cli, stream):
    days = np.datetime64("2020-01-01") + np.arange(400)
    curved_table().with_columns(day=days).write_csv("rows.csv")
    flags = ["--formula", "y ~ z + spline(day, 3)", "--read.stream", stream, "--out", "run"]
    assert cli("train", "rows.csv", *flags)[0] == 0
    assert "Effect of spline(day, 3)" in Path("run/report.html").read_text(encoding="utf-8")
    ax = plots.effect(torchlogit.load("run"), "day", Figure().subplots(), data="rows.csv")
    assert np.isin(ax.lines[-1].get_xdata(), days).sum() == 250
