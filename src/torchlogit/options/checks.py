"""Converters for option values.

Each takes a Python value, or the text that a flag or a YAML file gives for it, and returns the
typed value or raises `ValueError` with what it expects.
"""

import codecs
import math
import numbers
import os
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeGuard, TypeVar

from torchlogit import limits
from torchlogit.errors import ConfigError, quote
from torchlogit.options.keywords import Label

T = TypeVar("T")
Check = Callable[[Any], Any]
_LARGEST_INTEGER = 2**62  # well within int64
BOOLEANS = dict.fromkeys(("true", "yes", "on", "1"), True) | dict.fromkeys(
    ("false", "no", "off", "0"), False
)


def number(
    low: float, high: float = math.inf, *, strict: bool = False
) -> Callable[[object], float]:
    def check(value: Any) -> float:
        try:
            result = math.nan if isinstance(value, bool) else float(value)
        except (TypeError, ValueError, OverflowError, RuntimeError):
            result = math.nan
        if math.isfinite(result) and (low < result < high if strict else low <= result <= high):
            return result
        if low == -math.inf:
            raise ValueError("a finite number")
        if high == math.inf:
            raise ValueError(f"a number {'above' if strict else 'of at least'} {low:g}")
        between = "strictly between" if strict else "between"
        raise ValueError(f"a number {between} {low:g} and {high:g}")

    return check


def integer(low: int, high: int = _LARGEST_INTEGER) -> Callable[[object], int]:
    def check(value: Any) -> int:
        whole = isinstance(value, numbers.Integral) and value is not True
        if (whole or re.fullmatch(r"[0-9]{1,19}", str(value))) and low <= int(value) <= high:
            return int(value)
        upper = f" to {high}" if high < _LARGEST_INTEGER else ""
        raise ValueError(f"a whole number from {low}{upper}")

    return check


def choice(*names: str) -> Callable[[object], str]:
    def check(value: Any) -> str:
        if isinstance(value, str) and value.lower() in names:
            return value.lower()
        raise ValueError(" or ".join(f'"{name}"' for name in names))

    return check


def either(*checks: Check) -> Check:
    def check(value: Any) -> Any:
        expected = []
        for each in checks:
            try:
                return each(value)
            except ValueError as error:
                expected.append(str(error))
        raise ValueError(", or ".join(expected))

    return check


def is_list(value: object) -> TypeGuard[Sequence[Any]]:
    """Say whether it is any sequence but text, such as a tuple or Hydra's `ListConfig`."""
    return isinstance(value, Sequence) and not isinstance(value, str | bytes)


def several(each: Check) -> Check:
    def check(values: Any) -> list[Any]:
        values = values.tolist() if hasattr(values, "tolist") else values
        if not is_list(values) or not values:
            raise ValueError("a list of them")
        return [each(value) for value in values]

    return check


def mapping(each: Check) -> Check:
    def check(values: Any) -> dict[Any, Any]:
        if not isinstance(values, Mapping):
            raise ValueError("a mapping such as {key: value}")
        return {key: each(value) for key, value in values.items()}

    return check


def grid(value: object) -> dict[str, list[Any]]:
    """Each value is checked later, by the option that it is for."""
    try:
        return mapping(several(lambda each: each))(value)
    except ValueError:
        raise ValueError("a mapping from options to lists of their values") from None


def boolean(value: Any) -> bool:
    if str(value).lower() not in BOOLEANS:
        raise ValueError("true or false")
    return BOOLEANS[str(value).lower()]


def path(value: Any) -> Any:
    if not isinstance(value, str | os.PathLike):
        raise ValueError("a file name")
    return value


def label(value: Any) -> Any:
    value = _plain_number(value)
    if not isinstance(value, str | numbers.Real):
        raise ValueError("one label")
    return value


def labels(values: Any) -> list[Label]:
    values = values.tolist() if hasattr(values, "tolist") else values
    try:
        found = several(label)(values)
    except ValueError:
        found = []
    if not len(set(found)) == len(found) > 1:
        raise ValueError("a list of two or more different labels")
    return found


def model_or_path(value: Any) -> Any:
    if isinstance(value, str | os.PathLike):
        return name(value)
    if not hasattr(value, "feature_names"):
        raise ValueError("a Classifier or its file (Classifier.from_linear takes a layer)")
    return value


def name(value: Any) -> str:
    value = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not isinstance(value, str | numbers.Integral) or "\0" in str(value):
        raise ValueError("a name")
    return str(value)


def names(value: Any) -> list[str]:
    if isinstance(value, str | numbers.Integral):
        return [name(value)]
    if isinstance(value, Mapping):  # whose values would be dropped
        raise ValueError("a list of column names")
    try:
        return [name(each) for each in value]
    except (TypeError, ValueError):
        raise ValueError("a list of column names") from None


def text_columns(value: object) -> dict[str, dict[str, list[int]]]:
    """Each column with its ranges of n-grams, which are empty for single words."""
    expected = (
        "a list of columns, or {column: {words: [1, 2], chars: [2, 5]}} with ranges from 1 to "
        f"{limits.NGRAM}"
    )
    try:
        if not isinstance(value, Mapping):
            return {column: {} for column in names(value)}
        columns = {name(key): mapping(_size_range)(each or {}) for key, each in value.items()}
    except ValueError:
        raise ValueError(expected) from None
    if any(ranges.keys() - {"words", "chars"} for ranges in columns.values()):
        raise ValueError(expected)
    return columns


