"""Tables for the terminal. Markup is off and control characters are spelt out: text stays text."""

from collections.abc import Iterable, Sequence
from typing import Any

import polars as pl
from rich import box
from rich.console import Console
from rich.table import Table

from torchlogit.classifier.classifier import Classifier
from torchlogit.errors import printable
from torchlogit.features.protocol import Encoder
from torchlogit.metrics.evaluation import Scored
from torchlogit.report import wording

_MOST_ROWS = 200  # of any table; more would scroll everything else away
_MOST_PLAIN_COLUMNS = 12  # more plain numeric columns than this share one line,
_NAMED_COLUMNS = 3  # which names only the first few
_MOST_MATRIX_CLASSES = 12  # a confusion matrix of more is wider than a terminal

# Characters of a user's text that are shown in each place.
_NAME_WIDTH = 30
_CELL_WIDTH = 120
_LINE_WIDTH = 1000


def line(text: str) -> None:
    print("\n".join(printable(part, _LINE_WIDTH) for part in text.split("\n")))


def columns(encoder: Encoder) -> None:
    rows = encoder.describe()
    plain = [name for name, kind, detail in rows if kind == "number" and not detail]
    if len(plain) > _MOST_PLAIN_COLUMNS:
        names = ", ".join(printable(name, _NAME_WIDTH) for name in plain[:_NAMED_COLUMNS])
        rows = [row for row in rows if row[1:] != ("number", "")]
        rows.insert(0, (f"{len(plain):,} columns", "number", f"{names}, ..."))
    _table(["column", "read as", ""], rows, left=3, stderr=True)


def results(values: dict[str, Any], scored: Scored) -> None:
    line(wording.headline(values))
    for note in wording.label_notes(scored):
        line(note)
    _table(*wording.metric_table(values), left=1)
    if len(scored.classes) <= _MOST_MATRIX_CLASSES or scored.kind == "multilabel":
        heading, *rows = scored.confusion.grid()
        _table(heading, rows, left=1)
    else:
        _table(["actual", "predicted", "rows"], wording.worst_confusions(scored), left=2)


def summary(classifier: Classifier, table: pl.DataFrame, errors: str | None, level: float) -> None:
    for note in wording.coefficient_notes(classifier, errors, level):
        line(note)
    if not classifier.standard_errors and len(table) > _MOST_ROWS:
        table = table.sort(pl.col("coef").abs(), descending=True)
    heading, rows, texts = wording.coefficient_table(classifier, table)
    _table(heading, rows, left=texts)
    if classifier.covariances and len(tests := classifier.anova(errors)) < len(table) - 1:
        _table(tests.columns, [[*map(wording.cell, row)] for row in tests.iter_rows()], left=1)
    if classifier.statistics:
        _table(["statistic", "value"], wording.statistics(classifier), left=1)


def _table(
    heading: Sequence[str], rows: Iterable[Sequence[object]], *, left: int, stderr: bool = False
) -> None:
    """The first `left` columns hold text, and the rest numbers."""
    rows = list(rows)
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for place, name in enumerate(heading):
        table.add_column(name, justify="left" if place < left else "right", overflow="fold")
    for row in rows[:_MOST_ROWS]:
        table.add_row(*(printable(cell, _CELL_WIDTH) for cell in row))
    console = Console(stderr=stderr, markup=False, emoji=False, highlight=False)
    if not console.is_terminal:  # a log has no right margin
        console.width = _LINE_WIDTH
    console.print()
    console.print(table)
    if len(rows) > _MOST_ROWS:
        console.print(f"... and {len(rows) - _MOST_ROWS:,} more")
    if stderr:
        console.print()
