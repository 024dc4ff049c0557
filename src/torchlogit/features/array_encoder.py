"""The encoder for arrays, whose columns are features as they stand."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchlogit import limits
from torchlogit.errors import DataError, UnseenValueWarning, count, warn
from torchlogit.features.encoder import Encoded
from torchlogit.matrix.sparse import Sparse
from torchlogit.sources.arrays import Array, canonical_csr, require_finite

_CPU_ENTRIES = 2**21  # a chunk that stays in cache between its two products
_GPU_ENTRIES = 2**26


@dataclass(frozen=True)
class ArrayEncoder:
    """Numbers as given."""

    width: int
    sparse: bool
    first_index: int | None = None

    @classmethod
    def learn(cls, source: Array) -> "ArrayEncoder":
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

    def prepare(self, source: Any) -> Array:
        if not isinstance(source, Array):
            from torchlogit.features.table_encoder import numbers_of

            return numbers_of(source, self.names)
        if source.first_index is not None:
            return self._aligned(source, source.first_index)
        if source.x.shape[1] != self.width:
            raise DataError(
                f"{source.name} has {count(source.x.shape[1], 'column')}, "
                f"but the model was trained on {self.width:,}."
            )
        return source

    def encode(
        self, source: Array, active: np.ndarray | None, *, scoring: bool = False
    ) -> Iterator[Encoded]:
        share, device = source.ranks.share(source.rows), source.x.values.device
        step = source.x.chunk_rows(_CPU_ENTRIES if device.type == "cpu" else _GPU_ENTRIES)
        step += -step % 64
        for start in range(share.start, share.stop, step):
            span = slice(start, min(start + step, share.stop))
            piece = Encoded(range(span.start, span.stop), source.x.take(span))
            if active is not None and not active[span].all():
                kept = torch.from_numpy(active[span].nonzero()[0]).to(device)
                piece = Encoded(kept + start, piece.x.take(kept))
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

    def _aligned(self, source: Array, first: int) -> Array:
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
                UnseenValueWarning,
                f"{source.name}: ignored {unknown} in columns that the training data did not have.",
            )
        indices, values = indices.clamp(0, self.width - 1), source.x.values * known
        x = Sparse(source.x.starts, indices, values, self.width)
        return replace(source, x=Sparse.of(canonical_csr(x.scipy(), source.name)), first_index=None)
