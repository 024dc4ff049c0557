"""Firth's bias-reduced objective for two classes (Firth, Biometrika, 1993)."""

import math
from collections.abc import Callable
from typing import ClassVar

import torch
from torch import Tensor

from torchlogit.core.objective.objective import Local, Objective, Point


class FirthObjective(Objective):
    """Mean log loss minus the log of the Jeffreys prior, log det(information) / 2, per row."""

    sums_over_rows: ClassVar[bool] = False

    def evaluate(self, theta: Tensor, known: Callable[[int], Tensor] | None = None) -> Point:
        point, total = super().evaluate(theta, known), self.rows.total
        # The L2 term is nonzero only for held parameters, whose rows of the Hessian are empty.
        factor, failed = torch.linalg.cholesky_ex(self.penalised_hessian(theta)[0])
        if failed:
            return point._replace(value=math.inf)
        pull, kept = self.rows.zeros(*self.shape), []
        for chunk, (logits, variances) in self.across(point, lambda *both: both):
            leverages = torch.empty_like(variances)  # for each unit of a row's weight
            away = chunk.weighted(logits.sigmoid() - 0.5)
            for rows, x in self.standardised_blocks(chunk, self.shape[1]):
                whitened = torch.linalg.solve_triangular(factor, x.T, upper=False)
                leverages[rows] = variances[rows] * whitened.square().sum(0)[:, None] / total
                pull += (leverages[rows] * away[rows]).T @ x
            # The prior acts as further rows, half yes and half no, as heavy as each row's
            # leverage (Heinze and Schemper, 2002). That is most of its curvature.
            kept.append(Local(logits, variances * (1 + leverages)))
        (pull,) = self.rows.ranks.sum(pull)
        value = point.value - factor.diagonal().log().sum().item() / total
        return Point(theta, point.loss, value, point.gradient + pull / total, kept)
