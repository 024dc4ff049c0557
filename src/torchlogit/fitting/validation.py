"""The rows that a fit validates on."""

from collections.abc import Mapping
from typing import cast

from torchlogit.data.labels import splits
from torchlogit.data.labels.labelled import LabelledData
from torchlogit.data.labels.spec import DataSpec
from torchlogit.errors import ConfigError
from torchlogit.options.groups import TrainingOptions
from torchlogit.options.keywords import ScoringKeywords

_EARLY_STOPPING_SHARE = 0.1  # of the rows, where early stopping is given no validation rows
_VALIDATION_PARTS = ("x", "y", "sample_weight")


def split_validation(
    data: LabelledData, data_spec: DataSpec, options: TrainingOptions
) -> tuple[LabelledData, LabelledData | None]:
    """The rows to train on, and those to validate on."""
    given = options.validation
    if given is None and options.patience:
        given = _EARLY_STOPPING_SHARE
    if given is None:
        return data, None
    if isinstance(given, float):
        return splits.hold_out(data, given, options.seed, "validation")
    parts = _validation_parts(given)
    x, y = parts.pop("x"), parts.pop("y", None)
    return data, data_spec.like(data, x, y, cast("ScoringKeywords", parts))


def _validation_parts(given: object) -> dict[str, object]:
    if isinstance(given, Mapping):
        parts = dict(given)
    elif isinstance(given, tuple | list):
        fitting = len(given) <= len(_VALIDATION_PARTS)
        parts = dict(zip(_VALIDATION_PARTS, given, strict=False)) if fitting else {}
    else:
        parts = {"x": given}
    if "x" not in parts:
        raise ConfigError(
            "validation must be a fraction, a table, (x, y), (x, y, weights), or a mapping such "
            'as {"x": x, "y": y, "offset": offset}.'
        )
    return parts
