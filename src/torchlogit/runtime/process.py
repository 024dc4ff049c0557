"""Sharing a process with the caller's threads, and outliving a fork."""

import os
import re
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from typing import cast

from torchlogit.errors import TorchlogitError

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


class ThreadPool:
    """A library's threads. A forked child has none of them, and would wait for them for ever."""

    def __init__(self) -> None:
        self._owner: int | None = None

    def is_lost(self) -> bool:
        """Whether another process started them. Asking counts as starting them."""
        self._owner = self._owner or os.getpid()
        return self._owner != os.getpid()


TORCH_THREADS = ThreadPool()
_POLARS_THREADS = ThreadPool()


def require_polars_threads() -> None:
    """Call this before work that polars shares among its threads."""
    if _POLARS_THREADS.is_lost():
        raise TorchlogitError(
            "This process was forked from one that had already read a table, and polars cannot "
            'work after a fork. Start it with multiprocessing.get_context("spawn").'
        )
