"""What leaving out each row would do, by one Newton step from the optimum.

That is Pregibon's (1981) approximation, which Rad and Maleki (2020) extend to penalised fits.
"""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from torchlogit.core.families import Family
from torchlogit.core.matrix.chunk import Chunk
from torchlogit.core.objective.objective import Local
from torchlogit.core.solvers.linear_algebra import Iterate, conjugate_gradients
from torchlogit.results.inference.curvature import NEGLIGIBLE, Curvature
from torchlogit.runtime.vectors import read

_LEAST_LEFT = 1e-9  # of a direction's curvature, without a row that has a leverage of 1
_SOLVED, _MOST_PRODUCTS = 1e-6, 100  # conjugate gradients end at this share of the residual, or so


class LeftOut(NamedTuple):
    """Each has a value for every row."""

    ids: Tensor
    weights: Tensor  # of the copy of the row that is left out
    loss: Tensor  # of the row, at the optimum
    residual: Tensor  # its derivative by the first logit
    leverage: Tensor
    distance: Tensor  # the square of the fit's move, as the Hessian measures it
    left_out_loss: Tensor
    effect: Tensor  # on some other loss


def left_out(
    curvature: Curvature, other: Tensor | None = None, *, one_copy: bool = False
) -> LeftOut:
    """Return this rank's rows. `other` is the gradient in theta of the loss for `effect`.

    With `one_copy`, a row whose weight counts several loses only one of them.
    """
    objective, family = curvature.objective, curvature.objective.family
    plain = replace(family, smoothing=0.0)
    change_of = None if other is None else objective.change_of(_response(curvature, other))

    def of_rows(chunk: Chunk, local: Local) -> LeftOut:
        logits, weights = local.logits.double(), chunk.row_weights().double()
        weights = weights.clamp(max=1) if one_copy else weights
        _, residual, second = family.derivatives(logits, chunk.targets)
        wanted = None
        if curvature.inverse.form == "blocks" and not family.separable:
            wanted = residual.abs() > NEGLIGIBLE * residual.abs().mean(1, keepdim=True)
        spread = curvature.inverse.of_logits(chunk.x, wanted)
        if curvature.inverse.form == "diagonal":
            # It overlooks what the row itself adds along its own direction, and could give a
            # leverage above 1. So it stands for the fit without the row, which is now put back.
            spread = spread / (1 + spread * family.variances(second) * weights[:, None])
        leverage, pull, move = _step(family, spread, second, residual, weights)
        effect = torch.zeros_like(weights)
        if change_of is not None:
            effect = torch.linalg.vecdot(pull, change_of(chunk.x).double()) / objective.rows.total
        losses = (plain.loss(each, chunk.targets) for each in (logits, logits + move))
        distance = torch.linalg.vecdot(pull, move)
        return LeftOut(
            chunk.row_ids(),
            weights,
            next(losses),
            residual[:, 0],
            leverage,
            distance,
            next(losses),
            effect,
        )

    def of_chunk(chunk: Chunk, local: Local) -> list[LeftOut]:
        blocks = _blocks(curvature, chunk)
        return [
            of_rows(chunk.take(rows), Local(*(each[rows] for each in local))) for rows in blocks
        ]

    parts = [part for each in objective.across(curvature.theta, of_chunk) for part in each]
    nothing = [objective.rows.zeros(0)] * len(LeftOut._fields)
    return LeftOut(*(map(torch.cat, zip(*parts, strict=True)) if parts else nothing))


def _blocks(curvature: Curvature, chunk: Chunk) -> list[slice]:
    """Cut a chunk into parts that may be made dense. A diagonal needs no dense rows."""
    if curvature.inverse.form == "diagonal":
        return [slice(0, len(chunk))]
    slopes, width = curvature.theta.shape
    spread = slopes * width if curvature.inverse.form == "whole" else width
    return curvature.objective.blocks(chunk, spread)


def _step(
    family: Family, spread: Tensor, second: Tensor, residual: Tensor, weights: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Return each row's leverage, the pull that the fit loses with it, and its logits' move."""
    residual = residual * weights[:, None]
    if spread.ndim == 2:
        leverages = spread * family.variances(second) * weights[:, None]
        pull = residual / (1 - leverages).clamp(min=_LEAST_LEFT)
        return leverages.sum(1), pull, spread * pull
    columns = [family.hessian_product(second, column.clone()) for column in spread.unbind(2)]
    hat = torch.stack(columns, 2).mul_(weights[:, None, None])
    left = torch.eye(hat.shape[1], dtype=hat.dtype, device=hat.device) * (1 + _LEAST_LEFT) - hat
    pull = torch.linalg.solve_ex(left, residual).result
    return hat.diagonal(dim1=1, dim2=2).sum(1), pull, (spread @ pull[..., None])[..., 0]


def _response(curvature: Curvature, gradient: Tensor) -> Tensor:
    """Solve with the true Hessian, which a cheaper form of its inverse only preconditions."""
    objective, free = curvature.objective, curvature.free
    point = objective.evaluate(curvature.theta)

    def enough(iterate: Iterate) -> bool:
        return iterate.products >= _MOST_PRODUCTS or read(iterate.share)[0] <= _SOLVED

    def times(direction: Tensor) -> Tensor:
        return objective.hessian_product(point, direction) * free

    return conjugate_gradients(times, curvature.solve, gradient * free, enough).solution


def information(family: Family, logits: Tensor, spread: Tensor) -> Tensor:
    """Return how much a label would lower the posterior's entropy, in nats (MacKay, 1992).

    That is half the log determinant of I + the row's curvature times its logits' covariance.
    """
    p = family.probabilities(logits)
    if family.has_positive:
        return (p.prod(1) * spread[:, 0]).log1p() / 2
    if spread.ndim == 2:  # the curvature is a diagonal less one outer product
        return ((p * spread).log1p().sum(1) + (p / (1 + p * spread)).sum(1).log()).relu_() / 2
    product = p[..., None] * (spread - p[:, None] @ spread)
    return torch.linalg.slogdet(product + torch.eye(p.shape[1]).to(p)).logabsdet.relu_() / 2
