"""Quadratic models of an objective on a working set, and their minimum under an L1 penalty.

Each `minimum` is of gradient . d + d . H d / 2 + the L1 term at theta + d. It may leave a `share`
of the violation that theta has. Its arguments are (outputs, coefficients), with the bias last.
"""

from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Self

import numpy as np
import torch
from torch import Tensor

from torchlogit.core.matrix.chunk import Chunk
from torchlogit.core.matrix.sparse import Sparse
from torchlogit.core.objective.coordinates import feature_part
from torchlogit.core.objective.lasso import Bounded, Face, Lasso
from torchlogit.core.objective.objective import Local, Objective, Point
from torchlogit.core.solvers.linear_algebra import cholesky
from torchlogit.core.solvers.preconditioners import weighted_curvature
from torchlogit.runtime.lanes import across

if TYPE_CHECKING:
    from scipy.sparse import csr_array

TINY = 1e-30  # keeps the diagonal of an empty column positive
ROUNDS = 30  # of finding the nonzeros and solving for them
SWEEPS = 100  # of coordinate descent, after which it is taken to be crawling
_FREE_SWEEPS = 4e6  # more, divided by the Hessian's entries, take less time than one exact step


@dataclass(frozen=True)
class WrittenOut:
    """The Hessian as matrices on the host, so that the data is read once."""

    blocks: Tensor

    @classmethod
    def of(cls, objective: Objective, point: Point, places: Tensor, damping: float) -> Self:
        columns = feature_part(places)
        is_shared = len(columns) == 1 or bool((columns == columns[0]).all())
        blocks = objective.hessian(point, columns=columns[0] if is_shared else columns)
        diagonal = blocks.diagonal(dim1=1, dim2=2).view_as(places)
        diagonal.add_(objective.penalty.l2[places]).mul_(1 + damping).add_(TINY)
        return cls(blocks.cpu())

    def minimum(self, penalty: Lasso, theta: Tensor, gradient: Tensor, share: float) -> Tensor:
        parts = torch.stack([penalty.l1, *penalty.limits, theta, gradient]).cpu()
        l1, low, high, target, slope = parts.view(len(parts), len(self.blocks), -1)

        def solve(at: int) -> None:
            own = Bounded(torch.zeros_like(l1[at]), l1[at], low[at], high[at])
            _solve(self.blocks[at], own, target[at], slope[at], share)

        list(across(solve, range(len(self.blocks))))
        return target.view_as(theta).to(theta.device, non_blocking=True)


def free_sweeps(entries: int) -> int:
    """Return how many sweeps over a Hessian of this size are worth trying first."""
    return SWEEPS + int(_FREE_SWEEPS / entries)


def _solve(
    hessian: Tensor, penalty: Bounded, theta: Tensor, gradient: Tensor, share: float
) -> None:
    """Move theta by coordinate descent. Where that crawls, solve for the nonzeros exactly."""
    from torchlogit.core.solvers.sweeps import over_hessian

    l1, (low, high) = penalty.l1.numpy(), (each.numpy() for each in penalty.limits)
    sweep = partial(over_hessian, hessian.numpy(), l1, low, high, theta.numpy(), gradient.numpy())
    first = theta.clone(), gradient.clone()
    if sweep(share**2, free_sweeps(hessian.numel())):
        return
    scale = hessian.diagonal().rsqrt()
    goal = share * (penalty.violation(*first) * scale).norm()
    for _ in range(ROUNDS):
        face = penalty.face(theta)
        index = face.free.nonzero()[:, 0]
        rows = hessian.index_select(0, index)
        within, pull = rows.index_select(1, index), (gradient + face.slope)[index]
        end = _follow_active_set(within, theta[index], Face(*(each[index] for each in face)), pull)
        step = end - theta[index]
        if step @ (pull + within @ step / 2) < 0:
            theta.index_copy_(0, index, end)
            gradient += step @ rows
        if (penalty.violation(theta, gradient) * scale).norm() <= goal:
            return
        sweep(share**2, SWEEPS)


