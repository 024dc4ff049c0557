"""The user's `trainer` arguments: which apply to a fit, and the objects that a config names."""

import inspect
from collections.abc import Mapping
from importlib import import_module
from typing import Any

from lightning import Callback, Trainer
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch.loggers import Logger

from torchlogit.errors import ConfigError, quote, suggest
from torchlogit.options import checks
from torchlogit.options.checks import checked
from torchlogit.options.groups import TrainingOptions

_DEFAULTS = {name: each.default for name, each in inspect.signature(Trainer).parameters.items()}
#: These say where a fit runs and for how long, which is settled before there is a Trainer.
_SETTLED = ("accelerator", "devices", "num_nodes", "strategy", "precision", "max_epochs")
_MIXED = "bf16-mixed"
_PRECISION = checks.choice("32", "32-true", "64", "64-true", _MIXED)

_NEVER = {
    "limit_test_batches": "a fit runs no test loop",
    "limit_predict_batches": "a fit runs no prediction loop",
    "overfit_batches": "every epoch draws new batches from all the rows",
    "sync_batchnorm": "the model has no batch normalisation",
}
_FOR_MINIBATCHES = (
    *("gradient_clip_val", "gradient_clip_algorithm", "accumulate_grad_batches"),
    *("limit_train_batches", "val_check_interval", "min_epochs", "min_steps"),
)
_FOR_VALIDATION = (
    *("limit_val_batches", "val_check_interval", "check_val_every_n_epoch"),
    "num_sanity_val_steps",
)


def check(options: TrainingOptions) -> None:
    """Refuse, by name, an argument that is misspelt or could have no effect on this fit."""
    given = options.trainer or {}
    for name, value in given.items():
        if name not in _DEFAULTS:
            raise ConfigError(f"Unknown trainer argument {quote(name)}. {suggest(name, _DEFAULTS)}")
        if not _is_idle(name, value) and (reason := _reason_against(name, value, options)):
            raise ConfigError(f"trainer.{name} cannot apply: {reason}.")
    checked("trainer.precision", _PRECISION, str(given.get("precision") or "32"))


def for_trainer(options: TrainingOptions) -> dict[str, Any]:
    """The arguments to pass on, with loggers and callbacks built and in lists."""
    given = options.trainer or {}
    passed = {name: value for name, value in given.items() if name not in _SETTLED}
    passed["callbacks"] = [_built(each, Callback) for each in _listed(given.get("callbacks"))]
    passed["plugins"] = _listed(given.get("plugins"))
    passed["use_distributed_sampler"] = False  # each rank already has its own rows
    if not isinstance(logger := given.get("logger"), bool | None):
        passed["logger"] = [_built(each, Logger) for each in _listed(logger)]
    if given.get("precision") == _MIXED:
        passed["precision"] = _MIXED
    return passed


def _is_idle(name: str, value: object) -> bool:
    """Whether a value asks for nothing, as in a config that spells out every default."""
    whole_epoch = isinstance(value, float) and value == 1  # where the int 1 is one batch
    no_sanity_check = name == "num_sanity_val_steps" and value == 0
    limits = name.startswith("limit_") or name == "val_check_interval"
    return value is None or value == _DEFAULTS[name] or (limits and whole_epoch) or no_sanity_check


def _reason_against(name: str, value: object, options: TrainingOptions) -> str | None:
    if name in _NEVER:
        return _NEVER[name]
    if name in ("limit_train_batches", "max_steps") and value == 0:
        return "with no batches nothing would be fitted"
    if not options.minibatch and (name in _FOR_MINIBATCHES or value == _MIXED):
        return (
            'solver "auto" takes exact steps on all the rows until it reaches the optimum. '
            'Leave it out, or use solver "sgd" or "adam"'
        )
    validated = options.validation is not None or options.patience > 0
    if name == "limit_val_batches" and value == 0:
        return "early_stopping needs the validation rows" if options.patience else None
    if name == "check_val_every_n_epoch" and isinstance(value, int) and value > options.epochs:
        return f"there are only {options.epochs:,} epochs"
    if name in _FOR_VALIDATION and not validated:
        return "this fit has no validation rows. Give validation"
    return None


def _listed(value: object) -> list[object]:
    if isinstance(value, list | tuple):
        return list(value)
    return [] if isinstance(value, bool | None) else [value]


def _built(spec: object, base: type) -> object:
    """An object as it is, or from a config's {class_path: NAME, init_args: {...}}."""
    if isinstance(spec, base):
        return spec
    if not isinstance(spec, Mapping | str):
        raise ConfigError(f"trainer: {quote(spec)} is not a Lightning {base.__name__} or its name.")
    named: Mapping[str, Any] = {"class_path": spec} if isinstance(spec, str) else spec
    home, _, name = str(named.get("class_path")).rpartition(".")
    home = home or f"lightning.pytorch.{base.__name__.lower()}s"
    try:
        kind = getattr(import_module(home), name)
        if not issubclass(kind, base) or named.keys() - {"class_path", "init_args"}:
            raise TypeError(f"it must be a Lightning {base.__name__}, as class_path and init_args")
        return kind(**named.get("init_args", {}))
    except (ImportError, AttributeError, TypeError, ValueError, MisconfigurationException) as error:
        raise ConfigError(
            f"trainer: cannot make {quote(named.get('class_path'))}: {error}"
        ) from error
