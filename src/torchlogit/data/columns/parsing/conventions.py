"""Choosing the one convention that a whole column is written in, or saying why there is none."""

from collections.abc import Callable, Iterable
from functools import reduce
from typing import NamedTuple

from torchlogit.data.columns.parsing.forms import WHOLE_NUMBER, Example, Forms, Span, Traits
from torchlogit.errors import DataError, quote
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
_MONTH_AS_YEARS = 27 * 365  # days: the least that the days of a month span, if taken for years
_CLEARLY_LONGER = 2


class Settled(NamedTuple):
    reading: str
    name: str | None  # of the convention; None if the cells would be the same under any other


class Hints(NamedTuple):
    """What may settle a column that its own cells do not. Each names a convention."""

    trained: str | None = None  # of this column in the training data
    file: str | None = None  # of the numbers in this file's other columns
    typed: bool = False  # whether the source has numbers of its own, which may have become text


def is_in_doubt(forms: Forms, kind: str) -> bool:
    """Whether two readings fit every cell, and disagree on some."""

    def both_fit(first: str, second: str) -> bool:
        return _fits(forms, first) and _fits(forms, second)

    if kind == "number":
        return both_fit("point", "comma") and any(traits.is_marked for traits in forms)
    day_or_month = both_fit("day_first", "month_first") and any(each.day_or_month for each in forms)
    day_or_year = both_fit("day_first", "year_first") and any(each.day_or_year for each in forms)
    return day_or_month or day_or_year


def unit_of(forms: Forms) -> str:
    """Of a column that `settle_numbers` accepts."""
    return max((traits.unit for traits in forms if not traits.zero), default="")


def settle_numbers(forms: Forms, read: ReadOptions, hints: Hints) -> Settled:
    if forms.keys() == {WHOLE_NUMBER}:  # as in most columns of a very wide table
        return Settled("point", None)
    allowed = [_MARKS[read.decimal]] if read.decimal else list(_MARKS.values())
    fitting = _fitting(forms, allowed, "number")
    _refuse_mixed_units(forms)
    marked = [traits for traits in forms if traits.is_marked]
    if not marked:
        return Settled(fitting[0], None)
    reading = fitting[0] if len(fitting) == 1 else _likelier_mark(forms, read, hints)
    if reading is None:
        raise DataError(
            f"{_first(forms, lambda traits: traits.is_marked)} may have a decimal or a thousands "
            'mark. Set read.decimal to "." or ",".'
        )
    grouped = any(each.has_comma if reading == "point" else each.has_point for each in marked)
    return Settled(reading, _NAMES[Convention(reading, grouped)])


def settle_dates(forms: Forms, read: ReadOptions, hints: Hints) -> Settled:
    fitting = _fitting(forms, _allowed_orders(read), "date")
    if hints.trained and CONVENTIONS[hints.trained].reading in fitting:
        fitting = [CONVENTIONS[hints.trained].reading]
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
        fitting = [mark for mark in _MARKS.values() if _fits(forms, mark)]
        if len(fitting) == 1:
            proved.add(fitting[0])
    return _NAMES[Convention(proved.pop(), grouped=True)] if len(proved) == 1 else None


def _allowed_orders(read: ReadOptions) -> list[str]:
    if read.year_first:
        return ["year_first"]
    if read.day_first is not None:
        return ["day_first" if read.day_first else "month_first"]
    return ["day_first", "month_first", *(["year_first"] if read.year_first is None else [])]


def _fits(forms: Forms, reading: str) -> bool:
    return all(getattr(traits, reading) for traits in forms)


def _fitting(forms: Forms, readings: list[str], kind: str) -> list[str]:
    """The readings that fit every cell. It is an error if none does."""
    fitting = [each for each in readings if _fits(forms, each)]
    if fitting:
        return fitting
    rows = {
        each: sum(form.rows for traits, form in forms.items() if getattr(traits, each))
        for each in readings
    }
    nearest = max(rows, key=lambda each: rows[each])
    misfit = _first(forms, lambda traits: not getattr(traits, nearest))
    others = f", though {rows[nearest]:,} other values are" if rows[nearest] else ""
    second_header = " If it is a second header, use read.skip." * (misfit.block == misfit.row == 0)
    raise DataError(
        f"{misfit} is not a {kind}{others}.{second_header} If it means missing, add it to "
        "read.missing. Otherwise correct it, or train with this column in categorical or ignore."
    )


def _likelier_mark(forms: Forms, read: ReadOptions, hints: Hints) -> str | None:
    """For a column whose every mark is as in 1.234 or 1,234. None if nothing settles it."""
    marked = [traits for traits in forms if traits.is_marked]
    marks = {"point" if traits.has_point else "comma" for traits in marked}
    conventions = [CONVENTIONS[name] for name in (hints.trained, hints.file) if name]
    # One that was never seen to group digits says nothing about the other mark.
    votes = {each.reading for each in conventions if each.grouped or marks == {each.reading}}
    if not votes:
        return _customary_mark(forms, marks, semicolons=read.separator == ";")
    may_have_been_typed = hints.typed and any(each.has_point and not each.unit for each in marked)
    if len(votes) > 1 or (votes == {"comma"} and may_have_been_typed):
        return None
    return votes.pop()


def _customary_mark(forms: Forms, marks: set[str], *, semicolons: bool) -> str | None:
    marked = [traits for traits in forms if traits.is_marked]
    if marks == {"comma"}:
        return "point" if all(traits.leading_dollar for traits in marked) else None
    if marks != {"point"} or semicolons:
        return None
    # Three decimals are ordinary in measurements and in petrol prices, but not in other money.
    in_money = [traits for traits in marked if traits.unit not in ("", "%")]
    if any(traits.ends_in_zero or not traits.leading_dollar for traits in in_money):
        return None
    uneven = any(traits.ends_in_zero for traits in marked) and len(marked) < len(forms)
    return None if uneven else "point"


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
    """Days taken for years spread the dates over three decades. Nothing less settles it."""
    day_first = reduce(Span.joined, (form.day_first for form in forms.values()))
    year_first = reduce(Span.joined, (form.year_first for form in forms.values()))
    as_days, as_years = day_first.high - day_first.low, year_first.high - year_first.low
    if as_years < _MONTH_AS_YEARS or as_years < _CLEARLY_LONGER * as_days:
        raise DataError(
            f"{_first(forms, lambda traits: traits.day_or_year)} could have the day or the year "
            "first. Set read.year_first to true or false."
        )


def _first(forms: Forms, wanted: Callable[[Traits], bool]) -> Example:
    return min(form.first for traits, form in forms.items() if wanted(traits))
