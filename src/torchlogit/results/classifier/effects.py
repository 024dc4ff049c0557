"""The effect of a term on the logits, over the values that its columns had in training."""

from itertools import islice, product
from typing import NamedTuple

import numpy as np
import polars as pl
import torch
from polars import selectors
from torch import Tensor

from torchlogit.data.features.design import term_key
from torchlogit.data.features.table_encoder import TableEncoder
from torchlogit.data.features.terms.curve import underlying
from torchlogit.data.features.terms.number import Number
from torchlogit.data.features.variations import cells_of, features_of, is_varied, levels_of
from torchlogit.data.labels.labelled import LabelledData
from torchlogit.data.sources.table import Block, Table
from torchlogit.errors import ConfigError, quote, suggest
from torchlogit.results.classifier.analysis import Analysis
from torchlogit.results.classifier.classifier import Classifier

_POINTS = 80  # along a number
_MOST_LEVELS = 20  # along an axis
_MOST_LINES = 10
_RUG_ROWS = 250  # more ticks would run together, and each adds to the size of a page


class Line(NamedTuple):
    name: str  # the values of the other columns, or the class
    effect: Tensor
    reach: Tensor | None  # of the 95% interval


class Effect(NamedTuple):
    """Against the average training row."""

    column: str
    along: list[str] | np.ndarray  # its levels or values
    lines: list[Line]


def drawable_terms(model: Classifier) -> list[str]:
    """Those of numbers and levels, the largest effect first. An interaction replaces its parts."""
    encoder = model.encoder
    if not isinstance(encoder, TableEncoder):
        return []
    sizes = ((model.weight * model.feature_deviations) ** 2).sum(0)
    by_columns: dict[frozenset[str], tuple[str, float]] = {}
    for term, span in zip(encoder.terms, encoder.slices, strict=True):
        if is_varied(term):
            name, size = by_columns.get(frozenset(term.columns), (term.name, 0.0))
            by_columns[frozenset(term.columns)] = name, size + float(sizes[span].sum())
    wider = [columns for columns in by_columns if len(columns) > 1]
    shown = [each for own, each in by_columns.items() if not any(own < other for other in wider)]
    return [name for name, _ in sorted(shown, key=lambda each: -each[1])]


def effect_of(model: Classifier, name: str) -> Effect:
    """Of the term or column of that name, together with all that it interacts with."""
    encoder = model.encoder
    if not isinstance(encoder, TableEncoder):
        raise ConfigError("Effects are drawn for a table's terms, but this model has a matrix.")
    known = {column: [column] for column, (term, _) in encoder.watchers.items() if is_varied(term)}
    known |= {term.name: term.columns for term in encoder.terms if is_varied(term)}
    by_key = {term_key(each): columns for each, columns in known.items()}
    if term_key(name) not in by_key:
        raise ConfigError(f"There is no term {quote(name)} to draw. {suggest(name, known)}")
    named = sorted(by_key[term_key(name)], key=lambda c: levels_of(encoder, c) is not None)
    first, *others = columns = _with_partners(encoder, named)
    terms = [at for at, term in enumerate(encoder.terms) if {*term.columns} <= {*columns}]
    own = torch.isin(encoder.owners()[: encoder.width], torch.tensor(terms))
    levels = levels_of(encoder, first)
    along = _range(encoder, first) if levels is None else list(levels)[:_MOST_LEVELS]
    cells = along.tolist() if levels is None else [levels[level] for level in along]  # type: ignore[union-attr]
    lines = []
    for chosen in islice(product(*(_few(encoder, c) for c in others)), _MOST_LINES):
        values = [cells, *([cell] * len(cells) for _, cell in chosen)]
        frame = pl.DataFrame(
            [cells_of(*pair, encoder) for pair in zip(columns, values, strict=True)]
        )
        x = features_of(encoder, terms, Block(frame, 0, "the plot", range(len(cells)))).toarray()
        lines += _lines(
            model, torch.from_numpy(x) - model.feature_means * own, [n for n, _ in chosen]
        )
    return Effect(first, along, lines[:_MOST_LINES])


def rug_rows(model: Classifier, data: object) -> pl.DataFrame:
    """Return the numeric columns of some rows of a table, which are the same on every call."""
    if isinstance(data, LabelledData):  # whose source is prepared already
        table, active = data.source, data.mask
    else:
        table, active = model.encoder.prepare(model.open(data)), None
    if not isinstance(table, Table):
        return pl.DataFrame()
    if active is None:
        active = np.ones(sum(table.collect(lambda block: block.frame.height)), bool)
    rows, drawn = np.flatnonzero(active), np.zeros_like(active)
    drawn[np.random.default_rng(0).choice(rows, min(_RUG_ROWS, len(rows)), replace=False)] = True
    parts = [block.frame.select(selectors.float()) for _, block in table.located(drawn)]
    return pl.concat(parts, how="diagonal_relaxed") if parts else pl.DataFrame()


def _with_partners(encoder: TableEncoder, columns: list[str]) -> list[str]:
    """The first column, those that any of them interacts with, and then the others.

    An effect depends on the partners' values, so every line must name them.
    """
    found = list(columns)
    for column in found:  # which grows meanwhile
        for term in encoder.terms:
            if column in term.columns and is_varied(term):
                found += [each for each in term.columns if each not in found]
    return [columns[0], *found[len(columns) :], *columns[1:]]


def _lines(model: Classifier, x: Tensor, names: list[str]) -> list[Line]:
    """One for each output. A softmax's are measured against the mean of its classes."""
    outputs = len(model.weight)
    contrasts = model.family.centre(torch.eye(outputs, dtype=x.dtype))
    lines = []
    for label, contrast in zip(model.output_names[:_MOST_LINES], contrasts, strict=False):
        reach = None
        if model.covariances:
            analysis = Analysis.of(model, None)
            gradient = contrast[:, None] * x[:, None]
            reach = analysis.reach * analysis.estimates.errors(
                gradient, x.new_zeros(len(x), len(model.bias))
            )
            reach[analysis.lack_errors(x)] = torch.nan
        name = ", ".join(names if outputs == 1 else [str(label), *names])
        lines.append(Line(name, x @ (contrast @ model.weight), reach))
    return lines


def _number(encoder: TableEncoder, column: str) -> Number:
    number = underlying(encoder.watchers[column][0])
    assert isinstance(number, Number)
    return number


def _range(encoder: TableEncoder, column: str) -> np.ndarray:
    number = _number(encoder, column)
    if number.low is None or number.high is None:
        raise ConfigError("This model was saved before the ranges of columns were. Fit it again.")
    return np.linspace(number.low, number.high, _POINTS)


def _few(encoder: TableEncoder, column: str) -> list[tuple[str, object]]:
    """Some cells of a column, each with its name."""
    levels = levels_of(encoder, column)
    if levels is None:
        number = _number(encoder, column)
        cuts = number.cuts or [number.mean]  # its deciles: take the first, the middle and the last
        levels = {number.shown(cuts[at]): cuts[at] for at in (0, len(cuts) // 2, -1)}
    return [(f"{column}={name}", cell) for name, cell in levels.items()]
