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
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar, copy_context
from functools import cache
from itertools import islice
from typing import Generic, NamedTuple, TypeVar

import numpy as np
import torch
from threadpoolctl import ThreadpoolController

from torchlogit.runtime.process import fork_safe_lock, shared

ItemT = TypeVar("ItemT")
ResultT = TypeVar("ResultT")

_WORTH_LANES = 2e6  # for less work no library starts its threads, so there are none to hold
_AHEAD = 6  # results for each lane that may wait for their turn, which bounds their memory


class _Lanes(NamedTuple):
    size: int  # with the caller's own thread, which is a lane too
    helpers: ThreadPoolExecutor
    hold: ExitStack  # on the libraries' threads


_OPEN: ContextVar[_Lanes | None] = ContextVar("lanes", default=None)
#: Within an item, each `across` around it, with the place of the item that it is working on.
_WITHIN: ContextVar[tuple[tuple["_Crossing", int], ...]] = ContextVar("within", default=())
_SETTING = fork_safe_lock()  # held while torch's default number of threads is not the user's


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
    helpers = ThreadPoolExecutor(max(1, size - 1), "torchlogit", _set_own_threads, (1,))
    with ExitStack() as hold, helpers:
        hold.enter_context(_held(_Lanes(size, helpers, hold)))
        yield


@contextmanager
def _held(opened: _Lanes) -> Iterator[None]:
    token = _OPEN.set(opened)
    try:
        _set_own_threads(1)
        # NumPy would report the overflows in its products, which torch passes on in silence.
        with _one_blas_thread(), np.errstate(all="ignore"):
            yield
    finally:
        _OPEN.reset(token)
        _set_own_threads(opened.size)


def in_lanes() -> bool:
    return _OPEN.get() is not None


def numpy_is_held() -> bool:
    """Say whether NumPy's products now run on the calling thread alone."""
    return in_lanes() and bool(_blas().lib_controllers)


@contextmanager
def library_threads() -> Iterator[None]:
    """Put the threads back for a while, for the user's own code or for one long operation."""
    opened = _OPEN.get()
    if opened is None or _WITHIN.get():  # within an item, the other lanes have the cores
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
    if any(crossing.abandoned(place) for crossing, place in _WITHIN.get()):
        raise CancelledError
    opened = _OPEN.get()
    if opened is None or min(opened.size, len(items)) <= 1:
        return map(work, items)
    return _Crossing(work, opened).results(items)


class _Crossing(Generic[ItemT, ResultT]):
    """One call of `across`. The caller works on the items too, so calls may be nested."""

    def __init__(self, work: Callable[[ItemT], ResultT], opened: _Lanes) -> None:
        self.work, self.opened = work, opened
        self.waiting: deque[tuple[int, ItemT, Future[ResultT]]] = deque()
        self.helping: list[Future[None]] = []
        self.context = copy_context()
        self.failures: list[int] = []  # the places of the items that raised

    def abandoned(self, place: int) -> bool:
        """Say whether an earlier item has failed, so that nobody will read this one's result."""
        return any(failed < place for failed in self.failures)

    def results(self, items: Sequence[ItemT]) -> Iterator[ResultT]:
        upcoming, results = enumerate(items), deque[Future[ResultT]]()
        try:
            for _ in items:
                for place, item in islice(upcoming, _AHEAD * self.opened.size - len(results)):
                    results.append(Future())
                    self.waiting.append((place, item, results[-1]))
                self._call_helpers()
                while not results[0].done() and self._work_on_next():
                    pass
                yield results.popleft().result()
        except BaseException:
            self.waiting.clear()
            self.failures.append(-1)  # the caller comes before every item
            wait([each for each in self.helping if not each.cancel()])
            raise

    def _call_helpers(self) -> None:
        self.helping = [each for each in self.helping if not each.done()]
        inferring = torch.is_inference_mode_enabled()
        with suppress(RuntimeError):  # once the main thread has ended, the caller works alone
            while len(self.helping) < min(self.opened.size, len(self.waiting)) - 1:
                self.helping.append(self.opened.helpers.submit(self._help, inferring))

    def _help(self, inferring: bool) -> None:
        with torch.inference_mode(inferring), torch.no_grad():
            while self._work_on_next():
                pass

    def _work_on_next(self) -> bool:
        try:
            place, item, result = self.waiting.popleft()
        except IndexError:
            return False
        try:
            result.set_result(self.context.copy().run(self._work_on, place, item))
        except BaseException as error:
            result.set_exception(error)
            self.failures.append(place)
            if not isinstance(error, Exception):  # Ctrl-C does not wait for its turn
                raise
        return True

    def _work_on(self, place: int, item: ItemT) -> ResultT:
        _WITHIN.set((*_WITHIN.get(), (self, place)))
        return self.work(item)


def _set_own_threads(count: int) -> None:
    """Change torch's setting for this thread alone.

    torch also hands its latest setting to every thread that starts later, for good. So a new
    thread reads that default first, and sets it again.
    """
    read, changed = threading.Event(), threading.Event()

    def keep_default() -> None:
        default = torch.get_num_threads()
        read.set()
        changed.wait()
        torch.set_num_threads(default)

    with _SETTING:
        if torch.get_num_threads() == count:
            return
        keeper = threading.Thread(target=keep_default)
        try:
            with suppress(RuntimeError):  # no thread may start once Python is shutting down
                keeper.start()
                read.wait()
        finally:
            torch.set_num_threads(count)
            changed.set()
            if keeper.is_alive():
                keeper.join()


@shared
@contextmanager
def _one_blas_thread() -> Iterator[None]:
    limiter = _blas().limit(limits=1)
    try:
        _leave_blas_to_any_thread()
        yield
    finally:
        limiter.restore_original_limits()
        _leave_blas_to_any_thread()


def _leave_blas_to_any_thread() -> None:
    """threadpoolctl heeds only the thread that last set a limit, until that one leaves a `with`."""
    with _blas().limit():
        pass


@cache
def _blas() -> ThreadpoolController:
    """Return the OpenBLAS of NumPy's wheels, whose one setting holds for all the lanes."""
    return ThreadpoolController().select(internal_api="openblas").select(threading_layer="pthreads")
