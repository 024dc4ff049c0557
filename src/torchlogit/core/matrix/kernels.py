"""Dense products. The one place that chooses how they are computed, by what the processor has.

NumPy's BLAS serves within lanes, and for a huge Gram matrix. Outside lanes it has threads of its
own, which spin against torch's when the two alternate.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from torchlogit.runtime.lanes import across, even_slices, numpy_is_held

# Times, as so many operations of a large float32 matrix product. Only their ratios matter.
ELEMENTWISE = 330  # a few simple operations on one number
_DENSE_ENTRY, _SPARSE_ENTRY = (40, 4), (250, 33)  # in a product: to read it, and for each output

_HAS_MKL = torch.backends.mkl.is_available()
_SLAB_ROWS, _SLAB_OUTPUTS = (64, 32), 16  # more outputs repay the copy that slabs avoid
_SMALL_PRODUCT = 1e6  # multiplications: the most that OpenBLAS gives to its kernel for small ones
_BAG_ROWS = 256  # float32 sums this long are safe; longer ones continue in float64
_NUMPY_ENTRIES = 2**15  # a smaller product would not repay handing it over
_TRIANGLE_ROWS = 128  # for fewer, mirroring one triangle costs as much as computing the other
_GRAM_ROWS = 2048  # more are shared among lanes
_HUGE_GRAM = 1e10  # multiplications: beside so many, the spinning of idle threads costs nothing
_PANEL = 96  # columns of a symmetric matrix: narrower products lose more speed than they save work
_BFLOAT16_OUTPUTS = 32  # for fewer, rounding the rows costs as much as the faster product saves


def forward(x: Tensor, weight: Tensor) -> Tensor:
    """x @ weight.T. (rows, features), (outputs, features) -> (rows, outputs)

    The result is stored by output. The libraries are faster that way, and so is a softmax over few.
    """
    if len(weight) == 1 and not _prefers_numpy(x):
        return F.linear(x, weight)
    slabs = _slabs(x, len(weight))
    if slabs is None:
        return _product(weight, x.T).T
    logits = torch.from_numpy(slabs.numpy() @ weight.T.contiguous().numpy()).flatten(0, 1)
    return torch.cat([logits.T, weight @ x[len(logits) :].T], 1).T


def backward(x: Tensor, residual: Tensor) -> Tensor:
    """residual.T @ x. (rows, features), (rows, outputs) -> (outputs, features)"""
    slabs = _slabs(x, residual.shape[1])
    if slabs is None:
        return _product(residual.T, x)
    whole = slabs.shape[:2].numel()
    parts = residual[:whole].contiguous().view(*slabs.shape[:2], -1)
    sums = torch.from_numpy(parts.mT.numpy() @ slabs.numpy()).sum(0)
    return sums.addmm_(residual[whole:].T, x[whole:])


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
    is_huge = x.is_cpu and x.dtype != torch.bfloat16 and x.numel() * x.shape[1] >= _HUGE_GRAM
    if not (is_huge or _suits_numpy(x)) or x.requires_grad:
        return x.T @ x
    array = x.numpy()
    return torch.from_numpy(array.T @ array)


def quadratic_forms(x: Tensor, symmetric: Tensor) -> Tensor:
    """Return each row's x @ symmetric @ x, from little more than one triangle. (rows,)"""
    found = x.new_zeros(len(x))
    for panel in even_slices(len(symmetric), _PANEL if x.is_cpu else len(symmetric)):
        own, part = x[:, panel], 2 * symmetric[panel, panel.start :]
        part[:, : own.shape[1]] /= 2  # which is on the diagonal, and has no mirror image
        found += torch.linalg.vecdot(_product(x[:, panel.start :], part.T), own)
    return found


def add_gram(total: Tensor, x: Tensor, sign: int) -> None:
    """Add x.T @ x to `total`, or with a `sign` of -1 take it away."""
    if len(x) >= _TRIANGLE_ROWS and _suits_numpy(x):
        for part in across(gram, [x[rows] for rows in even_slices(len(x), _GRAM_ROWS)]):
            total.add_(part, alpha=sign)
    elif len(x):
        total.addmm_(x.T, x, alpha=sign)


