"""Fit seeded awkward problems, and hold each answer to a float64 Newton solver that shares no code.

python scripts/differential.py --problems 400 [--seed 0]
"""

import argparse
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import torch
from scipy import sparse

import torchlogit

PROMISE = 1e-6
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


KINDS: list[Callable[[Random, int, int], np.ndarray]] = [
    *(correlated, rare_levels, heavy_counts, awkward_units),
    *(nearly_duplicate, far_outliers, mostly_empty),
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
    notes: list[str] = field(default_factory=list)

    def fit(self) -> torchlogit.Classifier:
        return torchlogit.fit(
            sparse.csr_array(self.x) if self.as_sparse else self.x,
            self.y,
            sample_weight=None if (self.weights == 1).all() else self.weights,
            weight_decay=self.weight_decay,
            intercept=self.intercept,
            standardize=False,
        )


def make_case(seed: int, shapes: list[tuple[int, int, int]] = SHAPES) -> Case:
    random = np.random.default_rng(seed)
    kind, (rows, width, classes) = KINDS[seed % len(KINDS)], shapes[random.integers(len(shapes))]
    x = kind(random, rows, width).astype(random.choice(["float32", "float64"], p=[0.7, 0.3]))
    spread = np.median(np.abs(x - np.median(x, 0)), 0) + (x.std(0) < 3)
    signal = random.choice([1, 4, 40])
    logits = (x - np.median(x, 0)) / np.maximum(spread, 1e-3 * x.std(0).clip(max=1e3) + 1e-30)
    if kind is nearly_duplicate:  # so that the slight difference matters
        logits[:, 1] = (x[:, 1].astype(float) - x[:, 0]) * 1e4
    logits = signal * logits @ random.standard_normal((x.shape[1], classes)) / width**0.5
    y = (logits + random.gumbel(size=logits.shape)).argmax(1)
    y[:classes] = range(classes)
    case = Case(
        x=x,
        y=y,
        weights=np.ones(rows),
        weight_decay=10.0 ** random.choice([-9, -7, -5, -3, -1]),
        intercept=random.random() < 0.85,
        as_sparse=kind in (rare_levels, heavy_counts, mostly_empty) and random.random() < 0.7,
    )
    case.notes = [kind.__name__, f"{rows} x {width} x {classes}", str(x.dtype), f"signal {signal}"]
    if random.random() < 0.25:
        case.weights = 10 ** random.uniform(-6, 6, rows)
        case.notes.append("spread weights")
    if random.random() < 0.3:
        order = y.argsort(kind="stable")
        case.x, case.y = x[order], y[order]
        case.notes.append("sorted")
    case.notes += [f"decay {case.weight_decay:g}", f"{case.intercept=}", f"{case.as_sparse=}"]
    return case


def gap(case: Case, fitted: torchlogit.Classifier) -> float:
    """How much further, relatively, damped Newton steps in float64 lower the objective."""
    x, y = torch.tensor(case.x, dtype=torch.float64), torch.tensor(case.y)
    weights = torch.tensor(case.weights / case.weights.sum())
    centre = x.median(0).values * case.intercept
    x = torch.cat([x - centre, x.new_full((len(x), 1), float(case.intercept))], 1)
    theta = torch.cat([fitted.weight, (fitted.bias + fitted.weight @ centre)[:, None]], 1)
    l2 = torch.full_like(x[0], case.weight_decay)
    l2[-1] = 0
    outputs, truth = len(theta), torch.nn.functional.one_hot(y).bool()

    def odds(theta: torch.Tensor) -> torch.Tensor:
        """Of each class against the true one, as logs."""
        logits = torch.nn.functional.pad(x @ theta.T, (int(outputs == 1), 0))
        return logits - logits[truth][:, None]

    def value(theta: torch.Tensor) -> float:
        others = odds(theta).masked_fill(truth, -torch.inf).logsumexp(1)
        return float(
            weights @ others.logaddexp(0 * others[:1].nan_to_num()) + (l2 * theta**2).sum() / 2
        )

    first = best = value(theta)
    for _ in range(40):
        p = odds(theta).softmax(1)
        rest = p @ (1 - torch.eye(p.shape[1], dtype=p.dtype))  # 1 - p, with its digits
        residual = (torch.where(truth, -rest, p) * weights[:, None])[:, -outputs:]
        spread = (p[:, -outputs:, None] * (x * weights.sqrt()[:, None])[:, None]).flatten(1)
        hessian = -(spread.T @ spread).view(outputs, -1, outputs, x.shape[1])
        for at, variance in enumerate((p * rest * weights[:, None]).T[-outputs:]):
            hessian[at, :, at] = x.T @ (x * variance[:, None]) + torch.diag(l2)
        hessian = hessian.flatten(0, 1).flatten(1)
        hessian += torch.diag(1e-13 * hessian.diagonal() + 1e-100)
        scale = hessian.diagonal().rsqrt()
        gradient = (residual.T @ x + l2 * theta).flatten()
        step = scale * torch.linalg.solve(hessian * scale * scale[:, None], scale * gradient)
        moves = [theta - length * step.view_as(theta) for length in (0, 0.01, 0.2, 1, 4)]
        theta, previous = min(moves, key=value), best
        best = value(theta)
        if previous - best <= 1e-15 * best:
            break
    return first / best - 1


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--problems", type=int, default=400)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    gaps, failures, slowest = [], 0, (0.0, -1)
    for seed in range(arguments.seed, arguments.seed + arguments.problems):
        case, started = make_case(seed), time.perf_counter()
        try:
            fitted = case.fit()
        except torchlogit.ConvergenceError as error:
            outcome = str(error)[:40]
        else:
            slowest = max(slowest, (time.perf_counter() - started, seed))
            gaps.append(gap(case, fitted))
            outcome = "" if gaps[-1] <= PROMISE else f"gap {gaps[-1]:.1e}"
        if outcome:
            failures += 1
            print(f"seed {seed}: {outcome}; {', '.join(case.notes)}", flush=True)
    print(f"{arguments.problems} problems, {failures} failed; the largest gap is {max(gaps):.1e}")
    print(f"the slowest fit took {slowest[0]:.1f} s, at seed {slowest[1]}")
    raise SystemExit(bool(failures))


if __name__ == "__main__":
    main()
