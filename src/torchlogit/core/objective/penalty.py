"""The weight decay, which every penalty extends.

Each has a strength for every column, (features + 1,), and spares the bias.
"""

from dataclasses import dataclass, fields, replace
from typing import ClassVar, NamedTuple, Self

import torch
from torch import Tensor

from torchlogit.core.objective.coordinates import feature_part, with_bias
from torchlogit.runtime.process import cached_property

TINY_STRENGTH = 1e-300  # stands for a strength of zero, where that would be divided by


class Strengths(NamedTuple):
    """As the user gives them."""

    weight_decay: float = 0.0
    l1: float = 0.0


@dataclass(frozen=True)
class Penalty:
    """The weight decay, sum(l2 / 2 * theta^2). A subclass adds a term that is not smooth."""

    l2: Tensor

    smooth: ClassVar[bool] = True  # whether Newton's method applies, or else a proximal one

    def value(self, theta: Tensor) -> Tensor:
        return theta.square().mul_(self._half_l2).sum()

    def allowed(self, theta: Tensor) -> Tensor:
        """Return the nearest theta that is within any bounds."""
        return theta

    def snapped(self, theta: Tensor) -> Tensor:
        """Return a theta that came from the user's units, with what was at a bound there again."""
        return theta

    def blocked(self, direction: Tensor) -> Tensor:
        """Return linear functions of a direction. If none is negative, no bound ever stops it."""
        return direction.new_zeros(0)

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
        return with_bias((self.firmness > 0) / feature_part(self.l2).clamp(min=TINY_STRENGTH), 0.0)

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
