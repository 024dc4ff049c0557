"""Commands, each in a new process, beside the script that a user would otherwise run."""

import os
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import pandas as pd

import torchlogit
from benchmarks import judging, models, real_data
from benchmarks.timing import Result, best_time

_TRAIN = "train rows.csv --out run --overwrite"
#: Each script has the paths `rows` and `out`.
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
_COVERAGE = f"""{_READ}
model = joblib.load(out + ".joblib")
right = np.sort(model.predict_proba(x)[np.arange(len(y)), y])
joblib.dump((model, right[int(0.1 * (len(y) + 1)) - 1]), out + ".sets")
"""
_SELECT = f"""{_MODEL}
from sklearn.feature_selection import SelectFromModel
lasso = LogisticRegression(l1_ratio=1, solver="liblinear", C=100 / len(y))
model.steps.insert(1, ("select", SelectFromModel(lasso, max_features=5)))
a, b, ya, yb = train_test_split(x, y, test_size=0.2, stratify=y)
print(log_loss(yb, model.fit(a, ya).predict_proba(b)))
joblib.dump(model, out + ".few")
"""
_BOUNDED = f"""{_READ}
from glum import GeneralizedLinearRegressor
x = pd.get_dummies(x, drop_first=True, dtype=float)
model = GeneralizedLinearRegressor(
    family="binomial", alpha=1 / len(y), scale_predictors=True, lower_bounds=np.zeros(x.shape[1]))
joblib.dump(model.fit(x, y), out + ".bounded")
"""
_RATINGS = """
import sys, choix, numpy as np, pandas as pd
games = pd.read_csv(sys.argv[1])
codes, names = pd.factorize(pd.concat([games["first"], games["second"]]))
wins, (first, second) = np.zeros((len(names), len(names))), codes.reshape(2, -1)
np.add.at(wins, (first, second), games["outcome"])
np.add.at(wins, (second, first), 1 - games["outcome"])
print(pd.Series(choix.ilsr_pairwise_dense(wins), names).sort_values().to_string())
"""
_R = 'rows <- read.csv("rows.csv", stringsAsFactors = TRUE); print(summary({}))'
_SHARE = {"small": 50, "large": 1}  # of a large table, every so many rows or sets


def _race(table: pd.DataFrame, words: str, script: str) -> Result:
    """The folder has `rows.csv` and, if that has labels `y`, both sides' trained models."""
    with tempfile.TemporaryDirectory() as folder:
        table.to_csv(Path(folder, "rows.csv"), index=False)

        def run(*command: str, **settings: str) -> None:
            environment = os.environ | settings
            subprocess.run(command, cwd=folder, check=True, capture_output=True, env=environment)

        def in_python(script: str) -> tuple[str, ...]:
            return sys.executable, "-c", script, "rows.csv", "peer"

        if "y" in table:
            torchlogit.fit(Path(folder, "rows.csv"), target="y").save(Path(folder, "model"))
            run(*in_python(f"{_MODEL}joblib.dump(model.fit(x, y), 'peer.joblib')"))
        is_r = script.startswith("rows <-")
        peer = ("Rscript", "-e", script) if is_r else in_python(script)
        own = partial(run, sys.executable, "-m", "torchlogit", *shlex.split(words))
        ours = best_time(own, 3, 20)[0]
        theirs = min(
            best_time(partial(run, *peer, **settings), 2, 10)[0]
            for settings in ({}, {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"})
        )
    return Result(f"`{words}` on {len(table):,} rows", ours, "R" if is_r else "a script", theirs)


def _of_labels(words: str, script: str, size: str) -> Result:
    x, y = judging.table_of(size)
    return _race(x.assign(y=y), words, script)


def ordinal(size: str) -> Result:
    table = real_data.r_table("ggplot2/diamonds").drop(columns=[*"xyz"])[:: _SHARE[size]]
    table = table.assign(cut=table["cut"].map(models.GRADES.index))
    formula = "cut ~ carat + color + clarity + depth + table"
    words = f"{_TRAIN} --formula '{formula}' --multiclass ordinal --weight_decay 0 --report false"
    call = f"MASS::polr({formula.replace('cut', 'factor(cut)')}, rows, Hess = TRUE)"
    return _race(table, words, _R.format(call))


def choice(size: str) -> Result:
    table = models.matched_flights().query(f"set % {_SHARE[size]} == 0")
    common = table["carrier"].value_counts().index[:8]  # a rare one would separate the small table
    table = table.assign(carrier=table["carrier"].where(table["carrier"].isin(common), "other"))
    formula = "late ~ carrier + hour + distance + air_time"
    words = f"{_TRAIN} --formula '{formula}' --choice set --weight_decay 0 --report false"
    call = f"{{library(survival); clogit({formula} + strata(set), rows, method = 'breslow')}}"
    return _race(table, words, _R.format(call))


def ratings(size: str) -> Result:
    words = "ratings rows.csv --first first --second second --outcome outcome"
    return _race(models.film_games()[:: _SHARE[size]], words, _RATINGS)


_FIT, _BARE = f"{_TRAIN} --target y", f"{_TRAIN} --target y --report false"
_GRID = f"--sweep '{{weight_decay: {_DECAYS}, seed: {_SEEDS}}}'"
_RACES: dict[str, Callable[[str], Result]] = {
    "cv": partial(_of_labels, f"{_FIT} --cv 5", _CROSS_VALIDATE),
    "bare_cv": partial(_of_labels, f"{_BARE} --cv 5", _CROSS_VALIDATE),
    "sweep": partial(_of_labels, f"{_FIT} {_GRID}", _SWEEP),
    "bare_sweep": partial(_of_labels, f"{_BARE} {_GRID}", _SWEEP),
    "reasons": partial(_of_labels, "predict model rows.csv --reasons 3 --out p.csv", _REASONS),
    "drift": partial(_of_labels, "drift model rows.csv", _DRIFT),
    "coverage": partial(_of_labels, "coverage model rows.csv --out sets", _COVERAGE),
    "select": partial(_of_labels, f"{_BARE} --max_features 5", _SELECT),
    "bounds": partial(_of_labels, f"{_BARE} --bounds '[0, null]' --holdout 0", _BOUNDED),
    "ordinal": ordinal,
    "choice": choice,
    "ratings": ratings,
}
#: By name: the timing, and the ratio aimed for.
ALL: dict[str, tuple[Callable[[], Result], float]] = {
    f"{name}_command_{size}": (partial(race, size), 1.2)
    for name, race in _RACES.items()
    for size in _SHARE
}
