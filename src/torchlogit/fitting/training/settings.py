"""Checking `LogisticModule`'s arguments, and making them plain enough for a checkpoint."""

import inspect
from collections.abc import Sequence
from typing import Any

import torch
from lightning.pytorch.utilities.parsing import collect_init_args
from torch import Tensor, nn

from torchlogit.core.families import Family
from torchlogit.core.model import LogisticRegression, uncompiled
from torchlogit.data.features.array_encoder import ArrayEncoder
from torchlogit.data.features.constraints import bounds_of, groups_of
from torchlogit.data.sources.batches import called_with
from torchlogit.errors import ConfigError, DataError, quote, suggest
from torchlogit.options import checks
from torchlogit.options.checks import checked
from torchlogit.options.groups import Options
from torchlogit.results.metrics.evaluation import metric_names

_RATES = {"adam": 0.01, "sgd": 0.1, "auto": 1.0}  # for features of about unit size
_POSITIVE = checks.number(0, strict=True)


def plain_model(model: nn.Module) -> LogisticRegression:
    plain = uncompiled(model)
    if not isinstance(plain, LogisticRegression):
        raise ConfigError(
            f"model must be a LogisticRegression or its number of features, not a "
            f"{type(plain).__name__}. A network that makes features goes in backbone."
        )
    return plain


def frozen(backbone: nn.Module | None) -> nn.Module | None:
    if backbone is None:
        return None
    if not isinstance(backbone, nn.Module):
        raise ConfigError(f"backbone must be an nn.Module, not a {type(backbone).__name__}.")
    return backbone.requires_grad_(False).eval()


def features(backbone: nn.Module, x: object) -> Tensor:
    """The backbone's output, flattened to (rows, features)."""
    with torch.no_grad():
        output = called_with(backbone, x)
    if not isinstance(output, Tensor):
        raise DataError(
            f"The backbone must give one tensor of features, not a {type(output).__name__}. "
            "Wrap it in a module that picks or pools them."
        )
    return output.reshape(len(output), -1)


def learning_rate(lr: float | None, solver: str) -> float:
    return checked("lr", _POSITIVE, _RATES[solver] if lr is None else lr)


def metrics(names: Sequence[str], family: Family) -> list[str]:
    known = metric_names(family)
    names = [names] if isinstance(names, str) else list(names)
    for name in names:
        if name not in known:
            raise ConfigError(f"There is no metric {quote(name)} here. {suggest(name, known)}")
    return names


def pos_weight(given: object, family: Family) -> list[float] | None:
    """One for all outputs, or one for each."""
    if given is None:
        return None
    if not family.thresholded:
        raise ConfigError(
            "pos_weight is for two classes or multi-label. With more classes, give each row of "
            "a batch its class's weight."
        )
    found = checked("pos_weight", checks.either(checks.several(_POSITIVE), _POSITIVE), given)
    weights = found if isinstance(found, list) else [found]
    if len(weights) not in (1, family.outputs):
        raise ConfigError(f"pos_weight has {len(weights)} values; {family.outputs} are needed.")
    return weights


def constraints(options: Options, width: int) -> tuple[Tensor | None, Tensor | None]:
    """Return each feature's group, and its least and most weight."""
    encoder = ArrayEncoder(width, sparse=False)
    groups, limits = groups_of(encoder, options), bounds_of(encoder, options)
    return groups if groups is None else groups[0], limits if limits is None else limits.float()


def plain(nesting: Any) -> Any:
    """With lists for tuples, as YAML has them."""
    return [plain(each) for each in nesting] if isinstance(nesting, list | tuple) else nesting


def fixed_by_subclass(module: nn.Module) -> set[str]:
    """Called from `__init__`: its arguments that the outermost `__init__` was not given."""
    frame = inspect.currentframe()
    assert frame is not None
    ours, *subclasses = collect_init_args(frame, [], classes=(type(module),))
    outermost = inspect.getfullargspec(type(module).__init__)
    if not subclasses or outermost.varargs or "model" in subclasses[-1]:
        return set()  # it may pass on arguments that have no name there, and so are not saved
    return set(ours) - set(subclasses[-1])
