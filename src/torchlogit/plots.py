"""The report's plots. Each draws on `ax`, or on a new figure, and returns the axes.

Those that need labelled rows take them as `Classifier.evaluate` does, with its keywords as `how`,
or take the result of `Classifier.scored`, which saves scoring them again.
"""

import copy
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap, to_rgba_array
from matplotlib.ticker import MaxNLocator
from matplotlib.typing import ColorType
from torch import Tensor

from torchlogit.classifier.classifier import Classifier
from torchlogit.classifier.evaluation import Scored
from torchlogit.classifier.thresholds import Threshold
from torchlogit.data.labelled import LabelledData
from torchlogit.errors import ConfigError, printable
from torchlogit.features.protocol import scoring_rows
from torchlogit.metrics.outcomes import Outcomes
from torchlogit.metrics.probabilities import calibration_of
from torchlogit.metrics.ranking import pr_curve_of, roc_curve_of

BLUE, ORANGE, GREY = "#2563a8", "#d9730d", "#8a94a0"
_GRID_GREY = "#e8ebef"

MOST_CURVES = 10  # the palette's size; beyond this many classes, only the hardest are drawn
MOST_NUMBERED = 15  # a confusion matrix of more classes has no room for its numbers
_MOST_TICKS = 20  # more names than this along an axis would overlap
_MOST_LEVEL_TEXT = 45  # characters that fit along an axis without being slanted
_MOST_DOTTED = 40  # beyond this many epochs, a dot for each would hide the line
_DARK_SHARE = 0.35  # a cell of a larger share is dark enough to need white text

# These keep the page small, however many rows there are.
_POINTS = 300  # along a curve
_BINS = 40  # of a histogram
_DOTS = 1000  # rows under a decision boundary
_PIXELS = 400  # along each side of a decision boundary

# Characters of a user's text that fit in each place.
_TICK_WIDTH = 18
_LEGEND_WIDTH = 24
_NAME_WIDTH = 30
_AXIS_WIDTH = 40


class _Curve(NamedTuple):
    """One class against the rest, and how to draw it."""

    place: int
    scores: Tensor
    outcomes: Outcomes
    label: str
    colour: ColorType


def learning_curves(classifier: Classifier, ax: Axes | None = None) -> Axes:
    if not classifier.history:
        raise ConfigError(
            "There are no learning curves to draw: this classifier has no training history, "
            "as when it is made from an nn.Linear. A classifier from fit has one."
        )
    ax = _axes(ax, "epoch", "log loss")
    history = [classifier.history[at] for at in _spread(len(classifier.history))]
    epochs = [row["epoch"] for row in history]
    style = ".-" if len(epochs) < _MOST_DOTTED else "-"
    for key, name, colour in (("train_loss", "training", BLUE), ("val_loss", "validation", ORANGE)):
        if key in history[0]:
            ax.plot(epochs, [row[key] for row in history], style, color=colour, label=name)
    stop = epochs[-1] if classifier.best_epoch is None else classifier.best_epoch
    ax.axvline(stop, color=GREY, linestyle="--", label=f"weights kept: epoch {stop}")
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    return _legend(ax)


def penalty_path(classifier: Classifier, ax: Axes | None = None) -> Axes:
    if not classifier.path:
        raise ConfigError('There is no path to draw: fit with weight_decay="auto" or l1="auto".')
    name = next(iter(classifier.path[0]))
    ax = _axes(ax, name, "held-out log loss")
    values = [row[name] for row in classifier.path]
    losses = [row["val_loss"] for row in classifier.path]
    errors = [row["val_loss_se"] for row in classifier.path]
    ax.errorbar(values, losses, errors, fmt=".-", color=BLUE, ecolor=GREY)
    chosen = getattr(classifier, name)
    ax.axvline(chosen, color=ORANGE, linestyle="--", label=f"chosen: {chosen:.3g}")
    ax.set_xscale("log")
    return _legend(ax)


def confusion(
    classifier: Classifier, data: Any, y: Any = None, ax: Axes | None = None, **how: Any
) -> Axes:
    """Shaded by the share of each actual class; for multi-label, a row for each label."""
    matrix = classifier.scored(data, y, **how).confusion
    names = [printable(label, _TICK_WIDTH) for label in matrix.labels]
    if matrix.multilabel:
        ax = _axes(ax, "", "label")
        across = ["TP", "FP", "FN", "TN"]
        counts = torch.stack(matrix.cells, 1)
    else:
        ax = _axes(ax, "predicted", "actual")
        across = names
        counts = matrix.counts.double()
    shares = (counts / counts.sum(1, keepdim=True)).nan_to_num(0).numpy()
    shades = np.sqrt(shares)  # so that rare mistakes show
    ax.imshow(shades, cmap="Blues", vmin=0, vmax=1, aspect="auto", interpolation="nearest")
    _name_cells(ax, across, names)
    if len(names) <= MOST_NUMBERED:
        _number_cells(ax, counts.numpy(), shares)
    ax.grid(False)
    return ax


