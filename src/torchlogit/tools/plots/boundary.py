"""Where a model of two features decides what."""

import copy
from typing import Any

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap, to_rgba_array
from matplotlib.typing import ColorType

from torchlogit.data.features.protocol import scoring_rows
from torchlogit.data.labels.labelled import LabelledData
from torchlogit.errors import ConfigError, printable
from torchlogit.results.classifier.classifier import Classifier
from torchlogit.results.classifier.thresholds import Threshold
from torchlogit.results.metrics.outcomes import Outcomes
from torchlogit.tools.plots.style import (
    AXIS_WIDTH,
    LEGEND_WIDTH,
    MOST_CURVES,
    new_axes,
    palette,
    with_legend,
)

_DOTS = 1000  # rows under a decision boundary
_PIXELS = 400  # along each side of a decision boundary


def decision_boundary(
    classifier: Classifier,
    data: Any,
    y: Any = None,
    ax: Axes | None = None,
    *,
    threshold: Threshold | None = None,
    **how: Any,
) -> Axes:
    """For a model of two features: where it decides what, under a sample of the rows.

    A row with a fractional label has a mix of its classes' colours.
    """
    if not has_boundary(classifier):
        raise ConfigError(
            "A decision boundary needs exactly two features, one label for each row, and no offset "
            "or choice."
        )
    classifier = at_threshold(classifier, threshold)
    points, outcomes = _sample(classifier, classifier.labelled(data, y, **how))
    across, up = (printable(name, AXIS_WIDTH) for name in classifier.feature_names)
    ax = new_axes(ax, across, up)
    colours = palette(len(classifier.classes))
    mixes = (outcomes.class_amounts().numpy() @ to_rgba_array(colours)).clip(0, 1)
    ax.scatter(points[:, 0], points[:, 1], 10, color=mixes, linewidths=0)
    for label, colour in zip(classifier.classes[:MOST_CURVES], colours, strict=False):
        ax.scatter([], [], 10, color=colour, label=printable(label, LEGEND_WIDTH), linewidths=0)
    _shade_decisions(ax, classifier, colours)
    return with_legend(ax)


def has_boundary(classifier: Classifier) -> bool:
    in_a_plane = classifier.encoder.width == 2 and not classifier.data_spec.has_offset
    return in_a_plane and classifier.family.exclusive and not classifier.family.in_sets


def at_threshold(classifier: Classifier, threshold: Threshold | None) -> Classifier:
    """A shallow copy that decides at `threshold`, if one is given."""
    changed = copy.copy(classifier)
    if threshold is not None:
        changed.threshold = threshold
    return changed


def _sample(classifier: Classifier, data: LabelledData) -> tuple[np.ndarray, Outcomes]:
    """About `_DOTS` rows: their two features, and their labels without weights."""
    points = [np.zeros((0, 2))]
    rows = [np.zeros(0, int)]
    for ids, x in scoring_rows(classifier.encoder, data.source, data.active):
        wanted = 1 + _DOTS * len(ids) // data.size
        some = np.random.default_rng(0).permutation(len(ids))[:wanted]
        features = classifier.encoder.fold(x.dense().double().cpu())
        points.append(features[some].numpy())
        rows.append(torch.as_tensor(ids).cpu().numpy()[some])
    targets = torch.from_numpy(data.targets[np.concatenate(rows)])
    return np.concatenate(points), Outcomes.of(classifier.family, targets, None)


def _shade_decisions(ax: Axes, classifier: Classifier, colours: list[ColorType]) -> None:
    left, right = ax.get_xlim()
    bottom, top = ax.get_ylim()
    grid = np.meshgrid(np.linspace(left, right, _PIXELS), np.linspace(bottom, top, _PIXELS))
    points = torch.from_numpy(np.stack(grid, -1)).view(-1, 2)
    decided = classifier.rule.decide(points @ classifier.weight.T + classifier.bias)
    ax.imshow(
        decided.view(_PIXELS, _PIXELS).numpy(),
        ListedColormap(colours),
        vmin=0,
        vmax=len(colours) - 1,
        alpha=0.18,
        origin="lower",
        extent=(left, right, bottom, top),
        aspect="auto",
        interpolation="nearest",
    )
