"""Rows that belong together stay together, in splits, searches, intervals and standard errors."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
import torch
from pytest import approx
from support import problem, trainer
from torch import nn

import torchlogit
from torchlogit import ConfigError, InferenceWarning, LeakWarning, MetricWarning, metrics

pytestmark = pytest.mark.usefixtures("blank_plots")


def coin_flips(units=50, size=12, width=40):
    """Each unit has its own features and one random label, so nothing can be learnt of the next."""
    random, unit = np.random.default_rng(0), np.arange(units).repeat(size)
    x = random.normal(size=(units, width))[unit] + 0.01 * random.normal(size=(len(unit), width))
    return x, random.integers(2, size=units)[unit], unit


def people(number=60, visits=10):
    random = np.random.default_rng(0)
    x = random.normal(size=number)
    once = pd.DataFrame({"who": np.arange(number), "x": x, "y": x + random.normal(size=number) > 0})
    return once, once.loc[once.index.repeat(visits)].astype({"y": int})


@pytest.mark.parametrize("role", ["groups", "cluster"])
def test_no_fold_or_search_divides_a_unit(role):
    x, y, unit = coin_flips()
    assert torchlogit.cross_validate(x, y).metrics["accuracy"] > 0.95
    assert torchlogit.cross_validate(x, y, **{role: unit}).metrics["accuracy"] < 0.7
    path = torchlogit.fit(x, y, weight_decay="auto", **{role: unit}).path
    assert min(line["val_loss"] for line in path) > 0.6


def test_groups_and_clusters_that_cross_are_both_kept_whole():
    x, y, unit = coin_flips()
    other = (np.arange(len(y)) + 6) // 12 + unit // 5
    folds = torchlogit.cross_validate(x, y, groups=unit, cluster=other).fold_of
    assert all(pd.Series(folds).groupby(each).nunique().max() == 1 for each in (unit, other))


def test_leaving_one_site_out_leaves_fewer_folds_for_the_search():
    x, y = problem(200)
    found = torchlogit.cross_validate(x, y, groups=np.arange(200) % 5, weight_decay="auto")
    assert found.folds["rows"].to_list() == [40] * 5


def test_folds_in_time_score_each_period_by_those_before_it():
    x, y = problem(240)
    day = np.random.default_rng(0).permutation(240) // 4
    found = torchlogit.cross_validate(x, y, split_by=day)
    assert (found.fold_of == day // 10 - 1).all()
    assert found.classifiers[2].weight == approx(torchlogit.fit(x[day < 30], y[day < 30]).weight)
    assert found.probabilities[day < 10].isnan().all()


def test_a_search_in_time_chooses_on_later_rows_and_the_run_says_so(cli):
    x, y, day = coin_flips()
    pd.DataFrame(x).add_prefix("f").assign(day=day, y=y).to_csv("rows.csv", index=False)
    flags = ["--target", "y", "--split_by", "day", "--weight_decay", "auto", "--out", "run"]
    assert 'the latest by "day"' in cli("train", "rows.csv", *flags)[1]
    assert json.loads(Path("run/metrics.json").read_text())["log_loss"] < 0.8
    assert "the latest by" in Path("run/report.html").read_text(encoding="utf-8")


def test_the_searchs_standard_error_is_that_of_its_folds():
    x, y = problem(200)
    line = torchlogit.fit(x, y, weight_decay=[0.1]).path[0]
    losses = torchlogit.cross_validate(x, y, weight_decay=0.1).folds["log_loss"]
    assert line["val_loss_se"] == approx(losses.std() / 5**0.5, rel=1e-4)


def test_that_of_validation_rows_is_of_their_groups():
    once, rows = people()
    how = {"target": "y", "features": ["x"], "weight_decay": [0.1]}
    grouped = torchlogit.fit(rows[:300], validation=rows[300:], groups="who", **how)
    alone = torchlogit.fit(once[:30], validation=once[30:], **how)
    assert grouped.path[0]["val_loss_se"] == approx(alone.path[0]["val_loss_se"], rel=1e-4)
    with pytest.warns(LeakWarning, match="shares 1 group with the training rows"):
        torchlogit.fit(rows[:305], validation=rows[305:], groups="who", **how)


def test_intervals_resample_whole_groups_after_saving():
    once, rows = people()
    torchlogit.fit(rows, target="y", groups="who").save("model")
    fitted = torchlogit.load("model")
    found = fitted.evaluate(rows, intervals=True)
    low, high = found["intervals"]["accuracy"]
    error = (found["accuracy"] * (1 - found["accuracy"]) / len(once)) ** 0.5
    assert high - low == approx(2 * 1.96 * error, rel=0.2)
    tokens = fitted.logits(rows).view(60, 10, 1), torch.tensor(rows["y"].to_numpy()).view(60, 10)
    of_texts = metrics.evaluate(*tokens, intervals=True)["intervals"]["accuracy"]
    assert of_texts[1] - of_texts[0] == approx(high - low, rel=0.2)
    with pytest.warns(MetricWarning, match="had groups, but these have none"):
        fitted.evaluate(rows.drop(columns="who"), intervals=True)


@pytest.mark.parametrize("role", ["groups", "cluster"])
def test_clustered_tests_use_students_t_and_print_no_other(role, cli):
    _, rows = people()
    fitted = torchlogit.fit(rows, formula="y ~ x", weight_decay=0, **{role: "who"})
    how = {"cov_type": "cluster", "cov_kwds": {"groups": rows["who"]}, "use_t": True}
    peer = smf.logit("y ~ x", rows).fit(disp=False, **how)
    assert fitted.summary()["p"].to_list() == approx(peer.pvalues.to_list(), rel=1e-5)
    fitted.save("model")
    assert "Likelihood-ratio" not in cli("summary", "model")[1]
    assert "Likelihood-ratio" in cli("summary", "model", "--errors", "classical")[1]
    with pytest.raises(ConfigError, match="has clusters"):
        torchlogit.lr_test(fitted, fitted)


def test_a_clusters_own_effect_has_no_clustered_error():
    x, y = problem(600, 1)
    rows = pd.DataFrame({"x": x[:, 0], "y": y, "site": [f"s{at % 6}" for at in range(600)]})
    fitted = torchlogit.fit(rows, formula="y ~ x + site", weight_decay=0, cluster="site")
    with pytest.warns(InferenceWarning, match='only 6 clusters.*No clustered error .*"site=s1"'):
        tables = fitted.summary()[1:], fitted.margins(rows), fitted.anova()
    for table in tables:
        assert table["p"].is_nan().to_list() == [False] + [True] * (len(table) - 1)
    with pytest.warns(InferenceWarning, match="600 rows cannot be estimated"):
        assert fitted.predict_interval(rows)["low"].is_nan().all()


def test_a_token_probe_keeps_each_text_on_one_side():
    x, y, _ = coin_flips()
    batches = [(torch.tensor(x).view(50, 12, -1), torch.tensor(y).view(50, 12))]
    probe = torchlogit.probe(nn.Identity(), batches, pool="tokens", weight_decay=1e-3)
    assert probe.metrics["accuracy"] < 0.7
    assert len(probe.scored(batches).sampling.units.unique()) == 50


def test_a_test_loaders_score_reaches_only_the_loggers():
    from lightning.pytorch.loggers import CSVLogger

    x, y = (torch.tensor(each) for each in problem(300))
    train, val, test = ([(x[at::3].float(), y[at::3])] for at in range(3))
    probe, logger = torchlogit.LinearProbe(train, val, test_loader=test), CSVLogger("logs")
    host = trainer(max_epochs=1, callbacks=[probe], logger=logger, log_every_n_steps=1)
    host.fit(torchlogit.LogisticModule(5), torch.utils.data.DataLoader(train, batch_size=None))
    monitored = {name: value for name, value in host.callback_metrics.items() if "probe" in name}
    expected = probe.classifier.validation_metrics
    assert monitored == approx({f"probe/{n}": expected[n] for n in ("accuracy", "log_loss")})
    logged = pd.read_csv(Path(logger.log_dir, "metrics.csv"))["probe/test_log_loss"].dropna()
    assert logged.to_list() == approx([probe.classifier.metrics["log_loss"]])
