"""The three readings of a written date, as days since 1970: day, month or year first."""

import datetime

import numpy as np
import polars as pl

SECONDS_PER_DAY = 86_400
POSIX_LATEST_YEAR = 2068  # strptime's last reading of a two-digit year
MAY_BE_A_DATE = r"[0-9][-/.][0-9]+[-/.][0-9]|[A-Za-z]{3}.*[0-9]{2}"

_NAMES = "january february march april may june july august september october november december"
_MONTHS = {
    spelling: str(number)
    for number, name in enumerate(_NAMES.split(), 1)
    for spelling in (name, name[:3], "sept" if name == "september" else name)
}
_MONTH = "|".join(_MONTHS)
_WEEKDAY = r"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*\.?,? )?"
_PART = rf"[0-9]{{1,4}}|{_MONTH}"
_ORDINAL = r"(?:st|nd|rd|th)?"
_GAP = r"(?: of |[-/.,\s]*)"
_TIME = (
    r"(?:t|:|,?\s+)(?<hour>[01]?[0-9]|2[0-4]):(?<minute>[0-5][0-9])"
    r"(?::(?<second>[0-6][0-9](?:\.[0-9]+)?))?\s*(?<half>[ap]m)?\s*"
    r"(?:z|utc|gmt|(?<zone_sign>[+-])(?<zone_hour>[01][0-9]):?(?<zone_minute>[0-5][0-9])?)?"
)
_CELL = (
    rf"^{_WEEKDAY}(?<date>(?<a>{_PART}){_ORDINAL}{_GAP}(?<b>{_PART}){_ORDINAL}{_GAP}"
    rf"(?<c>[0-9]{{1,4}}))\.?(?:{_TIME})?$"
)
# Three numbers are a date only if written so. Otherwise 1.2.10 would be one, and 1 2 30 too.
_IN_NUMBERS = (
    r"^(?:[0-9]+/[0-9]+/[0-9]+|[0-9]+-[0-9]+-[0-9]+|[0-9]{2}\.[0-9]{2}\.[0-9]{2}"
    r"|[0-9]{4}\. ?[0-9]+\. ?[0-9]+|[0-9]+\. ?[0-9]+\. ?[0-9]{4})$"
)
_WITH_A_NAME = r"[0-9][a-z ]*[-/.,\s]*[a-z]{3}|[a-z]{3}[^0-9]*[0-9]+[^0-9]+[0-9]"
_COMPACT = r"^\s*([0-9]{4})([0-9]{2})([0-9]{2})(?:\.0)?\s*$"
_MONTH_ALONE = r"^([0-9]{4}-[0-9]{2})$"
_QUARTERS = 4
_YEAR_DIGITS, _SHORT_YEAR_DIGITS, _CENTURY = 4, 2, 100


def date_readings(values: pl.Series, latest_year: int | None) -> pl.DataFrame:
    """For each trimmed text, its time under each order, in UTC where a zone is given.

    `day_first`, `month_first` and `year_first` are null where they do not fit. A date whose order
    is plain fits all three. `century_last` and `century_first` say that a two-digit year in that
    place could be of the last century or of this one.
    """
    a, b, c, date = pl.col("a"), pl.col("b"), pl.col("c"), pl.col("date")
    parts = values.str.to_lowercase().str.extract_groups(_CELL).struct.unnest()
    parts = parts.with_columns(
        a.replace(_MONTHS),
        b.replace(_MONTHS),
        named_first=a.is_in(list(_MONTHS)),
        named_second=b.is_in(list(_MONTHS)),
        time=pl.when(date.str.contains(f"{_IN_NUMBERS}|{_WITH_A_NAME}")).then(_fraction_of_day()),
    )
    parts = parts.with_columns(
        dmy=_days(c, b, a, latest_year),
        mdy=_days(c, a, b, latest_year),
        ymd=_days(a, b, c, latest_year),
    )

    def reading(in_doubt: str) -> pl.Expr:
        iso = pl.when(a.str.len_bytes() == _YEAR_DIGITS).then("ymd")
        plain = iso.when("named_first").then("mdy").when("named_second").then("dmy")
        return plain.otherwise(in_doubt) + pl.col("time")

    named = pl.col("named_first") | pl.col("named_second")
    short_first = a.str.len_bytes() < _YEAR_DIGITS
    return parts.select(
        day_first=reading("dmy"),
        month_first=reading("mdy"),
        year_first=reading("ymd"),
        century_last=short_first & _has_two_centuries(c, latest_year),
        century_first=_has_two_centuries(pl.when(named).then(c).otherwise(a), latest_year),
    )


def written_out(cells: pl.Series) -> pl.Series:
    """In a column that is known to hold dates, 20240131, 2024-01 and 2024Q1 are dates too."""
    text = (
        pl.col("cells").str.replace(_COMPACT, "${1}-${2}-${3}").str.replace(_MONTH_ALONE, "$1-01")
    )
    for quarter in range(_QUARTERS):
        text = text.str.replace(rf"^(\d{{4}})Q{quarter + 1}$", f"${{1}}-{3 * quarter + 1}-01")
    return cells.to_frame("cells").select(text).to_series()


def _days(year: pl.Expr, month: pl.Expr, day: pl.Expr, latest_year: int | None) -> pl.Expr:
    latest = latest_year or POSIX_LATEST_YEAR
    number, digits = year.cast(pl.Int32), year.str.len_bytes()
    written = pl.when((digits == _YEAR_DIGITS) & ~year.str.starts_with("0")).then(number)
    full = written.when(digits == _SHORT_YEAR_DIGITS).then(latest - (latest - number) % _CENTURY)
    text = pl.concat_str(full, month, day, separator="-")
    return text.str.to_date("%Y-%m-%d", strict=False).cast(pl.Float64)


def _has_two_centuries(year: pl.Expr, latest_year: int | None) -> pl.Expr:
    """55 may be a birth or an expiry. For other years, strptime's reading is in the past."""
    if latest_year is not None:
        return pl.lit(False)
    in_this_century = 2000 + year.cast(pl.Int32)
    in_future = in_this_century.is_between(datetime.date.today().year + 1, POSIX_LATEST_YEAR)
    return (year.str.len_bytes() == _SHORT_YEAR_DIGITS) & in_future


def _fraction_of_day() -> pl.Expr:
    afternoon = (pl.col("half") == "pm").cast(pl.Float64)  # null without am or pm
    hours = (_part("hour") % 12 + 12 * afternoon).fill_null(_part("hour"))
    zone_sign = pl.when(pl.col("zone_sign") == "-").then(-1).otherwise(1)
    zone_minutes = (60 * _part("zone_hour") + _part("zone_minute")) * zone_sign
    minutes = 60 * hours + _part("minute") - zone_minutes
    return (60 * minutes + _part("second")) / SECONDS_PER_DAY


def _part(name: str) -> pl.Expr:
    """A number from the time, or 0 where it is left out."""
    return pl.col(name).cast(pl.Float64, strict=False).fill_null(0)


def as_moments(days: np.ndarray) -> np.ndarray:
    """Return days since 1970 as NumPy's times, to the microsecond. NaN becomes NaT."""
    return (days * (SECONDS_PER_DAY * 1e6)).round().astype("datetime64[us]")
