"""The peers, each run in a process of its own so that a slow one can be stopped."""

import multiprocessing
import warnings
from collections.abc import Iterator
from multiprocessing.connection import Connection
from typing import Any

import numpy as np
from scipy import sparse

from benchmarks.timing import best_time
from benchmarks.workloads import Workload

TOLERANCES = [10.0**-digits for digits in range(1, 11)]


def entrants(workload: Workload) -> list[str]:
    """Those that can solve it, likely winners first. The Newton peers need the whole Hessian."""
    if workload.l1:
        return ["glum", "liblinear", "saga"]
    binary = workload.classes == 2
    small = workload.x.shape[1] * (1 if binary else workload.classes) <= 10_000
    first = ["liblinear-dual"] * (binary and sparse.issparse(workload.x))
    names = ["newton-cholesky"] * small + ["newton-cg", "lbfgs"] + ["glum"] * (small and binary)
    return list(dict.fromkeys(first + names + ["liblinear", "liblinear-dual"] * binary))


def estimator(name: str, workload: Workload, tolerance: float) -> Any:
    strength = workload.weight_decay + workload.l1
    if name == "glum":
        from glum import GeneralizedLinearRegressor

        penalty = {"alpha": strength, "l1_ratio": workload.l1 / strength}
        return GeneralizedLinearRegressor(family="binomial", gradient_tol=tolerance, **penalty)
    from sklearn.linear_model import LogisticRegression

    return LogisticRegression(
        C=1 / (len(workload.y) * strength),
        l1_ratio=workload.l1 / strength,
        solver=name.removesuffix("-dual"),
        dual=name.endswith("-dual"),
        # liblinear penalises the bias. This makes that negligible; the dual slows with more.
        intercept_scaling=3 if name.endswith("-dual") else 100,
        tol=tolerance,
        max_iter=100_000,
    )


def attempts(
    name: str, workload: Workload, patience: float
) -> Iterator[tuple[float, float, float]]:
    """Tolerance, seconds and objective, tighter and tighter, until a run outlasts `patience`."""
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=_serve, args=(name, workload, theirs))
    process.start()
    theirs.close()
    try:
        ours.recv()  # it is warm
        for tolerance in TOLERANCES:
            ours.send(tolerance)
            if not ours.poll(patience + 4):  # short runs are repeated for three seconds
                return
            seconds, weight, bias = ours.recv()
            yield tolerance, seconds, workload.objective(weight, bias)
    except EOFError:
        print(f"  {name} failed")
    finally:
        process.kill()
        process.join()


def _serve(name: str, workload: Workload, pipe: Connection) -> None:
    warnings.simplefilter("ignore")
    estimator(name, workload, 1.0).fit(workload.x[:200, :5], np.arange(200) % 2)
    pipe.send(None)
    while True:
        model = estimator(name, workload, pipe.recv())
        seconds, _ = best_time(lambda model=model: model.fit(workload.x, workload.y), budget=3)
        pipe.send((seconds, np.atleast_2d(model.coef_), np.atleast_1d(model.intercept_)))
