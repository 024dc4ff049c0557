"""A classifier as the tensors and plain values of a model file, and back."""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from torchlogit.core import families
from torchlogit.data.features.array_encoder import ArrayEncoder
from torchlogit.data.features.protocol import Encoder
from torchlogit.data.labels.spec import DataSpec
from torchlogit.options import checks
from torchlogit.options.checks import checked
from torchlogit.results.classifier import model_file
from torchlogit.results.classifier.paths import PathCoefficients
from torchlogit.results.classifier.soundness import require_sound
from torchlogit.results.inference.curvature import Covariance
from torchlogit.results.inference.profiles import Profiles
from torchlogit.results.metrics.rule import Rule
from torchlogit.runtime import files
from torchlogit.runtime.devices import own_modes

if TYPE_CHECKING:
    from torchlogit.results.classifier.classifier import Classifier

_FAMILY = "structure"  # its key in the file
_TENSORS = ("weight", "bias", "feature_means", "feature_deviations")
#: The fields that are groups of tensors, by their names in the file.
_PARTS = {"path": "path_coefficients", "profile": "profiles", "posterior": "posterior"}
_PLAIN = (
    *("classes", "weight_decay", "l1", "history", "best_epoch", "path", "statistics", "caveat"),
    *("metrics", "validation_metrics", "float32", "intercept", "base_class", "unpenalized"),
    *("labels_digest", "source_digest", "label_penalties", "prior", "empty_classes", "coverage"),
    *("set_threshold", "settings"),
)


def save(classifier: "Classifier", path: files.PathLike) -> None:
    tensors = {name: getattr(classifier, name) for name in _TENSORS}
    tensors |= {f"errors.{kind}": errors for kind, errors in classifier.standard_errors.items()}
    tensors |= {f"covariance.{kind}": each for kind, each in classifier.covariances.items()}
    tensors |= {} if classifier.aliases is None else {"aliases": classifier.aliases}
    for group, name in _PARTS.items():
        if (part := getattr(classifier, name)) is not None:
            tensors |= {
                f"{group}.{key}": torch.as_tensor(each, device="cpu")
                for key, each in vars(part).items()
            }
    rule = dict(vars(classifier.rule))
    rule = {_FAMILY: rule.pop("family").state(), **rule}
    model = {name: getattr(classifier, name) for name in _PLAIN} | {"rule": rule}
    model |= {"encoder": classifier.encoder.state(), "reading": classifier.data_spec.state()}
    model_file.write(checked("path", checks.path, path), tensors, model)


def restored(path: files.PathLike, make: "type[Classifier]") -> "Classifier":
    with own_modes():
        tensors, model = model_file.read(checked("path", checks.path, path))
    try:
        by_kind: dict[str, dict[str, Tensor]] = {"errors": {}, "covariance": {}} | {
            group: {} for group in _PARTS
        }
        for name in tensors.keys() - {*_TENSORS, "aliases"}:
            group, _, kind = name.partition(".")
            by_kind[group][kind] = tensors[name]
        rule = Rule(families.restore(model["rule"].pop(_FAMILY)), **model["rule"])
        learnt = _encoder_of(model["encoder"])
        parts = {
            "rule": rule,
            "encoder": learnt,
            "data_spec": DataSpec.restore(model["reading"]),
            "aliases": tensors.get("aliases"),
            "path_coefficients": PathCoefficients(**by_kind["path"]) if by_kind["path"] else None,
            "profiles": Profiles(**by_kind["profile"]) if by_kind["profile"] else None,
            "posterior": _posterior_of(**by_kind["posterior"]) if by_kind["posterior"] else None,
            "standard_errors": by_kind["errors"],
            "covariances": by_kind["covariance"],
            **{name: tensors[name] for name in _TENSORS},
            **{name: model[name] for name in _PLAIN},
        }
        classifier = make(**parts)
        require_sound(classifier)
    except (
        LookupError,
        TypeError,
        ValueError,
        AttributeError,
        ArithmeticError,
        RuntimeError,
    ) as error:
        raise model_file.damaged(path, error) from None
    return classifier


def _posterior_of(values: Tensor, centre: Tensor, slopes: Tensor) -> Covariance:
    return Covariance(values, centre, int(slopes))


def _encoder_of(state: dict[str, Any]) -> Encoder:
    if state["kind"] == "table":
        from torchlogit.data.features.table_encoder import TableEncoder  # which loads polars

        return TableEncoder.restore(state)
    return ArrayEncoder.restore(state)
