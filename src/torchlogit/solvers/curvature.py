"""Preconditioners: cheap stand-ins for the inverse Hessian, and what each costs to build."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from torchlogit.objective import kernels
from torchlogit.objective.objective import Objective, Point

_LARGEST_BLOCKS = 6_100**2  # entries of an explicit Hessian
_LARGEST_HEAD = 4_096
_OVERHEAD = 2e8  # operations that fit in the time Python spends on an iteration


class Float32TooCoarse(Exception):
    """The Hessian is so ill-conditioned that float32 products hide some of its directions."""


@dataclass(frozen=True)
class Blocks:
    """The Hessian itself, as Cholesky factors. (blocks, size, size)"""

    factor: Tensor
    faithful: bool = True

    def solve(self, gradient: Tensor) -> Tensor:
        columns = gradient.reshape(len(self.factor), -1, 1)
        return _cholesky_solve(self.factor, columns).view_as(gradient)


@dataclass(frozen=True)
class Factored:
    """(curvature between outputs) kron (covariance of features) + penalty.

    The covariance is full among the `head` columns and diagonal elsewhere. With one output and
    every column in the head, this is the Hessian.
    """

    centre: Tensor  # of the features, weighted by curvature: it decouples the bias
    rotation: Tensor  # eigenvectors between outputs
    spectrum: Tensor  # (outputs, features + 1), in the rotated coordinates
    head: Tensor
    factor: Tensor  # one output: Cholesky factor of the head. More: a basis that diagonalises it
    faithful: bool

    def solve(self, gradient: Tensor) -> Tensor:
        step = self.rotation.T @ gradient
        step[:, :-1].addcmul_(step[:, -1:], self.centre, value=-1)
        head = step[:, self.head]
        step /= self.spectrum
        if len(step) == 1:
            step[:, self.head] = _cholesky_solve(self.factor, head.T).T
        else:
            step[:, self.head] = (head @ self.factor / self.spectrum[:, self.head]) @ self.factor.T
        step[:, -1].sub_(step[:, :-1] @ self.centre)
        return self.rotation @ step


Preconditioner = Blocks | Factored


class Plan(NamedTuple):
    """A preconditioner to build. Its cost is counted in passes over the data."""

    head: int  # columns with a full covariance; 0 asks for `Blocks`
    rows: int
    cost: float


def plan(objective: Objective, budget: float) -> Plan:
    """The best preconditioner that about `budget` passes can buy."""
    rows, (outputs, width) = objective.rows, objective.shape
    density = rows.entries / (rows.count * rows.width)
    # With few outputs a pass waits for memory, and a sparse one waits longer.
    one_pass = _OVERHEAD + rows.entries * (60 + 4 * outputs) * (1 if density > 0.5 else 4)
    work = budget * one_pass
    slow = 4 if rows.dtype == torch.float64 else 1

    blocks = 1 if objective.likelihood.coupled else outputs
    size = outputs * width // blocks
    per_row, fixed = slow * blocks * size * (1.5 * size + 200), 2.5 * blocks * size**3
    sample = min(rows.count, int((work - fixed) / per_row))
    enough = sample == rows.count or (outputs > 1 and sample >= 4 * size)
    if enough and blocks * size**2 <= _LARGEST_BLOCKS:
        return Plan(0, sample, 0.5 + (sample * per_row + fixed) / one_pass)

    cubic = 2.5 if outputs == 1 else 60  # a Cholesky factor, or an eigendecomposition too
    head = min(rows.width, _LARGEST_HEAD)
    if density <= 0.5 or head < rows.width:
        head = min(head, max(16, int((work / 2 / (cubic + 15 * slow)) ** (1 / 3))))
    per_row, fixed = slow * head * (1.5 * head + 200), cubic * head**3
    sample = min(rows.count, max(2 * head, int((work - fixed) / per_row)))
    return Plan(head, sample, 1.5 + (sample * per_row + fixed) / one_pass)


def build(objective: Objective, point: Point, chosen: Plan) -> Preconditioner:
    rows = objective.rows
    everything = chosen.rows >= rows.count or point.loss <= 0
    rate = math.inf if everything else chosen.rows / (point.loss * rows.total)
    if chosen.head:
        return _factored(objective, point.theta, rate, chosen.head)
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


def cholesky(matrix: Tensor, products: torch.dtype) -> Tensor:
    """Factor a semidefinite matrix that was summed in dtype `products`, whatever its scaling."""
    diagonal = matrix.diagonal(dim1=-2, dim2=-1)
    scale = diagonal.clamp(min=1e-30)
    narrow = products != torch.float64
    for ridge in (1e-6,) if narrow else (1e-14, 1e-12, 1e-9, 1e-6, 1e-2):
        diagonal.copy_(scale * (1 + ridge))
        factor, failed = torch.linalg.cholesky_ex(matrix)
        pivots = factor.diagonal(dim1=-2, dim2=-1).square() / scale
        if not (failed.any() | (narrow & (pivots < 1e-5).any())):
            return factor
    if narrow:
        raise Float32TooCoarse
    return torch.diag_embed(scale.sqrt())


def survey(objective: Objective, theta: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Over all rows: curvature between outputs, and feature means and variances under it."""
    rows, likelihood = objective.rows, objective.likelihood
    between = rows.zeros(likelihood.outputs, likelihood.outputs)
    sums, squares = rows.zeros(rows.width), rows.zeros(rows.width)
    for chunk, logits in objective.logits(theta):
        weights = chunk.row_weights()
        variance = chunk.weighted(likelihood.variance(logits, chunk.targets))
        if likelihood.coupled:
            p = logits.softmax(1).clamp_(min=1e-15).mul_(weights.sqrt()[:, None])
            between -= kernels.gram(p).fill_diagonal_(0)
        between.diagonal().add_(variance.sum(0))
        curvature = variance.sum(1)
        sums += chunk.x.transposed_times(curvature[:, None])[0]
        squares += chunk.x.square_sums(curvature)
    between, sums, squares = rows.team.sum(between, sums, squares)
    total = between.trace()
    mean, square = sums / total, squares / total
    spread = (square - mean * mean).maximum(square * torch.finfo(rows.dtype).eps * 10)
    gain = objective.gain
    return between / rows.total, (mean - objective.centre) * gain, spread * gain * gain


