"""Dense products. The one place that chooses how they are computed.

On the CPU, torch's `@` gives a product with few outputs to one thread. Spelt as a batched product,
with a slab of rows for each thread, the same sums run up to twice as fast and copy nothing.

Two faster routes are avoided on purpose. oneDNN plans for a number of threads. When OpenMP starts
fewer, its convolutions can wait for ever and its products come out wrong. NumPy's BLAS has threads
of its own, which spin against torch's when the two alternate.
"""

import torch
from torch import Tensor
from torch.nn import functional as F

_SHARED_ENTRIES = 2**16  # a smaller product is not worth sharing among threads
_MANY_OUTPUTS = 8  # from here on the library is faster with the weights on the left
_BAG_ROWS = 256  # float32 sums this long are safe; longer ones continue in float64
_PANELS = 6  # of a Gram matrix: more save little, as each product gets less efficient
_NARROWEST_PANEL = 128


def forward(x: Tensor, weight: Tensor) -> Tensor:
    """x @ weight.T. (rows, features), (outputs, features) -> (rows, outputs)"""
    parts = _parts(x)
    if parts == 1:
        return F.linear(x, weight)
    whole = len(x) - len(x) % parts
    slabs = x[:whole].view(parts, -1, x.shape[1])
    if len(weight) < _MANY_OUTPUTS:
        logits = torch.bmm(slabs, weight.T.expand(parts, -1, -1))
    else:
        logits = torch.bmm(weight.expand(parts, -1, -1), slabs.mT).mT
    logits = logits.reshape(whole, -1)
    return logits if whole == len(x) else torch.cat([logits, F.linear(x[whole:], weight)])


def backward(x: Tensor, residual: Tensor) -> Tensor:
    """residual.T @ x. (rows, features), (rows, outputs) -> (outputs, features)"""
    parts = _parts(x)
    if parts == 1:
        return residual.T @ x
    whole = len(x) - len(x) % parts
    slabs = x[:whole].view(parts, -1, x.shape[1])
    sums = torch.bmm(residual[:whole].reshape(parts, whole // parts, -1).mT, slabs).sum(0)
    return sums if whole == len(x) else sums.addmm_(residual[whole:].T, x[whole:])


def exact_backward(x: Tensor, residual: Tensor) -> Tensor:
    """As `backward`, in float64 and with no long sum in float32."""
    # A matrix product adds up in blocks by itself, but one with a vector does not.
    if residual.shape[1] > 1 or x.dtype != torch.float32 or x.device.type != "cpu":
        return backward(x, residual).double()
    rows = torch.arange(len(x), dtype=torch.int32, device=x.device)
    starts = rows[::_BAG_ROWS].contiguous()
    sums = F.embedding_bag(
        rows, x.contiguous(), starts, mode="sum", per_sample_weights=residual[:, 0].contiguous()
    )
    return sums.sum(0, keepdim=True, dtype=torch.float64)


def gram(x: Tensor) -> Tensor:
    """x.T @ x, computing little more than one triangle. (rows, features) -> (features, features)"""
    width = x.shape[1]
    panels = min(_PANELS, width // _NARROWEST_PANEL)
    if panels <= 1 or x.device.type != "cpu":
        return backward(x, x)
    result = x.new_empty(width, width)
    for panel in range(panels):
        start, stop = (width * edge // panels for edge in (panel, panel + 1))
        block = x[:, start:stop].T @ x[:, start:]
        result[start:stop, start:] = block
        result[stop:, start:stop] = block[:, stop - start :].T
    return result


def add_upper_gram(total: Tensor, x: Tensor, weights: Tensor) -> None:
    """Add x.T @ diag(weights) @ x to the upper half of `total`. Its lower half is spoilt."""
    width, weighted = x.shape[1], x * weights[:, None]
    panels = max(1, min(_PANELS, width // _NARROWEST_PANEL)) if x.is_cpu else 1
    for panel in range(panels):
        start, stop = (width * edge // panels for edge in (panel, panel + 1))
        total[start:stop, start:].addmm_(weighted[:, start:stop].T, x[:, start:])


def float32_is_exact(device: torch.device) -> bool:
    """False where a process-wide setting (TF32, bfloat16) takes digits from float32 products."""
    x = torch.full((128, 128), 1 + 2**-16, dtype=torch.float32, device=device)
    return bool((x @ x)[0, 0] > len(x))


def _parts(x: Tensor) -> int:
    """How many slabs of rows to share a product among."""
    if x.numel() < _SHARED_ENTRIES or not x.is_cpu or not x.is_contiguous():
        return 1
    return min(torch.get_num_threads(), len(x))
