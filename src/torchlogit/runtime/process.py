"""Sharing a process with the caller's threads, and outliving a fork."""

import functools
import os
import re
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from typing import TYPE_CHECKING, cast

from torchlogit.errors import TorchlogitError

_IMPORTING_PROCESS = os.getpid()
_PATIENCE_SECONDS = 2  # for work that takes milliseconds

Context = Callable[[], AbstractContextManager[None]]

if TYPE_CHECKING:
    from functools import cached_property as cached_property
else:

    class cached_property(functools.cached_property):
        """As in Python 3.12. Before that, all instances shared a lock: lanes would wait on it in
        turn, and a forked child for ever.
        """

        def __get__(self, instance: object, owner: type | None = None) -> object:
            if instance is None:
                return self
            return vars(instance).setdefault(self.attrname, self.func(instance))


def fork_safe_lock(in_child: Callable[[], None] = lambda: None) -> threading.Lock:
    """Return a lock that a fork waits for, since the child would lack the thread that held it."""
    lock = threading.Lock()

    def after_in_child() -> None:
        lock.release()
        in_child()

    if hasattr(os, "register_at_fork"):  # Windows has no fork
        os.register_at_fork(
            before=lock.acquire, after_in_parent=lock.release, after_in_child=after_in_child
        )
    return lock


def shared(context: Context) -> Context:
    """For a context that changes a process-wide setting: the first thread in enters it, and the
    last one out leaves it. Otherwise one thread would put back what another had changed.
    """
    stack, users = ExitStack(), set[object]()

    def forget_users() -> None:
        users.clear()
        stack.close()

    lock = fork_safe_lock(forget_users)

    @contextmanager
    def sharing() -> Iterator[None]:
        user = object()
        try:
            with lock:
                if not users:
                    stack.enter_context(context())
                users.add(user)
            yield
        finally:
            with lock:
                users.discard(user)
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


@functools.cache
def _polars_answers(process: int) -> bool:
    """Only trying shows whether the parent had started its threads. One try serves a process."""
    import polars as pl

    def work() -> None:
        pl.read_csv(b"a\n1\n1\n").lazy().group_by("a").len().sort("a").collect()

    trial = threading.Thread(target=work, daemon=True)
    trial.start()
    trial.join(_PATIENCE_SECONDS)
    return not trial.is_alive()
