"""How time and memory grow. Each measurement has a fresh process. Linux only."""

import multiprocessing
import tempfile
import threading
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
import torch

import torchlogit
from benchmarks import tasks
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


ALL = {each.__name__: each for each in (scaling, table_scaling, streaming)}