def roc(
    classifier: Classifier, data: Any, y: Any = None, ax: Axes | None = None, **how: Any
) -> Axes:
    scored = classifier.scored(data, y, **how)
    ax = _axes(ax, "false positive rate", "recall")
    ax.plot([0, 1], [0, 1], ":", color=GREY)
    for curve in _curves(scored, "auroc"):
        fpr, tpr, _ = roc_curve_of(curve.scores, curve.outcomes, _POINTS)
        ax.plot(fpr, tpr, color=curve.colour, label=curve.label)
        _mark(ax, scored, curve, "fpr", "recall")
    return _legend(ax, "lower right")


def precision_recall(
    classifier: Classifier, data: Any, y: Any = None, ax: Axes | None = None, **how: Any
) -> Axes:
    scored = classifier.scored(data, y, **how)
    ax = _axes(ax, "recall", "precision")
    for curve in _curves(scored, "average_precision"):
        precision, recall, _ = pr_curve_of(curve.scores, curve.outcomes, _POINTS)
        # The first precision holds from a recall of 0.
        recall = torch.cat([recall.new_zeros(1), recall])
        precision = torch.cat([precision[:1], precision])
        ax.step(recall, precision, color=curve.colour, label=curve.label)
        _mark(ax, scored, curve, "recall", "precision")
    ax.set(xlim=(-0.03, 1.03), ylim=(-0.03, 1.03))
    return _legend(ax)


def calibration(
    classifier: Classifier, data: Any, y: Any = None, ax: Axes | None = None, **how: Any
) -> Axes:
    """Larger dots hold more rows."""
    scored = classifier.scored(data, y, **how)
    if scored.rule.structure.thresholded:
        ax = _axes(ax, "predicted probability", "observed rate")
    else:
        ax = _axes(ax, "probability of the likeliest class", "observed rate")
    curve = calibration_of(scored.probabilities, scored.outcomes)
    predicted, observed, weight = (part.numpy() for part in curve)
    dot_areas = 12 + 140 * np.sqrt(weight / weight.sum())
    ax.plot([0, 1], [0, 1], ":", color=GREY, label="perfect")
    ax.plot(predicted, observed, color=BLUE, linewidth=1)
    ax.scatter(predicted, observed, dot_areas, BLUE, zorder=3)
    return _legend(ax, "upper left")


def score_distributions(
    classifier: Classifier, data: Any, y: Any = None, ax: Axes | None = None, **how: Any
) -> Axes:
    scored = classifier.scored(data, y, **how)
    if scored.kind == "binary":
        positive = printable(scored.classes[1], _NAME_WIDTH)
        ax = _axes(ax, f"probability of {positive}", "share of the class")
        names = [f"actually {printable(label, _LEGEND_WIDTH)}" for label in scored.classes]
        threshold = scored.rule.thresholds[0]
        ax.axvline(threshold, color="black", linestyle="--", linewidth=1, label="threshold")
    else:
        ax = _axes(ax, "probability", "share")
        names = ["classes a row is not in", "classes it is in"]
    p = scored.probabilities.flatten().numpy()
    sides = scored.outcomes.pooled().sides()
    for side, name, colour in zip(sides, names, (BLUE, ORANGE), strict=True):
        members = side.members.numpy()
        weights = None if side.weights is None else side.weights.numpy()[members]
        sizes, edges = np.histogram(p[members], _BINS, (0, 1), weights=weights)
        shares = sizes / (sizes.sum() or 1)
        ax.stairs(shares, edges, fill=True, alpha=0.55, color=colour, label=name)
    return _legend(ax, "upper center")


def coefficients(classifier: Classifier, ax: Axes | None = None, top: int = 15) -> Axes:
    """The largest: per standard deviation for numbers, and as they are for levels and words."""
    scaled = torch.from_numpy(classifier.encoder.scaled())
    units = classifier.feature_deviations.where(scaled, 1)
    effects = classifier.weight * units
    across = "change in log-odds"
    if (units != 1).any():  # a classifier made from an nn.Linear knows no deviations
        across += " (numbers: per standard deviation)"
    ax = _axes(ax, across, "")
    largest = effects.abs().flatten().topk(min(top, effects.numel())).indices.flip(0)
    values = effects.flatten()[largest].tolist()
    ax.barh(range(len(values)), values, color=[ORANGE if value > 0 else BLUE for value in values])
    ax.set_yticks(range(len(values)), _coefficient_names(classifier, largest), parse_math=False)
    ax.xaxis.label.set(x=1, ha="right")
    ax.grid(False, axis="y")
    return ax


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
            "A decision boundary needs exactly two features, one label for each row, and no offset."
        )
    classifier = at_threshold(classifier, threshold)
    points, outcomes = _sample(classifier, classifier.labelled(data, y, **how))
    across, up = (printable(name, _AXIS_WIDTH) for name in classifier.feature_names)
    ax = _axes(ax, across, up)
    colours = _palette(len(classifier.classes))
    mixes = (outcomes.class_amounts().numpy() @ to_rgba_array(colours)).clip(0, 1)
    ax.scatter(points[:, 0], points[:, 1], 10, color=mixes, linewidths=0)
    for label, colour in zip(classifier.classes[:MOST_CURVES], colours, strict=False):
        ax.scatter([], [], 10, color=colour, label=printable(label, _LEGEND_WIDTH), linewidths=0)
    _shade_decisions(ax, classifier, colours)
    return _legend(ax)


