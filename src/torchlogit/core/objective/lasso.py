"""The penalties with kinks that treat each coefficient by itself: the L1 term, and bounds."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from torchlogit.core.objective.coordinates import feature_part
from torchlogit.core.objective.penalty import TINY_STRENGTH, Penalty
from torchlogit.runtime.process import cached_property

_ROUNDING = 1e-14  # of a bound, on its way to a solver's coordinates and back


def within(values: Tensor, low: Tensor, high: Tensor) -> Tensor:
    """Clamp values, and put those that miss a bound only by rounding exactly there."""
    for bound in (low, high):
        values = bound.where(values.isclose(bound, _ROUNDING, 0), values)
    return values.clamp(low, high)


class Face(NamedTuple):
    """The piece around a theta on which a penalty is smooth. Each is in the shape of theta."""

    free: Tensor  # whether a parameter can move without leaving the piece
    low: Tensor  # how far it can go
    high: Tensor
    slope: Tensor  # of the term that is not smooth

    def reach(self, theta: Tensor, step: Tensor) -> tuple[Tensor, Tensor]:
        """Return how much of a step takes each parameter to an edge, and that edge."""
        edge = self.low.where(step < 0, self.high)
        return ((edge - theta) / step).where(step != 0, math.inf), edge


@dataclass(frozen=True)
class Lasso(Penalty):
    """Adds sum(l1 * |theta|), which with a weight decay makes the elastic net."""

    l1: Tensor

    smooth = False
    couples: ClassVar[bool] = False  # whether columns and outputs leave zero in groups

    def value(self, theta: Tensor) -> Tensor:
        return torch.addcmul(self.l1, self._half_l2, size := theta.abs()).mul_(size).sum()

    def kink_rise(self, theta: Tensor, other: Tensor) -> Tensor:
        """Return how much more the L1 term is at `other` than at theta."""
        return (self.l1 * (other.abs() - theta.abs())).sum()

    def proximal(self, theta: Tensor, rate: Tensor | float) -> Tensor:
        reach = rate * self.l1
        return theta - theta.clamp(-reach, reach)

    def violation(self, theta: Tensor, gradient: Tensor) -> Tensor:
        signs = theta.sign()
        # At zero the L1 term takes up as much of the gradient as it can.
        room = torch.addcmul(self.l1, self.l1, signs.abs(), value=-1)
        return torch.addcmul(gradient, self.l1, signs).sub_(gradient.clamp(-room, room))

    def pull(self, gradient: Tensor) -> Tensor:
        """Return how many times the L1 term it would take to hold each parameter at zero.

        The largest is the gradient's dual norm. A parameter that the term spares gets zero.
        """
        return gradient.abs().mul_(self._inverse_l1)

    def urgency(self, violation: Tensor) -> Tensor:
        """Return how much each parameter wants to join a working set."""
        return violation.abs()

    def gap(self, theta: Tensor, violation: Tensor, value: Tensor | float) -> Tensor:
        # By convexity the distance is at most violation . (theta - optimum), and the optimum's L1
        # term is no more than the value here.
        along = (violation * (self.l1 > 0) * theta).sum((-2, -1))
        by_l1 = along + self.pull(violation).amax((-2, -1)) * value
        return super().gap(theta, violation, value).minimum(by_l1)

    @cached_property
    def firmness(self) -> Tensor:
        return feature_part(self.l2 + self.l1.square())

    def in_use(self, theta: Tensor) -> Tensor:
        """Say which parameters the penalty does not hold at zero."""
        return theta.bool().logical_or_(self._spared)

    def face(self, theta: Tensor) -> Face:
        signs, (low, high) = theta.sign() * (self.l1 > 0), self.limits
        low, high = low.clamp(min=0).where(signs > 0, low), high.clamp(max=0).where(signs < 0, high)
        return Face(self.in_use(theta) & (low < theta) & (theta < high), low, high, self.l1 * signs)

    def curvature(self, theta: Tensor) -> tuple[Tensor | float, Callable[[Tensor], Tensor | float]]:
        """Return about the diagonal of the L1 term's Hessian on its face, and products with it."""
        return 0.0, lambda _: 0.0

    @cached_property
    def limits(self) -> tuple[Tensor, Tensor]:
        """The least and the most that each parameter may be."""
        far = torch.full_like(self.l1, math.inf)
        return -far, far

    @cached_property
    def _spared(self) -> Tensor:
        return self.l1 == 0

    @cached_property
    def _inverse_l1(self) -> Tensor:
        return (self.l1 > 0) / self.l1.clamp(min=TINY_STRENGTH)


@dataclass(frozen=True)
class Bounded(Lasso):
    """Keeps each parameter between two bounds. Its L1 term may be zero."""

    low: Tensor
    high: Tensor

    def allowed(self, theta: Tensor) -> Tensor:
        return theta.clamp(self.low, self.high)

    def snapped(self, theta: Tensor) -> Tensor:
        return within(theta, self.low, self.high)

    def blocked(self, direction: Tensor) -> Tensor:
        bounded = (self.low.isfinite(), self.high.isfinite())
        return torch.cat([direction * bounded[0], -direction * bounded[1]]).flatten()

    def proximal(self, theta: Tensor, rate: Tensor | float) -> Tensor:
        return self.allowed(super().proximal(theta, rate))

    def violation(self, theta: Tensor, gradient: Tensor) -> Tensor:
        # A bound takes up whatever pushes against it.
        violation = super().violation(theta, gradient)
        held = (theta <= self.low).where(violation > 0, theta >= self.high)
        return violation.masked_fill_(held, 0)

    def gap(self, theta: Tensor, violation: Tensor, value: Tensor | float) -> Tensor:
        return (Lasso if self._has_l1 else Penalty).gap(self, theta, violation, value)

    @cached_property
    def limits(self) -> tuple[Tensor, Tensor]:
        return self.low, self.high

    @cached_property
    def _spared(self) -> Tensor:
        return (self.l1 == 0) & (self.low < 0) & (self.high > 0)

    @cached_property
    def _has_l1(self) -> bool:
        return bool(self.l1.any())
