"""Coefficients as they are reported: each level of a category against its reference.

A penalised fit has a coefficient for every level, and only their differences mean anything.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from torchlogit.core.families import Family
from torchlogit.data.features.protocol import Encoder
from torchlogit.data.sources.cells import find
from torchlogit.errors import ConfigError
from torchlogit.options.keywords import Label


class Contrasts(NamedTuple):
    """The same model, with zero for each reference level."""

    weight: Tensor  # (outputs, features)
    bias: Tensor
    references: list[str | None]  # for each feature


def contrasts(encoder: Encoder, weight: Tensor, bias: Tensor, *, intercept: bool) -> Contrasts:
    """With no intercept, the first category that has every level stands in for one, as in R."""
    categories = encoder.categories()
    whole = [span for span, reference in categories if reference.place is not None]
    stand_in = None if intercept or not whole else whole[0]

    weight, constant = weight.clone(), torch.zeros_like(bias)
    references: list[str | None] = [None] * encoder.width
    for span, reference in categories:
        if span == stand_in:
            continue
        references[span] = [reference.level] * (span.stop - span.start)
        if reference.place is not None:
            base = weight[:, span.start + reference.place].clone()
            weight[:, span] -= base[:, None]
            constant += base
    if stand_in is None:
        bias = bias + constant
    else:
        weight[:, stand_in] += constant[:, None]
    return Contrasts(weight, bias, references)


def base_class_of(named: Label | None, classes: list[Label], family: Family) -> Label | None:
    """As `classes` has it."""
    if named is None:
        return None
    if not family.relative:
        raise ConfigError("base_class is for a softmax. For two classes, name the other positive.")
    return classes[find(named, classes, "base_class")]
