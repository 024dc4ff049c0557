"""How a fit went, and how probes of a network's layers did."""

from typing import TYPE_CHECKING

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from torchlogit.errors import ConfigError, printable, quote, suggest
from torchlogit.results.classifier.classifier import Classifier
from torchlogit.tools.plots.style import (
    BLUE,
    GREY,
    LEGEND_WIDTH,
    NAME_WIDTH,
    ORANGE,
    POINTS,
    name_ticks,
    new_axes,
    palette,
    with_legend,
)

if TYPE_CHECKING:
    import polars as pl

_MOST_DOTTED = 40  # beyond this many epochs, a dot for each would hide the line


def learning_curves(classifier: Classifier, ax: Axes | None = None) -> Axes:
    if not classifier.history:
        raise ConfigError(
            "There are no learning curves to draw: this classifier has no training history, "
            "as when it is made from an nn.Linear. A classifier from fit has one."
        )
    ax = new_axes(ax, "epoch", "log loss")
    history = [classifier.history[at] for at in _spread(len(classifier.history))]
    epochs = [row["epoch"] for row in history]
    style = ".-" if len(epochs) < _MOST_DOTTED else "-"
    for key, name, colour in (("train_loss", "training", BLUE), ("val_loss", "validation", ORANGE)):
        if key in history[0]:
            ax.plot(epochs, [row[key] for row in history], style, color=colour, label=name)
    stop = epochs[-1] if classifier.best_epoch is None else classifier.best_epoch
    ax.axvline(stop, color=GREY, linestyle="--", label=f"weights kept: epoch {stop}")
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    return with_legend(ax)


def penalty_path(classifier: Classifier, ax: Axes | None = None) -> Axes:
    if not classifier.path:
        raise ConfigError('There is no path to draw: fit with weight_decay="auto" or l1="auto".')
    name = next(iter(classifier.path[0]))
    ax = new_axes(ax, name, "held-out log loss")
    values = [row[name] for row in classifier.path]
    losses = [row["val_loss"] for row in classifier.path]
    errors = [row["val_loss_se"] for row in classifier.path]
    ax.errorbar(values, losses, errors, fmt=".-", color=BLUE, ecolor=GREY)
    chosen = getattr(classifier, name)
    ax.axvline(chosen, color=ORANGE, linestyle="--", label=f"chosen: {chosen:.3g}")
    ax.set_xscale("log")
    return with_legend(ax)


def _spread(size: int) -> np.ndarray:
    return np.unique(np.linspace(0, size - 1, POINTS).round().astype(int))


def layers(table: "pl.DataFrame", metric: str = "accuracy", ax: Axes | None = None) -> Axes:
    """The score of each layer, with a line for each pool, from the table of `probe_layers`."""
    scores = [name for name, kind in table.schema.items() if kind.is_float()]
    if metric not in scores:
        raise ConfigError(f"There is no metric {quote(metric)}. {suggest(metric, scores)}")
    ax = new_axes(ax, "layer", metric.replace("_", " "))
    test, slash, name = metric.rpartition("/")
    control = f"{test}{slash}control_{name}"
    task = "control task" if f"{test}{slash}selectivity" in table else "shuffled labels"
    pools = table.partition_by("pool", maintain_order=True)
    for lines, colour in zip(pools, palette(len(pools)), strict=True):
        pool = printable(lines["pool"][0] or "features", LEGEND_WIDTH)
        ax.plot(lines[metric], "o-", color=colour, label=pool)
        if control in lines:
            ax.plot(lines[control], ":", color=colour, label=f"{pool}, {task}")
    name_ticks(ax, [printable(name or "output", NAME_WIDTH) for name in pools[0]["layer"]])
    return with_legend(ax)
