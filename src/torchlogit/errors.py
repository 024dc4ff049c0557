"""What can go wrong, and the helpers that word it."""

import difflib
import inspect
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_MUTED = ContextVar("muted", default=False)


class TorchlogitError(Exception):
    """The base of every error a user can cause."""


class ConfigError(TorchlogitError, ValueError):
    """An option is unknown, out of range, or at odds with another."""


class DataError(TorchlogitError, ValueError):
    """The data cannot be read or used as it is."""


class ModelFileError(TorchlogitError):
    """A model file is missing, damaged, or from a later version."""


class ConvergenceError(TorchlogitError):
    """Training did not reach the optimum."""


class SeparationError(ConvergenceError):
    """The classes are separated, so an unpenalised fit has no finite optimum."""


class MissingExtraError(TorchlogitError, ImportError):
    """An optional dependency is not installed."""

    def __init__(self, package: str, extra: str) -> None:
        super().__init__(f"This needs {package}: pip install {package} (the [{extra}] extra).")


class TorchlogitWarning(UserWarning):
    """Something was decided on the user's behalf, or deserves a look."""


class DataWarning(TorchlogitWarning):
    """Rows or columns were left out, merged or read in a way that deserves a look."""


class LeakWarning(TorchlogitWarning):
    """A column predicts the target so well that it may not be known at prediction time."""


class UnseenValueWarning(TorchlogitWarning):
    """Rows being scored hold something that the training rows did not."""


class OptionWarning(TorchlogitWarning):
    """An option could not have its usual effect."""


class ConvergenceWarning(TorchlogitWarning):
    """A Trainer stopped a fit short of the optimum."""


class InferenceWarning(TorchlogitWarning):
    """A coefficient cannot be estimated, or standard errors are absent or need care."""


class MetricWarning(TorchlogitWarning):
    """A metric is undefined, or a threshold rests on few rows."""


def warn(category: type[TorchlogitWarning], message: str) -> None:
    """Warn at the line of the user's code that called us."""
    if _MUTED.get():
        return
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_globals.get("__name__", "").startswith(("torchlogit", "contextlib")):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)


@contextmanager
def muted(condition: bool = True) -> Iterator[None]:
    """Give none of our warnings, in this thread alone, if the condition holds."""
    token = _MUTED.set(condition or _MUTED.get())
    try:
        yield
    finally:
        _MUTED.reset(token)


@contextmanager
def blaming(part: str) -> Iterator[None]:
    """Begin any error of ours with the name of the fold or fit that it came from."""
    try:
        yield
    except TorchlogitError as error:
        raise type(error)(f"{part}: {error}") from None


def printable(value: object, limit: int = 80) -> str:
    """A user's text on one line, with control characters spelt out so no terminal obeys them."""
    text = str(value)
    text = text if len(text) <= limit else text[: limit - 1] + "…"
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def quote(value: object) -> str:
    return f'"{printable(value)}"' if isinstance(value, str) else printable(value)


def listing(values: Iterable[object], limit: int = 10) -> str:
    values = list(values)
    shown = ", ".join(map(quote, values[:limit]))
    return shown if len(values) <= limit else f"{shown} and {len(values) - limit:,} more"


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}" + ("" if number == 1 else "s")


def suggest(name: object, known: Iterable[object]) -> str:
    """A sentence naming the nearest known name, or all of them when none is near."""
    names = [str(each) for each in known]
    close = difflib.get_close_matches(str(name)[:200], names[:5000], n=1)
    return f"Did you mean {quote(close[0])}?" if close else f"There are: {listing(names, 40)}."
