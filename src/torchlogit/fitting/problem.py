"""From encoded rows to an objective, and from its parameters back to the user's units."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from torchlogit import limits
from torchlogit.data import splits
from torchlogit.data.labelled import LabelledData
from torchlogit.errors import ConfigError, DataError, listing, quote
from torchlogit.features.encoder import Encoder
from torchlogit.matrix import kernels
from torchlogit.matrix.rows import Rows
from torchlogit.model.likelihood import Likelihood, likelihood_of
from torchlogit.model.structure import Structure, leaves
from torchlogit.objective.firth import FirthObjective
from torchlogit.objective.moments import Moments, measure, outliers
from torchlogit.objective.objective import Objective
from torchlogit.objective.penalty import Penalty
from torchlogit.options.groups import Options
from torchlogit.solvers.base import EXACT, PROMISED, Accuracy
from torchlogit.sources.arrays import require_finite
from torchlogit.sources.cells import find

_SMALL = 2_000_000  # entries x outputs, up to which float64 precision costs no noticeable time


@dataclass(frozen=True)
class Problem:
    """Training rows, encoded and measured, ready for any penalty."""

    structure: Structure
    encoder: Encoder
    rows: Rows  # as stored: not shifted
    moments: Moments
    origin: Tensor  # the point, in the user's units, at which theta's bias is the logit
    base: Objective  # with no penalty
    stretch: Tensor  # a penalised coefficient is stretch * theta
    bias: Tensor  # the best without features
    accuracy: Accuracy
    suits_float32: bool  # whether the data came in float32 or less, and a float32 model would do

    @classmethod
    def of(
        cls, data: LabelledData, structure: Structure, options: Options, device: torch.device
    ) -> "Problem":
        encoder = data.learn_encoder(options)
        _check_size(encoder.width, structure.outputs, options)
        rows = data.rows(encoder, device)
        small = rows.entries * structure.outputs <= _SMALL
        exact = small or options.maximum_likelihood
        narrow = not exact and 1e-15 < rows.total < 1e20 and kernels.float32_is_exact(device)
        wide = any(rows.ranks.gather(any(c.x.values.dtype == torch.float64 for c in rows.chunks)))
        rows = replace(rows, dtype=torch.float32 if narrow and not wide else torch.float64)
        rows = rows.settled() if small else rows

        moments = measure(rows)
        _check_finite(rows, moments, data.name, encoder)
        # Centred on a mean that outliers have dragged away, a column would mimic the bias.
        extreme, medians = outliers(rows, moments)
        origin, exact = moments.mean.index_copy(0, extreme, medians), exact or len(extreme) > 0
        # For one output, casting float64 rows on every pass would cost more than it saves.
        narrow = (
            narrow
            and not exact
            and moments.in_float32_range
            and (not wide or structure.outputs > 1)
        )
        working, shift = _conditioned(rows, moments, torch.float32 if narrow else torch.float64)

        likelihood, zeros = likelihood_of(structure, device), rows.zeros(rows.width + 1)
        kind = FirthObjective if options.firth else Objective
        scaled = torch.from_numpy(encoder.scaled()).to(device) & options.standardize
        centred = bool((moments.mean.abs() * moments.gain < 1e3).all())
        return cls(
            structure=structure,
            encoder=encoder,
            rows=rows,
            moments=moments,
            origin=origin,
            base=kind(
                working,
                likelihood,
                Penalty(zeros, zeros, False),
                origin - shift,
                moments.gain,
            ),
            stretch=torch.where(scaled, 1, moments.gain),
            bias=likelihood.base_logits(torch.from_numpy(data.class_totals()).to(device)),
            accuracy=EXACT if exact else PROMISED,
            suits_float32=not wide and centred and moments.in_float32_range,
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
        bias = theta[:, -1] - weight @ self.origin
        return weight, bias - bias.mean() if self.base.likelihood.coupled else bias


@dataclass(frozen=True)
class Validation:
    """Rows that score a model without training it."""

    rows: Rows
    encoder: Encoder
    likelihood: Likelihood

    @classmethod
    def of(cls, data: LabelledData, problem: Problem) -> "Validation":
        rows = data.rows(problem.encoder, problem.rows.device, scoring=True)
        return cls(rows.settled(), problem.encoder, problem.base.likelihood)

    def loss(self, weight: Tensor, bias: Tensor) -> float:
        weight, total = self.encoder.extend(weight), self.rows.zeros()
        for chunk in self.rows:
            losses = self.likelihood.loss(chunk.x.times(weight) + bias, chunk.targets)
            total += chunk.weighted(losses).sum()
        return self.rows.ranks.sum(total)[0].item() / self.rows.total


def structure_of(data: LabelledData, options: Options) -> Structure:
    def indexed(tree: Any) -> Any:
        if isinstance(tree, list):
            return [indexed(branch) for branch in tree]
        return find(tree, data.classes, "multiclass")

    size, multiclass = len(data.classes), options.multiclass
    if data.multilabel:
        if isinstance(multiclass, list):
            raise ConfigError("A nesting in multiclass needs one label for each row, not several.")
        splits.require_every_class(data, "in the data")
        multiclass = "multilabel"
    elif isinstance(multiclass, list):
        multiclass = indexed(multiclass)
        if sorted(leaves(multiclass)) != list(range(size)):
            raise ConfigError(f"multiclass must name each label once: {listing(data.classes, 40)}.")
    structure = Structure.of(size, multiclass)
    if options.firth and structure.kind != "binary":
        raise ConfigError("firth=True is for two classes. Use a weight_decay instead.")
    return structure


def _conditioned(rows: Rows, moments: Moments, dtype: torch.dtype) -> tuple[Rows, Tensor]:
    """Rows for products in `dtype`, less the mean of any column that would drown its own spread."""
    off_centre = moments.mean.abs() * moments.gain > (10 if dtype == torch.float32 else 1e3)
    shift = moments.mean.to(rows.dtype).double() * off_centre  # exact in the stored dtype
    if off_centre.any():
        return replace(rows, dtype=dtype, shift=shift).settled(), shift
    return replace(rows, dtype=dtype), shift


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
