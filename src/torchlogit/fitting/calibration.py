"""`calibrate`: scaling any network's logits so that its probabilities can be believed.

The methods are those of Platt (1999) and of Guo and others (2017). Each minimises the log loss.
"""

from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from torchlogit.core.families import Family
from torchlogit.core.matrix.chunk import rows_in_cache
from torchlogit.core.objective.precision import NOISE
from torchlogit.core.solvers.line_search import TRIES, allowed_rise
from torchlogit.core.solvers.linear_algebra import Iterate, conjugate_gradients
from torchlogit.errors import ConvergenceError, DataError, SeparationError, listing
from torchlogit.options import checks
from torchlogit.options.checks import checked
from torchlogit.options.keywords import Vector
from torchlogit.results.metrics.evaluation import Scored
from torchlogit.results.metrics.logits import scored_logits
from torchlogit.runtime.devices import own_modes
from torchlogit.runtime.lanes import across, even_slices, lanes

_METHODS = checks.choice("temperature", "platt", "vector")
_RIDGE = 1e-10  # keeps finite the scale of a class that is never mistaken
_MASK = 500  # times an ordinary logit
_SMALL_SHARE = 20  # one logit in so many is about this many times smaller than the median
_CERTAIN = 1e3  # a logit
_ROUNDING = 1e-12  # of the logits' mean: a spread that averaging alone could leave
_FLAT = 1e-9  # a gradient at which to stop
_ROUGH = 3e-3  # one for a sample
_SOLVED = 1e-6  # and one that will do, if rounding stops the search first
_SEPARATED = 1e-6  # a log loss that only rows which are all right can have
_SAMPLE_ROWS, _LEAST_STRIDE = 1000, 4  # for each parameter; a larger share would save little
_MOST_STEPS = 200
_FIRST_REACH = 4.0  # of a standardised parameter: a flat loss gives a boundless step
_LOOSEST = 0.1  # the share of its squared residual that a step may leave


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
    soft: bool | None = None,
) -> Calibrator:
    """Fit to rows that did not train the network, shaped as for `metrics.evaluate`.

    "temperature" has one scale, and changes no decision. "platt" adds a shift for each output, and
    "vector" also gives each output a scale of its own.
    """
    kind = checked("method", _METHODS, method)
    with own_modes():
        scored = scored_logits(logits, y, sample_weight, soft=soft)
        if kind != "temperature":
            _require_every_class(scored, kind)
        scaling = _Scaling.of(scored, kind)
        with lanes() if scaling.pieces[1:] else nullcontext():
            scale, shift = scaling.solve()
    if kind != "vector" and scale <= 0:
        raise DataError("These logits are no better than chance. Do the labels match their order?")
    # Two logits were fitted as their difference.
    if scored.family.has_positive and np.shape(logits)[1:][-1:] == (2,):
        shift = torch.stack([-shift, shift]) / 2
    # MPS has no float64, so a network's calibrator must not need it.
    is_narrow = isinstance(logits, Tensor) and logits.dtype != torch.float64
    dtype = torch.float32 if is_narrow else torch.float64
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
    if torch.stack(logits.aminmax()).abs().max() <= _MASK / 2:  # so no two are far enough apart
        return None
    if scored.family.relative:
        logits = _below_largest(logits)
    sizes = logits.abs()
    gaps = sizes.kthvalue(2).values if scored.family.relative else sizes
    # Most logits may be masks. They are ordinary, however large, only if hardly any is far smaller.
    small = gaps.flatten().kthvalue(1 + gaps.numel() // _SMALL_SHARE).values.nan_to_num(posinf=0)
    ordinary = gaps.median().clamp(1, max(_CERTAIN, _SMALL_SHARE * float(small)))
    fixed = logits.sign() * _CERTAIN * (sizes > _MASK * ordinary)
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
    parameters: Tensor
    loss: float
    gradient: Tensor
    curvatures: tuple[Tensor, ...]  # of each piece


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
        z = logits - centre if fixed is None else (logits - centre).nan_to_num_()
        unmasked = z.numel() - (0 if fixed is None else int(fixed.count_nonzero()))
        spread = z.norm() / max(1, unmasked) ** 0.5
        if unmasked and spread <= _ROUNDING * centre.abs().max():
            raise DataError("These logits do not vary, so there is nothing to calibrate.")
        z /= spread.clamp_(min=torch.finfo(z.dtype).tiny)
        shares = weights / weights.sum()
        pieces = [
            _Piece(z[at], None if fixed is None else fixed[at], scored.targets[at], shares[at])
            for at in even_slices(rows, rows_in_cache(outputs))
        ]
        sizes = (outputs if kind == "vector" else 1, outputs if shifted else 0)
        return cls(scored.family, pieces, centre, spread, sizes)

    def solve(self) -> tuple[Tensor, Tensor]:
        """Return the scale and shift of the logits themselves."""
        start = torch.from_numpy(np.repeat([1.0, 0.0], self.sizes))
        guess = self._from_sample(start)
        parameters, loss, solved = self._minimum(self._evaluated(guess), _FLAT)
        if loss < _SEPARATED:
            raise SeparationError(
                "The logits can get every one of these rows right, so the best temperature is 0. "
                "Calibrate on more rows, which did not train the network."
            )
        if not solved:
            raise ConvergenceError("The calibration did not reach its optimum.")
        scale, shift = parameters.split(self.sizes)
        scale = scale / self.spread
        shift = (shift if len(shift) else 0) - scale * self.centre
        return scale.squeeze(0), shift.squeeze(0)

    def _from_sample(self, start: Tensor) -> Tensor:
        """Return the rough optimum of every so many rows, if that leaves enough of them."""
        stride = sum(len(piece.z) for piece in self.pieces) // (_SAMPLE_ROWS * len(start))
        if stride < _LEAST_STRIDE:
            return start
        z, fixed, targets, shares = (
            None if parts[0] is None else torch.cat([each[::stride] for each in parts])
            for parts in zip(*self.pieces, strict=True)
        )
        assert z is not None and targets is not None and shares is not None
        few = replace(self, pieces=[_Piece(z, fixed, targets, shares * stride)])
        parameters, loss, _ = few._minimum(few._evaluated(start), _ROUGH)  # noqa: SLF001
        return parameters if loss > _ROUGH else start

    def _minimum(self, point: _Point, flat: float) -> tuple[Tensor, float, bool]:
        """Take truncated Newton steps until the gradient is `flat`, or no step helps.

        Return the parameters, the last loss that was evaluated, and whether that is the optimum.
        """
        reach = _FIRST_REACH  # the longest move allowed, which doubles whenever it is reached
        for _ in range(_MOST_STEPS):
            if (steepest := point.gradient.abs().max().item()) <= flat or point.loss < _SEPARATED:
                break
            step = self._newton_step(point, min(_LOOSEST, steepest**2))
            if (longest := step.abs().max().item()) ** 2 <= flat:  # about the error that it leaves
                return point.parameters + step, point.loss, True
            if longest > reach:
                step *= reach / longest
                reach *= 2
            slope, noise = (point.gradient @ step).item(), NOISE[torch.float64] * point.loss
            for length in (0.5**halvings for halvings in range(TRIES)):
                trial = self._evaluated(point.parameters.add(step, alpha=length))
                if trial.loss - point.loss <= allowed_rise(length * slope, noise):
                    break
            else:
                break
            point = trial
        return point.parameters, point.loss, point.gradient.abs().max().item() <= _SOLVED

    def _newton_step(self, point: _Point, share: float) -> Tensor:
        def enough(iterate: Iterate) -> bool:
            return iterate.products >= 2 * len(point.gradient) - 1 or bool(iterate.share <= share)

        times = partial(self._hessian_product, point)
        return conjugate_gradients(times, torch.clone, -point.gradient, enough).solution

    def _evaluated(self, parameters: Tensor) -> _Point:
        def of_piece(piece: _Piece) -> tuple[float, Tensor, Tensor]:
            logits = self._logits(piece, parameters)
            if piece.fixed is not None:
                logits += piece.fixed
            losses, residual, curvature = self.family.derivatives(logits, piece.targets)
            return (losses @ piece.shares).item(), self._gradient(piece, residual), curvature

        losses, gradients, curvatures = zip(*across(of_piece, self.pieces), strict=True)
        ridge = _RIDGE * parameters
        loss = sum(losses) + (ridge @ parameters).item() / 2
        return _Point(parameters, loss, sum(gradients, ridge), curvatures)

    def _hessian_product(self, point: _Point, direction: Tensor) -> Tensor:
        def of_piece(at: int) -> Tensor:
            piece = self.pieces[at]
            change = self._logits(piece, direction)
            return self._gradient(piece, self.family.hessian_product(point.curvatures[at], change))

        return sum(across(of_piece, range(len(self.pieces))), _RIDGE * direction)

    def _logits(self, piece: _Piece, parameters: Tensor) -> Tensor:
        if not self.sizes[1]:
            return piece.z * parameters
        scale, shift = parameters.split(self.sizes)
        return torch.addcmul(shift, piece.z, scale)

    def _gradient(self, piece: _Piece, by_logits: Tensor) -> Tensor:
        """Return that by the parameters, from that by the logits, which it overwrites."""
        by_shift = [piece.shares @ by_logits] if self.sizes[1] else []
        by_scale = (piece.shares @ by_logits.mul_(piece.z)).sum_to_size(self.sizes[0])
        return torch.cat([by_scale, *by_shift]) if by_shift else by_scale
