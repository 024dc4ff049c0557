"""A probe of ImageNet's size that is made on the device, and the peers that run there."""

import inspect
import math
import time
import warnings
from dataclasses import dataclass
from functools import partial
from unittest import mock

import numpy as np
import torch
from scipy import sparse
from torch import Tensor
from torch.nn import functional as F

from benchmarks.workloads import Workload

GAP = 1e-6
_BLOCK_ROWS = 2**14
_CLASS_SEPARATION = 4  # the length of a class's mean; a row's noise has a deviation near 1
_LBFGS_STEPS = 25  # between checks of the objective
_TOLERANCES = [10.0**-power for power in range(3, 9)]


@dataclass(frozen=True)
class DeviceWorkload:
    """As a `Workload`, but too large to have a copy on the host."""

    x: Tensor
    y: Tensor
    weight_decay: float
    classes: int
    l1: float = 0.0

    def objective(self, weight: np.ndarray, bias: np.ndarray) -> float:
        w, b = (torch.tensor(each, device=self.x.device).double() for each in (weight, bias))
        blocks = zip(self.x.split(_BLOCK_ROWS), self.y.split(_BLOCK_ROWS), strict=True)
        total = sum(F.cross_entropy(x.double() @ w.T + b, y, reduction="sum") for x, y in blocks)
        return float(total / len(self.y) + self.weight_decay / 2 * w.square().sum())


def imagenet_probe(rows: int, width: int, classes: int, device: str) -> DeviceWorkload:
    """Each class has a mean, and a variance along each shared axis, of its own."""
    generator = torch.Generator().manual_seed(0)
    means = torch.randn(classes, width, generator=generator) * _CLASS_SEPARATION / width**0.5
    spreads = (torch.randn(classes, width, generator=generator) / 2).exp()
    variances = torch.arange(1, width + 1) ** -1.0
    axes = torch.linalg.qr(torch.randn(width, width, generator=generator)).Q
    mixing = (variances / variances.mean()).sqrt()[:, None] * axes
    means, spreads, mixing = (each.to(device) for each in (means, spreads, mixing))

    torch.manual_seed(0)
    x, y = torch.empty(rows, width, device=device), torch.arange(rows, device=device) % classes
    for block, labels in zip(x.split(_BLOCK_ROWS), y.split(_BLOCK_ROWS), strict=True):
        block.copy_((means[labels] + spreads[labels] * torch.randn_like(block)) @ mixing)
    return DeviceWorkload(x, y, 1e-4, classes)


AnyWorkload = Workload | DeviceWorkload


def lbfgs(workload: AnyWorkload, device: str, goal: float, longest: float) -> tuple[float, bool]:
    """Seconds to move the data and reach `goal`, leaving out the checks; and whether it did."""
    start, x = time.perf_counter(), workload.x
    if sparse.issparse(x):  # with its transpose stored too, as autograd's would be far slower
        x, transposed = (
            torch.sparse_csr_tensor(m.indptr, m.indices, m.data, m.shape, device=device)
            for m in (x, x.T.tocsr())
        )
    else:
        x = torch.as_tensor(x).to(device)
        transposed = x.T
    y = torch.as_tensor(workload.y).to(device)
    outputs = 1 if workload.classes == 2 else workload.classes
    weight = torch.zeros(x.shape[1], outputs, device=device)
    bias = torch.zeros(outputs, device=device)
    optimiser = torch.optim.LBFGS(
        [weight, bias],
        max_iter=_LBFGS_STEPS,
        tolerance_grad=0,
        tolerance_change=0,
        line_search_fn="strong_wolfe",
    )

    def closure() -> Tensor:
        logits = (x @ weight).add_(bias).requires_grad_()
        by_class = F.pad(logits, (1, 0)) if outputs == 1 else logits
        loss = F.cross_entropy(by_class, y, reduction="none").double().mean()
        (residual,) = torch.autograd.grad(loss, logits)
        weight.grad = transposed @ residual + workload.weight_decay * weight
        bias.grad = residual.sum(0)
        return loss.detach() + workload.weight_decay / 2 * weight.double().square().sum()

    spent, previous = time.perf_counter() - start, math.inf
    while spent < longest:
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


class _OutOfTime(Exception):
    pass


def scikit_learn(
    workload: AnyWorkload, device: str, goal: float, longest: float
) -> tuple[float, bool] | None:
    """As `lbfgs`, at the loosest tolerance that reaches `goal`. None where it cannot run."""
    try:
        import sklearn
        from sklearn.linear_model import LogisticRegression, _logistic
    except ImportError:
        return None
    has_array_api = "get_namespace" in inspect.getsource(_logistic)
    if sparse.issparse(workload.x) or not has_array_api:
        return None

    deadline = time.perf_counter() + longest
    minimize = _logistic.optimize.minimize

    def check_the_clock(*_: object) -> None:
        if time.perf_counter() > deadline:
            raise _OutOfTime

    seconds = longest
    with (
        sklearn.config_context(array_api_dispatch=True),
        mock.patch.object(
            _logistic.optimize, "minimize", partial(minimize, callback=check_the_clock)
        ),
        warnings.catch_warnings(action="ignore"),
    ):
        for tolerance in _TOLERANCES:
            start = time.perf_counter()
            x, y = (torch.as_tensor(each).to(device) for each in (workload.x, workload.y))
            strength = 1 / (len(y) * workload.weight_decay)
            try:
                model = LogisticRegression(C=strength, tol=tolerance, max_iter=10**5).fit(x, y)
            except _OutOfTime:
                return time.perf_counter() - start, False
            weight, bias = model.coef_.cpu().numpy(), model.intercept_.cpu().numpy()
            seconds = time.perf_counter() - start
            if workload.objective(weight, bias) <= goal:
                return seconds, True
    return seconds, False
