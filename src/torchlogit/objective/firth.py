"""Firth's bias-reduced objective for two classes (Firth, Biometrika, 1993)."""

import math

import torch
from torch import Tensor

from torchlogit.objective.objective import Objective, Point


class FirthObjective(Objective):
    """Mean log loss minus the log of the Jeffreys prior, log det(information) / 2, per row."""

    def evaluate(self, theta: Tensor) -> Point:
        point, total = super().evaluate(theta), self.rows.total
        # The L2 term is nonzero only for held parameters, whose rows of the Hessian are empty.
        information = self.hessian(theta)[0] + torch.diag(self.penalty.l2)
        factor, failed = torch.linalg.cholesky_ex(information)
        if failed:
            return point._replace(value=math.inf)
        pull = self.rows.zeros(*self.shape)
        for chunk, logits in self.logits(theta):
            variances = self.likelihood.variances(logits, chunk.targets)
            slope = chunk.weighted(variances * (logits.sigmoid() - 0.5))
            for rows, x in self.standardised_blocks(chunk, self.shape[1]):
                whitened = torch.linalg.solve_triangular(factor, x.T, upper=False)
                pull += (slope[rows].T * whitened.square().sum(0)) @ x
        (pull,) = self.rows.ranks.sum(pull)
        value = point.value - factor.diagonal().log().sum().item() / total
        return Point(theta, point.loss, value, point.gradient + pull / total**2)
