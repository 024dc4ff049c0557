"""A race to the optimum: a run counts if its objective is within 1e-6 of the best found."""

import time
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any

from lightning import Callback

import torchlogit
from benchmarks import peers
from benchmarks.timing import BUDGET, Result, best_time
from benchmarks.workloads import Workload

GAP = 1e-6
_FINALISTS = 3  # the fastest peers, which are then repeated as often as torchlogit was


@dataclass(frozen=True)
class Race:
    shape: str
    seconds: float
    objective: float
    trace: list[tuple[float, float]]  # ours: seconds and objective after each epoch
    runs: dict[str, list[tuple[float, float, float]]]  # theirs: tolerance, seconds and objective
    longest: float  # seconds that a peer was allowed
    failed: list[str] = field(default_factory=list)  # the peers that crashed

    @property
    def best(self) -> float:
        return min([self.objective, *(run[2] for runs in self.runs.values() for run in runs)])

    def counts(self, objective: float) -> bool:
        return objective <= self.best * (1 + GAP)

    def finishers(self) -> list[tuple[float, str, float]]:
        runs = ((name, *run) for name, each in self.runs.items() for run in each)
        return sorted(
            (seconds, name, tol) for name, tol, seconds, value in runs if self.counts(value)
        )

    def result(self) -> Result:
        gap = self.objective / self.best - 1
        if gap > GAP:
            return Result(self.shape, self.seconds, f"our gap of {gap:.0e} DOES NOT COUNT")
        failures = f" ({', '.join(self.failed)} failed)" if self.failed else ""
        if not self.finishers():
            peer = f"none counted{failures}"
            return Result(self.shape, self.seconds, peer, self.longest, at_least=True)
        seconds, name, _ = self.finishers()[0]
        return Result(self.shape, self.seconds, name + failures, seconds)


class Trace(Callback):
    def __init__(self) -> None:
        self.start, self.points = time.perf_counter(), []

    def on_train_epoch_end(self, trainer: Any, module: Any) -> None:
        coefficients = [each.detach().cpu().numpy().copy() for each in module.model.parameters()]
        self.points.append((time.perf_counter() - self.start, coefficients))


def fit(workload: Workload, **options: Any) -> Any:
    penalty = {"weight_decay": workload.weight_decay, "l1": workload.l1}
    options = {**penalty, "standardize": False, "device": "cpu", **options}
    return torchlogit.fit(workload.x, workload.y, **options)


def race(
    workload: Workload, longest: float, entrants: Sequence[str] = (), *, traced: bool = False
) -> Race:
    fit(workload.rows(slice(None, None, 1 + len(workload.y) // 3000)))  # warms the imports
    seconds, fitted = best_time(lambda: fit(workload))
    trace = Trace()
    if traced:
        fit(workload, trainer={"callbacks": [trace]})
    result = Race(
        shape_of(workload),
        seconds,
        workload.objective(fitted.weight.numpy(), fitted.bias.numpy()),
        [(moment, workload.objective(*coefficients)) for moment, coefficients in trace.points],
        {},
        longest,
    )
    race_peers(result, workload, entrants)
    return result


def shape_of(workload: Workload) -> str:
    classes = f", {workload.classes} classes" if workload.classes > 2 else ""
    return f"{len(workload.y):,} x {workload.x.shape[1]:,}{classes}"


def race_peers(result: Race, workload: Workload, entrants: Sequence[str]) -> None:
    """A peer's run is stopped after the longest time allowed, or once it is sure to lose."""
    for name in entrants or peers.entrants(workload):
        patience = result.finishers()[0][0] if result.finishers() else result.longest
        try:
            with closing(peers.attempts(name, workload, patience)) as attempts:
                for run in attempts:
                    result.runs.setdefault(name, []).append(run)
                    if result.counts(run[2]) or run[1] > patience:
                        break
        except peers.Failure:
            result.failed.append(name)
    _repeat_finalists(result, workload)


def _repeat_finalists(result: Race, workload: Workload) -> None:
    for seconds, name, tolerance in result.finishers()[:_FINALISTS]:
        if seconds > BUDGET:
            return
        with closing(peers.attempts(name, workload, seconds, [tolerance], BUDGET)) as attempts:
            for _, again, value in attempts:
                if again < seconds and result.counts(value):
                    result.runs[name][-1] = (tolerance, again, value)
