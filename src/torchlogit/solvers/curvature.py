"""Choosing and building a preconditioner, for a budget counted in passes over the data."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from torchlogit.matrix import kernels
from torchlogit.matrix.chunk import Chunk
from torchlogit.objective.coordinates import feature_part
from torchlogit.objective.hessian import squarable_softmax
from torchlogit.objective.objective import Objective, Point
from torchlogit.solvers.preconditioners import (
    Blocks,
    Factored,
    HeadAndDiagonal,
    LowRank,
    Preconditioner,
    cholesky,
)

_LARGEST_BLOCKS = 6_100**2  # entries of an explicit Hessian
_LARGEST_HEAD = 3_000
_LARGEST_SKETCH = 2**25  # features x rank
_FEWEST_GRAM_ROWS = 2048  # a product of fewer is mostly overhead
_OVERHEAD = 2e8  # operations that fit in the time Python spends on an iteration


class Plan(NamedTuple):
    kind: str  # "blocks", "head" or "sketch"
    size: int  # of a block, of the head, or the sketch's rank
    rows: int  # to sample
    cost: float  # in passes

    def improves_on(self, other: "Plan") -> bool:
        return (
            self.kind != other.kind or self.size >= 1.5 * other.size or self.rows >= 2 * other.rows
        )


def pass_cost(objective: Objective) -> float:
    """In float32 operations. With few outputs a pass waits for memory; a sparse one, longer."""
    rows, outputs = objective.rows, objective.shape[0]
    return _OVERHEAD + rows.entries * (60 + 4 * outputs) * (1 if rows.dense else 4)


def plan(objective: Objective, budget: float) -> Plan:
    """The best preconditioner that about `budget` passes can buy."""
    rows, (outputs, width) = objective.rows, objective.shape
    one_pass, dense = pass_cost(objective), rows.dense
    work, slow = budget * one_pass, 3 if rows.dtype == torch.float64 else 1

    blocks = 1 if objective.likelihood.coupled else outputs
    size = outputs * width // blocks
    per_row, fixed = slow * blocks * size * (1.5 * size + 200), 2.5 * blocks * size**3
    sample = min(rows.count, int((work - fixed) / per_row))
    enough = sample == rows.count or (outputs > 1 and sample >= 4 * size)
    if enough and blocks * size**2 <= _LARGEST_BLOCKS:
        return Plan("blocks", size, sample, 0.5 + (sample * per_row + fixed) / one_pass)

    between = 60 * outputs**3 + 2 * outputs**2 * min(rows.count, 10_000)
    if dense and rows.width > _LARGEST_HEAD:
        per_rank = 4 * slow * rows.entries + 20 * rows.width * 256
        rank = max(128, min(int(work / per_rank), 1024))
        rank = min(rank, rows.count + 10, _LARGEST_SKETCH // rows.width)
        return Plan(
            "sketch", rank, min(rows.count, 10_000), 2 + (rank * per_rank + between) / one_pass
        )

    cubic = 2.5 if outputs == 1 else 60  # a Cholesky factor, or an eigendecomposition too
    head = min(rows.width, _LARGEST_HEAD)
    if not dense:
        head = min(head, max(16, int((work / 10 / (cubic + 40 * slow)) ** (1 / 3))))
    per_row, fixed = slow * head * (1.5 * head + 400), cubic * head**3 + between
    sample = min(rows.count, max(2 * head, int((work - fixed) / per_row)))
    if outputs > 1 or head < rows.width:  # the approximation's own error would swamp more rows
        sample = min(sample, max(10_000, 20 * head))
    return Plan("head", head, sample, 2 + (sample * per_row + fixed) / one_pass)


def build(objective: Objective, point: Point, chosen: Plan) -> Preconditioner:
    rows = objective.rows
    everything = chosen.rows >= rows.count or point.loss <= 0
    rate = math.inf if everything else chosen.rows / (point.loss * rows.total)
    if chosen.kind != "blocks":
        features = (_Head if chosen.kind == "head" else _Sketch)(objective, chosen.size)
        found = survey(objective, point.theta, rate, features.add)
        return _factored(objective, found, features)
    hessian = regularised(objective, objective.hessian(point.theta, rate))
    if objective.likelihood.coupled:
        # Adding the same to every class changes no probability. Give that direction curvature.
        outputs, width = objective.shape
        grid = hessian.view(outputs, width, outputs, width).diagonal(dim1=1, dim2=3)
        grid += grid.diagonal().amin(1)
    return Blocks(cholesky(hessian, rows.dtype))


def regularised(objective: Objective, hessian: Tensor) -> Tensor:
    """Add the L2 penalty to blocks from `Objective.hessian`, in place."""
    l2 = objective.penalty.l2.expand(objective.shape)
    hessian.diagonal(dim1=1, dim2=2).add_(l2.reshape(len(hessian), -1))
    return hessian


class Survey(NamedTuple):
    between: Tensor  # mean curvature between outputs
    centre: Tensor  # of the standardised features, with rows weighted by their curvature
    spread: Tensor  # their variance, likewise
    centres: Tensor  # the same mean under each output's own curvature, (outputs, features)


Collect = Callable[[Chunk, Tensor, Chunk, Tensor], None]


def survey(
    objective: Objective, theta: Tensor, rate: float, collect: Collect | None = None
) -> Survey:
    """One pass. `collect` gets each chunk with its rows' curvature, then its sample with theirs."""
    rows, likelihood = objective.rows, objective.likelihood
    shared, own = rows.zeros(likelihood.outputs, likelihood.outputs), rows.zeros(likelihood.outputs)
    sums, squares = rows.zeros(likelihood.outputs, rows.width), rows.zeros(rows.width)
    for chunk, logits in objective.logits(theta):
        losses = likelihood.loss_and_residual(logits, chunk.targets)[0]
        variances = likelihood.variances(logits, chunk.targets)
        own += chunk.weighted(variances).sum(0)
        totals = variances.sum(1)
        curvature = chunk.weighted(totals)
        sums += chunk.x.transposed_times(chunk.weighted(variances))
        squares += chunk.x.square_sums(curvature)
        sample, kept = chunk.important(losses, rate)
        if likelihood.coupled and len(sample):
            p = squarable_softmax(logits[kept])
            shared += kernels.gram(p.mul_(sample.row_weights().sqrt()[:, None])).fill_diagonal_(0)
        if collect:
            collect(chunk, curvature, sample, sample.weighted(totals[kept]))
    shared, own, sums, squares = rows.ranks.sum(shared, own, sums, squares)
    between = torch.diag(own.maximum(shared.sum(1))) - shared
    mean, square, gain = sums.sum(0) / own.sum(), squares / own.sum(), objective.coordinates.gain
    spread = (square - mean * mean).maximum(square * torch.finfo(rows.dtype).eps * 10)
    centres = (sums / own[:, None] - objective.coordinates.centre) * gain
    centre, spread = (mean - objective.coordinates.centre) * gain, spread * gain * gain
    if not objective.coordinates.intercept:  # no bias can take up a column's mean
        return Survey(between / rows.total, 0 * centre, spread + centre * centre, 0 * centres)
    return Survey(between / rows.total, centre, spread, centres)


