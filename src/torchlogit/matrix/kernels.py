"""Dense products. The one place that chooses how they are computed, by what the processor has.

NumPy's BLAS serves only within lanes. Elsewhere it has threads of its own, which spin against
torch's when the two alternate.
"""

from functools import cache

import torch
from torch import Tensor
from torch.nn import functional as F

from torchlogit.runtime.lanes import across, even_slices, in_lanes

# Times, as so many operations of a large float32 matrix product. Only their ratios matter.
ELEMENTWISE = 330  # a few simple operations on one number
_DENSE_ENTRY, _SPARSE_ENTRY = (40, 4), (250, 33)  # in a product: to read it, and for each output

_BAG_ROWS = 256  # float32 sums this long are safe; longer ones continue in float64
_NUMPY_ENTRIES = 2**15  # a smaller product would not repay handing it over
_TRIANGLE_ROWS = 128  # for fewer, mirroring one triangle costs as much as computing the other
_GRAM_ROWS = 2048  # more are shared among lanes
_BFLOAT16_OUTPUTS = 32  # for fewer, rounding the rows costs as much as the faster product saves


def forward(x: Tensor, weight: Tensor) -> Tensor:
    """x @ weight.T. (rows, features), (outputs, features) -> (rows, outputs)

    The result is stored by output. The libraries are faster that way, and so is a softmax over few.
    """
    return _product(weight, x.T).T


def backward(x: Tensor, residual: Tensor) -> Tensor:
    """residual.T @ x. (rows, features), (rows, outputs) -> (outputs, features)"""
    return _product(residual.T, x)


def exact_backward(x: Tensor, residual: Tensor) -> Tensor:
    """As `backward`, in float64 and with no long sum in float32."""
    # A matrix product adds up in blocks by itself, but one with a vector does not.
    if residual.shape[1] > 1 or x.dtype != torch.float32 or not x.is_cpu:
        return backward(x, residual).double()
    rows = torch.arange(len(x), dtype=torch.int32, device=x.device)
    starts = rows[::_BAG_ROWS].contiguous()
    sums = F.embedding_bag(
        rows, x.contiguous(), starts, mode="sum", per_sample_weights=residual[:, 0].contiguous()
    )
    return sums.sum(0, keepdim=True, dtype=torch.float64)


def gram(x: Tensor) -> Tensor:
    """x.T @ x, of which NumPy computes one triangle. (rows, features) -> (features, features)"""
    if not _suits_numpy(x):
        return x.T @ x
    array = x.numpy()
    return torch.from_numpy(array.T @ array)


def add_gram(total: Tensor, x: Tensor, sign: int) -> None:
    """Add x.T @ x to `total`, or with a `sign` of -1 take it away."""
    if len(x) >= _TRIANGLE_ROWS and _suits_numpy(x):
        for part in across(gram, [x[rows] for rows in even_slices(len(x), _GRAM_ROWS)]):
            total.add_(part, alpha=sign)
    elif len(x):
        total.addmm_(x.T, x, alpha=sign)


def product_work(rows: float, entries: float, outputs: int, *, dense: bool) -> float:
    """Return the time of a product with the Hessian, in the unit of `ELEMENTWISE`."""
    read, multiply = _DENSE_ENTRY if dense else _SPARSE_ENTRY
    return entries * (read + outputs * multiply) + rows * outputs * ELEMENTWISE


def bfloat16_pays(device: torch.device, outputs: int) -> bool:
    """Say whether rough products are faster in bfloat16. A GPU has TF32 for them."""
    return device.type == "cpu" and outputs >= _BFLOAT16_OUTPUTS and _has_bfloat16()


def float32_is_exact(device: torch.device) -> bool:
    """False where a process-wide setting (TF32, bfloat16) takes digits from float32 products."""
    x = torch.full((128, 128), 1 + 2**-16, dtype=torch.float32, device=device)
    return bool((x @ x)[0, 0] > len(x))


def _product(a: Tensor, b: Tensor) -> Tensor:
    if b.numel() >= _NUMPY_ENTRIES and _mkl_is_slow() and _suits_numpy(b) and 1 in a.stride():
        return torch.from_numpy(a.numpy() @ b.numpy())
    return torch.mm(a, b)


def _suits_numpy(x: Tensor) -> bool:
    return x.is_cpu and in_lanes() and x.dtype != torch.bfloat16 and 1 in x.stride()


@cache
def _mkl_is_slow() -> bool:
    """torch's MKL uses AVX-512 only on Intel's processors, so on others it runs at half speed."""
    is_intel = "Intel" in torch.cpu.get_capabilities().get("cpu_name", "")
    return torch.backends.mkl.is_available() and not is_intel


@cache
def _has_bfloat16() -> bool:
    """Without these instructions bfloat16 is several times slower than float32."""
    return bool(torch.cpu.get_capabilities().get("avx512_bf16"))
