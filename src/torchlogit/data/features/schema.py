"""Deciding which of a table's columns are features and of what kind, and typing them so."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

import polars as pl

from torchlogit.data.columns.field import Field, Kind
from torchlogit.data.columns.guessing import EMPTY, FREE_TEXT, Guesser
from torchlogit.data.columns.parsing.conventions import Hints, file_convention
from torchlogit.data.columns.parsing.parser import Parser
from torchlogit.data.columns.parsing.stacking import as_text
from torchlogit.data.columns.profile import own_forms, profiles_of
from torchlogit.data.features.design import products_of
from torchlogit.data.sources.table import NAMELESS, ROW_NAMES, Block, Table
from torchlogit.errors import (
    ConfigError,
    DataError,
    DataWarning,
    OptionWarning,
    listing,
    quote,
    warn,
)
from torchlogit.options.formula import parse
from torchlogit.options.groups import Options
from torchlogit.runtime.process import require_polars_threads

_UNUSED_SHOWN = 20  # keeps the message short for a very wide table
_INDEX = "a stored index"


@dataclass(frozen=True)
class _Selection:
    """What the options say of the columns, in the table's own spelling."""

    names: list[str]  # of the columns that may be features
    given: dict[str, Field]  # for those whose kind needs no guess
    chosen: set[str]  # those to use even if they look like identifiers


@dataclass(frozen=True)
class _FormulaColumns:
    """Those that a formula writes out, in the table's own spelling."""

    used: list[str]
    categories: list[str]
    removed: list[str]  # written only to be taken away
    has_dot: bool

    @classmethod
    def of(cls, table: Table, text: str) -> "_FormulaColumns":
        formula = parse(text)
        names = list(dict.fromkeys(factor.column for factor in formula.factors))
        spelt = dict(zip(names, table.find(names, "named in the formula"), strict=True))
        # With "." as every written column and one more, each that can be in a term is in one.
        dot = [*names, ""]
        products = formula.products(dot, lambda f: replace(f, column=spelt.get(f.column, "")))
        factors = [factor for product in products for factor in product if factor.column]
        used = list(dict.fromkeys(factor.column for factor in factors))
        categories = [factor.column for factor in factors if factor.shape == "C"]
        return cls(used, categories, [c for c in spelt.values() if c not in used], formula.has_dot)


def infer(
    table: Table, options: Options, taken: Sequence[str], *, tested: bool = False
) -> list[Field]:
    """Return a field for each column that has no other role (`taken`).

    `tested` says that the fit is one for p-values.
    """
    selection = _select(table, options, taken)
    undecided = [name for name in selection.names if name not in selection.given]
    guessers = _guessers(table, undecided, selection.chosen)
    hints = Hints(file=file_convention(each.profile.forms for each in guessers), typed=table.typed)
    found = selection.given | {each.name: each.field(hints) for each in guessers}
    fields = [found[name] for name in selection.names]
    profiles = {each.name: each.profile for each in guessers}
    used = (field.name for field in fields if field.used)
    if all(name in profiles and profiles[name].is_constant for name in used):
        # With nothing else to learn from, any sentences must be what is meant.
        fields = [Field(each.name, "text") if each.detail == FREE_TEXT else each for each in fields]
    _report_unused(fields, table.name)
    factors = [factor for product in products_of(fields, options) for factor in product]
    if tested:
        plain = {factor.column for factor in factors if factor.is_plain}
        numbers = plain & {field.name for field in fields if field.kind == "number"}
        _report_codes([each for each in guessers if each.name in numbers], table.name)
    wanted = {factor.column for factor in factors}
    for option, names in (("categorical", options.categorical), ("text", options.text)):
        named = table.find(list(names or ()), f"named in {option}")
        if idle := [name for name in named if name not in wanted]:
            warn(OptionWarning, f"{option} had no effect on {listing(idle)}, which no term has.")
    return [field for field in fields if field.name in wanted or not field.used]


def typed(table: Table, fields: Sequence[Field], *, settled: bool = False) -> Table:
    """The fields' columns under their own names: floats for numbers and dates, else text or lists.

    `settled` says that the fields were inferred from this very table.
    """
    used = [field for field in fields if field.used]
    names = [field.name for field in used]
    columns = dict(zip(table.find(names, "the model needs it"), used, strict=True))
    numbers = {column: field for column, field in columns.items() if field.kind == "number"}
    dates = {column: field for column, field in columns.items() if field.kind == "date"}
    parser = Parser(table, None if settled else partial(own_forms, table, [*numbers, *dates]))

    def typed_frame(block: Block) -> pl.DataFrame:
        floats = parser.numbers(block, numbers)
        floats |= {column: parser.days(block, column, field) for column, field in dates.items()}
        cells = {}
        for column, field in columns.items():
            if column in floats:
                cells[field.name] = pl.Series(field.name, floats[column])
            else:
                read_as = _READERS.get(field.kind, as_text)
                cells[field.name] = read_as(block, column)
        return pl.DataFrame(cells)

    return table.mapped(names, typed_frame)


