"""One self-contained HTML page."""

import io
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jinja2
import matplotlib
import torch
from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from torchlogit import plots
from torchlogit.classifier.classifier import Classifier
from torchlogit.classifier.effects import drawable_terms
from torchlogit.classifier.thresholds import Threshold
from torchlogit.data.labelled import LabelledData
from torchlogit.errors import LeakWarning, printable
from torchlogit.metrics.decisions import amount
from torchlogit.metrics.evaluation import Scored
from torchlogit.metrics.ranking import by_class
from torchlogit.plots.boundary import at_threshold, has_boundary
from torchlogit.plots.cells import MOST_NUMBERED
from torchlogit.plots.style import MOST_CURVES
from torchlogit.report import wording
from torchlogit.report.alarms import alarms
from torchlogit.runtime import files
from torchlogit.runtime.process import ignoring
from torchlogit.sources.overlap import refuse_overlap

_MOST_ROWS = 200  # of any table, so that the page stays small
_MOST_UNSORTED = 20  # with more classes than can be read through, the weakest come first
_MOST_EFFECTS = 8  # each takes a tenth of a second to draw
_FIGURE_INCHES = (5.2, 3.7)  # two fit side by side
_SLIDER_STEPS = 200  # about one for every other pixel
_FINE_STEPS = 10_000  # within the first of those steps, for a rare class
_LOW_THRESHOLD = 0.05  # below this, a threshold calls for the fine steps
_STYLE: dict[Any, Any] = {
    "svg.fonttype": "none",
    "svg.hashsalt": "torchlogit",
    "font.size": 9,
    "text.usetex": False,
}


def write_report(
    classifier: Classifier,
    data: Any,
    y: Any = None,
    *,
    path: files.PathLike,
    threshold: Threshold | None = None,
    **how: Any,
) -> None:
    """Score `classifier` on labelled data, and write the report to `path`.

    `threshold` and `how`, such as `sample_weight`, are those of `Classifier.evaluate`.
    """
    refuse_overlap([path], [data, y])
    classifier = at_threshold(classifier, threshold)
    data = classifier.labelled(data, y, **how)
    scored = classifier.scored(data)
    files.write(path, render(classifier, data, scored, scored.results()))


def render(
    classifier: Classifier,
    data: LabelledData,
    scored: Scored,
    results: dict[str, Any],
    notes: Sequence[Warning] = (),
) -> str:
    loader = jinja2.PackageLoader("torchlogit.report", "")
    environment = jinja2.Environment(loader=loader, autoescape=True)
    environment.filters |= {"printable": printable, "number": wording.number, "amount": amount}
    binary = scored.kind == "binary"
    unnumbered = len(scored.classes) > MOST_NUMBERED and scored.kind != "multilabel"
    leaks = [str(note) for note in notes if isinstance(note, LeakWarning)]
    other_notes = [str(note) for note in notes if not isinstance(note, LeakWarning)]
    figures = _figures(classifier, data, scored)
    return environment.get_template("report.html").render(
        classifier=classifier,
        source=data.name.replace("\\", "/").rpartition("/")[2],
        headline=wording.headline(results),
        label_notes=wording.label_notes(scored),
        alarms=leaks + alarms(scored, results, intercept=classifier.intercept),
        notes=other_notes[:_MOST_ROWS],
        results=results,
        metrics=wording.metric_table(results),
        names=wording.NAMES,
        figures=[(title, _svg(draw)) for title, draw in figures.items()],
        slider=_slider(scored) if binary else None,
        per_class=[] if binary else _class_rows(scored),
        weakest_first=len(scored.classes) > _MOST_UNSORTED,
        confusions=wording.worst_confusions(scored) if unnumbered else [],
        model=wording.model(classifier),
        effects=[
            (name, _svg(partial(plots.effect, classifier, name))) for name in _effects(classifier)
        ],
        odds=_odds_ratios(classifier),
        odds_notes=wording.coefficient_notes(classifier, None, 0.95),
        columns=classifier.encoder.describe(),
        most=_MOST_ROWS,
    )


