"""Dates and times as people write them, turned into days since 1970."""

import polars as pl

DAY_FIRST = "day first"
MONTH_FIRST = "month first"
SECONDS_PER_DAY = 86_400

_DATE_AND_TIME = (
    r"(?i)^(?<date>.+?)"
    r"(?:(?:T|,?\s+)(?<hour>\d{1,2}):(?<minute>\d\d)(?::(?<second>\d\d(?:\.\d+)?))?\s*"
    r"(?<half>[ap]m)?\s*"
    r"(?:Z|UTC|(?<zone_sign>[+-])(?<zone_hour>\d\d):?(?<zone_minute>\d\d)?)?)?$"
)
_WEEKDAY = r"(?i)^(mon|tue|wed|thu|fri|sat|sun)[a-z]*,? "
_ORDINAL = r"(?i)(\d)(st|nd|rd|th)\b"
_PUNCTUATION = r"[-/.,\s]+"
_MONTH_NAME = r"([A-Za-z]{3})[A-Za-z]*"

# The forms of a tidied date, as strptime writes them, in the order in which they are tried.
_CERTAIN_FORMS = ("%Y %m %d", "%Y %b %d", "%d %b %Y", "%d %b %y", "%b %d %Y", "%b %d %y")
_ORDERED_FORMS = {DAY_FIRST: ("%d %m %Y", "%d %m %y"), MONTH_FIRST: ("%m %d %Y", "%m %d %y")}
# strptime alone is too lenient: it would take "24" for the year 24.
_SHAPES = {"%Y": r"\d{4}", "%y": r"\d\d", "%m": r"\d{1,2}", "%d": r"\d{1,2}", "%b": "[A-Za-z]{3}"}


def date_readings(values: pl.Series, day_first: bool | None) -> dict[str, pl.Series]:
    """The values under each order that `day_first` allows, in UTC where a zone is given."""
    parts = values.str.extract_groups(_DATE_AND_TIME).struct.unnest()
    parts = parts.with_columns(date=_tidied(pl.col("date")))
    orders = list(_ORDERED_FORMS)
    if day_first is not None:
        orders = [DAY_FIRST if day_first else MONTH_FIRST]
    readings = {}
    for order in orders:
        days = pl.coalesce(_days(form) for form in (*_CERTAIN_FORMS, *_ORDERED_FORMS[order]))
        readings[order] = parts.select(days + _fraction_of_day()).to_series()
    return readings


def _tidied(date: pl.Expr) -> pl.Expr:
    """Three words, such as "1 Feb 2024" for "Thursday, 1st February 2024"."""
    date = date.str.replace(_WEEKDAY, "")
    date = date.str.replace(_ORDINAL, "$1")
    date = date.str.replace_all(_PUNCTUATION, " ")
    date = date.str.replace(_MONTH_NAME, "$1")
    return date.str.strip_chars()


def _days(form: str) -> pl.Expr:
    """Null where the tidied date does not have this form."""
    shape = " ".join(_SHAPES[code] for code in form.split())
    fitting = pl.when(pl.col("date").str.contains(f"^{shape}$")).then("date")
    return fitting.str.to_date(form, strict=False).cast(pl.Float64)


def _fraction_of_day() -> pl.Expr:
    afternoon = (pl.col("half").str.to_lowercase() == "pm").cast(
        pl.Float64
    )  # null without am or pm
    hours = (_part("hour") % 12 + 12 * afternoon).fill_null(_part("hour"))
    zone_sign = pl.when(pl.col("zone_sign") == "-").then(-1).otherwise(1)
    zone_minutes = (60 * _part("zone_hour") + _part("zone_minute")) * zone_sign
    minutes = 60 * hours + _part("minute") - zone_minutes
    return (60 * minutes + _part("second")) / SECONDS_PER_DAY


def _part(name: str) -> pl.Expr:
    """A number from the time, or 0 where it is left out."""
    return pl.col(name).cast(pl.Float64, strict=False).fill_null(0)
