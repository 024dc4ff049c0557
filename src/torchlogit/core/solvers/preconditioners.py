"""Stand-ins for the Hessian that are cheap to invert.

Each centres the columns under the rows' curvature, which frees the bias from the weights, and from
a mean that a well-fitted outlier has dragged away.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from torchlogit.core.families import Family
from torchlogit.core.matrix import kernels
from torchlogit.core.matrix.chunk import Chunk
from torchlogit.core.matrix.protocol import Matrix
from torchlogit.core.objective.coordinates import bias_part, feature_part, with_bias
from torchlogit.core.objective.objective import Local, Objective, Point
from torchlogit.core.objective.precision import is_small
from torchlogit.core.solvers.linear_algebra import cholesky, cholesky_solve, eigenvectors
from torchlogit.runtime.devices import rough_products
from torchlogit.runtime.vectors import in_slices

_LEAST_LEFT = 1e-3  # of a diagonal that a weaker ridge may leave, as less would be its rounding
_CANCELLATION = 16  # roundings: a variance below this, against the mean square, is noise


@dataclass(frozen=True)
class Preconditioner:
    """Its tensors are in the dtype of the products. A first dimension of 1 stands for every output.

    One for a batch has a dimension for the fit in front of the others, and no factors.
    """

    centre: Tensor | None  # (outputs, features + 1), with 0 for the bias; None is all zeros
    scale: Tensor  # the inverse of a diagonal, or what multiplies the factors' solution; 0 if held
    factors: Tensor | None = None  # Cholesky's, (blocks, size, size)
    basis: Tensor | None = None  # (features, features), whose columns the diagonal is then along
    sound: bool = True  # as `cholesky` has it

    def solve(self, family: Family, gradient: Tensor) -> Tensor:
        """Return the step that this takes for the Hessian's inverse times a gradient."""
        if self.factors is not None:
            step = self.centred(gradient)
            columns = step.reshape(len(self.factors), -1, self.factors.shape[1]).mT
            step = cholesky_solve(self.factors, columns).mT.reshape(step.shape).mul_(self.scale)
        elif self.basis is not None:
            step = self.centred(gradient)
            along = with_bias(feature_part(step) @ self.basis, bias_part(step)).mul_(self.scale)
            step = with_bias(feature_part(along) @ self.basis.mT, bias_part(along))
        else:
            return self._solve_diagonal(family, gradient)
        if self.centre is not None:
            bias_part(step).sub_(torch.linalg.vecdot(step, self.centre))
        return family.centre(step)

    def _solve_diagonal(self, family: Family, gradient: Tensor) -> Tensor:
        assert self.centre is not None
        by_bias, step = bias_part(gradient)[..., None], torch.empty_like(gradient)

        def solve(step: Tensor, gradient: Tensor, centre: Tensor, scale: Tensor) -> Tensor:
            torch.addcmul(gradient, centre, by_bias, value=-1, out=step).mul_(scale)
            moved = torch.linalg.vecdot(step, centre)
            family.centre(step)
            return moved

        first, *others = in_slices(solve, step, gradient, self.centre, self.scale)
        bias_part(step).sub_(family.centre(sum(others, first), dim=-1))
        return step

    def with_more_ridge(self, more: Tensor) -> "Preconditioner":
        """Return the same stand-in with this added to its diagonal. It may be negative."""
        more = more.to(self.scale.dtype)
        if self.factors is not None:
            hessian = self.factors @ self.factors.mT
            hessian.diagonal(dim1=1, dim2=2).view(-1, len(more)).add_(more)
            factors, sound = cholesky(hessian, hessian.dtype)
            return replace(self, factors=factors, sound=sound)
        if self.basis is not None:
            more = with_bias(feature_part(more) @ self.basis.square(), bias_part(more))
        ratio = torch.addcmul(more.new_ones(()), self.scale, more).clamp_(min=_LEAST_LEFT)
        return replace(self, scale=self.scale / ratio)

    def cast(self, dtype: torch.dtype) -> "Preconditioner":
        centre, factors, basis = (
            each if each is None else each.to(dtype)
            for each in (self.centre, self.factors, self.basis)
        )
        return Preconditioner(centre, self.scale.to(dtype), factors, basis, self.sound)

    def centred(self, gradient: Tensor) -> Tensor:
        """Return the gradient by the weights of the centred columns."""
        if self.centre is None:
            return gradient
        return torch.addcmul(gradient, self.centre, bias_part(gradient)[..., None], value=-1)


