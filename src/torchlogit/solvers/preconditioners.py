"""Stand-ins for the Hessian that are cheap to invert.

Each output's columns are centred under that output's own curvature, which frees its bias from its
weights. What is left, the weighted covariance of the columns plus the penalty, is kept as its
diagonal, or as a block for each output. In real data a class's curvature lies in the few rows near
its own boundary, so its block is estimated from rows drawn in proportion to that curvature.

Where there is no room for those blocks, the outputs share one block's eigenvectors, and each has
its own exact diagonal along them (as in EKFAC: George and others, 2018).
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from torchlogit.matrix import kernels
from torchlogit.matrix.chunk import Chunk
from torchlogit.matrix.selection import Picked, picked
from torchlogit.objective.coordinates import bias_part, feature_part, with_bias
from torchlogit.objective.objective import Objective, Point
from torchlogit.solvers.linear_algebra import cholesky, cholesky_solve
from torchlogit.solvers.plans import Plan

_GATHERED_ENTRIES = 2**22  # of one block's rows, before they are multiplied and let go
_CANCELLATION = 16  # roundings: a variance below this, against the mean square, is noise


@dataclass(frozen=True)
class Preconditioner:
    """All in the dtype of the products. A first dimension of 1 stands for every output.

    One for a batch has a dimension for the fit in front of the others, and no factors.
    """

    centre: Tensor  # (outputs, features + 1), with 0 for the bias
    inverse: Tensor  # of the centred diagonal, likewise; 0 for a held parameter
    factors: Tensor | None = None  # Cholesky's: of the features, or of a whole softmax Hessian
    pivot: float = 1.0  # as `cholesky` gives it
    coupled: bool = False
    basis: Tensor | None = None  # (features, features), whose columns `inverse` is then along

    def solve(self, gradient: Tensor) -> Tensor:
        step = torch.addcmul(gradient, self.centre, bias_part(gradient)[..., None], value=-1)
        if self.basis is not None:
            along = with_bias(feature_part(step) @ self.basis, bias_part(step)).mul_(self.inverse)
            step = with_bias(feature_part(along) @ self.basis.mT, bias_part(along))
        elif self.factors is None:
            step.mul_(self.inverse)
        else:
            step = self._by_factors(self.factors, step)
        bias_part(step).sub_(torch.linalg.vecdot(step, self.centre))
        # Adding the same to every class changes no probability, and the optimum's sum to zero.
        return step.sub_(step.mean(-2, keepdim=True)) if self.coupled else step

    def cast(self, dtype: torch.dtype) -> "Preconditioner":
        tensors = {name: each for name, each in vars(self).items() if isinstance(each, Tensor)}
        return replace(self, **{name: each.to(dtype) for name, each in tensors.items()})  # type: ignore[arg-type]

    def _by_factors(self, factors: Tensor, centred: Tensor) -> Tensor:
        if factors.shape[1] == centred.numel():
            return cholesky_solve(factors, centred.reshape(1, -1, 1)).view(centred.shape)
        columns = feature_part(centred).reshape(len(factors), -1, factors.shape[1]).mT
        weights = cholesky_solve(factors, columns).mT.reshape(len(centred), -1)
        return with_bias(weights, bias_part(centred) * bias_part(self.inverse))


class Survey(NamedTuple):
    """The columns under each output's curvature, in float64."""

    total: Tensor  # the mean curvature, (outputs,)
    mean: Tensor  # (outputs, features); zero without an intercept
    spread: Tensor | None  # the diagonal of the centred Hessian, without the penalty


def survey(objective: Objective, point: Point, *, spread: bool, shared: bool = False) -> Survey:
    """One pass. With `shared`, of the outputs' mean curvature."""
    rows, outputs = objective.rows, 1 if shared else objective.family.outputs
    total = rows.zeros(outputs)
    sums = squares = rows.zeros(1, 1).expand(outputs, rows.width)
    for chunk, curvature in _curvatures(objective, point, shared):
        total += curvature.sum(0)
        sums = chunk.x.transposed_times(curvature).add_(sums)
        if spread:
            squares = chunk.x.square_sums(curvature).add_(squares)
    total, sums, squares = rows.ranks.sum(total, sums, squares)
    total.clamp_(min=torch.finfo(rows.dtype).tiny ** 0.5)
    mean = sums / total[:, None] if objective.coordinates.intercept else 0 * sums
    if not spread:
        return Survey(total / rows.total, mean, None)
    centred = spread_about_mean(squares, mean * sums, rows.dtype)
    return Survey(total / rows.total, mean, centred.div_(rows.total))


