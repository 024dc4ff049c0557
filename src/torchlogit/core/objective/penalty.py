"""The penalties. Each has a strength for every column, (features + 1,), and spares the bias."""

from dataclasses import dataclass, fields, replace
from typing import ClassVar, NamedTuple, Self

import torch
from torch import Tensor

from torchlogit.core.objective.coordinates import feature_part, with_bias
from torchlogit.runtime.process import cached_property

_TINY = 1e-300  # stands for a strength of zero, where that would be divided by
_LARGEST_L2 = 1e200  # a column of tiny spread is held at zero by less, and more would overflow


class Strengths(NamedTuple):
    """As the user gives them."""

    weight_decay: float = 0.0
    l1: float = 0.0

    def penalty(self, stretch: Tensor, free: Tensor) -> "Penalty":
        """Return the penalty on a theta whose penalised coefficients are `stretch` times it."""
        # Any strength will do for a held parameter: its gradient is always zero.
        l2 = with_bias((self.weight_decay * stretch**2).clamp(max=_LARGEST_L2), 0.0).where(free, 1)
        if not self.l1:
            return Penalty(l2)
        return Lasso(l2, with_bias(self.l1 * stretch, 0.0).where(free, self.l1))


@dataclass(frozen=True)
class Penalty:
    """The weight decay, sum(l2 / 2 * theta^2). A subclass adds a term that is not smooth."""

    l2: Tensor

    smooth: ClassVar[bool] = True  # whether Newton's method applies, or else a proximal one

    def value(self, theta: Tensor) -> Tensor:
        return theta.square().mul_(self._half_l2).sum()

    def proximal(self, theta: Tensor, rate: Tensor | float) -> Tensor:
        """Apply the proximal map of the term that is not smooth."""
        return theta

    def violation(self, theta: Tensor, gradient: Tensor) -> Tensor:
        """Return the smallest subgradient, from the smooth terms' gradient. The optimum's is 0."""
        return gradient

    def gap(self, theta: Tensor, violation: Tensor, value: Tensor | float) -> Tensor:
        """Bound how far the objective's `value` is from its optimum, if the bias is at its best.

        This is the duality gap (Boyd and Vandenberghe, 2004, section 9.1.2). The columns with no
        penalty must be at their best too. Theta may have a first dimension for the fit.
        """
        return (violation * self._compliance).mul_(violation).sum((-2, -1)) / 2

    @cached_property
    def _compliance(self) -> Tensor:
        return with_bias((self.firmness > 0) / feature_part(self.l2).clamp(min=_TINY), 0.0)

    @cached_property
    def firmness(self) -> Tensor:
        """How hard each column is held, as a curvature. It is zero with no penalty. (features,)"""
        return feature_part(self.l2)

    def at(self, places: Tensor) -> Self:
        """Return the penalty on some of the parameters."""
        return replace(self, **{f.name: getattr(self, f.name)[places] for f in fields(self)})

    def l2_like(self, other: Tensor) -> Tensor:
        return self._narrow_l2 if other.dtype == torch.float32 else self.l2

    @cached_property
    def _half_l2(self) -> Tensor:
        return self.l2 / 2

    @cached_property
    def _narrow_l2(self) -> Tensor:
        return self.l2.float()


class Face(NamedTuple):
    """Each is in the shape of theta."""

    free: Tensor  # whether a parameter can move without leaving the piece
    signs: Tensor  # the sign that it must keep, or 0 for any
    slope: Tensor  # of the term that is not smooth


@dataclass(frozen=True)
class Lasso(Penalty):
    """Adds sum(l1 * |theta|), which with a weight decay makes the elastic net."""

    l1: Tensor

    smooth = False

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

    def gap(self, theta: Tensor, violation: Tensor, value: Tensor | float) -> Tensor:
        # By convexity the distance is at most violation . (theta - optimum), and the optimum's L1
        # term is no more than the value here.
        penalised = violation * (self.l1 > 0)
        worst = (penalised.abs() / self.l1.clamp(min=_TINY)).amax((-2, -1))
        along = (penalised * theta).sum((-2, -1))
        return super().gap(theta, violation, value).minimum(along + worst * value)

    @cached_property
    def firmness(self) -> Tensor:
        return feature_part(self.l2 + self.l1.square())

    def in_use(self, theta: Tensor) -> Tensor:
        """Say which parameters the L1 term does not hold at zero."""
        return theta.bool().logical_or_(self._spared)

    @cached_property
    def _spared(self) -> Tensor:
        return self.l1 == 0

    def face(self, theta: Tensor) -> Face:
        """Describe the piece around theta on which the penalty is smooth."""
        signs = theta.sign() * (self.l1 > 0)
        return Face(self.in_use(theta), signs, self.l1 * signs)
