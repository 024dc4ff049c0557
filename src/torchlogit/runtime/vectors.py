"""Arithmetic on vectors like theta, which may have millions of entries or lie on a GPU.

A `Scalar` is a float on the CPU, where that is far quicker than a tensor. On a GPU it stays a
tensor until it is read, as reading makes the host wait. For a batch it has a value for each fit.
"""

from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor

from torchlogit.runtime.lanes import across, even_slices

ResultT = TypeVar("ResultT")
Scalar = float | Tensor

_SLICE_ENTRIES = 2**18  # fewer are not worth handing to a lane


def in_slices(work: Callable[..., ResultT], *vectors: Tensor) -> list[ResultT]:
    """Apply `work` to the same columns of each vector. Long ones are shared among the lanes."""
    first = vectors[0]
    if first.numel() <= _SLICE_ENTRIES or not first.is_cpu:
        return [work(*vectors)]
    width = first.shape[-1]
    slices = even_slices(width, 1 + _SLICE_ENTRIES * width // first.numel())
    return list(across(lambda part: work(*(each[..., part] for each in vectors)), slices))


def add_scaled(total: Tensor, vector: Tensor, scale: Scalar = 1) -> Tensor:
    """Add a multiple of `vector` to `total`, and return that."""
    if isinstance(scale, Tensor):
        return total.addcmul_(vector, scale.to(vector.dtype))
    in_slices(lambda own, other: own.add_(other, alpha=scale), total, vector)
    return total


def scalar(value: Tensor) -> Scalar:
    return value.item() if value.is_cpu else value


def inner(a: Tensor, b: Tensor) -> Scalar:
    if not a.is_contiguous():  # then it is stored by columns, and needs no copy this way
        a, b = a.T, b.T
    first, *others = map(scalar, in_slices(torch.dot, a.reshape(-1), b.reshape(-1)))
    return sum(others, first)


def read(*values: Scalar) -> list[float]:
    """Return the values as floats, with at most one wait for a GPU."""
    waiting = [value for value in values if isinstance(value, Tensor)]
    arrived = iter(torch.stack(waiting).tolist() if waiting else ())
    return [next(arrived) if isinstance(value, Tensor) else value for value in values]