def spread_about_mean(
    squares: Tensor, of_mean: Tensor, summed_in: torch.dtype = torch.float64
) -> Tensor:
    """A sum of squares less the mean's part of it, but no less than its rounding."""
    return (squares - of_mean).clamp_(min=squares * (_CANCELLATION * torch.finfo(summed_in).eps))


def build(objective: Objective, point: Point, plan: Plan) -> Preconditioner:
    if plan.kind == "rotated":
        return _rotated(objective, point, plan)
    rows, free = objective.rows, objective.coordinates.free
    whole, sampled = plan.kind == "whole", plan.rows < rows.count
    shared = whole or plan.kind == "shared"
    found = survey(objective, point, spread=sampled and not whole, shared=shared)
    mean = found.mean if objective.coordinates.all_free else found.mean * feature_part(free)
    spread = torch.zeros_like(mean) if found.spread is None else found.spread
    diagonal = with_bias(spread, found.total).add_(objective.penalty.l2)
    inverse = diagonal.clamp_(min=torch.finfo(rows.dtype).tiny).reciprocal_().mul_(free)
    centre = with_bias(mean, torch.zeros_like(found.total))
    made = Preconditioner(
        centre.to(rows.dtype), inverse.to(rows.dtype), coupled=objective.family.relative
    )
    if plan.kind == "diagonal":
        return made
    if whole:
        blocks = _whole_hessian(objective, point, mean[0], plan.rows)
    else:
        blocks = _blocks(objective, point, found, plan)
    factors, pivot = cholesky(blocks, rows.dtype)
    return replace(made, factors=factors.to(rows.dtype), pivot=pivot)


def _rotated(objective: Objective, point: Point, plan: Plan) -> Preconditioner:
    rows, free = objective.rows, objective.coordinates.free
    common = survey(objective, point, spread=plan.rows < rows.count, shared=True)
    block = _blocks(objective, point, common, plan._replace(kind="shared"))[0].double()
    scale = block.diagonal().clamp(min=torch.finfo(rows.dtype).tiny).rsqrt()
    vectors = torch.linalg.eigh(block.mul_(scale).mul_(scale[:, None])).eigenvectors
    basis = vectors.mul_((scale * feature_part(free))[:, None])

    own = survey(objective, point, spread=False)
    narrow, origin = basis.T.to(rows.dtype), (common.mean @ basis).to(rows.dtype)
    squares = torch.zeros_like(own.mean)
    for chunk, curvature in _curvatures(objective, point, shared=False):
        squares += kernels.backward(chunk.x.times(narrow).sub_(origin).square_(), curvature)
    squares = rows.ranks.sum(squares)[0].div_(rows.total)
    offsets = (own.mean - common.mean) @ basis
    spread = spread_about_mean(squares, own.total[:, None] * offsets.square(), rows.dtype)
    spread += feature_part(objective.penalty.l2) @ basis.square()
    diagonal = with_bias(spread, own.total + bias_part(objective.penalty.l2))
    inverse = diagonal.clamp_(min=torch.finfo(rows.dtype).tiny ** 0.5).reciprocal_()
    bias_part(inverse).mul_(bias_part(free))
    centre = with_bias(own.mean * feature_part(free), torch.zeros_like(own.total))
    return Preconditioner(
        centre.to(rows.dtype),
        inverse.to(rows.dtype),
        coupled=objective.family.relative,
        basis=basis.to(rows.dtype),
    )


def _curvatures(objective: Objective, point: Point, shared: bool) -> Iterator[tuple[Chunk, Tensor]]:
    """Each chunk with its rows' weighted curvature for each output."""
    for chunk, local in objective.at(point):
        variances = objective.family.variances(local.curvature)
        yield chunk, chunk.weighted(variances.mean(1, keepdim=True) if shared else variances)


def _blocks(objective: Objective, point: Point, found: Survey, plan: Plan) -> Tensor:
    """Each output's centred Hessian of the weights, with the penalty. (outputs, width, width)"""
    rows = objective.rows
    grams = _Grams(found.mean.to(rows.dtype), rows.entries_at_once(_GATHERED_ENTRIES))
    curvatures = partial(_curvatures, objective, point, plan.kind == "shared")
    if plan.rows >= rows.count:
        for chunk, curvature in curvatures():
            grams.add_all(chunk, curvature)
    else:
        grams.add_sample(curvatures, (plan.rows / rows.total / found.total).to(rows.dtype))
    (blocks,) = rows.ranks.sum(grams.finish())
    blocks.div_(rows.total)
    diagonal = blocks.diagonal(dim1=1, dim2=2)
    if found.spread is not None:
        _mend(diagonal, found.spread)
    if not objective.coordinates.all_free:
        free = feature_part(objective.coordinates.free)
        blocks.mul_(free).mul_(free[:, None])
    diagonal += feature_part(objective.penalty.l2)
    return blocks


