"""Standard errors and likelihood statistics of a binary or softmax maximum-likelihood fit."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from torchlogit.errors import DataError
from torchlogit.objective import kernels
from torchlogit.objective.objective import Objective

_CHEAP = 3e9  # rows x coefficients squared: about a third of a second


@dataclass(frozen=True)
class Inference:
    errors: dict[str, Tensor]  # by kind: (outputs, features + 1) with the bias last, in user units
    statistics: dict[str, float]


def is_cheap(objective: Objective) -> bool:
    return objective.rows.count * math.prod(objective.shape) ** 2 <= _CHEAP


def infer(
    objective: Objective,
    theta: Tensor,
    mean: Tensor,
    class_totals: np.ndarray,
    clusters: np.ndarray | None,
    *,
    firth: bool,
) -> Inference:
    """Row weights count as repeated rows. Softmax is measured against its first class."""
    total, (outputs, width) = objective.rows.total, objective.shape
    free = F.pad(objective.gain > 0, (0, 1), value=True).repeat(outputs, 1)
    free[0] &= not objective.likelihood.coupled
    index = free.flatten().nonzero()[:, 0]

    to_user = torch.diag(F.pad(objective.gain, (0, 1), value=1))
    to_user[-1, :-1] = -mean * objective.gain
    to_user = torch.block_diag(*[to_user] * outputs)[:, index]
    information = total * objective.hessian(theta)[0][index][:, index]
    bread = torch.linalg.solve_ex(information, to_user.T).result.T
    variances = {"classical": (bread * to_user).sum(1)}
    for kind, meat in _meats(objective, theta, index, clusters).items():
        variances[kind] = (bread @ meat * bread).sum(1)
    errors = {
        kind: variance.sqrt().view(outputs, width).masked_fill(~free, torch.nan).cpu()
        for kind, variance in variances.items()
    }
    fitted = -objective.evaluate(theta).loss * total
    return Inference(errors, _statistics(fitted, class_totals, len(index), firth))


def _meats(
    objective: Objective, theta: Tensor, index: Tensor, clusters: np.ndarray | None
) -> dict[str, Tensor]:
    """Summed outer products of the rows' scores, and of the clusters'."""
    rows, size = objective.rows, len(index)
    groups = 0 if clusters is None else int(clusters.max()) + 1
    robust, sums, members = rows.zeros(size, size), rows.zeros(groups, size), rows.zeros(groups)
    for chunk, logits in objective.logits(theta):
        residual = objective.likelihood.loss_and_residual(logits, chunk.targets)[1]
        weights, ids = chunk.row_weights()[:, None], chunk.row_ids().cpu().numpy()
        for part, x in objective.standardised_blocks(chunk, theta.numel()):
            scores = (residual[part, :, None] * F.pad(x, (0, 1), value=1.0)[:, None]).flatten(1)[
                :, index
            ]
            robust += kernels.gram(scores * weights[part].sqrt())
            if clusters is not None:
                group = torch.from_numpy(clusters[ids[part]]).to(rows.device, torch.int64)
                sums.index_add_(0, group, scores * weights[part])
                members.index_add_(0, group, weights[part, 0])
    robust, sums, members = rows.team.sum(robust, sums, members)
    if clusters is None:
        return {"robust": robust}
    if (groups := int(members.count_nonzero())) < 2:
        raise DataError("Clustered standard errors need at least two clusters.")
    # Stata's and statsmodels' small-sample factor.
    factor = (
        groups / (groups - 1) * ((rows.total - 1) / (rows.total - size) if rows.total > size else 1)
    )
    return {"robust": robust, "cluster": factor * sums.T @ sums}


def _statistics(
    fitted: float, class_totals: np.ndarray, parameters: int, firth: bool
) -> dict[str, float]:
    total = float(class_totals.sum())
    null = float(class_totals @ np.log(class_totals / total))
    statistics = {
        "observations": total,
        "parameters": parameters,
        "log_likelihood": fitted,
        "null_log_likelihood": null,
        "deviance": -2 * fitted,
        "aic": 2 * parameters - 2 * fitted,
        "bic": math.log(total) * parameters - 2 * fitted,
        "mcfadden_r2": 1 - fitted / null,
    }
    freedom, ratio = parameters - (len(class_totals) - 1), max(0.0, 2 * (fitted - null))
    if freedom and not firth:  # Firth's estimate does not maximise this likelihood
        halves = torch.tensor([freedom / 2, ratio / 2], dtype=torch.float64, device="cpu")
        p = float(torch.special.gammaincc(*halves))
        statistics |= {"lr_statistic": ratio, "lr_df": freedom, "lr_p": p}
    return statistics
