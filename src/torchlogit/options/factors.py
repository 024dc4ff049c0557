"""A formula's factors: a column, perhaps inside some of a fixed set of functions."""

import re
from dataclasses import dataclass, replace
from itertools import pairwise

from torchlogit import limits
from torchlogit.errors import ConfigError, listing, quote
from torchlogit.options import checks

TRANSFORMS = ("log", "log1p", "sqrt")
LINE = "line"  # the shape of a plain number that is to be learnt as a curve
_MOST_TRANSFORMS = 4
_CALL = re.compile(r"(\w+)\((.*)\)", re.DOTALL)
_COLUMN = re.compile(r"`([^`]+)`|([\w.]+)")
# What is inside a call, and then one number or list, which may be given by a keyword.
_WITH_SIZE = re.compile(r"(.*?),\s*(?:(\w+)\s*=)?([^`=,\[\]()]+|\s*\[[^\[\]]*\]\s*)", re.DOTALL)
_KEYWORDS = {"spline": ("df",), "poly": ("degree",), "bins": ("count", "edges")}
_SIZES = {
    "spline": checks.integer(1, limits.CURVE_FREEDOM),
    "poly": checks.integer(1, limits.POLYNOMIAL_DEGREE),
    "bins": checks.integer(2, limits.BINS),
}
_EDGES = checks.several(checks.number(-float("inf")))


@dataclass(frozen=True)
class Factor:
    column: str
    transforms: tuple[str, ...] = ()  # the innermost first
    shape: str | None = None  # "spline", "poly", "bins", "C" or LINE
    size: int | tuple[float, ...] = 0  # the shape's freedom, degree, count or edges

    @property
    def name(self) -> str:
        name = self.column
        for transform in self.transforms:
            name = f"{transform}({name})"
        if self.shape in (None, "C", LINE):
            return name
        if isinstance(self.size, int):
            return f"{self.shape}({name}, {self.size})"
        return f"{self.shape}({name}, [{', '.join(f'{edge:.15g}' for edge in self.size)}])"

    @property
    def is_plain(self) -> bool:
        return not self.transforms and self.shape in (None, "C")


def read_call(text: str) -> Factor:
    """Such as `spline(log(x), 4)`. The text is only matched against patterns, and never run."""
    call = _CALL.fullmatch(text.strip())
    function, inner = call.groups() if call else (None, "")
    if function in _SIZES:
        parts = _WITH_SIZE.fullmatch(inner)
        keywords = _KEYWORDS[function]
        if not parts or parts[2] not in (None, *keywords):
            raise _fault(text, f"write it as {function}(column, {' or '.join(keywords)})")
        return replace(_value(parts[1], text), shape=function, size=_size(function, parts[3], text))
    if function != "C":
        return _value(text, text)
    if (factor := _value(inner, text)).transforms:
        raise _fault(text, "C takes a column as it is")
    return replace(factor, shape="C")


def _value(text: str, whole: str) -> Factor:
    """A column, inside any transforms."""
    transforms: list[str] = []
    while (call := _CALL.fullmatch(text.strip())) and call[1] in TRANSFORMS:
        transforms, text = [call[1], *transforms], call[2]
        if len(transforms) > _MOST_TRANSFORMS:
            raise _fault(whole, f"at most {_MOST_TRANSFORMS} functions can be nested")
    if column := _COLUMN.fullmatch(text.strip()):
        return Factor(column[1] or column[2], tuple(transforms))
    if text.strip().startswith("offset("):
        raise _fault(whole, "give an offset with the option offset")
    if text.strip().startswith("cbind("):
        raise _fault(whole, "put the successes on the left, and give the option trials")
    if "^" in text or "**" in text:
        raise _fault(whole, "a formula has no arithmetic. For a square, write poly(column, 2)")
    functions = listing([*_SIZES, "C", *TRANSFORMS])
    raise _fault(
        whole,
        f"a formula has no arithmetic, and its only functions are {functions}. Put an odd column "
        "name in backticks",
    )


def _size(function: str, text: str, whole: str) -> int | tuple[float, ...]:
    text = text.strip()
    if function != "bins" or not text.startswith("["):
        try:
            return _SIZES[function](text)
        except ValueError as error:
            raise _fault(whole, f"its {_KEYWORDS[function][0]} must be {error}") from None
    try:
        edges = _EDGES(text[1:-1].split(","))
    except ValueError:
        edges = []
    if not 0 < len(edges) < limits.BINS or any(a >= b for a, b in pairwise(edges)):
        raise _fault(whole, f"its edges must be fewer than {limits.BINS:,} increasing numbers")
    return tuple(edges)


def _fault(text: str, cause: str) -> ConfigError:
    return ConfigError(f"The formula cannot have {quote(text)}: {cause}.")
