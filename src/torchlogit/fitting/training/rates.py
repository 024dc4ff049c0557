"""Step sizes for SGD and Adam, from the measured curvature of the objective."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from torchlogit.core.objective.coordinates import feature_part, with_bias
from torchlogit.core.objective.objective import Objective
from torchlogit.core.solvers.linear_algebra import largest_eigenvalue

MOMENTUM = 0.9
ADAM_BETAS = (0.9, 0.99)  # a shorter memory than torch's, as gradients shrink fast here

_SAMPLE_ROWS = 10_000  # enough to measure the largest curvature
_LARGEST_VARIANCE = 0.25  # of a yes/no outcome, so the curvature of one standardised column
_ADAM_REACH = 0.3  # how far a parameter may drift in an epoch of pure noise
_ADAM_CALM = 10  # Adam moves all columns at once; above this joint steepness it must slow down


@dataclass(frozen=True)
class Landscape:
    """How steep the objective is, in the parameters that the optimiser moves."""

    scale: Tensor  # theta = scale * parameter, (features + 1,)
    smoothness: float  # the largest curvature
    start_value: float  # of the objective, on a sample of the rows
    cold_value: float  # likewise, for the model without features

    @classmethod
    def of(cls, objective: Objective, start: Tensor, cold: Tensor, batch_size: int) -> "Landscape":
        scale = _scale(objective, batch_size)
        if objective.rows.count > 2 * _SAMPLE_ROWS:
            objective = objective.sample(cold, _SAMPLE_ROWS)
        values = (objective.evaluate(theta).value for theta in (start, cold))
        return cls(scale, _smoothness(objective, scale), *values)

    def sgd_rate(self, batch_size: int) -> float:
        """Within two limits: the curvature of the mean loss, and the noise of one batch."""
        jitter = float(self.scale.square().sum()) / batch_size
        return 1 / (self.smoothness + jitter / (1 - MOMENTUM) / 2)

    def adam_rate(self, steps: int) -> float:
        steepness = math.sqrt(len(feature_part(self.scale)) * self.smoothness)
        return _ADAM_REACH * min(1, _ADAM_CALM / steepness) / math.sqrt(steps)


def _scale(objective: Objective, batch_size: int) -> Tensor:
    """Tames columns where one row, or the penalty, is steep."""
    rows, coordinates = objective.rows, objective.coordinates
    peaks = rows.zeros(rows.width)
    for chunk in rows:
        peaks = peaks.maximum(chunk.x.peaks())
    peaks = torch.stack(rows.ranks.gather(peaks.cpu())).amax(0).to(rows.device)
    peaks = (peaks - coordinates.centre.abs()).abs() * coordinates.gain
    penalty = feature_part(objective.penalty.l2) / _LARGEST_VARIANCE
    steepness = 1 + peaks.square() / batch_size + penalty
    return with_bias(steepness.rsqrt(), 1.0)


def _smoothness(objective: Objective, scale: Tensor) -> float:
    """The largest curvature of the objective in the scaled parameters."""
    # Curvature is greatest at logits of zero, which offsets would move away from.
    chunks = [replace(chunk, offset=None) for chunk in objective.rows.chunks]
    objective = replace(objective, rows=objective.rows.with_chunks(chunks))
    point = objective.evaluate(objective.neutral)
    largest = largest_eigenvalue(
        lambda v: scale * objective.hessian_product(point, scale * v), point.theta
    )
    return objective.family.curvature_headroom * float(largest)
