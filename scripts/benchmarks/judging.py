"""Judging and using a model, beside what a user would otherwise write."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd
import statsmodels.formula.api as smf
import torch
from scipy import optimize
from sklearn import metrics, model_selection
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import StandardScaler
from torch import nn
from torch.nn import functional as F

import torchlogit
from benchmarks import real_data
from benchmarks.interfaces import pipeline, plain, versus
from benchmarks.models import in_r
from benchmarks.timing import Result, best_time, peer_time

#: A small table and a large one, each with its label, a column of groups and a formula's terms.
_TABLES = {
    "small": ("modeldata/mlc_churn", "churn", "state", "total_day_minutes * international_plan"),
    "large": ("AER/Fertility", "morekids", "afam", "age * gender1 * gender2 + work + afam"),
}


def table_of(size: str) -> tuple[pd.DataFrame, pd.Series]:
    name, label, *_ = _TABLES[size]
    x = real_data.r_table(name)
    return x, (x.pop(label) == "yes").astype(int)


def folds(size: str) -> Result:
    x, y = table_of(size)
    scoring = ["accuracy", "roc_auc", "neg_log_loss"]
    theirs = partial(model_selection.cross_validate, pipeline(plain()), x, y, scoring=scoring)
    work = f"`cross_validate` of {len(x):,} rows"
    return versus(work, lambda: torchlogit.cross_validate(x, y).metrics, theirs)


def subgroups(size: str) -> Result:
    (x, y), column = table_of(size), _TABLES[size][2]
    ours, theirs = torchlogit.fit(x, y), pipeline(plain()).fit(x, y)

    def by_hand() -> None:
        scored = pd.DataFrame({"y": y, "p": theirs.predict_proba(x)[:, 1]})
        for _, rows in scored.groupby(x[column]):
            metrics.precision_recall_fscore_support(rows.y, rows.p > 0.5)
            metrics.roc_auc_score(rows.y, rows.p)
            metrics.log_loss(rows.y, rows.p, labels=[0, 1])

    work = f"`evaluate(by=)` of {len(x):,} rows"
    return versus(work, partial(ours.evaluate, x, y, by=column), by_hand)


def drift(size: str) -> Result:
    x, y = table_of(size)

    def by_hand() -> None:
        for name in x:
            cells = x[name]
            (
                pd.qcut(cells, 10, duplicates="drop") if cells.dtype.kind in "if" else cells
            ).value_counts()

    found = versus(f"`drift` of {len(x):,} rows", partial(torchlogit.fit(x, y).drift, x), by_hand)
    return replace(found, peer="pandas")


def reasons(size: str) -> Result:
    x, y = table_of(size)
    ours, theirs = torchlogit.fit(x, y), pipeline(plain()).fit(x, y)

    def by_hand() -> None:
        features = theirs[0].transform(x)
        features = features.toarray() if hasattr(features, "toarray") else features
        pushes = (features - features.mean(0)) * theirs[1].coef_
        pushes *= np.sign(theirs[1].decision_function(features))[:, None]
        theirs[0].get_feature_names_out()[np.argsort(-pushes)[:, :3]]

    return versus(f"`reasons` for {len(x):,} rows", partial(ours.reasons, x), by_hand)


def _with_formula(size: str) -> tuple[pd.DataFrame, Callable[[], Any], Callable[[], Any]]:
    """The table, and each side's unpenalised fit of it."""
    x, y = table_of(size)
    table, formula = x.assign(y=y), f"y ~ {_TABLES[size][3]}"
    ours = partial(torchlogit.fit, table, formula=formula, weight_decay=0)
    return table, ours, lambda: smf.logit(formula, table).fit(disp=False)


def term_tests(size: str) -> Result:
    table, ours, theirs = _with_formula(size)
    work = f"a formula's fit and `anova` of {len(table):,} rows"
    found = versus(work, lambda: ours().anova(), lambda: theirs().wald_test_terms(scalar=True))
    return replace(found, peer="statsmodels")


def intervals(size: str) -> Result:
    table, ours, theirs = _with_formula(size)
    work, peer = f"`predict_interval` of {len(table):,} rows", theirs()
    found = versus(
        work, partial(ours().predict_interval, table), lambda: peer.get_prediction(table).conf_int()
    )
    return replace(found, peer="statsmodels")


