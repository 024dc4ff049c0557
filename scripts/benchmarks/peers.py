"""The peers, each run in a process of its own so that a slow one can be stopped."""

import logging
import multiprocessing
import os
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from multiprocessing.connection import Connection

import numpy as np
from scipy import sparse
from threadpoolctl import threadpool_limits

from benchmarks.timing import best_time
from benchmarks.workloads import Workload

TOLERANCES = [10.0**-digits for digits in range(1, 11)]
_LARGEST_HESSIAN = 10_000  # coefficients
_NARROW = 3000  # columns, below which a Hessian is likely to win
_ALONE = " on one thread"  # scikit-learn's two pools of threads can get in each other's way
_REPEAT_SECONDS = 0.5  # a run shorter than this is repeated, while its tolerance is sought


Coefficients = tuple[np.ndarray, np.ndarray]


def entrants(workload: Workload) -> list[str]:
    """Those that can solve it, likely winners first. The Newton peers need the whole Hessian."""
    if workload.l1:
        return ["adelie", "skglm", "liblinear"]
    binary, width = workload.classes == 2, workload.x.shape[1]
    names = ["newton-cg", f"newton-cg{_ALONE}", f"lbfgs{_ALONE}", "lbfgs", "cyanure"]
    if workload.x.dtype != np.float64:  # in float32 it can stall, whatever its tolerance
        names.append("cyanure in float64")
    if width * (1 if binary else workload.classes) <= _LARGEST_HESSIAN:
        second_order = ["newton-cholesky", "glum"] if binary else ["newton-cholesky"]
        names = second_order + names if binary and width < _NARROW else names + second_order
    if binary:
        names += ["LIBLINEAR", "liblinear", "liblinear-dual"]
    return names


def solve(name: str, workload: Workload, tolerance: float) -> Coefficients:
    return _OTHERS.get(name, partial(_scikit_learn, name))(workload, tolerance)


def _scikit_learn(name: str, workload: Workload, tolerance: float) -> Coefficients:
    from sklearn.linear_model import LogisticRegression

    strength = workload.weight_decay + workload.l1
    model = LogisticRegression(
        C=1 / (len(workload.y) * strength),
        l1_ratio=workload.l1 / strength,
        solver=name.removesuffix("-dual"),
        dual=name.endswith("-dual"),
        # liblinear penalises the bias. This makes that negligible; the dual slows with more.
        intercept_scaling=3 if name.endswith("-dual") else 1e4 if workload.l1 else 100,
        tol=tolerance,
        max_iter=100_000,
    ).fit(workload.x, workload.y)
    return model.coef_, model.intercept_


def _glum(workload: Workload, tolerance: float) -> Coefficients:
    from glum import GeneralizedLinearRegressor

    strength = workload.weight_decay + workload.l1
    model = GeneralizedLinearRegressor(
        family="binomial", gradient_tol=tolerance, alpha=strength, l1_ratio=workload.l1 / strength
    ).fit(workload.x, workload.y)
    return model.coef_[None], np.atleast_1d(model.intercept_)


def _cyanure(workload: Workload, tolerance: float) -> Coefficients:
    from cyanure.estimators import Classifier

    model = Classifier(
        loss="logistic" if workload.classes == 2 else "multiclass-logistic",
        lambda_1=workload.weight_decay,
        tol=tolerance,
        max_iter=100_000,
        n_threads=os.cpu_count(),
        verbose=False,
    ).fit(workload.x, workload.y)
    return model.coef_.reshape(workload.x.shape[1], -1).T, np.ravel(model.intercept_)


def _wide_cyanure(workload: Workload, tolerance: float) -> Coefficients:
    return _cyanure(replace(workload, x=workload.x.astype(np.float64)), tolerance)


