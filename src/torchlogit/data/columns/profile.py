"""What each column of a table holds, from every row on every rank.

A profile adds up over blocks, so a column's kind never depends on the order of the rows or files,
or on where they were cut.
"""

from collections.abc import Iterator, Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np
import polars as pl

from torchlogit.data.columns.field import Kind
from torchlogit.data.columns.parsing import forms
from torchlogit.data.columns.parsing.forms import Example, Form, Forms, Traits
from torchlogit.data.columns.parsing.parser import typed_days, typed_numbers
from torchlogit.data.columns.parsing.plain import plain_numbers
from torchlogit.data.columns.parsing.stacking import groups, stacks
from torchlogit.data.columns.tokens import WORD
from torchlogit.data.sources.table import FEW_CELLS, Block, Table
from torchlogit.options.groups import ReadOptions

_COUNTED_VALUES = 2**16  # of more, those with the lowest hashes are a fair sample
_FIRST_CELLS = 64  # of a column, which are looked at before the rest
_CATEGORIES, _LISTS = (pl.Boolean, pl.Categorical, pl.Enum), (pl.List, pl.Array)
_NESTED = (pl.Struct, pl.Binary, pl.Object)
_COUNTED_CHARACTERS = 100  # of a text, enough to tell a sentence from a name


class Counts(NamedTuple):
    """A column's different texts, in the order of their hashes (Bar-Yossef and others, 2002)."""

    hashes: np.ndarray = np.zeros(0, np.uint64)
    rows: np.ndarray = np.zeros(0, np.int64)
    words: np.ndarray = np.zeros(0, np.int64)
    total: int = 0  # rows, with those of the texts that were not kept

    @property
    def share(self) -> float:
        """Of the different texts, about how many were kept."""
        return 1.0 if len(self.hashes) < _COUNTED_VALUES else float(self.hashes[-1]) / 2**64

    def joined(self, other: "Counts") -> "Counts":
        if not (self.total and other.total):
            return self if self.total else other
        both = np.concatenate([self.hashes, other.hashes])
        hashes, first, codes = np.unique(both, return_index=True, return_inverse=True)
        rows = np.bincount(codes, np.concatenate([self.rows, other.rows])).astype(np.int64)
        words = np.concatenate([self.words, other.words])[first]
        kept = slice(_COUNTED_VALUES)
        return Counts(hashes[kept], rows[kept], words[kept], self.total + other.total)


class Wholes(NamedTuple):
    """Of a column of whole numbers."""

    low: float = np.inf
    high: float = -np.inf
    total: float = 0.0
    squares: float = 0.0

    def joined(self, other: "Wholes") -> "Wholes":
        low, high = min(self.low, other.low), max(self.high, other.high)
        return Wholes(low, high, self.total + other.total, self.squares + other.squares)


class ColumnProfile(NamedTuple):
    forms: Forms = {}  # noqa: RUF012, as none is ever changed
    declared: frozenset[Kind] = frozenset()  # by the column's own type, where that settles it
    wholes: Wholes | None = Wholes()  # None if any cell is something else
    counts: Counts = Counts()  # plain numbers are left out of these, to save time

    @property
    def rows(self) -> int:
        """That are not missing."""
        return sum(form.rows for form in self.forms.values())

    @property
    def is_constant(self) -> bool:
        values = {value for form in self.forms.values() for value in form.values}
        return len(values) == 1 and not self.declared

    def joined(self, other: "ColumnProfile") -> "ColumnProfile":
        return ColumnProfile(
            forms.joined(self.forms, other.forms),
            self.declared | other.declared,
            self.wholes and other.wholes and self.wholes.joined(other.wholes),
            self.counts.joined(other.counts),
        )


def profiles_of(
    table: Table, columns: Sequence[str], *, as_text: bool = False
) -> list[ColumnProfile]:
    """One pass. `as_text` takes no short cut for numbers, and so counts their values too."""
    by_rank = table.ranks.gather(_own_profiles(table, columns, as_text=as_text))
    return [reduce(ColumnProfile.joined, parts) for parts in zip(*by_rank, strict=True)]


def own_forms(table: Table, columns: Sequence[str]) -> dict[str, Forms]:
    """Of this rank's rows. A text file's other columns are there too, to show its convention."""
    columns = columns if table.typed else table.columns
    found = _own_profiles(table, columns, as_text=False)
    return {column: profile.forms for column, profile in zip(columns, found, strict=True)}


def _own_profiles(table: Table, columns: Sequence[str], *, as_text: bool) -> list[ColumnProfile]:
    own = [ColumnProfile() for _ in columns]
    survey = _survey_texts if as_text else _survey
    for number, block in enumerate(table.blocks() if columns else ()):
        found = dict(survey(block, columns, table.read))
        own = [
            earlier.joined(found[name]) if number else found[name]
            for earlier, name in zip(own, columns, strict=True)
        ]
    return own


