"""A fit ends within its tolerance or raises, wherever it starts, and can show how far it is."""

import re
import runpy

import numpy as np
import pytest
import torch
from pytest import approx
from scipy import sparse, special
from support import ROOT, objective, plain_fit, problem

import torchlogit
from torchlogit.core.objective.penalty import Strengths
from torchlogit.core.objective.precision import StoppingRule
from torchlogit.core.solvers.duality import duality_gap
from torchlogit.core.solvers.solver import Solver
from torchlogit.core.solvers.starts import solver_for
from torchlogit.core.solvers.stopping import Status, decide
from torchlogit.data.labels.loading import load_training
from torchlogit.fitting.path import Path as PenaltyPath
from torchlogit.fitting.preparation import chosen_family, prepare
from torchlogit.options.groups import Options

DIFFERENTIAL = runpy.run_path(str(ROOT / "scripts" / "differential.py"))
Case, gap_of = DIFFERENTIAL["Case"], DIFFERENTIAL["gap"]


def problem_of(x, y, **keywords):
    options = Options(**{"standardize": False, **keywords})
    data = load_training(x, y, options)
    return prepare(data, chosen_family(data, options), options, torch.device("cpu")).problem


@pytest.mark.parametrize("seed", range(24))
def test_a_proved_gap_is_never_below_the_true_distance(seed):
    random = np.random.default_rng(seed)
    classes, l1 = (2, 4)[seed % 2], (0, 0, 0.01)[seed % 3]
    x, y = problem(300, 6, classes, seed, signal=3)
    x = x + random.normal(0, 3, 6)
    decay = (0, 1e-9, 1e-3, 0.1)[seed // 6]
    weights = np.where(y == 0, 10 ** random.uniform(-6, 0), 1)
    fitted = plain_fit(x, y, weight_decay=decay, l1=l1, sample_weight=weights)
    made = problem_of(x, y, l1=l1, sample_weight=weights)
    function, best = made.objective(Strengths(decay, l1)), made.theta(fitted.weight, fitted.bias)
    lowest = objective(x, y, fitted.weight, fitted.bias, decay, l1, weights)
    bounds = []
    for size in (1, 1e-2, 1e-4):
        noise = size * torch.from_numpy(random.normal(size=best.shape)) * (best != 0)
        theta = best + (noise if l1 else function.family.centre(noise))
        reached = objective(x, y, *made.coefficients(theta), decay, l1, weights)
        for wanted in (np.inf, 1e-3):  # by the penalty alone, and with the Hessian's help
            point = function.evaluate(theta)
            bounds.append(duality_gap(function, point, StoppingRule(wanted, 1), 1e-12, False))
            assert bounds[-1] >= 1 - lowest / reached - 1e-13
    assert min(bounds) < 0.1


def test_an_estimate_alone_never_ends_a_fit_that_makes_a_promise():
    promise, near = StoppingRule.of("promise"), Status(1e-9, 0, 5, torch.float32, False, False)
    stalled = near._replace(idle=10)
    assert decide(promise, near, lambda exhausted: 1e-7) == "done"
    assert decide(promise, near, lambda exhausted: 1e-5) == "go on"
    assert decide(promise, stalled, lambda exhausted: 1e-5) == "needs float64"
    assert decide(promise, stalled._replace(dtype=torch.float64), lambda _: 1e-5) == "failed"


@pytest.mark.parametrize("fit_many", [False, True])
def test_a_class_with_little_weight_has_its_best_bias(fit_many):
    x, y = problem(3000 if fit_many else 120_000, 6, 4, seed=1)
    x, weights = x.astype("f4"), np.where(y == 0, 1e-9, 1.0)
    if fit_many:
        fitted = torchlogit.fit_many(x, y, sample_weight=weights[None])[0]
    else:
        fitted = torchlogit.fit(x, y, sample_weight=weights)
    case = Case(x, y, weights, fitted.weight_decay, True, False, standardize=True)
    assert gap_of(case, fitted) <= 1e-6


@pytest.mark.parametrize("seed", range(3))
def test_wide_sparse_rows_with_nearly_duplicate_columns_reach_the_optimum(seed):
    random = np.random.default_rng(seed)
    x = DIFFERENTIAL["wide_twins"](random, 400, 0)
    y = (30 * (x[:, 1] - x[:, 0]) + random.logistic(size=400) > 0).astype(int)
    case = Case(x, y, np.ones(400), 1 / 400, True, True)
    assert gap_of(case, case.fit()) <= 1e-6


@pytest.mark.parametrize("size", [1e20, 1e24, 1e30, 9.97e36])
@pytest.mark.parametrize("decay", [1e-3, 1e-15])
def test_one_enormous_cell_gives_the_optimum_or_an_error(size, decay):
    x, y = problem(500, 5, signal=3)
    x[:, 4] = x[:, 3]
    others = plain_fit(x[1:], y[1:], weight_decay=decay * 500 / 499)
    x[0, 0], y[0] = size, others.weight[0, 0] > 0  # so that this row costs nothing
    try:
        fitted = plain_fit(x, y, weight_decay=decay)
    except torchlogit.ConvergenceError:
        assert size > 1e25
    else:
        assert fitted.weight[0, :3].tolist() == approx(others.weight[0, :3].tolist(), abs=1e-5)


def test_a_large_fit_with_an_offset_that_is_not_centred_only_moves_its_bias():
    random = np.random.default_rng(0)
    x, y = random.normal(size=(700_000, 3)).astype("f4"), random.random(700_000) < 0.05
    offset = random.normal(size=len(x))
    centred, moved = (torchlogit.fit(x, y, offset=offset + shift) for shift in (0, 8))
    assert moved.bias.item() == approx(centred.bias.item() - 8, abs=1e-3)


@pytest.mark.parametrize("seed", range(3, 7))
def test_a_lasso_with_a_wide_offset_meets_its_conditions(seed):
    random = np.random.default_rng(seed)
    x = random.normal(size=(40, 100))
    y, offset = (x[:, 0] + random.logistic(size=40) > 0) * 1, 30 * random.normal(size=40)
    fitted = torchlogit.fit(x, y, offset=offset, l1=0.01)
    residual = special.expit(x @ fitted.weight.numpy()[0] + fitted.bias.item() + offset) - y
    assert np.abs(x.T @ residual / 40 / x.std(0)).max() == approx(0.01, rel=1e-5)


@pytest.mark.parametrize(("rows", "width", "dtype"), [(20_000, 2, "f8"), (70_000, 30, "f4")])
def test_a_search_does_not_depend_on_where_a_column_has_its_zero(rows, width, dtype):
    random = np.random.default_rng(0)
    x = DIFFERENTIAL["years"](random, rows, width).astype(dtype)
    x[:, 1] += 5000
    y = (0.7 * (x[:, 0] - 2020.5).clip(-3) + random.logistic(size=rows) > 0) * 1
    centre = np.median(x, 0).round()
    given, centred = (torchlogit.fit(each, y, weight_decay="auto") for each in (x, x - centre))
    assert given.weight_decay == approx(centred.weight_decay, rel=0.05)
    losses = [[line["val_loss"] for line in each.path] for each in (given, centred)]
    assert losses[0] == approx(losses[1], rel=1e-3)


def test_a_search_follows_a_direction_that_only_a_weak_penalty_lets_in():
    random = np.random.default_rng(0)
    x = DIFFERENTIAL["nearly_duplicate"](random, 8000, 5)
    y = ((x[:, 1] - x[:, 0]) * 3e4 + random.logistic(size=len(x)) > 0) * 1
    train, held, decays = (x[:6000], y[:6000]), (x[6000:], y[6000:]), [1e-6, 1e-9, 1e-11, 1e-13]
    path = torchlogit.fit(*train, weight_decay=decays, validation=held).path
    exact = [torchlogit.fit(*train, weight_decay=d).evaluate(*held)["log_loss"] for d in decays]
    assert [line["val_loss"] for line in path] == approx(exact, rel=2e-3)


def test_a_guess_that_is_worse_than_no_features_is_dropped():
    made, strengths = problem_of(*problem()), Strengths(0.01)
    best = solver_for(made, strengths).run()
    assert solver_for(made, strengths, [-best, best, best / 2]).theta.equal(best)
    assert solver_for(made, strengths, [-best]).theta.equal(made.start())


@pytest.mark.parametrize("l1", [0, 1e-3])
@pytest.mark.parametrize("store", [np.asarray, sparse.csr_array])
def test_a_solver_resumed_at_any_step_takes_the_same_steps(l1, store):
    random = np.random.default_rng(0)
    x = DIFFERENTIAL["rare_pixels"](random, 4000, 60).astype("f4")
    y = (x @ random.normal(size=(60, 12)) + random.gumbel(size=(4000, 12))).argmax(1)
    made = problem_of(store(x), y, l1=l1, standardize=True)

    def new_solver():
        return Solver(
            made.objective(Strengths(1 / 4000, l1)), made.start(), StoppingRule.of("promise")
        )

    whole, relay = new_solver(), new_solver()
    whole.run()
    while not relay.converged:
        relay.step()
        torch.save(relay.state_dict(), "state")
        relay = new_solver()
        relay.load_state_dict(torch.load("state", weights_only=True))
    assert relay.theta.equal(whole.theta) and relay.losses == whole.losses


@pytest.mark.parametrize("options", [{"weight_decay": 1e-4}, {"l1": 1e-3}], ids=["l2", "l1"])
@pytest.mark.parametrize("shape", [(300, 10, 2), (20_000, 40, 5)])
def test_a_looser_tolerance_ends_sooner_and_each_is_kept(shape, options):
    x, y = problem(*shape, signal=4)
    x = (x + 2 * x[:, :1]).astype("f4")
    case = Case(x, y, np.ones(len(y)), 0, True, False, l1=options.get("l1", 0))
    tolerances = (1e-1, 1e-6, 1e-11)
    fits = [plain_fit(x, y, tolerance=tolerance, **options) for tolerance in tolerances]
    assert all(
        gap_of(case, fit) <= tolerance for fit, tolerance in zip(fits, tolerances, strict=True)
    )
    assert len(fits[0].history) < len(fits[1].history) <= len(fits[2].history)


def test_many_fits_keep_their_tolerance():
    x, y = problem(200, 8, 3, signal=4)
    case = Case(x, y, np.ones(200), 0, True, False, standardize=True)
    loose, tight = (
        gap_of(case, torchlogit.fit_many(x[None], y, tolerance=each)[0]) for each in (0.5, 1e-12)
    )
    assert tight <= 1e-12 < 1e-8 < loose <= 0.5


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"tolerance": 0}, "tolerance must be a number between 1e-12 and 1"),
        ({"tolerance": 1e-3, "solver": "adam"}, "make no promise"),
    ],
)
def test_a_tolerance_that_cannot_be_kept_is_refused(options, cause):
    with pytest.raises(torchlogit.ConfigError, match=cause):
        torchlogit.fit(*problem(), **options)


