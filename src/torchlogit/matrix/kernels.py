"""Dense products. The one place that chooses how they are computed.

On the CPU, torch's `@` runs matrix-vector products on one thread and, on AMD processors, matrix
products at a third of the possible speed. The same sums spelt as a batched product, an embedding
bag or a 1x1 convolution reach tuned kernels without copying the data. NumPy's BLAS is as fast
alone, but its threads and torch's spin against each other when the two alternate.
"""

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.nn.grad import conv2d_weight

_BAG_ROWS = 256  # float32 sums this long are safe; longer ones continue in float64
_PANEL = 512


def forward(x: Tensor, weight: Tensor) -> Tensor:
    """x @ weight.T. (rows, features), (outputs, features) -> (rows, outputs)"""
    if not _tunable(x):
        return x @ weight.T
    if len(weight) == 1:
        parts = torch.get_num_threads()
        if len(x) % parts:
            whole = len(x) - len(x) % parts
            return torch.cat([forward(x[:whole], weight), x[whole:] @ weight.T])
        columns = weight.T.expand(parts, -1, 1)
        return torch.bmm(x.view(parts, -1, x.shape[1]), columns).view(-1, 1)
    if x.dtype != torch.float32:
        return x @ weight.T
    return F.conv2d(_as_image(x), weight[:, :, None, None])[0, :, :, 0].T


def backward(x: Tensor, residual: Tensor) -> Tensor:
    """residual.T @ x, in float64. (rows, features), (rows, outputs) -> (outputs, features)"""
    if residual.shape[1] == 1 and x.dtype == torch.float32 and _tunable(x):
        rows = torch.arange(len(x), dtype=torch.int32, device=x.device)
        starts = rows[::_BAG_ROWS].contiguous()
        sums = F.embedding_bag(rows, x, starts, mode="sum", per_sample_weights=residual[:, 0])
        return sums.sum(0, keepdim=True, dtype=torch.float64)
    return _cross(residual, x).double()


def gram(x: Tensor) -> Tensor:
    """x.T @ x, computing little more than one triangle. (rows, features) -> (features, features)"""
    if x.shape[1] <= _PANEL or x.device.type != "cpu":
        return _cross(x, x)
    result = x.new_empty(x.shape[1], x.shape[1])
    columns = x.T.contiguous()
    for start in range(0, len(columns), _PANEL):
        panel = slice(start, start + _PANEL)
        block = forward(columns[start:], columns[panel])
        result[start:, panel], result[panel, start:] = block, block.T
    return result


def float32_is_exact(device: torch.device) -> bool:
    """False where a process-wide setting (TF32, bfloat16) takes digits from float32 products."""
    x = torch.full((512, 128), 1 + 2**-16, dtype=torch.float32, device=device)
    products = torch.stack([forward(x, x[:64])[0, 0], (x @ x[:64].T)[0, 0]])
    return bool((products > 128).all())


def _cross(left: Tensor, right: Tensor) -> Tensor:
    if right.dtype != torch.float32 or not _tunable(right):
        return left.T @ right
    shape = (left.shape[1], right.shape[1], 1, 1)
    product = conv2d_weight(_as_image(right), shape, _as_image(left.contiguous()))
    return product[:, :, 0, 0]


def _tunable(x: Tensor) -> bool:
    large = x.numel() >= 2**16 and len(x) >= 64
    return x.device.type == "cpu" and large and x.is_contiguous()


def _as_image(x: Tensor) -> Tensor:
    """A view with rows as pixels and features as channels, stored channels-last."""
    return x[None, :, None, :].permute(0, 3, 1, 2)
