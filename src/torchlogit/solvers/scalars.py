"""Numbers that a solver works out: floats on the CPU, and on a GPU tensors until they are read.

Reading a number makes the host wait for the GPU, so several are read at once. On the CPU,
arithmetic on a float is far quicker than on a tensor.
"""

import torch
from torch import Tensor

Scalar = float | Tensor


def scalar(value: Tensor) -> Scalar:
    return value.item() if value.is_cpu else value.double()


def inner(a: Tensor, b: Tensor) -> Scalar:
    if not a.is_contiguous():  # then it is stored by columns, and needs no copy this way
        a, b = a.T, b.T
    return scalar(torch.dot(a.reshape(-1), b.reshape(-1)))


def read(*values: Scalar) -> list[float]:
    """With one wait, or none."""
    waiting = [value for value in values if isinstance(value, Tensor)]
    arrived = iter(torch.stack(waiting).tolist() if waiting else ())
    return [next(arrived) if isinstance(value, Tensor) else value for value in values]


def ratio(above: Scalar, below: Scalar) -> Scalar:
    """Zero unless both are positive, which rounding can undo."""
    if isinstance(above, Tensor):
        return (above / below).where((above > 0) & (below > 0), 0)
    return above / below if above > 0 and below > 0 else 0.0


def add_scaled(total: Tensor, vector: Tensor, scale: Scalar) -> Tensor:
    """In place."""
    if isinstance(scale, Tensor):
        return total.addcmul_(vector, scale.to(vector.dtype))
    return total.add_(vector, alpha=scale)
