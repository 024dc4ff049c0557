"""Logistic regression for PyTorch. Names load on first use, so importing this costs nothing."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from torchlogit.errors import (
    ConfigError,
    ConvergenceError,
    ConvergenceWarning,
    DataError,
    DataWarning,
    InferenceWarning,
    LeakWarning,
    MetricWarning,
    ModelFileError,
    OptionWarning,
    SeparationError,
    TorchlogitError,
    TorchlogitWarning,
    UnseenValueWarning,
)
from torchlogit.runtime import process as _process  # noqa: F401, which notes who imported us

if TYPE_CHECKING:
    from torchlogit import metrics, plots
    from torchlogit.core.model import LogisticRegression
    from torchlogit.fitting.calibration import calibrate
    from torchlogit.fitting.cross_validation import cross_validate
    from torchlogit.fitting.differentiable import differentiable_fit
    from torchlogit.fitting.few_shot import few_shot
    from torchlogit.fitting.many import fit_many
    from torchlogit.fitting.rating import ratings
    from torchlogit.fitting.single import fit
    from torchlogit.fitting.training.callbacks import EarlyStopping
    from torchlogit.fitting.training.module import LogisticModule
    from torchlogit.results.classifier.classifier import Classifier, load
    from torchlogit.results.classifier.comparison import lr_test
    from torchlogit.results.classifier.export import export_onnx
    from torchlogit.tools.probing.callback import LinearProbe
    from torchlogit.tools.probing.extraction import extract
    from torchlogit.tools.probing.probes import probe, probe_layers
    from torchlogit.tools.report.page import write_report

__version__ = "0.2.0"

_HOMES = {
    "Classifier": "results.classifier.classifier",
    "EarlyStopping": "fitting.training.callbacks",
    "LinearProbe": "tools.probing.callback",
    "LogisticModule": "fitting.training.module",
    "LogisticRegression": "core.model",
    "differentiable_fit": "fitting.differentiable",
    "export_onnx": "results.classifier.export",
    "few_shot": "fitting.few_shot",
    "fit": "fitting.single",
    "fit_many": "fitting.many",
    "lr_test": "results.classifier.comparison",
    "load": "results.classifier.classifier",
    "cross_validate": "fitting.cross_validation",
    "ratings": "fitting.rating",
    "probe": "tools.probing.probes",
    "probe_layers": "tools.probing.probes",
    "extract": "tools.probing.extraction",
    "calibrate": "fitting.calibration",
    "write_report": "tools.report.page",
}
_MODULES = ("metrics", "plots", "sklearn", "torchmetrics")

__all__ = [
    "Classifier",
    "ConfigError",
    "ConvergenceError",
    "ConvergenceWarning",
    "DataError",
    "DataWarning",
    "EarlyStopping",
    "InferenceWarning",
    "LeakWarning",
    "LinearProbe",
    "LogisticModule",
    "LogisticRegression",
    "MetricWarning",
    "ModelFileError",
    "OptionWarning",
    "SeparationError",
    "TorchlogitError",
    "TorchlogitWarning",
    "UnseenValueWarning",
    "calibrate",
    "cross_validate",
    "differentiable_fit",
    "export_onnx",
    "extract",
    "few_shot",
    "fit",
    "fit_many",
    "load",
    "lr_test",
    "metrics",
    "plots",
    "probe",
    "probe_layers",
    "ratings",
    "write_report",
]


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return import_module(f"torchlogit.{name}")
    if name in _HOMES:
        return getattr(import_module(f"torchlogit.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'torchlogit' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
