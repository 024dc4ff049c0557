"""Seeded problems, and the float64 objective that judges every solver on them."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy import sparse, special


@dataclass(frozen=True)
class Workload:
    x: Any
    y: np.ndarray
    weight_decay: float
    l1: float = 0.0

    @property
    def classes(self) -> int:
        return int(self.y.max()) + 1

    def log_loss(self, weight: np.ndarray, bias: np.ndarray) -> float:
        total = 0.0
        for start in range(0, len(self.y), 20_000):
            x, y = self.x[start : start + 20_000], self.y[start : start + 20_000]
            z = x.astype(np.float64) @ np.asarray(weight, np.float64).T + bias
            z = np.hstack([np.zeros_like(z), z]) if z.shape[1] == 1 else z
            total -= special.log_softmax(z, axis=1)[np.arange(len(y)), y].sum()
        return total / len(self.y)

    def objective(self, weight: np.ndarray, bias: np.ndarray) -> float:
        weight = np.asarray(weight, np.float64)
        penalty = self.weight_decay / 2 * np.square(weight).sum() + self.l1 * np.abs(weight).sum()
        return self.log_loss(weight, bias) + penalty

    def rows(self, span: slice) -> "Workload":
        return replace(self, x=self.x[span], y=self.y[span])


def dense(
    rows: int, width: int, classes: int, weight_decay: float, seed: int = 0, **labels: float
) -> Workload:
    """Like embeddings: float32, off-centre, and correlated with a power-law spectrum."""
    random = np.random.default_rng(seed)
    variances = np.arange(1, width + 1) ** -1.5
    axes, _ = np.linalg.qr(random.standard_normal((width, width)))
    mixing = (np.sqrt(variances / variances.mean())[:, None] * axes).astype(np.float32)
    x = random.standard_normal((rows, width), np.float32) @ mixing
    x += random.standard_normal(width, np.float32) / 2
    return Workload(x, draw_labels(x, classes, random, **labels), weight_decay)


def text(
    rows: int, width: int, words: int, weight_decay: float, seed: int = 0, classes: int = 2
) -> Workload:
    """Like bags of words: rows of unit length, whose columns follow Zipf's law."""
    random = np.random.default_rng(seed)
    columns = (width ** random.random(rows * words)).astype(np.int32) - 1
    ones, starts = np.ones(rows * words, np.float32), words * np.arange(rows + 1)
    x = sparse.csr_matrix((ones, columns, starts), (rows, width))
    x.sum_duplicates()
    counts = np.diff(x.indptr)
    x.data = np.repeat(counts**-0.5, counts).astype(np.float32)
    return Workload(x, draw_labels(x, classes, random), weight_decay)


def draw_labels(
    x: Any, classes: int, random: np.random.Generator, signal: float = 0, offset: float = 0
) -> np.ndarray:
    """From a true linear model whose logits have mean `offset` and deviation `signal`."""
    z = x @ random.standard_normal((x.shape[1], classes if classes > 2 else 1), np.float32)
    z = (signal or (4 if classes > 2 else 3)) * (z - z.mean(0)) / z.std(0) + offset
    if classes == 2:
        return (z[:, 0] + random.logistic(size=len(z)) > 0).astype(np.int64)
    return np.unique((z + random.gumbel(size=z.shape)).argmax(1), return_inverse=True)[1]


SYNTHETIC = {
    "tall": lambda: dense(1_000_000, 100, 2, 1e-6),
    "wide": lambda: dense(20_000, 2048, 2, 1e-3),
    "probe": lambda: dense(50_000, 512, 100, 1e-3),
    "text": lambda: text(500_000, 200_000, 60, 1e-6),
    "separable": lambda: dense(100_000, 200, 2, 1e-8, signal=300),
    "rare": lambda: dense(1_000_000, 100, 2, 1e-6, offset=-10.6),
    "classes": lambda: dense(50_000, 128, 1000, 1e-3),
    "lasso": lambda: replace(dense(20_000, 500, 2, 0.0), l1=2e-3),
}
