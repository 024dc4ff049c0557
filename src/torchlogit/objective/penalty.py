"""The elastic-net penalty, with a strength for each column."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor


class Strengths(NamedTuple):
    """As the user gives them."""

    weight_decay: float = 0.0
    l1: float = 0.0


@dataclass(frozen=True)
class Penalty:
    """sum(l2 / 2 * theta^2 + l1 * |theta|). Each is (features + 1,), and spares the bias."""

    l2: Tensor
    l1: Tensor
    has_l1: bool

    def at(self, places: Tensor) -> "Penalty":
        """The penalty on some of the parameters."""
        return Penalty(self.l2[places], self.l1[places], self.has_l1)

    def l2_like(self, other: Tensor) -> Tensor:
        return self._narrow_l2 if other.dtype == torch.float32 else self.l2

    @cached_property
    def _narrow_l2(self) -> Tensor:
        return self.l2.float()

    def value(self, theta: Tensor) -> Tensor:
        value = (self.l2 * theta * theta).sum() / 2
        return value + (self.l1 * theta.abs()).sum() if self.has_l1 else value

    def shrink(self, theta: Tensor, step: Tensor | float) -> Tensor:
        """The proximal map of the L1 part, which is what makes zeros exact."""
        reach = step * self.l1
        return theta - theta.clamp(-reach, reach)

    def violation(self, theta: Tensor, gradient: Tensor) -> Tensor:
        """The smallest subgradient, given the smooth part's gradient. Zero only at the optimum."""
        return torch.where(theta == 0, self.shrink(gradient, 1), gradient + self.l1 * theta.sign())