def _multicore_liblinear(workload: Workload, tolerance: float) -> Coefficients:
    """-R leaves the bias free. Turning the rows into its own format is part of the time."""
    from liblinear.liblinearutil import train

    c = 1 / (len(workload.y) * workload.weight_decay)
    options = f"-s 0 -B 1 -R -m {os.cpu_count()} -c {c} -e {tolerance} -q"
    model = train(workload.y, sparse.csr_matrix(workload.x), options)
    weights = np.ctypeslib.as_array(model.w, (workload.x.shape[1] + 1,))
    weights = weights * (1 if model.get_labels()[0] == 1 else -1)  # they are for the first label
    return weights[None, :-1], weights[-1:]


def _skglm(workload: Workload, tolerance: float) -> Coefficients:
    from skglm import SparseLogisticRegression

    model = SparseLogisticRegression(workload.l1, tol=tolerance, max_iter=100)
    model.fit(workload.x, workload.y)
    return model.coef_, np.atleast_1d(model.intercept_)


def _adelie(workload: Workload, tolerance: float) -> Coefficients:
    import adelie

    x = adelie.matrix.sparse(workload.x) if sparse.issparse(workload.x) else workload.x
    state = adelie.grpnet(
        x,
        adelie.glm.binomial(workload.y.astype(np.float64)),
        lmda_path=[workload.l1],
        tol=tolerance,
        irls_tol=tolerance,
        early_exit=False,
        progress_bar=False,
    )
    if not len(state.intercepts):  # it gave up at this tolerance
        return np.zeros((1, workload.x.shape[1])), np.zeros(1)
    return state.betas.toarray()[-1:], state.intercepts[-1:]


def _by_columns(workload: Workload) -> Workload:
    x = workload.x
    return replace(workload, x=sparse.csc_matrix(x) if sparse.issparse(x) else np.asfortranarray(x))


_BY_COLUMNS = {"skglm": _skglm, "adelie": _adelie}  # which are given that layout off the clock
_OTHERS = _BY_COLUMNS | {
    "glum": _glum,
    "cyanure": _cyanure,
    "cyanure in float64": _wide_cyanure,
    "LIBLINEAR": _multicore_liblinear,
}


class Failure(Exception):
    """A peer's process ended in the middle of a race."""


def attempts(
    name: str,
    workload: Workload,
    patience: float,
    tolerances: Sequence[float] = TOLERANCES,
    budget: float = _REPEAT_SECONDS,
) -> Iterator[tuple[float, float, float]]:
    """Tolerance, seconds and objective, tighter and tighter, until a run outlasts `patience`."""
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=_serve, args=(name, workload, budget, theirs))
    process.start()
    theirs.close()
    ours.recv()  # it is warm; a peer that cannot even start is our fault, and ends the run
    try:
        for tolerance in tolerances:
            ours.send(tolerance)
            if not ours.poll(patience + 2 * budget + 1):
                return
            seconds, weight, bias = ours.recv()
            yield tolerance, seconds, workload.objective(weight, bias)
    except EOFError:
        raise Failure(name) from None
    finally:
        process.kill()
        process.join()


def _serve(name: str, workload: Workload, budget: float, pipe: Connection) -> None:
    name, alone, _ = name.partition(_ALONE)
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # Cyanure prints from C++, however it is set
    # Not a corner of the workload, which may be all zeros: Cyanure would never finish.
    x = np.random.default_rng(0).standard_normal((200, 5)).astype(workload.x.dtype)
    x = sparse.csr_matrix(x) if sparse.issparse(workload.x) else x
    small = replace(workload, x=x, y=np.arange(200) % 2)
    if name in _BY_COLUMNS:
        small, workload = _by_columns(small), _by_columns(workload)
    solve(name, small, 1e-3 if name in _BY_COLUMNS else 1.0)  # so that skglm compiles all it needs
    threadpool_limits(1 if alone else None)  # of the libraries that are loaded by now
    pipe.send(None)
    while True:
        work = partial(solve, name, workload, pipe.recv())
        seconds, coefficients = best_time(work, budget=budget)
        pipe.send((seconds, *coefficients))
