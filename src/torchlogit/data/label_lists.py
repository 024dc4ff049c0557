"""A list of labels for each row, as the columns of a multi-label target."""

import numpy as np
import polars as pl

from torchlogit.data import labels
from torchlogit.data.coded import Coded
from torchlogit.data.label_columns import LabelColumn, LabelRules
from torchlogit.errors import DataError
from torchlogit.options.keywords import Label


def by_label(
    lists: pl.Series, rules: LabelRules, where: str, *, typed: bool = True
) -> dict[Label, LabelColumn]:
    """A row with an empty list has none of the labels; one with no list is not labelled."""
    lists = lists.list.drop_nulls()
    texts = lists.explode(empty_as_null=False, keep_nulls=False)
    named = labels.renamed(Coded.of(texts.to_numpy()), rules.relabel, case_sensitive=True)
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
    return {label: Coded(values, column) for label, column in zip(classes, codes, strict=True)}


def of_file(
    cells: np.ndarray | pl.Series, rules: LabelRules, where: str
) -> dict[Label, LabelColumn]:
    """Of a libsvm file, where it may happen that no row has two labels."""
    if isinstance(cells, np.ndarray):
        text = pl.Series([None if cell is None else str(cell) for cell in cells.tolist()])
        cells = text.cast(pl.String).str.split(",").fill_null([])
    return by_label(cells, rules, where, typed=False)
