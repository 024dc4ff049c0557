"""What `fit` accepts, what it refuses, and what it leaves alone."""

import logging
import os
import random
import signal
import subprocess
import sys
from contextlib import nullcontext
from dataclasses import fields
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy import sparse
from support import mixed_table, plain_fit, problem
from torch.utils.data import DataLoader, TensorDataset

import torchlogit
from torchlogit import ConfigError, DataError
from torchlogit.options.groups import Options, ReadOptions
from torchlogit.options.keywords import FitKeywords, ReadKeywords

X, Y = problem(120, 4, 3)
X = (4 * X).round()  # exact in every dtype below


def read_only(x):
    x = x.copy()
    x.flags.writeable = False
    return x


FORMS = {
    "list": lambda x: x.tolist(),
    "integers": lambda x: x.astype(np.int64),
    "bytes": lambda x: x.astype(np.int8),
    "fortran": np.asfortranarray,
    "reversed view": lambda x: x[::-1].copy()[::-1],
    "big-endian": lambda x: x.astype(">f8"),
    "read-only": read_only,
    "needs grad": lambda x: torch.tensor(x, requires_grad=True),
    "bfloat16": lambda x: torch.tensor(x, dtype=torch.bfloat16),
    "csc": sparse.csc_matrix,
    "coo integers": lambda x: sparse.coo_array(x.astype(int)),
    "torch coo": lambda x: torch.tensor(x).to_sparse(),
    "torch csr": lambda x: torch.tensor(x).float().to_sparse_csr(),
}


@pytest.mark.filterwarnings("ignore:Sparse CSR")
@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_a_matrix_gives_the_same_model(form):
    expected, x = plain_fit(X, Y, weight_decay=0.1), FORMS[form](X)
    torch.testing.assert_close(
        plain_fit(x, Y, weight_decay=0.1).predict_proba(x), expected.predict_proba(X)
    )


def test_unsorted_and_duplicate_indices_are_summed_on_a_copy():
    indices, starts = np.tile([3, 1, 0, 2, 1], 120), 5 * np.arange(121)
    messy = sparse.csr_matrix(
        ((X[:, [3, 1, 0, 2, 1]] * [1, 0.25, 1, 1, 0.75]).ravel(), indices, starts)
    )
    before = messy.indices.copy()
    torch.testing.assert_close(
        torchlogit.fit(messy, Y).weight, plain_fit(X, Y, weight_decay=None).weight
    )
    assert np.array_equal(messy.indices, before)
    messy.indices[0] = 99
    with pytest.raises(DataError, match="not a valid sparse matrix"):
        torchlogit.fit(messy, Y)


def test_datasets_and_loaders_give_the_same_model():
    data = TensorDataset(torch.tensor(X), torch.tensor(Y))
    for source in (data, DataLoader(data, batch_size=7, shuffle=True)):
        torch.testing.assert_close(torchlogit.fit(source).weight, torchlogit.fit(X, Y).weight)


@pytest.mark.parametrize(
    ("labels", "positive"),
    [
        ((1, 0), 1),
        ((True, False), True),
        (("Yes", "no"), "Yes"),
        (("TRUE", "false"), "TRUE"),
        ((1, -1), 1),
        ((1, 2), 2),
        (("b", "a"), "b"),
    ],
)
def test_the_default_positive_class(labels, positive):
    fitted = torchlogit.fit(X, [labels[each % 2] for each in Y])
    assert fitted.positive == positive and type(fitted.positive) is type(positive)


def test_a_row_of_zero_weight_may_hold_anything():
    x, y = np.vstack([X, np.full((1, 4), np.nan)]), [*Y, 99]
    fitted = torchlogit.fit(x, y, sample_weight=[1] * 120 + [0])
    torch.testing.assert_close(fitted.weight, torchlogit.fit(X, Y).weight)


def spoilt(value):
    x = X.copy()
    x[7, 2] = value
    return x


