"""The encoder for arrays, whose columns are features as they stand."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from torchlogit import limits
from torchlogit.core.matrix.sparse import Sparse
from torchlogit.data.features.graph import Graph
from torchlogit.data.features.protocol import Encoded
from torchlogit.data.sources.arrays import Array, canonical_csr
from torchlogit.data.sources.protocol import Source
from torchlogit.errors import (
    ConfigError,
    DataError,
    UnseenValueWarning,
    count,
    listing,
    quote,
    warn,
)
from torchlogit.options.groups import Options
from torchlogit.runtime.lanes import even_slices

if TYPE_CHECKING:
    from torchlogit.data.features.terms.protocol import Reference

_CPU_ENTRIES = 2**21  # a chunk that stays in cache between its two products
_SCORING_ENTRIES = 2**19  # and one that stays there beside its float64 copy
_GPU_ENTRIES = 2**26  # a chunk large enough to hide the cost of launching its kernels


@dataclass(frozen=True)
class ArrayEncoder:
    """Numbers as given."""

    width: int
    sparse: bool
    first_index: int | None = None  # of the libsvm file that it was learnt from

    @classmethod
    def learn(cls, source: Array) -> "ArrayEncoder":
        return cls(source.x.shape[1], isinstance(source.x, Sparse), source.first_index)

    @classmethod
    def restore(cls, state: dict[str, Any]) -> "ArrayEncoder":
        return cls(int(state["width"]), bool(state["sparse"]), state["first_index"])

    def is_sound(self) -> bool:
        return self.width > 0

    def state(self) -> dict[str, Any]:
        return {"kind": "matrix", **asdict(self)}

    @cached_property
    def names(self) -> list[str]:
        first = self.first_index or 0
        return [f"x{first + column}" for column in range(self.width)]

    def wanted(self) -> list[str]:
        return self.names if self.width <= limits.COLUMNS else []

    def list_columns(self) -> list[str]:
        return []

    def scaled(self) -> np.ndarray:
        return np.full(self.width, not self.sparse)

    def exempt(self, options: Options) -> np.ndarray:
        marks = np.zeros(self.width, bool)
        for name in options.unpenalized or ():
            marks[self.named(name, "unpenalized")] = True
        return marks

    def named(self, name: str, option: str) -> np.ndarray:
        """A column is named as in `names`, or by its number alone."""
        number = name.removeprefix("x")
        place = int(number) - (self.first_index or 0) if number.isdecimal() else -1
        if not 0 <= place < self.width:
            known = listing(self.names, 3)
            raise ConfigError(f"{option} names {quote(name)}, but the columns are {known}.")
        return np.array([place])

    def bases(self) -> np.ndarray:
        return np.zeros(self.width, bool)

    def term_names(self) -> list[str]:
        return self.names

    def containers(self) -> list[list[int]]:
        return [[] for _ in range(self.width)]

    def owners(self) -> Tensor:
        return torch.arange(self.width, device="cpu")

    def categories(self) -> "list[tuple[slice, Reference]]":
        return []

    def prepare(self, source: Source) -> Array:
        if not isinstance(source, Array):
            from torchlogit.data.features.conversion import as_array  # which loads polars

            return as_array(source, self.names)
        if source.first_index is not None:
            return self._aligned(source, source.first_index)
        if source.x.shape[1] != self.width:
            raise DataError(
                f"{source.name} has {count(source.x.shape[1], 'column')}, "
                f"but the model was trained on {self.width:,}."
            )
        return source

    def encode(
        self, source: Source, active: np.ndarray | None, *, scoring: bool = False
    ) -> Iterator[Encoded]:
        assert isinstance(source, Array), "prepare the source first"
        share = source.ranks.share(source.rows)
        for part in even_slices(len(share), _chunk_rows(source, scoring)):
            encoded = _active_rows(source, share[part].start, share[part].stop, active)
            if len(encoded.ids):
                yield encoded

    def extend(self, weight: Tensor) -> Tensor:
        return weight

    def fold(self, x: Tensor) -> Tensor:
        return x

    def describe(self) -> list[tuple[str, str, str]]:
        return [(count(self.width, "column"), "number", "sparse" if self.sparse else "")]

    def onnx(self, graph: Graph, weight: np.ndarray) -> str:
        return graph.node("MatMul", graph.matrix(self.width), weight)

    def _aligned(self, source: Array, first_index: int) -> Array:
        """A libsvm file names only the columns it uses, and may count them from 0 or from 1."""
        assert isinstance(source.x, Sparse)
        if self.first_index is None and first_index == 1 and source.x.width != self.width:
            raise DataError(
                f"{source.name}: cannot tell whether its indices count from 0 or 1, as the model "
                "was not trained on a libsvm file. Pass a sparse matrix instead."
            )
        shift = 0 if self.first_index is None else first_index - self.first_index
        indices = source.x.indices + shift
        known = (indices >= 0) & (indices < self.width)
        if not known.all():
            unknown = count(int((~known).sum()), "value")
            warn(
                UnseenValueWarning,
                f"{source.name}: ignored {unknown} in columns that the training data did not have.",
            )
        # An unknown entry becomes a zero in a known column, so that the rows keep their lengths.
        indices = indices.clamp(0, self.width - 1)
        x = Sparse(source.x.starts, indices, source.x.values * known, self.width)
        return replace(source, x=Sparse.of(canonical_csr(x.scipy(), source.name)), first_index=None)


def _chunk_rows(source: Array, scoring: bool) -> int:
    on_cpu = _SCORING_ENTRIES if scoring else _CPU_ENTRIES
    entries = on_cpu if source.device.type == "cpu" else _GPU_ENTRIES
    return source.x.chunk_rows(entries)


def _active_rows(source: Array, start: int, stop: int, active: np.ndarray | None) -> Encoded:
    x = source.x.take(slice(start, stop))
    if active is None or active[start:stop].all():
        return Encoded(range(start, stop), x)
    kept = torch.from_numpy(active[start:stop].nonzero()[0]).to(source.device)
    return Encoded(kept + start, x.take(kept))
