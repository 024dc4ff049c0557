"""How a fit shares the cores: beside another process, and as a guide to more lanes than two."""

import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from types import SimpleNamespace
from unittest import mock

from benchmarks import real_data
from benchmarks.race import fit
from benchmarks.timing import best_time
from benchmarks.workloads import SYNTHETIC, Workload

_NAMES = ("fashion", "meanings", "probe", "tall", "reviews", "glosses", "flights", "adult", "sms")


def _workloads() -> Iterator[tuple[str, Workload]]:
    for name in _NAMES:
        yield name, SYNTHETIC[name]() if name in SYNTHETIC else real_data.workload(name)


def busy() -> str:
    """Return how many times as long each fit takes while another process fills one core."""
    lines = []
    for name, workload in _workloads():
        alone = best_time(partial(fit, workload), budget=4)[0]
        with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as other:
            try:
                beside = best_time(partial(fit, workload), budget=4)[0]
            finally:
                other.kill()
        lines.append(f"{name} {beside / alone:.2f}")
    return "; ".join(lines)


class _OneAfterAnother:
    """Stands in for the lanes, and times the work that they would have shared."""

    def __init__(self) -> None:
        self.seconds, self.depth = 0.0, 0

    def __call__(self, work: Callable[[object], object], _: object) -> SimpleNamespace:
        return SimpleNamespace(results=partial(self._results, work))

    def _results(self, work: Callable[[object], object], items: Sequence[object]) -> Iterator:
        for item in items:
            start, self.depth = time.perf_counter(), self.depth + 1
            result = work(item)
            self.depth -= 1
            self.seconds += 0 if self.depth else time.perf_counter() - start
            yield result


def serial() -> str:
    """Return the share of each fit's time on one lane that no second lane could take over."""
    lines = []
    for name, workload in _workloads():
        fit(workload)
        with mock.patch("torchlogit.runtime.lanes._Crossing", shared := _OneAfterAnother()):
            start = time.perf_counter()
            fit(workload)
            lines.append(f"{name} {1 - shared.seconds / (time.perf_counter() - start):.1%}")
    return "; ".join(lines)


ALL = {each.__name__: each for each in (busy, serial)}