def _survey(
    block: Block, columns: Sequence[str], read: ReadOptions
) -> Iterator[tuple[str, ColumnProfile]]:
    values: dict[str, tuple[np.ndarray, Traits]] = {}
    written = []
    for column in columns:
        cells = block.stored[column]
        if (profile := _by_type(cells)) is not None:
            yield column, profile
        elif (numbers := typed_numbers(cells)) is not None:
            values[column] = numbers, forms.WHOLE_NUMBER  # which says nothing of a decimal mark
        elif (days := typed_days(cells)) is not None:
            values[column] = days, forms.PLAIN_DATE
        else:
            written.append(column)
    for column, plain in zip(written, plain_numbers(block, written), strict=True):
        if plain is not None:
            traits = forms.POINTED_NUMBER if plain.has_point else forms.WHOLE_NUMBER
            values[column] = plain.values, traits
    for names in groups(block, list(values)):
        yield from _survey_values(block, {name: values[name] for name in names})
    yield from _survey_texts(block, [name for name in written if name not in values], read)


def _by_type(cells: pl.Series) -> ColumnProfile | None:
    """None unless the column's own type settles its kind, or it is empty."""
    dtype = cells.dtype
    if cells.null_count() == len(cells):
        return ColumnProfile()
    if isinstance(dtype, _CATEGORIES):
        return ColumnProfile(declared=frozenset({"category"}))
    if isinstance(dtype, _NESTED) or isinstance(getattr(dtype, "inner", None), _NESTED + _LISTS):
        return ColumnProfile(declared=frozenset({"unused"}))
    if not isinstance(dtype, _LISTS):
        return None
    if dtype.inner == pl.Null:
        return ColumnProfile()
    numeric = dtype.inner.is_numeric() or dtype.inner == pl.Boolean
    return ColumnProfile(declared=frozenset({"vector" if numeric else "tags"}))


def _survey_values(
    block: Block, columns: dict[str, tuple[np.ndarray, Traits]]
) -> Iterator[tuple[str, ColumnProfile]]:
    """Of columns that are already floats, with NaN for missing."""
    arrays = [values for values, _ in columns.values()]
    stack = np.stack(arrays) if len(arrays) > 1 else arrays[0][None]
    there = stack == stack
    found = (np.count_nonzero(there, axis=1).tolist(), there.argmax(1).tolist(), _wholes(stack))
    for (name, (values, traits)), rows, first, wholes in zip(columns.items(), *found, strict=True):
        if rows:
            example = Example.at(block, name, first, values[first])
            form = Form(rows, example, _some_different(values))
            yield name, ColumnProfile({traits: form}, wholes=wholes if traits.is_number else None)
        else:
            yield name, ColumnProfile()


def _some_different(values: np.ndarray) -> tuple[object, ...]:
    """As `Form.values` has them."""
    different = {value for value in values[:_FIRST_CELLS].tolist() if value == value}
    if len(different) <= forms.FEW_VALUES and len(values) > _FIRST_CELLS:
        everything = np.unique(values) if len(values) <= FEW_CELLS else pl.Series(values).unique()
        some = np.asarray(everything[:_FIRST_CELLS]).tolist()
        different = {value for value in some if value == value}
    return tuple(different)[: forms.FEW_VALUES + 1]


def _wholes(stack: np.ndarray) -> list[Wholes | None]:
    """For each row of a stack. Its first cells show at once that most measurements are not."""

    def are_whole(values: np.ndarray) -> np.ndarray:
        return ~np.any(np.floor(values) < values, axis=1)

    found: list[Wholes | None] = [None] * len(stack)
    likely = np.flatnonzero(are_whole(stack[:, :_FIRST_CELLS]))
    values = stack[likely].astype(np.float64, copy=False)
    low, high = np.fmin.reduce(values, axis=1), np.fmax.reduce(values, axis=1)
    values[~np.isfinite(values)] = 0
    moments = np.stack([low, high, values.sum(1), np.einsum("cr,cr->c", values, values)], 1)
    for at, whole, row in zip(likely.tolist(), are_whole(values), moments.tolist(), strict=True):
        found[at] = Wholes(*row) if whole else None
    return found


def _survey_texts(
    block: Block, columns: Sequence[str], read: ReadOptions
) -> Iterator[tuple[str, ColumnProfile]]:
    for names, cells in stacks(block, columns):
        different = forms.distinct_cells(cells, len(names))
        found = forms.forms_of(block, names, forms.with_readings(different, read))
        for name, own, counts in zip(names, found, _counts(different, len(names)), strict=True):
            yield name, ColumnProfile(own, wholes=None if own else Wholes(), counts=counts)


def _counts(different: pl.DataFrame, columns: int) -> Iterator[Counts]:
    text = pl.col("text")
    counted = (
        different.group_by("column", hash=text.hash())
        .agg(pl.col("rows").sum().cast(pl.Int64), text.first())
        .sort("column", "hash")
    )
    starts = np.searchsorted(counted["column"].to_numpy(), np.arange(columns + 1))
    totals = np.concatenate([[0], counted["rows"].to_numpy().cumsum()])[starts]
    within = np.arange(counted.height) - np.repeat(starts[:-1], np.diff(starts))
    counted = counted.filter(within < _COUNTED_VALUES)
    words = counted["text"].str.head(_COUNTED_CHARACTERS).str.count_matches(WORD)
    arrays = [each.to_numpy() for each in (counted["hash"], counted["rows"], words)]
    starts = np.searchsorted(counted["column"].to_numpy(), np.arange(columns + 1))
    for at in range(columns):
        hashes, rows, lengths = (array[starts[at] : starts[at + 1]] for array in arrays)
        yield Counts(hashes, rows, lengths, int(totals[at + 1] - totals[at]))
