"""The posterior, influence, conformal sets and profiles, against R, autograd and exact refits."""

import numpy as np
import polars as pl
import pytest
import torch
from pytest import approx
from scipy import sparse
from support import mixed_table, problem
from torch.nn import functional as F

import torchlogit
from torchlogit import ConfigError, DataError, LeakWarning
from torchlogit.examples import path
from torchlogit.results.inference import curvature

pytestmark = pytest.mark.filterwarnings(
    "ignore:.*only a few whole values", "ignore:No standard errors"
)
INFERT = pl.read_csv(path("example:infert"))
GLM = {"formula": "case ~ spontaneous + induced + age + education", "weight_decay": 0}
RAW = {"standardize": False, "weight_decay": 0.02}


def rows(count=120, width=4, classes=2, seed=0):
    x, y = problem(count, width, classes, seed)
    return torch.as_tensor(x).double() + 1, torch.as_tensor(y)


def logits_of(theta, x):
    logits = x @ theta[:, 1:].T + theta[:, 0]
    return F.pad(logits, (1, 0)) if len(theta) == 1 else logits


def inverse_hessian(fitted, x, y):
    """Of the summed and penalised loss by autograd, with each output's bias first."""
    theta = torch.column_stack([fitted.bias, fitted.weight])

    def loss(flat):
        each = flat.view_as(theta)
        penalty = fitted.weight_decay / 2 * each[:, 1:].square().sum()
        return len(y) * (F.cross_entropy(logits_of(each, x), y) + penalty)

    hessian = torch.autograd.functional.hessian(loss, theta.flatten())
    return theta, torch.linalg.pinv(hessian, hermitian=True, rtol=1e-12)


@pytest.mark.parametrize("store", [torch.clone, sparse.csr_matrix])
@pytest.mark.parametrize("classes", [2, 3])
def test_the_posterior_is_autograds(classes, store):
    x, y = rows(classes=classes)
    fitted = torchlogit.fit(store(x), y, posterior=True, **RAW)
    fitted.save("model")
    fitted, (theta, inverse) = torchlogit.load("model"), inverse_hessian(fitted, x, y)
    against_first = torch.eye(classes)[1:] - torch.eye(classes)[0] if classes > 2 else torch.eye(1)
    shown = torch.kron(against_first.double(), torch.eye(5).double())
    assert fitted.covariance.numpy() == approx((shown @ inverse @ shown.T).numpy(), abs=1e-7)
    assert fitted.summary()["p"].is_null().all()

    new, reach = 2 * x[:5], 1.959964
    by_theta = torch.autograd.functional.jacobian(lambda t: logits_of(t, new), theta).flatten(2)
    spread, p = by_theta @ inverse @ by_theta.mT, logits_of(theta, new).softmax(1)
    curved = (p.diag_embed() - p[..., None] * p[:, None]) @ spread
    found = fitted.uncertainty(store(new))
    gain, entropy = (curved + torch.eye(classes)).logdet() / 2, -(p * p.log()).sum(1)
    assert found["information"].to_list() == approx(gain.minimum(entropy))
    assert found["entropy"].to_list() == approx(entropy)

    def log_odds(each):
        return logits_of(each, new).softmax(1)[:, -1].logit()

    slope = torch.autograd.functional.jacobian(log_odds, theta).flatten(1)
    low = (log_odds(theta) - reach * (slope @ inverse * slope).sum(1).sqrt()).sigmoid()
    lines = 1 if classes == 2 else classes
    assert fitted.predict_interval(store(new))["low"].to_list()[lines - 1 :: lines] == approx(low)


@pytest.mark.parametrize("form", ["blocks", "diagonal"])
def test_cheaper_forms_rank_rows_as_the_whole_does_and_keep_effects(form, monkeypatch):
    x, y = rows(400, 6, 5)
    whole = torchlogit.fit(x, y, posterior=True, **RAW)
    expected = whole.influence(x, y, on=(x[:50], y[:50]))
    monkeypatch.setattr(curvature, "_LARGEST_WHOLE", 0)
    monkeypatch.setattr(curvature, "_LARGEST_BLOCKS", 10**6 * (form == "blocks"))
    torchlogit.fit(sparse.csr_matrix(x), y, posterior=True, **RAW).save("model")
    cheap = torchlogit.load("model")
    assert cheap.posterior.form == form
    pairs = [
        (whole.uncertainty(x)["information"], cheap.uncertainty(sparse.csr_matrix(x))[:, 1]),
        (expected["effect"], cheap.influence(x, y, on=(x[:50], y[:50]))["effect"]),
    ]
    assert np.corrcoef(*pairs[0])[0, 1] > 0.7 and np.corrcoef(*pairs[1])[0, 1] > 0.99