class Survey(NamedTuple):
    """The columns under each output's curvature, in float64."""

    total: Tensor  # the mean curvature, (outputs,)
    mean: Tensor  # (outputs, features); zero without an intercept, and for a held column
    spread: Tensor  # the diagonal of the centred Hessian without the penalty, if it was asked for

    @property
    def centre(self) -> Tensor:
        """The mean under all the outputs' curvature. (features,)"""
        return self.total @ self.mean / self.total.sum()


def survey(objective: Objective, point: Point, *, spread: bool, shared: bool = False) -> Survey:
    """Measure the columns in one pass. With `shared`, do so under the outputs' mean curvature."""
    rows, stored = objective.rows, objective.coordinates
    outputs = 1 if shared else objective.family.slopes
    # With no weights yet, the rows curve alike, and the columns' own moments will do.
    known = spread and stored.as_stored and stored.intercept and not feature_part(point.theta).any()

    def of_chunk(chunk: Chunk, local: Local) -> list[Tensor]:
        curvature = weighted_curvature(objective, chunk, local, shared=shared)
        sums = [curvature.sum(0)]
        if not known:
            sums.append(chunk.x.quick_transposed_times(curvature))
        if spread and not known:
            sums.append(chunk.x.squared().quick_transposed_times(curvature))
        return sums

    total, *sums = (each.double() for each in rows.summed(objective.across(point, of_chunk)))
    total.clamp_(min=torch.finfo(rows.dtype).tiny ** 0.5)
    if known:
        total /= rows.total
        squares = total[:, None] * feature_part(objective.variances)
        return Survey(total, feature_part(objective.means).expand(outputs, -1), squares)
    mean = sums[0] / total[:, None]
    if not stored.all_free:
        mean *= feature_part(stored.free) & stored.intercept
    if not spread:
        return Survey(total / rows.total, mean, rows.zeros(0))
    squares = spread_about_mean(sums[1], mean * sums[0], rows.dtype)
    return Survey(total / rows.total, mean, squares.div_(rows.total))


def weighted_curvature(
    objective: Objective, chunk: Chunk, local: Local, *, shared: bool = False
) -> Tensor:
    """Return the rows' weighted curvature: each output's, or if `shared` the mean of those."""
    variances = objective.family.variances(local.curvature)
    if shared and variances.shape[1] > 1:
        variances = variances.mean(1, keepdim=True)
    return chunk.weighted(variances)


def spread_about_mean(squares: Tensor, of_mean: Tensor, summed_in: torch.dtype) -> Tensor:
    """Take the mean's part from a sum of squares, but leave no less than its rounding."""
    return (squares - of_mean).clamp_(min=squares * (_CANCELLATION * torch.finfo(summed_in).eps))


def inverse_of(diagonal: Tensor, dtype: torch.dtype) -> Tensor:
    return diagonal.clamp(min=torch.finfo(dtype).tiny).reciprocal_().to(dtype)


def leverages(squares: Matrix, inverse: Tensor) -> Tensor:
    """Return each row's squared length, as each output's diagonal measures it. (rows, outputs)"""
    return squares.times(feature_part(inverse)).add_(bias_part(inverse))


def diagonal(objective: Objective, point: Point, ridge: Tensor) -> Preconditioner:
    """Return each output's exact diagonal. `ridge` is the penalty's curvature, with any damping."""
    dtype, (total, mean, spread) = objective.rows.dtype, survey(objective, point, spread=True)
    inverse = inverse_of(with_bias(spread, total).add_(ridge), dtype)
    centre = with_bias(mean, torch.zeros_like(total))
    return Preconditioner(centre.to(dtype), inverse.mul_(objective.coordinates.free))


