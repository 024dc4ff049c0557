"""How well the probabilities rank the rows, and how far they can be believed."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.typing import ColorType
from torch import Tensor

from torchlogit.classifier.classifier import Classifier
from torchlogit.errors import printable
from torchlogit.metrics.evaluation import Scored
from torchlogit.metrics.outcomes import Outcomes
from torchlogit.metrics.probabilities import calibration_of
from torchlogit.metrics.ranking import pr_curve_of, roc_curve_of
from torchlogit.plots.style import (
    BLUE,
    GREY,
    LEGEND_WIDTH,
    MOST_CURVES,
    NAME_WIDTH,
    ORANGE,
    POINTS,
    new_axes,
    palette,
    with_legend,
)

_BINS = 40  # of a histogram


class _Curve(NamedTuple):
    """One class against the rest, and how to draw it."""

    place: int
    scores: Tensor
    outcomes: Outcomes
    label: str
    colour: ColorType


def roc(
    classifier: Classifier, data: Any, y: Any = None, ax: Axes | None = None, **how: Any
) -> Axes:
    scored = classifier.scored(data, y, **how)
    ax = new_axes(ax, "false positive rate", "recall")
    ax.plot([0, 1], [0, 1], ":", color=GREY)
    for curve in _curves(scored, "auroc"):
        fpr, tpr, _ = roc_curve_of(curve.scores, curve.outcomes, POINTS)
        ax.plot(fpr, tpr, color=curve.colour, label=curve.label)
        _mark(ax, scored, curve, "fpr", "recall")
    return with_legend(ax, "lower right")


def precision_recall(
    classifier: Classifier, data: Any, y: Any = None, ax: Axes | None = None, **how: Any
) -> Axes:
    scored = classifier.scored(data, y, **how)
    ax = new_axes(ax, "recall", "precision")
    for curve in _curves(scored, "average_precision"):
        precision, recall, _ = pr_curve_of(curve.scores, curve.outcomes, POINTS)
        # The first precision holds from a recall of 0.
        recall = torch.cat([recall.new_zeros(1), recall])
        precision = torch.cat([precision[:1], precision])
        ax.step(recall, precision, color=curve.colour, label=curve.label)
        _mark(ax, scored, curve, "recall", "precision")
    ax.set(xlim=(-0.03, 1.03), ylim=(-0.03, 1.03))
    return with_legend(ax)


def calibration(
    classifier: Classifier, data: Any, y: Any = None, ax: Axes | None = None, **how: Any
) -> Axes:
    """Larger dots hold more rows."""
    scored = classifier.scored(data, y, **how)
    if scored.rule.structure.thresholded:
        ax = new_axes(ax, "predicted probability", "observed rate")
    else:
        ax = new_axes(ax, "probability of the likeliest class", "observed rate")
    curve = calibration_of(scored.probabilities, scored.outcomes)
    predicted, observed, weight = (part.numpy() for part in curve)
    dot_areas = 12 + 140 * np.sqrt(weight / weight.sum())
    ax.plot([0, 1], [0, 1], ":", color=GREY, label="perfect")
    ax.plot(predicted, observed, color=BLUE, linewidth=1)
    ax.scatter(predicted, observed, dot_areas, BLUE, zorder=3)
    return with_legend(ax, "upper left")


def score_distributions(
    classifier: Classifier, data: Any, y: Any = None, ax: Axes | None = None, **how: Any
) -> Axes:
    scored = classifier.scored(data, y, **how)
    if scored.kind == "binary":
        positive = printable(scored.classes[1], NAME_WIDTH)
        ax = new_axes(ax, f"probability of {positive}", "share of the class")
        names = [f"actually {printable(label, LEGEND_WIDTH)}" for label in scored.classes]
        threshold = scored.rule.thresholds[0]
        ax.axvline(threshold, color="black", linestyle="--", linewidth=1, label="threshold")
    else:
        ax = new_axes(ax, "probability", "share")
        names = ["classes a row is not in", "classes it is in"]
    p = scored.probabilities.flatten().numpy()
    sides = scored.outcomes.pooled().sides()
    for side, name, colour in zip(sides, names, (BLUE, ORANGE), strict=True):
        members = side.members.numpy()
        weights = None if side.weights is None else side.weights.numpy()[members]
        sizes, edges = np.histogram(p[members], _BINS, (0, 1), weights=weights)
        shares = sizes / (sizes.sum() or 1)
        ax.stairs(shares, edges, fill=True, alpha=0.55, color=colour, label=name)
    return with_legend(ax, "upper center")


def _curves(scored: Scored, area: str) -> Iterator[_Curve]:
    """The classes to draw a curve for: all that have one, or the hardest."""
    areas = scored.class_values(area)
    hardest = areas.argsort()[:MOST_CURVES].tolist()
    places = sorted(place for place in hardest if not areas[place].isnan())
    scores = scored.scores.reshape(len(scored.logits), -1)
    labels = scored.classes[-len(areas) :]
    for place, colour in zip(places, palette(len(places)), strict=True):
        label = f"{printable(labels[place], LEGEND_WIDTH)}: {areas[place]:.3f}"
        yield _Curve(place, scores[:, place], scored.outcomes.column(place), label, colour)


def _mark(ax: Axes, scored: Scored, curve: _Curve, across: str, up: str) -> None:
    """The point of a curve at which the model decides."""
    point = [float(scored.class_values(name)[curve.place]) for name in (across, up)]
    if scored.kind == "binary":
        ax.plot(*point, "o", color=ORANGE, label=f"threshold {scored.rule.thresholds[0]:.3g}")
    else:
        ax.plot(*point, "o", color=curve.colour, markersize=4)
