"""Sharing a process with the caller's threads, and outliving a fork."""

import os
import re
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from functools import cache
from typing import cast

from torchlogit.errors import TorchlogitError

_IMPORTING_PROCESS = os.getpid()
_PATIENCE_SECONDS = 2  # for work that takes milliseconds

Context = Callable[[], AbstractContextManager[None]]


def shared(context: Context) -> Context:
    """For a context that changes a process-wide setting: the first thread in enters it, and the
    last one out leaves it. Otherwise one thread would put back what another had changed.
    """
    lock = threading.Lock()
    stack = ExitStack()
    users = 0

    @contextmanager
    def sharing() -> Iterator[None]:
        nonlocal users
        with lock:
            if not users:
                stack.enter_context(context())
            users += 1
        try:
            yield
        finally:
            with lock:
                users -= 1
                if not users:
                    stack.close()

    return sharing


@contextmanager
def ignoring(message: str = "", module: str = "") -> Iterator[None]:
    """Ignore some warnings. Unlike `catch_warnings`, this leaves other threads' filters alone."""
    entry = ("ignore", re.compile(message), Warning, re.compile(module), 0)
    filters = cast("list[object]", warnings.filters)
    filters.insert(0, entry)
    try:
        yield
    finally:
        with suppress(ValueError):  # the caller may have reset the filters meanwhile
            filters.remove(entry)


def is_forked() -> bool:
    """Whether this process was forked after torchlogit was imported.

    A library's threads are not copied into the child, where it would wait for them for ever.
    """
    return os.getpid() != _IMPORTING_PROCESS


def require_polars_threads() -> None:
    """Call this before work that polars shares among its threads."""
    if is_forked() and not _polars_answers(os.getpid()):
        raise TorchlogitError(
            "This process was forked from one that had already used polars, which cannot work "
            'after a fork. Start it with multiprocessing.get_context("spawn").'
        )


@cache
def _polars_answers(process: int) -> bool:
    """Only trying shows whether the parent had started its threads. One try serves a process."""
    import polars as pl

    def work() -> None:
        pl.read_csv(b"a\n1\n1\n").lazy().group_by("a").len().sort("a").collect()

    trial = threading.Thread(target=work, daemon=True)
    trial.start()
    trial.join(_PATIENCE_SECONDS)
    return not trial.is_alive()
