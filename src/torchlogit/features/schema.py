"""Deciding what kind of thing each column holds."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import polars as pl

from torchlogit.errors import ConfigError, DataError, DataWarning, listing, quote, warn
from torchlogit.features import spelling
from torchlogit.options.groups import Options, ReadOptions
from torchlogit.sources.table import Block, Table

_ID_NAME = re.compile(
    r"(?i:(^|[\s_.-])(id|uuid|key|index|idx|obs|row|rownames?)$|^unnamed|^\(column )|[a-z]I[dD]$"
)


@dataclass(frozen=True)
class Field:
    name: str
    kind: str  # number, date, category, text or unused
    detail: str | None = None  # how numbers or dates are spelt, or why the column is unused


def infer(table: Table, options: Options, taken: Sequence[str]) -> list[Field]:
    """A field for each column that has no other role (`taken`)."""
    features, ignore, categorical, text = (
        table.find(getattr(options, role) or [], f"named in {role}")
        for role in ("features", "ignore", "categorical", "text")
    )
    if clash := [name for name in features + categorical + text if name in (*taken, *ignore)]:
        raise ConfigError(
            f"{listing(clash)} cannot be a feature, as it is also the target, a weight or ignored."
        )
    if clash := [name for name in categorical if name in text]:
        raise ConfigError(f"{listing(clash)} cannot be both categorical and text.")
    names = dict.fromkeys([*features, *categorical, *text] if features else table.columns)
    names = {name: None for name in names if name not in (*taken, *ignore)}
    kinds = dict.fromkeys(categorical, "category") | dict.fromkeys(text, "text")

    evidence = _evidence(table)
    fields = []
    if evidence is not None:
        mark = _decimal_mark(evidence, [name for name in names if name not in kinds], table.read)
        for name in names:
            named = name in features or len(names) == 1
            field = Field(name, kinds[name]) if name in kinds else None
            fields.append(field or _infer(evidence, name, table.read, mark, named))
    fields = next(filter(None, table.ranks.gather(fields)), [])  # the first rank with rows decides

    unused = [f for f in fields if f.kind == "unused" and f.detail != "empty"]
    advice = "To use one, name it in features, categorical or text."
    reasons = ", ".join(f"{quote(field.name)} ({field.detail})" for field in unused[:20])
    if all(field.kind == "unused" for field in fields):
        raise DataError(
            f"{table.name} has no column to learn from."
            + f" Left out: {reasons}. {advice}" * bool(unused)
        )
    if unused:
        warn(DataWarning, f"{table.name}: left out {reasons}. {advice}")
    return fields


def typed(table: Table, fields: Sequence[Field]) -> Table:
    """The fields' columns under their own names: floats for numbers and dates, else text."""
    used = [field for field in fields if field.kind != "unused"]
    columns = table.find([field.name for field in used], "the model needs it")

    def parse(block: Block) -> pl.DataFrame:
        return pl.DataFrame(
            {
                field.name: spelling.parse(block, column, field.kind, field.detail, table.read)
                if field.kind in ("number", "date")
                else spelling.as_text(block, column)
                for field, column in zip(used, columns, strict=True)
            }
        )

    return table.mapped([field.name for field in used], parse)


def _evidence(table: Table) -> Block | None:
    """All of a text file that is in memory; else the first block."""
    blocks = (block for block in table.blocks() if block.frame.height)
    first = next(blocks, None)
    if first is None or table.streamed or table.ranks.size > 1:
        return first
    alike = [
        first,
        *(b for b in blocks if (b.source, b.frame.schema) == (first.source, first.frame.schema)),
    ]
    numbers = (
        np.concatenate([np.asarray(block.numbers) for block in alike])
        if alike[1:]
        else first.numbers
    )
    return replace(first, frame=pl.concat([block.frame for block in alike]), numbers=numbers)


def _decimal_mark(block: Block, names: Sequence[str], read: ReadOptions) -> str | None:
    """The mark that the file's unambiguous columns agree on, if it has any commas in numbers."""
    heads = [cells.head(1000) for name in names if (cells := block.cells(name)).dtype == pl.String]
    if read.decimal or not any(cells.str.contains(r"\d,\d").any() for cells in heads):
        return read.decimal
    samples = (spelling.present(cells).drop_nulls() for cells in heads)
    marks = {spelling.decimal_mark(spelling.number_readings(cells, read)) for cells in samples}
    marks.discard(None)
    return marks.pop() if len(marks) == 1 else None


def _infer(block: Block, name: str, read: ReadOptions, mark: str | None, named: bool) -> Field:
    cells = block.cells(name)
    if cells.dtype in (pl.Date, pl.Datetime):
        return Field(name, "date")
    if cells.dtype in (pl.Boolean, pl.Categorical, pl.Enum):
        return Field(name, "category")
    if cells.dtype == pl.Duration:
        return Field(name, "number")
    if cells.dtype.is_numeric():
        return _number_field(name, cells.cast(pl.Float64).fill_nan(None), None, named)

    cells = spelling.as_text(block, name)
    head = cells.head(1000)
    coded = head.str.contains(r"^\s*0[0-9]+\s*$").any()  # "007" is not the number 7
    coded = coded and not head.str.contains(r"\d[.,]\d").any()
    plain = mark != "," and not coded and spelling.plain_numbers(head) is not None
    if plain and (numbers := spelling.plain_numbers(cells)) is not None:
        return _number_field(name, numbers, spelling.PLAIN, named)

    counted = cells.alias("value").value_counts(name="rows")
    counted = counted.with_columns(spelling.present(counted["value"])).drop_nulls().sort("value")
    values, rows = counted["value"], counted["rows"]
    if not len(values):
        return Field(name, "unused", "empty")
    if not coded and 2 * rows.filter(values.str.contains(r"\d")).sum() > rows.sum():
        if _mostly(readings := spelling.number_readings(values, read), rows):
            preferred = spelling.with_mark(readings, mark) or spelling.PLAIN
            spelt = spelling.settle(block, name, values, readings, preferred)
            return _number_field(
                name, spelling.parse(block, name, "number", spelt, read), spelt, named
            )
        if _mostly(readings := spelling.date_readings(values, read), rows):
            order = spelling.settle(block, name, values, readings, None)
            return Field(name, "date", order if len(spelling.complete(readings)) == 1 else None)
    if named or len(values) <= 20 or 2 * len(values) <= rows.sum():
        return Field(name, "category")
    wordy = np.mean(values.head(1000).str.count_matches(r"\S+").to_numpy()) >= 3
    return Field(name, "unused", "free text" if wordy else "an identifier")


def _mostly(readings: spelling.Readings, rows: pl.Series) -> bool:
    """Whether the cells that fit no reading are few enough to be mistakes."""
    fits = pl.DataFrame(readings).select(pl.any_horizontal(pl.all().is_not_null())).to_series()
    odd, total = rows.filter(~fits).sum(), rows.sum()
    return (
        10 * odd <= total
        or (odd <= 2 and 2 * odd < total)
        or (fits.sum() > 20 and (~fits).sum() <= 2)
    )


def _number_field(name: str, numbers: pl.Series, spelt: str | None, named: bool) -> Field:
    if not numbers.count():
        return Field(name, "unused", "empty")
    if not named and len(numbers) >= 20 and (numbers.head(100) % 1 == 0).all():
        counter = numbers[0] in (0, 1) and (numbers.diff() == 1).all()
        if counter or (_ID_NAME.search(name) and numbers.n_unique() > 0.95 * len(numbers)):
            return Field(name, "unused", "an identifier")
    return Field(name, "number", spelt)