def _factored(objective: Objective, theta: Tensor, rate: float, size: int) -> Factored:
    between, centre, spread = survey(objective, theta)
    level, l2 = between.diagonal().mean(), objective.penalty.l2[:-1]
    head = (level * spread / (l2 + 1e-12)).topk(size).indices.sort().values
    covariance = _covariance(objective, theta, rate, head, centre[head]) / between.trace()
    # A sample can miss a rare indicator; the exact variance cannot.
    covariance.diagonal().add_((spread[head] - 2 * covariance.diagonal()).relu())

    if objective.likelihood.coupled:
        between = between + level / len(between)
    levels, rotation = torch.linalg.eigh(between)
    levels = levels.clamp(min=1e-12 * level)[:, None]
    spectrum = torch.cat([levels * spread + l2, levels], 1).clamp_(min=1e-30)
    factor = cholesky(level * covariance + torch.diag(l2[head]), objective.rows.dtype)
    if len(between) > 1:
        # One basis that diagonalises the covariance and the penalty together.
        identity = torch.eye(size, dtype=factor.dtype, device=factor.device)
        inverse = torch.linalg.solve_triangular(factor, identity, upper=False)
        shares, basis = torch.linalg.eigh((inverse * l2[head]) @ inverse.T)
        shares, factor = shares.clamp(0, 1), inverse.T @ basis
        spectrum[:, head] = levels / level * (1 - shares) + shares
    faithful = len(between) == 1 and size == objective.rows.width
    return Factored(centre, rotation, spectrum, head, factor, faithful)


def _covariance(
    objective: Objective, theta: Tensor, rate: float, head: Tensor, centre: Tensor
) -> Tensor:
    rows = objective.rows
    total, centre = rows.zeros(len(head), len(head)), centre.to(rows.dtype)
    waiting: list[Tensor] = []
    for chunk, logits in objective.logits(theta):
        chunk, logits = objective.important(chunk, logits, rate)
        roots = chunk.weighted(objective.likelihood.variance(logits, chunk.targets).sum(1)).sqrt()
        for part, x in objective.standardised_blocks(chunk, len(head), head):
            waiting.append(x.sub_(centre).mul_(roots[part, None]))
            if sum(map(len, waiting)) >= 2048:  # a product of fewer rows is mostly overhead
                total += kernels.gram(torch.cat(waiting) if len(waiting) > 1 else x)
                waiting = []
    if waiting:
        total += kernels.gram(torch.cat(waiting))
    return rows.team.sum(total)[0] / rows.total


def _cholesky_solve(factor: Tensor, columns: Tensor) -> Tensor:
    # torch.cholesky_solve would copy the factor on every call.
    half = torch.linalg.solve_triangular(factor, columns, upper=False)
    return torch.linalg.solve_triangular(factor.mT, half, upper=True)
