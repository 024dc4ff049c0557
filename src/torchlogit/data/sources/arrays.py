"""Tensors, arrays and sparse matrices as input, and the vectors given beside them."""

import math
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from torchlogit import limits
from torchlogit.core.matrix.dense import Dense, share_memory
from torchlogit.core.matrix.protocol import Matrix
from torchlogit.core.matrix.sparse import Sparse
from torchlogit.data.sources.cells import is_flag
from torchlogit.errors import DataError
from torchlogit.runtime.ranks import ONE_PROCESS, Ranks

if TYPE_CHECKING:
    import polars as pl
    from scipy.sparse import csr_array, sparray


@dataclass(frozen=True)
class Array:
    """A `Source` whose columns are numbers, and have no names."""

    x: Matrix
    name: str = "x"
    labels: "np.ndarray | pl.Series | None" = None  # those that came in the same file or loader
    streamed: bool = False
    first_index: int | None = None  # of a libsvm file, whose columns here count from 0 regardless
    ranks: Ranks = ONE_PROCESS

    @property
    def rows(self) -> int:
        return self.x.shape[0]

    @property
    def device(self) -> torch.device:
        return self.x.values.device

    def place(self, row: int, column: str | None = None) -> str:
        return f"{self.name}, row {row} (from 0)"


def as_array_source(x: object, name: str = "x") -> Array:
    """A tensor, a SciPy matrix, or anything that NumPy reads. Memory is shared where it can be."""
    matrix = _as_matrix(x, name)
    values = matrix.values
    if not values.is_floating_point() and values.element_size() >= torch.int32.itemsize:
        matrix = matrix.cast(torch.float64)  # float32 would round integers above 2^24
    return Array(matrix, name, streamed=isinstance(x, np.memmap))


def as_vector(values: object, name: str) -> np.ndarray:
    """Labels or weights as an array. A masked cell becomes NaN among numbers, else None."""
    if isinstance(values, Tensor):
        return _tensor_as_numpy(values)
    if isinstance(values, np.ma.MaskedArray) and np.ma.is_masked(values):
        return _with_gaps(values)
    try:
        if isinstance(values, list | tuple) and any(isinstance(each, str) for each in values):
            return np.array(values, dtype=object)  # or NumPy would turn numbers among them to text
        if hasattr(values, "toarray"):
            return values.toarray()
        return np.asarray(values)
    except (TypeError, ValueError, RuntimeError) as error:
        raise DataError(f"{name} cannot be read as an array: {error}") from None


def declared_order(values: object) -> list[Any] | None:
    """Return the categories of a pandas categorical or a polars Enum, if they have an order."""
    dtype: Any = getattr(values, "dtype", None)
    polars = sys.modules.get("polars")  # which is loaded already, if `values` comes from it
    if polars is not None and isinstance(dtype, polars.Enum):
        return dtype.categories.to_list()
    if not hasattr(dtype, "ordered"):
        return None
    levels = _plain_values(dtype.categories.tolist())
    return levels if dtype.ordered or is_chosen_order(levels) else None


def is_chosen_order(levels: list[Any]) -> bool:
    """Say whether someone chose the order of a categorical that is not ordered, as of R's factors.

    Left alone, pandas sorts the levels. And in whatever order, yes is what a flag is about.
    """
    try:
        return levels != sorted(levels) and not is_flag(levels)
    except TypeError:
        return False


def require_finite(x: Matrix, ids: range | Tensor, name: str) -> None:
    """Refuse NaN and infinity by row and column. `ids` is each row's index in the source."""
    # The sum is the quick test, but finite values can overflow it.
    if math.isfinite(x.values.sum()) or x.values.isfinite().all():
        return
    column = (~x.peaks().isfinite()).nonzero()[0]
    cells = x.columns(column).dense()[:, 0]
    row = int((~cells.isfinite()).nonzero()[0])
    fault = "NaN" if cells[row].isnan() else "infinite"
    raise DataError(
        f"{name}, row {int(ids[row])}, column {int(column)} (from 0) is {fault}. "
        "Fill or drop such values. Missing values are filled for you in a table or data frame."
    )