def rotated(objective: Objective, point: Point, ridge: Tensor, shared: Tensor) -> Preconditioner:
    """Return each output's exact diagonal, along the eigenvectors of a block that they all share.

    `shared` is the upper half of that block. The idea is EKFAC's (George and others, 2018).
    """
    rows, free = objective.rows, objective.coordinates.free
    scale = inverse_of(shared.diagonal(), shared.dtype).sqrt_()
    vectors = eigenvectors(shared * scale * scale[:, None])
    basis = vectors.mul_((scale * feature_part(free))[:, None])
    found = survey(objective, point, spread=False)
    narrow, origin = basis.T.to(rows.dtype), (found.centre @ basis).to(rows.dtype)

    def turned(chunk: Chunk, local: Local) -> tuple[Tensor]:
        squares = chunk.x.times(narrow).sub_(origin).square_()
        return (kernels.backward(squares, weighted_curvature(objective, chunk, local)).double(),)

    with rough_products():
        squares = rows.summed(objective.across(point, turned))[0].div_(rows.total)
    offsets = (found.mean - found.centre) @ basis
    spread = spread_about_mean(squares, found.total[:, None] * offsets.square(), rows.dtype)
    spread += feature_part(ridge) @ basis.square()
    inverse = inverse_of(with_bias(spread, found.total + bias_part(ridge)), rows.dtype)
    bias_part(inverse).mul_(bias_part(free))
    return Preconditioner(with_bias(found.mean, 0.0).to(rows.dtype), inverse, basis=narrow.T)


def whole(objective: Objective, point: Point, ridge: Tensor, sample: int) -> Preconditioner:
    """Return the Hessian itself, or an estimate from a `sample` of rows drawn by their leverage."""
    if sample >= objective.rows.count:
        return of_hessian(objective, point, ridge)
    dtype, found = objective.rows.dtype, survey(objective, point, spread=True)
    own = ridge + objective.spacing_curvature(point)
    inverse = inverse_of(with_bias(found.spread, found.total) + own, dtype)
    centre = found.centre.to(dtype)

    def importance(chunk: Chunk, local: Local) -> Tensor:
        leverage = leverages(chunk.x.squared(centre), inverse)
        return torch.linalg.vecdot(leverage, weighted_curvature(objective, chunk, local))

    few, there = objective.sample_at(point, list(objective.across(point, importance)), sample)
    return of_hessian(few, there, ridge, exact=found.spread)


def of_hessian(
    objective: Objective,
    point: Point,
    ridge: Tensor,
    columns: Tensor | None = None,
    exact: Tensor | None = None,
) -> Preconditioner:
    """Factor the Hessian by the bias and some `columns`, or all. `exact` is for `raise_missed`."""
    dtype, coordinates = objective.rows.dtype, objective.coordinates
    if columns is not None:
        ridge, coordinates = ridge[coordinates.places(columns)], coordinates.of_columns(columns)

    def factored(centre: Tensor | None) -> Preconditioner:
        hessian = objective.hessian(point, centre, columns)
        own = hessian.diagonal(dim1=1, dim2=2).view(-1, len(ridge))
        if exact is not None:
            raise_missed(feature_part(own), exact)
        own += ridge
        objective.family.fill_flat_directions(hessian, ridge)
        factors, sound = cholesky(hessian, dtype)
        if centre is not None:
            centre = with_bias((centre - coordinates.centre) * coordinates.row_gain, 0.0)[None].to(
                dtype
            )
        return Preconditioner(centre, coordinates.free.to(dtype), factors.to(dtype), sound=sound)

    if len(ridge) == 1:
        return factored(None)
    # In a small problem, centring would take as long as all the rest. float64 seldom needs it.
    small = dtype == torch.float64 and exact is None and is_small(objective.rows, len(point.theta))
    if small and (uncentred := factored(None)).sound:
        return uncentred
    (centre,) = survey(objective, point, spread=False, shared=True).mean
    return factored(centre if columns is None else centre[columns])


def raise_missed(sampled: Tensor, exact: Tensor) -> None:
    """Raise a diagonal that is under half the exact one: a sample can miss a rare indicator."""
    sampled += (exact - 2 * sampled).relu_()
