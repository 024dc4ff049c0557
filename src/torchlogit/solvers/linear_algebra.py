"""Conjugate gradients, the power method and a careful Cholesky factor."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from torchlogit.solvers.scalars import Scalar, add_scaled, inner, ratio, read, scalar

Operator = Callable[[Tensor], Tensor]

#: Shares of the diagonal to add until a factor exists. The first is about the dtype's rounding.
_RIDGES = {torch.float32: (1e-6, 1e-4, 1e-2), torch.float64: (1e-14, 1e-12, 1e-9, 1e-6, 1e-2)}
_POWER_ROUNDS = 8
_LEAST_BURST = 3  # products on a GPU between looks at the residual; later, half as many as so far


class Remainder(NamedTuple):
    """Where conjugate gradients stand after a product."""

    residual: Tensor
    share: float  # of its first size, squared and preconditioned
    gain: float
    products: int


class Solved(NamedTuple):
    solution: Tensor
    gain: float  # how far the quadratic falls from zero to the solution
    products: int


def conjugate_gradients(
    times: Operator,
    precondition: Operator,
    target: Tensor,
    enough: Callable[[Remainder], bool],
    first: Tensor | None = None,
) -> Solved:
    """Solve times(v) = target (Hestenes and Stiefel, 1952). `first` is `precondition(target)`."""
    solution, residual = torch.zeros_like(target), target.clone()
    direction = first = precondition(residual) if first is None else first
    size = initial = inner(residual, direction)
    gain: Scalar = 0.0
    products = 0
    while True:
        for _ in range(1 if target.is_cpu else max(_LEAST_BURST, products // 2)):
            bent = times(direction)
            products += 1
            length = ratio(size, inner(direction, bent))  # zero if flat, as far as rounding tells
            add_scaled(solution, direction, length)
            add_scaled(residual, bent, -length)
            gain += length * size / 2
            ahead = precondition(residual)
            size, previous = inner(residual, ahead), size
            direction = add_scaled(ahead, direction, ratio(size, previous))
        moved, left, start, gained = read(length, size, initial, gain)
        if not gained > 0:
            return Solved(first, start / 2, products)
        finished = not (moved > 0 and left > 0)
        if finished or enough(Remainder(residual, left / start, gained, products)):
            return Solved(solution, gained, products)


def solve(
    times: Operator, precondition: Operator, target: Tensor, tolerance: float, limit: int
) -> Tensor:
    """By conjugate gradients, until the residual has shrunk by `tolerance`."""

    def enough(left: Remainder) -> bool:
        return left.share <= tolerance**2 or left.products >= limit

    return conjugate_gradients(times, precondition, target, enough).solution


def largest_eigenvalue(times: Operator, like: Tensor, rounds: int = _POWER_ROUNDS) -> Scalar:
    """A power iteration from a fixed start, so that results repeat."""
    vector = torch.arange(like.numel(), device=like.device).to(like).square().sin().add(0.3)
    vector = vector.view_as(like)
    for _ in range(rounds):
        vector = times(vector / vector.norm().clamp(min=1e-30))
    return scalar(vector.norm())


def cholesky(matrices: Tensor, summed_in: torch.dtype) -> tuple[Tensor, float]:
    """Factors of semidefinite matrices of any scaling, which are overwritten.

    Also the smallest share of a diagonal entry that earlier columns leave unexplained. Near the
    rounding of `summed_in`, the factor overstates the curvature in some direction.
    """
    if not matrices.numel():
        return matrices, 1.0
    diagonal = matrices.diagonal(dim1=-2, dim2=-1)
    scale = diagonal.clamp(min=torch.finfo(matrices.dtype).tiny ** 0.5)
    for ridge in _RIDGES[summed_in]:
        diagonal.copy_(scale * (1 + ridge))
        factors, failed = torch.linalg.cholesky_ex(matrices)
        pivots = factors.diagonal(dim1=-2, dim2=-1).square() / scale
        failure, pivot = read(scalar(failed.max()), scalar(pivots.min()))
        if not failure:
            return factors, pivot if ridge == _RIDGES[summed_in][0] else 0.0
    return torch.diag_embed(scale.sqrt()), 0.0


def cholesky_solve(factors: Tensor, columns: Tensor) -> Tensor:
    # torch.cholesky_solve would copy the factors on every call.
    half = torch.linalg.solve_triangular(factors, columns, upper=False)
    return torch.linalg.solve_triangular(factors.mT, half, upper=True)
