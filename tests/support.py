"""Data for tests, and references that share no code with the package."""

from pathlib import Path

import numpy as np
import polars as pl
import torch
from scipy import special
from torch.nn import functional as F

import torchlogit

ROOT = Path(__file__).parents[1]


def problem(rows=300, width=5, classes=2, seed=0, signal=1.0):
    random = np.random.default_rng(seed)
    x = random.standard_normal((rows, width))
    logits = signal * x @ random.standard_normal((width, classes)) / np.sqrt(width)
    y = (logits + random.gumbel(size=logits.shape)).argmax(1)
    y[:classes] = range(classes)
    return x, y


def graded(rows, width, classes, seed=0):
    """Ordered classes of equal sizes, cut from a score with logistic noise."""
    random = np.random.default_rng(seed)
    x = random.standard_normal((rows, width))
    scores = x @ random.standard_normal(width) * 2 / np.sqrt(width) + random.logistic(size=rows)
    return x, scores.argsort().argsort() * classes // rows


def choices(rows, width, seed=0):
    """Sets of about three rows that lie anywhere, with the chosen row of each marked."""
    random = np.random.default_rng(seed)
    x = random.standard_normal((rows, width))
    sets = np.unique(random.integers(rows // 3, size=rows), return_inverse=True)[1]
    utility = x @ random.standard_normal(width) / np.sqrt(width) + random.gumbel(size=rows)
    best = np.full(sets.max() + 1, -np.inf)
    np.maximum.at(best, sets, utility)
    return x, (utility == best[sets]).astype(int), sets


def mixed_table(rows=300, seed=0):
    random = np.random.default_rng(seed)
    age, city = random.normal(40, 12, rows).round(1), random.choice(["Oslo", "Lima", "Pune"], rows)
    income = random.normal(50_000, 9000, rows).round(2)
    logit = (age - 40) / 10 + (city == "Lima") - (income - 50_000) / 15_000
    bought = np.where(logit + random.logistic(size=rows) > 0, "yes", "no")
    age[::17] = np.nan
    return pl.DataFrame({"age": age, "city": city, "income": income, "bought": bought}).fill_nan(
        None
    )


def curved_table(rows=400, seed=0, gaps=False):
    random = np.random.default_rng(seed)
    x, z = random.normal(3, 1, rows), random.gamma(2, 2, rows)
    a, b, c = (random.choice(list(levels), rows) for levels in ("pq", "rst", "uv"))
    y = (np.sin(2 * x) * (a == "p") + np.log(z) / 2 + random.logistic(size=rows) > 0.5).astype(int)
    if gaps:
        x[::13], z[::17] = np.nan, np.nan
    return pl.DataFrame({"x": x, "z": z, "a": a, "b": b, "c": c, "k": np.arange(rows) % 3, "y": y})


def plain_fit(x, y=None, **options):
    return torchlogit.fit(x, y, **{"weight_decay": 0, "standardize": False, **options})


def coefficients(classifier):
    """Of a binary model: the bias, then the weights."""
    return [classifier.bias.item(), *classifier.weight[0].tolist()]


def objective(x, y, weight, bias, weight_decay=0.0, l1=0.0, sample_weight=None):
    weight = np.asarray(weight, np.float64)
    logits = x.astype(np.float64) @ weight.T + np.asarray(bias)
    logits = np.hstack([0 * logits, logits]) if len(weight) == 1 else logits
    losses = -special.log_softmax(logits, 1)[np.arange(len(y)), y]
    penalty = weight_decay / 2 * (weight**2).sum() + l1 * np.abs(weight).sum()
    return np.average(losses, weights=sample_weight) + penalty


def newton_gap(x, y, classifier):
    """The relative gain of exact Newton steps from a fit with standardize=False."""
    x, y = torch.tensor(x).double(), torch.tensor(y)
    mean, spread = x.mean(0), x.std(0).where(x.amin(0) < x.amax(0), 1)
    x = F.pad((x - mean) / spread, (0, 1), value=1)
    l2 = F.pad(classifier.weight_decay / spread**2, (0, 1))
    theta = torch.cat(
        [classifier.weight * spread, (classifier.bias + classifier.weight @ mean)[:, None]], 1
    )

    def value(theta):
        logits = F.pad(x @ theta.T, (int(len(theta) == 1), 0))
        return F.cross_entropy(logits, y) + (l2 * theta**2).sum() / 2

    first = value(theta)
    for _ in range(5):
        p = F.pad(x @ theta.T, (int(len(theta) == 1), 0)).softmax(1)[:, -len(theta) :]
        spread_out = (p[:, :, None] * x[:, None]).flatten(1)
        hessian = (
            torch.block_diag(*(x.T @ (x * c[:, None]) for c in p.T)) - spread_out.T @ spread_out
        )
        hessian = hessian / len(x) + torch.diag(l2.repeat(len(theta)) + 1e-14)
        step = torch.linalg.solve(hessian, torch.func.grad(value)(theta).flatten()).view_as(theta)
        before = value(theta)
        theta = min((theta - size * step for size in (0, 0.01, 0.1, 0.5, 1)), key=value)
        if before - value(theta) <= 1e-11 * before:
            break
    return float(first / value(theta) - 1)


def trainer(**options):
    import lightning

    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    return lightning.Trainer(
        **{**quiet, "accelerator": "cpu", "enable_checkpointing": False, **options}
    )
