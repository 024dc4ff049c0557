"""`calibrate`: scaling any network's logits so that its probabilities can be believed.

The methods are those of Platt (1999) and of Guo and others (2017). Each minimises the log loss.
"""

from dataclasses import dataclass
from functools import lru_cache
from typing import Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from torchlogit.errors import ConvergenceError, DataError, SeparationError, listing
from torchlogit.metrics.evaluation import Scored
from torchlogit.metrics.logits import scored_logits
from torchlogit.model.families import Family
from torchlogit.options import checks
from torchlogit.options.checks import checked
from torchlogit.options.keywords import Vector
from torchlogit.runtime.devices import own_modes

_METHODS = checks.choice("temperature", "platt", "vector")
_RIDGE = 1e-10  # keeps finite the scale of a class that is never mistaken
_MASK = 500  # times an ordinary logit
_CERTAIN = 1e3  # a logit
#: Worked on at once, so that each step finds them in cache. Pieces as large as a fit's chunks
#: (`rows_in_cache`) take up to 40% longer.
_PIECE_LOGITS = 2**17
_ROUNDING = 1e-12  # of the logits' mean: a spread that averaging alone could leave
_FLAT = 1e-9  # a gradient at which to stop
_SOLVED = 1e-6  # and one that will do, if rounding stops the search first
_SEPARATED = 1e-6  # a log loss that only rows which are all right can have


class Calibrator(nn.Module):
    """logits * scale + shift. Both are buffers, so they are saved but never trained."""

    scale: Tensor
    shift: Tensor

    def __init__(self, scale: Tensor, shift: Tensor) -> None:
        super().__init__()
        self.register_buffer("scale", scale)
        self.register_buffer("shift", shift)

    @property
    def temperature(self) -> float | Tensor:
        """What the logits are divided by. For vector scaling, one for each output."""
        return 1 / self.scale if self.scale.ndim else 1 / self.scale.item()

    def forward(self, logits: Tensor) -> Tensor:
        logits = torch.as_tensor(logits)
        logits = logits if logits.is_floating_point() else logits.float()
        return logits * self.scale.to(logits) + self.shift.to(logits)


def calibrate(
    logits: Vector,
    y: Vector,
    method: Literal["temperature", "platt", "vector"] = "temperature",
    *,
    sample_weight: "Vector | None" = None,
) -> Calibrator:
    """Fit to rows that did not train the network, shaped as for `metrics.evaluate`.

    "temperature" has one scale, and changes no decision. "platt" adds a shift for each output, and
    "vector" also gives each output a scale of its own.
    """
    kind = checked("method", _METHODS, method)
    with own_modes():
        scored = scored_logits(logits, y, sample_weight)
        if kind != "temperature":
            _require_every_class(scored, kind)
        scale, shift = _Scaling.of(scored, kind).solve()
    if kind != "vector" and scale <= 0:
        raise DataError("These logits are no better than chance. Do the labels match their order?")
    if scored.family.has_positive and np.shape(logits)[1:][-1:] == (
        2,
    ):  # fitted as their difference
        shift = torch.stack([-shift, shift]) / 2
    # MPS has no float64, so a network's calibrator must not need it.
    dtype = (
        torch.float64 if str(getattr(logits, "dtype", "float64")).endswith("64") else torch.float32
    )
    return Calibrator(scale.to(dtype), shift.to(dtype))


def _require_every_class(scored: Scored, kind: str) -> None:
    support = scored.confusion.cells.support()
    if absent := (support == 0).nonzero()[:, 0].tolist():
        raise DataError(
            f'No row is of class {listing(absent)}, which "{kind}" would rule out for ever. '
            'Give more rows, or use "temperature".'
        )


def _below_largest(logits: Tensor) -> Tensor:
    """Less the largest of each row, which may be infinite. Their softmax is the same."""
    largest = logits.amax(1, keepdim=True)
    return torch.where(logits == largest, 0, logits - largest)


def _masks(scored: Scored) -> Tensor | None:
    """Zero, or a certainty for each logit that only rules a class out, as -1e9 or -inf does."""
    logits = scored.logits
    if logits.abs().max() <= _MASK / 2:  # so that no two are far enough apart
        return None
    if scored.family.relative:
        logits = _below_largest(logits)
    sizes = logits.abs()
    ordinary = (sizes.kthvalue(2).values if scored.family.relative else sizes).median()
    fixed = logits.sign() * _CERTAIN * (sizes > _MASK * ordinary.clamp(1, _CERTAIN))
    if scored.family.relative:  # a row's last class is certain, however large its logit
        left = fixed == 0
        fixed.masked_fill_(left & (left.sum(1, keepdim=True) == 1), _CERTAIN)
    if (wrong := scored.family.loss(fixed, scored.targets) > _CERTAIN / 2).any():
        raise DataError(
            f"The logits of labelled row {int(wrong.nonzero()[0])} (from 0) rule out its label."
        )
    return fixed


class _Piece(NamedTuple):
    """Some rows."""

    z: Tensor  # the logits, standardised so that all the parameters are alike in size
    fixed: Tensor | None  # added to the logits, in place of those that are masks
    targets: Tensor
    shares: Tensor  # of the weight


