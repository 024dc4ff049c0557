"""The minimum of a quadratic model under the group lasso, with its Hessian written out.

Each group is turned to the eigenvectors of its own block, which leaves its norm as it is and makes
its exact minimum a root in one variable (Yang and Hastie, 2024).
"""

from functools import partial

import numpy as np
import torch
from torch import Tensor

from torchlogit.core.objective.group_lasso import GroupLasso
from torchlogit.core.solvers.linear_algebra import cholesky
from torchlogit.core.solvers.quadratic import ROUNDS, SWEEPS, WrittenOut, free_sweeps

_HALVINGS = 20  # of a Newton step, before it is given up


class ByGroups(WrittenOut):
    """The penalty ties the outputs together, so their blocks are solved as one."""

    def minimum(self, penalty: GroupLasso, theta: Tensor, gradient: Tensor, share: float) -> Tensor:  # type: ignore[override]
        parts = torch.stack([penalty.l1.expand_as(theta), theta, gradient]).cpu().flatten(1)
        l1, start, slope = parts.numpy()
        groups = np.where(l1 > 0, np.tile(penalty.groups.cpu().numpy(), len(theta)), -1)
        order = groups.argsort(kind="stable")  # the parameters with no penalty come first
        groups, scale = groups[order], np.where(l1 > 0, l1, 1)[order]
        hessian = torch.block_diag(*self.blocks).numpy()[order][:, order] / scale / scale[:, None]
        starts = np.append(0, np.flatnonzero(np.diff(groups, prepend=-1, append=-2)))
        hessian = np.ascontiguousarray(hessian)
        bases = _turn(hessian, starts)
        values, slope = start[order] * scale, slope[order] / scale
        for places, basis in bases:
            for vector in (values, slope):
                vector[places] = (vector[places][:, None] @ basis)[:, 0]
        _solve(hessian, starts, values, slope, share)
        for places, basis in bases:
            values[places] = (basis @ values[places][..., None])[..., 0]
        start[order] = values / scale
        return parts[1].view_as(theta).to(theta.device, non_blocking=True)


def _turn(hessian: np.ndarray, starts: np.ndarray) -> list[tuple[np.ndarray, np.ndarray]]:
    """Make each group's own block diagonal, and return the eigenvectors that did so.

    Groups of one size go together: their places, (groups, size), and their bases.
    """
    bases, sizes = [], np.diff(starts)
    for size in np.unique(sizes[sizes > 1]):
        places = starts[:-1][sizes == size, None] + np.arange(size)
        own = places[:, :, None], places[:, None]
        curvatures, basis = np.linalg.eigh(hessian[own])
        for side in (hessian, hessian.T):
            side[places] = basis.swapaxes(1, 2) @ side[places]
        least = np.finfo(float).eps * curvatures[:, -1:]
        hessian[own] = np.eye(size) * curvatures.clip(min=least)[:, None]
        bases.append((places, basis))
    return bases


def _solve(
    hessian: np.ndarray, starts: np.ndarray, theta: np.ndarray, gradient: np.ndarray, share: float
) -> None:
    """Move theta by sweeps over the groups. Where they crawl, take Newton steps on those in use."""
    from torchlogit.core.solvers.sweeps import over_groups

    first = torch.from_numpy(np.stack([theta, gradient]))[:, None]
    pulls, curvatures = np.empty((2, len(theta)))
    sweep = partial(over_groups, hessian, starts, theta, gradient, pulls, curvatures)
    if sweep(share**2, free_sweeps(hessian.size)):
        return
    matrix, values, slope = map(torch.from_numpy, (hessian, theta[None], gradient[None]))
    groups = torch.from_numpy(np.repeat(np.arange(len(starts) - 1), np.diff(starts)))
    penalty = GroupLasso(torch.zeros_like(values[0]), (groups > 0).double(), groups)
    scale = matrix.diagonal().rsqrt()
    goal = share * (penalty.violation(*first) * scale).norm()
    for _ in range(ROUNDS):
        _newton_step(matrix, penalty, values, slope)
        if (penalty.violation(values, slope) * scale).norm() <= goal:
            return
        sweep(share**2, SWEEPS)


def _newton_step(hessian: Tensor, penalty: GroupLasso, theta: Tensor, gradient: Tensor) -> None:
    """Move theta, and its gradient with it. Both are (1, parameters)."""
    free, *_, slope = penalty.face(theta)
    index, inverse = free[0].nonzero()[:, 0], penalty.curvature(theta)[0]
    assert isinstance(inverse, Tensor)
    unit, groups, inverse = slope[0, index], penalty.groups[index], inverse[index]
    within = hessian[index][:, index] + inverse.diag()
    within -= (groups == groups[:, None]) * torch.outer(unit * inverse, unit)
    pull = (gradient + slope)[0, index, None]
    step = torch.zeros_like(theta)
    step[0, index] = -torch.cholesky_solve(pull, cholesky(within, torch.float64)[0])[:, 0]
    product = step @ hessian
    for _ in range(_HALVINGS):
        if (step * (gradient + product / 2)).sum() + penalty.kink_rise(theta, theta + step) < 0:
            theta += step
            gradient += product
            return
        step, product = step / 2, product / 2
