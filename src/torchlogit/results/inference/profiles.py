"""Profile-likelihood intervals, as R's `confint` and Heinze and Schemper (2002) give them.

A coefficient's profile is the best likelihood at each of its values. Its *root* is the signed
square root of twice the log-likelihood that is lost there, which the Wald interval takes to be a
straight line. An interval ends where the root reaches the normal quantile.
"""

import math
from dataclasses import dataclass
from statistics import NormalDist
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchlogit.core.objective.objective import Objective, Point
from torchlogit.core.solvers.linear_algebra import cholesky
from torchlogit.results.inference.covariance import estimated, jacobian

_LEVELS = (0.4, 0.68, 0.8, 0.9, 0.95, 0.975, 0.99, 0.999)
_REACHES = [NormalDist().inv_cdf((1 + level) / 2) for level in _LEVELS]
#: Where a profile is kept. Other levels are interpolated.
ROOTS = [*(-reach for reach in reversed(_REACHES)), 0.0, *_REACHES]
_AIMS = ((1.0, 0.5), (_REACHES[4], 0.05), (_REACHES[-1], 0.3))  # roots to land on, and how nearly
_SETTLED = 1e-8  # of the log-likelihood: a Newton step that would gain less is not taken
_TRIES, _STEPS, _HALVINGS = 8, 100, 30


@dataclass(frozen=True)
class Profiles:
    """Both are laid out as the standard errors are, and are NaN where those are."""

    offsets: Tensor  # of each coefficient from its estimate, at each of `ROOTS`
    at_zero: Tensor  # the root where the coefficient is zero, if tests are to use it

    def reaches(self, level: float) -> Tensor:
        """Return the offsets of an interval's ends. Beyond the last root they go straight on."""
        from scipy.interpolate import CubicSpline

        root, known = NormalDist().inv_cdf((1 + level) / 2), self.offsets.nan_to_num(0).numpy()
        spline, ends = CubicSpline(ROOTS, known, axis=-1), np.array([-root, root])
        within = ends.clip(ROOTS[0], ROOTS[-1])
        found = torch.from_numpy(spline(within) + spline(within, 1) * (ends - within))
        return found + 0 * self.offsets[..., :2]


class _Node(NamedTuple):
    root: float
    offset: float
    slope: float  # of the offset by the root
    theta: Tensor
    path: Tensor  # how the best theta moves with the offset


def profiles_of(objective: Objective, optimum: Tensor, base: int, nulls: Tensor | None) -> Profiles:
    """A softmax's classes are measured against `base`.

    `nulls` has the value at which each coefficient is shown as zero, if tests are wanted.
    """
    from scipy.interpolate import CubicHermiteSpline

    free, to_user = estimated(objective), jacobian(objective)
    optimum = optimum - optimum[0] if objective.family.relative else optimum
    rows = torch.block_diag(*[to_user] * len(free)).unflatten(0, free.shape)
    rows = (rows - rows[base] if objective.family.relative else rows).flatten(0, 1)
    offsets, at_zero = np.full((len(rows), len(ROOTS)), np.nan), np.full(len(rows), np.nan)
    best = objective.evaluate(optimum)
    for at, row in enumerate(rows):
        if not row[free.flatten()].any():
            continue
        profile = _Profile(objective, best, free.flatten().nonzero()[:, 0], row)
        nodes = sorted(
            {node.root: node[:3] for side in (-1, 1) for node in profile.side(side)}.values()
        )
        offsets[at] = CubicHermiteSpline(*zip(*nodes, strict=True))(ROOTS)
        if nulls is not None:
            at_zero[at] = profile.root_at(float(nulls[at]) - float(row @ optimum.flatten()))
    return Profiles(
        torch.from_numpy(offsets).unflatten(0, free.shape),
        torch.from_numpy(at_zero).view(free.shape),
    )


class _Profile:
    """Of the coefficient `row . theta`. Only the entries of theta in `index` move."""

    def __init__(self, objective: Objective, best: Point, index: Tensor, row: Tensor) -> None:
        self.objective, self.best, self.index, self.row = objective, best, index, row[index]
        _, path, variance = self._newton(best)
        self.nodes = [_Node(0.0, 0.0, variance**0.5, best.theta, path)]

    def side(self, sign: int) -> list[_Node]:
        """Return the nodes so far, with new ones near each of the `_AIMS` on this side."""
        for aim, nearness in _AIMS:
            for _ in range(_TRIES):
                near = min(self.nodes, key=lambda node: abs(node.root - sign * aim))
                if abs(near.root - sign * aim) <= nearness:
                    break
                self._add(near.offset + near.slope * (sign * aim - near.root))
        return self.nodes

    def root_at(self, offset: float) -> float:
        return self._add(offset).root if offset else 0.0

    def _add(self, offset: float) -> _Node:
        near = min(self.nodes, key=lambda node: abs(node.offset - offset))
        point = self.objective.evaluate(near.theta + near.path * (offset - near.offset))
        total, path = self.objective.rows.total, near.path
        if not math.isfinite(point.value) and abs(offset - near.offset) > _SETTLED * near.slope:
            self._add((offset + near.offset) / 2)  # as where an ordinal model's cutpoints crossed
            return self._add(offset)
        for _ in range(_STEPS):
            step, path, _ = self._newton(point)
            if -total * float((step * point.gradient).sum()) <= _SETTLED:
                break
            trials = (
                self.objective.evaluate(point.theta + step / 2**at) for at in range(_HALVINGS)
            )
            if (lower := next((each for each in trials if each.value < point.value), None)) is None:
                break
            point = lower
        root = math.copysign(max(0.0, 2 * total * (point.value - self.best.value)) ** 0.5, offset)
        force = total * float((point.gradient * path).sum())
        self.nodes.append(
            _Node(root, offset, root / force if force else near.slope, point.theta, path)
        )
        return self.nodes[-1]

    def _newton(self, point: Point) -> tuple[Tensor, Tensor, float]:
        """Return the step that keeps the coefficient, the way to raise it, and its variance."""
        hessian = self.objective.hessian(point)[0][self.index][:, self.index]
        targets = torch.stack([point.gradient.flatten()[self.index], self.row], 1)
        descent, along = torch.cholesky_solve(targets, cholesky(hessian, torch.float64)[0]).T
        variance = self.row @ along
        moves = point.theta.new_zeros(2, point.theta.numel())
        moves[:, self.index] = torch.stack(
            [along * (self.row @ descent) / variance - descent, along / variance]
        )
        step, path = moves.view(2, *point.theta.shape)
        return step, path, float(variance) / self.objective.rows.total
