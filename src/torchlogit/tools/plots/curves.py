"""How well the probabilities rank the rows, and how far they can be believed."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.typing import ColorType
from torch import Tensor

from torchlogit.errors import ConfigError, printable
from torchlogit.results.classifier.classifier import Classifier
from torchlogit.results.metrics.confusion import Cells
from torchlogit.results.metrics.evaluation import Scored
from torchlogit.results.metrics.outcomes import Outcomes
from torchlogit.results.metrics.probabilities import calibration_of
from torchlogit.results.metrics.ranking import gains_of, pr_curve_of, roc_curve_of, sweep
from torchlogit.tools.plots.style import (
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

_ROOM_ABOVE = 1.1  # times the highest dot of a calibration plot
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


def gains(
    classifier: Classifier, data: Any, y: Any = None, ax: Axes | None = None, **how: Any
) -> Axes:
    """The share of a class that is found by taking the rows from the highest score down."""
    scored = classifier.scored(data, y, **how)
    ax = new_axes(ax, "share of the rows", "share of the class")
    ax.plot([0, 1], [0, 1], ":", color=GREY)
    for curve in _curves(scored, "auroc"):
        share, gain, _ = gains_of(curve.scores, curve.outcomes, POINTS)
        ax.plot([0, *share], [0, *gain], color=curve.colour, label=curve.label.rpartition(":")[0])
    return with_legend(ax, "lower right")


def cost(
    classifier: Classifier, data: Any, y: Any = None, ax: Axes | None = None, **how: Any
) -> Axes:
    """At each threshold, for a binary model whose own was chosen by cost."""
    scored = classifier.scored(data, y, **how)
    costs, threshold = scored.rule.costs, scored.rule.thresholds[:1]
    if costs is None or not scored.family.has_positive:
        raise ConfigError("There is no cost to draw: choose a threshold with cost_fp and cost_fn.")
    ax = new_axes(ax, "threshold", "cost for each row")
    levels, fp, tp = sweep(scored.probabilities, scored.outcomes, POINTS)
    each = Cells(tp, fp, tp[-1] - tp, fp[-1] - fp).cost(*costs)
    ax.step([1, *levels.clamp(min=0)], [each[0], *each], color=BLUE)
    ax.axhline(scored.metric("baseline_cost"), color=GREY, linestyle=":", label="no model")
    _mark_threshold(
        ax, scored, [threshold[0], scored.metric("expected_cost")], "threshold", "expected_cost"
    )
    ax.set_ylim(bottom=0)
    return with_legend(ax)


def calibration(
    classifier: Classifier, data: Any, y: Any = None, ax: Axes | None = None, **how: Any
) -> Axes:
    """Each dot is a tenth of the rows, with a bar of two standard errors each way."""
    scored = classifier.scored(data, y, **how)
    if scored.family.thresholded:
        ax = new_axes(ax, "predicted probability", "observed rate")
    else:
        ax = new_axes(ax, "probability of the likeliest class", "observed rate")
    curve = calibration_of(scored.probabilities, scored.outcomes, equal_rows=True)
    predicted, observed, weight = (part.numpy() for part in curve)
    counted = scored.weights is None or not scored.weights.frac().any()
    rows = weight if counted else weight / weight.sum() * len(scored.logits)
    reach = 2 * np.sqrt(observed * (1 - observed) / rows)
    top = min(1, _ROOM_ABOVE * max(predicted.max(), (observed + reach).max()))  # for a rare class
    ax.plot([0, top], [0, top], ":", color=GREY, label="perfect")
    ax.plot(predicted, observed, "o-", color=BLUE, linewidth=1, markersize=4)
    ax.vlines(predicted, (observed - reach).clip(0), (observed + reach).clip(max=1), color=GREY)
    return with_legend(ax, "upper left")


def score_distributions(
    classifier: Classifier, data: Any, y: Any = None, ax: Axes | None = None, **how: Any
) -> Axes:
    scored = classifier.scored(data, y, **how)
    if scored.family.has_positive:
        positive = printable(scored.classes[1], NAME_WIDTH)
        ax = new_axes(ax, f"probability of {positive}", "share of the class")
        names = [f"actually {printable(label, LEGEND_WIDTH)}" for label in scored.classes]
        _threshold_line(ax, scored)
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


def _threshold_line(ax: Axes, scored: Scored) -> None:
    if not scored.family.in_sets:
        ax.axvline(
            scored.rule.thresholds[0],
            color="black",
            linestyle="--",
            linewidth=1,
            label="threshold",
            gid="marker-threshold-none",
            clip_on=False,
        )


def _mark(ax: Axes, scored: Scored, curve: _Curve, across: str, up: str) -> None:
    """The point of a curve at which the model decides."""
    if scored.family.in_sets:  # where the highest score decides, whatever it is
        return
    point = [float(scored.class_values(name)[curve.place]) for name in (across, up)]
    if scored.family.has_positive:
        _mark_threshold(ax, scored, point, across, up)
    else:
        ax.plot(*point, "o", color=curve.colour, markersize=4)


def _mark_threshold(ax: Axes, scored: Scored, point: list[float], across: str, up: str) -> None:
    """Its id names the two metrics that place it, so that the report's slider can move it."""
    label = f"threshold {scored.rule.thresholds[0]:.3g}"
    ax.plot(*point, "o", color=ORANGE, label=label, gid=f"marker-{across}-{up}", clip_on=False)
