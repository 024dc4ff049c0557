"""A bar on standard error, for a caller who asks for one.

The outermost `stage` that is shown owns a bar, and leaves it as a line. Stages within it only add
their names to it, so the code that reports needs to know nothing of who is watching.
"""

import math
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, NamedTuple, NoReturn

if TYPE_CHECKING:
    from tqdm import tqdm

_FORMAT = "{elapsed} |{bar:16}| {desc}"


class _Shown(NamedTuple):
    bar: "tqdm[NoReturn]"
    names: tuple[str, ...]


_SHOWN: ContextVar[_Shown | None] = ContextVar("shown", default=None)


@contextmanager
def stage(name: str, *, show: bool = False) -> Iterator[None]:
    """Name a part of the work. With `show`, draw a bar for it if none is being drawn already."""
    outer = _SHOWN.get()
    if outer is None and not show:
        yield
        return
    from tqdm import tqdm

    bar = (
        outer.bar
        if outer
        else tqdm(desc=name, total=1, file=sys.stderr, bar_format=_FORMAT, miniters=0)
    )
    names = (*(outer.names if outer else ()), name)
    token = _SHOWN.set(_Shown(bar, names))
    try:
        _report(0, "starting")
        yield
        if outer is None:
            bar.n = 1
    finally:
        _SHOWN.reset(token)
        if outer is None:
            bar.close()


def end_line() -> None:
    """Leave the bar's line as it is, so that other output can follow. It goes on below that."""
    if shown := _SHOWN.get():
        shown.bar.refresh()
        print(file=sys.stderr)


def _report(share: float, text: str) -> None:
    if shown := _SHOWN.get():
        shown.bar.set_description_str(f"{', '.join(shown.names)}: {text}", refresh=False)
        shown.bar.update(min(1.0, max(0.0, share)) - shown.bar.n)


def report_count(unit: str, done: int, total: int | None) -> None:
    """Say how many epochs or batches are done, of a total that may be unknown."""
    _report(done / total if total else 0, f"{unit} {done:,}" + (f" of {total:,}" if total else ""))


def report_distance(epoch: int, distance: float, goal: float) -> None:
    """Say how far a fit is from the optimum, relatively. The bar counts the digits gained."""
    if _SHOWN.get():
        distance = min(1.0, distance)
        share = math.log(max(distance, goal)) / math.log(goal)
        _report(share, f"epoch {epoch}, distance left about {distance:.0e}")
