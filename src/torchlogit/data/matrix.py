"""Tensors, arrays and sparse matrices as input."""

import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchlogit import limits
from torchlogit.data.encoding import Piece
from torchlogit.errors import DataError, count, warn
from torchlogit.objective.design import Dense, Design, Sparse, share_memory
from torchlogit.team import SOLO, Team

_CPU_ENTRIES = 2**21  # a chunk that stays in cache between its two products
_GPU_ENTRIES = 2**26


@dataclass(frozen=True)
class Matrix:
    x: Design
    name: str = "x"
    labels: Any = None  # those that came in the same file
    streamed: bool = False
    first_index: int | None = None  # of a libsvm file, whose columns here count from 0 regardless
    team: Team = SOLO

    @property
    def rows(self) -> int:
        return self.x.shape[0]


def as_matrix(x: Any, name: str = "x") -> Matrix:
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
    design = Dense(x.detach()) if isinstance(x, Tensor) else Sparse.of(_canonical(x, name))
    if design.values.element_size() >= 4 and not design.values.is_floating_point():
        design = design.cast(torch.float64)  # float32 would round integers above 2^24
    return Matrix(design, name, streamed=streamed)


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


def require_finite(x: Design, ids: range | Tensor, name: str) -> None:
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


@dataclass(frozen=True)
class MatrixEncoder:
    """Numbers as given."""

    width: int
    sparse: bool
    first_index: int | None = None

    @classmethod
    def learn(cls, source: Matrix) -> "MatrixEncoder":
        return cls(source.x.shape[1], isinstance(source.x, Sparse), source.first_index)

    @property
    def names(self) -> list[str]:
        return [f"x{column + (self.first_index or 0)}" for column in range(self.width)]

    def wanted(self) -> list[str]:
        return self.names if self.width <= limits.COLUMNS else []

    def scaled(self) -> np.ndarray:
        return np.full(self.width, not self.sparse)

    def spans(self) -> dict[str, list[int]]:
        return {name: [column] for column, name in enumerate(self.names)}

    def prepare(self, source: Any) -> Matrix:
        if not isinstance(source, Matrix):
            from torchlogit.data.table_encoder import numbers_of

            return numbers_of(source, self.names)
        if source.first_index is not None:
            return self._aligned(source, source.first_index)
        if source.x.shape[1] != self.width:
            raise DataError(
                f"{source.name} has {count(source.x.shape[1], 'column')}, "
                f"but the model was trained on {self.width:,}."
            )
        return source

    def pieces(
        self, source: Matrix, active: np.ndarray | None, *, scoring: bool = False
    ) -> Iterator[Piece]:
        share, device = source.team.share(source.rows), source.x.values.device
        step = source.x.chunk_rows(_CPU_ENTRIES if device.type == "cpu" else _GPU_ENTRIES)
        step += -step % 64
        for start in range(share.start, share.stop, step):
            span = slice(start, min(start + step, share.stop))
            piece = Piece(range(span.start, span.stop), source.x.take(span))
            if active is not None and not active[span].all():
                kept = torch.from_numpy(active[span].nonzero()[0]).to(device)
                piece = Piece(kept + start, piece.x.take(kept))
            if scoring:  # training finds such values while it measures the columns
                require_finite(piece.x, piece.ids, source.name)
            if len(piece.ids):
                yield piece

    def extend(self, weight: Tensor) -> Tensor:
        return weight

    def fold(self, x: Tensor) -> Tensor:
        return x

    def describe(self) -> list[tuple[str, str, str]]:
        return [(count(self.width, "column"), "number", "sparse" if self.sparse else "")]

    def state(self) -> dict[str, Any]:
        return {"kind": "matrix", **vars(self)}

    def _aligned(self, source: Matrix, first: int) -> Matrix:
        """A libsvm file names only the columns it uses, and may count them from 0 or from 1."""
        assert isinstance(source.x, Sparse)
        if self.first_index is None and first == 1 and source.x.width != self.width:
            raise DataError(
                f"{source.name}: cannot tell whether its indices count from 0 or 1, as the model "
                "was not trained on a libsvm file. Pass a sparse matrix instead."
            )
        offset = first - (first if self.first_index is None else self.first_index)
        indices = source.x.indices + offset
        known = (indices >= 0) & (indices < self.width)
        if not known.all():
            unknown = count(int((~known).sum()), "value")
            warn(
                f"{source.name}: ignored {unknown} in columns that the training data did not have."
            )
        indices, values = indices.clamp(0, self.width - 1), source.x.values * known
        x = Sparse(source.x.starts, indices, values, self.width)
        return replace(source, x=Sparse.of(_canonical(x.scipy(), source.name)), first_index=None)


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


def _canonical(matrix: Any, name: str) -> Any:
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
