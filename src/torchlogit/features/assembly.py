"""Putting terms' entries together as one matrix, dense or sparse."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import ArrayLike, DTypeLike

from torchlogit.features.terms.protocol import Entries
from torchlogit.matrix.dense import Dense
from torchlogit.matrix.sparse import Sparse


def dense_matrix(entries: Sequence[Entries], shape: tuple[int, int], dtype: DTypeLike) -> Dense:
    height, width = shape
    transposed = np.zeros((width, height), dtype)  # so that each feature is written in one run
    for rows, features, values in entries:
        if isinstance(features, int) and len(rows) == height:
            transposed[features] = values
        else:
            transposed[features, rows] = values
    # NumPy's memory, because a long run of torch's aligned allocations fragments the heap.
    x = torch.from_numpy(np.empty(shape, dtype))
    return Dense(x.copy_(torch.from_numpy(transposed).T))


def sparse_matrix(entries: Sequence[Entries], shape: tuple[int, int], dtype: DTypeLike) -> Sparse:
    from scipy import sparse  # here, so that narrow tables never load it

    lengths = [len(each.rows) for each in entries]
    rows = _joined([each.rows for each in entries], lengths, np.int32)
    features = _joined([each.features for each in entries], lengths, np.int32)
    values = _joined([each.values for each in entries], lengths, dtype)
    matrix = sparse.coo_array((values, (rows, features)), shape).tocsr()
    matrix.eliminate_zeros()
    return Sparse.of(matrix)


def _joined(parts: Sequence[ArrayLike], lengths: Sequence[int], dtype: DTypeLike) -> np.ndarray:
    """A part that is one number is repeated to its length."""
    arrays = [np.broadcast_to(part, length) for part, length in zip(parts, lengths, strict=True)]
    return np.concatenate(arrays, dtype=dtype, casting="unsafe")