class _Point(NamedTuple):
    loss: float
    gradient: np.ndarray
    curvatures: list[Tensor]  # of each piece


@dataclass(frozen=True, eq=False)
class _Scaling:
    """The log loss of z * scale + shift, with the parameters as one vector."""

    family: Family
    pieces: list[_Piece]
    centre: Tensor
    spread: Tensor
    sizes: tuple[int, int]  # of the scale and the shift

    @classmethod
    def of(cls, scored: Scored, kind: str) -> "_Scaling":
        logits, (rows, outputs) = scored.logits, scored.logits.shape
        weights = logits.new_ones(rows) if scored.weights is None else scored.weights
        fixed = _masks(scored)
        if fixed is not None:
            if scored.family.relative and kind != "vector":  # under one scale, only gaps count
                logits = _below_largest(logits)
            logits = logits.masked_fill(fixed != 0, torch.nan)
        shifted = kind != "temperature"
        centre = logits.nanmean(0).nan_to_num_() if shifted else logits.new_zeros(outputs)
        z = (logits - centre).nan_to_num_()
        unmasked = z.numel() - (0 if fixed is None else int(fixed.count_nonzero()))
        spread = z.norm() / max(1, unmasked) ** 0.5
        if unmasked and spread <= _ROUNDING * centre.abs().max():
            raise DataError("These logits do not vary, so there is nothing to calibrate.")
        z /= spread.clamp_(min=torch.finfo(z.dtype).tiny)
        shares = weights / weights.sum()
        step = max(1, _PIECE_LOGITS // outputs)
        pieces = [
            _Piece(z[at], None if fixed is None else fixed[at], scored.targets[at], shares[at])
            for at in (slice(start, start + step) for start in range(0, rows, step))
        ]
        sizes = (outputs if kind == "vector" else 1, outputs if shifted else 0)
        return cls(scored.family, pieces, centre, spread, sizes)

    def solve(self) -> tuple[Tensor, Tensor]:
        """The scale and shift of the logits themselves, by Steihaug's trust-region method."""
        from scipy.optimize import minimize

        evaluated = lru_cache(1)(self._evaluated)

        @lru_cache(1)  # with a temperature alone, every direction is along one line
        def along(point: tuple[float, ...], unit: tuple[float, ...]) -> np.ndarray:
            return self._hessian_product(evaluated(point), np.array(unit))

        def value(point: np.ndarray) -> tuple[float, np.ndarray]:
            loss, gradient, _ = evaluated(tuple(point))
            return loss, gradient

        def times(point: np.ndarray, direction: np.ndarray) -> np.ndarray:
            length = np.linalg.norm(direction) or 1
            return length * along(tuple(point), tuple(direction / length))

        start = np.repeat([1.0, 0.0], self.sizes)
        found = minimize(value, start, method="trust-ncg", jac=True, hessp=times, tol=_FLAT)
        if found.fun < _SEPARATED:
            raise SeparationError(
                "The logits can get every one of these rows right, so the best temperature is 0. "
                "Calibrate on more rows, which did not train the network."
            )
        if abs(found.jac).max() > _SOLVED:
            raise ConvergenceError(f"The calibration did not reach its optimum: {found.message}")
        scale, shift = torch.from_numpy(found.x).split(self.sizes)
        scale = scale / self.spread
        shift = (shift if len(shift) else 0) - scale * self.centre
        return scale.squeeze(0), shift.squeeze(0)

    def _evaluated(self, parameters: tuple[float, ...]) -> _Point:
        point = np.array(parameters)
        loss, gradient, curvatures = _RIDGE / 2 * float(point @ point), _RIDGE * point, []
        for piece in self.pieces:
            logits = self._logits(piece, point)
            if piece.fixed is not None:
                logits += piece.fixed
            losses, residual, curvature = self.family.derivatives(logits, piece.targets)
            loss += float(losses @ piece.shares)
            gradient += self._gradient(piece, residual)
            curvatures.append(curvature)
        return _Point(loss, gradient, curvatures)

    def _hessian_product(self, point: _Point, direction: np.ndarray) -> np.ndarray:
        product = _RIDGE * direction
        for piece, curvature in zip(self.pieces, point.curvatures, strict=True):
            curved = self.family.hessian_product(curvature, self._logits(piece, direction))
            product += self._gradient(piece, curved)
        return product

    def _logits(self, piece: _Piece, point: np.ndarray) -> Tensor:
        scale, shift = torch.from_numpy(point).split(self.sizes)
        return torch.addcmul(shift, piece.z, scale) if len(shift) else piece.z * scale

    def _gradient(self, piece: _Piece, by_logits: Tensor) -> np.ndarray:
        """By the parameters, from that by the logits, which its last product overwrites."""
        by_shift = piece.shares @ by_logits[:, : self.sizes[1]]
        by_scale = (piece.shares @ by_logits.mul_(piece.z)).sum_to_size(self.sizes[0])
        return torch.cat([by_scale, by_shift]).numpy()
