"""The lasso, and the searches for a penalty, on real data."""

import shutil
import subprocess
import tempfile
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from scipy import sparse

import torchlogit
from benchmarks import real_data
from benchmarks.interfaces import searching
from benchmarks.race import race, shape_of
from benchmarks.timing import Result, best_time
from benchmarks.workloads import Workload

_LASSO_SHARE = 50  # of the smallest l1 that keeps every weight at zero
_IMAGES = 5000
_LONGEST = 90  # seconds that a peer's search may take
_GLMNET = """
suppressMessages(library(glmnet))
rows <- as.matrix(read.csv(commandArgs(TRUE)[1], header = FALSE))
family <- if (max(rows[, 1]) > 1) "multinomial" else "binomial"
fit <- function() cv.glmnet(rows[, -1], rows[, 1], family = family, nfolds = 5, nlambda = 30)
first <- system.time(fit())[["elapsed"]]
cat(if (first > 2) first else min(replicate(5, system.time(fit())[["elapsed"]])))
"""


def _workload(name: str) -> Workload:
    if name == "images":
        return real_data.workload("fashion").rows(slice(_IMAGES))
    return real_data.workload(name)


def lasso(name: str) -> Result:
    """Race to the optimum in float64, which the peers need."""
    data = _workload(name)
    largest = np.abs(data.x.T @ (data.y - data.y.mean())).max() / len(data.y)
    data = Workload(data.x.astype(np.float64), data.y, 0.0, largest / _LASSO_SHARE)
    return race(data, 10).result()


def _search(data: Workload, option: str) -> tuple[float, str]:
    """Return the time of a search, and a description that has it in single fits."""
    torchlogit.fit(
        data.x[:500], np.arange(len(data.y[:500])) % 2, **{option: 1e-3}
    )  # warms the imports
    seconds, fitted = best_time(partial(torchlogit.fit, data.x, data.y, **{option: "auto"}))
    chosen = {option: getattr(fitted, option)}
    single = best_time(partial(torchlogit.fit, data.x, data.y, **chosen), budget=3)[0]
    return seconds, f"{shape_of(data)}: {seconds / single:.1f} single fits"


def decay_search(name: str) -> Result:
    data = _workload(name)
    seconds, work = _search(data, "weight_decay")
    theirs = best_time(partial(searching().fit, data.x, data.y))[0]
    return Result(work, seconds, "LogisticRegressionCV", theirs)


def lasso_search(name: str) -> Result:
    data = _workload(name)
    assert not sparse.issparse(data.x)
    seconds, work = _search(data, "l1")
    if not shutil.which("Rscript"):
        return Result(work, seconds, "R is not installed")
    result = Result(work, seconds, "R's cv.glmnet")
    with tempfile.TemporaryDirectory() as folder:
        np.savetxt(rows := Path(folder, "rows.csv"), np.c_[data.y, data.x], "%.9g", ",")
        (script := Path(folder, "time.R")).write_text(_GLMNET)
        try:
            printed = subprocess.check_output(["Rscript", script, rows], timeout=_LONGEST)
        except subprocess.TimeoutExpired:
            return replace(result, theirs=_LONGEST, at_least=True)
    return replace(result, theirs=float(printed))


_LASSOS = {"voices": 1.5, "spambase": 1.2, "sms": 1.2, "adult": 1.2, "reviews": 1.5, "genes": 1}
#: By name: the timing, and the ratio aimed for.
ALL: dict[str, tuple[Callable[[], Result], float]] = {
    **{f"l1_{name}": (partial(lasso, name), target) for name, target in _LASSOS.items()},
    **{f"auto_{name}": (partial(decay_search, name), 4) for name in ("reviews", "meanings")},
    "l1_auto": (partial(lasso_search, "voices"), 1),
    "l1_auto_images": (partial(lasso_search, "images"), 1),
}