def probe(x, y, **options):
    batches = [(torch.from_numpy(x), torch.from_numpy(y))]
    return torchlogit.probe(lambda x: x, batches, batches, **options)


@pytest.mark.parametrize(
    ("run", "options", "lines"),
    [
        (torchlogit.fit, {}, [r"Fit: epoch \d+, distance left about \de-\d\d"]),
        (torchlogit.fit, {"weight_decay": "auto"}, [r"Fit: epoch \d+, distance left"]),
        (torchlogit.fit, {"solver": "sgd", "max_epochs": 2}, ["Fit: epoch 2 of 2"]),
        (torchlogit.cross_validate, {"folds": 2}, ["Fold 1 of 2, Fit: epoch", "Fold 2 of 2"]),
        (probe, {}, ["Features: batch 1 of 1", "Probe 1 of 1, .*distance left"]),
    ],
)
def test_progress_is_shown_on_standard_error_only_if_asked_for(capsys, run, options, lines):
    x, y = problem()
    run(x, y, **options)
    assert capsys.readouterr() == ("", "")
    run(x, y, progress=True, **options)
    printed = capsys.readouterr()
    left = [line.rpartition("\r")[2] for line in printed.err.split("\n")[:-1]]
    assert not printed.out
    assert all(re.search(pattern, line) for pattern, line in zip(lines, left, strict=True))


