"""A list of labels for each row, as the columns of a multi-label target."""

import numpy as np
import polars as pl

from torchlogit.data.labels import label_columns, labels
from torchlogit.data.labels.coded import Coded
from torchlogit.data.labels.label_columns import LabelColumn, LabelRules, Listed
from torchlogit.data.labels.outcomes import in_unit_range
from torchlogit.errors import DataError
from torchlogit.options.keywords import Label


def as_lists(cells: pl.Series, where: str) -> pl.Series:
    inner = getattr(cells.dtype, "inner", pl.Null())
    if inner.is_nested():
        raise DataError(f"{where} holds lists of {inner.base_type()}, not of labels.")
    return cells.cast(
        pl.List(pl.Float64 if inner.is_numeric() or inner == pl.Boolean else pl.String)
    )


def of_column(parts: list[pl.Series], rules: LabelRules, where: str) -> dict[Label, LabelColumn]:
    """Lists of one length, of numbers from 0 to 1, are rows of a matrix. Others name labels."""
    filled = [part for part in parts if part.list.len().sum()]
    if not all(part.dtype == pl.List(pl.Float64) for part in filled):
        return by_label(pl.concat(part.cast(pl.List(pl.String)) for part in parts), rules, where)
    lists = pl.concat(part.cast(pl.List(pl.Float64)) for part in parts)
    lengths = lists.list.len().drop_nulls().unique()
    numbers = lists.explode(empty_as_null=False, keep_nulls=False).to_numpy()
    if len(lengths) == 1 and lengths[0] > 1 and in_unit_range(numbers):
        labels.check_distinct(lengths[0], where)
        columns = (lists.list.get(at).to_numpy() for at in range(lengths[0]))
        return {at: label_columns.of_vector(each, rules, where) for at, each in enumerate(columns)}
    return by_label(lists.cast(pl.List(pl.String)), rules, where, typed=False)


def by_label(
    lists: pl.Series, rules: LabelRules, where: str, *, typed: bool = True
) -> dict[Label, LabelColumn]:
    """A row with an empty list has none of the labels; one with no list is not labelled."""
    lists = lists.list.drop_nulls()
    texts = lists.explode(empty_as_null=False, keep_nulls=False)
    named = rules.renamed(Coded.of(texts.to_numpy()))
    named = named.recoded([str(value) for value in named.values])
    named = labels.from_text(named, where, False, typed, rules.classes)
    if None in named.values:
        raise DataError(f"{where} has a blank label in a list. Leave it out.")
    classes = list(rules.classes) or sorted(named.values)
    labels.check_distinct(len(classes), where)
    if not classes:
        raise DataError(f"{where} holds only empty lists.")

    rows = np.repeat(np.arange(len(lists)), lists.list.len().fill_null(0).to_numpy())
    codes = np.zeros((len(classes), len(lists)), np.uint8)
    codes[labels.match(named, classes, None, where), rows] = 1
    values: list[int | None] = [0, 1]
    if lists.has_nulls():
        codes[:, lists.is_null().to_numpy()] = len(values)
        values.append(None)
    return Listed({label: Coded(values, own) for label, own in zip(classes, codes, strict=True)})


def of_file(
    cells: np.ndarray | pl.Series, rules: LabelRules, where: str
) -> dict[Label, LabelColumn]:
    """Of a libsvm file, where it may happen that no row has two labels."""
    if isinstance(cells, np.ndarray):
        text = pl.Series([None if cell is None else str(cell) for cell in cells.tolist()])
        cells = text.cast(pl.String).str.split(",").fill_null([])
    return by_label(cells, rules, where, typed=False)
