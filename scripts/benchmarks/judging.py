"""Judging and using a model, beside what a user would otherwise write."""

import os
import shlex
import subprocess
import sys
import tempfile
import time
import tracemalloc
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import pairwise
from pathlib import Path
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
from benchmarks.timing import Result, best_time, peer_time

#: A small table and a large one, each with its label, a column of groups and a formula's terms.
_TABLES = {
    "small": ("modeldata/mlc_churn", "churn", "state", "total_day_minutes * international_plan"),
    "large": ("AER/Fertility", "morekids", "afam", "age * gender1 * gender2 + work + afam"),
}
_TRAIN = "train rows.csv --target y --out run --overwrite"
#: What a user would run in place of a command. Each script has the paths `rows` and `out`.
_READ = """
import sys, joblib, numpy as np, pandas as pd
rows, out = sys.argv[1:]
x = pd.read_csv(rows); y = x.pop("y")
"""
_MODEL = f"""{_READ}
from sklearn.compose import make_column_selector as of, make_column_transformer as join
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import cross_validate, train_test_split
from sklearn.metrics import accuracy_score, log_loss, roc_auc_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
encode = join((StandardScaler(), of(dtype_include="number")),
              (OneHotEncoder(handle_unknown="ignore"), of(dtype_exclude="number")))
model = make_pipeline(encode, LogisticRegression(max_iter=1000))
"""
_CROSS_VALIDATE = f"""{_MODEL}
print(cross_validate(model, x, y, scoring=["accuracy", "roc_auc", "neg_log_loss"]))
joblib.dump(model.fit(x, y), out + ".joblib")
"""
_DECAYS, _SEEDS = [1e-4, 1e-3, 1e-2], [0, 1]
_SWEEP = f"""{_MODEL}
for decay in {_DECAYS}:
    for seed in {_SEEDS}:
        a, b, ya, yb = train_test_split(x, y, test_size=0.2, stratify=y, random_state=seed)
        model.set_params(logisticregression__C=1 / (len(a) * decay)).fit(a, ya)
        p = model.predict_proba(b)[:, 1]
        print(accuracy_score(yb, p > 0.5), roc_auc_score(yb, p), log_loss(yb, p))
        joblib.dump(model, f"{{out}}{{decay}}{{seed}}")
"""
_REASONS = f"""{_READ}
model = joblib.load(out + ".joblib")
features = model[0].transform(x)
features = features.toarray() if hasattr(features, "toarray") else features
p = model[1].predict_proba(features)
pushes = (features - features.mean(0)) * model[1].coef_ * np.sign(p[:, 1:] - 0.5)
names = model[0].get_feature_names_out()[np.argsort(-pushes)[:, :3]]
table = pd.concat([pd.DataFrame(p), pd.DataFrame(names)], axis=1)
table.assign(prediction=p.argmax(1)).to_csv(out + ".csv", index=False)
"""
_DRIFT = f"""{_READ}
for name, cells in x.items():
    bins = pd.qcut(cells, 10, duplicates="drop") if cells.dtype.kind in "if" else cells
    print(bins.value_counts())
"""


def _table(size: str) -> tuple[pd.DataFrame, pd.Series]:
    name, label, *_ = _TABLES[size]
    x = real_data.r_table(name)
    return x, (x.pop(label) == "yes").astype(int)


def folds(size: str) -> Result:
    x, y = _table(size)
    scoring = ["accuracy", "roc_auc", "neg_log_loss"]
    theirs = partial(model_selection.cross_validate, pipeline(plain()), x, y, scoring=scoring)
    work = f"`cross_validate` of {len(x):,} rows"
    return versus(work, lambda: torchlogit.cross_validate(x, y).metrics, theirs)


