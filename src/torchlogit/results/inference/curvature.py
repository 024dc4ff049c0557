"""The inverse Hessian of a fit's summed and penalised loss, whole or in a cheaper form.

It is the covariance of the Laplace posterior (MacKay, 1992), and it says how far a row moves a fit.
"""

from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor

from torchlogit import limits
from torchlogit.core.matrix import kernels
from torchlogit.core.matrix.chunk import Chunk
from torchlogit.core.matrix.protocol import Matrix
from torchlogit.core.objective.coordinates import bias_part, feature_part, with_bias
from torchlogit.core.objective.lasso import Lasso
from torchlogit.core.objective.objective import Local, Objective
from torchlogit.core.solvers.linear_algebra import cholesky
from torchlogit.core.solvers.preconditioners import survey, weighted_curvature
from torchlogit.runtime.lanes import library_threads

Form = Literal["whole", "blocks", "diagonal"]

#: The most rows x coefficients squared for a softmax's whole Hessian: about ten seconds' work.
WHOLE_WORK = 5e11
_ALWAYS_WHOLE = 600  # coefficients, whose Hessian costs little more than a step of the fit
_LARGEST_WHOLE = 4096  # coefficients of a softmax, whose inverse then takes 134 MB
_LARGEST_BLOCKS = 2**26  # entries
_FLOAT64_WORK = 2e10  # rows x coefficients squared, up to which float32 would save little
NEGLIGIBLE = 1e-2  # of a class's mean curvature: rows with less hold at most this share of it


@dataclass(frozen=True)
class Covariance:
    """Of each slope's weights and then its biases, which are the logits at `centre`."""

    #: (size, size); or a block for each slope, (slopes, width, width); or those blocks' diagonals
    #: as (slopes, 1, width).
    values: Tensor
    centre: Tensor
    slopes: int

    @property
    def form(self) -> Form:
        if self.values.ndim == 2:
            return "whole"
        return "blocks" if self.values.shape[1] == self.values.shape[2] else "diagonal"

    def times(self, gradients: Tensor) -> Tensor:
        """Multiply gradients by the weights and those biases. (..., slopes, width)"""
        values = self.values.to(gradients)
        if self.form == "whole":
            return (gradients.flatten(-2) @ values).view_as(gradients)
        if self.form == "diagonal":
            return gradients * values[:, 0]
        return torch.einsum("...si,sij->...sj", gradients, values)

    def written_out(self) -> Tensor:
        if self.form == "whole":
            return self.values
        blocks = self.values if self.form == "blocks" else self.values[:, 0].diag_embed()
        return torch.block_diag(*blocks.double())

    def of_logits(self, rows: Matrix, wanted: Tensor | None = None) -> Tensor:
        """Return the covariance of each row's logits, (rows, outputs, outputs).

        If they have none but their variances, it is (rows, outputs). Those that are not `wanted`
        may then be left at zero.
        """
        if self.form == "diagonal":
            values, centre = self.values[:, 0].double(), self.centre
            wide, own = rows.cast(torch.float64), feature_part(values)
            variances = wide.squared().times(own) - 2 * wide.times(own * centre)
            return variances.add_(own @ centre.square() + bias_part(values)).relu_()
        dense = rows.dense()
        x = with_bias((dense - self.centre.to(dense)).to(self.values.dtype), 1.0)
        if self.form == "whole" and self.slopes > 1:
            return self._of_coupled_logits(x)
        blocks = self.values.view(self.slopes, x.shape[1], -1)
        variances = x.new_zeros(self.slopes, len(x))
        for at, block in enumerate(blocks):
            some = slice(None) if wanted is None else wanted[:, at].nonzero()[:, 0]
            variances[at, some] = kernels.quadratic_forms(x[some], block)
        return variances.T.relu_().double()

    def _of_coupled_logits(self, x: Tensor) -> Tensor:
        width, found = x.shape[1], x.new_zeros(self.slopes, self.slopes, len(x))
        for at in range(self.slopes):  # only one triangle of the blocks
            later = self.values[at * width :, at * width : (at + 1) * width]
            products = kernels.forward(x, later).T.unflatten(0, (-1, width))
            found[at, at:] = found[at:, at] = (products * x.T).sum(1)
        return found.permute(2, 0, 1).double()


