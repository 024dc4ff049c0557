"""Predictions as CSV: one row for each input row, in order."""

import itertools
from collections.abc import Iterable, Sequence
from typing import BinaryIO

import numpy as np
import polars as pl
from torch import Tensor

from torchlogit.data.columns.parsing.stacking import as_text
from torchlogit.data.sources.arrays import Array
from torchlogit.data.sources.protocol import Source
from torchlogit.data.sources.table import Table
from torchlogit.errors import ConfigError, listing, muted
from torchlogit.results.classifier.classifier import Classifier
from torchlogit.tools.cli.tables import inert


def write_predictions(
    classifier: Classifier,
    source: Array | Table,
    file: BinaryIO,
    keep: Sequence[str] = (),
    offset: str | None = None,
    reasons: int = 0,
    *,
    choice: str | None = None,
) -> None:
    """`keep` names input columns to carry through, such as an id."""
    kept_names, kept = _kept_columns(source, keep)
    why = _InStep(classifier.reason_chunks(source, reasons, offset) if reasons else ())
    labels = [str(label) for label in classifier.classes]
    header = _header(kept_names, labels, reasons, classifier)
    started = False
    for logits, decisions in _decided(classifier, source, offset, choice):
        columns = [
            *kept.take(len(logits)),
            *_scores(classifier, logits, decisions.cpu().numpy(), labels),
            *why.take(len(logits)),
        ]
        if not started:  # the header waits until the input has proved readable
            _write(header, file)
            started = True
        _write(_frame_of(columns), file)
    if not started:
        _write(header, file)


def _decided(
    classifier: Classifier, source: Array | Table, offset: str | None, choice: str | None
) -> Iterable[tuple[Tensor, Tensor]]:
    """Return logits and their decisions in chunks. Sets come in one, as rows lie anywhere."""
    if classifier.family.in_sets or choice:
        return [classifier.decided(source, offset, choice)]
    return ((z, classifier.rule.decide(z)) for z in classifier.logit_chunks(source, offset))


class _InStep:
    """Columns of text, handed out in step with the logits, whose chunks are of other lengths."""

    def __init__(self, frames: Iterable[pl.DataFrame]) -> None:
        self._frames = iter(frames)
        self._waiting = pl.DataFrame()

    def take(self, rows: int) -> list[pl.Series]:
        """The next rows of each column; none if there are no frames."""
        with muted():  # scoring says what there is to say of these rows
            while self._waiting.height < rows and (frame := next(self._frames, None)) is not None:
                self._waiting = pl.concat([self._waiting, frame], how="diagonal")
        taken = self._waiting.head(rows)
        self._waiting = self._waiting.slice(rows)
        return [inert(cells) for cells in taken]


def _kept_columns(source: Source, names: Sequence[str]) -> tuple[list[str], _InStep]:
    if not names:
        return [], _InStep(())
    if not isinstance(source, Table):
        raise ConfigError(f"--keep names table columns, but {source.name} is a matrix.")
    found = source.find(names, "named in --keep")
    frames = (_frame_of([as_text(block, name) for name in found]) for block in source.blocks())
    return found, _InStep(frames)


def _header(
    kept: list[str], labels: list[str], reasons: int, classifier: Classifier
) -> pl.DataFrame:
    """As a row, because labels need not make distinct column names."""
    names = [*kept, "prediction"]
    if not classifier.family.exclusive:
        names += labels
    names += [f"p_{label}" for label in labels]
    names += [] if classifier.set_threshold is None else ["set"]
    names += [f"reason_{number + 1}" for number in range(reasons)]
    if clashes := sorted({name for name in kept if names.count(name) > 1}):
        raise ConfigError(f"--keep {listing(clashes)} would appear twice in the output.")
    return pl.DataFrame([inert(pl.Series(names)).to_list()], orient="row")


def _scores(
    classifier: Classifier, logits: Tensor, decisions: np.ndarray, labels: list[str]
) -> list[pl.Series]:
    """The prediction, each label's decision if there are several, the probabilities and any set."""
    if decisions.ndim == 1:
        columns = [inert(pl.Series(labels)).gather(decisions)]
    else:
        columns = [_joined(labels, decisions), *map(pl.Series, decisions.T)]
    probabilities = classifier.family.probabilities(logits).cpu().numpy()
    columns += map(pl.Series, probabilities.T)
    if classifier.set_threshold is not None:
        columns.append(_joined(labels, probabilities >= classifier.set_threshold))
    return columns


def _joined(labels: list[str], marks: np.ndarray) -> pl.Series:
    texts = ["|".join(itertools.compress(labels, row)) for row in marks.tolist()]
    return inert(pl.Series(texts, dtype=pl.String))


def _frame_of(columns: Sequence[pl.Series]) -> pl.DataFrame:
    """Named by position, as the names are never written."""
    return pl.DataFrame({str(at): column for at, column in enumerate(columns)})


def _write(rows: pl.DataFrame, file: BinaryIO) -> None:
    file.write(rows.write_csv(include_header=False).encode())
