"""Proving that an unpenalised fit has run off to infinity.

Classes are separated if some direction worsens no row's fit and improves one. Along it the
fitted curvature has vanished, so only the flat directions need a look. A strong predictor can be
flat too, so flatness alone is never taken as proof.
"""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from torchlogit.core.matrix.chunk import Chunk
from torchlogit.core.objective.objective import Objective
from torchlogit.errors import SeparationError, listing

_FLAT = 1e-4  # fitted curvature, relative to that at zero
_ROUNDS = 2  # twice as far along the flat directions, they are flatter and so known more exactly
_CURVED = 1e-4  # more than a separating direction keeps, within 1e-9 of the lowest loss
_ROUNDING = 1e-13  # of standardised curvature: enough for a Cholesky factor to exist
_COMPLETE = 1e-9  # a mean loss that leaves no row in doubt
_NAMED = 0.25  # of a direction's largest entry: a column with less is not worth naming

# Margins are changes of a logit.
_SLACK = 1e-6  # one this small, relative to the largest, is rounding
_LARGEST_SCALE = 10  # for that; or beside one outlier, every ordinary row would look like rounding
_CLEAR = 1e-3  # and one this large is not
_LARGEST_PROGRAM = 2 * 10**7  # coefficients of the linear program


def is_curved(sample: Objective, theta: Tensor) -> bool:
    """Whether standardised rows curve in every direction. What does in a sample, does in all."""
    blocks = _floored_hessian(sample, theta)
    blocks.diagonal(dim1=1, dim2=2).sub_(_CURVED)
    return not torch.linalg.cholesky_ex(blocks).info.any()


def check_separation(objective: Objective, theta: Tensor, names: list[str]) -> None:
    direction = _separating_direction(objective, theta)
    if direction is None:
        return
    sizes = (direction * objective.coordinates.free)[:, : len(names)].abs().amax(0)
    order = sizes.argsort(descending=True)
    columns = [names[column] for column in order[sizes[order] >= _NAMED * sizes.max()].tolist()]
    complete = objective.evaluate(theta).loss < _COMPLETE
    firth = "firth=True or " * (
        objective.family.has_positive and objective.penalty.smooth and not objective.family.in_sets
    )
    raise SeparationError(
        f"{'Complete' if complete else 'Quasi-complete'} separation: {listing(columns)} can "
        f"predict {'every row' if complete else 'some rows'} perfectly, so with no penalty the "
        f"coefficients have no finite estimate. Set {firth}a weight_decay above 0, or leave "
        f"{'that column' if len(columns) == 1 else 'those columns'} out."
    )


def _separating_direction(objective: Objective, theta: Tensor) -> Tensor | None:
    if _separates(objective, theta):
        return theta
    factor, bases = _factor_at_zero(objective), []
    for _ in range(_ROUNDS):
        basis, shares = _flat_directions(objective, theta, factor)
        if not len(basis):
            break
        direction = torch.tensordot(shares, basis, 1)
        if _separates(objective, direction):
            return direction
        theta = theta + direction
        bases.append(basis)
    # Going further can also blur the basis, where a strong predictor is among the flat directions.
    found = (_by_linear_program(objective, basis) for basis in reversed(bases))
    return next((direction for direction in found if direction is not None), None)


def _floored_hessian(objective: Objective, theta: Tensor) -> Tensor:
    """With a curvature of 1 for whatever is held."""
    blocks = objective.hessian(theta)
    floor = objective.penalty.l2.expand(theta.shape).clone()
    if objective.family.relative:  # only differences matter, so hold the first class
        floor[0] = 1
    blocks.diagonal(dim1=1, dim2=2).add_(floor.view(len(blocks), -1))
    return blocks


def _factor_at_zero(objective: Objective) -> Tensor:
    """Cholesky's, of the curvature that flatness is measured against."""
    zero = _floored_hessian(objective, objective.neutral)
    zero.diagonal(dim1=1, dim2=2).add_(_ROUNDING)
    return torch.linalg.cholesky_ex(zero).L


def _flat_directions(objective: Objective, theta: Tensor, factor: Tensor) -> tuple[Tensor, Tensor]:
    """A basis of them, (directions, *theta.shape), and theta's coordinates in it."""
    outputs, width = theta.shape
    fitted = _floored_hessian(objective, theta)
    if objective.family.relative:
        theta = theta - theta[0]
    whitened = torch.linalg.solve_triangular(factor, fitted, upper=False)
    whitened = torch.linalg.solve_triangular(factor, whitened.mT, upper=False)
    curvatures, vectors = torch.linalg.eigh(whitened.nan_to_num(0, 0, 0))
    shares = (vectors.mT @ factor.mT @ theta.reshape(len(factor), -1, 1))[:, :, 0]
    vectors = torch.linalg.solve_triangular(factor.mT, vectors, upper=True)
    block, place = (curvatures < _FLAT).nonzero().T
    basis = theta.new_zeros(len(block), *curvatures.shape)
    basis[torch.arange(len(block), device=theta.device), block] = vectors[block, :, place]
    return basis.view(-1, outputs, width), shares[block, place]


def _margins(objective: Objective, direction: Tensor) -> Tensor:
    """This rank's margins, with zeros for rows of no weight."""
    change_of = objective.change_of(direction)

    def of_chunk(chunk: Chunk, _: int) -> Tensor:
        margins = objective.family.margins(change_of(chunk.x), chunk.targets)
        return (margins * (chunk.row_weights() > 0)[:, None]).flatten()

    margins = objective.rows.across(of_chunk)
    return torch.cat([direction.new_zeros(1), *margins])


def _separates(objective: Objective, direction: Tensor) -> bool:
    extremes = objective.rows.ranks.gather(
        [float(m) for m in _margins(objective, direction).aminmax()]
    )
    low, high = np.min(extremes), np.max(extremes)
    low = min(low, float(F.pad(objective.penalty.blocked(direction), (0, 1)).min()))
    return bool(high > _CLEAR and low >= -_SLACK * min(high, _LARGEST_SCALE))


def _by_linear_program(objective: Objective, basis: Tensor) -> Tensor | None:
    """Maximise the total margin over the flat directions, with no margin negative."""
    from scipy.optimize import linprog

    basis = basis[: max(1, _LARGEST_PROGRAM // (objective.rows.count * objective.shape[0]))]
    margins = torch.stack([_margins(objective, direction) for direction in basis], 1)
    moved = margins[margins.abs().amax(1) > _LARGEST_SCALE * _SLACK].cpu().numpy()
    matrix = np.concatenate(objective.rows.ranks.gather(moved))
    if not len(matrix):
        return None
    blocked = torch.stack([objective.penalty.blocked(direction) for direction in basis], 1)
    limits = np.concatenate([matrix, blocked.cpu().numpy()])
    solution = linprog(-matrix.sum(0), A_ub=-limits, b_ub=np.zeros(len(limits)), bounds=(-1, 1))
    if not solution.success or (matrix @ solution.x).max() < _LARGEST_SCALE * _CLEAR:
        return None
    return torch.tensordot(basis.new_tensor(solution.x), basis, 1)
