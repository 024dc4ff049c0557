"""Check that a GPU gives the CPU's answers, and time it against the CPU and two peers.

The peers are torch.optim.LBFGS and, if it is installed, scikit-learn's lbfgs on the same device.
Needs only torch, Lightning, NumPy and SciPy, and runs from a checkout without installing it.
Exits with 1 if any answer differs.
"""

import argparse
import os
import sys
import warnings
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

os.environ["SCIPY_ARRAY_API"] = "1"  # before SciPy loads, or scikit-learn refuses tensors
from functools import partial

import numpy as np
import torch

sys.path.insert(0, str(Path(__file__).parents[1] / "src"))

from benchmarks import on_device
from benchmarks.on_device import GAP, AnyWorkload, DeviceWorkload
from benchmarks.timing import best_time
from benchmarks.workloads import Workload, dense, text

import torchlogit

TARGET = 5  # times the faster peer
PEER_SECONDS = 6  # for each problem, and four times that for ImageNet, to stay within five minutes
IMAGENET = (1_281_167, 2048, 1000)  # rows, features and classes


def workloads(scale: float) -> dict[str, Callable[[], Workload]]:
    def size(full: int) -> int:
        return max(20, int(full * scale))

    return {
        "tall": lambda: dense(size(1_000_000), 100, 2, 1e-6),
        "wide": lambda: dense(size(20_000), size(2048), 2, 1e-3),
        "probe": lambda: dense(size(50_000), size(512), size(100), 1e-3),
        "text": lambda: text(size(500_000), size(200_000), 60, 1e-6),
        "sparse softmax": lambda: text(size(100_000), size(30_000), 30, 1e-5, classes=20),
        "lasso": lambda: replace(dense(size(20_000), size(500), 2, 0), l1=2e-3),
    }


def fit(workload: AnyWorkload, device: str, **options: Any) -> Any:
    given = {"weight_decay": workload.weight_decay, "l1": workload.l1, "standardize": False}
    return torchlogit.fit(workload.x, workload.y, device=device, **given | options)


def value(workload: AnyWorkload, fitted: Any) -> float:
    return workload.objective(fitted.weight.numpy(), fitted.bias.numpy())


def against_peers(workload: AnyWorkload, device: str, ours: float, best: float) -> str:
    """A peer that stopped short counts for the time that it had, so its ratio is a lower bound."""
    longest = PEER_SECONDS * (4 if isinstance(workload, DeviceWorkload) else 1)
    peers = {"LBFGS": on_device.lbfgs, "scikit-learn": on_device.scikit_learn}
    runs = {name: peer(workload, device, best * (1 + GAP), longest) for name, peer in peers.items()}
    parts = [
        f"{name} {run[0]:.3f} s{'' if run[1] else ' and still short'}" if run else f"no {name}"
        for name, run in runs.items()
    ]
    finished = [run[0] for run in runs.values() if run and run[1]]
    seconds = min(finished) if finished else max(run[0] for run in runs.values() if run)
    ratio = f"ratio {'' if finished else 'over '}{seconds / ours:.1f} (target {TARGET})"
    return ", ".join([*parts, ratio])


def race(name: str, workload: Workload, device: str) -> bool:
    fit(workload, device)  # warms kernels
    ours, fitted = best_time(lambda: fit(workload, device), 3, 2)
    cpu, reference = best_time(lambda: fit(workload, "cpu"), 2, 2)
    best = min(values := (value(workload, fitted), value(workload, reference)))
    line = f"{name}: {device} {ours:.3f} s, cpu {cpu:.3f} s"
    if not workload.l1:
        line += f", {against_peers(workload, device, ours, best)}"
    return agree(line, max(values) / best - 1, GAP)


def many_small(fits: int, device: str) -> bool:
    """Episodes of a few-shot evaluation, in one call."""
    labels = np.arange(25) % 5
    episodes = [replace(dense(25, 384, 5, 1e-2, seed), y=labels) for seed in range(fits)]
    x, y = np.stack([each.x for each in episodes]), np.stack([each.y for each in episodes])
    together = partial(torchlogit.fit_many, x, y, weight_decay=1e-2, standardize=False)
    ours, fitted = best_time(partial(together, device=device), 2, 2)
    cpu, references = best_time(partial(together, device="cpu"), 2, 2)
    bests = list(map(value, episodes, references))
    pairs = list(zip(episodes, bests, strict=True))
    peer = sum(on_device.lbfgs(each, device, best * (1 + GAP), 1)[0] for each, best in pairs)
    line = f"{fits} small fits: {device} {ours:.3f} s, cpu {cpu:.3f} s, LBFGS {peer:.3f} s"
    gaps = np.array(list(map(value, episodes, fitted))) / bests - 1
    return agree(f"{line}, ratio {peer / ours:.1f} (target {TARGET})", abs(gaps).max(), GAP)


def imagenet(scale: float, device: str) -> None:
    """It is too large for the CPU to check, so this only times it."""
    sizes = (max(20, int(full * scale)) for full in IMAGENET)
    workload = on_device.imagenet_probe(*sizes, device)
    ours, fitted = best_time(lambda: fit(workload, device), 1)
    peers = against_peers(workload, device, ours, value(workload, fitted))
    print(f"imagenet: {device} {ours:.3f} s (target 10 on an H100), {peers}")


def agree(name: str, difference: float, allowed: float) -> bool:
    print(f"{name}; difference {difference:.0e} {'ok' if difference <= allowed else 'FAILED'}")
    return difference <= allowed


def other_checks(workload: Workload, device: str) -> list[bool]:
    best = value(workload, reference := fit(workload, "cpu"))

    def gap(**options: Any) -> float:
        return value(workload, fit(workload, device, **options)) / best - 1

    adam = {"solver": "adam", "max_epochs": 20, "early_stopping": 0}
    checks = [agree("adam", gap(**adam), 1e-2)]
    checks.append(agree("bf16-mixed", gap(**adam, trainer={"precision": "bf16-mixed"}), 1e-2))
    torch.set_float32_matmul_precision("medium")
    with torch.autocast(torch.device(device).type):
        checks.append(agree("under TF32 and autocast", gap(), GAP))
    torch.set_float32_matmul_precision("highest")
    paths = [fit(workload, each, weight_decay=[1e-2, 1e-3]).path[-1] for each in (device, "cpu")]
    checks.append(agree("path", abs(paths[0]["val_loss"] / paths[1]["val_loss"] - 1), 1e-3))
    logits, y = reference.logits(workload.x), torch.from_numpy(workload.y)
    for metric in (torchlogit.metrics.auroc, torchlogit.metrics.log_loss):
        difference = abs(metric(logits.to(device), y.to(device)) - metric(logits, y))
        checks.append(agree(metric.__name__, difference, 1e-9))
    return checks


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--scale", type=float, default=1.0, help="of the workloads' sizes")
    arguments = parser.parse_args()
    warnings.filterwarnings("ignore", "Sparse")
    device = arguments.device
    if device != "cpu" and not torch.cuda.is_available():
        parser.error("there is no CUDA device here; try --device cpu --scale 0.02")
    hardware = "the CPU" if device == "cpu" else torch.cuda.get_device_name(device)
    print(f"torch {torch.__version__} on {hardware}")
    checks = [race(name, make(), device) for name, make in workloads(arguments.scale).items()]
    checks += other_checks(dense(max(20_000, int(100_000 * arguments.scale)), 50, 4, 1e-3), device)
    checks.append(many_small(max(2, int(50 * arguments.scale)), device))
    imagenet(arguments.scale, device)
    return 0 if all(checks) else 1


if __name__ == "__main__":
    sys.exit(main())