@dataclass(frozen=True)
class Curvature:
    """An objective at its optimum, with only the columns that can move."""

    objective: Objective  # in standardised coordinates
    theta: Tensor
    columns: Tensor  # of the objective that it was made from
    free: Tensor  # which entries of theta can move
    inverse: Covariance  # of the weights on the objective's rows

    @classmethod
    def of(cls, objective: Objective, theta: Tensor, whole_work: float = WHOLE_WORK) -> "Curvature":
        """Under an L1 term or bounds, what sits at a kink stays there (Rad and Maleki, 2020)."""
        free = objective.coordinates.free.expand_as(theta)
        columns = torch.arange(objective.rows.width, device=theta.device)
        if isinstance(objective.penalty, Lasso):
            free = free & objective.penalty.face(theta).free
            used = feature_part(free | (theta != 0)).any(0)
            used[0] |= ~used.any()  # as rows must have some column
            columns = used.nonzero()[:, 0]
            places = objective.coordinates.places(columns)
            objective, theta, free = (
                objective.restricted(columns),
                theta[:, places],
                free[:, places],
            )
        form = form_for(objective, whole_work)
        if form == "whole" and objective.rows.count * theta.numel() ** 2 <= _FLOAT64_WORK:
            objective = objective.in_float64()
        objective, coordinates = objective.settled(), objective.coordinates
        gain = with_bias(coordinates.gain, 1.0) * free
        values = _INVERSES[form](objective, theta, free).div_(objective.rows.total)
        if form == "whole":
            values = values[0].mul_(gain.flatten()).mul_(gain.flatten()[:, None])
        else:
            values.mul_(gain[:, None]).mul_(
                gain[:, None] if form == "diagonal" else gain[..., None]
            )
        inverse = Covariance(values.to(objective.rows.dtype), coordinates.centre, len(theta))
        return cls(objective, theta, columns, free, inverse)

    def solve(self, gradient: Tensor) -> Tensor:
        """Multiply a gradient in theta by this form of the inverse Hessian of the mean loss."""
        gain = with_bias(self.objective.coordinates.gain, 1.0)
        gain = gain.where(gain > 0, 1)
        return self.inverse.times(gradient / gain).div_(gain).mul_(self.objective.rows.total)


def form_for(objective: Objective, whole_work: float = WHOLE_WORK) -> Form:
    """Return the best form that fits. Outputs that do not interact lose nothing as blocks."""
    slopes, width = objective.shape
    size = slopes * width
    if objective.family.blocks == 1:
        largest = limits.UNPENALISED_COEFFICIENTS if slopes == 1 else _LARGEST_WHOLE
        is_quick = (
            slopes == 1 or size <= _ALWAYS_WHOLE or objective.rows.count * size**2 <= whole_work
        )
        if size <= largest and is_quick:
            return "whole"
    has_room = width <= limits.UNPENALISED_COEFFICIENTS and size * width <= _LARGEST_BLOCKS
    return "blocks" if has_room else "diagonal"


def _whole(objective: Objective, theta: Tensor, free: Tensor) -> Tensor:
    hessian = objective.penalised_hessian(theta)
    if objective.family.relative:  # where all classes can rise together, which changes nothing
        flat = (objective.penalty.l2 == 0) & free.all(0)
        grid = hessian.view(*theta.shape, *theta.shape).diagonal(dim1=1, dim2=3)
        grid += flat * grid.diagonal().mean(1) / len(theta)
    return _inverted(hessian, free.reshape(1, -1), objective.rows.dtype)


def _blocks(objective: Objective, theta: Tensor, free: Tensor) -> Tensor:
    """Each of many classes curves in few of the rows, so its block leaves the others out."""
    slopes, width = theta.shape
    share = 0 if objective.family.separable else NEGLIGIBLE

    def grams(chunk: Chunk, local: Local) -> tuple[Tensor]:
        curvature = weighted_curvature(objective, chunk, local)
        least, sums = share * curvature.mean(0), curvature.new_zeros(slopes, width, width)
        for rows, x in objective.standardised_blocks(chunk, width):
            for at, own in enumerate(curvature[rows].T):
                some = (own > least[at]).nonzero()[:, 0]
                sums[at] += kernels.gram(x.index_select(0, some).mul_(own[some, None].sqrt_()))
        return (sums,)

    blocks = objective.rows.summed(objective.across(theta, grams))[0].double()
    blocks.div_(objective.rows.total).diagonal(dim1=1, dim2=2).add_(objective.penalty.l2)
    return _inverted(blocks, free, objective.rows.dtype)


def _diagonal(objective: Objective, theta: Tensor, free: Tensor) -> Tensor:
    coordinates = objective.coordinates
    total, mean, spread = survey(objective, objective.evaluate(theta), spread=True)
    squares = (spread + total[:, None] * (mean - coordinates.centre) ** 2) * coordinates.gain**2
    return (
        (with_bias(squares, total) + objective.penalty.l2).reciprocal_().nan_to_num_(0, 0)[:, None]
    )


def _inverted(blocks: Tensor, free: Tensor, summed_in: torch.dtype) -> Tensor:
    blocks.mul_(free[:, None]).mul_(free[..., None]).diagonal(dim1=1, dim2=2).add_(~free)
    with library_threads():
        return torch.cholesky_inverse(cholesky(blocks, summed_in)[0]).contiguous()


_INVERSES = {"whole": _whole, "blocks": _blocks, "diagonal": _diagonal}


def posterior_of(curvature: Curvature, origin: Tensor, priors: Tensor) -> Covariance:
    """Return the inverse on the CPU, for the user's own rows, which `origin` centres.

    `priors` has the variance of each feature's weights, if no training row bears on them, else 0.
    """
    inverse, priors = curvature.inverse, with_bias(priors, 0.0)
    values = inverse.values.clone()
    if inverse.form == "whole":
        values = values.double()
        values.diagonal().add_(priors.repeat(inverse.slopes))
    else:
        (values[:, 0] if inverse.form == "diagonal" else values.diagonal(dim1=1, dim2=2)).add_(
            priors
        )
    return replace(inverse, values=values.cpu(), centre=origin.cpu())
