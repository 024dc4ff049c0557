"""Reading the table columns that are not features: labels, weights, offsets and groups."""

import re
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import polars as pl

from torchlogit.data.columns.field import Field
from torchlogit.data.columns.parsing.dates import as_moments
from torchlogit.data.columns.parsing.numbers import number_readings
from torchlogit.data.columns.parsing.parser import Parser
from torchlogit.data.columns.parsing.stacking import as_text, present
from torchlogit.data.columns.profile import own_forms
from torchlogit.data.features import schema
from torchlogit.data.labels import label_columns, label_lists, labels
from torchlogit.data.labels.coded import Coded
from torchlogit.data.labels.label_columns import LabelColumn, LabelRules
from torchlogit.data.labels.outcomes import are_probabilities, in_unit_range
from torchlogit.data.labels.vectors import NUMERIC_ROLES
from torchlogit.data.sources.cells import is_missing_mark, key
from torchlogit.data.sources.table import Block, Table, distinct
from torchlogit.errors import DataError, quote
from torchlogit.options.groups import Options
from torchlogit.options.keywords import Label

_MANY_VALUES = 256  # a block with more different probabilities keeps them as numbers, to stay small
_FRACTION_MARK = re.compile(r"[.,]\d|\d\s*%|\d[eE]-")


def read_roles(
    table: Table, target: list[str], named: dict[str, str], rules: LabelRules
) -> tuple[dict[Label, LabelColumn], dict[str, Coded | np.ndarray]]:
    """In one pass: the labels by column, and the values for each role in `named`."""
    parser = Parser(table, partial(own_forms, table, [*target, *named.values()]))
    times = _time_field(table, named["split_by"]) if "split_by" in named else None

    def extract(block: Block) -> list[Any]:
        found: list[Any] = [_block_role(parser, block, *pair, times) for pair in named.items()]
        if len(target) == 1 and _holds_lists(block, target[0]):
            return [label_lists.as_lists(block.cells(target[0]), _where(table, target[0])), *found]
        return [_block_labels(table, parser, block, column, rules) for column in target] + found

    blocks = table.collect(extract)
    parts = [[block[at] for block in blocks] for at in range(len(target) + len(named))]
    columns: dict[Label, LabelColumn] = {}
    for column, pieces in zip(target, parts[: len(target)], strict=True):
        if not any(isinstance(piece, pl.Series) for piece in pieces):
            columns[column] = _joined_labels(table, column, pieces, rules)
        elif all(isinstance(piece, pl.Series) for piece in pieces):
            columns = label_lists.of_column(pieces, rules, _where(table, column))
        else:
            raise DataError(f"{_where(table, column)} holds lists in some rows only.")
    values = {
        role: _joined_role(table, role, pieces)
        for role, pieces in zip(named, parts[len(target) :], strict=True)
    }
    return columns, values


def _block_labels(
    table: Table, parser: Parser, block: Block, column: str, rules: LabelRules
) -> LabelColumn:
    if rules.counts:
        return label_columns.without_marks(_numbers(parser, block, column))
    coded = _coded(block, column)
    if len(coded.values) > _MANY_VALUES and rules.allow_probabilities and not rules.relabel:
        numbers = _unit_numbers(table, coded)
        if numbers is not None:
            return numbers
    labels.check_distinct(len(coded.values), _where(table, column))
    return coded


def _joined_labels(
    table: Table, column: str, parts: Sequence[LabelColumn], rules: LabelRules
) -> LabelColumn:
    if any(isinstance(part, np.ndarray) for part in parts):
        tried = [_unit_numbers(table, p) if isinstance(p, Coded) else p for p in parts]
        numbers = [part for part in tried if part is not None]
        if len(numbers) == len(parts):
            return np.concatenate(numbers)

    coded = Coded.joined(p if isinstance(p, Coded) else Coded.of(p) for p in parts)
    coded = rules.renamed(coded)
    texts = (value for value in coded.values if isinstance(value, str))
    if rules.allow_probabilities and any(map(_FRACTION_MARK.search, texts)):
        spelt = _unit_numbers(table, coded.as_text())
        if spelt is not None and are_probabilities(spelt):
            return spelt
    return label_columns.of_values(coded, rules, _where(table, column), typed=table.typed)


def _unit_numbers(table: Table, column: Coded) -> np.ndarray | None:
    """Each row's label as a number, if all lie between 0 and 1 in some spelling."""
    typed = label_columns.distinct_numbers(column)
    if typed is not None:
        candidates = [typed]
    elif table.typed:  # where text is text
        return None
    else:
        text = present(pl.Series(column.values, dtype=pl.String))
        readings = number_readings(text)
        marks = {".": readings["point"], ",": readings["comma"]}
        spellings = [each for mark, each in marks.items() if table.read.decimal in (None, mark)]
        candidates = [each.to_numpy() for each in spellings if each.count() == text.count()]
    for values in candidates:
        if in_unit_range(values):
            return label_columns.without_marks(values)[column.codes]
    return None


def _time_field(table: Table, column: str) -> Field:
    (field,) = schema.infer(table, Options(features=[column]), [])
    if field.kind not in ("number", "date"):
        raise DataError(f"{_where(table, column)}: split_by needs dates or numbers.")
    return field


def _block_role(
    parser: Parser, block: Block, role: str, column: str, times: Field | None
) -> Coded | np.ndarray:
    if role == "split_by" and times and times.kind == "date":
        return as_moments(parser.days(block, column, times))
    if role not in NUMERIC_ROLES:
        return _coded(block, column)
    return _numbers(parser, block, column)


def _joined_role(
    table: Table, role: str, parts: Sequence[Coded | np.ndarray]
) -> Coded | np.ndarray:
    if role in NUMERIC_ROLES:
        return np.concatenate([p for p in parts if isinstance(p, np.ndarray)] or [np.zeros(0)])
    coded = Coded.joined(part for part in parts if isinstance(part, Coded))
    if set(map(type, coded.values)) == {int}:  # which have one spelling
        return coded
    keys = [key(value, table.read.case_sensitive) for value in coded.values]
    spellings: dict[str | None, object] = {}  # the first of each
    for each, value in zip(keys, coded.values, strict=True):
        missing = each is None or (is_missing_mark(each) and not table.typed)
        spelt = value.strip() if isinstance(value, str) else value
        spellings.setdefault(each, None if missing else spelt)
    return coded.recoded([spellings[each] for each in keys])


def _coded(block: Block, column: str) -> Coded:
    cells = block.cells(column)
    if isinstance(cells.dtype, pl.Decimal) and cells.dtype.scale:
        cells = cells.cast(pl.Float64)
    typed = cells.dtype.is_integer() or cells.dtype.is_float() or cells.dtype == pl.Boolean
    return Coded.joined([Coded(*distinct(cells if typed else as_text(block, column)))])


def _numbers(parser: Parser, block: Block, column: str) -> np.ndarray:
    """With NaN for a missing cell."""
    return parser.numbers(block, {column: Field(column, "number")})[column].astype(np.float64)


def _holds_lists(block: Block, column: str) -> bool:
    return isinstance(block.cells(column).dtype, pl.List | pl.Array)


def _where(table: Table, column: str) -> str:
    return f"{table.name}, column {quote(column)}"
