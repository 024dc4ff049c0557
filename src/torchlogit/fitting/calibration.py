"""`calibrate`: scaling any network's logits so that its probabilities can be believed.

The methods are those of Platt (1999) and of Guo and others (2017). Each minimises the log loss.
"""

from dataclasses import dataclass
from functools import lru_cache
from typing import Literal

import numpy as np
import torch
from torch import Tensor, nn

from torchlogit.errors import ConvergenceError, DataError, SeparationError, listing
from torchlogit.metrics.evaluation import Scored
from torchlogit.metrics.logits import scored_logits
from torchlogit.model.likelihood import Derivatives, likelihood_of
from torchlogit.options import checks
from torchlogit.options.checks import checked
from torchlogit.options.keywords import Vector
from torchlogit.runtime.devices import CPU, own_modes

_METHODS = checks.choice("temperature", "platt", "vector")
_RIDGE = 1e-10  # keeps finite the scale of a class that is never mistaken
_MASK = 500  # times an ordinary logit
_CERTAIN = 1e3  # a logit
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
    if scored.kind == "binary" and np.shape(logits)[1:][-1:] == (2,):  # fitted as their difference
        shift = torch.stack([-shift, shift]) / 2
    return Calibrator(scale, shift)


def _require_every_class(scored: Scored, kind: str) -> None:
    support = scored.confusion.cells.support()
    if absent := (support == 0).nonzero()[:, 0].tolist():
        raise DataError(
            f'No row is of class {listing(absent)}, which "{kind}" would rule out for ever. '
            'Give more rows, or use "temperature".'
        )


def _masks(scored: Scored) -> Tensor | None:
    """Zero, or a certainty for each logit that only rules a class out, as -1e9 or -inf does."""
    logits = scored.logits
    if logits.abs().max() <= _MASK / 2:  # so that no two are far enough apart
        return None
    if scored.kind == "softmax":
        logits = logits - logits.amax(1, keepdim=True)
    sizes = logits.abs()
    ordinary = (sizes.kthvalue(2).values if scored.kind == "softmax" else sizes).median()
    fixed = logits.sign() * _CERTAIN * (sizes > _MASK * ordinary.clamp(1, _CERTAIN))
    likelihood = likelihood_of(scored.rule.structure, CPU)
    if (wrong := likelihood.loss(fixed, scored.targets) > _CERTAIN / 2).any():
        raise DataError(
            f"The logits of labelled row {int(wrong.nonzero()[0])} (from 0) rule out its label."
        )
    return fixed


@dataclass(frozen=True, eq=False)
class _Scaling:
    """The log loss of z * scale + shift, with the parameters as one vector."""

    scored: Scored
    z: Tensor  # the logits, standardised so that all the parameters are alike in size
    fixed: Tensor | None  # added to the logits, in place of those that are masks
    centre: Tensor
    spread: Tensor
    shares: Tensor  # of the weight
    sizes: tuple[int, int]  # of the scale and the shift

    @classmethod
    def of(cls, scored: Scored, kind: str) -> "_Scaling":
        logits, outputs = scored.logits, scored.logits.shape[1]
        weights = logits.new_ones(len(logits)) if scored.weights is None else scored.weights
        fixed = _masks(scored)
        if fixed is not None:
            logits = logits.masked_fill(fixed != 0, torch.nan)
        centre = logits.nanmean(0).nan_to_num_() * (kind != "temperature")
        spread = (logits - centre).square().nanmean().sqrt().clamp(min=_RIDGE)
        sizes = (outputs if kind == "vector" else 1, 0 if kind == "temperature" else outputs)
        shares = weights / weights.sum()
        z = ((logits - centre) / spread).nan_to_num_()
        return cls(scored, z, fixed, centre, spread, shares, sizes)

    def solve(self) -> tuple[Tensor, Tensor]:
        """The scale and shift of the logits themselves, by Steihaug's trust-region method."""
        from scipy.optimize import minimize

        likelihood = likelihood_of(self.scored.rule.structure, CPU)

        @lru_cache(1)
        def at(point: tuple[float, ...]) -> Derivatives:
            logits = self._logits(np.array(point))
            if self.fixed is not None:
                logits += self.fixed
            return likelihood.derivatives(logits, self.scored.targets)

        def value(point: np.ndarray) -> tuple[float, np.ndarray]:
            losses, residual, _ = at(tuple(point))
            loss = float(losses @ self.shares) + _RIDGE / 2 * float(point @ point)
            return loss, self._gradient(residual) + _RIDGE * point

        def times(point: np.ndarray, direction: np.ndarray) -> np.ndarray:
            bent = likelihood.bend(at(tuple(point)).curvature, self._logits(direction))
            return self._gradient(bent) + _RIDGE * direction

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

    def _logits(self, point: np.ndarray) -> Tensor:
        scale, shift = torch.from_numpy(point).split(self.sizes)
        return torch.addcmul(shift, self.z, scale) if len(shift) else self.z * scale

    def _gradient(self, by_logits: Tensor) -> np.ndarray:
        by_shift = (self.shares @ by_logits)[: self.sizes[1]]
        by_scale = (self.shares @ (by_logits * self.z)).sum_to_size(self.sizes[0])
        return torch.cat([by_scale, by_shift]).numpy()
