"""A race to the optimum: a run counts if its objective is within 1e-6 of the best found."""

import time
from contextlib import closing
from dataclasses import dataclass
from typing import Any

from lightning import Callback

import torchlogit
from benchmarks import peers
from benchmarks.timing import best_time
from benchmarks.workloads import Workload

GAP = 1e-6


@dataclass(frozen=True)
class Race:
    shape: str
    seconds: float
    objective: float
    trace: list[tuple[float, float]]  # ours: seconds and objective after each epoch
    runs: dict[str, list[tuple[float, float, float]]]  # theirs: tolerance, seconds and objective

    @property
    def best(self) -> float:
        return min([self.objective, *(run[2] for runs in self.runs.values() for run in runs)])

    def finishers(self) -> list[tuple[float, str, float]]:
        bound = self.best * (1 + GAP)
        runs = ((name, *run) for name, each in self.runs.items() for run in each)
        return sorted((seconds, name, tol) for name, tol, seconds, value in runs if value <= bound)

    def __str__(self) -> str:
        gap = self.objective / self.best - 1
        ours = f"{self.shape}: ours {self.seconds:.3f} s, gap {gap:.0e}"
        if gap > GAP:
            return f"{ours}, which DOES NOT COUNT"
        if not self.finishers():
            return f"{ours}; no peer got there in the time allowed"
        seconds, name, tolerance = self.finishers()[0]
        theirs = f"{name} {seconds:.3f} s at tol {tolerance:.0e}"
        return f"{ours}; {theirs}; ratio {seconds / self.seconds:.1f}"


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


def race(workload: Workload, longest: float) -> Race:
    """A peer's run is stopped after `longest` seconds, or once it is sure to lose to another."""
    fit(workload)  # warms imports and kernels
    seconds, fitted = best_time(lambda: fit(workload))
    fit(workload, trainer={"callbacks": [trace := Trace()]})
    result = Race(
        f"{len(workload.y):,} x {workload.x.shape[1]:,}, {workload.classes} classes",
        seconds,
        workload.objective(fitted.weight.numpy(), fitted.bias.numpy()),
        [(moment, workload.objective(*coefficients)) for moment, coefficients in trace.points],
        {},
    )
    for name in peers.entrants(workload):
        patience = result.finishers()[0][0] if result.finishers() else longest
        with closing(peers.attempts(name, workload, patience)) as attempts:
            for run in attempts:
                result.runs.setdefault(name, []).append(run)
                if run[2] <= result.best * (1 + GAP) or run[1] > patience:
                    break
    return result
