"""Conjugate gradients, the power method and a careful Cholesky factor."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import NamedTuple

import torch
from torch import Tensor

from torchlogit.runtime.lanes import across, even_slices, library_threads
from torchlogit.runtime.vectors import Scalar, add_scaled, inner, read, scalar

Operator = Callable[[Tensor], Tensor]

#: Shares of the diagonal to add until a factor exists. The first is about the dtype's rounding.
_RIDGES = {torch.float32: (1e-6, 1e-4, 1e-2), torch.float64: (1e-14, 1e-12, 1e-9, 1e-6, 1e-2)}
_LOOSEST, _TIGHTEST = 0.2, 1e-4  # of `forcing`
_LONG_FACTOR = 1000  # the side of a matrix, beyond which a factor is worth several threads
_SOLVED_AT_ONCE = 2**21  # entries of factors that are worth a lane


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
    burst: int = 3,
) -> Iterate:
    """Solve times(v) = target until that is `enough` (Hestenes and Stiefel, 1952).

    `first` is `precondition(target)`, if it is known. With a `dot` that gives a value for each fit,
    this solves a batch of systems. One that rounding has brought to a halt has a share of zero.
    On a GPU, the host waits only after a `burst` of products, and the bursts grow.
    """
    solution, residual = torch.zeros_like(target), target.clone()
    direction = precondition(residual) if first is None else first
    size = initial = dot(residual, direction)
    gain: Scalar = 0.0
    products = 0
    while True:
        for _ in range(1 if target.is_cpu else max(burst, products * burst // 6)):
            product = times(direction)
            products += 1
            length = _ratio(size, dot(direction, product))
            add_scaled(solution, direction, length)
            add_scaled(residual, product, -length)
            gain = gain + length * size / 2
            ahead = precondition(residual)
            size, previous = dot(residual, ahead) * (length > 0), size
            direction = add_scaled(ahead, direction, _ratio(size, previous))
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
        return (above.relu() / below).nan_to_num_(0, 0, 0).relu_()
    return above / below if above > 0 and below > 0 else 0.0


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
        with library_threads() if matrices.shape[-1] > _LONG_FACTOR else nullcontext():
            factors, failed = torch.linalg.cholesky_ex(matrices)
        pivots = factors.diagonal(dim1=-2, dim2=-1).square() / scale
        failure, pivot = read(scalar(failed.max()), scalar(pivots.min()))
        if not failure and pivot > 0:  # CUDA can give NaN and report no failure
            return factors, ridge == _RIDGES[summed_in][0] and pivot > 10 * ridge
    return torch.diag_embed(scale.sqrt()), False


def eigenvectors(matrix: Tensor) -> Tensor:
    """Return those of a symmetric matrix, of which only the upper half is read."""
    with library_threads() if len(matrix) > _LONG_FACTOR // 2 else nullcontext():
        return torch.linalg.eigh(matrix, UPLO="U").eigenvectors


def shares_of(matrices: Tensor, entries: int) -> list[slice]:
    """Cut a stack of matrices into runs of about so many entries."""
    return even_slices(len(matrices), max(1, entries // matrices[0].numel()))


def cholesky_solve(factors: Tensor, columns: Tensor) -> Tensor:
    """Solve with lower triangular factors, whose upper halves may hold anything."""
    if not factors.is_cpu or factors.numel() <= _SOLVED_AT_ONCE:
        return _substituted(factors, columns)
    shares = shares_of(factors, _SOLVED_AT_ONCE)
    return torch.cat(list(across(lambda some: _substituted(factors[some], columns[some]), shares)))


def _substituted(factors: Tensor, columns: Tensor) -> Tensor:
    # torch.cholesky_solve would copy the factors on every call.
    half = torch.linalg.solve_triangular(factors, columns, upper=False)
    return torch.linalg.solve_triangular(factors.mT, half, upper=True)