def _follow_active_set(hessian: Tensor, theta: Tensor, face: Face, slope: Tensor) -> Tensor:
    """Take the Newton step. Where a coefficient reaches its face's edge, pin it there and turn."""
    factor = cholesky(hessian, torch.float64)[0]
    step = -torch.cholesky_solve(slope[:, None], factor)[:, 0]
    inverse = turns = None
    for pinned in range(len(theta)):
        reach, edges = face.reach(theta, step)
        size, place = reach.min(0)
        if size >= 1:
            break
        if inverse is None or turns is None:
            inverse, turns = torch.cholesky_inverse(factor), torch.empty_like(factor).contiguous()
        # The inverse Hessian's column, given those already pinned.
        column = (inverse[:, place] - turns[:pinned, place] @ turns[:pinned]) * face.free
        turns[pinned] = column * column[place].clamp(min=1e-300).rsqrt()
        theta = torch.addcmul(theta, size, step)
        step = (1 - size) * (step - column * (step[place] / column[place])).nan_to_num(0, 0, 0)
        theta[place], step[place], face.free[place] = edges[place], 0, False
    return (theta + step).clamp_(face.low, face.high)


@dataclass
class ByColumns:
    """The Hessian of independent outputs, left as the sparse columns that it is made of."""

    objective: Objective
    point: Point
    places: Tensor
    damping: float
    crawled: bool = False  # whether the last `minimum` ran out of sweeps

    @staticmethod
    def serves(objective: Objective) -> bool:
        rows = objective.rows
        here = rows.device.type == "cpu" and rows.ranks.size == 1 and not rows.streamed
        return here and objective.family.separable and isinstance(rows.chunks[0].x, Sparse)

    def minimum(self, penalty: Lasso, theta: Tensor, gradient: Tensor, share: float) -> Tensor:
        objective, target = self.objective, theta.clone()

        def curved(chunk: Chunk, local: Local) -> Tensor:
            return weighted_curvature(objective, chunk, local).T

        curvature = torch.cat(list(objective.across(self.point, curved)), 1).double()
        parts = (self.places, curvature / objective.rows.total, penalty.l2, penalty.l1)
        arrays = [each.numpy() for each in (*parts, *penalty.limits, gradient, target)]

        def solve(output: int) -> bool:
            return self._solve(share, *(each[output] for each in arrays))

        self.crawled = not all(list(across(solve, range(len(theta)))))
        return target

    def _solve(
        self,
        share: float,
        places: np.ndarray,
        curvature: np.ndarray,
        l2: np.ndarray,
        l1: np.ndarray,
        low: np.ndarray,
        high: np.ndarray,
        gradient: np.ndarray,
        theta: np.ndarray,
    ) -> bool:
        """Move one output's theta. Centred under the curvature, the columns leave the bias free."""
        from torchlogit.core.solvers.sweeps import over_columns

        coordinates, columns = self.objective.coordinates, places[:-1]
        gain = coordinates.gain.numpy()[columns]
        x = self._columns(columns)
        x.data *= gain.repeat(np.diff(x.indptr))
        total = curvature.sum() + TINY
        sums, squares = x @ curvature, x.power(2) @ curvature
        means = sums / total * coordinates.intercept
        ridge = l2[:-1] + self.damping * squares + TINY
        offsets = means - coordinates.centre.numpy()[columns] * gain
        weights, start, pulls = theta[:-1], theta[:-1].copy(), np.zeros_like(curvature)
        solved = over_columns(
            x.indptr.astype(np.uint64),  # Numba checks every signed index for being negative
            x.indices.astype(np.uint32),
            x.data,
            curvature,
            means,
            (squares - means * sums).clip(min=0) + ridge,
            ridge,
            l1[:-1],
            low[:-1],
            high[:-1],
            weights,
            start,
            gradient[:-1] - offsets * gradient[-1],
            pulls,
            share**2,
            2 * SWEEPS,
        )
        if coordinates.intercept:
            theta[-1] -= gradient[-1] / total + offsets @ (weights - start)
        return solved

    def _columns(self, columns: np.ndarray) -> "csr_array":
        """Return a copy of some columns of all the chunks, as the rows of a matrix."""
        from scipy import sparse

        rows = self.objective.rows
        # A stored chunk keeps its transpose from one step to the next, and a converted one may not.
        as_stored = rows.columns is None and rows.in_own_units

        def of_chunk(at: int) -> "csr_array":
            x = (rows.stored(at) if as_stored else rows.converted(at)).x
            assert isinstance(x, Sparse)
            return x.transpose.scipy()[columns]

        first, *others = rows.each(of_chunk, rows.indices)
        joined = sparse.hstack([first, *others], format="csr") if others else first
        return joined.astype(np.float64, copy=False)