def test_a_column_that_no_row_has_keeps_its_prior():
    x, y = rows()
    x[:, 2] = 0
    fitted = torchlogit.fit(sparse.csr_matrix(x), y, posterior=True, **RAW)
    assert fitted.covariance.numpy() == approx(inverse_hessian(fitted, x, y)[1].numpy(), abs=1e-7)


def test_classes_with_no_rows_change_no_uncertainty():
    x, y = rows()
    plain = torchlogit.fit(x, y, posterior=True)
    wider = torchlogit.fit(x, y, posterior=True, classes=[0, 1, 2])
    assert wider.uncertainty(x).to_numpy() == approx(plain.uncertainty(x).to_numpy())
    assert wider.influence(x, y).to_numpy() == approx(plain.influence(x, y).to_numpy())


def test_influence_agrees_with_r():
    found = torchlogit.fit(INFERT, **GLM).influence(INFERT)[[0, 1, 83, 247]]
    assert found["residual"].to_list() == approx([0.82153411, 1.70782804, -0.76544831, -0.88940193])
    assert found["leverage"].to_list() == approx([0.118957, 0.0859667, 0.0985763, 0.0231579], 1e-5)
    assert found["cook"].to_list() == approx([0.0102519, 0.0565734, 0.00688227, 0.00196235], 1e-5)


@pytest.mark.parametrize(
    ("classes", "options"),
    [(2, {}), (3, {}), (3, {"multiclass": "ovr"}), (2, {"l1": 0.03}), (2, {"intercept": False})]
    + [
        (len(shares), {"prior": dict(enumerate(shares))})
        for shares in ([0.9, 0.1], [0.7, 0.2, 0.1])
    ],
)
def test_influence_is_near_exact_refits(classes, options):
    x, y = rows(260, 5, classes)
    (x, y), on = (x[:200], y[:200]), (x[200:], y[200:])
    fitted = torchlogit.fit(x, y, **RAW, **options)
    found = fitted.influence(x, y, on=on).sort("cook")[-4:]

    def loss(logits, y):
        if options.get("multiclass") == "ovr":  # whose loss is a sum over its outputs
            return float(F.softplus(logits * (1 - 2 * F.one_hot(y, 3))).sum(1).mean())
        return float(F.cross_entropy(F.pad(logits, (classes - logits.shape[1], 0)), y))

    for row, loo_loss, effect in found["row", "loo_loss", "effect"].rows():
        rest = np.arange(200) != row
        summed = {key: getattr(fitted, key) * 200 / 199 for key in ("weight_decay", "l1")}
        refit = torchlogit.fit(x[rest], y[rest], **RAW | options | summed)
        before, after = (loss(each.logits(x[[row]]), y[[row]]) for each in (fitted, refit))
        assert fitted.prior or loo_loss - before == approx(after - before, rel=0.1)
        start, move = fitted.logits(on[0]), refit.logits(on[0]) - fitted.logits(on[0])
        first_order = (loss(start + move, on[1]) - loss(start - move, on[1])) / 2
        slack = 3e-4 if fitted.prior else 1e-4  # whose term may nearly cancel the fit's
        assert effect == approx(first_order, rel=0.15 if fitted.l1 else 0.05, abs=slack)


def test_effects_are_the_same_for_sparse_rows_and_under_a_constant_offset():
    x, y = rows()
    found = []
    for store, offset in ((torch.clone, np.zeros(120)), (sparse.csr_matrix, np.ones(120))):
        fitted = torchlogit.fit(store(x), y, offset=offset, **RAW)
        on = (store(x[:9]), y[:9], offset[:9])
        found.append(fitted.influence(store(x), y, on=on, offset=offset)["effect"].to_numpy())
    assert found[1] == approx(found[0], abs=1e-5)


def test_influence_refuses_other_rows_than_the_training_rows():
    x, y = rows()
    with pytest.raises(DataError, match="not the optimum"):
        torchlogit.fit(x[:60], y[:60]).influence(x, y)