def has_boundary(classifier: Classifier) -> bool:
    in_a_plane = classifier.encoder.width == 2 and not classifier.data_spec.has_offset
    return in_a_plane and classifier.structure.kind != "multilabel"


def at_threshold(classifier: Classifier, threshold: Threshold | None) -> Classifier:
    """A shallow copy that decides at `threshold`, if one is given."""
    changed = copy.copy(classifier)
    if threshold is not None:
        changed.threshold = threshold
    return changed


def _axes(ax: Axes | None, across: str, up: str) -> Axes:
    if ax is None:
        from matplotlib import pyplot

        _, ax = pyplot.subplots(layout="constrained")
    ax.set_xlabel(across, parse_math=False)
    ax.set_ylabel(up, parse_math=False)
    ax.spines[["top", "right"]].set_visible(False)
    ax.grid(color=_GRID_GREY)
    ax.set_axisbelow(True)
    return ax


def _legend(ax: Axes, place: str = "best") -> Axes:
    """Names are set afterwards, since matplotlib would hide one such as "_a"."""
    drawn = [*ax.lines, *ax.collections, *ax.patches]
    handles = [each for each in drawn if _is_named(str(each.get_label() or ""))]
    if handles:
        blanks = [" "] * len(handles)
        legend = ax.legend(handles, blanks, loc=place, fontsize=8, edgecolor="none")  # type: ignore[call-overload]
        for text, handle in zip(legend.get_texts(), handles, strict=True):
            text.set(text=handle.get_label(), parse_math=False)
    return ax


def _is_named(label: str) -> bool:
    """By us, and not by matplotlib."""
    return bool(label) and not label.startswith(("_child", "_nolegend"))


def _palette(size: int) -> list[ColorType]:
    if size <= 2:
        return list((BLUE, ORANGE)[:size])
    return [colormaps["tab10"](at % MOST_CURVES) for at in range(size)]


def _spread(size: int) -> np.ndarray:
    return np.unique(np.linspace(0, size - 1, _POINTS).round().astype(int))


def _name_cells(ax: Axes, across: list[str], down: list[str]) -> None:
    columns, rows = _ticks(len(across)), _ticks(len(down))
    ax.set_xticks(columns, [across[at] for at in columns], parse_math=False)
    ax.set_yticks(rows, [down[at] for at in rows], parse_math=False)
    if sum(map(len, across[:_MOST_TICKS])) > _MOST_LEVEL_TEXT:
        for text in ax.get_xticklabels():
            text.set(rotation=45, ha="right")


def _ticks(size: int) -> range:
    return range(0, size, 1 + (size - 1) // _MOST_TICKS)


def _number_cells(ax: Axes, counts: np.ndarray, shares: np.ndarray) -> None:
    for (row, column), size in np.ndenumerate(counts):
        if size:
            colour = "white" if shares[row, column] > _DARK_SHARE else "black"
            ax.text(column, row, _brief(size), ha="center", va="center", color=colour, size=8)


def _brief(rows: float) -> str:
    """A fraction of a row gets only the digits that fit a cell."""
    if rows < 1:
        return f"{rows:.2g}"
    return f"{round(rows, 1):,.6g}"


def _curves(scored: Scored, area: str) -> Iterator[_Curve]:
    """The classes to draw a curve for: all that have one, or the hardest."""
    areas = scored.class_values(area)
    hardest = areas.argsort()[:MOST_CURVES].tolist()
    places = sorted(place for place in hardest if not areas[place].isnan())
    scores = scored.scores.reshape(len(scored.logits), -1)
    labels = scored.classes[-len(areas) :]
    for place, colour in zip(places, _palette(len(places)), strict=True):
        label = f"{printable(labels[place], _LEGEND_WIDTH)}: {areas[place]:.3f}"
        yield _Curve(place, scores[:, place], scored.outcomes.column(place), label, colour)


def _mark(ax: Axes, scored: Scored, curve: _Curve, across: str, up: str) -> None:
    """The point of a curve at which the model decides."""
    point = [float(scored.class_values(name)[curve.place]) for name in (across, up)]
    if scored.kind == "binary":
        ax.plot(*point, "o", color=ORANGE, label=f"threshold {scored.rule.thresholds[0]:.3g}")
    else:
        ax.plot(*point, "o", color=curve.colour, markersize=4)


def _coefficient_names(classifier: Classifier, places: Tensor) -> list[str]:
    """Of places in the flattened weight."""
    features, outputs = classifier.feature_names, classifier.output_names
    names = []
    for place in places.tolist():
        output, feature = divmod(place, len(features))
        name = printable(features[feature], _NAME_WIDTH)
        if len(outputs) > 1:
            name += f" → {printable(outputs[output], _TICK_WIDTH)}"
        names.append(name)
    return names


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
    return np.concatenate(points), Outcomes.of(classifier.structure, targets, None)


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
