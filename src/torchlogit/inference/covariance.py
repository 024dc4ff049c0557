"""Standard errors of a binary or softmax maximum-likelihood fit.

The classical ones invert the Fisher information. The robust and clustered ones put the observed
spread of the scores between two such inverses (White, 1982; Liang and Zeger, 1986). With survey
weights these are the design-based errors (Binder, 1983).
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from torchlogit.errors import DataError
from torchlogit.matrix import kernels
from torchlogit.objective.objective import Objective


@dataclass(frozen=True)
class Sampling:
    """How the rows were drawn. The arrays are indexed by row id."""

    observations: float
    clusters: np.ndarray | None = None
    trials: np.ndarray | None = None  # a row's trials are in its weight, but are one observation
    survey: bool = False  # whether a row is one observation whatever its weight


def estimated(objective: Objective) -> Tensor:
    """Which entries of theta are parameters. Softmax is measured against its first class."""
    free = objective.coordinates.free.repeat(objective.likelihood.outputs, 1)
    if objective.likelihood.coupled:
        free[0] = False
    return free


def standard_errors(objective: Objective, theta: Tensor, sampling: Sampling) -> dict[str, Tensor]:
    """By kind, in the shape of theta and the user's units. NaN where nothing was estimated."""
    free = estimated(objective)
    index = free.flatten().nonzero()[:, 0]
    to_user = torch.block_diag(*[objective.coordinates.jacobian()] * len(free))[:, index]
    information = objective.rows.total * objective.hessian(theta)[0][index][:, index]
    bread = torch.linalg.solve_ex(information, to_user.T).result.T
    # Survey weights are not counts, so the information alone says nothing about the errors.
    variances = {} if sampling.survey else {"classical": (bread * to_user).sum(1)}
    for kind, meat in _meats(objective, theta, index, sampling).items():
        variances[kind] = (bread @ meat * bread).sum(1)
    return {
        kind: variance.sqrt().view(free.shape).masked_fill(~free, torch.nan).cpu()
        for kind, variance in variances.items()
    }


def _meats(
    objective: Objective, theta: Tensor, index: Tensor, sampling: Sampling
) -> dict[str, Tensor]:
    """Summed outer products of the rows' scores, and of the clusters'."""
    rows, size, clusters = objective.rows, len(index), sampling.clusters
    groups = 0 if clusters is None else int(clusters.max()) + 1
    robust = rows.zeros(size, size)
    sums, members = rows.zeros(groups, size), rows.zeros(groups)
    for ids, weights, scores in _scores(objective, theta, index):
        squared = weights
        if sampling.survey:
            squared = weights.square()
        elif sampling.trials is not None:
            squared = weights * torch.from_numpy(sampling.trials[ids]).to(weights)
        robust += kernels.gram(scores * squared.sqrt()[:, None])
        if clusters is not None:
            group = torch.from_numpy(clusters[ids]).to(rows.device, torch.int64)
            sums.index_add_(0, group, scores * weights[:, None])
            members.index_add_(0, group, weights)
    robust, sums, members = rows.ranks.sum(robust, sums, members)
    observations, parameters = sampling.observations, size
    if sampling.survey:  # as R's svyglm corrects them
        robust, parameters = robust * observations / (observations - 1), 1
    if clusters is None:
        return {"robust": robust}
    factor = _small_sample_factor(int(members.count_nonzero()), observations, parameters)
    return {"robust": robust, "cluster": factor * sums.T @ sums}


def _scores(
    objective: Objective, theta: Tensor, index: Tensor
) -> Iterator[tuple[np.ndarray, Tensor, Tensor]]:
    """Some rows at a time: their ids, their weights, and the gradient of each one's loss."""
    for chunk, logits in objective.logits(theta):
        residual = objective.likelihood.derivatives(logits, chunk.targets).residual
        span = chunk.ids
        ids = np.arange(span.start, span.stop) if isinstance(span, range) else span.cpu().numpy()
        weights = chunk.row_weights()
        for part, x in objective.standardised_blocks(chunk, theta.numel()):
            scores = (residual[part, :, None] * x[:, None]).flatten(1)
            yield ids[part], weights[part], scores[:, index]


def _small_sample_factor(clusters: int, observations: float, parameters: int) -> float:
    """As Stata and statsmodels have it."""
    if clusters <= 1:
        raise DataError("Clustered standard errors need at least two clusters.")
    factor = clusters / (clusters - 1)
    if observations <= parameters:
        return factor
    return factor * (observations - 1) / (observations - parameters)
