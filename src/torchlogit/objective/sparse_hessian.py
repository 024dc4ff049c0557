"""The Hessian of sparse rows, multiplied out without making the rows dense.

The columns are centred after the product, which can cost some digits. A solver's model can bear
that. Standard errors cannot, so they use `Objective.hessian`.
"""

import torch
from torch import Tensor

from torchlogit.matrix.sparse import Sparse
from torchlogit.objective.coordinates import bias_part, feature_part, with_bias
from torchlogit.objective.objective import Objective

_DENSEST = 0.04  # share of stored entries, beyond which the dense product is the faster


def pays(objective: Objective) -> bool:
    """Whether `penalised_hessian` serves this objective, and is faster than the dense product."""
    rows = objective.rows
    thin = not rows.dense and rows.entries <= _DENSEST * rows.count * rows.width
    return thin and rows.device.type == "cpu" and objective.family.blocks == objective.shape[0]


def penalised_hessian(objective: Objective, theta: Tensor) -> Tensor:
    """A block for each independent output. (outputs, features + 1, features + 1)"""
    rows, (outputs, size) = objective.rows, objective.shape
    blocks = rows.zeros(outputs, size, size)
    for chunk, logits in objective.logits(theta):
        assert isinstance(chunk.x, Sparse)
        curvature = objective.family.derivatives(logits, chunk.targets).curvature
        variances = chunk.weighted(objective.family.variances(curvature)).double()
        x = chunk.x.cast(torch.float64)
        borders = with_bias(x.transposed_times(variances), variances.sum(0))
        for block, weights, border in zip(blocks, variances.T, borders, strict=True):
            block += _in_coordinates(objective, x.gram(weights), border)
    (blocks,) = rows.ranks.sum(blocks)
    blocks.div_(rows.total).diagonal(dim1=1, dim2=2).add_(objective.penalty.l2)
    return blocks


def _in_coordinates(objective: Objective, gram: Tensor, border: Tensor) -> Tensor:
    """The Hessian by theta, from that by the weights and its row for the bias.

    Each row of a Hessian changes coordinates as a gradient does, and then so does each column.
    """
    gradient = objective.coordinates.gradient
    half = gradient(with_bias(gram, feature_part(border)).T, border)
    return gradient(feature_part(half.T), bias_part(half.T))
