"""What the model has learnt."""

from typing import Any

import numpy as np
import polars as pl
import torch
from matplotlib.axes import Axes
from matplotlib.markers import TICKUP
from torch import Tensor

from torchlogit.data.columns.parsing.dates import as_moments
from torchlogit.errors import printable
from torchlogit.results.classifier.classifier import Classifier
from torchlogit.results.classifier.effects import effect_of, rug_rows
from torchlogit.results.classifier.paths import path_of
from torchlogit.tools.plots.style import (
    AXIS_WIDTH,
    BLUE,
    GREY,
    NAME_WIDTH,
    ORANGE,
    TICK_WIDTH,
    name_ticks,
    new_axes,
    palette,
    with_legend,
)

_LEVEL_WIDTH = 0.6  # of the space between two levels, that one level's dots may take
_RUG: dict[str, Any] = {"linestyle": "", "marker": TICKUP, "color": "black", "alpha": 0.3}
_MOST_PATHS = 60  # lines in one plot
_TIE_BREAK = 1e-6  # orders the coefficients that are zero at the chosen penalty


def coefficients(classifier: Classifier, ax: Axes | None = None, top: int = 15) -> Axes:
    """Per standard deviation for numbers, and as they are for levels and words.

    Those that move the training rows' logits most come first, so a rare level does not lead. The
    basis of a curve is left to `effect`.
    """
    units = _units(classifier)
    effects = classifier.weight * units
    across = "change in log-odds"
    if (units != 1).any():  # a classifier made from an nn.Linear knows no deviations
        across += " (numbers: per standard deviation)"
    ax = new_axes(ax, across, "")
    spreads = (classifier.weight * classifier.feature_deviations).abs().flatten()
    places = _telling(classifier).repeat(len(effects)).nonzero()[:, 0]
    largest = places[spreads[places].topk(min(top, len(places))).indices.flip(0)]
    values = effects.flatten()[largest].tolist()
    ax.barh(range(len(values)), values, color=[ORANGE if value > 0 else BLUE for value in values])
    ax.set_yticks(range(len(values)), _coefficient_names(classifier, largest), parse_math=False)
    ax.xaxis.label.set(x=1, ha="right")
    ax.grid(False, axis="y")
    return ax


def coefficient_path(classifier: Classifier, ax: Axes | None = None, top: int = 8) -> Axes:
    """The coefficients at each penalty of a search, in the units of `coefficients`.

    The `top` that matter most at the chosen penalty are named.
    """
    name, strengths, kept = path_of(classifier)
    features = kept.places % classifier.encoder.width
    lines = kept.values * _units(classifier)[features]
    chosen = getattr(classifier, name)
    spreads = (kept.values * classifier.feature_deviations[features]).abs()
    sizes = spreads[strengths.index(chosen)] + _TIE_BREAK * spreads.amax(0)
    order = sizes.argsort(descending=True)
    order = order[_telling(classifier)[features[order]]]
    ax = new_axes(ax, name, "log-odds (numbers: per standard deviation)")
    if len(others := order[top:_MOST_PATHS]):
        ax.plot(strengths, lines[:, others], color=GREY, linewidth=0.6, alpha=0.5)
    names = _coefficient_names(classifier, kept.places[order[:top]])
    for at, label, colour in zip(order, names, palette(len(names)), strict=False):
        ax.plot(strengths, lines[:, at], color=colour, label=label)
    ax.axvline(chosen, color=GREY, linestyle="--")
    ax.set_xscale("log")
    if legend := with_legend(ax, "upper left").get_legend():
        legend.set_bbox_to_anchor((1, 1))  # beside the lines, which fill the plot
    return ax


def _telling(classifier: Classifier) -> Tensor:
    """Mark the features whose coefficients mean something alone, or all of them if none does."""
    bases = torch.from_numpy(classifier.encoder.bases())
    return ~bases | bases.all()


def _units(classifier: Classifier) -> Tensor:
    """Return each feature's deviation if it is a number, and 1 if it is a level or a word."""
    scaled = torch.from_numpy(classifier.encoder.scaled())
    for span, _ in classifier.encoder.categories():  # a flag is standardised only for the penalty
        scaled[span] = False
    return classifier.feature_deviations.where(scaled, 1)


def _coefficient_names(classifier: Classifier, places: Tensor) -> list[str]:
    """Of places in the flattened weight."""
    features, outputs = classifier.feature_names, classifier.output_names
    names = []
    for place in places.tolist():
        output, feature = divmod(place, len(features))
        name = printable(features[feature], NAME_WIDTH)
        if len(classifier.weight) > 1:
            name += f" → {printable(outputs[output], TICK_WIDTH)}"
        names.append(name)
    return names


def effect(
    classifier: Classifier, term: str, ax: Axes | None = None, *, data: object = None
) -> Axes:
    """What a term or column adds to the log-odds, with its 95% interval if the fit has one.

    With `data`, a rug along the bottom shows where some of its rows lie.
    """
    return effect_over(None if data is None else rug_rows(classifier, data), classifier, term, ax)


def effect_over(
    rows: pl.DataFrame | None, classifier: Classifier, term: str, ax: Axes | None = None
) -> Axes:
    """Draw `effect` over the rug of `rows`, which several plots may share."""
    column, along, lines = effect_of(classifier, term)
    ax = new_axes(ax, printable(column, AXIS_WIDTH), "log-odds, against the average row")
    ax.axhline(0, color=GREY, linewidth=1)
    colours = palette(len(lines))
    is_date = any(row[:2] == (column, "date") for row in classifier.encoder.describe())
    for at, ((name, values, reach), colour) in enumerate(zip(lines, colours, strict=True)):
        label = printable(name, AXIS_WIDTH)
        if isinstance(along, list):
            places = np.arange(len(along)) + _LEVEL_WIDTH * ((at + 0.5) / len(lines) - 0.5)
            ax.plot(places, values, "o", color=colour, label=label)
            if reach is not None:
                ax.vlines(places, values - reach, values + reach, color=colour)
            continue
        places = as_moments(along) if is_date else along
        ax.plot(places, values, color=colour, label=label)
        if reach is not None:
            ax.fill_between(places, values - reach, values + reach, color=colour, alpha=0.15, lw=0)
    if rows is not None and column in rows and not isinstance(along, list):
        ticks = rows[column].to_numpy()
        ticks = ticks[(along[0] <= ticks) & (ticks <= along[-1])]
        ticks = as_moments(ticks) if is_date else ticks
        along_bottom = ax.get_xaxis_transform()
        ax.plot(ticks, np.zeros(len(ticks)), transform=along_bottom, **_RUG)
    if is_date:
        ax.tick_params("x", labelrotation=30)
    if isinstance(along, list):
        name_ticks(ax, [printable(level, TICK_WIDTH) for level in along])
        ax.set_xlim(-0.5, len(along) - 0.5)
    return with_legend(ax)