def _commands(size: str, words: str, script: str) -> Result:
    """Each in a new process, in a folder that has `rows.csv`, and both sides' trained models."""
    x, y = _table(size)
    with tempfile.TemporaryDirectory() as folder:
        x.assign(y=y).to_csv(Path(folder, "rows.csv"), index=False)

        def python(*arguments: str, **settings: str) -> None:
            subprocess.run(
                [sys.executable, *arguments],
                cwd=folder,
                check=True,
                capture_output=True,
                env=os.environ | settings,
            )

        torchlogit.fit(Path(folder, "rows.csv"), target="y").save(Path(folder, "model"))
        python("-c", f"{_MODEL}joblib.dump(model.fit(x, y), 'peer.joblib')", "rows.csv", "peer")
        ours = best_time(partial(python, "-m", "torchlogit", *shlex.split(words)), 3, 20)[0]
        theirs = min(
            best_time(partial(python, "-c", script, "rows.csv", "peer", **settings), 2, 10)[0]
            for settings in ({}, {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"})
        )
    return Result(f"`{words}` on {len(x):,} rows", ours, "a script", theirs)


def cv_command(size: str, flags: str = "") -> Result:
    return _commands(size, f"{_TRAIN} --cv 5{flags}", _CROSS_VALIDATE)


def sweep_command(size: str, flags: str = "") -> Result:
    return _commands(
        size, f"{_TRAIN} --sweep '{{weight_decay: {_DECAYS}, seed: {_SEEDS}}}'{flags}", _SWEEP
    )


def reasons_command(size: str) -> Result:
    return _commands(size, "predict model rows.csv --reasons 3 --out scored.csv", _REASONS)


def drift_command(size: str) -> Result:
    return _commands(size, "drift model rows.csv", _DRIFT)


def subgroups(size: str) -> Result:
    (x, y), column = _table(size), _TABLES[size][2]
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
    x, y = _table(size)

    def by_hand() -> None:
        for name in x:
            cells = x[name]
            (
                pd.qcut(cells, 10, duplicates="drop") if cells.dtype.kind in "if" else cells
            ).value_counts()

    found = versus(f"`drift` of {len(x):,} rows", partial(torchlogit.fit(x, y).drift, x), by_hand)
    return replace(found, peer="pandas")


def reasons(size: str) -> Result:
    x, y = _table(size)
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
    x, y = _table(size)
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


def growth() -> str:
    """Time, and the peak of NumPy's and Python's memory, for ten times the rows."""
    x, y = _table("large")
    formula = "spline(age, 4) * gender1 + work"
    fitted = torchlogit.fit(x, y, formula=formula, weight_decay=0)
    calls: dict[str, Callable[[pd.DataFrame, pd.Series], object]] = {
        "formula": partial(torchlogit.fit, formula=formula, weight_decay=0),
        "cross_validate": torchlogit.cross_validate,
        "margins": lambda x, _: fitted.margins(x),
        "predict_interval": lambda x, _: fitted.predict_interval(x),
        "reasons": lambda x, _: fitted.reasons(x),
        "drift": lambda x, _: fitted.drift(x),
    }
    lines = []
    for name, call in calls.items():
        costs = []
        for rows in (100_000, 1_000_000):
            places = np.random.default_rng(0).integers(len(x), size=rows)
            some = x.iloc[places].reset_index(drop=True), y.iloc[places].reset_index(drop=True)
            tracemalloc.start()
            start = time.perf_counter()
            call(*some)
            costs.append((time.perf_counter() - start, tracemalloc.get_traced_memory()[1]))
            tracemalloc.stop()
        slower, larger = np.divide(costs[1], costs[0])
        lines.append(f"{name} {slower:.1f} and {larger:.1f}")
    return "; ".join(lines)


#: By name: the timing, and the ratio aimed for.
ALL: dict[str, tuple[Callable[[], Result], float]] = {
    f"{timing.__name__}_{size}": (partial(timing, size), 1.2)
    for timing in (
        *(folds, subgroups, reasons, drift, term_tests, intervals, margins, probes, temperature),
        *(cv_command, sweep_command, reasons_command, drift_command),
    )
    for size in _TABLES
}
ALL |= {
    f"bare_{timing.__name__}_{size}": (partial(timing, size, " --report false"), 1.2)
    for timing in (cv_command, sweep_command)
    for size in _TABLES
}
