"""A model with classes that had no rows, seen as the model that was fitted to the others."""

from dataclasses import replace
from typing import TYPE_CHECKING

from torchlogit.core.families import EVEN, family_of
from torchlogit.results.classifier.thresholds import fixed_rule
from torchlogit.results.inference.curvature import Covariance

if TYPE_CHECKING:
    from torchlogit.results.classifier.classifier import Classifier


def without_empty(model: "Classifier") -> "Classifier":
    """Return the model of the classes that had rows. One class alone is certain of everything."""
    if not model.empty_classes or model.family.ordered:
        return model
    kept = [at for at in range(len(model.classes)) if at not in model.empty_classes]
    if len(kept) == 1:
        slopes, width = model.weight.shape
        variances = model.weight.new_zeros(slopes, 1, width + 1)
        certain = Covariance(variances, model.feature_means, slopes)
        return replace(model, empty_classes=[], posterior=certain)
    family = family_of(len(kept), model.family.multiclass)
    weight, bias = model.weight[kept], model.bias[kept]
    if family.has_positive and model.family.relative:
        weight, bias = weight.diff(dim=0), bias.diff()
    elif family.has_positive:
        weight, bias = weight[1:], bias[1:]
    return replace(
        model,
        weight=weight,
        bias=bias,
        classes=[model.classes[at] for at in kept],
        prior=[model.prior[at] for at in kept if model.prior],
        rule=fixed_rule(family, EVEN),
        empty_classes=[],
        base_class=None,
    )