@pytest.mark.parametrize("penalty", ["weight_decay", "l1"])
def test_loo_scores_each_penalty_as_influence_does(penalty):
    x, y = rows(150, 12)
    fitted = torchlogit.fit(x, y, folds="loo", **{penalty: "auto"})
    best = min(fitted.path, key=lambda line: line["val_loss"])
    assert best[penalty] == getattr(fitted, penalty)
    assert best["val_loss"] == approx(fitted.influence(x, y)["loo_loss"].mean(), 1e-3)
    with pytest.raises(ConfigError, match="groups"):
        torchlogit.fit(x, y, folds="loo", groups=np.arange(150) // 3, **{penalty: "auto"})


def test_loo_leaves_out_one_of_a_counted_rows_copies():
    x, y = rows(60)
    counts, search = torch.arange(60) % 3 + 1, {"weight_decay": "auto", "folds": "loo"}
    counted = torchlogit.fit(x, y, sample_weight=counts, survey=False, **search)
    repeated = torchlogit.fit(x.repeat_interleave(counts, 0), y.repeat_interleave(counts), **search)
    assert counted.weight_decay == approx(repeated.weight_decay, 1e-3)


def test_conformal_sets_cover_at_the_exact_rate_over_many_splits():
    x, y = rows(2000, 4, 4)
    fitted, random = torchlogit.fit(x[:200], y[:200]), np.random.default_rng(0)
    covered = []
    for _ in range(200):
        own, new = np.split(200 + random.permutation(1800), [19])
        fitted.choose_coverage(0.8, x[own], y[own])
        covered.append(fitted.predict_set(x[new])[range(len(new)), y[new]].mean())
    assert np.mean(covered) == approx(16 / 20, abs=0.02)  # 15 or 17 in 20 would fail
    fitted.save("model")
    assert (torchlogit.load("model").predict_set(x) == fitted.predict_set(x)).all()
    with pytest.raises(DataError, match="at least 19 rows"):
        fitted.choose_coverage(0.95, x[-18:], y[-18:])
    with pytest.warns(LeakWarning):
        fitted.choose_coverage(0.9, x[:200], y[:200])


def test_the_command_line_saves_a_coverage_and_predicts_sets(cli):
    table = mixed_table()
    fitted = torchlogit.fit(table[:150], target="bought")
    fitted.save("model.safetensors")
    table[150:].write_csv("new.csv")
    assert cli("coverage", "model.safetensors", "new.csv", "--out", "sets.safetensors")[0] == 0
    assert cli("predict", "sets.safetensors", "new.csv", "--out", "sets.csv")[0] == 0
    fitted.choose_coverage(0.9, "new.csv")
    expected = fitted.predict_set("new.csv")
    written = pl.read_csv("sets.csv")["set"].fill_null("")
    assert [[str(name) in cell for name in fitted.classes] for cell in written] == expected.tolist()


def ends(table):
    return np.log(table["odds_low", "odds_high"].to_numpy())


def test_profile_intervals_agree_with_r():
    torchlogit.fit(INFERT, profile=True, **GLM).save("model")
    fitted = torchlogit.load("model")
    expected = [(-5.119929, 0.029014), (0.810546, 1.650145), (0.032049, 0.861386)]
    assert ends(fitted.summary()[:3]) == approx(np.array(expected), abs=3e-4)
    expected = [(-4.688832, -0.374032), (0.874503, 1.578365), (0.098262, 0.793423)]
    assert ends(fitted.summary(level=0.9)[:3]) == approx(np.array(expected), abs=3e-4)


def test_firths_interval_and_test_agree_with_each_other():
    x, y = np.repeat([[1.0], [0.0]], 20, 0), np.arange(40) < 5
    fitted = torchlogit.fit(x, y, firth=True)
    line = fitted.summary().row(1, named=True)
    assert [line["odds_low"], line["odds_high"], line["p"]] == approx([1.468, 1964, 0.018], 0.02)
    assert fitted.summary(level=1 - line["p"])["odds_low"][1] == approx(1, abs=1e-3)
    moved = torchlogit.fit(x, y, firth=True, prior={1: 0.5})
    assert moved.summary(level=1 - moved.summary()["p"][0])["odds_high"][0] == approx(1, abs=1e-3)


def test_variance_inflation_agrees_with_car():
    found = torchlogit.fit(INFERT, **GLM).anova()["vif"].to_list()
    assert found == approx([1.16145568, 1.19873012, 1.13596967, 1.15960423])


def test_a_contrast_goes_through_every_term():
    row = {"age": 35, "induced": 1}
    fitted = torchlogit.fit(INFERT, formula="case ~ age * induced", weight_decay=0)
    moved = INFERT.with_columns(pl.col("age") - 35)
    line = torchlogit.fit(moved, formula="case ~ age * induced", weight_decay=0).summary()
    line = line.filter(term="induced")["odds_ratio", "odds_low", "odds_high", "p"].row(0)
    found = fitted.contrast(row, row | {"induced": 0})
    assert [found[key] for key in ("odds_ratio", "low", "high", "p")] == approx(line)


def test_a_summary_names_the_positive_class_and_gives_a_basis_no_odds_ratio():
    table = torchlogit.fit(INFERT, formula="case ~ spline(age, 3) + induced").summary()
    assert table["odds_ratio"].is_null().to_list() == [False, True, True, True, False]
    assert table["class"].cast(int).unique().to_list() == [1]
