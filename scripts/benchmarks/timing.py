"""One way to time everything."""

import time
from collections.abc import Callable
from typing import Any


def best_time(work: Callable[[], Any], repeats: int = 5, budget: float = 6) -> tuple[float, Any]:
    """The fastest of several runs, or of as many as start within `budget` seconds, and a result."""
    time.sleep(0.3)  # the last library's threads keep spinning for a moment
    times: list[float] = []
    while len(times) < repeats and sum(times) < budget:
        start = time.perf_counter()
        result = work()
        times.append(time.perf_counter() - start)
    return min(times), result
