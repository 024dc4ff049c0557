"""The group lasso (Yuan and Lin, 2006; Meier, van de Geer and Bühlmann, 2008)."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from torchlogit.core.objective.lasso import Face, Lasso

_TINY = 1e-30  # a squared norm that stands for zero, where the root has no derivative
_ROOT_STEPS = 12  # of Newton's method, which doubles its digits at each from the first


def norms(values: Tensor, groups: Tensor) -> Tensor:
    """Return the norm of each group, over all outputs. Every group's number is below `len(groups)`.

    (outputs, columns) -> (columns,), with zeros for the numbers that no group has.
    """
    squares = _group_sums(values.square(), groups)
    return squares.clamp(min=_TINY).sqrt() * (squares > 0)


def _group_sums(values: Tensor, groups: Tensor) -> Tensor:
    return values.new_zeros(len(groups)).index_add(0, groups, values.sum(0))


@dataclass(frozen=True)
class GroupLasso(Lasso):
    """Adds the norm of l1 * theta within each group of columns, over all the outputs."""

    groups: Tensor  # a number for each column, as `norms` takes them

    couples = True

    def at(self, places: Tensor) -> Self:
        """All the outputs have the same places."""
        places = places.view(-1, places.shape[-1])[0]
        groups = self.groups[places].unique(return_inverse=True)[1]
        return type(self)(self.l2[places], self.l1[places], groups)

    def value(self, theta: Tensor) -> Tensor:
        return theta.square().mul_(self._half_l2).sum() + norms(self.l1 * theta, self.groups).sum()

    def kink_rise(self, theta: Tensor, other: Tensor) -> Tensor:
        # As a difference of squares, which keeps the digits of a small step.
        rise = _group_sums(self.l1.square() * (other - theta) * (other + theta), self.groups)
        sizes = norms(self.l1 * theta, self.groups) + norms(self.l1 * other, self.groups)
        return (rise / sizes.clamp(min=_TINY)).sum()

    def proximal(self, theta: Tensor, rate: Tensor | float) -> Tensor:
        """A group's new norm is the root of a secular equation (Moré and Sorensen, 1983)."""
        scaled, reach = self.l1 * theta, (rate * self.l1.square()).clamp(min=_TINY)
        size = torch.zeros_like(self.l1)
        for _ in range(_ROOT_STEPS):
            squares = (scaled / (size + reach)).square_()
            total, slope = (self._spread(each) for each in (squares, squares / (size + reach)))
            size = (size + total * (total.sqrt() - 1) / slope.clamp(min=_TINY)).relu_()
        return (theta * size / (size + reach)).where(self.l1 > 0, theta)

    def violation(self, theta: Tensor, gradient: Tensor) -> Tensor:
        free, *_, slope = self.face(theta)
        left = (1 - 1 / self.pull(gradient)).relu_()  # at zero, the term takes up the rest
        return (gradient + slope).where(free, gradient * left)

    def pull(self, gradient: Tensor) -> Tensor:
        return self._spread(super().pull(gradient).square_()).sqrt_().expand_as(gradient)

    def urgency(self, violation: Tensor) -> Tensor:
        return self._spread(violation.square()).sqrt_().repeat(len(violation), 1)

    def in_use(self, theta: Tensor) -> Tensor:
        return ((self._sizes(theta) > 0) | self._spared).expand_as(theta)

    def face(self, theta: Tensor) -> Face:
        slope = self.l1.square() * theta / self._sizes(theta).clamp(min=_TINY)
        far = torch.full_like(theta, math.inf)
        return Face(self.in_use(theta), -far, far, slope)

    def curvature(self, theta: Tensor) -> tuple[Tensor | float, Callable[[Tensor], Tensor | float]]:
        sizes, slope = self._sizes(theta), self.face(theta).slope
        inverse = (sizes > 0) / sizes.clamp(min=_TINY)
        diagonal = self.l1.square() * inverse

        def times(direction: Tensor) -> Tensor:
            return diagonal * direction - slope * inverse * self._spread(slope * direction)

        return diagonal, times

    def _sizes(self, theta: Tensor) -> Tensor:
        return norms(self.l1 * theta, self.groups)[self.groups]

    def _spread(self, values: Tensor) -> Tensor:
        """Return for each column the sum over its group and all outputs."""
        return _group_sums(values, self.groups)[self.groups]
