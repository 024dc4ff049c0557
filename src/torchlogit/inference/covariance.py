"""Standard errors and likelihood statistics of a binary or softmax maximum-likelihood fit."""

import math
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from torchlogit.data.labelled import LabelledData
from torchlogit.errors import DataError
from torchlogit.matrix import kernels
from torchlogit.model.structure import Structure
from torchlogit.objective.objective import Objective
from torchlogit.options.groups import Options

_CHEAP = 3e9  # rows x coefficients squared: about a third of a second


@dataclass(frozen=True)
class Inference:
    #: By kind: (outputs, features + 1) with the bias last, in the user's units.
    errors: dict[str, Tensor] = field(default_factory=dict)
    statistics: dict[str, float] = field(default_factory=dict)
    caveat: str | None = None


def infer(
    objective: Objective,
    theta: Tensor | None,
    origin: Tensor,
    data: LabelledData,
    structure: Structure,
    options: Options,
) -> Inference:
    """Standard errors, or why there are none. `theta` is None short of the optimum."""
    cheap = objective.rows.count * math.prod(objective.shape) ** 2 <= _CHEAP
    wanted = options.inference or (options.inference is None and cheap) or data.clusters is not None
    if structure.kind not in ("binary", "softmax"):
        reason = "they are computed for binary and softmax models only."
    elif theta is None or not options.maximum_likelihood:
        reason = (
            "they are not valid for a penalised or early-stopped fit. To get them, fit with "
            "weight_decay=0 (or firth=True), solver auto and no early stopping."
        )
    elif not wanted:
        reason = "this fit skipped them to save time. Fit with inference=True."
    else:
        errors, parameters = _errors(objective, theta, origin, data.clusters)
        fitted = -objective.evaluate(theta).loss * objective.rows.total
        statistics = _statistics(fitted, data.class_totals(), parameters, options.firth)
        fractional = data.weights is not None and np.any(data.weights % 1)
        caveat = "These errors take sample_weight as counts of rows, though some are fractions."
        return Inference(errors, statistics, caveat if fractional else None)
    return Inference(caveat=f"No standard errors or p-values: {reason}")


def _errors(
    objective: Objective, theta: Tensor, origin: Tensor, clusters: np.ndarray | None
) -> tuple[dict[str, Tensor], int]:
    """And the number of free parameters. Softmax is measured against its first class."""
    total, (outputs, width) = objective.rows.total, objective.shape
    free = F.pad(objective.gain > 0, (0, 1), value=True).repeat(outputs, 1)
    free[0] &= not objective.likelihood.coupled
    index = free.flatten().nonzero()[:, 0]

    to_user = torch.diag(F.pad(objective.gain, (0, 1), value=1))
    to_user[-1, :-1] = -origin * objective.gain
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
    return errors, len(index)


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
    robust, sums, members = rows.ranks.sum(robust, sums, members)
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
