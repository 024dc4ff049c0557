"""Judging and using a model, beside what a user would otherwise write."""

import subprocess
import sys
import tempfile
import time
import tracemalloc
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import statsmodels.formula.api as smf
import torch
from scipy import optimize
from sklearn import metrics, model_selection
from torch.nn import functional as F

import torchlogit
from benchmarks import real_data
from benchmarks.interfaces import pipeline, plain, versus
from benchmarks.timing import Result, best_time

#: A small table and a large one, each with its label, a column of groups and a formula's terms.
_TABLES = {
    "small": ("modeldata/mlc_churn", "churn", "state", "total_day_minutes * international_plan"),
    "large": ("AER/Fertility", "morekids", "afam", "age * gender1 * gender2 + work + afam"),
}
_SCRIPT = """
import sys, joblib, pandas as pd
from sklearn.compose import make_column_selector as of, make_column_transformer as join
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import cross_validate
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
x = pd.read_csv(sys.argv[1]); y = x.pop(sys.argv[2])
encode = join((StandardScaler(), of(dtype_include="number")),
              (OneHotEncoder(handle_unknown="ignore"), of(dtype_exclude="number")))
model = make_pipeline(encode, LogisticRegression(max_iter=1000))
print(cross_validate(model, x, y, scoring=["accuracy", "roc_auc", "neg_log_loss"]))
joblib.dump(model.fit(x, y), sys.argv[3])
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


def command(size: str) -> Result:
    x, y = _table(size)
    with tempfile.TemporaryDirectory() as folder:
        x.assign(y=y).to_csv(rows := Path(folder, "rows.csv"), index=False)
        train = ["-m", "torchlogit", "train", rows, "--target", "y", "--cv", "5", "--overwrite"]
        ours, theirs = (
            best_time(partial(subprocess.run, words, check=True, capture_output=True), 2, 20)[0]
            for words in (
                [sys.executable, *train, "--out", Path(folder, "run")],
                [sys.executable, "-c", _SCRIPT, rows, "y", Path(folder, "model")],
            )
        )
    return Result(f"`train --cv 5` on {len(x):,} rows", ours, "a scikit-learn script", theirs)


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
    return Result(found.work, found.ours, "pandas", found.theirs)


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


def margins(size: str) -> Result:
    x, y = _table(size)
    table, formula = x.assign(y=y), f"y ~ {_TABLES[size][3]}"
    ours = torchlogit.fit(table, formula=formula, weight_decay=0)
    theirs = smf.logit(formula, table).fit(disp=False)
    work = f"`margins` of {len(x):,} rows"
    found = versus(work, partial(ours.margins, table), partial(theirs.get_margeff, dummy=True))
    return Result(work, found.ours, "statsmodels", found.theirs)


def temperature(size: str) -> Result:
    data = real_data.workload("meanings")
    rows = slice(10_000, 11_000 if size == "small" else None)
    logits = 3 * torchlogit.fit(data.x[:10_000], data.y[:10_000]).logits(data.x[rows]).float()
    y = torch.from_numpy(data.y[rows])

    def by_hand() -> None:
        optimize.minimize_scalar(lambda t: F.cross_entropy(logits / t, y).item(), bounds=(0.05, 20))

    work = f"`calibrate` of {len(y):,} x {logits.shape[1]} logits"
    found = versus(work, partial(torchlogit.calibrate, logits, y), by_hand)
    return Result(work, found.ours, "scipy on the loss", found.theirs)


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
    f"{timing.__name__}_{size}": (partial(timing, size), 1)
    for timing in (folds, command, subgroups, drift, reasons, margins, temperature)
    for size in _TABLES
}