def _mend(sampled: Tensor, exact: Tensor) -> None:
    """Raise a diagonal that is under half the exact one: a sample can miss a rare indicator."""
    sampled += (exact - 2 * sampled).relu_()


class _Grams:
    """Sums of weighted outer products of centred rows, for each output."""

    def __init__(self, means: Tensor, at_once: int) -> None:
        self.at_once = at_once  # entries of rows to gather
        outputs, self.width = means.shape
        self.means = means
        self.sums = means.new_zeros(outputs, self.width, self.width)
        # Gathered rows wait here, since a product of a few is mostly overhead.
        self.waiting: list[list[tuple[Tensor, Tensor]]] = [[] for _ in range(outputs)]
        self.waiting_rows = 0

    def add_all(self, chunk: Chunk, curvature: Tensor) -> None:
        step = max(self.width, self.at_once // self.width)
        roots = curvature.sqrt()
        for start in range(0, len(chunk), step):
            x = chunk.x.dense(slice(start, start + step))
            for output, mean in enumerate(self.means):
                weighted = (x - mean).mul_(roots[start : start + step, output, None])
                self.sums[output] += kernels.gram(weighted)

    def add_sample(
        self, curvatures: Callable[[], Iterator[tuple[Chunk, Tensor]]], rates: Tensor
    ) -> None:
        """Keep each row with the chance rate x curvature, and weigh it so the sum is unbiased."""

        def masks() -> Iterator[tuple[Chunk, Tensor, Tensor]]:
            for chunk, curvature in curvatures():
                draws = chunk.draws().to(curvature.dtype)[:, None]
                yield chunk, curvature, (curvature * rates > draws).T

        for sample in picked(masks, rates.device):
            curvature = sample.item[sample.rows, sample.groups]
            self._gather(sample, curvature.maximum(1 / rates[sample.groups]).sqrt_()[:, None])

    def _gather(self, sample: Picked[Tensor], roots: Tensor) -> None:
        """The sample has a group of rows for each output. A row may be there for many."""
        x, kept, sizes = sample.chunk.x, sample.rows, sample.sizes
        most = max(self.at_once, self.sums.numel())
        together = len(kept) * self.width <= most
        parts = x.take(kept, sample.entries).dense().split(sizes) if together else kept.split(sizes)
        for queue, part, root in zip(self.waiting, parts, roots.split(sizes), strict=True):
            queue.append((part if together else x.take(part).dense(), root))
            self.waiting_rows += len(root)
            if not together and self.waiting_rows * self.width > most:
                self.finish()
        if self.waiting_rows * self.width > most:
            self.finish()

    def finish(self) -> Tensor:
        for queue, mean, total in zip(self.waiting, self.means, self.sums, strict=True):
            if queue:
                x, roots = (torch.cat(parts) for parts in zip(*queue, strict=True))
                total += kernels.gram(x.sub_(mean).mul_(roots))
            queue.clear()
        self.waiting_rows = 0
        return self.sums


def _whole_hessian(objective: Objective, point: Point, mean: Tensor, rows: int) -> Tensor:
    """Of a softmax, with its columns centred on `mean`. (1, size, size)"""
    stored, (classes, width) = objective.coordinates, objective.shape
    centred = replace(stored, origin=stored.origin + mean, as_stored=False)
    theta = centred.theta(*stored.coefficients(point.theta))
    sampled = rows < objective.rows.count and point.loss > 0
    rate = rows / (point.loss * objective.rows.total) if sampled else torch.inf
    hessian = replace(objective, coordinates=centred).penalised_hessian(theta, rate)
    if sampled:
        exact = survey(objective, point, spread=True).spread
        assert exact is not None
        _mend(feature_part(hessian[0].diagonal().view(classes, width)), exact)
    # Adding the same to every class is flat. Steps never go that way, so give it any curvature.
    grid = hessian.view(classes, width, classes, width).diagonal(dim1=1, dim2=3)
    grid += grid.diagonal().amin(1)
    return hessian
