"""Check that a GPU gives the CPU's answers, and time it against the CPU and torch.optim.LBFGS.

Needs only torch, Lightning, NumPy and SciPy, and runs from a checkout without installing it.
Exits with 1 if any answer differs.
"""

import argparse
import sys
import time
import warnings
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.nn import functional as F

sys.path.insert(0, str(Path(__file__).parents[1] / "src"))

from benchmarks.timing import best_time
from benchmarks.workloads import Workload, dense, text

import torchlogit

GAP = 1e-6
LBFGS_SECONDS = 20


def workloads(scale: float) -> dict[str, Callable[[], Workload]]:
    def size(full: int) -> int:
        return max(20, int(full * scale))

    return {
        "tall": lambda: dense(size(1_000_000), 100, 2, 1e-6),
        "wide": lambda: dense(size(20_000), size(2048), 2, 1e-3),
        "probe": lambda: dense(size(50_000), size(512), size(100), 1e-3),
        "text": lambda: text(size(500_000), size(200_000), 60, 1e-6),
        "lasso": lambda: replace(dense(size(20_000), size(500), 2, 0), l1=2e-3),
    }


def fit(workload: Workload, device: str, **options: Any) -> Any:
    given = {"weight_decay": workload.weight_decay, "l1": workload.l1, "standardize": False}
    return torchlogit.fit(workload.x, workload.y, device=device, **given | options)


def value(workload: Workload, fitted: Any) -> float:
    return workload.objective(fitted.weight.numpy(), fitted.bias.numpy())


def lbfgs(workload: Workload, device: str, goal: float) -> tuple[float, bool]:
    """Seconds to move the data and reach `goal`, leaving out the checks; and whether it did."""
    start, x = time.perf_counter(), workload.x
    if isinstance(x, np.ndarray):
        x = torch.from_numpy(x).to(device)
        transposed = x.T
    else:  # with its transpose stored too, as autograd's would be far slower
        x, transposed = (
            torch.sparse_csr_tensor(m.indptr, m.indices, m.data, m.shape, device=device)
            for m in (x, x.T.tocsr())
        )
    y, outputs = torch.from_numpy(workload.y).to(device), workload.classes
    outputs = 1 if outputs == 2 else outputs
    weight, bias = (
        torch.zeros(x.shape[1], outputs, device=device),
        torch.zeros(outputs, device=device),
    )
    optimiser = torch.optim.LBFGS(
        [weight, bias],
        max_iter=25,
        tolerance_grad=0,
        tolerance_change=0,
        line_search_fn="strong_wolfe",
    )

    def closure() -> torch.Tensor:
        logits = (x @ weight + bias).requires_grad_()
        losses = F.cross_entropy(F.pad(logits, (int(outputs == 1), 0)), y, reduction="none")
        (residual,) = torch.autograd.grad(loss := losses.double().mean(), logits)
        weight.grad = transposed @ residual + workload.weight_decay * weight
        bias.grad = residual.sum(0)
        return loss.detach() + workload.weight_decay / 2 * weight.double().square().sum()

    spent, previous = time.perf_counter() - start, np.inf
    while spent < LBFGS_SECONDS:
        start = time.perf_counter()
        optimiser.step(closure)
        estimate = closure().item()
        spent += time.perf_counter() - start
        near = estimate <= goal * (1 + GAP)
        if near and workload.objective(weight.T.cpu().numpy(), bias.cpu().numpy()) <= goal:
            return spent, True
        if estimate >= previous:
            break
        previous = estimate
    return spent, False


def race(name: str, workload: Workload, device: str) -> bool:
    fit(workload, device)  # warms kernels
    ours, fitted = best_time(lambda: fit(workload, device), 3, 2)
    cpu, reference = best_time(lambda: fit(workload, "cpu"), 2, 2)
    best = min(values := (value(workload, fitted), value(workload, reference)))
    line = f"{name}: {device} {ours:.3f} s, cpu {cpu:.3f} s"
    if not workload.l1:
        seconds, reached = lbfgs(workload, device, best * (1 + GAP))
        line += f", LBFGS {seconds:.3f} s{'' if reached else ' and still short'}"
        line += f", ratio {seconds / ours:.1f} (target 5)"
    return agree(line, max(values) / best - 1, GAP)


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
    return 0 if all(checks) else 1


if __name__ == "__main__":
    sys.exit(main())
