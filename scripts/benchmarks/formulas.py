"""Splines against gradient boosting on real tables, and a formula against statsmodels."""

from functools import partial

import numpy as np
import pandas as pd
import statsmodels.formula.api as smf
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.metrics import log_loss
from sklearn.model_selection import StratifiedKFold

import torchlogit
from benchmarks import real_data
from benchmarks.timing import Result, best_time, peer_time

#: R's tables, each with its label and any columns that name a row or give the label away.
TABLES = {
    "modeldata/mlc_churn": ["churn"],
    "modeldata/credit_data": ["Status"],
    "modeldata/cells": ["class", "case"],
    "modeldata/hpc_data": ["class"],
    "modeldata/wa_churn": ["churn"],
    "modeldata/stackoverflow": ["Remote"],
    "ISLR/Wage": ["jobclass"],
    "ISLR/College": ["Private"],
    "AER/HMDA": ["deny"],
    "AER/SwissLabor": ["participation"],
    "carData/Wells": ["switch"],
    "DAAG/spam7": ["yesno"],
    # Of thirty more that were tried, all those on which boosting beats the plain model:
    "modeldata/parabolic": ["class"],
    "wooldridge/k401ksubs": ["e401k", "p401k"],
    "AER/CPS1988": ["parttime"],
    "AER/CollegeDistance": ["urban"],
    "AER/Guns": ["law", "state"],
    "Ecdat/Computers": ["cd"],
    "Ecdat/DoctorContacts": ["idp"],
    "Ecdat/HI": ["whi"],
    "Ecdat/Wages": ["union"],
    "survival/rotterdam": ["chemo", "pid"],
    "openintro/email": ["spam", "time"],
    "mosaicData/Weather": ["city", "date", "events"],
}
_FOLDS = 3
_ADULT = [
    *("age", "workclass", "fnlwgt", "education", "years", "marital", "occupation", "relationship"),
    *("race", "sex", "gain", "loss", "hours", "country", "income"),
]
_FORMULA = (
    "rich ~ {spline}(age, {df}5) * sex + {spline}(fnlwgt, {df}4) + years * race"
    " + hours * relationship + occupation + marital + {log}(gain) + {log}(loss)"
)


def held_out_losses(name: str, columns: list[str]) -> np.ndarray:
    """Of the plain model, the one with splines, and HistGradientBoosting at its defaults."""
    table = real_data.r_table(name)
    y, x = pd.factorize(table[columns[0]], sort=True)[0], table.drop(columns=columns)
    x = x.astype(dict.fromkeys(x.select_dtypes(exclude="number").columns, "category"))
    losses = []
    for train, test in StratifiedKFold(_FOLDS, shuffle=True, random_state=0).split(x, y):
        fit = partial(torchlogit.fit, x.iloc[train], y[train], weight_decay="auto")
        boosted = HistGradientBoostingClassifier(random_state=0).fit(x.iloc[train], y[train])
        models = (fit(), fit(splines=4), boosted)
        losses.append(
            [log_loss(y[test], np.asarray(m.predict_proba(x.iloc[test]))) for m in models]
        )
    return np.mean(losses, 0)


def splines() -> str:
    """The gap closed is over the tables on which boosting beats the plain model."""
    lines = ["", "| table | plain | `splines=4` | boosting |", "| --- " * 4 + "|"]
    losses = np.array([held_out_losses(*pair) for pair in TABLES.items()])
    for name, row in zip(TABLES, losses, strict=True):
        lines.append(f"| `{name}` | " + " | ".join(f"{loss:.4f}" for loss in row) + " |")
    plain, curved, boosted = losses[losses[:, 2] < losses[:, 0]].T
    closed = (plain - curved) / (plain - boosted)
    pooled = (1 - curved / plain).sum() / (1 - boosted / plain).sum()
    return "\n".join([*lines, f"gap closed: {pooled:.0%} in all; median {np.median(closed):.0%}"])


def adult_formula() -> Result:
    """statsmodels' `cr` with a centring constraint is a natural spline with as many features."""
    table = pd.read_csv(
        real_data.public_file("adult_train.csv"), names=_ADULT, skipinitialspace=True
    )
    table["rich"] = (table.pop("income") == ">50K").astype(int)
    ours = _FORMULA.format(spline="spline", df="", log="log1p")
    theirs = _FORMULA.format(spline="cr", df="constraints='center', df=", log="np.log1p")
    mine, _ = best_time(lambda: torchlogit.fit(table, formula=ours, weight_decay=0).summary())
    peer = peer_time(lambda: smf.logit(theirs, table).fit(disp=False).summary())
    return Result("a formula on Adult, with its summary", mine, "statsmodels' `logit`", peer)