def _effects(classifier: Classifier) -> list[str]:
    """The terms to draw. A straight line with no interval says no more than its coefficient."""
    plain = {*classifier.encoder.wanted()}
    return [
        name for name in drawable_terms(classifier) if classifier.covariances or name not in plain
    ][:_MOST_EFFECTS]


def _odds_ratios(classifier: Classifier) -> tuple[list[str], list[list[str]], int] | None:
    if not classifier.standard_errors:
        return None
    return wording.coefficient_table(classifier, classifier.summary().head(_MOST_ROWS))


def _class_rows(scored: Scored) -> list[dict[str, object]]:
    places = list(range(len(scored.classes)))
    if len(places) > _MOST_UNSORTED:
        places = scored.class_values("f1").nan_to_num(-1).argsort().tolist()
    rows = []
    for place in places[:_MOST_ROWS]:
        values = {name: float(each[place]) for name, each in scored.per_class.items()}
        rows.append({"label": scored.classes[place], **values})
    return rows


def _figures(
    classifier: Classifier, data: LabelledData, scored: Scored
) -> dict[str, Callable[..., Axes]]:
    """The plots that apply, by title. Each lacks only its `ax`."""
    which = ""
    if len(scored.classes) > MOST_CURVES:
        which = f", the {MOST_CURVES} hardest classes"
    figures: dict[str, Callable[..., Axes]] = {}
    if classifier.history:
        figures["Learning curves"] = partial(plots.learning_curves, classifier)
    if classifier.path:
        figures["Choice of penalty"] = partial(plots.penalty_path, classifier)
    if scored.kind != "binary":  # the slider has its own
        figures["Confusion matrix"] = partial(plots.confusion, classifier, scored)
    figures[f"ROC curve{which}"] = partial(plots.roc, classifier, scored)
    figures[f"Precision and recall{which}"] = partial(plots.precision_recall, classifier, scored)
    figures["Calibration"] = partial(plots.calibration, classifier, scored)
    figures["Scores by class"] = partial(plots.score_distributions, classifier, scored)
    figures["Largest coefficients"] = partial(plots.coefficients, classifier)
    if has_boundary(classifier):
        figures["Decision boundary"] = partial(plots.decision_boundary, classifier, data)
    return figures


def _svg(draw: Callable[..., Axes]) -> Markup:
    output = io.StringIO()
    no_metadata = dict.fromkeys(("Creator", "Date", "Format", "Type"))
    # Text stays text, so the browser's fonts draw any script that matplotlib's lack.
    no_font = "Glyph .* missing|Matplotlib currently does not support"
    with matplotlib.rc_context(_STYLE), ignoring(no_font):
        figure = Figure(_FIGURE_INCHES, layout="constrained")
        draw(ax=figure.subplots())
        figure.savefig(output, format="svg", metadata=no_metadata)
    text = output.getvalue()
    return Markup(text[text.index("<svg") :])  # matplotlib has escaped the text within


def _slider(scored: Scored) -> dict[str, object]:
    """Exact counts at every stop of the slider, one of which is the model's own threshold."""
    threshold = scored.rule.thresholds[0]
    stops = _stops(threshold)
    own = stops.index(threshold)
    negatives, positives = by_class(scored.probabilities, scored.outcomes)
    levels = torch.tensor(stops, dtype=torch.float64)
    tn = negatives.below(levels, or_equal=True).tolist()
    fn = positives.below(levels, or_equal=True).tolist()
    # The rule decides by the logit where a probability may have rounded to the threshold.
    tn[own] = scored.confusion.tn
    fn[own] = scored.confusion.fn
    return {
        "stops": stops,
        "own": own,
        "tn": tn,
        "fn": fn,
        "negatives": negatives.total,
        "positives": positives.total,
    }


def _stops(threshold: float) -> list[float]:
    stops = {step / _SLIDER_STEPS for step in range(_SLIDER_STEPS + 1)}
    if threshold < _LOW_THRESHOLD:
        stops |= {step / _FINE_STEPS for step in range(_FINE_STEPS // _SLIDER_STEPS)}
    return sorted(stops | {threshold})
