"""Predictions as CSV: one row for each input row, in order."""

from collections.abc import Iterator, Sequence
from typing import Any, BinaryIO

import polars as pl
from torch import Tensor

from torchlogit.classifier.classifier import Classifier
from torchlogit.errors import ConfigError, listing
from torchlogit.features.spelling import as_text
from torchlogit.sources.table import Table

_FORMULA = r"^(\s*[=+\-@]|[\t\r])"
_NUMBER = r"^\s*[+-]([0-9]+[.,]?[0-9]*|[.,][0-9]+)([eE][+-]?[0-9]+)?\s*$"


def write_predictions(
    classifier: Classifier, source: Any, file: BinaryIO, keep: Sequence[str] = ()
) -> None:
    """`keep` names input columns to carry through, such as an id."""
    if keep and not isinstance(source, Table):
        raise ConfigError(f"--keep names table columns, but {source.name} is a matrix.")
    keep = source.find(keep, "named in --keep") if keep else []
    labels = [str(label) for label in classifier.classes]
    decisions = labels if classifier.structure.kind == "multilabel" else []
    header = [*keep, "prediction", *decisions, *(f"p_{label}" for label in labels)]
    if clashes := sorted({name for name in keep if header.count(name) > 1}):
        raise ConfigError(f"--keep {listing(clashes)} would appear twice in the output.")

    blocks = iter(source.blocks() if keep else ())
    kept = pl.DataFrame(schema={str(place): pl.String for place in range(len(keep))})
    heading: pl.DataFrame | None = pl.DataFrame([_inert(pl.Series(header)).to_list()], orient="row")
    for logits in classifier.logit_chunks(source):
        while keep and kept.height < len(logits):
            block = next(blocks)
            kept = pl.concat(
                [
                    kept,
                    pl.DataFrame({str(at): as_text(block, name) for at, name in enumerate(keep)}),
                ]
            )
        columns = [*map(_inert, kept.head(len(logits))), *_scores(classifier, logits, labels)]
        kept = kept.slice(len(logits))
        rows = pl.DataFrame({str(place): column for place, column in enumerate(columns)})
        _write(file, heading, rows)  # the heading waits until the input has proved readable
        heading = None
    _write(file, heading)


def write_table(table: pl.DataFrame, file: BinaryIO) -> None:
    columns = [_inert(cells) if cells.dtype == pl.String else cells for cells in table]
    file.write(pl.DataFrame(dict(zip(table.columns, columns, strict=True))).write_csv().encode())


def _scores(classifier: Classifier, logits: Tensor, labels: list[str]) -> Iterator[pl.Series]:
    decisions = classifier.rule.decide(logits).cpu().numpy()
    if decisions.ndim == 1:
        yield _inert(pl.Series(labels)).gather(decisions)
    else:
        chosen = [
            [label for label, yes in zip(labels, row, strict=True) if yes] for row in decisions
        ]
        yield _inert(pl.Series(["|".join(row) for row in chosen], dtype=pl.String))
        yield from map(pl.Series, decisions.T)
    yield from map(pl.Series, classifier.structure.probabilities(logits).cpu().numpy().T)


def _inert(cells: pl.Series) -> pl.Series:
    """A leading apostrophe stops a spreadsheet from running a cell as a formula."""
    runs = cells.str.contains(_FORMULA) & ~cells.str.contains(_NUMBER)
    cells = ("'" + cells).zip_with(runs.fill_null(False), cells)
    return cells.str.replace_all(
        r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f]", "\ufffd"
    )  # for terminals


def _write(file: BinaryIO, *frames: pl.DataFrame | None) -> None:
    for frame in frames:
        if frame is not None:
            file.write(frame.write_csv(include_header=False).encode())