def _size_range(value: object) -> list[int]:
    fewest, most = several(integer(1, limits.NGRAM))(value)
    if fewest > most:
        raise ValueError
    return [fewest, most]


def rows(value: object) -> list[int]:
    """Return the numbers of some rows, from those or from a count of the first ones."""
    if is_list(value):
        return [integer(1, limits.SKIPPED_ROW)(each) for each in value]
    return list(range(1, 1 + integer(0, limits.SKIPPED_ROW)(value)))


def cell_texts(value: object) -> list[str]:
    values = value if is_list(value) or isinstance(value, set) else [value]
    if not all(isinstance(each, str | numbers.Real | None) for each in values):
        raise ValueError("a list of cell texts")
    return [str(each) for each in values if each is not None]  # YAML's null is missing already


def column_or_vector(value: Any) -> Any:
    if isinstance(value, Mapping) or not hasattr(value, "__len__"):
        raise ValueError("a column name or one value for each row")
    return value


def per_row_number(value: Any) -> Any:
    """A column, a vector, or one number for every row."""
    if isinstance(value, numbers.Real) or getattr(value, "ndim", None) == 0:
        return number(-math.inf)(value)
    return column_or_vector(value)


def device(value: Any) -> str:
    if not re.fullmatch(r"auto|cpu|mps(:0)?|cuda(:[0-9]{1,3})?", str(value)):
        raise ValueError('"auto", "cpu", "cuda", "cuda:N" or "mps"')
    return str(value)


def character(value: Any) -> str:
    value = "\t" if value in ("tab", "\\t") else value
    if not (isinstance(value, str) and re.fullmatch(r"[\t !-/:-@\[-`{-~]", value)):
        raise ValueError('one punctuation character, or "tab"')
    return value


def quote_mark(value: Any) -> str:
    if value in (None, False, "", "none", "None", "null", "false"):
        return ""
    if value not in ('"', "'"):
        raise ValueError("a quotation mark, or none")
    return str(value)


def encoding(value: Any) -> str:
    try:
        "a".encode(value)  # also refuses codecs that are not text encodings
    except (LookupError, TypeError, ValueError):
        raise ValueError('an encoding such as "utf-8", "cp1252" or "utf-16"') from None
    return codecs.lookup(value).name


def nesting(value: Any, depth: int = 0) -> Any:
    if depth and not is_list(value):
        return label(value)
    if not is_list(value) or len(value) != 2 or depth > limits.NESTING_DEPTH:
        raise ValueError("a nesting of pairs, each with exactly two members, such as [[A, B], C]")
    return [nesting(branch, depth + 1) for branch in value]


def goal(value: Any) -> dict[str, float]:
    keys = set(value) if isinstance(value, Mapping) else set()
    if keys == {"cost_fp", "cost_fn"}:
        return mapping(number(0, strict=True))(value)
    if keys in ({"min_precision"}, {"min_recall"}, {"max_fpr"}):
        return mapping(number(0, 1))(value)
    raise ValueError("{min_precision: P}, {min_recall: R}, {max_fpr: F}, {cost_fp: A, cost_fn: B}")


def fraction_or_data(value: Any) -> Any:
    if isinstance(value, numbers.Real) or (
        isinstance(value, str) and re.fullmatch(r"[-+]?[0-9.]+(e-?[0-9]+)?", value)
    ):
        return number(0, 1, strict=True)(value)
    return value


def limits_of(value: object) -> list[float | None]:
    """Return a least and a most, with None for no limit."""
    expected = "[low, high] with low <= high, and null or None for no limit"
    ends: Any = value.tolist() if hasattr(value, "tolist") else value
    if not is_list(ends) or len(ends) != 2:
        raise ValueError(expected)
    try:
        low, high = (
            sign * math.inf
            if str(end).lower() == "none"
            else float(str(end).replace(".inf", "inf"))
            for end, sign in zip(map(_plain_number, ends), (-1, 1), strict=True)
        )
    except ValueError:
        raise ValueError(expected) from None
    if not (low <= high and low < math.inf and high > -math.inf):
        raise ValueError(expected)
    return [end if math.isfinite(end) else None for end in (low, high)]


def _plain_number(value: Any) -> object:
    return value.item() if getattr(value, "ndim", None) == 0 else value


def bounds(value: object) -> list[float | None] | dict[str, list[float | None]]:
    if isinstance(value, Mapping):
        return {name(column): limits_of(ends) for column, ends in value.items()}
    return limits_of(value)


def shares(value: Any) -> dict[Any, float]:
    try:
        return mapping(number(0, 1, strict=True))(dict(value.items()))
    except (AttributeError, ValueError):
        raise ValueError("{label: share}, with each share strictly between 0 and 1") from None


def column_groups(value: object) -> Any:
    try:
        return either(choice("terms"), several(label))(value)
    except ValueError:
        raise ValueError('"terms", or a flat list with the group of each column') from None


def threshold(value: Any) -> Any:
    if isinstance(value, Mapping):
        return goal(value)
    return either(number(0, 1), several(number(0, 1)), choice("f1"), goal)(value)


penalty = either(number(0), choice("auto", "1se"), several(number(0, strict=True)))


def checked(name: str, check: Callable[[object], T], value: object) -> T:
    try:
        return check(value)
    except ConfigError:
        raise
    except ValueError as error:
        raise ConfigError(f"{name} must be {error}, not {quote(value)}.") from None