def margins(size: str) -> Result:
    table, ours, theirs = _with_formula(size)
    work = f"`margins` of {len(table):,} rows"
    found = versus(work, partial(ours().margins, table), partial(theirs().get_margeff, dummy=True))
    return replace(found, peer="statsmodels")


def profile(size: str) -> Result:
    table, ours, _ = _with_formula(size)
    fit = partial(ours, profile=True)
    seconds, fitted = best_time(lambda: (fitted := fit(), fitted.summary())[0])
    call = f"glm(y ~ {_TABLES[size][3]}, binomial, rows)"
    theirs = in_r(table, call, fitted.statistics["log_likelihood"], "confint")
    return Result(f"a fit with `profile` of {len(table):,} rows", seconds, "R's confint", theirs)


def row_influence(size: str) -> Result:
    table, ours, theirs = _with_formula(size)
    work, peer = f"`influence` of {len(table):,} rows", theirs()
    found = versus(
        work, partial(ours().influence, table), lambda: peer.get_influence().cooks_distance
    )
    return replace(found, peer="statsmodels")


def conformal_sets(size: str) -> Result:
    x, y = table_of(size)
    ours, theirs = torchlogit.fit(x[::2], y[::2]), pipeline(plain()).fit(x[::2], y[::2])
    x, y = x[1::2], y[1::2]

    def by_hand() -> np.ndarray:
        right = np.sort(theirs.predict_proba(x)[np.arange(len(y)), y])
        return theirs.predict_proba(x) >= right[int(0.1 * (len(y) + 1)) - 1]

    work = f"`choose_coverage` and `predict_set` of {len(y):,} rows"
    return versus(work, lambda: (ours.choose_coverage(0.9, x, y), ours.predict_set(x)), by_hand)


def probes(size: str) -> Result:
    """Three layers of a small network on Fashion-MNIST, each with its penalty chosen."""
    data, rows = real_data.workload("fashion"), 2000 if size == "small" else 30_000
    x, y = torch.from_numpy(data.x[:rows]), torch.from_numpy(data.y[:rows]).long()
    train, val = (list(zip(x[i::2].split(256), y[i::2].split(256), strict=True)) for i in (0, 1))
    with torch.random.fork_rng():
        torch.manual_seed(0)
        widths = pairwise([784, 256, 128, 64])
        network = nn.Sequential(*(nn.Sequential(nn.Linear(*w), nn.ReLU()) for w in widths))

    @torch.no_grad()
    def by_hand(solver: str) -> None:
        features = x
        for layer in network:
            features = layer(features)
            scaled = StandardScaler().fit(features[::2]).transform(features)
            model = LogisticRegression(solver=solver, max_iter=1000, warm_start=True)
            for strength in np.logspace(-3, 1, 5):
                model.set_params(C=strength).fit(scaled[::2], y[::2])
                metrics.log_loss(y[1::2], model.predict_proba(scaled[1::2]))

    ours = partial(torchlogit.probe_layers, network, train, val, layers="*")
    found = versus(f"`probe_layers` of {rows:,} images", ours, partial(by_hand, "lbfgs"))
    return replace(found, theirs=min(found.theirs, peer_time(partial(by_hand, "newton-cg"), 3)))


def temperature(size: str) -> Result:
    data = real_data.workload("meanings")
    rows = slice(10_000, 11_000 if size == "small" else None)
    logits = 3 * torchlogit.fit(data.x[:10_000], data.y[:10_000]).logits(data.x[rows]).float()
    y = torch.from_numpy(data.y[rows])

    def by_hand() -> None:
        optimize.minimize_scalar(lambda t: F.cross_entropy(logits / t, y).item(), bounds=(0.05, 20))

    work = f"`calibrate` of {len(y):,} x {logits.shape[1]} logits"
    found = versus(work, partial(torchlogit.calibrate, logits, y), by_hand)
    return replace(found, peer="scipy on the loss")


#: By name: the timing, and the ratio aimed for.
ALL: dict[str, tuple[Callable[[], Result], float]] = {
    f"{timing.__name__}_{size}": (partial(timing, size), 1.2)
    for timing in (
        *(folds, subgroups, reasons, drift, term_tests, intervals, margins, probes, temperature),
        *(profile, row_influence, conformal_sets),
    )
    for size in _TABLES
}