def _as_lists(block: Block, column: str, items: type[pl.DataType]) -> pl.Series:
    require_polars_threads()
    cells = block.cells(column)
    if cells.null_count() == len(cells):
        return pl.Series([None] * len(cells), dtype=pl.List(items))
    if isinstance(cells.dtype, pl.List | pl.Array):
        narrow = cells.dtype.inner == pl.Float32 and items == pl.Float64
        with suppress(pl.exceptions.PolarsError):
            return cells.cast(pl.List(pl.Float32 if narrow else items))
    wanted = "numbers" if items == pl.Float64 else "texts"
    raise DataError(
        f"{block.source}, column {quote(column)} holds {cells.dtype}, not lists of {wanted}. "
        "Correct it, or train with this column in ignore."
    )


_READERS: dict[Kind, Callable[[Block, str], pl.Series]] = {
    "vector": partial(_as_lists, items=pl.Float64),
    "tags": partial(_as_lists, items=pl.String),
}


def _select(table: Table, options: Options, taken: Sequence[str]) -> _Selection:
    features = table.find(options.features or [], "named in features")
    ignore = table.find_all(options.ignore or [], "named in ignore")
    categorical = table.find(options.categorical or [], "named in categorical")
    text = table.find(list(options.text or []), "named in text")

    limited = bool(features)
    if options.formula is not None:
        formula = _FormulaColumns.of(table, options.formula)
        features, categorical = [*features, *formula.used], [*categorical, *formula.categories]
        ignore, limited = [*ignore, *formula.removed], limited or not formula.has_dot
        # What a formula takes away is left out, whatever else names it.
        features, categorical, text = (
            [name for name in names if name not in formula.removed]
            for names in (features, categorical, text)
        )
    named = [*features, *categorical, *text]
    excluded = {*taken, *ignore}
    if clash := [name for name in named if name in excluded]:
        raise ConfigError(
            f"{listing(clash)} cannot be a feature, as it is also the target, a weight or ignored."
        )
    if clash := [name for name in categorical if name in text]:
        raise ConfigError(f"{listing(clash)} cannot be both categorical and text.")

    offered = dict.fromkeys(named) if limited else table.columns
    names = [name for name in offered if name not in excluded]
    table.refuse_unusable(names)
    given = {name: Field(name, "category") for name in table.categorical}
    given |= {name: Field(name, "unused", _INDEX) for name in table.indexes - {*features}}
    given |= {name: Field(name, "category") for name in categorical}
    given |= {name: Field(name, "text") for name in text}
    lone = [name for name in names if name not in table.indexes]
    chosen = lone if len(lone) == 1 else features  # a lone column must be meant
    return _Selection(names, given, set(chosen))


def _guessers(table: Table, names: list[str], chosen: set[str]) -> list[Guesser]:
    """A second pass is made only for codes and ids, whose values the first does not count."""
    guessers = {
        name: Guesser(name, profile, table.read, name in chosen, table.rows)
        for name, profile in zip(names, profiles_of(table, names), strict=True)
    }
    if again := [name for name, guesser in guessers.items() if guesser.needs_counts()]:
        for name, recount in zip(again, profiles_of(table, again, as_text=True), strict=True):
            profile = guessers[name].profile._replace(counts=recount.counts)
            guessers[name] = replace(guessers[name], profile=profile)
    return list(guessers.values())


def _report_unused(fields: list[Field], table: str) -> None:
    """Warn of the columns left out, unless nobody named them. It is an error if none is left."""
    left_out = [field for field in fields if not field.used and not _is_nameless(field)]
    reasons = ", ".join(f"{quote(each.name)} ({each.detail})" for each in left_out[:_UNUSED_SHOWN])
    advice = "To use one, name it in features, categorical or text."
    if not any(field.used for field in fields):
        message = f"{table} has no column to learn from."
        if left_out:
            message += f" Left out: {reasons}. {advice}"
        raise DataError(message)
    if left_out:
        warn(DataWarning, f"{table}: left out {reasons}. {advice}")


def _report_codes(numbers: list[Guesser], table: str) -> None:
    if names := [each.name for each in numbers if each.may_be_codes()]:
        warn(
            DataWarning,
            f"{table}: there are only a few whole values in {listing(names)}. Each column gets one "
            "slope, so list any that holds codes in categorical.",
        )


def _is_nameless(field: Field) -> bool:
    """As an empty column after a trailing separator is, and a frame's plain index."""
    trailing = field.detail == EMPTY and field.name.startswith(NAMELESS)
    return trailing or field.name.startswith(("__index_level_", ROW_NAMES))
