"""Ordered classes under proportional odds (McCullagh, 1980).

Output k is the log-odds of a class above k. The outputs share one row of weights, and their biases
are the cutpoints with the sign changed. A class's probability is the product of three factors: that
of passing the cutpoint below it, that of not passing the one above, and 1 - exp(-spacing) for the
spacing between the two. So the loss is that of yes/no outcomes, plus a term in the spacings alone.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from torchlogit.core.families.base import Chances, Derivatives, Family, LabelT
from torchlogit.core.families.yes_no import mistakes, rarer_chances
from torchlogit.core.matrix import kernels

if TYPE_CHECKING:
    from torchlogit.data.features.graph import Graph

_NARROWEST = 1e-15  # a spacing that has rounded to zero counts as this, to keep its class's log


@dataclass(frozen=True)
class Ordinal(Family):
    """Its curvature is that of each output, and then that of each spacing."""

    name = "ordinal"
    title = "Ordinal"
    ordered = True
    has_tests = True

    @property
    def outputs(self) -> int:
        return self.classes - 1

    @property
    def slopes(self) -> int:
        return 1

    def output_names(self, labels: Sequence[LabelT]) -> list[LabelT | str]:
        return [f"above {label}" for label in labels[:-1]]

    def arguments(self) -> Tensor:
        """A higher score argues for the upper half of the classes, and a lower for the others."""
        ranks = torch.arange(self.classes, dtype=torch.float64, device="cpu")
        return (ranks - ranks.mean()).sign()[:, None]

    def adopted(self, other: Family, order: list[int], values: Tensor) -> Tensor | None:
        return values if order == sorted(order) else None

    # The spacings among a solver's parameters

    def packed(self, weight: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
        return torch.cat([weight, _spacings(bias[None])], 1), bias[:1]

    def biases(self, weight: Tensor, bias: Tensor) -> Tensor:
        return (bias[:, None] - F.pad(weight[:, -self.spacings :].cumsum(1), (1, 0))).flatten()

    def by_slope(self, values: Tensor) -> Tensor:
        return values.sum(-1, keepdim=True)

    def packed_gradient(self, by_weight: Tensor, by_bias: Tensor) -> tuple[Tensor, Tensor]:
        later = _later_sums(by_bias)
        by_weight[..., 0, -self.spacings :] = -later[..., 1:]
        return by_weight, later[..., :1]

    # Probabilities

    def class_logits(self, logits: Tensor) -> Tensor:
        passed, not_passed = F.logsigmoid(logits), F.logsigmoid(-logits)
        between = _log_between(_spacings(logits))
        return F.pad(passed, (1, 0)) + F.pad(not_passed, (0, 1)) + F.pad(between, (1, 1))

    def onnx_class_logits(self, graph: "Graph", logits: str) -> str:
        outputs = np.eye(self.outputs)
        odds = graph.node("Exp", graph.node("MatMul", logits, np.diff(outputs)))
        between = graph.node("Log", graph.node("Max", graph.node("Sub", 1.0, odds), _NARROWEST))
        factors = (graph.log_sigmoid(logits), graph.log_sigmoid(graph.node("Neg", logits)), between)
        classes = np.eye(self.classes)
        places = np.concatenate([classes[1:], classes[:-1], classes[1:-1]])
        return graph.node("MatMul", graph.node("Concat", *factors, axis=1), places)

    # The loss and its derivatives

    @property
    def blocks(self) -> int:
        return 1

    def loss(self, logits: Tensor, targets: Tensor) -> Tensor:
        shares = self._shares(logits, targets)
        return -(shares * self.class_logits(logits)).where(shares > 0, 0).sum(1)

    def derivatives(self, logits: Tensor, targets: Tensor) -> Derivatives:
        shares = self._shares(logits, targets)
        yes, no, inner = shares[:, 1:], shares[:, :-1], shares[:, 1:-1]
        loss_if_no, chance_of_yes, chance_of_no = mistakes(logits)
        loss_if_yes = mistakes(-logits)[0]
        # A fit's rows share their spacings, and the row nearest the cutpoints has the most digits.
        spacings = _spacings(logits.index_select(0, logits[:, :1].abs().argmin(0)))
        losses = (yes * loss_if_yes + no * loss_if_no).sum(1)
        losses -= (inner * _log_between(spacings)).nan_to_num_(0, neginf=-math.inf).sum(1)
        pressure = _pressure(spacings)
        push = inner * pressure
        residual = no * chance_of_yes - yes * chance_of_no
        own = (yes + no) * chance_of_yes * chance_of_no
        return Derivatives(losses, _apart(residual, -push), _joined(own, push * (1 + pressure)))

    def hessian_product(self, curvature: Tensor, change: Tensor) -> Tensor:
        own, between = self._parts(curvature)
        stretch = between * _spacings(change)
        return _apart(change.mul_(own), stretch)

    def variances(self, curvature: Tensor) -> Tensor:
        return self.by_slope(self._parts(curvature)[0])

    def spacing_variances(self, curvature: Tensor) -> Tensor:
        own, between = self._parts(curvature)
        return _later_sums(own)[:, 1:] + between

    def hessian(self, x: Tensor, curvature: Tensor, weights: Tensor) -> Tensor:
        own, between = self._parts(curvature * weights[:, None])
        crossed = -_later_sums((own.T @ x).T)[:, 1:]  # each spacing lowers all the later outputs
        among = _later_sums(own.sum(0))[1:]
        hessian = kernels.gram(x.mul_(self.by_slope(own).sqrt_()))
        spacings = slice(-1 - self.spacings, -1)  # whose columns of `x` are zeros
        hessian[:, spacings], hessian[spacings] = crossed, crossed.T
        hessian[spacings, spacings] = among.minimum(among[:, None]) + between.sum(0).diag()
        return hessian[None]

    def against_rest(self, logits: Tensor, curvature: Tensor, change: Tensor) -> Chances:
        own, between = self._parts(curvature)
        chance, moved = rarer_chances(logits, own, change)
        # The pressure stands for a chance. It counts double, as its curvature has two factors.
        squeezed = -2 * (1 + _pressure(_spacings(logits))) * _spacings(change)
        return Chances(torch.cat([chance, between], 1), torch.cat([moved, squeezed], 1))

    def margins(self, change: Tensor, targets: Tensor) -> Tensor:
        members = self._shares(change, targets) > 0
        return torch.cat([change * members[:, 1:], -change * members[:, :-1]], 1)

    def base_logits(self, totals: Tensor) -> Tensor:
        totals = self._smoothed(totals)
        return (_later_sums(totals)[1:] / totals.cumsum(0)[:-1]).log()

    def _parts(self, curvature: Tensor) -> tuple[Tensor, Tensor]:
        return curvature[:, : self.outputs], curvature[:, self.outputs :]


def _spacings(logits: Tensor) -> Tensor:
    return logits[..., :-1] - logits[..., 1:]


def _log_between(spacings: Tensor) -> Tensor:
    """Return log(1 - exp(-spacing)). Cutpoints that are out of order give no model at all."""
    values = spacings.clamp(min=_NARROWEST).neg().expm1().neg().log()
    return values.masked_fill(spacings < 0, -math.inf)


def _pressure(spacings: Tensor) -> Tensor:
    """Return the derivative of `_log_between`, with which a row pushes its cutpoints apart."""
    return spacings.clamp(min=_NARROWEST).expm1_().reciprocal_()


def _apart(by_logits: Tensor, by_spacings: Tensor) -> Tensor:
    """Add a derivative by the spacings to one by the logits, in place."""
    by_logits[:, :-1] += by_spacings
    by_logits[:, 1:] -= by_spacings
    return by_logits


def _later_sums(values: Tensor) -> Tensor:
    """Return the sum of each value and those after it, along the last dimension."""
    return values.flip(-1).cumsum(-1).flip(-1)


def _joined(first: Tensor, second: Tensor) -> Tensor:
    """Join columns, and store each whole, as the logits' are."""
    return torch.cat([first.T, second.T]).T
