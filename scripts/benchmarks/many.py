"""Many fits in one call, against scikit-learn in a loop, at equal objective."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
from scipy import special
from sklearn import metrics
from sklearn.linear_model import LogisticRegression

import torchlogit
from benchmarks import real_data
from benchmarks.timing import Result, best_time, peer_time

_GAP = 1e-6
_SOLVERS = ("lbfgs", "newton-cg", "newton-cholesky")
_TOLERANCES = [10 ** (-half / 2) for half in range(4, 21)]
_TRIAL_FITS = 10  # on which the peer's solver and tolerance are chosen
_SLOWEST_TRIAL = 5  # seconds, past which a solver is not tried at a tighter tolerance


@dataclass(frozen=True)
class Many:
    x: np.ndarray
    y: np.ndarray
    weight_decay: float
    weights: np.ndarray | None = None

    def problem(self, index: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        x, y = self.x if self.x.ndim == 2 else self.x[index], self.y[index]
        return x, y, np.ones(len(y)) if self.weights is None else self.weights[index]

    def objective(self, index: int, weight: np.ndarray, bias: np.ndarray) -> float:
        (x, y, weights), weight = self.problem(index), np.asarray(weight, np.float64)
        z = x.astype(np.float64) @ weight.T + np.asarray(bias)
        z = np.hstack([np.zeros_like(z), z]) if z.shape[1] == 1 else z
        losses = -special.log_softmax(z, axis=1)[np.arange(len(y)), y]
        return np.average(losses, weights=weights) + self.weight_decay / 2 * (weight**2).sum()

    def ours(self) -> object:
        options = {"weight_decay": self.weight_decay, "sample_weight": self.weights}
        return torchlogit.fit_many(self.x, self.y, standardize=False, **options)

    def theirs(self, solver: str, tolerance: float, fits: int) -> list[LogisticRegression]:
        models = []
        for x, y, weights in map(self.problem, range(fits)):
            c = 1 / (self.weight_decay * weights.sum())
            model = LogisticRegression(C=c, solver=solver, tol=tolerance, max_iter=10_000)
            models.append(model.fit(x, y, None if self.weights is None else weights))
        return models


def race(work: str, many: Many) -> Result:
    """The peer is the fastest solver, at the loosest tolerance that counts on the first fits."""
    ours, models = best_time(many.ours)
    optima = [many.objective(i, models[i].weight, models[i].bias) for i in range(_TRIAL_FITS)]
    trials = []
    for solver in _SOLVERS:
        for tolerance in _TOLERANCES:
            trial = partial(many.theirs, solver, tolerance, _TRIAL_FITS)
            seconds, found = best_time(trial, 1)
            values = [
                many.objective(i, each.coef_, each.intercept_) for i, each in enumerate(found)
            ]
            gaps = np.array(values) / optima - 1
            assert gaps.min() > -_GAP, "torchlogit stopped short"
            if gaps.max() <= _GAP:
                trials.append((peer_time(trial, 2), solver, tolerance))
            if gaps.max() <= _GAP or seconds > _SLOWEST_TRIAL:
                break
    _, solver, tolerance = min(trials)
    theirs = peer_time(partial(many.theirs, solver, tolerance, len(many.y)), 3)
    return Result(work, ours, f"{solver} in a loop", theirs)


def episode_problems() -> Many:
    data, random = real_data.workload("meanings"), np.random.default_rng(0)
    members = [rows for c in range(data.classes) if len(rows := np.flatnonzero(data.y == c)) >= 5]
    ways = (random.choice(len(members), 5, replace=False) for _ in range(600))
    rows = np.array([[random.choice(members[c], 5, replace=False) for c in each] for each in ways])
    return Many(data.x[rows.reshape(600, 25)], np.tile(np.arange(5).repeat(5), (600, 1)), 1 / 25)


def bootstrap_problems() -> Many:
    data, random = real_data.workload("spambase"), np.random.default_rng(0)
    rows = len(data.y)
    weights = random.multinomial(rows, np.full(rows, 1 / rows), 200).astype(float)
    return Many(data.x, np.tile(data.y, (200, 1)), data.weight_decay, weights)


def permutation_problems() -> Many:
    data, random = real_data.workload("voices"), np.random.default_rng(0)
    return Many(data.x, random.permuted(np.tile(data.y, (200, 1)), axis=1), data.weight_decay)


def evaluation() -> Result:
    many = episode_problems()
    ours, theirs = many.ours(), many.theirs("newton-cg", 1e-4, len(many.y))

    def by_hand() -> None:
        for model, x, y in zip(theirs, many.x, many.y, strict=True):
            p = model.predict_proba(x)
            metrics.accuracy_score(y, p.argmax(1))
            metrics.log_loss(y, p)

    two = partial(ours.evaluate, many.x, many.y, metrics=["accuracy", "log_loss"])
    every = best_time(partial(ours.evaluate, many.x, many.y))[0]
    work = f"`evaluate` of those episodes, with two metrics; all take {every:.2g} s"
    return Result(work, best_time(two)[0], "scikit-learn in a loop", peer_time(by_hand))


def low_shot() -> Result:
    """The peer stops at its default tolerance."""
    data, shots, draws = real_data.workload("meanings"), [1, 2, 4, 8, 16], 10
    (x, test_x), (y, test_y) = (np.split(each, [15_000]) for each in (data.x, data.y))
    members, random = [np.flatnonzero(y == c) for c in np.unique(y)], np.random.default_rng(0)

    def by_hand() -> None:
        for size in np.repeat(shots, draws):
            rows = np.concatenate([random.permutation(each)[:size] for each in members])
            LogisticRegression().fit(x[rows], y[rows]).score(test_x, test_y)

    ours = best_time(partial(torchlogit.few_shot, x, y, shots, test=(test_x, test_y)))[0]
    work = "a low-shot curve of `meanings`: 1 to 16 shots of 45 classes, 5,000 test rows"
    return Result(work, ours, "lbfgs in a loop", peer_time(by_hand))


#: By name: the timing, and the ratio aimed for.
ALL: dict[str, tuple[Callable[[], Result], float]] = {
    "episodes": (
        lambda: race("600 five-way five-shot episodes of meanings", episode_problems()),
        20,
    ),
    "bootstrap": (lambda: race("200 bootstrap weightings of spambase", bootstrap_problems()), 5),
    "permutations": (lambda: race("200 label permutations of voices", permutation_problems()), 10),
    "evaluation": (evaluation, 2),
    "low_shot": (low_shot, 2),
}
