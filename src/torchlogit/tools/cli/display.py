"""What the commands print about a model and its scores."""

from typing import Any

import polars as pl

from torchlogit.data.features.protocol import Encoder
from torchlogit.errors import printable
from torchlogit.results.classifier.classifier import Classifier
from torchlogit.results.metrics.evaluation import Scored
from torchlogit.tools.cli.tables import MOST_ROWS, line, show, show_frame
from torchlogit.tools.report import model_wording, wording
from torchlogit.tools.report.alarms import missed_classes

_MOST_PLAIN_COLUMNS = 12  # more plain numeric columns than this share one line,
_NAMED_COLUMNS = 3  # which names only the first few
_MOST_MATRIX_CLASSES = 12  # a confusion matrix of more is wider than a terminal

_NAME_WIDTH = 30  # characters


def columns(encoder: Encoder) -> None:
    rows = encoder.describe()
    plain = [name for name, kind, detail in rows if kind == "number" and not detail]
    if len(plain) > _MOST_PLAIN_COLUMNS:
        names = ", ".join(printable(name, _NAME_WIDTH) for name in plain[:_NAMED_COLUMNS])
        rows = [row for row in rows if row[1:] != ("number", "")]
        rows.insert(0, (f"{len(plain):,} columns", "number", f"{names}, ..."))
    show(["column", "read as", ""], rows, left=3, stderr=True)


def results(values: dict[str, Any], scored: Scored) -> None:
    line(wording.headline(values))
    if goal := wording.goal(values):
        line(goal)
    for note in [*missed_classes(scored), *wording.label_notes(scored)]:
        line(note)
    show(*wording.metric_table(values), left=1)
    if len(scored.classes) > _MOST_MATRIX_CLASSES and scored.family.exclusive:
        show(["actual", "predicted", "rows"], wording.worst_confusions(scored), left=2)
    elif not scored.family.in_sets:
        heading, *rows = scored.confusion.grid()
        show(heading, rows, left=1)
    if "groups" in values:
        show(*wording.subgroup_table(values), left=1)


def summary(classifier: Classifier, table: pl.DataFrame, errors: str | None, level: float) -> None:
    for note in model_wording.coefficient_notes(classifier, errors, level):
        line(note)
    if not classifier.standard_errors and len(table) > MOST_ROWS:
        table = table.sort(pl.col("coef").abs(), descending=True)
    heading, rows, texts = model_wording.coefficient_table(classifier, table)
    show(heading, rows, left=texts)
    if classifier.covariances and len(tests := classifier.anova(errors)) < len(table) - 1:
        show_frame(tests, left=1)
    if classifier.statistics:
        show(["statistic", "value"], model_wording.statistics(classifier, errors), left=1)
