"""The report's plots. Each draws on `ax`, or on a new figure, and returns the axes.

Those that need labelled rows take them as `Classifier.evaluate` does, or take the result of
`Classifier.scored`, which saves scoring them again.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap
from matplotlib.ticker import MaxNLocator
from torch import Tensor

from torchlogit import metrics
from torchlogit.classifier.classifier import Classifier
from torchlogit.classifier.evaluation import Scored
from torchlogit.errors import ConfigError, printable
from torchlogit.metrics.inputs import outcomes

BLUE, ORANGE, GREY = "#2563a8", "#d9730d", "#8a94a0"
_CURVES = 10  # beyond this many classes, only the hardest are drawn
_POINTS = 300


def learning_curves(classifier: Classifier, ax: Axes | None = None) -> Axes:
    ax, history = _axes(ax, "epoch", "log loss"), classifier.history
    history = [history[at] for at in _spread(len(history))]
    epochs = [row["epoch"] for row in history]
    for key, name, colour in (("train_loss", "training", BLUE), ("val_loss", "validation", ORANGE)):
        if key in history[0]:
            ax.plot(
                epochs,
                [row[key] for row in history],
                ".-" if len(epochs) < 40 else "-",
                color=colour,
                label=name,
            )
    stop = epochs[-1] if classifier.best_epoch is None else classifier.best_epoch
    ax.axvline(stop, color=GREY, linestyle="--", label=f"weights kept: epoch {stop}")
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    return _legend(ax)


def penalty_path(classifier: Classifier, ax: Axes | None = None) -> Axes:
    if not classifier.path:
        raise ConfigError('There is no path to draw: fit with weight_decay="auto" or l1="auto".')
    name = next(iter(classifier.path[0]))
    ax = _axes(ax, name, "held-out log loss")
    values, losses, errors = (
        [row[key] for row in classifier.path] for key in (name, "val_loss", "val_loss_se")
    )
    ax.errorbar(values, losses, errors, fmt=".-", color=BLUE, ecolor=GREY)
    ax.axvline(
        chosen := getattr(classifier, name),
        color=ORANGE,
        linestyle="--",
        label=f"chosen: {chosen:.3g}",
    )
    ax.set_xscale("log")
    return _legend(ax)


def confusion(classifier: Classifier, data: Any, y: Any = None, ax: Axes | None = None) -> Axes:
    """Shaded by the share of each actual class; for multi-label, a row for each label."""
    matrix = classifier.scored(data, y).confusion
    names = [printable(label, 18) for label in matrix.labels]
    if matrix.counts.ndim == 3:
        ax, across, counts = (
            _axes(ax, "", "label"),
            ["TP", "FP", "FN", "TN"],
            torch.stack(matrix.cells, 1),
        )
    else:
        ax, across, counts = _axes(ax, "predicted", "actual"), names, matrix.counts.double()
    shares = (counts / counts.sum(1, keepdim=True)).nan_to_num(0).numpy()
    ax.imshow(shares**0.5, cmap="Blues", vmin=0, vmax=1, aspect="auto", interpolation="nearest")
    slant: dict[str, Any] = (
        {"rotation": 45, "ha": "right"} if sum(map(len, across[:20])) > 45 else {}
    )
    columns, rows = (range(0, len(each), 1 + (len(each) - 1) // 20) for each in (across, names))
    ax.set_xticks(columns, [across[at] for at in columns], parse_math=False, **slant)
    ax.set_yticks(rows, [names[at] for at in rows], parse_math=False)
    for (row, column), share in np.ndenumerate(shares) if len(names) <= 15 else ():
        if size := counts[row, column].item():
            colour = "white" if share > 0.35 else "black"
            ax.text(column, row, f"{size:,.6g}", ha="center", va="center", color=colour, size=8)
    ax.grid(False)
    return ax


def roc(classifier: Classifier, data: Any, y: Any = None, ax: Axes | None = None) -> Axes:
    ax = _axes(ax, "false positive rate", "recall")
    ax.plot([0, 1], [0, 1], ":", color=GREY)
    scored = classifier.scored(data, y)
    for place, scores, truth, label, colour in _classes(scored, "auroc"):
        fpr, tpr, _ = metrics.roc_curve(scores, truth, sample_weight=scored.weights, points=_POINTS)
        ax.plot(fpr, tpr, color=colour, label=label)
        _mark(ax, scored, place, ("fpr", "recall"), colour)
    return _legend(ax, "lower right")


def precision_recall(
    classifier: Classifier, data: Any, y: Any = None, ax: Axes | None = None
) -> Axes:
    ax, scored = _axes(ax, "recall", "precision"), classifier.scored(data, y)
    for place, scores, truth, label, colour in _classes(scored, "average_precision"):
        precision, recall, _ = metrics.pr_curve(
            scores, truth, sample_weight=scored.weights, points=_POINTS
        )
        recall, precision = (
            torch.cat([recall[:1] * 0, recall]),
            torch.cat([precision[:1], precision]),
        )
        ax.step(recall, precision, color=colour, label=label)
        _mark(ax, scored, place, ("recall", "precision"), colour)
    ax.set(xlim=(-0.03, 1.03), ylim=(-0.03, 1.03))
    return _legend(ax)


def calibration(classifier: Classifier, data: Any, y: Any = None, ax: Axes | None = None) -> Axes:
    """Larger dots hold more rows."""
    scored = classifier.scored(data, y)
    top = not scored.rule.structure.thresholded
    ax = _axes(
        ax,
        "probability of the likeliest class" if top else "predicted probability",
        "observed rate",
    )
    curve = metrics.calibration_curve(
        scored.probabilities, scored.targets, sample_weight=scored.weights
    )
    predicted, observed, weight = (part.numpy() for part in curve)
    ax.plot([0, 1], [0, 1], ":", color=GREY, label="perfect")
    ax.plot(predicted, observed, color=BLUE, linewidth=1)
    ax.scatter(predicted, observed, 12 + 140 * np.sqrt(weight / weight.sum()), BLUE, zorder=3)
    return _legend(ax, "upper left")


def score_distributions(
    classifier: Classifier, data: Any, y: Any = None, ax: Axes | None = None
) -> Axes:
    scored = classifier.scored(data, y)
    p, truth = scored.probabilities, outcomes(scored.probabilities, scored.targets)
    if scored.kind == "binary":
        ax = _axes(ax, f"probability of {printable(scored.classes[1], 30)}", "share of the class")
        names = [f"actually {printable(label, 24)}" for label in scored.classes]
        ax.axvline(
            scored.rule.thresholds[0], color="black", linestyle="--", linewidth=1, label="threshold"
        )
    else:
        ax, names = (
            _axes(ax, "probability", "share"),
            ["classes a row is not in", "classes it is in"],
        )
    weights = torch.ones(1).expand(len(p)) if scored.weights is None else scored.weights
    weights = weights.view(-1, *[1] * (p.ndim - 1)).expand_as(p)
    for members, name, colour in zip((~truth, truth), names, (BLUE, ORANGE), strict=True):
        values, sizes = (each.numpy()[members.numpy()] for each in (p, weights))
        sizes, edges = np.histogram(values, 40, (0, 1), weights=sizes)
        ax.stairs(
            sizes / (sizes.sum() or 1), edges, fill=True, alpha=0.55, color=colour, label=name
        )
    return _legend(ax, "upper center")


def coefficients(classifier: Classifier, ax: Axes | None = None, top: int = 15) -> Axes:
    """The largest: per standard deviation for numbers, and as they are for levels and words."""
    scaled = torch.from_numpy(classifier.encoder.scaled())
    effects = classifier.weight * classifier.feature_deviations.where(scaled, 1)
    ax = _axes(
        ax, "change in log-odds" + " (numbers: per standard deviation)" * bool(scaled.any()), ""
    )
    places = effects.abs().flatten().topk(min(top, effects.numel())).indices.flip(0)
    features, outputs, names = classifier.feature_names, classifier.output_names, []
    for output, feature in (divmod(place, effects.shape[1]) for place in places.tolist()):
        names.append(
            printable(features[feature], 30)
            + f" → {printable(outputs[output], 16)}" * (len(outputs) > 1)
        )
    values = effects.flatten()[places].tolist()
    ax.barh(range(len(values)), values, color=[ORANGE if value > 0 else BLUE for value in values])
    ax.set_yticks(range(len(values)), names, parse_math=False)
    ax.xaxis.label.set(x=1, ha="right")
    ax.grid(False, axis="y")
    return ax


def decision_boundary(
    classifier: Classifier, data: Any, y: Any = None, ax: Axes | None = None
) -> Axes:
    """For a model of two features: where it decides what, under a sample of the rows."""
    if not has_boundary(classifier):
        raise ConfigError(
            "A decision boundary needs exactly two features, and one label for each row."
        )
    ax, data = (
        _axes(ax, *(printable(name, 40) for name in classifier.feature_names)),
        classifier.labelled(data, y),
    )
    points, targets = [np.zeros((0, 2))], [np.zeros(0, int)]
    for ids, x in classifier.encoder.encode(data.source, data.active, scoring=True):
        some = np.random.default_rng(0).permutation(len(ids))[: 1 + 1000 * len(ids) // data.size]
        points.append(classifier.encoder.fold(x.dense().double().cpu())[some].numpy())
        targets.append(data.targets[torch.as_tensor(ids).cpu().numpy()[some]])
    point, target = np.concatenate(points), np.concatenate(targets)
    colours = _palette(len(classifier.classes))
    for place, label in enumerate(classifier.classes):
        name = printable(label, 24) if place < _CURVES else None
        across, up = point[target == place].T
        ax.scatter(across, up, 10, color=colours[place], label=name, linewidths=0)
    (left, right), (bottom, top) = ax.get_xlim(), ax.get_ylim()
    grid = np.stack(np.meshgrid(np.linspace(left, right, 400), np.linspace(bottom, top, 400)), -1)
    logits = torch.from_numpy(grid).view(-1, 2) @ classifier.weight.T + classifier.bias
    decided, shades = classifier.rule.decide(logits).view(400, 400).numpy(), ListedColormap(colours)
    extent = (left, right, bottom, top)
    ax.imshow(
        decided,
        shades,
        vmin=0,
        vmax=len(colours) - 1,
        alpha=0.18,
        origin="lower",
        extent=extent,
        aspect="auto",
        interpolation="nearest",
    )
    return _legend(ax)


def has_boundary(classifier: Classifier) -> bool:
    return classifier.encoder.width == 2 and classifier.structure.kind != "multilabel"


def _axes(ax: Axes | None, across: str, up: str) -> Axes:
    if ax is None:
        from matplotlib import pyplot

        ax = pyplot.subplots(layout="constrained")[1]
    ax.set_xlabel(across, parse_math=False)
    ax.set_ylabel(up, parse_math=False)
    ax.spines[["top", "right"]].set_visible(False)
    ax.grid(color="#e8ebef")
    ax.set_axisbelow(True)
    return ax


def _legend(ax: Axes, place: str = "best") -> Axes:
    drawn = [*ax.lines, *ax.collections, *ax.patches]  # matplotlib would hide a label such as "_a"
    handles = [
        each for each in drawn if not str(each.get_label()).startswith(("_child", "_nolegend"))
    ]
    handles = [each for each in handles if each.get_label()]
    if handles:
        legend = ax.legend(handles, [" "] * len(handles), loc=place, fontsize=8, edgecolor="none")  # type: ignore[call-overload]
        for text, handle in zip(legend.get_texts(), handles, strict=True):
            text.set(text=handle.get_label(), parse_math=False)
    return ax


def _palette(size: int) -> list[Any]:
    return (
        [BLUE, ORANGE][:size] if size <= 2 else [colormaps["tab10"](at % 10) for at in range(size)]
    )


def _classes(scored: Scored, area: str) -> Iterator[tuple[int, Tensor, Tensor, str, Any]]:
    """The classes to draw a curve for: all that have one, or the hardest."""
    areas = scored.per_class[area]
    places = sorted(
        place for place in areas.argsort()[:_CURVES].tolist() if not areas[place].isnan()
    )
    scores, labels = scored.scores.reshape(len(scored.logits), -1), scored.classes[-len(areas) :]
    truths = outcomes(scored.scores, scored.targets).reshape(scores.shape)
    for place, colour in zip(places, _palette(len(places)), strict=True):
        yield (
            place,
            scores[:, place],
            truths[:, place],
            f"{printable(labels[place], 24)}: {areas[place]:.3f}",
            colour,
        )


def _mark(ax: Axes, scored: Scored, place: int, keys: Sequence[str], colour: Any) -> None:
    point = [float(scored.per_class[key][place]) for key in keys]
    if scored.kind == "binary":
        ax.plot(*point, "o", color=ORANGE, label=f"threshold {scored.rule.thresholds[0]:.3g}")
    else:
        ax.plot(*point, "o", color=colour, markersize=4)


def _spread(size: int) -> np.ndarray:
    return np.unique(np.linspace(0, size - 1, _POINTS).round().astype(int))
