"""Checking a model from a file, which someone may have edited and given a new checksum."""

import types
from collections.abc import Sequence
from dataclasses import fields, is_dataclass
from functools import cache
from typing import TYPE_CHECKING, Any, Literal, Union, get_args, get_origin, get_type_hints

from torch import Tensor

from torchlogit.core.families import Family
from torchlogit.core.model import check_shape
from torchlogit.results.inference.curvature import Covariance
from torchlogit.results.inference.profiles import ROOTS

if TYPE_CHECKING:
    from torchlogit.results.classifier.classifier import Classifier

_PLAIN = {str, int, float, bool, type(None)}


def require_sound(model: "Classifier") -> None:
    """Raise a `ValueError` that names the first part to have the wrong type or size."""
    _require_types(model)
    family, rule, errors = model.family, model.rule, model.standard_errors
    outputs, width = family.outputs, model.encoder.width
    check_shape(width, family.classes, family.multiclass)
    slopes, size = family.slopes, family.slopes * width + outputs
    shapes: dict[str, tuple[Sequence[Tensor], tuple[int, ...]]] = {
        "weight": ([model.weight], (slopes, width)),
        "bias": ([model.bias], (outputs,)),
        "the moments": ([model.feature_means, model.feature_deviations], (width,)),
        "the errors": ([*errors.values()], (slopes, size // slopes)),
        "the covariances": ([*model.covariances.values()], (size, size)),
        "aliases": ([] if model.aliases is None else model.aliases.unbind(), (width + 1,)),
    }
    if model.profiles is not None:
        shapes["the profiles"] = [model.profiles.offsets], (slopes, size // slopes, len(ROOTS))
        shapes["the profiles' tests"] = [model.profiles.at_zero], (slopes, size // slopes)
    holds = {name: all(t.shape == shape for t in each) for name, (each, shape) in shapes.items()}
    for name in ("weight", "bias", "the moments"):
        holds[name] &= all(bool(each.isfinite().all()) for each in shapes[name][0])
    holds |= {
        "classes": len(set(model.classes)) == len(model.classes) == family.classes,
        "thresholds": len(rule.thresholds) == (outputs if family.thresholded else 0),
        "class_weights": rule.class_weights is None or len(rule.class_weights) == family.classes,
        "costs": rule.costs is None or len(rule.costs) == 2,
        "statistics": not errors or {"observations", "parameters"} <= model.statistics.keys(),
        "the kinds of error": model.covariances.keys() in (set(), errors.keys()),
        "the cutpoints": not family.ordered or bool((model.bias.diff() <= 0).all()),
        "the sets": model.data_spec.has_sets == family.in_sets,
        "prior": len(model.prior) in (0, family.classes),
        "empty_classes": {*model.empty_classes} < {*range(family.classes)},
        "the posterior": model.posterior is None or _is_posterior_of(model.posterior, model),
        "the path": model.path_coefficients is None or model.path_coefficients.fits(model),
        "the encoder": model.encoder.is_sound(),
    }
    if broken := [name for name, held in holds.items() if not held]:
        raise ValueError(f"{broken[0]} does not fit the rest of the model")


def _is_posterior_of(posterior: Covariance, model: "Classifier") -> bool:
    classes, side = model.family.classes - len(model.empty_classes), model.encoder.width + 1
    slopes = 1 if classes == 2 else classes
    shapes = [(slopes * side,) * 2, (slopes, side, side), (slopes, 1, side)]
    is_sized = posterior.values.shape in shapes and posterior.centre.shape == (side - 1,)
    return is_sized and posterior.slopes == slopes and posterior.values.is_floating_point()


def _require_types(value: Any) -> None:
    kind: type = type(value)
    for name, annotation in _annotations(kind).items():
        if not _is_a(getattr(value, name), annotation):
            raise ValueError(f"{name} has the wrong type")


@cache
def _annotations(kind: type) -> dict[str, Any]:
    hints = get_type_hints(kind)
    return {each.name: hints[each.name] for each in fields(kind)}


def _is_a(value: Any, annotation: Any) -> bool:
    origin, arguments = get_origin(annotation), get_args(annotation)
    if isinstance(value, Family):  # which was made from its state, and so has been checked
        return True
    if is_dataclass(value):  # which our own code chose, so only its fields can be wrong
        _require_types(value)
        return True
    if origin in (Union, types.UnionType):
        return any(_is_a(value, each) for each in arguments)
    if origin is Literal:
        return value in arguments
    if origin is dict:
        return isinstance(value, dict) and _are_all([*value.values()], arguments[1])
    if origin is not None:
        return isinstance(value, list | tuple) and _are_all(value, arguments[0])
    return annotation is Any or isinstance(
        value, int | float if annotation is float else annotation
    )


def _are_all(values: Sequence[Any], annotation: Any) -> bool:
    """One plain value of each type stands for the rest, as there may be a million levels."""
    examples = dict(zip(map(type, values), values, strict=True))
    some = examples.values() if examples.keys() <= _PLAIN else values
    return all(_is_a(each, annotation) for each in some)
