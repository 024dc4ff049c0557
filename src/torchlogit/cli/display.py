"""Tables for the terminal. Markup is off and control characters are spelt out: text stays text."""

from collections.abc import Iterable, Sequence
from typing import Any

import polars as pl
from rich import box
from rich.console import Console
from rich.table import Table

from torchlogit.classifier.classifier import Classifier
from torchlogit.classifier.evaluation import Scored
from torchlogit.errors import printable, quote
from torchlogit.features.encoder import Encoder
from torchlogit.report import wording

_MOST_ROWS = 200


def line(text: str) -> None:
    print("\n".join(printable(part, 1000) for part in text.split("\n")))


def columns(encoder: Encoder) -> None:
    rows = encoder.describe()
    plain = [name for name, kind, detail in rows if kind == "number" and not detail]
    if len(plain) > 12:
        names = ", ".join(printable(name, 30) for name in plain[:3])
        rows = [row for row in rows if row[1:] != ("number", "")]
        rows.insert(0, (f"{len(plain):,} columns", "number", f"{names}, ..."))
    _table(["column", "read as", ""], rows, left=3, stderr=True)


def results(values: dict[str, Any], scored: Scored) -> None:
    line(wording.headline(values))
    _table(*wording.metric_table(values), left=1)
    if len(scored.classes) <= 12 or scored.kind == "multilabel":
        heading, *rows = scored.confusion.grid()
        _table(heading, rows, left=1)
    else:
        _table(["actual", "predicted", "rows"], wording.worst_confusions(scored), left=2)


def summary(classifier: Classifier, table: pl.DataFrame, errors: str | None, level: float) -> None:
    kind = classifier.structure.kind
    if kind in ("binary", "softmax"):
        subject = quote(classifier.positive) if kind == "binary" else "each class"
        line(f"Log-odds of {subject} against {quote(classifier.classes[0])}.")
    shown = ["class", "term", "coef", "se", "z", "p", "low", "high", "odds_ratio"]
    table = table.select(name for name in shown if name in table.columns and table[name].count())
    if classifier.standard_errors:
        errors = errors or ("cluster" if "cluster" in classifier.standard_errors else "classical")
        line(
            f"Standard errors: {errors}. Low and high bound the {100 * level:g}% interval of coef."
        )
    elif len(table) > _MOST_ROWS:
        table = table.sort(pl.col("coef").abs(), descending=True)
    rows = [[f"{v:.5g}" if isinstance(v, float) else v for v in row] for row in table.iter_rows()]
    _table(table.columns, rows, left=1 + ("class" in table.columns))
    if classifier.statistics:
        _table(["statistic", "value"], wording.statistics(classifier.statistics), left=1)


def _table(
    heading: Sequence[str], rows: Iterable[Sequence[Any]], *, left: int, stderr: bool = False
) -> None:
    rows = list(rows)
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for place, name in enumerate(heading):
        table.add_column(name, justify="left" if place < left else "right", overflow="fold")
    for row in rows[:_MOST_ROWS]:
        table.add_row(*(printable(cell, 120) for cell in row))
    console = Console(stderr=stderr, markup=False, emoji=False, highlight=False)
    console.width = console.width if console.is_terminal else 1000  # a log has no right margin
    console.print()
    console.print(table)
    if len(rows) > _MOST_ROWS:
        console.print(f"... and {len(rows) - _MOST_ROWS:,} more")
    if stderr:
        console.print()
