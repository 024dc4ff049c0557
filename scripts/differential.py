"""Fit seeded awkward problems, and hold each answer to a float64 Newton solver that shares no code.

python scripts/differential.py --problems 500 [--seed 0]
"""

import argparse
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from operator import itemgetter

import numpy as np
import torch
from scipy import sparse

import torchlogit

PROMISE = 1e-6
SEARCH_AGREEMENT = 0.5  # standard errors of a held-out loss; candidates are solved only roughly
Random = np.random.Generator


def correlated(random: Random, rows: int, width: int) -> np.ndarray:
    mixing = random.standard_normal((width, width)) * np.arange(1, width + 1)[:, None] ** -1.0
    return random.standard_normal((rows, width)) @ mixing + random.standard_normal(width)


def rare_levels(random: Random, rows: int, width: int) -> np.ndarray:
    """Two categories as indicators, so the columns are collinear and most are rare."""
    levels = max(2, width // 2)
    shares = 1 / np.arange(1, levels + 1) ** 2
    picks = random.choice(levels, (2, rows), p=shares / shares.sum())
    return np.hstack(np.eye(levels)[picks])


def heavy_counts(random: Random, rows: int, width: int) -> np.ndarray:
    """Word counts as they come: documents of very different lengths."""
    lengths = random.lognormal(2, 1.5, (rows, 1))
    return random.poisson(lengths / np.arange(1, width + 1)).astype(float)


def awkward_units(random: Random, rows: int, width: int) -> np.ndarray:
    x = random.standard_normal((rows, width))
    x[:, 0] += 10.0 ** random.integers(1, 5)
    x[:, -1] = np.exp(3 * x[:, -1])
    return x * 10.0 ** random.integers(-4, 5, width)


def nearly_duplicate(random: Random, rows: int, width: int) -> np.ndarray:
    x = random.standard_normal((rows, width))
    x[:, 1] = x[:, 0] + 1e-4 * x[:, 1]
    x[:, -1] = 7.3
    return x


def far_outliers(random: Random, rows: int, width: int) -> np.ndarray:
    x = random.standard_normal((rows, width))
    x[random.integers(rows, size=3), random.integers(width, size=3)] = 10.0 ** random.integers(
        3, 10
    )
    return x


def mostly_empty(random: Random, rows: int, width: int) -> np.ndarray:
    used = random.random(width) < 0.3
    used[0] = True
    return random.random((rows, width)) * (random.random((rows, width)) < 0.1) * used


def years(random: Random, rows: int, width: int) -> np.ndarray:
    """A column far from zero, but for one row where it was left blank."""
    x = random.standard_normal((rows, width))
    x[:, 0] = random.integers(2018, 2024, rows)
    x[random.integers(rows), 0] = 0
    return x


def rare_pixels(random: Random, rows: int, width: int) -> np.ndarray:
    """Some columns are lit in only a few rows, and so are huge there once standardised."""
    lit = random.random((rows, width)) < np.geomspace(2 / rows, 1, width)
    return lit * np.abs(correlated(random, rows, width))


def huge_rows(random: Random, rows: int, width: int) -> np.ndarray:
    """As a transformer's first tokens are."""
    x = correlated(random, rows, width)
    x[::50] = 20 * (x[::50] + 10 * (np.arange(width) < 2))
    return x


def wide_twins(random: Random, rows: int, width: int) -> np.ndarray:
    """Too many columns for a Hessian. A few are large, and come in pairs that hardly differ."""
    rows, width = min(rows, 1000), 7000
    x = (random.random((rows, width)) < 0.004) * random.random((rows, width)) / 30
    x[np.arange(width) % rows, np.arange(width)] = 0.01  # so that none is empty
    x[:, 0:8:2] = 10.0 ** random.integers(2, 5) * random.standard_normal((rows, 4))
    x[:, 1:8:2] = x[:, 0:8:2] + 0.03 * random.standard_normal((rows, 4))
    return x


KINDS: list[Callable[[Random, int, int], np.ndarray]] = [
    *(correlated, rare_levels, heavy_counts, awkward_units),
    *(nearly_duplicate, far_outliers, mostly_empty),
    *(years, rare_pixels, huge_rows, wide_twins),
]
#: Rows, features and classes: small, wide, tall enough for float32 and a sample, and many classes.
SHAPES = [(300, 10, 2), (500, 20, 4), (60, 150, 2), (50, 80, 5), (4000, 80, 2), (3000, 15, 20)]
SHAPES += [(120_000, 20, 2), (60_000, 14, 3), (12_000, 200, 2), (9000, 60, 5)]


@dataclass
class Case:
    x: np.ndarray
    y: np.ndarray
    weights: np.ndarray
    weight_decay: float
    intercept: bool
    as_sparse: bool
    standardize: bool = False
    l1: float = 0.0
    offset: np.ndarray | None = None
    searched: bool = False  # whether the weight decay is chosen, and not given
    notes: list[str] = field(default_factory=list)

    def fit(self) -> torchlogit.Classifier:
        return torchlogit.fit(
            sparse.csr_array(self.x) if self.as_sparse else self.x,
            self.y,
            sample_weight=None if (self.weights == 1).all() else self.weights,
            offset=self.offset,
            weight_decay="auto" if self.searched else self.weight_decay,
            l1=self.l1,
            intercept=self.intercept,
            standardize=self.standardize,
        )


def make_case(seed: int, shapes: list[tuple[int, int, int]] = SHAPES) -> Case:
    random = np.random.default_rng(seed)
    kind, (rows, width, classes) = KINDS[seed % len(KINDS)], shapes[random.integers(len(shapes))]
    x = kind(random, rows, width).astype(random.choice(["float32", "float64"], p=[0.7, 0.3]))
    classes = 2 if kind is wide_twins else classes
    signal = random.choice([1, 4, 40])
    logits = signal * true_features(x, kind) @ random.standard_normal((x.shape[1], classes))
    y = (logits / width**0.5 + random.gumbel(size=logits.shape)).argmax(1)
    y[: 5 * classes] = np.arange(5 * classes) % classes  # enough of each for five folds
    thin = kind in (rare_levels, heavy_counts, mostly_empty) and random.random() < 0.7
    case = Case(
        x=x,
        y=y,
        weights=np.ones(len(x)),
        weight_decay=10.0 ** random.choice([-9, -7, -5, -3, -1]),
        intercept=random.random() < 0.85,
        as_sparse=thin or kind is wide_twins,
        notes=[kind.__name__, f"{len(x)} x {x.shape[1]} x {classes}", str(x.dtype), f"{signal=!s}"],
    )
    case.standardize = not case.as_sparse and random.random() < 0.4
    complicate(case, random, narrow=kind is not wide_twins)
    case.notes.append(f"decay {case.weight_decay:g}")
    case.notes += [
        name for name in ("intercept", "as_sparse", "standardize") if getattr(case, name)
    ]
    return case


def true_features(x: np.ndarray, kind: Callable[[Random, int, int], np.ndarray]) -> np.ndarray:
    """Return what labels depend on: each column on its ordinary scale, or a slight difference."""
    spread = np.median(np.abs(x - np.median(x, 0)), 0) + (x.std(0) < 3)
    found = (x - np.median(x, 0)) / np.maximum(spread, 1e-3 * x.std(0).clip(max=1e3) + 1e-30)
    if kind is nearly_duplicate:
        found[:, 1] = (x[:, 1].astype(float) - x[:, 0]) * 1e4
    if kind is wide_twins:
        found[:, 1:8:2] = (x[:, 1:8:2].astype(float) - x[:, 0:8:2]) * 100
    return found


def complicate(case: Case, random: Random, *, narrow: bool) -> None:
    """Perhaps add weights, an offset, an order, and a lasso or a search."""
    rows, chance = len(case.y), random.random(4)
    if chance[0] < 0.2:
        case.weights = 10 ** random.uniform(-6, 6, rows)
        case.notes.append("spread weights")
    elif chance[0] < 0.35:
        case.weights = np.where(case.y == 0, 10.0 ** random.integers(-10, -3), 1.0)
        case.notes.append("a light class")
    if chance[1] < 0.3 and case.y.max() == 1:
        centre, spread = random.choice([0, 8, -20]), random.choice([1, 30])
        case.offset = random.normal(centre, spread, rows)
        case.notes.append(f"offset {centre} +- {spread}")
    if chance[2] < 0.3:
        order = case.y.argsort(kind="stable")
        case.x, case.y, case.weights = case.x[order], case.y[order], case.weights[order]
        case.notes.append("sorted")
    if chance[3] < 0.15 and narrow:
        case.l1 = 10.0 ** random.integers(-4, -1)
        case.weight_decay *= random.random() < 0.3
        case.notes.append(f"l1 {case.l1:g}")
    elif chance[3] > 0.88 and narrow:
        case.searched = True
        case.notes.append("searched")


def gap(case: Case, fitted: torchlogit.Classifier) -> float:
    """Return how much further, relatively, Newton steps in float64 lower the objective."""
    x, y = torch.tensor(case.x, dtype=torch.float64), torch.tensor(case.y)
    weights = torch.tensor(case.weights / case.weights.sum())
    varying = x.amin(0) < x.amax(0)
    scaled = (varying if case.intercept else x.any(0)) & case.standardize
    deviation = (weights @ (x - weights @ x * case.intercept).square()).sqrt().where(scaled, 1)
    centre = x.median(0).values * case.intercept
    x, weight = (x - centre) / deviation, fitted.weight * deviation
    unreachable = 0.0  # the part of the penalty that no row feels
    if x.shape[1] > 2 * len(x) and not case.l1:  # the optimum is a combination of the rows
        basis = torch.linalg.qr(x.T).Q
        unreachable = (
            fitted.weight_decay / 2 * float((weight - weight @ basis @ basis.T).square().sum())
        )
        x, weight = x @ basis, weight @ basis
    reference = Reference(
        x=torch.cat([x, x.new_full((len(x), 1), float(case.intercept))], 1),
        truth=torch.nn.functional.one_hot(y).bool(),
        weights=weights,
        offset=torch.zeros(len(x), 1)
        if case.offset is None
        else torch.tensor(case.offset)[:, None],
        l2=torch.tensor([fitted.weight_decay] * x.shape[1] + [0], dtype=torch.float64),
        l1=torch.tensor([case.l1] * x.shape[1] + [0], dtype=torch.float64),
    )
    theta = torch.cat([weight, (fitted.bias + fitted.weight @ centre)[:, None]], 1)
    first = best = reference.value(theta)
    for _ in range(40):
        theta, previous = min(reference.moves(theta), key=reference.value), best
        best = reference.value(theta)
        if previous - best <= 1e-15 * best:
            break
    return (first + unreachable) / best - 1


@dataclass
class Reference:
    """Newton's method on the whole Hessian. Under l1 it keeps to one orthant in each step."""

    x: torch.Tensor
    truth: torch.Tensor
    weights: torch.Tensor
    offset: torch.Tensor
    l2: torch.Tensor
    l1: torch.Tensor

    def odds(self, theta: torch.Tensor) -> torch.Tensor:
        """Return the log odds of each class against the true one."""
        logits = torch.nn.functional.pad(self.x @ theta.T + self.offset, (int(len(theta) == 1), 0))
        return logits - logits[self.truth][:, None]

    def value(self, theta: torch.Tensor) -> float:
        others = self.odds(theta).masked_fill(self.truth, -torch.inf).logsumexp(1)
        loss = self.weights @ others.logaddexp(torch.zeros_like(others))
        return float(loss + (self.l2 * theta**2 / 2 + self.l1 * theta.abs()).sum())

    def moves(self, theta: torch.Tensor) -> list[torch.Tensor]:
        x, weights, outputs = self.x, self.weights[:, None], len(theta)
        p = self.odds(theta).softmax(1)
        rest = p @ (1 - torch.eye(p.shape[1], dtype=p.dtype))  # 1 - p, with its digits
        residual = (torch.where(self.truth, -rest, p) * weights)[:, -outputs:]
        spread = (p[:, -outputs:, None] * (x * weights.sqrt())[:, None]).flatten(1)
        hessian = -(spread.T @ spread).view(outputs, -1, outputs, x.shape[1])
        for at, variance in enumerate((p * rest * weights).T[-outputs:]):
            hessian[at, :, at] = x.T @ (x * variance[:, None]) + torch.diag(self.l2)
        hessian = hessian.flatten(0, 1).flatten(1)
        hessian += torch.diag(1e-13 * hessian.diagonal() + 1e-100)

        gradient = residual.T @ x + self.l2 * theta
        signs = theta.sign().where(theta != 0, -gradient.sign() * (gradient.abs() > self.l1))
        free = ((signs != 0) | (self.l1 == 0)).flatten()
        scale = hessian.diagonal().rsqrt() * free
        scaled = hessian * scale * scale[:, None] + torch.diag(~free)
        step = scale * torch.linalg.solve(scaled, scale * (gradient + self.l1 * signs).flatten())
        moves = (theta - length * step.view_as(theta) for length in (0, 1e-4, 0.01, 0.2, 1, 4))
        return [move.where((move * signs > 0) | (self.l1 == 0), 0) for move in moves]


def search_disagreement(case: Case, fitted: torchlogit.Classifier) -> float:
    """Compare the best held-out loss with that on centred float64 rows, in its standard errors."""
    x = case.x.astype(float)
    plain = replace(case, x=x - np.median(x, 0) * (case.intercept and not case.as_sparse)).fit()
    ours, theirs = (min(each.path, key=itemgetter("val_loss")) for each in (fitted, plain))
    return abs(ours["val_loss"] - theirs["val_loss"]) / theirs["val_loss_se"]


def verdict(case: Case, fitted: torchlogit.Classifier) -> tuple[float, str]:
    """Return the gap, and what is wrong with the fit if anything is."""
    found = gap(case, fitted)
    if not found <= PROMISE:
        return found, f"gap {found:.1e}"
    if case.searched and not (off := search_disagreement(case, fitted)) <= SEARCH_AGREEMENT:
        return found, f"the search is off by {off:.2g} standard errors"
    return found, ""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--problems", type=int, default=500)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    gaps, failures, slowest = [0.0], 0, (0.0, -1)
    for seed in range(arguments.seed, arguments.seed + arguments.problems):
        case, started = make_case(seed), time.perf_counter()
        try:
            fitted = case.fit()
            slowest = max(slowest, (time.perf_counter() - started, seed))
            found, fault = verdict(case, fitted)
            gaps.append(found)
        except torchlogit.ConvergenceError as error:
            fault = str(error)[:40]
        if fault:
            failures += 1
            print(f"seed {seed}: {fault}; {', '.join(case.notes)}", flush=True)
    print(f"{arguments.problems} problems, {failures} failed; the largest gap is {max(gaps):.1e}")
    print(f"the slowest fit took {slowest[0]:.1f} s, at seed {slowest[1]}")
    raise SystemExit(bool(failures))


if __name__ == "__main__":
    main()
