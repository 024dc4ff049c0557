"""The coordinates that solvers work in, and the way back to the user's units.

A solver's parameters, `theta`, are (outputs, features + 1) and multiply (x - origin) * gain, which
is folded into each product's weights, so the data is not copied. The Newton solver scales and
centres by itself, so it takes the rows as they are stored. The L1 solver, minibatches and inference
take standardised coordinates, in which every column looks alike.

Only this file knows that the bias is last. A parameter that is not `free` stays at zero: that of a
constant or collinear column, or the bias of a model with no intercept.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional as F

from torchlogit.runtime.process import cached_property


def feature_part(values: Tensor) -> Tensor:
    """A view of the entries for the features. (..., features + 1) -> (..., features)"""
    return values[..., :-1]


def bias_part(values: Tensor) -> Tensor:
    """A view of the entries for the bias. (..., features + 1) -> (...)"""
    return values[..., -1]


def with_bias(features: Tensor, bias: Tensor | float) -> Tensor:
    """The two parts joined. (..., features) -> (..., features + 1)"""
    if not isinstance(bias, Tensor):
        return F.pad(features, (0, 1), value=bias)
    if features.ndim == 2 and features.stride(0) < features.stride(1):
        return torch.cat([features.T, bias[None]]).T  # sparse products give and want this layout
    return torch.cat([features, bias[..., None]], -1)


def bias_first(values: Tensor) -> Tensor:
    """In the order of a table of coefficients, which starts with the intercept."""
    return values.roll(1, -1)


@dataclass(frozen=True)
class Coordinates:
    origin: Tensor  # the point, in the user's units, at which theta's bias is the logit
    gain: Tensor  # 1 / spread, or 0 for a column whose coefficient is held at 0
    shift: Tensor  # what has already been subtracted from the rows, to keep their digits
    intercept: bool = True  # without one the origin is zero
    as_stored: bool = False  # whether the rows already have the origin and the gain, to skip them

    @classmethod
    def stored(cls, shift: Tensor, gain: Tensor, *, intercept: bool) -> "Coordinates":
        return cls(shift, gain, shift, intercept, as_stored=True)

    @cached_property
    def centre(self) -> Tensor:
        """The origin, as the shifted rows see it."""
        return self.origin - self.shift

    @cached_property
    def row_gain(self) -> Tensor:
        """The part of the gain that the rows do not have already."""
        return self.gain.sign() if self.as_stored else self.gain

    @cached_property
    def free(self) -> Tensor:
        """Which of an output's parameters may move. (features + 1,)"""
        return with_bias(self.gain > 0, self.intercept)

    @cached_property
    def all_free(self) -> bool:
        return bool(self.free.all())

    def coefficients(self, theta: Tensor) -> tuple[Tensor, Tensor]:
        """The weight and bias in the user's units."""
        weight = feature_part(theta) * self.gain
        return weight, bias_part(theta) - weight @ self.origin

    def theta(self, weight: Tensor, bias: Tensor) -> Tensor:
        """The inverse of `coefficients`, with held parameters at zero."""
        features = weight / self.gain.where(self.gain > 0, 1)
        return with_bias(features, bias + weight @ self.origin) * self.free

    def linear(self, theta: Tensor) -> tuple[Tensor, Tensor]:
        """The weight and bias that give theta's logits from the shifted rows."""
        if self.as_stored:
            return feature_part(theta), bias_part(theta)
        weight = feature_part(theta) * self.gain
        return weight, bias_part(theta) - weight @ self.centre

    def gradient(self, by_weight: Tensor, by_bias: Tensor) -> Tensor:
        """A gradient in theta, from one in the weight and bias that `linear` gives."""
        if self.as_stored:
            gradient = with_bias(by_weight, by_bias)
            return gradient if self.all_free else gradient.mul_(self.free)
        features = torch.addr(by_weight, by_bias, self.centre.to(by_bias), alpha=-1)
        features.mul_(self.gain)
        return with_bias(features, by_bias if self.intercept else 0.0)

    def standardised(self, x: Tensor, centre: Tensor | None = None) -> Tensor:
        """Return shifted dense rows as theta multiplies them, or as it would about another centre.

        (rows, features) -> (rows, features + 1)
        """
        rows = x.new_empty(len(x), x.shape[1] + 1)
        centre = self.centre if centre is None else centre
        torch.sub(x, centre.to(x.dtype), out=feature_part(rows))
        if not (self.as_stored and self.all_free):
            feature_part(rows).mul_(self.row_gain.to(x.dtype))
        bias_part(rows).fill_(self.intercept)
        return rows

    def standardised_gram(self, gram: Tensor, centre: Tensor | None = None) -> Tensor:
        """Return the outer products of `standardised` rows, from those that `Matrix.gram` gives."""
        centre = with_bias(self.centre if centre is None else centre, 0.0)
        gain = with_bias(self.row_gain, float(self.intercept))
        for _ in range(2):  # its columns, then its rows
            gram = torch.addr(gram, bias_part(gram), centre, alpha=-1).mul_(gain).T
        return gram

    def holding(self, columns: Tensor) -> "Coordinates":
        """With these columns' coefficients held at zero."""
        return replace(self, gain=self.gain.index_fill(0, columns, 0))

    def of_columns(self, columns: Tensor) -> "Coordinates":
        parts = (self.origin[columns], self.gain[columns], self.shift[columns])
        return Coordinates(*parts, self.intercept, self.as_stored)

    def places(self, columns: Tensor) -> Tensor:
        """Where in theta the parameters of `of_columns(columns)` are."""
        return with_bias(columns, len(self.gain))
