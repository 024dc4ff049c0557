"""How time and memory grow. Each measurement has a fresh process. Linux only."""

import ctypes
import gc
import multiprocessing
import tempfile
import threading
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import polars as pl
import torch

import torchlogit
from benchmarks import judging, tasks
from benchmarks.race import fit
from benchmarks.timing import best_time
from benchmarks.workloads import dense
from torchlogit.options.groups import Run
from torchlogit.tools.cli import runs


def private_megabytes() -> float:
    """Resident memory that no file backs; mapped files are the kernel's cache, and do not count."""
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith("RssAnon")) * 1024 / 1e6


def watched(work: Callable[[], Any]) -> tuple[float, float]:
    """Private memory before `work`, and at its peak."""
    samples, done = [private_megabytes()], threading.Event()

    def watch() -> None:
        while not done.wait(0.002):
            samples.append(private_megabytes())

    threading.Thread(target=watch).start()
    try:
        work()
    finally:
        done.set()
    return samples[0], max(samples)


def in_new_process(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def _dense_fit(rows: int) -> tuple[float, float, float, float]:
    workload = dense(rows, 100, 2, 1e-6)
    fit(workload.rows(slice(100)))
    before, peak = watched(lambda: fit(workload))
    one_pass, _ = best_time(torch.from_numpy(workload.x).sum)
    return best_time(lambda: fit(workload))[0], one_pass, peak - before, workload.x.nbytes / 1e6


def scaling() -> str:
    results = [in_new_process(_dense_fit, rows) for rows in (100_000, 1_000_000, 10_000_000)]
    (few, *_), (tall, one_pass, extra, size), (many, *_) = results
    return (
        f"100,000, 1M and 10M rows take {few:.3f}, {tall:.3f} and {many:.3f} s; tall is "
        f"{tall / one_pass:.0f} times x.sum(), with {extra:.0f} MB extra, {extra / size:.2f} of x"
    )


def _table_fit(file: Path) -> tuple[float, float]:
    torchlogit.fit("example:penguins")
    before, peak = watched(lambda: torchlogit.fit(file, target="label"))
    return best_time(lambda: torchlogit.fit(file, target="label"))[0], peak - before


def table_scaling() -> str:
    results = []
    with tempfile.TemporaryDirectory() as folder:
        for rows in (100_000, 1_000_000):
            tasks.mixed_table(rows).write_csv(file := Path(folder, "rows.csv"))
            results.append("{:.2f} s and {:.0f} MB".format(*in_new_process(_table_fit, file)))
    return "from CSV to model, 100,000 rows take {}; 1M take {}".format(*results)


def _train(options: dict[str, str]) -> tuple[float, float, int]:
    start, outcomes = time.perf_counter(), []
    _, peak = watched(lambda: outcomes.append(runs.train(Run(**options, device="cpu"))))
    return time.perf_counter() - start, peak, outcomes[0].results["epochs"]


def _write(folder: Path, parts: int) -> None:
    random, size = np.random.default_rng(0), 250_000
    weight = random.standard_normal(100).astype(np.float32) / 4
    x = np.lib.format.open_memmap(folder / "x.npy", "w+", np.float32, (parts * size, 100))
    y = np.lib.format.open_memmap(folder / "y.npy", "w+", np.int64, (parts * size,))
    (folder / "parquet").mkdir()
    for part in range(parts):
        rows = slice(part * size, (part + 1) * size)
        x[rows] = random.standard_normal((size, 100), np.float32)
        y[rows] = x[rows] @ weight + random.logistic(size=size) > 0
        table = pl.DataFrame(np.array(x[rows])).with_columns(label=np.array(y[rows]))
        table.write_parquet(folder / f"parquet/{part:03}.parquet", compression="uncompressed")


def streaming() -> str:
    """Whole runs, with holdout and report. Needs 12 GB in the temporary folder."""
    lines = []
    for parts in (4, 40):
        with tempfile.TemporaryDirectory() as name:
            in_new_process(_write, folder := Path(name), parts)
            for data, target in (("x.npy", f"{name}/y.npy"), ("parquet", "label")):
                options = {
                    "data": str(folder / data),
                    "target": target,
                    "out": f"{name}/{data}-run",
                }
                seconds, peak, epochs = in_new_process(_train, options)
                lines.append(
                    f"\n  {parts / 10} GB {data}: {seconds:.1f} s, {epochs} epochs, {peak:.0f} MB"
                )
    return "".join(lines)


def _calls(x: pd.DataFrame, y: pd.Series) -> dict[str, Callable[[], object]]:
    """Return what `growth` measures, on a table of mothers and their children."""
    fit, table = partial(torchlogit.fit, x, y), x.assign(y=y)
    formula = {"formula": "y ~ spline(age, 4) * gender1 + work", "weight_decay": 0}
    fitted = torchlogit.fit(table, **formula)
    sets = np.arange(len(x)) // 4
    chosen = x["work"].groupby(sets).rank(method="first") == 1
    ids = torch.tensor(x[["age", "work"]].to_numpy()).reshape(-1, 20)
    tokens = [{"input_ids": part, "labels": part % 3} for part in ids.split(256)]
    embedding = torch.nn.Embedding.from_pretrained(torch.arange(960.0).view(60, 16).sin())
    numbers = x[["age", "work"]].to_numpy(float)
    return {
        "formula": partial(torchlogit.fit, table, **formula),
        "cross_validate": partial(torchlogit.cross_validate, x, y),
        "margins": partial(fitted.margins, x),
        "predict_interval": partial(fitted.predict_interval, x),
        "reasons": partial(fitted.reasons, x),
        "drift": partial(fitted.drift, x),
        "ordinal": partial(torchlogit.fit, x, x["work"] // 14, multiclass="ordinal"),
        "choice": partial(torchlogit.fit, x.drop(columns="work"), chosen, choice=sets),
        "ratings": partial(torchlogit.ratings, x["age"], 100 + x["work"], y),
        "bounds": partial(fit, bounds=[0, None]),
        "l1_groups": partial(fit, l1=1e-3, l1_groups="terms"),
        "max_features": partial(fit, max_features=3),
        "prior": partial(fit, prior={0: 0.9, 1: 0.1}),
        "posterior": lambda: fit(posterior=True).uncertainty(x),
        "loo": partial(fit, weight_decay="auto", folds="loo"),
        "profile": partial(torchlogit.fit, table, profile=True, **formula),
        "influence": partial(fitted.influence, table),
        "sets": lambda: (fitted.choose_coverage(0.9, table), fitted.predict_set(x)),
        "control": partial(
            torchlogit.probe, embedding, tokens, tokens, pool="tokens", control="types"
        ),
        "low_shot": partial(torchlogit.few_shot, numbers, y, test=(numbers, y)),
        "report": lambda: torchlogit.write_report(
            fitted, table, by="afam", path=Path(tempfile.gettempdir(), "growth.html")
        ),
    }


def _cost(call: Callable[[], object]) -> tuple[float, float]:
    """Return the seconds of a call, and the megabytes that it adds at its peak."""
    gc.collect()
    ctypes.CDLL("libc.so.6").malloc_trim(0)
    before, peak = watched(call)
    return best_time(call, 3, 3)[0], peak - before


def growth() -> str:
    """Say how time and memory grow from 100,000 rows to a million."""
    x, y = judging.table_of("large")
    costs = []
    for rows in (10_000, 100_000, 1_000_000):  # the first only loads and compiles
        places = np.random.default_rng(0).integers(len(x), size=rows)
        calls = _calls(*(each.iloc[places].reset_index(drop=True) for each in (x, y)))
        costs.append({name: _cost(call) for name, call in calls.items()})
    return "".join(
        f"\n  {name}: {few[0]:.2g} to {many[0]:.2g} s, {many[0] / few[0]:.1f} times; "
        f"{few[1]:.0f} to {many[1]:.0f} MB"
        for (name, few), many in zip(costs[1].items(), costs[2].values(), strict=True)
    )


ALL = {each.__name__: each for each in (scaling, table_scaling, streaming, growth)}
