"""The covariance of a maximum-likelihood fit.

The classical one inverts the Fisher information. The robust and clustered ones put the observed
spread of the scores between two such inverses (White, 1982; Liang and Zeger, 1986). With survey
weights these are the design-based errors (Binder, 1983).
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from torchlogit.core.matrix import kernels
from torchlogit.core.objective.coordinates import with_bias
from torchlogit.core.objective.objective import Objective

#: The scores of a cluster's own effect sum to zero, so they show nothing of its variance. Such a
#: coefficient rests on that cluster and its reference, which are at most two.
_FEWEST_CLUSTERS = 2.25


@dataclass(frozen=True)
class SampleDesign:
    """How the rows were drawn. The arrays are indexed by row id."""

    observations: float
    clusters: np.ndarray | None = None
    trials: np.ndarray | None = None  # a row's trials are in its weight, but are one observation
    survey: bool = False  # whether a row is one observation whatever its weight


def estimated(objective: Objective) -> Tensor:
    """Which entries of theta are parameters. Softmax is measured against its first class."""
    free = objective.coordinates.free.repeat(objective.family.slopes, 1)
    if objective.family.relative:
        free[0] = False
    return free


def jacobian(objective: Objective) -> Tensor:
    """Return the derivative by theta of one slope's weights and biases, in the user's units."""
    family, size = objective.family, objective.shape[1]
    weight, bias = objective.coordinates.coefficients(objective.rows.zeros(size).add_(1).diag())
    biases = family.biases(weight, bias).view(size, -1)
    return torch.cat([weight[:, : size - 1 - family.spacings], biases], 1).T


def covariances(
    objective: Objective, theta: Tensor, sampling: SampleDesign, means: Tensor
) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """By kind, the covariance and the standard errors, in the user's units.

    The errors have a row for each slope, with its weights and then its biases, and are NaN where
    nothing was estimated. The covariance is of those flattened, and zero there.
    Its bias is the logit at the columns' `means`, since the logit
    at zero of a column far from zero would leave no digits for that of any real row.
    """
    free, width = estimated(objective), len(means)
    index = free.flatten().nonzero()[:, 0]
    centred = jacobian(objective)
    centred[width:] += means @ centred[:width]
    to_centred = torch.block_diag(*[centred] * len(free))[:, index]
    information = objective.rows.total * objective.hessian(theta)[0][index][:, index]
    bread = torch.linalg.solve_ex(information, to_centred.T).result.T
    # Survey weights are not counts, so the information alone says nothing about the errors.
    found = {} if sampling.survey else {"classical": bread @ to_centred.T}
    meats, spreads = _meats(
        objective, theta, index, sampling, _uncentred_rows(bread, means, len(free))
    )
    found |= {kind: bread @ meat @ bread.T for kind, meat in meats.items()}
    found = {kind: ((each + each.T) / 2).cpu() for kind, each in found.items()}
    variances = {
        kind: uncentred(each, means.cpu(), len(free)).diagonal() for kind, each in found.items()
    }
    held = ~free.cpu()
    errors = {
        k: v.sqrt().view(held.shape).masked_fill(held, torch.nan) for k, v in variances.items()
    }
    if spreads is not None:
        errors["cluster"].masked_fill_(
            (spreads < _FEWEST_CLUSTERS).view(held.shape).cpu(), torch.nan
        )
    return found, errors


def without_error(errors: dict[str, Tensor], kind: str, features: int) -> Tensor:
    """Say which coefficients were estimated, but have no error of this kind. (features + 1,)"""
    lost = (errors[kind].isnan() & ~errors["robust"].isnan()).any(0)
    return with_bias(lost[:features], lost[features:].any())


def uncentred(covariance: Tensor, means: Tensor, slopes: int) -> Tensor:
    """One from `covariances`, with each bias as the logit at zero."""
    return _uncentred_rows(_uncentred_rows(covariance, means, slopes).T, means, slopes)


def _uncentred_rows(matrix: Tensor, means: Tensor, slopes: int) -> Tensor:
    weight, biases = matrix.T.unflatten(1, (slopes, -1)).tensor_split([len(means)], -1)
    return torch.cat([weight, biases - weight @ means[:, None]], -1).flatten(1).T


def _meats(
    objective: Objective, theta: Tensor, index: Tensor, sampling: SampleDesign, bread: Tensor
) -> tuple[dict[str, Tensor], Tensor | None]:
    """Return the summed outer products of the rows' scores, and of the clusters'.

    With them comes the effective number of clusters that each coefficient rests on, from the share
    of its variance that each has (MacKinnon, Nielsen and Webb, 2023).
    """
    rows, size, clusters = objective.rows, len(index), sampling.clusters
    groups = 0 if clusters is None else int(clusters.max()) + 1
    robust = rows.zeros(size, size)
    sums, members = rows.zeros(groups, size), rows.zeros(groups)
    variances = rows.zeros(groups, len(bread))
    for own_ids, weights, every in objective.scores(theta):
        ids, scores = own_ids.cpu().numpy(), every[:, index]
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
            variances.index_add_(0, group, (scores @ bread.T).square_() * squared[:, None])
    robust, sums, members, variances = rows.ranks.sum(robust, sums, members, variances)
    observations, parameters = sampling.observations, size
    if sampling.survey:  # as R's svyglm corrects them
        robust, parameters = robust * observations / (observations - 1), 1
    if clusters is None:
        return {"robust": robust}, None
    factor = _small_sample_factor(int(members.count_nonzero()), observations, parameters)
    spreads = variances.sum(0).square() / variances.square().sum(0)
    return {"robust": robust, "cluster": factor * sums.T @ sums}, spreads


def _small_sample_factor(clusters: int, observations: float, parameters: int) -> float:
    """As Stata and statsmodels have it."""
    factor = clusters / max(1, clusters - 1)  # of a lone cluster, no error is estimated
    if observations <= parameters:
        return factor
    return factor * (observations - 1) / (observations - parameters)
