"""Quadratic models of an objective, and their minimum under a penalty that has kinks."""

from collections.abc import Iterator

import torch
from torch import Tensor

from torchlogit.objective import sparse_hessian
from torchlogit.objective.coordinates import with_bias
from torchlogit.objective.objective import Objective
from torchlogit.objective.penalty import Penalty
from torchlogit.runtime.vectors import inner, read, scalar
from torchlogit.solvers.linear_algebra import (
    Iterate,
    cholesky,
    conjugate_gradients,
    largest_eigenvalue,
)
from torchlogit.solvers.preconditioners import survey

_TINY = 1e-30  # keeps the diagonal of an empty column positive
_FACE_SHARE, _FACE_PRODUCTS = 0.0025, 60  # conjugate gradients on the nonzeros end at either
_LENGTHS = (1, 1 / 3, 1 / 10, 1 / 40)  # lengths of a step to try beyond its first zero
_ROUNDS = 30  # of finding the nonzeros and solving for them
_DESCENT_STEPS = 10  # in one round, unless the nonzeros settle sooner
_POWER_ROUNDS = 4  # an underestimate only costs a halving of the rate
_LARGEST_ON_HOST = 2**20  # entries; for fewer, a GPU's many small steps each end in a wait
_PIVOT_ROUNDS = 6  # of dropping at once every coefficient that would change its sign


class ImplicitModel:
    """The Hessian as a product that costs a pass over the data."""

    def __init__(self, objective: Objective, theta: Tensor, damping: float) -> None:
        self.objective, self.point = objective, objective.evaluate(theta)
        total, mean, spread = survey(objective, self.point, spread=True)
        coordinates = objective.coordinates
        squares = (spread + total[:, None] * (mean - coordinates.centre) ** 2) * coordinates.gain**2
        self.diagonal = with_bias(squares, total) + objective.penalty.l2 + _TINY
        self._damping = damping * self.diagonal

    def times(self, direction: Tensor) -> Tensor:
        product = self.objective.hessian_product(self.point, direction)
        return product.addcmul_(self._damping, direction)

    def face_points(
        self, theta: Tensor, signs: Tensor, face: Tensor, slope: Tensor
    ) -> Iterator[Tensor]:
        """Points to try, which keep theta's `signs` or become zero, and differ only on `face`."""

        def enough(iterate: Iterate) -> bool:
            return iterate.products >= _FACE_PRODUCTS or read(iterate.share)[0] <= _FACE_SHARE

        step = conjugate_gradients(
            lambda v: self.times(v) * face, lambda v: v / self.diagonal, -slope * face, enough
        ).solution
        reach = _reach(theta, step, signs)
        # Up to the first zero the model surely falls; further often pays too.
        first = min(1.0, float(reach.min()))
        for size in [*(size for size in _LENGTHS if size > first), first]:
            yield (theta + size * step).where(reach > size, 0)


class ExplicitModel:
    """The Hessian as a matrix, so that the data is read once."""

    def __init__(self, blocks: Tensor, outputs: int) -> None:
        self.blocks = blocks.cpu() if blocks.numel() <= _LARGEST_ON_HOST else blocks
        self.diagonal = self.blocks.diagonal(dim1=1, dim2=2).reshape(outputs, -1)

    @classmethod
    def of(cls, objective: Objective, theta: Tensor, damping: float) -> "ExplicitModel":
        if sparse_hessian.pays(objective):
            blocks = sparse_hessian.penalised_hessian(objective, theta)
        else:
            blocks = objective.penalised_hessian(theta)
        blocks.diagonal(dim1=1, dim2=2).mul_(1 + damping).add_(_TINY)
        return cls(blocks, len(theta))

    def times(self, direction: Tensor) -> Tensor:
        return (direction.reshape(len(self.blocks), 1, -1) @ self.blocks).view_as(direction)

    def face_points(
        self, theta: Tensor, signs: Tensor, face: Tensor, slope: Tensor
    ) -> Iterator[Tensor]:
        for method in (_drop_crossers, _follow_active_set):
            point = theta.clone(memory_format=torch.contiguous_format)
            parts = (each.reshape(len(self.blocks), -1) for each in (point, signs, face, slope))
            for block, values, sign, free, pull in zip(self.blocks, *parts, strict=True):
                index = free.nonzero()[:, 0]
                values[index] = method(
                    _within(block, index), values[index], sign[index], pull[index]
                )
            yield point


def _within(matrix: Tensor, index: Tensor) -> Tensor:
    return matrix.index_select(0, index).index_select(1, index)


