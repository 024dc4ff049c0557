"""Conjugate gradients, the power method and a careful Cholesky factor.

A `Scalar` is a float on the CPU, where that is far quicker than a tensor. On a GPU it stays a
tensor until it is read, as reading makes the host wait. For a batch it has a value for each fit.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

Scalar = float | Tensor
Operator = Callable[[Tensor], Tensor]

#: Shares of the diagonal to add until a factor exists. The first is about the dtype's rounding.
_RIDGES = {torch.float32: (1e-6, 1e-4, 1e-2), torch.float64: (1e-14, 1e-12, 1e-9, 1e-6, 1e-2)}
_LOOSEST, _TIGHTEST = 0.2, 1e-4  # of `forcing`
_LEAST_BURST = 3  # products on a GPU between looks at the residual; later, half as many as so far


def scalar(value: Tensor) -> Scalar:
    return value.item() if value.is_cpu else value.double()


def inner(a: Tensor, b: Tensor) -> Scalar:
    if not a.is_contiguous():  # then it is stored by columns, and needs no copy this way
        a, b = a.T, b.T
    return scalar(torch.dot(a.reshape(-1), b.reshape(-1)))


def read(*values: Scalar) -> list[float]:
    """Return the values as floats, with at most one wait for a GPU."""
    waiting = [value for value in values if isinstance(value, Tensor)]
    arrived = iter(torch.stack(waiting).tolist() if waiting else ())
    return [next(arrived) if isinstance(value, Tensor) else value for value in values]


class Iterate(NamedTuple):
    """Where conjugate gradients stand."""

    solution: Tensor
    residual: Tensor
    share: Scalar  # of the residual's first size, squared and preconditioned
    gain: Scalar  # how far the quadratic falls from zero to the solution
    products: int


def conjugate_gradients(
    times: Operator,
    precondition: Operator,
    target: Tensor,
    enough: Callable[[Iterate], bool],
    first: Tensor | None = None,
    dot: Callable[[Tensor, Tensor], Scalar] = inner,
) -> Iterate:
    """Solve times(v) = target until that is `enough` (Hestenes and Stiefel, 1952).

    `first` is `precondition(target)`, if it is known. With a `dot` that gives a value for each fit,
    this solves a batch of systems. One that rounding has brought to a halt has a share of zero.
    """
    solution, residual = torch.zeros_like(target), target.clone()
    direction = precondition(residual) if first is None else first
    size = initial = dot(residual, direction)
    gain: Scalar = 0.0
    products = 0
    while True:
        for _ in range(1 if target.is_cpu else max(_LEAST_BURST, products // 2)):
            product = times(direction)
            products += 1
            length = _ratio(size, dot(direction, product))
            _add_scaled(solution, direction, length)
            _add_scaled(residual, product, -length)
            gain = gain + length * size / 2
            ahead = precondition(residual)
            size, previous = dot(residual, ahead) * (length > 0), size
            direction = _add_scaled(ahead, direction, _ratio(size, previous))
        iterate = Iterate(solution, residual, _ratio(size, initial), gain, products)
        if enough(iterate):
            return iterate


def forcing(distance: float) -> float:
    """Return the share of its squared residual that a step may leave, this far from the optimum.

    It shrinks with the distance, to keep Newton's fast convergence (Eisenstat and Walker, 1996).
    """
    return min(_LOOSEST, max(_TIGHTEST, distance**0.5 / 2))


def _ratio(above: Scalar, below: Scalar) -> Scalar:
    """Divide, or return zero unless both are positive, which rounding can undo."""
    if isinstance(above, Tensor):
        return (above / below).nan_to_num_(0, 0, 0).relu_().mul_(above > 0)
    return above / below if above > 0 and below > 0 else 0.0


def _add_scaled(total: Tensor, vector: Tensor, scale: Scalar) -> Tensor:
    if isinstance(scale, Tensor):
        return total.addcmul_(vector, scale.to(vector.dtype))
    return total.add_(vector, alpha=scale)


def largest_eigenvalue(times: Operator, like: Tensor, rounds: int = 8) -> Scalar:
    """Estimate it by the power method, from a fixed start so that results repeat."""
    vector = torch.arange(like.numel(), device=like.device).to(like).square().sin().add(0.3)
    vector = vector.view_as(like)
    for _ in range(rounds):
        vector = times(vector / vector.norm().clamp(min=1e-30))
    return scalar(vector.norm())


def cholesky(matrices: Tensor, summed_in: torch.dtype) -> tuple[Tensor, bool]:
    """Factor semidefinite matrices of any scaling, reading and changing only their lower halves.

    Also say whether the factors are sound. They are not if earlier columns explain a later one down
    to about the rounding of `summed_in`, as they then overstate the curvature in some direction.
    """
    if not matrices.numel():
        return matrices, True
    diagonal = matrices.diagonal(dim1=-2, dim2=-1)
    scale = diagonal.clamp(min=torch.finfo(matrices.dtype).tiny ** 0.5)
    for ridge in _RIDGES[summed_in]:
        torch.mul(scale, 1 + ridge, out=diagonal)
        factors, failed = torch.linalg.cholesky_ex(matrices)
        pivots = factors.diagonal(dim1=-2, dim2=-1).square() / scale
        failure, pivot = read(scalar(failed.max()), scalar(pivots.min()))
        if not failure and pivot > 0:  # CUDA can give NaN and report no failure
            return factors, ridge == _RIDGES[summed_in][0] and pivot > 10 * ridge
    return torch.diag_embed(scale.sqrt()), False


def cholesky_solve(factors: Tensor, columns: Tensor) -> Tensor:
    """Solve with lower triangular factors, whose upper halves may hold anything."""
    # torch.cholesky_solve would copy the factors on every call.
    half = torch.linalg.solve_triangular(factors, columns, upper=False)
    return torch.linalg.solve_triangular(factors.mT, half, upper=True)