def canonical_csr(matrix: "sparray", name: str) -> "csr_array":
    """CSR with sorted, distinct indices. The caller's arrays are shared, but never changed."""
    from scipy import sparse

    try:
        if matrix.dtype not in (np.float32, np.float64):
            matrix = matrix.astype(np.float64)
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


def _as_matrix(x: object, name: str) -> Matrix:
    if isinstance(x, Tensor) and x.layout != torch.strided:
        return _as_sparse(_scipy_from_torch(x.detach(), name), name)
    scipy = sys.modules.get("scipy.sparse")  # which is loaded already, if `x` comes from it
    if scipy is not None and scipy.issparse(x):
        return _as_sparse(x, name)
    tensor = x.detach() if isinstance(x, Tensor) else share_memory(_numeric_array(x, name))
    if tensor.is_mps:  # which has no float64
        tensor = tensor.cpu()
    _check_shape(tuple(tensor.shape), name)
    _check_real(tensor.dtype, name)
    return Dense(tensor)


def _as_sparse(x: "sparray", name: str) -> Sparse:
    _check_shape(tuple(x.shape), name)
    _check_real(x.dtype, name)
    return Sparse.of(canonical_csr(x, name))


def _numeric_array(x: Any, name: str) -> np.ndarray:
    try:
        if np.ma.is_masked(x):
            x = x.astype(float).filled(np.nan)
        array = np.asarray(x)
        if _torch_can_share(array.dtype) or array.dtype.kind == "c":  # complex is refused later
            return array
        return array.astype(np.float64)
    except (TypeError, ValueError, RuntimeError) as error:
        raise DataError(
            f"{name} cannot be read as a matrix of numbers: {error}. "
            "Pass text and categories in a data frame."
        ) from None


def _torch_can_share(dtype: np.dtype) -> bool:
    """Torch has no long double, and computes with no unsigned type but uint8."""
    if dtype.kind in "bif":
        return dtype.itemsize <= torch.float64.itemsize
    return dtype == np.uint8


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


def _check_real(dtype: torch.dtype | np.dtype, name: str) -> None:
    if "complex" in str(dtype):
        raise DataError(f"{name} holds complex numbers. Complex data is not supported.")


def _scipy_from_torch(x: Tensor, name: str) -> "sparray":
    from scipy import sparse

    _check_shape(tuple(x.shape), name)
    x = x.cpu()
    if x.dtype != torch.float64:
        x = x.float()
    try:
        if x.layout == torch.sparse_csr:
            arrays = (x.values(), x.col_indices(), x.crow_indices())
            return sparse.csr_array(tuple(part.numpy() for part in arrays), shape=x.shape)
        x = x.to_sparse_coo().coalesce()
        return sparse.coo_array((x.values().numpy(), tuple(x.indices().numpy())), shape=x.shape)
    except (ValueError, RuntimeError) as error:
        raise DataError(f"{name} is not a valid sparse matrix: {error}.") from None


def _tensor_as_numpy(values: Tensor) -> np.ndarray:
    values = values.detach().cpu()
    if values.is_floating_point() and values.element_size() < torch.float32.itemsize:
        values = values.float()  # NumPy has no bfloat16
    return values.to_dense().numpy()


def _with_gaps(values: np.ma.MaskedArray) -> np.ndarray:
    masked = np.ma.getmaskarray(values)
    if values.dtype.kind in "iuf":
        return np.where(masked, np.nan, values.data)  # which makes whole numbers float64
    cells = np.array(values.data, dtype=object)
    cells[masked] = None
    return cells


def _plain_values(categories: Iterable[object]) -> list[Any]:
    """Anything but a bool, a number or text, such as an interval, becomes text as its cells do."""
    values = [each.item() if isinstance(each, np.generic) else each for each in categories]
    return [each if isinstance(each, bool | int | float) else str(each) for each in values]
