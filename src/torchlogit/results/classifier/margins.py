"""Average marginal effects: what a change in each column does to the mean probability."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from torchlogit.core.families import Family
from torchlogit.data.features.variations import Variation, Varied


class Linear(NamedTuple):
    family: Family
    weight: Tensor
    bias: Tensor


class Margin(NamedTuple):
    """For each class, or for the positive one of two; with its gradient."""

    values: Tensor  # (classes,)
    by_weight: Tensor  # (classes, outputs, features), or nothing if it is not wanted
    by_bias: Tensor  # (classes, outputs)
    moved: Tensor  # how far each feature is changed, (features,)


def average_effects(
    model: Linear,
    pieces: Iterable[Varied],
    offsets: np.ndarray | None,
    weights: np.ndarray | None,
    *,
    gradients: bool,
) -> tuple[dict[str, Margin], int]:
    """By name, and the number of rows that they are over."""
    sums: dict[str, Margin] = {}
    rows, total = 0, 0.0
    for ids, x, variations in pieces:
        logits = _times(x, model.weight) + model.bias
        if offsets is not None:
            logits += torch.from_numpy(offsets[ids, None])
        shares = torch.from_numpy(np.ones(len(ids)) if weights is None else weights[ids])
        rows, total = rows + len(ids), total + float(shares.sum())
        for variation in variations:
            effect = _summed(model, x, logits, shares, variation, gradients)
            if variation.name in sums:
                effect = Margin(*map(torch.add, effect, sums[variation.name]))
            sums[variation.name] = effect
    return {name: Margin(*(part / total for part in each)) for name, each in sums.items()}, rows


@torch.enable_grad()
def _summed(
    model: Linear,
    x: sparse.csr_array,
    logits: Tensor,
    shares: Tensor,
    variation: Variation,
    gradients: bool,
) -> Margin:
    """Autograd gives the derivatives by each product with the weights, and the rest is linear."""
    matrices = [x, variation.change]
    if variation.to_reference is not None:
        matrices.append(variation.to_reference)
    products = [logits.clone(), *(_times(each, model.weight) for each in matrices[1:])]
    z, change, *to_reference = (each.requires_grad_() for each in products)
    probabilities = model.family.probabilities
    if to_reference:
        effects = probabilities(z + change) - probabilities(z + to_reference[0])
    else:
        _, effects = torch.autograd.functional.jvp(
            probabilities, z, change.expand_as(z), create_graph=True
        )
    values = (shares @ effects)[1 if model.family.has_positive else 0 :]
    if not gradients:
        return Margin(values.detach(), torch.zeros(0), torch.zeros(0), torch.zeros(0))
    by_weight, by_bias = [], []
    for value in values:
        pulls = torch.autograd.grad(value, products, retain_graph=True)
        pairs = zip(matrices, map(model.family.by_slope, pulls), strict=True)
        by_weight.append(np.sum([matrix.T @ pull.numpy() for matrix, pull in pairs], 0).T)
        by_bias.append(pulls[0].sum(0))
    step = matrices[1] - matrices[2] if to_reference else matrices[1]
    moved = torch.from_numpy(abs(step).sum(0))
    return Margin(
        values.detach(), torch.from_numpy(np.array(by_weight)), torch.stack(by_bias), moved
    )


def _times(x: sparse.csr_array, weight: Tensor) -> Tensor:
    return torch.from_numpy(x @ weight.numpy().T)
