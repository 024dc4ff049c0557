"""The two readings of a written number: with a decimal point, and with a decimal comma."""

import polars as pl

_CODES = "USD|EUR|GBP|JPY|CNY|RMB|INR|CHF|CAD|AUD|NZD|SEK|NOK|DKK|PLN|CZK|HUF|RUB|BRL|MXN|ZAR|KRW"
_CURRENCY = rf"(?:US|CA|AU|NZ|HK|[ACRS])?\$|\p{{Sc}}|{_CODES}|kr\.?|zł|Kč|Rs\.?|元|円"
_UNIT = rf"%|{_CURRENCY}"
_AFFIXES = rf"(?:[\s()+-]|{_UNIT})*"
_DIGITS = r"[0-9.,](?:[0-9.,eE+\s'\u2019-]*?[0-9.,])??|(?i:inf|infinity)"
_CELL = rf"^(?<before>{_AFFIXES})(?<digits>{_DIGITS})(?<after>{_AFFIXES})$"
# With its unit taken out and N for its digits, a number has one of these shapes.
_POSITIVE, _NEGATIVE = ["N", "+N"], ["-N", "N-", "(N)"]
_MINUS_SIGNS = "[\N{MINUS SIGN}\N{EN DASH}]"
_ACCOUNTING_ZERO = rf"^({_CURRENCY})\s*-+$|^-+\s*({_CURRENCY})$"  # as spreadsheets show it
_NO_CENTS = r"([0-9][.,])-+"  # 12,- is twelve, as in Germany
# A time of day or a duration. Without its seconds, 10:30 could be hours or minutes.
_CLOCK = (
    r"^(?:(?<days>-?[0-9]+) days?,? \+?)?"
    r"(?<hours>[0-9]+):(?<minutes>[0-5][0-9]):(?<seconds>[0-5][0-9](?:\.[0-9]+)?)$"
)
_SECONDS = {"days": 86_400, "hours": 3600, "minutes": 60, "seconds": 1}
# As in France and Switzerland.
_SPACED_THOUSANDS = r"^[1-9][0-9]{0,2}(?:[\s'\u2019][0-9]{3})+(?:[.,][0-9]*)?$"
_SPACES = r"[\s'\u2019]"
_WRITTEN_WITH_A_POINT = r"^[-+(\s]*(?:(?:US|CA|AU|NZ|HK|[ACS])?\$|[£¥₹])"  # wherever these lead
# Such as 007, 12E3, or +4712345678.
_PADDED = r"^0[0-9]+\.[0-9]+$"
_CODE = r"^(?:0[0-9]+|[0-9]+E[0-9]+|\+[0-9][0-9 ]{7,})$"


def number_readings(values: pl.Series) -> pl.DataFrame:
    """For each trimmed text: its value under each decimal mark, and how it is written.

    `point` and `comma` are null where they do not fit. The other columns are those of `Traits`.
    """
    text = pl.col("text").str.replace_all(_MINUS_SIGNS, "-")
    text = text.str.replace(_ACCOUNTING_ZERO, "${1}${2}0").str.replace(_NO_CENTS, "${1}00")
    before, digits, after = pl.col("before"), pl.col("digits"), pl.col("after")
    unspaced = digits.str.replace_all(_SPACES, "")
    outline = pl.concat_str(before, pl.lit("N"), after).str.replace_all(r"\s", "")
    parts = (
        values.to_frame("text")
        .with_columns(parts=text.str.extract_groups(_CELL), clock=_seconds(text))
        .unnest("parts")
        .with_columns(
            digits=pl.when(digits.str.contains(_SPACED_THOUSANDS)).then(unspaced).otherwise(digits),
            unit=pl.concat_str(before, after).str.extract(_UNIT, 0).fill_null(""),
            shape=outline.str.replace(_UNIT, ""),
        )
    )
    return parts.select(
        point=_value(".", ",").fill_null(pl.col("clock")),
        comma=_value(",", ".").fill_null(pl.col("clock")),
        has_point=digits.str.contains(".", literal=True),
        has_comma=digits.str.contains(",", literal=True),
        ends_in_zero=digits.str.contains(r"[.,][0-9]{2}0$"),
        unit="unit",
        leading_dollar=pl.col("text").str.contains(_WRITTEN_WITH_A_POINT),
        code=pl.col("text").str.contains(_CODE),
        padded=pl.col("text").str.contains(_PADDED),
    )


def _value(decimal: str, grouping: str) -> pl.Expr:
    digits, shape = pl.col("digits"), pl.col("shape")
    fitting = pl.when(digits.str.contains(_pattern(f"[{decimal}]", f"[{grouping}]"))).then(digits)
    size = fitting.str.replace_all(grouping, "", literal=True).str.replace(",", ".")
    sign = pl.when(shape.is_in(_POSITIVE)).then(1.0).when(shape.is_in(_NEGATIVE)).then(-1.0)
    divisor = pl.when(pl.col("unit") == "%").then(100.0).otherwise(1.0)
    return sign * size.cast(pl.Float64, strict=False) / divisor


def _seconds(text: pl.Expr) -> pl.Expr:
    parts = text.str.extract_groups(_CLOCK).struct
    amounts = [parts[name].cast(pl.Float64) * size for name, size in _SECONDS.items()]
    return pl.when(parts["hours"].is_not_null()).then(pl.sum_horizontal(amounts))


def _pattern(decimal: str, grouping: str) -> str:
    ungrouped = rf"(?:[0-9]+{decimal}?[0-9]*|{decimal}[0-9]+)(?:e[+-]?[0-9]+)?"
    in_threes = rf"[1-9][0-9]{{0,2}}(?:{grouping}[0-9]{{3}})+"
    as_in_india = r"[1-9][0-9]?(?:,[0-9]{2})+,[0-9]{3}" if grouping == "[,]" else in_threes
    return rf"(?i)^(?:{ungrouped}|(?:{in_threes}|{as_in_india})(?:{decimal}[0-9]*)?|inf|infinity)$"
