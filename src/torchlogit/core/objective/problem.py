"""Measured rows with a family, coordinates and a precision: an objective for any penalty."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional as F

from torchlogit.core.families import Family
from torchlogit.core.matrix.rows import Rows
from torchlogit.core.objective.coordinates import Coordinates, with_bias
from torchlogit.core.objective.firth import FirthObjective
from torchlogit.core.objective.group_lasso import GroupLasso
from torchlogit.core.objective.lasso import Bounded, Lasso, within
from torchlogit.core.objective.moments import Moments, outliers
from torchlogit.core.objective.objective import Objective
from torchlogit.core.objective.occupied import Occupied
from torchlogit.core.objective.penalty import Penalty, Strengths
from torchlogit.core.objective.precision import Arithmetic, off_centre
from torchlogit.runtime.process import cached_property

#: The most that a column too small for float32 is multiplied by. MiniLM's embeddings have some.
_LARGEST_LIFT = 1e38
_LARGEST_L2 = 1e200  # a column of tiny spread is held at zero by less, and more would overflow


@dataclass(frozen=True)
class Problem:
    stored: Rows  # in the user's units
    rows: Rows  # as they are multiplied: in the precision's dtype, less the coordinates' shift
    family: Family
    coordinates: Coordinates
    precision: Arithmetic
    moments: Moments
    penalty_scale: Tensor  # the penalty is on the user's weights times this
    base_bias: Tensor  # the best without features, for each output
    occupied: Occupied  # the user's columns that are here. The family's spacings follow them
    firth: bool = False
    bounds: Tensor | None = None  # the least and the most for each column's weights, (2, columns)
    groups: Tensor | None = None  # each column's group under L1, and that group's size; likewise

    @classmethod
    def of(
        cls,
        stored: Rows,
        moments: Moments,
        family: Family,
        precision: Arithmetic,
        *,
        occupied: Occupied,
        class_totals: Tensor,
        standardised: Tensor,
        intercept: bool = True,
        firth: bool = False,
        bounds: Tensor | None = None,
        groups: Tensor | None = None,
    ) -> "Problem":
        """`standardised` marks the columns that are penalised per standard deviation."""
        penalised = torch.ones_like(moments.mean)
        if spacings := family.spacings:  # whose columns count as standardised ones with no penalty
            more = (0, spacings)
            stored, penalised = stored.with_padding(spacings), F.pad(penalised, more)
            moments = Moments(F.pad(moments.mean, more), F.pad(moments.deviation, more, value=1))
            standardised = F.pad(standardised, more)
            groups = None if groups is None else F.pad(groups, more)
            bounds = (
                None if bounds is None else torch.cat([bounds, _unbounded(bounds, spacings)], 1)
            )
        gain = (moments.gain if intercept else moments.uncentred_gain).sign()
        rows = stored
        if precision.dtype == torch.float32:
            unpenalised = precision.aim != "promise"
            tiny = moments.too_small_for_float32 & (standardised | unpenalised)
            # With no bias to absorb it, a large mean stays in every product.
            uncentred = not intercept and bool(off_centre(moments, torch.float32).any())
            lost = tiny.any() and not (stored.dense and moments.gain.max() < _LARGEST_LIFT)
            if uncentred or moments.too_large_for_float32 or lost:
                precision = precision.widened()
            elif tiny.any():
                lift = _lift(moments.gain.where(tiny, 1))
                gain, rows = gain * lift, replace(rows, gain=lift, unsettled=None)

        shift = torch.zeros_like(moments.mean)
        rows = replace(rows, dtype=precision.dtype)
        if intercept and (columns := off_centre(moments, precision.dtype)).any():
            shift = moments.mean.to(stored.dtype).double() * columns  # exact in the stored dtype
            rows = replace(rows, shift=shift, unsettled=None)
        # With no bias, a row and its mirror image are the same evidence, and must scale alike.
        spread = moments.deviation if intercept else moments.mean.hypot(moments.deviation)
        no_bias = stored.zeros(family.outputs)
        return cls(
            stored=stored,
            rows=rows.settled(),
            family=family,
            coordinates=Coordinates.stored(shift, gain, intercept=intercept),
            precision=precision,
            moments=moments,
            penalty_scale=spread.where(standardised & (spread > 0), 1) * penalised,
            base_bias=_best_bias(stored, family, class_totals) if intercept else no_bias,
            occupied=occupied,
            firth=firth,
            bounds=bounds,
            groups=groups,
        )

    def standardised(self) -> "Problem":
        """The same problem in coordinates where every column has a spread of 1."""
        stored, moments, precision = self.coordinates, self.moments, self.precision
        if not stored.as_stored:
            return self
        extreme, medians = outliers(self.stored, moments)
        if len(extreme):  # which can make an L1 fit look finished too soon
            precision = precision.polished()
        if precision.aim != "promise" or not moments.in_float32_range():
            precision = precision.widened()
        if stored.intercept:
            origin, gain = moments.mean.index_copy(0, extreme, medians), moments.gain
        else:
            origin, gain = stored.origin, moments.uncentred_gain
        return replace(
            self,
            rows=self._unlifted.in_float64() if precision.dtype == torch.float64 else self.rows,
            coordinates=Coordinates(origin, gain * stored.row_gain, stored.shift, stored.intercept),
            precision=precision,
        )

    @property
    def _unlifted(self) -> Rows:
        original = self.rows.unsettled or self.rows
        return self.rows if original.gain is None else replace(original, gain=None)

    def theta_from(self, other: "Problem", theta: Tensor) -> Tensor:
        """Return, in these coordinates, a theta of another problem of the same columns."""
        return self.coordinates.theta(*other.coordinates.coefficients(theta))

    @property
    def stretch(self) -> Tensor:
        """A penalised coefficient is this times its theta. (features,)"""
        return self.penalty_scale * self.coordinates.gain

    @property
    def suits_float32(self) -> bool:
        """Whether the data came in float32 or less, and a float32 model would do."""
        centred = not off_centre(self.moments, torch.float64).any()
        return (
            centred
            and self.moments.in_float32_range(self.penalty_scale != 1)
            and not self.precision.stored_in_float64
        )

    def objective(self, strengths: Strengths = Strengths()) -> Objective:  # noqa: B008
        kind, penalty = FirthObjective if self.firth else Objective, self.penalty(strengths)
        return kind(self.rows, self.family, penalty, self.coordinates, *self._means_and_variances)

    def penalty(self, strengths: Strengths) -> Penalty:
        """Return the penalty on theta. Any will do for a held parameter, which has no gradient."""
        stretch, free = self.stretch, self.coordinates.free
        l2 = (strengths.weight_decay * stretch**2).clamp(max=_LARGEST_L2)
        l2 = with_bias(l2, 0.0).where(free, 1)
        if self.bounds is None and not strengths.l1:
            return Penalty(l2)
        if self.groups is not None:
            stretch = stretch * self.groups[1].double().sqrt()
        l1 = with_bias(strengths.l1 * stretch, 0.0).where(free, strengths.l1)
        if self.groups is not None:
            return GroupLasso(l2, l1, with_bias(self.groups[0].unique(return_inverse=True)[1], 0))
        if self.bounds is None:
            return Lasso(l2, l1)
        far = _unbounded(self.bounds, 1)
        limits = torch.cat([self.bounds / self.coordinates.gain, far], 1)
        return Bounded(l2, l1, *limits.where(free, far))

    @cached_property
    def _means_and_variances(self) -> tuple[Tensor, Tensor]:
        moments, coordinates = self.moments, self.coordinates
        means = (moments.mean - coordinates.origin) * coordinates.gain
        return with_bias(means, 0.0), with_bias(
            (moments.deviation * coordinates.gain).square(), 1.0
        )

    def holding(self, columns: Tensor) -> "Problem":
        """The same problem with these columns' coefficients held at zero."""
        return replace(self, coordinates=self.coordinates.holding(columns))

    def exempting(self, columns: Tensor) -> "Problem":
        """The same problem with no penalty on the columns of a mask."""
        columns = F.pad(columns, (0, self.family.spacings))
        return replace(self, penalty_scale=self.penalty_scale.masked_fill(columns, 0))

    @property
    def penalised(self) -> Tensor:
        """Which columns are free, and touched by a penalty. (features,)"""
        return self.stretch > 0

    def restricted(self, columns: Tensor) -> "Problem":
        """The problem of some columns alone, as they are stored and in float64.

        The family's spacings must be among them.
        """
        features = columns[: len(columns) - self.family.spacings]
        own = self.coordinates.of_columns(columns)
        return replace(
            self,
            stored=self.stored.with_columns(columns),
            rows=self._unlifted.with_columns(columns).in_float64(),
            coordinates=Coordinates.stored(own.shift, own.gain.sign(), intercept=own.intercept),
            precision=self.precision.polished(),
            moments=Moments(self.moments.mean[columns], self.moments.deviation[columns]),
            penalty_scale=self.penalty_scale[columns],
            occupied=self.occupied.only(features),
            bounds=None if self.bounds is None else self.bounds[:, columns],
            groups=None if self.groups is None else self.groups[:, columns],
        )

    def start(self) -> Tensor:
        """The theta of the best model without features."""
        weight = self.rows.zeros(self.family.slopes, self.features)
        return with_bias(*self.family.packed(weight, self.base_bias))

    @property
    def features(self) -> int:
        """How many of the columns are the user's, and not the family's spacings."""
        return self.rows.width - self.family.spacings

    @cached_property
    def base_loss(self) -> float:
        """The mean loss of the best model without features."""
        return self.rows.mean_of(self.objective().base_losses(self.start()))

    def coefficients(self, theta: Tensor) -> tuple[Tensor, Tensor]:
        """Weight and bias in the user's units. A softmax's biases sum to zero."""
        weight, bias = self.coordinates.coefficients(theta)
        if self.bounds is not None:
            weight, unbounded = within(weight, *self.bounds), weight  # as a held one may not be
            bias = bias + (unbounded - weight) @ self.moments.mean * self.coordinates.intercept
        bias = self.family.centre(self.family.biases(weight, bias), dim=0)
        return self.occupied.spread(weight[:, : self.features]).contiguous(), bias

    def theta(self, weight: Tensor, bias: Tensor) -> Tensor:
        """The inverse of `coefficients`."""
        return self.coordinates.theta(*self.family.packed(self.occupied.select(weight), bias))


def _unbounded(like: Tensor, columns: int) -> Tensor:
    return like.new_tensor([[-math.inf], [math.inf]]).expand(-1, columns)


def _lift(gain: Tensor) -> Tensor:
    """Round down to a power of 256. That changes no digit, and folds seldom disagree on it."""
    return (gain.log2() / 8).floor().mul(8).exp2()


def _best_bias(rows: Rows, family: Family, class_totals: Tensor) -> Tensor:
    """With offsets it has no closed form, but is where the residuals sum to zero."""
    bias = family.base_logits(class_totals)
    shifted = [(chunk, chunk.offset[:, None]) for chunk in rows.chunks if chunk.offset is not None]
    mine = [float(offset.abs().max()) for _, offset in shifted]
    reach = max(rows.ranks.gather(max(mine, default=0.0)))
    if not reach:
        return bias

    def slope(value: float) -> float:
        total = 0.0
        for chunk, offset in shifted:
            residual = family.derivatives(offset + value, chunk.targets).residual
            total += float(chunk.weighted(residual).sum())
        return sum(rows.ranks.gather(total))

    from scipy.optimize import brentq

    middle = float(bias)
    return bias.new_tensor([brentq(slope, middle - reach - 1, middle + reach + 1, maxiter=2000)])
