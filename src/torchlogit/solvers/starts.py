"""Smaller problems whose solutions start a fit close to its optimum."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from torchlogit.matrix import kernels
from torchlogit.matrix.chunk import join
from torchlogit.matrix.dense import Dense
from torchlogit.objective.coordinates import Coordinates, bias_part, feature_part, with_bias
from torchlogit.objective.objective import Objective
from torchlogit.objective.penalty import Penalty
from torchlogit.solvers.linear_algebra import cholesky
from torchlogit.solvers.plans import gram_cost, hessian_fits, product_cost

_SAMPLE_SHARE = 10  # a sample has at most one row in this many
_SAMPLE_ENTRIES = 10**7  # and at most this many entries, as it is a copy
_SAMPLE_GATHERS = 4  # it is one copy, so it may be this many times what a step gathers
_FEWEST_SAMPLE_ROWS = 5000
_SAMPLE_ROWS_PER_PARAMETER = 30  # with fewer, its optimum is not near that of all the rows
_SPAN_PRODUCTS = 40  # the most that the span may cost: about what a fit without it takes


def sample_size(objective: Objective) -> int | None:
    """How many rows to solve first, if there are enough for that to pay."""
    rows, (outputs, width) = objective.rows, objective.shape
    entries = _SAMPLE_GATHERS * rows.entries_at_once(_SAMPLE_ENTRIES // _SAMPLE_GATHERS)
    size = min(rows.count // _SAMPLE_SHARE, entries * rows.count // max(1, rows.entries))
    enough = max(_FEWEST_SAMPLE_ROWS, _SAMPLE_ROWS_PER_PARAMETER * outputs * width)
    return size if size >= enough else None


@dataclass(frozen=True)
class Span:
    """With fewer rows than features, the same problem with a feature for each row.

    An L2-penalised optimum is a combination of the rows (the representer theorem). If L is the
    Cholesky factor of the rows' inner products, its rows are those rows in an orthonormal basis.
    """

    objective: Objective
    expand: Callable[[Tensor], Tensor]  # from its theta to the original's

    @classmethod
    def of(cls, objective: Objective) -> "Span | None":
        rows, l2 = objective.rows, feature_part(objective.penalty.l2)
        cost = gram_cost(objective, rows.width, rows.count)
        cheap = cost <= _SPAN_PRODUCTS * product_cost(objective)
        wide = rows.dense and rows.count < rows.width and rows.ranks.size == 1
        if not (wide and cheap and hessian_fits(objective, rows.entries) and l2.min() > 0):
            return None
        chunk, stored = join(list(rows)), objective.coordinates
        x = chunk.x.dense()
        mean = x.mean(0) * stored.intercept
        scale = l2.rsqrt() * stored.gain
        scaled = (x - mean).mul_(scale.to(x.dtype))
        factor = cholesky(kernels.gram(scaled.T), x.dtype)[0]

        def expand(theta: Tensor) -> Tensor:
            shares = torch.linalg.solve_triangular(
                factor.T.double(), feature_part(theta).T, upper=True
            )
            weight = (shares.T.to(x.dtype) @ scaled).double() * scale
            return with_bias(weight, bias_part(theta) - weight @ mean.double())

        zeros = rows.zeros(len(x))
        coordinates = Coordinates.stored(zeros, zeros == 0, intercept=stored.intercept)
        l2 = with_bias(zeros + 1, bias_part(objective.penalty.l2))
        few = rows.with_chunks([chunk.with_x(Dense(factor.contiguous()))])
        few = replace(few, width=len(x), columns=None, shift=None)
        return cls(
            Objective(few, objective.family, Penalty(l2, 0 * l2, False), coordinates), expand
        )
