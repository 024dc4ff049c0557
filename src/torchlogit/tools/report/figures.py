"""Which plots a report has, and each as SVG."""

import io
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import matplotlib
from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.layout_engine import TightLayoutEngine

from torchlogit.data.labels.labelled import LabelledData
from torchlogit.results.classifier.classifier import Classifier
from torchlogit.results.classifier.effects import drawable_terms, rug_rows
from torchlogit.results.metrics.evaluation import Scored
from torchlogit.runtime.process import ignoring
from torchlogit.tools.plots import boundary, cells, curves, training, weights
from torchlogit.tools.plots.boundary import has_boundary
from torchlogit.tools.plots.style import MOST_CURVES

_MOST_EFFECTS = 8  # each takes a tenth of a second to draw
_POINTS_PER_INCH = 72  # an SVG's own unit
_FIGURE_INCHES = (5.2, 3.7)  # two fit side by side
_MARGIN = 0.4  # of the font's size
_STYLE: dict[Any, Any] = {
    "svg.fonttype": "none",
    "svg.hashsalt": "torchlogit",
    "font.size": 9,
    "text.usetex": False,
}


class Drawn(NamedTuple):
    title: str
    svg: Markup
    scale: list[float]  # the SVG's units for one of each axis, by which a marker can be moved


def decision_figures(classifier: Classifier, data: LabelledData, scored: Scored) -> list[Drawn]:
    which = f", the {MOST_CURVES} hardest classes" if len(scored.classes) > MOST_CURVES else ""
    wanted: dict[str, Callable[..., Axes]] = {}
    if not scored.family.has_positive:  # the slider has its own
        wanted["Confusion matrix"] = cells.confusion
    wanted |= {
        f"ROC curve{which}": curves.roc,
        f"Precision and recall{which}": curves.precision_recall,
    }
    if scored.rule.costs and scored.family.has_positive:
        wanted = {"Cost by threshold": curves.cost} | wanted
    wanted |= {"Calibration": curves.calibration, "Scores by class": curves.score_distributions}
    figures = [_drawn(title, partial(plot, classifier, scored)) for title, plot in wanted.items()]
    if has_boundary(classifier):
        figures.append(
            _drawn("Decision boundary", partial(boundary.decision_boundary, classifier, data))
        )
    return figures


class ModelFigures(NamedTuple):
    drivers: list[Drawn]  # the largest coefficients, and each curve or interaction
    details: list[Drawn]  # the effects of plain columns, and how the model was trained
    undrawn: list[str]  # the curves and interactions that there was no room for


def model_figures(classifier: Classifier, data: LabelledData) -> ModelFigures:
    terms, columns = drawable_terms(classifier), {*classifier.encoder.wanted()}
    shaped = [name for name in terms if name not in columns]
    # A straight line with no interval says no more than its coefficient.
    plain = [name for name in terms if name in columns and classifier.covariances]
    drivers: dict[str, partial[Axes]] = {}
    details: dict[str, partial[Axes]] = {}
    if not classifier.encoder.bases().all():
        drivers["Largest coefficients"] = partial(weights.coefficients, classifier)
    rows = rug_rows(classifier, data) if shaped or plain else None
    for name in [*shaped, *plain][:_MOST_EFFECTS]:
        place = drivers if name in shaped else details
        place[f"Effect of {name}"] = partial(weights.effect_over, rows, classifier, name)
    details |= _training_plots(classifier)
    return ModelFigures(_each_drawn(drivers), _each_drawn(details), shaped[_MOST_EFFECTS:])


def _training_plots(classifier: Classifier) -> dict[str, partial[Axes]]:
    wanted = {}
    if classifier.path:
        wanted["Choice of penalty"] = partial(training.penalty_path, classifier)
    if (
        classifier.path_coefficients
        and len(classifier.path_coefficients.places)
        and not classifier.encoder.bases().all()
    ):
        wanted["Coefficients by penalty"] = partial(weights.coefficient_path, classifier)
    reached_optimum = classifier.settings.get("solver") == "auto" and classifier.best_epoch is None
    if classifier.history and not reached_optimum:  # where the way there says nothing of the model
        wanted["Learning curves"] = partial(training.learning_curves, classifier)
    return wanted


def _each_drawn(plots: dict[str, partial[Axes]]) -> list[Drawn]:
    return [_drawn(title, draw) for title, draw in plots.items()]


def _drawn(title: str, draw: Callable[..., Axes]) -> Drawn:
    output = io.StringIO()
    no_metadata = dict.fromkeys(("Creator", "Date", "Format", "Type"))
    # Text stays text, so the browser's fonts draw any script that matplotlib's lack.
    no_font = "Glyph .* missing|Matplotlib currently does not support"
    with matplotlib.rc_context(_STYLE), ignoring(no_font):
        figure = Figure(_FIGURE_INCHES)
        ax = draw(ax=figure.subplots())
        TightLayoutEngine(pad=_MARGIN).execute(figure)  # as the figure's own, it would draw twice
        figure.savefig(output, format="svg", metadata=no_metadata)
    text = output.getvalue()
    svg = Markup(text[text.index("<svg") :])  # matplotlib has escaped the text within
    width, height = ax.get_position().size * figure.get_size_inches() * _POINTS_PER_INCH
    (left, right), (bottom, top) = ax.get_xlim(), ax.get_ylim()
    return Drawn(title, svg, [width / (right - left), height / (bottom - top)])
