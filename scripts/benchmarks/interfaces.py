"""The other things that users call, each beside what they would otherwise run.

Unless a line says so, scikit-learn runs at its default tolerance, which stops it short of ours.
"""

import subprocess
import sys
from collections.abc import Callable
from functools import partial

import numpy as np
import pandas as pd
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression, LogisticRegressionCV
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

import torchlogit
from benchmarks import real_data
from benchmarks.timing import Result, best_time, peer_time
from benchmarks.workloads import SYNTHETIC


def versus(
    work: str, ours: Callable[[], object], theirs: Callable[[], object], repeats: int = 10
) -> Result:
    ours()
    mine = best_time(ours, repeats, budget=3)[0]
    return Result(work, mine, "scikit-learn", peer_time(theirs, repeats, budget=3))


def pipeline(model: object) -> Pipeline:
    numbers = make_pipeline(SimpleImputer(add_indicator=True), StandardScaler())
    encode = make_column_transformer(
        (numbers, make_column_selector(dtype_include="number")),
        (OneHotEncoder(handle_unknown="ignore"), make_column_selector(dtype_exclude="number")),
    )
    return make_pipeline(encode, model)


def plain() -> LogisticRegression:
    return LogisticRegression(max_iter=1000)


def searching() -> LogisticRegressionCV:
    return LogisticRegressionCV(scoring="neg_log_loss", max_iter=1000)


def credit() -> tuple[pd.DataFrame, pd.Series]:
    table = real_data.r_table("modeldata/credit_data")
    return table.drop(columns="Status"), table["Status"]


def _scoring(rows: int) -> Result:
    tall = SYNTHETIC["tall"]()
    some, x = (tall.x[:10_000], tall.y[:10_000]), tall.x[:rows]
    ours, theirs = (
        partial(m.predict_proba, x) for m in (torchlogit.fit(*some), plain().fit(*some))
    )
    return versus(f"`predict_proba` of {rows:,} x 100", ours, theirs, 10 if rows > 1 else 500)


def score_many() -> Result:
    return _scoring(1_000_000)


def score_row() -> Result:
    return _scoring(1)


def score_frame_row() -> Result:
    x, y = credit()
    models = (torchlogit.fit(x, y), pipeline(plain()).fit(x, y))
    ours, theirs = (partial(model.predict_proba, x[:1]) for model in models)
    return versus("`predict_proba` of one row of a 13-column frame", ours, theirs, 200)


def _frame(work: str, x: pd.DataFrame, y: object) -> Result:
    return versus(work, partial(torchlogit.fit, x, y), partial(pipeline(plain()).fit, x, y))


def frame_credit() -> Result:
    return _frame("`fit` of a mixed frame of 4,454 rows", *credit())


def frame_flights() -> Result:
    table = real_data.flight_table()
    late = table.pop("late")
    return _frame("`fit` of the flights as a frame", table, late)


def frame_tall() -> Result:
    tall = SYNTHETIC["tall"]()
    return _frame(
        "`fit` of a frame of 1,000,000 x 100", pd.DataFrame(tall.x).add_prefix("c"), tall.y
    )


def raw_text() -> Result:
    table = real_data.review_table()
    ours = partial(torchlogit.fit, table, target="label", text=["text"])
    theirs = partial(make_pipeline(TfidfVectorizer(), plain()).fit, table["text"], table["label"])
    return versus("`fit` of 25,000 raw reviews", ours, theirs)


def auto_spambase() -> Result:
    spam = real_data.workload("spambase")
    ours = partial(torchlogit.fit, spam.x, spam.y, weight_decay="auto")
    return versus(
        '`weight_decay="auto"` on spambase', ours, partial(searching().fit, spam.x, spam.y)
    )


def auto_credit() -> Result:
    x, y = credit()
    ours = partial(torchlogit.fit, x, y, weight_decay="auto")
    return versus("the same on the mixed frame", ours, partial(pipeline(searching()).fit, x, y))


def no_penalty() -> Result:
    tall = SYNTHETIC["tall"]()
    peer = LogisticRegression(C=np.inf, solver="newton-cholesky")
    ours = partial(torchlogit.fit, tall.x, tall.y, weight_decay=0)
    return versus("no penalty, 1,000,000 x 100", ours, partial(peer.fit, tall.x, tall.y))


def new_process() -> Result:
    fit = "import torchlogit; x = torch.randn(100, 5); torchlogit.fit(x, x[:, 0] > 0)"
    ours, theirs = (
        best_time(partial(subprocess.run, [sys.executable, "-c", code], check=True), 5, 15)[0]
        for code in (f"import torch; {fit}", "import torch")
    )
    return Result("a new process that fits 100 rows", ours, "`import torch` alone", theirs)


#: By name: the timing, and the ratio aimed for.
ALL: dict[str, tuple[Callable[[], Result], float]] = {
    timing.__name__: (timing, target)
    for timing, target in (
        *((score_many, 1), (score_row, 2), (score_frame_row, 5)),
        *((frame_credit, 2), (frame_flights, 4), (frame_tall, 6), (raw_text, 3)),
        *((auto_spambase, 5), (auto_credit, 5), (no_penalty, 4), (new_process, 0.77)),
    )
}