def test_a_fit_that_fails_ends_its_bar(capsys):
    with pytest.raises(torchlogit.ConvergenceError):
        torchlogit.fit(*problem(), max_epochs=1, progress=True)
    assert capsys.readouterr().err.endswith("\n")
    torchlogit.fit(*problem())
    assert not capsys.readouterr().err


def searched(x, y, **options):
    validation = (x[-2000:], y[-2000:])
    return torchlogit.fit(x[:-2000], y[:-2000], validation=validation, standardize=False, **options)


@pytest.mark.parametrize("store", [np.asarray, sparse.csr_array])
def test_a_searchs_losses_are_those_of_exact_fits_and_closest_near_the_best(store):
    x, y = problem(3500, 300, 4, signal=3)
    x = store((x * (x > 0.5)).astype("f4"))
    path = searched(x, y, weight_decay="auto").path
    best = min(line["val_loss"] for line in path)
    for line in path:
        exact = searched(x, y, weight_decay=line["weight_decay"]).history[-1]["val_loss"]
        assert line["val_loss"] == approx(exact, rel=2e-3 if exact < 1.03 * best else 2e-2)
    assert len(path) > 3


def test_a_folds_own_held_out_rows_never_reach_its_solution(monkeypatch):
    x, y = problem(3000, 200, signal=3)
    paths, fits_of = [], PenaltyPath.fits_of
    monkeypatch.setattr(PenaltyPath, "fits_of", lambda *a: paths.append(a[0]) or fits_of(*a))
    torchlogit.fit(x, y, weight_decay=[1e-1, 1e-2, 1e-3])
    held = paths[0].folds[2].held.active
    torchlogit.fit(np.where(held[:, None], -x, x), y, weight_decay=[1e-1, 1e-2, 1e-3])
    before, after = (path.solutions[1e-3] for path in paths)
    torch.testing.assert_close(after[2], before[2], atol=1e-12, rtol=0)
    assert not after[1].allclose(before[1], atol=1e-2)