def scratch_like(x: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """Return uninitialised memory in the shape and layout of `x`, for a chunk's temporary.

    On the CPU it is NumPy's. torch's aligned blocks fragment the heap, so that each large one is
    mapped afresh, which costs more than a product with it.
    """
    dtype = dtype or x.dtype
    if x.numel() < _NUMPY_ENTRIES or not x.is_cpu:
        return torch.empty_like(x, dtype=dtype)
    return _scratch(x.shape, dtype) if x.stride(-1) == 1 else _scratch(x.shape[::-1], dtype).t()


def scratch(like: Tensor, shape: Sequence[int]) -> Tensor:
    """Return the same kind of memory in another shape, stored by rows."""
    return _scratch(shape, like.dtype) if like.is_cpu and like.numel() else like.new_empty(shape)


def cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Return `x` in this dtype. A copy, if one is needed, is in scratch memory."""
    return x if x.dtype == dtype else scratch_like(x, dtype).copy_(x)


def _scratch(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    memory = np.empty(math.prod(shape) * dtype.itemsize, np.uint8)
    return torch.from_numpy(memory).view(dtype).view(shape)


def stacked(parts: list[Tensor]) -> Tensor:
    """Join rows, as `torch.cat` does, but with many of them copied by the lanes."""
    first, sizes = parts[0], [len(part) for part in parts]
    if not first.is_cpu or sum(sizes) * first.shape[1] < _NUMPY_ENTRIES * len(parts):
        return torch.cat(parts)
    whole = _scratch((sum(sizes), first.shape[1]), first.dtype)
    places = whole.split(sizes)
    list(across(lambda at: places[at].copy_(parts[at]), range(len(parts))))
    return whole


def product_work(rows: float, entries: float, outputs: int, *, dense: bool) -> float:
    """Return the time of a product with the Hessian, in the unit of `ELEMENTWISE`."""
    read, multiply = _DENSE_ENTRY if dense else _SPARSE_ENTRY
    return entries * (read + outputs * multiply) + rows * outputs * ELEMENTWISE


def bfloat16_pays(device: torch.device, outputs: int) -> bool:
    """Say whether rough products are faster in bfloat16. A GPU has TF32 for them."""
    has_it = torch.cpu.get_capabilities().get("avx512_bf16")  # without, it is several times slower
    return device.type == "cpu" and outputs >= _BFLOAT16_OUTPUTS and bool(has_it)


def float32_is_exact(device: torch.device) -> bool:
    """False where a process-wide setting (TF32, bfloat16) takes digits from float32 products."""
    x = torch.full((128, 128), 1 + 2**-16, dtype=torch.float32, device=device)
    return bool((x @ x)[0, 0] > len(x))


def _product(a: Tensor, b: Tensor) -> Tensor:
    if _prefers_numpy(b) and 1 in a.stride():
        return torch.from_numpy(a.numpy() @ b.numpy())
    return torch.mm(a, b)


def _prefers_numpy(x: Tensor) -> bool:
    return x.numel() >= _NUMPY_ENTRIES and _suits_numpy(x) and _mkl_is_slow()


def _suits_numpy(x: Tensor) -> bool:
    return x.is_cpu and numpy_is_held() and x.dtype != torch.bfloat16 and 1 in x.stride()


def _mkl_is_slow() -> bool:
    """torch's MKL is tuned for Intel's processors. On others NumPy can be twice as fast."""
    return _HAS_MKL and "Intel" not in torch.cpu.get_capabilities().get("cpu_name", "")


def _slabs(x: Tensor, outputs: int) -> Tensor | None:
    """Return the rows as a stack of slabs, if OpenBLAS is faster on those. A few may be left over.

    With AVX-512 it has a kernel for small products, which does not first copy the rows.
    """
    if not (1 < outputs <= _SLAB_OUTPUTS and torch.cpu.get_capabilities().get("avx512_f")):
        return None
    rows = next((size for size in _SLAB_ROWS if size * x.shape[1] * outputs <= _SMALL_PRODUCT), 0)
    if not (0 < rows <= len(x) and x.is_contiguous() and _prefers_numpy(x)):
        return None
    return x[: len(x) // rows * rows].view(-1, rows, x.shape[1])