def _drop_crossers(hessian: Tensor, theta: Tensor, signs: Tensor, slope: Tensor) -> Tensor:
    """Solve, zero all that changed sign, and solve again. It is quick, but may not descend."""
    kept = torch.arange(len(theta), device=theta.device)
    point = theta
    for _ in range(_PIVOT_ROUNDS):
        factor = cholesky(_within(hessian, kept), torch.float64)[0]
        point = torch.zeros_like(theta)
        point[kept] = theta[kept]
        pull = torch.addmv(slope, hessian, point - theta)[kept, None]
        point[kept] -= torch.cholesky_solve(pull, factor)[:, 0]
        crossed = point * signs < 0
        if not crossed.any():
            break
        kept = kept[~crossed[kept]]
    return point


def _follow_active_set(hessian: Tensor, theta: Tensor, signs: Tensor, slope: Tensor) -> Tensor:
    """Take the Newton step. Where a coefficient reaches zero, pin it there and turn."""
    factor = cholesky(hessian, torch.float64)[0]
    step = -torch.cholesky_solve(slope[:, None], factor)[:, 0]
    inverse = turns = None
    for pinned in range(len(theta)):
        size, place = _reach(theta, step, signs).min(0)
        if size >= 1:
            break
        if inverse is None or turns is None:
            inverse, turns = torch.cholesky_inverse(factor), torch.empty_like(factor).contiguous()
        # The inverse Hessian's column, given those already pinned.
        column = (inverse[:, place] - turns[:pinned, place] @ turns[:pinned]) * (
            theta != 0
        ).logical_or(signs == 0)
        turns[pinned] = column * column[place].clamp(min=1e-300).rsqrt()
        theta = torch.addcmul(theta, size, step)
        step = (1 - size) * (step - column * (step[place] / column[place])).nan_to_num(0, 0, 0)
        theta[place] = step[place] = 0
    return theta + step


def _reach(theta: Tensor, step: Tensor, signs: Tensor) -> Tensor:
    """How much of the step takes each coefficient to zero."""
    return torch.where(step * signs < 0, -theta / step, torch.inf)


Model = ImplicitModel | ExplicitModel


class Subproblem:
    """Minimise gradient . d + d . H d / 2 + the penalty's kinks at start + d, over d.

    Proximal gradient steps find which coefficients are nonzero; Newton steps then solve for those.
    """

    def __init__(self, model: Model, penalty: Penalty, start: Tensor, gradient: Tensor) -> None:
        device, self.home = model.diagonal.device, start.device
        self.model, self.penalty = model, penalty.to(device)
        self.theta, self.gradient = start.to(device), gradient.to(device)
        root = model.diagonal.rsqrt()
        self.rate = root**2 / largest_eigenvalue(
            lambda v: root * model.times(root * v), self.theta, _POWER_ROUNDS
        )

    def solve(self, tolerance: float) -> Tensor:
        goal = tolerance * self._distance()
        for _ in range(_ROUNDS):
            self._descend()
            self._solve_nonzeros()
            if self._distance() <= goal:
                break
        return self.theta.to(self.home, non_blocking=True)

    def _distance(self) -> float:
        violation = self.penalty.violation(self.theta, self.gradient)
        return float((violation.square() / self.model.diagonal).sum().sqrt())

    def _try(self, theta: Tensor) -> bool:
        """Move to `theta` if that lowers the model."""
        step = theta - self.theta
        product = self.model.times(step)
        kinks = self.penalty.kink_rise(self.theta, theta)
        if lower := bool(inner(step, self.gradient + product / 2) + scalar(kinks) <= 0):
            self.theta, self.gradient = theta, self.gradient + product
        return lower

    def _descend(self) -> None:
        """Accelerated proximal gradient, restarted if it overshoots (Beck and Teboulle, 2009)."""
        run, theta, gradient = 0, self.theta, self.gradient
        for _ in range(_DESCENT_STEPS):
            momentum = run / (run + 3)
            ahead = self.theta + momentum * (self.theta - theta)
            slope = self.gradient + momentum * (self.gradient - gradient)
            theta, gradient = self.theta, self.gradient
            if self._try(self.penalty.proximal(ahead - self.rate * slope, self.rate)):
                run += 1
                if run > 1 and torch.equal(theta.sign(), self.theta.sign()):
                    return
            elif run:
                run = 0
            else:
                self.rate = self.rate / 2

    def _solve_nonzeros(self) -> None:
        free, signs, slope = self.penalty.face(self.theta)
        for point in self.model.face_points(self.theta, signs, free, self.gradient + slope):
            if self._try(point):
                break
