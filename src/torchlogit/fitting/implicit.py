"""The derivatives of a batch of L2 optima by their inputs.

At the optimum the gradient g(theta, inputs) is zero, so d theta = -H^-1 (dg / d inputs): the
implicit function theorem (as in Lee and others, 2019, and Blondel and others, 2022).
"""

from dataclasses import replace

import torch
from torch import Tensor

from torchlogit.core.families import Family
from torchlogit.core.objective.batch import Batch, centred
from torchlogit.core.objective.batch_coordinates import Frame
from torchlogit.core.objective.coordinates import bias_part, feature_part, with_bias
from torchlogit.core.solvers.batched import solve_hessian

_ADJOINT_SHARE, _ADJOINT_PRODUCTS = 1e-22, 2000  # of its squared residual; and the most to spend


class Labels:
    """What the labels came to, shaped as a `Batch` has it. torch.func must not look inside."""

    def __init__(self, family: Family, targets: Tensor, counted: Tensor, present: Tensor) -> None:
        self.family, self.targets = family, targets
        self.counted = counted  # (fits, rows): false for a row that has no label
        self.present = present


def pull_back(
    labels: Labels,
    x: Tensor,
    weights: Tensor,
    decay: Tensor,
    weight: Tensor,
    bias: Tensor,
    by_weight: Tensor,
    by_bias: Tensor,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return the gradients by `x`, `weights`, `decay` and the targets, from the optimum's.

    The last is in the shape of the logits.
    """
    shapes, fits = (x.shape, weights.shape), len(labels.targets)
    x = x.reshape(fits, *x.shape[-2:]).nan_to_num(0, 0, 0)  # padding may hold anything
    theta = with_bias(weight, bias).reshape(fits, *weight.shape[-2:-1], -1)
    pull = with_bias(by_weight, by_bias).reshape(theta.shape)
    counted = (weights * labels.counted)[:, None]
    total, l2 = counted.sum(2, keepdim=True), decay.expand(fits)[:, None, None]
    batch = Batch(
        with_bias(x, 1.0),
        labels.targets,
        counted / total,
        l2,
        labels.family,
        labels.present,
        True,
    )
    logits = theta @ batch.x.mT
    adjoint = _adjoint(batch, logits, pull)

    # The derivatives of adjoint . g, where g = sum(share * residual * row) + decay * weight.
    _, residual, curvature = labels.family.derivatives(logits, labels.targets)
    change = adjoint @ batch.x.mT
    by_share = (residual * change).sum(1, keepdim=True)
    by_targets = _by_targets(labels, change) * batch.weights
    curved = labels.family.hessian_product(curvature, change)
    by_x = (residual * batch.weights).mT @ adjoint + (curved * batch.weights).mT @ theta
    by_weights = (by_share - by_share @ batch.weights.mT) / total * labels.counted[:, None]
    by_decay = feature_part(adjoint * theta).sum((1, 2))
    return (
        -feature_part(by_x).reshape(shapes[0]),
        -by_weights.reshape(shapes[0][:-1]).sum_to_size(shapes[1]),
        -by_decay.sum_to_size(decay.shape),
        by_targets,
    )


def _by_targets(labels: Labels, change: Tensor) -> Tensor:
    """A residual falls by as much as its target rises."""
    targets = labels.targets
    if targets.ndim < change.ndim:
        if not labels.family.relative:
            return change
        targets = torch.zeros_like(change).scatter_(1, targets.long()[:, None], 1)
    if labels.family.relative:  # whose targets were divided by their sum
        return change - (change * targets).sum(1, keepdim=True)
    return change * ~targets.isnan()


def _adjoint(batch: Batch, logits: Tensor, pull: Tensor) -> Tensor:
    """H^-1 pull in the user's units, solved in a `Frame`. `batch.l2` is each fit's weight decay."""
    frame = Frame.of(feature_part(batch.x), batch.weights, standardize=False, intercept=True)
    framed = replace(batch, x=frame.x, l2=frame.penalty * batch.l2)
    # A softmax's weights and biases always sum to zero, so a pull on their sum does nothing.
    pull = centred(pull, batch.present) if batch.family.relative else pull * batch.present
    by_weight = feature_part(pull) - bias_part(pull)[..., None] * frame.origin
    target = with_bias(frame.gathered(by_weight), bias_part(pull))
    points = framed.evaluate(torch.zeros_like(target), logits)
    solution = solve_hessian(framed, points, target, _ADJOINT_SHARE, _ADJOINT_PRODUCTS)
    weight, bias = frame.coefficients(solution)
    # Off the span of the rows, only the penalty has any curvature.
    outside = (by_weight - frame.spread(feature_part(target))) / batch.l2
    return with_bias(weight + outside, bias - (outside * frame.origin).sum(-1))
