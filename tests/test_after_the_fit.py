"""Covariances, intervals, margins and tests against statsmodels; and two ways to set a penalty."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
import torch
from pytest import approx
from scipy import linalg, special, stats
from support import ROOT, curved_table, problem

import torchlogit
from torchlogit import ConfigError, DataError

pytestmark = pytest.mark.filterwarnings("ignore::torchlogit.DataWarning")
DATA = curved_table(600).to_pandas().assign(school=np.arange(600) % 40)


def fit(formula, data=DATA, **options):
    """From a saved model, as everything here must work from one."""
    torchlogit.fit(data, formula=formula, **{"weight_decay": 0, **options}).save("model")
    return torchlogit.load("model")


def in_our_order(peer, fitted):
    """The places of the summary's terms among statsmodels' own."""
    names = [
        frozenset(n.replace("[T.", "=").replace("]", "").split(":")) for n in peer.params.index
    ]
    return [names.index(frozenset(term.split(":"))) for term in fitted.summary()["term"]]


def assert_as_statsmodels(fitted, peer, data, errors=None):
    order = in_our_order(peer, fitted)
    expected = peer.cov_params().to_numpy()[np.ix_(order, order)]
    assert fitted.covariance_of(errors) == approx(expected, rel=1e-6, abs=0)
    clustered = stats.t(data["school"].nunique() - 1) if errors == "cluster" else None
    odds = peer.get_prediction(data, which="linear")
    reach = (clustered or stats.norm).ppf(0.95) * odds.se
    expected = special.expit(odds.predicted[:, None] + np.outer(reach, [0, -1, 1]))
    assert fitted.predict_interval(data, 0.9, errors=errors).to_numpy() == approx(
        expected, rel=1e-6
    )

    # As `car::Anova` has it: the part of a term's hypothesis that is conjugate to its relatives'.
    slices, covariance = peer.model.data.model_spec.term_name_slices, peer.cov_params().to_numpy()
    units = np.eye(len(covariance))
    for term, *numbers in fitted.anova(errors).iter_rows():
        wider = [
            units[at] for name, at in slices.items() if {*term.split(":")} < {*name.split(":")}
        ]
        hypothesis = np.vstack([units[slices[term]], *wider])
        if wider:
            conjugate = linalg.null_space(np.vstack(wider) @ covariance @ hypothesis.T)
            hypothesis = conjugate.T @ hypothesis
        size, statistic = len(hypothesis), peer.wald_test(hypothesis, scalar=True).statistic
        p = (
            stats.f.sf(statistic / size, size, *clustered.args)
            if clustered
            else stats.chi2.sf(statistic, size)
        )
        assert numbers[:3] == approx([size, statistic, p], rel=1e-6, abs=0)


@pytest.mark.parametrize("errors", ["classical", "robust", "cluster"])
def test_each_kind_of_error_carries_through(errors):
    formula, kind = (
        "y ~ x * b + z + a",
        {"classical": "nonrobust", "robust": "HC0"}.get(errors, errors),
    )
    extra = {"cov_kwds": {"groups": DATA["school"]}} if errors == "cluster" else {}
    peer = smf.logit(formula, DATA).fit(disp=False, tol=1e-12, cov_type=kind, **extra)
    assert_as_statsmodels(fit(formula, cluster="school"), peer, DATA, errors)


@pytest.mark.parametrize(
    ("file", "formula", "flag"),
    [
        ("titanic.csv", "Survived ~ Age + Fare + Sex + SibSp", "Sex"),
        ("default.csv", "default ~ balance + income + student", "student"),
    ],
)
def test_public_tables_agree_with_statsmodels(public_data, file, formula, flag):
    data = pd.read_csv(public_data / file).replace({"default": {"No": 0, "Yes": 1}}).infer_objects()
    peer, fitted = smf.logit(formula, data).fit(disp=False, tol=1e-12), fit(formula, data)
    assert_as_statsmodels(fitted, peer, data.loc[peer.fittedvalues.index])
    found, order = fitted.margins(data), np.array(in_our_order(peer, fitted)[1:]) - 1
    margins = peer.get_margeff(dummy=True)
    assert found["effect"].to_numpy() == approx(margins.margeff[order], rel=1e-6)
    assert found["se"].to_numpy() == approx(margins.margeff_se[order], rel=1e-6)
    assert found.select("low", "high").to_numpy() == approx(margins.conf_int()[order], rel=1e-5)
    assert any(term.startswith(f"{flag}=") for term in found["term"])


def test_margins_follow_a_column_through_all_its_terms():
    data = DATA.assign(w=1 + DATA["k"], o=DATA["k"] / 5)
    formula = "y ~ spline(x, 3) * b + x:log(z) + sqrt(z) + bins(school, 2)"
    fitted = fit(formula, data, sample_weight="w", survey=False, offset="o")
    found = fitted.margins(data)
    assert found["term"].to_list() == ["x", "b=s", "b=t", "z", "school=(19.5, inf]"]

    def effects():
        def mean(**changes):
            p = fitted.predict_proba(data.assign(**changes))[:, 1]
            return np.average(p, weights=data["w"])

        x, z = ((mean(**{c: data[c] + 1e-5}) - mean(**{c: data[c] - 1e-5})) / 2e-5 for c in "xz")
        s, t = (mean(b=level) - mean(b="r") for level in "st")
        return np.array([x, s, t, z, mean(school=30) - mean(school=15)])

    assert found["effect"].to_numpy() == approx(effects(), rel=1e-6)
    gradient = []
    for value in [fitted.bias, *fitted.weight[0]]:
        value += 1e-3
        above = effects()
        value -= 2e-3
        gradient.append((above - effects()) / 2e-3)
        value += 1e-3
    gradient = np.array(gradient).T
    expected = np.sqrt(np.diag(gradient @ fitted.covariance.numpy() @ gradient.T))
    assert found["se"].to_numpy() == approx(expected, rel=1e-3)


@pytest.mark.parametrize("base", [0, 2])
def test_a_softmax_is_measured_against_its_base_class(base):
    x, y = problem(500, 3, 3)
    order = [base, *(c for c in range(3) if c != base)]
    peer = sm.MNLogit(np.argsort(order)[y], sm.add_constant(x)).fit(disp=False, tol=1e-12)
    fitted = torchlogit.fit(x, y, weight_decay=0, base_class=base)
    summary = fitted.summary()
    assert summary["class"].to_list() == np.repeat(order[1:], 4).tolist()
    assert summary["coef"].to_numpy() == approx(peer.params.T.ravel())
    assert summary["se"].to_numpy() == approx(peer.bse.T.ravel())
    assert fitted.covariance == approx(peer.cov_params())
    test = peer.wald_test(np.eye(8)[[1, 5]], scalar=True)
    assert fitted.anova().row(0)[:4] == ("x0", 2, approx(test.statistic), approx(test.pvalue))
    margins, expected = fitted.margins(x), peer.get_margeff()
    assert margins["effect"].to_numpy() == approx(expected.margeff[:, np.argsort(order)].ravel())
    assert margins["se"].to_numpy() == approx(expected.margeff_se[:, np.argsort(order)].ravel())

    def log_odds(parameters):
        logits = parameters.view(2, 4) @ torch.tensor([1, *x[0]])
        return torch.cat([logits.new_zeros(1), logits]).softmax(0).logit()[np.argsort(order)]

    slopes = torch.func.jacrev(log_odds)(torch.tensor(peer.params.T.ravel())).numpy()
    reach = 1.959963985 * np.sqrt(np.diag(slopes @ peer.cov_params() @ slopes.T))
    found = fitted.predict_interval(x[:1])
    assert special.logit(found["high"].to_numpy()) - special.logit(found["p"].to_numpy()) == approx(
        reach
    )


def test_a_column_far_from_zero_keeps_its_intervals():
    far = DATA.assign(x=DATA["x"] + 1e8)
    expected = fit("y ~ x + a").predict_interval(DATA).to_numpy()
    assert fit("y ~ x + a", far).predict_interval(far).to_numpy() == approx(expected, rel=1e-5)


def test_a_held_coefficient_has_no_covariance_and_no_freedom():
    with pytest.warns(torchlogit.InferenceWarning, match="Collinear"):
        fitted = fit("y ~ x + spline(x, 3)")
    assert fitted.anova()["df"].to_list() == [1, 2]
    assert fitted.covariance.diagonal().isnan().tolist() == [False, False, True, False, False]


@pytest.mark.parametrize(
    ("larger", "error", "message"),
    [
        ({"data": DATA[1:]}, DataError, "different rows: one has 600, and the other 599"),
        (
            {"data": DATA.assign(y=DATA["y"][::-1].to_numpy())},
            DataError,
            "labels, weights, offsets",
        ),
        ({"offset": "k"}, DataError, "offsets or sets differ"),
        ({"data": DATA.assign(x=DATA["x"] * 2)}, DataError, 'mean of "x" differs'),
        ({"formula": "y ~ z + b"}, ConfigError, "not nested"),
        ({"formula": "y ~ z"}, ConfigError, "more parameters"),
        ({"weight_decay": 0.1}, ConfigError, "no likelihood"),
        ({"firth": True}, ConfigError, "firth"),
    ],
)
def test_a_likelihood_ratio_test_refuses_what_it_cannot_compare(larger, error, message):
    with pytest.raises(error, match=message):
        torchlogit.lr_test(fit("y ~ x"), fit(**{"formula": "y ~ x + b"} | larger))


def test_a_model_with_no_covariance_says_why():
    with pytest.raises(ConfigError, match="penalised"):
        fit("y ~ x", weight_decay=0.1).anova()
    with pytest.raises(ConfigError, match="Fit it again"):
        torchlogit.load(ROOT / "tests/fixtures/format-1/unpenalised.safetensors").anova()


@pytest.mark.parametrize("penalty", [{"weight_decay": 0.3}, {"l1": 0.03}])
@pytest.mark.parametrize("classes", [2, 3])
def test_unpenalized_columns_meet_their_own_conditions_of_optimality(penalty, classes):
    x, y = problem(300, 6, classes)
    fitted = torchlogit.fit(x, y, unpenalized=[0, "x4"], standardize=False, **penalty)
    residual = fitted.predict_proba(x).numpy() - np.eye(classes)[y]
    gradient = np.abs(x.T @ residual / 300).max(1)
    assert gradient[[0, 4]].max() < 1e-7 and gradient[[1, 2, 3, 5]].max() > 0.01


def test_an_unpenalized_category_is_estimated_as_if_alone_when_the_rest_is_held_down():
    alone = fit("y ~ b * a").predict_proba(DATA)
    fitted = fit("y ~ b * a + x + c", weight_decay=None, l1=10, unpenalized=["a", "B"])
    assert fitted.predict_proba(DATA) == approx(alone)
    assert fit("y ~ .", weight_decay="auto", unpenalized="b").path
    with (
        pytest.raises(torchlogit.SeparationError, match="copy"),
        pytest.warns(torchlogit.LeakWarning),
    ):
        fit("y ~ x + copy", DATA.assign(copy=DATA["y"]), weight_decay=1, unpenalized="copy")
    with pytest.raises(ConfigError, match='unpenalized names "bb"'):
        fit("y ~ b", weight_decay=1, unpenalized="bb")


@pytest.mark.parametrize("name", ["l1", "weight_decay"])
@pytest.mark.parametrize("options", [{}, {"validation": 0.3}])
def test_the_one_standard_error_rule_takes_the_strongest_penalty_near_the_best(name, options):
    fitted = torchlogit.fit(*problem(400, 20, signal=2), **{name: "1se"}, **options)
    best = min(fitted.path, key=lambda line: line["val_loss"])
    near = [line["val_loss"] <= best["val_loss"] + best["val_loss_se"] for line in fitted.path]
    assert not near[0] and 0.005 < best["val_loss_se"] < 0.08
    assert getattr(fitted, name) == fitted.path[near.index(True)][name] >= best[name]


def test_the_printed_summary_and_the_report_show_odds_ratios(cli):
    DATA.to_csv("rows.csv", index=False)
    assert (
        cli(
            "train",
            "rows.csv",
            "--formula",
            "y ~ spline(x, 2) + b",
            "--weight_decay",
            0,
            "--out",
            "run",
        )[0]
        == 0
    )
    peer = torchlogit.load("run").summary().row(-1, named=True)
    printed, page = cli("summary", "run")[1], (Path("run/report.html")).read_text()
    for name in ("p", "odds_ratio", "odds_low", "odds_high"):
        assert f"{peer[name]:.5g}" in printed and f"{peer[name]:.5g}" in page
    assert "Effect of spline(x, 2)" in page and "statistic" in printed