@pytest.mark.parametrize(
    ("x", "y", "options", "message"),
    [
        (spoilt(np.nan), Y, {}, r"row 7, column 2 \(from 0\) is NaN"),
        (sparse.csr_matrix(spoilt(np.nan)), Y, {}, "row 7, column 2 .* is NaN"),
        (spoilt(-np.inf), Y, {"solver": "adam"}, "row 7, column 2 .* is infinite"),
        (spoilt(1e200), Y, {}, '"x2".* too large'),
        (X, 0 * Y, {}, "only one class"),
        (X, Y[:-1], {}, "120 rows, but y has 119"),
        (X[:0], Y[:0], {}, "no rows"),
        (X[:, 0], Y, {}, r"\(rows, features\)"),
        (X, None, {}, "no labels"),
        (X, np.where(Y, Y, np.inf), {}, "infinite at row 0"),
        (X, np.linspace(0, 2, 120), {}, "looks continuous"),
        ([["a"]] * 120, Y, {}, "matrix of numbers"),
        (X, Y, {"sample_weight": -np.ones(120)}, "row 0 .*0 or more, not -1"),
        (X, Y, {"sample_weight": np.zeros(120)}, "zero weight"),
        (X, Y % 2, {"positive": 5}, "names 5, but the labels are 0, 1"),
        (X, Y, {"weight_decay": -1}, "weight_decay must be a number of at least 0"),
        (X, Y, {"weight_decay": float("nan")}, "weight_decay must be"),
        (X, Y, {"wieght_decay": 1}, 'Did you mean "weight_decay"'),
        (X, Y, {"solver": "lbfgs"}, '"auto" or "sgd" or "adam"'),
        (X, Y, {"lr": 0.1}, "for solver"),
        (X, Y, {"trainer": {"loger": False}}, 'Did you mean "logger"'),
        (X, Y, {"device": "cuda:99"}, "not available"),
        (X, Y, {"validation": (X[:, :2], Y)}, "2 columns, but the model was trained on 4"),
        (sparse.csr_matrix((120, 2**30)), Y, {}, "the limit"),
    ],
)
def test_bad_input_gets_an_error_that_names_the_cause(x, y, options, message):
    with pytest.raises(torchlogit.TorchlogitError, match=message):
        torchlogit.fit(x, y, **options)


def test_bad_rows_are_refused_at_prediction():
    with pytest.raises(DataError, match="row 7, column 2"):
        torchlogit.fit(X, Y).predict(spoilt(np.nan))


def test_mps_is_an_error_when_absent_and_the_cpu_when_present(monkeypatch):
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    with pytest.raises(ConfigError, match="not available"):
        torchlogit.fit(X, Y, device="mps")
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    with pytest.warns(torchlogit.TorchlogitWarning, match="runs on the CPU"):
        assert torch.equal(
            torchlogit.fit(X, Y, device="mps").weight, torchlogit.fit(X, Y, device="cpu").weight
        )


def process_state():
    loggers = [logging.getLogger(name).level for name in ("lightning.pytorch", "lightning.fabric")]
    generators = (
        torch.get_rng_state().tolist(),
        np.random.get_state()[1].tolist(),
        random.getstate(),
    )
    handlers = [signal.getsignal(each) for each in (signal.SIGINT, signal.SIGTERM)]
    return (
        generators,
        loggers,
        handlers,
        dict(os.environ),
        torch.get_num_threads(),
        list(Path().iterdir()),
    )


@pytest.mark.parametrize(
    "options", [{}, {"solver": "adam"}, {"weight_decay": "auto"}, {"l1": 0.01}]
)
def test_fit_leaves_no_trace(options, capfd, recwarn, monkeypatch):
    monkeypatch.setenv("PL_GLOBAL_SEED", "7")  # as after seed_everything
    monkeypatch.setenv("SLURM_NTASKS", "4")
    x, before = X + 1e6, process_state()
    assert torchlogit.fit(x, Y, **options).module(torch.tensor(x)).shape == (120, 3)
    assert process_state() == before
    assert np.array_equal(x, X + 1e6)
    assert tuple(capfd.readouterr()) == ("", "") and not recwarn.list


@pytest.mark.parametrize("solver", ["auto", "adam"])
def test_fit_gives_the_same_model_in_any_of_the_callers_modes(solver):
    x, y = problem(30_000, 30, 3)
    weights = []
    for mode in (nullcontext(), torch.no_grad(), torch.inference_mode(), torch.autocast("cpu")):
        with mode:
            options = {"max_epochs": 2} if solver == "adam" else {}
            weights.append(
                torchlogit.fit(torch.tensor(x).float(), y, solver=solver, **options).weight
            )
    assert all(torch.equal(each, weights[0]) for each in weights)


def test_start_up_loads_only_what_is_needed():
    table = mixed_table()
    table.write_csv("rows.csv")
    torchlogit.fit(table, target="bought").save("model.safetensors")
    fit = """if True:
        import contextlib, sys, torchlogit.cli
        with contextlib.suppress(SystemExit):
            torchlogit.cli.main(["train", "--help"])
        assert not {"torch", "numpy"} & sys.modules.keys()
        torchlogit.fit([[0.], [1], [2]], [0, 1, 0]).predict([[1.]])
        assert not {"polars", "lightning", "torch._dynamo", "numba"} & sys.modules.keys()
        """
    predict = """if True:
        import sys, torchlogit.cli
        assert torchlogit.cli.main(["predict", "model.safetensors", "rows.csv"]) == 0
        assert not {"lightning", "scipy", "matplotlib"} & sys.modules.keys()
        """
    for code in (fit, predict):
        subprocess.run([sys.executable, "-c", code], check=True, stdout=subprocess.DEVNULL)


def test_the_typed_keywords_are_the_options():
    for keywords, options in ((FitKeywords, Options), (ReadKeywords, ReadOptions)):
        assert keywords.__annotations__.keys() - {"config"} == {
            each.name for each in fields(options)
        }
