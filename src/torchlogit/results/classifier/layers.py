"""Reading a model out of an `nn.Linear` that was trained elsewhere."""

from collections.abc import Sequence

from torch import Tensor, nn

from torchlogit.core.families import Family, Nesting, family_of
from torchlogit.core.model import check_shape, coefficients_of
from torchlogit.errors import ConfigError
from torchlogit.options import checks
from torchlogit.options.checks import checked
from torchlogit.options.keywords import Label


def read_layer(linear: nn.Linear, multiclass: "str | Nesting") -> tuple[Family, Tensor, Tensor]:
    """The layer's family, weight and bias."""
    weight, bias = coefficients_of(linear)
    outputs = len(weight)
    if multiclass == "ordinal":
        raise ConfigError(
            "An nn.Linear has no cutpoints. Train a LogisticModule, and use to_classifier."
        )
    one_fewer = not isinstance(multiclass, str) or (outputs == 1 and multiclass != "multilabel")
    classes = outputs + 1 if one_fewer else outputs
    check_shape(linear.in_features, classes, multiclass)
    family = family_of(classes, multiclass)
    if family.outputs == outputs:
        return family, weight, bias
    if multiclass != "softmax":
        raise ConfigError('A layer with two outputs is a "softmax" or "multilabel" model.')
    # A softmax of two logits is the sigmoid of their difference.
    return family, weight.diff(dim=0), bias.diff()


def class_names(classes: Sequence[Label] | None, family: Family) -> list[Label]:
    if classes is None:
        return list(range(family.classes))
    names = checked("classes", checks.labels, classes)
    if len(names) != family.classes:
        raise ConfigError(
            f"classes has {len(names):,} labels, but the layer is for {family.classes:,}."
        )
    return names
