"""The report's plots. Each draws on `ax`, or on a new figure, and returns the axes.

Those that need labelled rows take them as `Classifier.evaluate` does, with its keywords as `how`,
or take the result of `Classifier.scored`, which saves scoring them again.
"""

from torchlogit.tools.plots.boundary import decision_boundary
from torchlogit.tools.plots.cells import confusion
from torchlogit.tools.plots.curves import (
    calibration,
    cost,
    gains,
    precision_recall,
    roc,
    score_distributions,
)
from torchlogit.tools.plots.training import layers, learning_curves, penalty_path
from torchlogit.tools.plots.weights import coefficient_path, coefficients, effect

__all__ = [
    "calibration",
    "coefficient_path",
    "coefficients",
    "confusion",
    "cost",
    "decision_boundary",
    "effect",
    "gains",
    "layers",
    "learning_curves",
    "penalty_path",
    "precision_recall",
    "roc",
    "score_distributions",
]
