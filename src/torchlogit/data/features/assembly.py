"""Putting terms' entries together as one matrix, dense or sparse."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import DTypeLike

from torchlogit.core.matrix.dense import Dense
from torchlogit.core.matrix.sparse import Sparse
from torchlogit.data.features.terms.protocol import Entries, flattened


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

    rows, features, values = flattened(entries, dtype)
    matrix = sparse.coo_array((values, (rows, features)), shape).tocsr()
    matrix.eliminate_zeros()
    return Sparse.of(matrix)
