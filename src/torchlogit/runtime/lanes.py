"""Work that runs side by side, on one single-threaded lane for each of torch's threads.

A library's own threads meet after every operation, and spin while they wait, so one busy core
stalls them all. A lane takes a whole chunk, class or fold, and the next when it is free. Results
come back in order, so sums do not depend on which lane did what.
"""

import math
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar, copy_context
from functools import cache
from itertools import islice
from typing import Generic, NamedTuple, TypeVar

import numpy as np
import torch
from threadpoolctl import ThreadpoolController

from torchlogit.runtime.process import shared

ItemT = TypeVar("ItemT")
ResultT = TypeVar("ResultT")

_WORTH_LANES = 2e6  # for less work no library starts its threads, so there are none to hold
_AHEAD = 6  # results for each lane that may wait for their turn, which bounds their memory


class _Lanes(NamedTuple):
    size: int  # with the caller's own thread, which is a lane too
    helpers: ThreadPoolExecutor
    hold: ExitStack  # on the libraries' threads


_OPEN: ContextVar[_Lanes | None] = ContextVar("lanes", default=None)
#: Within an item, an event for each `across` around it, which is set if that one is abandoned.
_ABANDONED: ContextVar[tuple[threading.Event, ...]] = ContextVar("abandoned", default=())
_SETTING = threading.RLock()  # held while torch's default number of threads is not the user's


@contextmanager
def lanes(work: float = math.inf) -> Iterator[None]:
    """Hold torch and NumPy to one thread, and let `across` use the cores in their place.

    `work` is that of a pass over the rows, as `kernels.product_work` gives it.
    """
    if _OPEN.get() or work < _WORTH_LANES:
        yield
        return
    with _SETTING:
        size = torch.get_num_threads()
    helpers = ThreadPoolExecutor(max(1, size - 1), "torchlogit", _use_one_thread, (size,))
    with ExitStack() as hold, helpers:
        hold.enter_context(_held(_Lanes(size, helpers, hold)))
        yield


@contextmanager
def _held(opened: _Lanes) -> Iterator[None]:
    token = _OPEN.set(opened)
    try:
        _use_one_thread(opened.size)
        # NumPy would report the overflows in its products, which torch passes on in silence.
        with _one_blas_thread(), np.errstate(all="ignore"):
            yield
    finally:
        if opened.size > 1:
            torch.set_num_threads(opened.size)
        _OPEN.reset(token)


def in_lanes() -> bool:
    return _OPEN.get() is not None


@contextmanager
def library_threads() -> Iterator[None]:
    """Put the threads back for a while, for the user's own code or for one long operation."""
    opened = _OPEN.get()
    if opened is None or _ABANDONED.get():  # within an item, the other lanes have the cores
        yield
        return
    try:
        opened.hold.close()
        yield
    finally:
        opened.hold.enter_context(_held(opened))


def lane_count() -> int:
    """Return how many lanes to cut work for. One cuts it as two do, and so gives the same sums."""
    opened = _OPEN.get()
    return max(2, opened.size if opened else torch.get_num_threads())


def even_slices(length: int, most: int) -> list[slice]:
    """Cut a range into equal parts of at most `most`. Several come in an even number."""
    if length <= most:
        return [slice(0, length)] if length else []
    parts = math.ceil(length / most)
    parts = min(length, parts + parts % 2)
    return [slice(length * at // parts, length * (at + 1) // parts) for at in range(parts)]


def across(work: Callable[[ItemT], ResultT], items: Sequence[ItemT]) -> Iterator[ResultT]:
    """Yield `work(item)` for each item in order. Within `lanes`, the items run side by side.

    An item should take a few hundred microseconds or more, mostly outside Python.
    """
    if any(event.is_set() for event in _ABANDONED.get()):
        raise CancelledError
    opened = _OPEN.get()
    if opened is None or min(opened.size, len(items)) <= 1:
        return map(work, items)
    return _Crossing(work, opened).results(items)


class _Crossing(Generic[ItemT, ResultT]):
    """One call of `across`. The caller works on the items too, so calls may be nested."""

    def __init__(self, work: Callable[[ItemT], ResultT], opened: _Lanes) -> None:
        self.work, self.opened = work, opened
        self.waiting: deque[tuple[ItemT, Future[ResultT]]] = deque()
        self.helping: list[Future[None]] = []
        self.abandoned, self.context = threading.Event(), copy_context()
        self.context.run(_ABANDONED.set, (*_ABANDONED.get(), self.abandoned))

    def results(self, items: Sequence[ItemT]) -> Iterator[ResultT]:
        upcoming, results = iter(items), deque[Future[ResultT]]()
        try:
            for _ in items:
                for item in islice(upcoming, _AHEAD * self.opened.size - len(results)):
                    results.append(Future())
                    self.waiting.append((item, results[-1]))
                self._call_helpers()
                while not results[0].done() and self._work_on_next():
                    pass
                yield results.popleft().result()
        except BaseException:
            self.waiting.clear()
            self.abandoned.set()
            wait([each for each in self.helping if not each.cancel()])
            raise

    def _call_helpers(self) -> None:
        self.helping = [each for each in self.helping if not each.done()]
        while len(self.helping) < min(self.opened.size, len(self.waiting)) - 1:
            inferring = torch.is_inference_mode_enabled()
            self.helping.append(self.opened.helpers.submit(self._help, inferring))

    def _help(self, inferring: bool) -> None:
        with torch.inference_mode(inferring), torch.no_grad():
            while self._work_on_next():
                pass

    def _work_on_next(self) -> bool:
        try:
            item, result = self.waiting.popleft()
        except IndexError:
            return False
        try:
            result.set_result(self.context.copy().run(self.work, item))
        except BaseException as error:
            result.set_exception(error)
            if not isinstance(error, Exception):  # Ctrl-C does not wait for its turn
                raise
        return True


def _use_one_thread(default: int) -> None:
    """Change torch's setting for this thread alone.

    torch also hands its latest setting to every thread that starts later, for good. So a thread
    that ends at once sets the `default` again.
    """
    with _SETTING:
        if torch.get_num_threads() > 1:
            torch.set_num_threads(1)
            restorer = threading.Thread(target=torch.set_num_threads, args=(default,))
            restorer.start()
            restorer.join()


@shared
@contextmanager
def _one_blas_thread() -> Iterator[None]:
    with _blas().limit(limits=1):
        yield


@cache
def _blas() -> ThreadpoolController:
    """Finding the libraries takes milliseconds, and NumPy's is loaded by now."""
    return ThreadpoolController().select(user_api="blas")