class _Head:
    """The covariance of the columns that the penalty holds least, from a sample of the rows."""

    def __init__(self, objective: Objective, size: int) -> None:
        self.objective, self.rows = objective, objective.rows
        looseness = 1 / (feature_part(objective.penalty.l2) + 1e-15 * objective.coordinates.gain)
        self.columns = looseness.topk(size).indices.sort().values
        self.gram, self.sums, self.total = (
            self.rows.zeros(size, size),
            self.rows.zeros(size),
            self.rows.zeros(),
        )
        self.waiting: list[Tensor] = []

    def add(self, _chunk: Chunk, _curvature: Tensor, sample: Chunk, curvature: Tensor) -> None:
        self.total += curvature.sum()
        for part, x in self.objective.standardised_blocks(sample, len(self.columns), self.columns):
            x = feature_part(x).contiguous()
            self.sums += kernels.backward(x, curvature[part, None])[0]
            self.waiting.append(x.mul_(curvature[part, None].sqrt()))
            if sum(map(len, self.waiting)) >= _FEWEST_GRAM_ROWS:
                self._flush()

    def finish(self, found: Survey, levels: Tensor) -> HeadAndDiagonal:
        self._flush()
        gram, sums, total = self.rows.ranks.sum(self.gram, self.sums, self.total)
        mean, spread = (
            sums / total * self.objective.coordinates.intercept,
            found.spread[self.columns],
        )
        covariance = gram.div_(total).addr_(mean, mean, alpha=-1).nan_to_num_(0, 0, 0)
        # A sample can miss a rare indicator; the exact variance cannot.
        covariance.diagonal().add_((spread - 2 * covariance.diagonal()).relu())
        l2 = feature_part(self.objective.penalty.l2)
        return HeadAndDiagonal.of(
            self.columns, covariance, found.spread, levels, l2, self.rows.dtype
        )

    def _flush(self) -> None:
        if self.waiting:
            self.gram += kernels.gram(
                torch.cat(self.waiting) if self.waiting[1:] else self.waiting[0]
            )
        self.waiting = []


class _Sketch:
    """The covariance times a few random directions, which shows its large eigenvalues (Nystrom)."""

    def __init__(self, objective: Objective, rank: int) -> None:
        self.objective, self.rows = objective, objective.rows
        generator = torch.Generator().manual_seed(0)
        probes = torch.randn(rank, self.rows.width, generator=generator, device="cpu")
        self.probes = probes.to(objective.coordinates.gain) * (objective.coordinates.gain > 0)
        weight = self.probes * objective.coordinates.gain
        self.weight, self.bias = (
            v.to(self.rows.dtype) for v in (weight, -weight @ objective.coordinates.centre)
        )
        self.products, self.sums, self.total = (
            self.rows.zeros(*weight.shape),
            self.rows.zeros(rank),
            self.rows.zeros(),
        )

    def add(self, chunk: Chunk, curvature: Tensor, *_sample: object) -> None:
        projected = chunk.x.times(self.weight).add_(self.bias).mul_(curvature[:, None])
        self.products += chunk.x.transposed_times(projected)
        self.sums += projected.sum(0)
        self.total += curvature.sum()

    def finish(self, found: Survey, levels: Tensor) -> LowRank:
        objective = self.objective
        products, sums, total = self.rows.ranks.sum(self.products, self.sums, self.total)
        products = products.addr_(sums, objective.coordinates.centre, alpha=-1).mul_(
            objective.coordinates.gain
        )
        products = products.addr_(sums, found.centre, alpha=-1).div_(total)
        sizes, axes = torch.linalg.eigh(products @ self.probes.T)
        kept = sizes > sizes[-1] * 100 * torch.finfo(self.rows.dtype).eps
        root = (axes[:, kept] * sizes[kept].rsqrt()).T @ products
        return LowRank.of(root, found.spread, levels, feature_part(objective.penalty.l2))


def _factored(objective: Objective, found: Survey, features: _Head | _Sketch) -> Factored:
    between, level = found.between, found.between.diagonal().mean()
    if objective.likelihood.coupled:
        between = between + level / len(between)
    levels, rotation = torch.linalg.eigh(between)
    levels = levels.clamp(min=1e-12 * level)[:, None]
    return Factored(found.centres, rotation, levels, features.finish(found, levels))
