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
    from torchlogit.classifier.classifier import Classifier, load
    from torchlogit.classifier.comparison import lr_test
    from torchlogit.classifier.export import export_onnx
    from torchlogit.fitting.calibration import calibrate
    from torchlogit.fitting.cross_validation import cross_validate
    from torchlogit.fitting.differentiable import differentiable_fit
    from torchlogit.fitting.few_shot import few_shot
    from torchlogit.fitting.many import fit_many
    from torchlogit.fitting.single import fit
    from torchlogit.model.regression import LogisticRegression
    from torchlogit.probing.callback import LinearProbe
    from torchlogit.probing.extraction import extract
    from torchlogit.probing.features import probe, probe_layers
    from torchlogit.report.page import write_report
    from torchlogit.training.callbacks import EarlyStopping
    from torchlogit.training.module import LogisticModule

__version__ = "0.2.0"

_HOMES = {
    "Classifier": "classifier.classifier",
    "EarlyStopping": "training.callbacks",
    "LinearProbe": "probing.callback",
    "LogisticModule": "training.module",
    "LogisticRegression": "model.regression",
    "differentiable_fit": "fitting.differentiable",
    "export_onnx": "classifier.export",
    "few_shot": "fitting.few_shot",
    "fit": "fitting.single",
    "fit_many": "fitting.many",
    "lr_test": "classifier.comparison",
    "load": "classifier.classifier",
    "cross_validate": "fitting.cross_validation",
    "probe": "probing.features",
    "probe_layers": "probing.features",
    "extract": "probing.extraction",
    "calibrate": "fitting.calibration",
    "write_report": "report.page",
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
