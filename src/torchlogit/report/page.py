"""One self-contained HTML page."""

import io
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jinja2
import matplotlib
import torch
from markupsafe import Markup
from matplotlib.figure import Figure

from torchlogit import plots
from torchlogit.classifier.classifier import Classifier
from torchlogit.classifier.evaluation import Scored
from torchlogit.data.labelled import LabelledData
from torchlogit.errors import LeakWarning, printable
from torchlogit.metrics.ranking import by_class
from torchlogit.report import wording
from torchlogit.runtime import files

_MOST_ROWS = 200
_STYLE: dict[Any, Any] = {
    "svg.fonttype": "none",
    "svg.hashsalt": "torchlogit",
    "font.size": 9,
    "text.usetex": False,
}


def write_report(classifier: Classifier, data: Any, y: Any = None, *, path: files.PathLike) -> None:
    """Score `classifier` on labelled data, and write the report to `path`."""
    data = classifier.labelled(data, y)
    scored = classifier.scored(data)
    files.write(path, render(classifier, data, scored, scored.results()))


def render(
    classifier: Classifier,
    data: LabelledData,
    scored: Scored,
    results: dict[str, Any],
    notes: Sequence[Warning] = (),
) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("torchlogit.report", ""), autoescape=True
    )
    environment.filters |= {"printable": printable, "number": wording.number}
    binary, each = scored.kind == "binary", {k: v.tolist() for k, v in scored.per_class.items()}
    order = range(len(each["f1"]))
    order = order if len(order) <= 20 else scored.per_class["f1"].nan_to_num(-1).argsort().tolist()  # type: ignore[assignment]
    leaks = [str(note) for note in notes if isinstance(note, LeakWarning)]
    return environment.get_template("report.html").render(
        classifier=classifier,
        source=data.name.replace("\\", "/").rpartition("/")[2],
        headline=wording.headline(results),
        alarms=leaks + wording.alarms(scored, results),
        notes=[str(note) for note in notes if not isinstance(note, LeakWarning)][:_MOST_ROWS],
        results=results,
        metrics=wording.metric_table(results),
        names=wording.NAMES,
        figures=[(title, _svg(draw)) for title, draw in _figures(classifier, data, scored)],
        slider=_slider(scored) if binary else None,
        per_class=[]
        if binary
        else [
            {"label": scored.classes[at]} | {k: v[at] for k, v in each.items()}
            for at in order[:_MOST_ROWS]
        ],
        confusions=wording.worst_confusions(scored)
        if len(scored.classes) > 15 and scored.kind != "multilabel"
        else [],
        columns=classifier.encoder.describe(),
        most=_MOST_ROWS,
    )


def _figures(
    classifier: Classifier, data: LabelledData, scored: Scored
) -> list[tuple[str, Callable[..., Any]]]:
    hardest = ", the 10 hardest classes" if len(scored.classes) > 10 else ""
    figures: list[tuple[str, Callable[..., Any], tuple[Any, ...], Any]] = [
        ("Learning curves", plots.learning_curves, (), True),
        ("Choice of penalty", plots.penalty_path, (), classifier.path),
        ("Confusion matrix", plots.confusion, (scored,), scored.kind != "binary"),
        (f"ROC curve{hardest}", plots.roc, (scored,), True),
        (f"Precision and recall{hardest}", plots.precision_recall, (scored,), True),
        ("Calibration", plots.calibration, (scored,), True),
        ("Scores by class", plots.score_distributions, (scored,), True),
        ("Largest coefficients", plots.coefficients, (), True),
        ("Decision boundary", plots.decision_boundary, (data,), plots.has_boundary(classifier)),
    ]
    return [
        (title, partial(plot, classifier, *rows)) for title, plot, rows, shown in figures if shown
    ]


def _svg(draw: Callable[..., Any]) -> Markup:
    # Text stays text, so the browser's fonts draw any script that matplotlib's lack.
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        figure, output = Figure((5.2, 3.7), layout="constrained"), io.StringIO()
        draw(ax=figure.subplots())
        figure.savefig(
            output, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type"))
        )
    text = output.getvalue()
    return Markup(text[text.index("<svg") :])  # matplotlib has escaped the text within


def _slider(scored: Scored) -> dict[str, Any]:
    """Exact counts at every two-hundredth of probability, and at the model's own threshold."""
    own, matrix = scored.rule.thresholds[0], scored.confusion
    fine = [step / 10_000 for step in range(1, 50)] if own < 0.05 else []
    stops = sorted({own, *fine, *(step / 200 for step in range(201))})
    classes = by_class(scored.probabilities, scored.targets.bool(), scored.weights)
    levels = torch.tensor(stops, dtype=torch.float64)
    tn, fn = (each.below(levels, or_equal=True).tolist() for each in classes)
    tn[stops.index(own)], fn[stops.index(own)] = matrix.tn, matrix.fn
    totals = {"negatives": classes[0].total, "positives": classes[1].total}
    cells = {name: f"{getattr(matrix, name):,.10g}" for name in ("tn", "fp", "fn", "tp")}
    return {"stops": stops, "own": stops.index(own), "tn": tn, "fn": fn, "cells": cells, **totals}
