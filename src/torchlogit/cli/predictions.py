"""Predictions as CSV: one row for each input row, in order."""

import itertools
from collections.abc import Iterator, Sequence
from typing import BinaryIO

import polars as pl
from torch import Tensor

from torchlogit.classifier.classifier import Classifier
from torchlogit.errors import ConfigError, listing
from torchlogit.features.spelling.stacking import as_text
from torchlogit.sources.arrays import Array
from torchlogit.sources.protocol import Source
from torchlogit.sources.table import Table

_FORMULA = r"^(\s*[=+\-@]|[\t\r])"  # how a cell that a spreadsheet would run begins
_SIGNED_NUMBER = r"^\s*[+-]([0-9]+[.,]?[0-9]*|[.,][0-9]+)([eE][+-]?[0-9]+)?\s*$"
_CONTROL_CHARACTER = r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f]"  # which a terminal would obey


def write_predictions(
    classifier: Classifier,
    source: Array | Table,
    file: BinaryIO,
    keep: Sequence[str] = (),
    offset: str | None = None,
) -> None:
    """`keep` names input columns to carry through, such as an id."""
    kept = _KeptColumns(source, keep)
    labels = [str(label) for label in classifier.classes]
    header = _header(kept.names, labels, multilabel=classifier.structure.kind == "multilabel")
    started = False
    for logits in classifier.logit_chunks(source, offset):
        columns = [*kept.take(len(logits)), *_scores(classifier, logits, labels)]
        if not started:  # the header waits until the input has proved readable
            _write(header, file)
            started = True
        _write(_frame_of(columns), file)
    if not started:
        _write(header, file)


def write_table(table: pl.DataFrame, file: BinaryIO) -> None:
    columns = {}
    for cells in table:
        columns[cells.name] = _inert(cells) if cells.dtype == pl.String else cells
    file.write(pl.DataFrame(columns).write_csv().encode())


class _KeptColumns:
    """Input columns, handed out in step with the logits, whose chunks are not the blocks."""

    def __init__(self, source: Source, names: Sequence[str]) -> None:
        self.names: list[str] = []
        self._frames: Iterator[pl.DataFrame] = iter(())
        if names:
            if not isinstance(source, Table):
                raise ConfigError(f"--keep names table columns, but {source.name} is a matrix.")
            self.names = source.find(names, "named in --keep")
            self._frames = self._read(source)
        self._waiting = _frame_of([pl.Series(dtype=pl.String) for _ in self.names])

    def take(self, rows: int) -> list[pl.Series]:
        """The next rows of each column."""
        if not self.names:
            return []
        while self._waiting.height < rows:
            self._waiting = pl.concat([self._waiting, next(self._frames)])
        taken = self._waiting.head(rows)
        self._waiting = self._waiting.slice(rows)
        return [_inert(cells) for cells in taken]

    def _read(self, table: Table) -> Iterator[pl.DataFrame]:
        for block in table.blocks():
            yield _frame_of([as_text(block, name) for name in self.names])


def _header(kept: list[str], labels: list[str], *, multilabel: bool) -> pl.DataFrame:
    """As a row, because labels need not make distinct column names."""
    names = [*kept, "prediction"]
    if multilabel:
        names += labels
    names += [f"p_{label}" for label in labels]
    if clashes := sorted({name for name in kept if names.count(name) > 1}):
        raise ConfigError(f"--keep {listing(clashes)} would appear twice in the output.")
    return pl.DataFrame([_inert(pl.Series(names)).to_list()], orient="row")


def _scores(classifier: Classifier, logits: Tensor, labels: list[str]) -> list[pl.Series]:
    """The prediction, then each label's decision if there are several, then the probabilities."""
    decisions = classifier.rule.decide(logits).cpu().numpy()
    if decisions.ndim == 1:
        columns = [_inert(pl.Series(labels)).gather(decisions)]
    else:
        chosen = ["|".join(itertools.compress(labels, row)) for row in decisions]
        columns = [_inert(pl.Series(chosen, dtype=pl.String))]
        columns += [pl.Series(column) for column in decisions.T]
    probabilities = classifier.structure.probabilities(logits).cpu().numpy()
    return columns + [pl.Series(column) for column in probabilities.T]


def _inert(cells: pl.Series) -> pl.Series:
    """A leading apostrophe stops a spreadsheet from running a cell as a formula."""
    runs = cells.str.contains(_FORMULA) & ~cells.str.contains(_SIGNED_NUMBER)
    cells = ("'" + cells).zip_with(runs.fill_null(False), cells)
    return cells.str.replace_all(_CONTROL_CHARACTER, "\N{REPLACEMENT CHARACTER}")


def _frame_of(columns: Sequence[pl.Series]) -> pl.DataFrame:
    """Named by position, as the names are never written."""
    return pl.DataFrame({str(at): column for at, column in enumerate(columns)})


def _write(rows: pl.DataFrame, file: BinaryIO) -> None:
    file.write(rows.write_csv(include_header=False).encode())
