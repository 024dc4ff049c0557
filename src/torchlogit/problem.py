"""From encoded rows to an objective, and from its parameters back to the user's units."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional as F

from torchlogit import limits
from torchlogit.config import Options
from torchlogit.data.dataset import Dataset
from torchlogit.data.encoding import Encoder
from torchlogit.data.matrix import require_finite
from torchlogit.errors import DataError, quote
from torchlogit.objective import kernels
from torchlogit.objective.firth import FirthObjective
from torchlogit.objective.likelihood import Likelihood, likelihood_of
from torchlogit.objective.moments import Moments, measure
from torchlogit.objective.objective import Objective
from torchlogit.objective.penalty import Penalty
from torchlogit.objective.rows import Rows
from torchlogit.solvers.base import EXACT, PROMISED, Accuracy
from torchlogit.structure import Structure

_SMALL = 2_000_000  # entries x outputs, up to which float64 precision costs no noticeable time


@dataclass(frozen=True)
class Problem:
    """Training rows, encoded and measured, ready for any penalty."""

    encoder: Encoder
    rows: Rows  # as stored: not shifted
    moments: Moments
    base: Objective  # with no penalty
    stretch: Tensor  # a penalised coefficient is stretch * theta
    bias: Tensor  # the best without features
    accuracy: Accuracy
    suits_float32: bool  # whether the data came in float32 or less, and a float32 model would do

    @classmethod
    def of(
        cls, data: Dataset, structure: Structure, options: Options, device: torch.device
    ) -> "Problem":
        encoder = data.learn_encoder(options)
        _check_size(encoder.width, structure.outputs, options)
        rows = data.rows(encoder, device)
        small = rows.entries * structure.outputs <= _SMALL
        exact = small or options.maximum_likelihood
        wide = any(rows.team.gather(any(c.x.values.dtype == torch.float64 for c in rows.chunks)))
        narrow = not exact and 1e-15 < rows.total < 1e20 and kernels.float32_is_exact(device)
        rows = replace(rows, dtype=torch.float32 if narrow and not wide else torch.float64)
        rows = rows.settled() if small else rows

        moments = measure(rows)
        _check_finite(rows, moments, data.name, encoder)
        mean, deviation = moments.mean, moments.deviation
        varies = deviation > 0
        fits = (mean.abs() < 1e12) & (deviation < 1e12) & ((deviation > 1e-12) | ~varies)
        # For one output, casting float64 rows on every pass would cost more than it saves.
        narrow = narrow and bool(fits.all()) and (not wide or structure.outputs > 1)
        off_centre = varies & (mean.abs() > (10 if narrow else 1e3) * deviation)
        shift = (mean.float().double() if narrow and not wide else mean) * off_centre
        working = replace(
            rows,
            dtype=torch.float32 if narrow else torch.float64,
            shift=shift if off_centre.any() else None,
        )
        if small or working.shift is not None:
            working = working.settled()

        gain = torch.where(varies, 1 / deviation, 0)
        scaled = torch.from_numpy(encoder.scaled()).to(device) & options.standardize
        likelihood = likelihood_of(structure, device)
        none = Penalty(*[rows.zeros(rows.width + 1)] * 2, has_l1=False)
        kind = FirthObjective if options.firth else Objective
        return cls(
            encoder,
            rows,
            moments,
            kind(working, likelihood, none, mean - shift, gain),
            torch.where(scaled, 1, gain),
            likelihood.base_logits(torch.from_numpy(data.class_totals()).to(device)),
            EXACT if exact else PROMISED,
            not wide and bool((fits & (mean.abs() * gain < 1e3)).all()),
        )

    def objective(self, weight_decay: float, l1: float = 0.0) -> Objective:
        # Any curvature will do for a held column: its gradient is always zero.
        held = self.base.gain == 0
        l2s = (weight_decay * self.stretch**2).clamp(max=1e200).masked_fill(held, 1)
        l1s = (l1 * self.stretch).masked_fill(held, l1)
        return replace(self.base, penalty=Penalty(F.pad(l2s, (0, 1)), F.pad(l1s, (0, 1)), l1 > 0))

    def holding(self, columns: Tensor) -> "Problem":
        """The same problem with these columns' coefficients held at zero."""
        return replace(self, base=replace(self.base, gain=self.base.gain.index_fill(0, columns, 0)))

    def start(self) -> Tensor:
        return F.pad(self.bias[:, None], (self.rows.width, 0))

    def coefficients(self, theta: Tensor) -> tuple[Tensor, Tensor]:
        """Weight and bias in the user's units."""
        weight = theta[:, :-1] * self.base.gain
        bias = theta[:, -1] - weight @ self.moments.mean
        return weight, bias - bias.mean() if self.base.likelihood.coupled else bias


@dataclass(frozen=True)
class Validation:
    """Rows that score a model without training it."""

    rows: Rows
    encoder: Encoder
    likelihood: Likelihood

    @classmethod
    def of(cls, data: Dataset, problem: Problem) -> "Validation":
        rows = data.rows(problem.encoder, problem.rows.device, scoring=True)
        return cls(rows.settled(), problem.encoder, problem.base.likelihood)

    def loss(self, weight: Tensor, bias: Tensor) -> float:
        weight, total = self.encoder.extend(weight), self.rows.zeros()
        for chunk in self.rows:
            losses = self.likelihood.loss(chunk.x.times(weight) + bias, chunk.targets)
            total += chunk.weighted(losses).sum()
        return self.rows.team.sum(total)[0].item() / self.rows.total


def _check_size(features: int, outputs: int, options: Options) -> None:
    size = f"{features:,} features x {outputs:,} outputs"
    if features * outputs > limits.COEFFICIENTS:
        raise DataError(
            f"{size} is over the limit of {limits.COEFFICIENTS:,} coefficients. "
            "Leave out columns with very many levels, or merge classes."
        )
    if options.maximum_likelihood and (features + 1) * outputs > limits.UNPENALISED_COEFFICIENTS:
        raise DataError(
            f"{size} is over the limit of {limits.UNPENALISED_COEFFICIENTS:,} coefficients for "
            "a fit with no penalty. Set a small weight_decay, such as 1e-8."
        )


def _check_finite(rows: Rows, moments: Moments, name: str, encoder: Encoder) -> None:
    finite = moments.mean.isfinite() & moments.deviation.isfinite()
    if finite.all():
        return
    for chunk in rows.chunks:
        require_finite(chunk.x, chunk.ids, name)
    column = quote(encoder.names[int((~finite).nonzero()[0])])
    raise DataError(f"{name}, column {column}: values are not finite, or too large to square.")
