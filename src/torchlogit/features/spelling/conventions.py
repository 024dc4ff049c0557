"""Choosing the one convention that a whole column is written in, or saying why there is none."""

from collections.abc import Callable, Iterable
from functools import reduce
from typing import NamedTuple

from torchlogit.errors import DataError, quote
from torchlogit.features.spelling.forms import WHOLE_NUMBER, Example, Forms, Span, Traits
from torchlogit.options.groups import ReadOptions


class Convention(NamedTuple):
    reading: str  # as `Traits` names it
    grouped: bool = False  # whether the other mark is known to separate thousands


# Model files hold these names. A convention for numbers is named by an example.
PLAIN = "1234.5"
CONVENTIONS = {
    PLAIN: Convention("point"),
    "1234,5": Convention("comma"),
    "1,234.5": Convention("point", grouped=True),
    "1.234,5": Convention("comma", grouped=True),
    "day first": Convention("day_first"),
    "month first": Convention("month_first"),
    "year first": Convention("year_first"),
}
_NAMES = {convention: name for name, convention in CONVENTIONS.items()}
_MARKS = {".": "point", ",": "comma"}


class Settled(NamedTuple):
    reading: str
    name: str | None  # of the convention; None if the cells would be the same under any other


def settle_numbers(forms: Forms, read: ReadOptions, known: str | None) -> Settled:
    """`known` names the convention of the training data, or of the file's other columns."""
    if forms.keys() == {WHOLE_NUMBER}:  # as in most columns of a very wide table
        return Settled("point", None)
    allowed = [_MARKS[read.decimal]] if read.decimal else list(_MARKS.values())
    fitting = _fitting(forms, allowed, "number")
    _refuse_mixed_units(forms)
    marked = [traits for traits in forms if traits.is_marked]
    if not marked:
        return Settled(fitting[0], None)
    reading = fitting[0] if len(fitting) == 1 else _likelier_mark(forms, read, known)
    if reading is None:
        raise DataError(
            f"{_first(forms, lambda traits: traits.is_marked)} may have a decimal or a thousands "
            'mark. Set read.decimal to "." or ",".'
        )
    grouped = any(each.has_comma if reading == "point" else each.has_point for each in marked)
    return Settled(reading, _NAMES[Convention(reading, grouped)])


def settle_dates(forms: Forms, read: ReadOptions, known: str | None) -> Settled:
    fitting = _fitting(forms, _allowed_orders(read), "date")
    if known and CONVENTIONS[known].reading in fitting:
        fitting = [CONVENTIONS[known].reading]
    if {"day_first", "month_first"} <= {*fitting} and any(each.day_or_month for each in forms):
        raise DataError(
            f"{_first(forms, lambda traits: traits.day_or_month)} could have the day or the month "
            "first. Set read.day_first to true or false. If these are not dates, list the column "
            "in categorical."
        )
    if {"day_first", "year_first"} <= {*fitting} and any(each.day_or_year for each in forms):
        _require_years_last(forms)
        fitting.remove("year_first")

    reading = fitting[0]
    century = "century_first" if reading == "year_first" else "century_last"
    if any(getattr(traits, century) for traits in forms):
        raise DataError(
            f"{_first(forms, lambda traits: getattr(traits, century))} has a two-digit year, which "
            "could be in the last century or in this one. Set read.latest_year to the latest year "
            "that a date can have."
        )
    return Settled(reading, _NAMES[Convention(reading)] if len(fitting) == 1 else None)


def file_convention(columns: Iterable[Forms]) -> str | None:
    """The convention of the columns that fit only one decimal mark, if they agree."""
    proved = set()
    for forms in columns:
        fitting = [mark for mark in _MARKS.values() if all(getattr(each, mark) for each in forms)]
        if len(fitting) == 1:
            proved.add(fitting[0])
    return _NAMES[Convention(proved.pop(), grouped=True)] if len(proved) == 1 else None


def _allowed_orders(read: ReadOptions) -> list[str]:
    if read.year_first:
        return ["year_first"]
    if read.day_first is not None:
        return ["day_first" if read.day_first else "month_first"]
    return ["day_first", "month_first", *(["year_first"] if read.year_first is None else [])]


def _fitting(forms: Forms, readings: list[str], kind: str) -> list[str]:
    """The readings that fit every cell. It is an error if none does."""
    fitting = [each for each in readings if all(getattr(traits, each) for traits in forms)]
    if fitting:
        return fitting
    rows = {
        each: sum(form.rows for traits, form in forms.items() if getattr(traits, each))
        for each in readings
    }
    nearest = max(rows, key=lambda each: rows[each])
    misfit = _first(forms, lambda traits: not getattr(traits, nearest))
    others = f", though {rows[nearest]:,} other values are" if rows[nearest] else ""
    raise DataError(
        f"{misfit} is not a {kind}{others}. If it means missing, add it to read.missing. "
        "Otherwise correct it, or train with this column in categorical or ignore."
    )


def _likelier_mark(forms: Forms, read: ReadOptions, known: str | None) -> str | None:
    """For a column whose every mark is as in 1.234 or 1,234. None if nothing settles it."""
    marked = [traits for traits in forms if traits.is_marked]
    marks = {"point" if traits.has_point else "comma" for traits in marked}
    if known and (CONVENTIONS[known].grouped or marks == {CONVENTIONS[known].reading}):
        return CONVENTIONS[known].reading
    if marks == {"comma"} and all(traits.leading_dollar for traits in marked):
        return "point"
    if marks != {"point"}:
        return None
    # Three decimals are ordinary in measurements, so it takes some sign that these are not.
    money = any(each.unit not in ("", "%") and not each.leading_dollar for each in marked)
    uneven = any(each.ends_in_zero for each in marked) and len(marked) < len(forms)
    return None if read.separator == ";" or money or uneven else "point"


def _refuse_mixed_units(forms: Forms) -> None:
    """A bare number may stand among dollars, but not among percentages: 15 could be 15%."""
    units = {traits.unit for traits in forms if not traits.zero}
    if "%" not in units:
        units.discard("")
    if len(units) > 1:
        first, second, *_ = sorted(
            min(form.first for each, form in forms.items() if each.unit == unit and not each.zero)
            for unit in units
        )
        raise DataError(
            f"{second} is not in the unit of {quote(first.text)} above it. Write the whole column "
            "in one unit, or list it in categorical or ignore."
        )


def _require_years_last(forms: Forms) -> None:
    """Days taken for years would spread the dates over decades, so that reading is the longer."""
    day_first = reduce(Span.joined, (form.day_first for form in forms.values()))
    year_first = reduce(Span.joined, (form.year_first for form in forms.values()))
    if day_first.high - day_first.low >= year_first.high - year_first.low:
        raise DataError(
            f"{_first(forms, lambda traits: traits.day_or_year)} could have the day or the year "
            "first. Set read.year_first to true or false."
        )


def _first(forms: Forms, wanted: Callable[[Traits], bool]) -> Example:
    return min(form.first for traits, form in forms.items() if wanted(traits))
