"""Tensors, arrays and sparse matrices as input."""

import sys
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchlogit import limits
from torchlogit.errors import DataError
from torchlogit.matrix.dense import Dense, share_memory
from torchlogit.matrix.protocol import Matrix
from torchlogit.matrix.sparse import Sparse
from torchlogit.runtime.ranks import ONE_PROCESS, Ranks


@dataclass(frozen=True)
class Array:
    x: Matrix
    name: str = "x"
    labels: Any = None  # those that came in the same file
    streamed: bool = False
    first_index: int | None = None  # of a libsvm file, whose columns here count from 0 regardless
    ranks: Ranks = ONE_PROCESS

    @property
    def rows(self) -> int:
        return self.x.shape[0]


def as_array_source(x: Any, name: str = "x") -> Array:
    scipy = sys.modules.get("scipy.sparse")
    streamed = isinstance(x, np.memmap)
    if isinstance(x, Tensor) and x.layout != torch.strided:
        x = _scipy_from_torch(x.detach(), name)
    elif not isinstance(x, Tensor) and not (scipy and scipy.issparse(x)):
        x = share_memory(_numeric_array(x, name))
    elif isinstance(x, Tensor) and x.is_mps:  # which has no float64
        x = x.cpu()
    _check_shape(tuple(x.shape), name)
    if "complex" in str(x.dtype):
        raise DataError(f"{name} holds complex numbers. Complex data is not supported.")
    design = Dense(x.detach()) if isinstance(x, Tensor) else Sparse.of(canonical_csr(x, name))
    if design.values.element_size() >= 4 and not design.values.is_floating_point():
        design = design.cast(torch.float64)  # float32 would round integers above 2^24
    return Array(design, name, streamed=streamed)


def as_vector(values: Any, name: str) -> np.ndarray:
    """Labels or weights as an array."""
    if isinstance(values, Tensor):
        values = values.detach().cpu()
        half = values.is_floating_point() and values.element_size() < 4
        return (values.float() if half else values).to_dense().numpy()
    try:
        if isinstance(values, list | tuple) and any(isinstance(v, str) for v in values):
            return np.array(values, dtype=object)  # or NumPy would turn numbers among them to text
        return values.toarray() if hasattr(values, "toarray") else np.asarray(values)
    except (TypeError, ValueError, RuntimeError) as error:
        raise DataError(f"{name} cannot be read as an array: {error}") from None


def require_finite(x: Matrix, ids: range | Tensor, name: str) -> None:
    if x.values.sum().isfinite() or x.values.isfinite().all():
        return
    column = (~x.peaks().isfinite()).nonzero()[0]
    cells = x.columns(column).dense()[:, 0]
    row = int((~cells.isfinite()).nonzero()[0])
    raise DataError(
        f"{name}, row {int(ids[row])}, column {int(column)} (from 0) is "
        f"{'NaN' if cells[row].isnan() else 'infinite'}. Fill or drop such values. "
        "Missing values are filled for you in a table or data frame."
    )


def _numeric_array(x: Any, name: str) -> np.ndarray:
    try:
        array = np.asarray(x.astype(float).filled(np.nan) if np.ma.is_masked(x) else x)
        shareable = (array.dtype.kind in "bifc" and array.itemsize <= 8) or array.dtype == np.uint8
        return array if shareable or array.dtype.kind == "c" else array.astype(np.float64)
    except (TypeError, ValueError, RuntimeError) as error:
        raise DataError(
            f"{name} cannot be read as a matrix of numbers: {error}. "
            "Pass text and categories in a data frame."
        ) from None


def _check_shape(shape: tuple[int, ...], name: str) -> None:
    if len(shape) != 2:
        raise DataError(
            f"{name} must be (rows, features), but its shape is {shape}. "
            "Reshape it: x[:, None] for one feature, x[None] for one row."
        )
    if shape[1] == 0:
        raise DataError(f"{name} has no columns.")
    if shape[1] > limits.FEATURES:
        raise DataError(f"{name} has {shape[1]:,} columns; the limit is {limits.FEATURES:,}.")


def _scipy_from_torch(x: Tensor, name: str) -> Any:
    from scipy import sparse

    _check_shape(tuple(x.shape), name)
    x = x.cpu() if x.dtype == torch.float64 else x.cpu().float()
    try:
        if x.layout == torch.sparse_csr:
            arrays = (x.values(), x.col_indices(), x.crow_indices())
            return sparse.csr_array(tuple(part.numpy() for part in arrays), shape=x.shape)
        x = x.to_sparse_coo().coalesce()
        return sparse.coo_array((x.values().numpy(), tuple(x.indices().numpy())), shape=x.shape)
    except (ValueError, RuntimeError) as error:
        raise DataError(f"{name} is not a valid sparse matrix: {error}.") from None


def canonical_csr(matrix: Any, name: str) -> Any:
    """CSR with sorted, distinct indices. The caller's arrays are shared, but never changed."""
    from scipy import sparse

    try:
        matrix = matrix if matrix.dtype in (np.float32, np.float64) else matrix.astype(np.float64)
        matrix = matrix.tocsr()
        # A new object, because scipy caches whether indices are sorted and callers edit them.
        csr = sparse.csr_array((matrix.data, matrix.indices, matrix.indptr), shape=matrix.shape)
        csr.check_format(full_check=True)
    except (ValueError, IndexError) as error:
        raise DataError(f"{name} is not a valid sparse matrix: {error}.") from None
    if not csr.has_canonical_format:
        csr = csr.copy()
        csr.sum_duplicates()
    return csr
