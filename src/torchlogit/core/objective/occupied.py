"""Leaving out the empty columns of sparse rows, as hashed features have, so they cost nothing."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from torchlogit.core.matrix.rows import Rows

_ENTRIES_PER_COLUMN = 8  # with more than this, a pass hardly notices the empty columns
_WORTH_A_COPY = 0.5  # the share of the columns that must be empty


@dataclass(frozen=True, eq=False)
class Occupied:
    """Which of `width` columns a problem is solved on; None is all."""

    width: int
    index: Tensor | None = None
    is_selection: bool = False  # whether some that have values were left out too

    @classmethod
    def of(cls, rows: Rows) -> "Occupied":
        if rows.dense or rows.streamed or rows.entries > _ENTRIES_PER_COLUMN * rows.width:
            return cls(rows.width)
        mine = torch.zeros(rows.width, dtype=torch.uint8, device=rows.device)
        for chunk in rows.on_device():
            mine |= chunk.x.occupied()
        if rows.ranks.size > 1:
            (mine,) = rows.ranks.sum(mine.int())
        index = mine.nonzero()[:, 0]
        return cls(rows.width, index if 0 < len(index) <= _WORTH_A_COPY * rows.width else None)

    def rows(self, rows: Rows) -> Rows:
        if self.index is None:
            return rows
        chunks = [c.with_x(c.x.columns(self.index.to(c.targets.device))) for c in rows.chunks]
        return replace(rows.with_chunks(chunks), width=len(self.index))

    def only(self, columns: Tensor) -> "Occupied":
        """Return those among these columns that an increasing index picks."""
        return Occupied(
            self.width, columns if self.index is None else self.index[columns], is_selection=True
        )

    def names(self, every: list[str]) -> list[str]:
        return every if self.index is None else [every[at] for at in self.index.tolist()]

    def select(self, values: Tensor) -> Tensor:
        """(..., width) -> (..., occupied)"""
        return values if self.index is None else values[..., self.index]

    def spread(self, values: Tensor) -> Tensor:
        """(..., occupied) -> (..., width), with zeros for the empty columns"""
        if self.index is None:
            return values
        return values.new_zeros(*values.shape[:-1], self.width).index_copy_(-1, self.index, values)

    def same_as(self, other: "Occupied") -> bool:
        if self.index is None or other.index is None:
            return self.index is other.index
        return self.index.equal(other.index)
