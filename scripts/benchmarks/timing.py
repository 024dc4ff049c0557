"""One way to time everything."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

BUDGET = 6  # seconds in which to repeat a run


@dataclass(frozen=True)
class Result:
    work: str
    ours: float  # seconds
    peer: str
    theirs: float = math.nan
    at_least: bool = False  # whether the peer was stopped at `theirs`

    def row(self, name: str, target: float | None) -> str:
        """A line of a Markdown table."""
        over = "over " if self.at_least else ""
        peer = f"{self.peer}, {over}{self.theirs:.3g} s"
        ratio = f"{over}{self.theirs / self.ours:.3g}"
        return f"| `{name}` | {self.work} | {self.ours:.3g} s | {peer} | {ratio} | {target or ''} |"


def best_time(
    work: Callable[[], Any], repeats: int = 10, budget: float = BUDGET
) -> tuple[float, Any]:
    """The fastest of several runs, or of as many as start within `budget` seconds, and a result."""
    time.sleep(0.15)  # the last library's threads keep spinning for a moment
    times: list[float] = []
    while len(times) < repeats and sum(times) < budget:
        start = time.perf_counter()
        result = work()
        times.append(time.perf_counter() - start)
    return min(times), result


def peer_time(work: Callable[[], Any], repeats: int = 10, budget: float = BUDGET) -> float:
    """With its own threads or with one. scikit-learn's two pools can get in each other's way."""
    from threadpoolctl import threadpool_limits  # here, as a GPU's machine may lack it

    with threadpool_limits(1):
        alone = best_time(work, repeats, budget)[0]
    return min(alone, best_time(work, repeats, budget)[0])
