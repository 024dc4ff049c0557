"""Deciding which of a table's columns are features and of what kind, and typing them so."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import polars as pl

from torchlogit.errors import ConfigError, DataError, DataWarning, listing, quote, warn
from torchlogit.features import spelling
from torchlogit.features.field import Field, Kind
from torchlogit.features.guessing import EMPTY, Guesser, shared_decimal_mark
from torchlogit.options.groups import Options, ReadOptions
from torchlogit.sources.table import Block, Table

_UNUSED_SHOWN = 20  # keeps the message short for a very wide table


@dataclass(frozen=True)
class _Selection:
    """What the options say of the columns, in the table's own spelling."""

    names: list[str]  # of the columns that may be features
    kinds: dict[str, Kind]  # of those whose kind the user gave
    chosen: set[str]  # those to use even if they look like identifiers


def infer(table: Table, options: Options, taken: Sequence[str]) -> list[Field]:
    """A field for each column that has no other role (`taken`)."""
    selection = _select(table, options, taken)
    evidence = _evidence(table)
    own_fields = [] if evidence is None else _fields(evidence, selection, table.read)
    # The first rank that has rows decides for all.
    fields = next((each for each in table.ranks.gather(own_fields) if each), [])
    _report_unused(fields, table.name)
    return fields


def typed(table: Table, fields: Sequence[Field]) -> Table:
    """The fields' columns under their own names: floats for numbers and dates, else text."""
    used = [field for field in fields if field.used]
    names = [field.name for field in used]
    columns = table.find(names, "the model needs it")

    def parse(block: Block) -> pl.DataFrame:
        cells = {}
        for field, column in zip(used, columns, strict=True):
            cells[field.name] = _typed_cells(block, column, field, table.read)
        return pl.DataFrame(cells)

    return table.mapped(names, parse)


def _typed_cells(block: Block, column: str, field: Field, read: ReadOptions) -> pl.Series:
    if field.kind in ("number", "date"):
        return spelling.parse(block, column, field.kind, field.detail, read)
    return spelling.as_text(block, column)


def _select(table: Table, options: Options, taken: Sequence[str]) -> _Selection:
    features = table.find(options.features or [], "named in features")
    ignore = table.find(options.ignore or [], "named in ignore")
    categorical = table.find(options.categorical or [], "named in categorical")
    text = table.find(options.text or [], "named in text")

    named = [*features, *categorical, *text]
    excluded = {*taken, *ignore}
    if clash := [name for name in named if name in excluded]:
        raise ConfigError(
            f"{listing(clash)} cannot be a feature, as it is also the target, a weight or ignored."
        )
    if clash := [name for name in categorical if name in text]:
        raise ConfigError(f"{listing(clash)} cannot be both categorical and text.")

    offered = dict.fromkeys(named) if features else table.columns
    names = [name for name in offered if name not in excluded]
    kinds: dict[str, Kind] = dict.fromkeys(categorical, "category")
    kinds.update(dict.fromkeys(text, "text"))
    chosen = names if len(names) == 1 else features  # a lone column must be meant
    return _Selection(names, kinds, set(chosen))


def _evidence(table: Table) -> Block | None:
    """The rows to judge by: all of the first file if it is in memory, else the first block."""
    blocks = (block for block in table.blocks() if block.frame.height)
    first = next(blocks, None)
    if first is None or table.streamed or table.ranks.size > 1:
        return first
    alike = [first]
    for block in blocks:
        if block.source == first.source and block.frame.schema == first.frame.schema:
            alike.append(block)
    if len(alike) == 1:
        return first
    frame = pl.concat([block.frame for block in alike])
    numbers = np.concatenate([np.asarray(block.numbers) for block in alike])
    return replace(first, frame=frame, numbers=numbers)


def _fields(evidence: Block, selection: _Selection, read: ReadOptions) -> list[Field]:
    undecided = [name for name in selection.names if name not in selection.kinds]
    mark = shared_decimal_mark(evidence, undecided, read)
    fields = []
    for name in selection.names:
        if name in selection.kinds:
            fields.append(Field(name, selection.kinds[name]))
        else:
            fields.append(Guesser(evidence, name, read, mark, name in selection.chosen).field())
    return fields


def _report_unused(fields: list[Field], table: str) -> None:
    """Warn of the columns left out, other than empty ones. It is an error if none is left."""
    left_out = [field for field in fields if not field.used and field.detail != EMPTY]
    reasons = ", ".join(f"{quote(each.name)} ({each.detail})" for each in left_out[:_UNUSED_SHOWN])
    advice = "To use one, name it in features, categorical or text."
    if not any(field.used for field in fields):
        message = f"{table} has no column to learn from."
        if left_out:
            message += f" Left out: {reasons}. {advice}"
        raise DataError(message)
    if left_out:
        warn(DataWarning, f"{table}: left out {reasons}. {advice}")
