"""Picking rows from every chunk, with one wait for a GPU however many chunks there are."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import islice
from typing import TypeVar

import torch
from torch import Tensor

from torchlogit.core.matrix.chunk import Chunk, join
from torchlogit.core.matrix.rows import Rows

MarkT = TypeVar("MarkT")
ResultT = TypeVar("ResultT")

FEWEST_SAMPLE_ROWS = 5000  # fewer would save little, and be too unlike the rest
_SALTS = 97  # a sample of a sample must not repeat the draws, so they depend on the rows' count
_SAMPLE_ENTRIES = 10**7  # the most that a sample may have, as it is a copy
_SAMPLE_GATHERS = 4  # it is one copy, so on a GPU it may be this many times what a step gathers


def picked(
    rows: Rows,
    mark: Callable[[int], tuple[Chunk, Tensor, MarkT]],
    use: Callable[[Chunk, Tensor, MarkT], ResultT],
) -> Iterator[ResultT]:
    """Yield what `use` makes of the marked rows of each chunk, their places, and the mark.

    From an index, `mark` gives that chunk, a mask of its rows, and whatever else `use` needs. The
    host must know how many rows are marked. So on a GPU `mark` runs twice: first only to count.
    """

    def count(at: int) -> Tensor:
        chunk, mask, _ = mark(at)
        return torch.stack([mask.sum(), (mask * chunk.x.row_entries()).sum()])

    counts = [] if rows.device.type == "cpu" else list(map(count, rows.indices))
    known = torch.stack(counts).tolist() if counts else None

    def pick(at: int) -> ResultT:
        chunk, mask, found = mark(at)
        size, entries = known[at] if known else (int(mask.count_nonzero()), None)
        places = mask.nonzero_static(size=size, fill_value=0)[:, 0]
        return use(chunk.take(places, entries), places, found)

    return rows.each(pick, rows.indices)


def largest_sample(rows: Rows) -> int:
    """Return how many rows a sample may have."""
    entries = _SAMPLE_GATHERS * rows.entries_at_once(_SAMPLE_ENTRIES // _SAMPLE_GATHERS)
    return entries * rows.count // max(1, rows.entries)


def drawn(rows: Rows, importances: list[Tensor], size: int) -> Rows:
    """Copy about `size` rows, each with a chance in proportion to its importance.

    `importances` has a tensor for each chunk. The rows are weighted so that their sums
    are unbiased estimates of those over all the rows.
    """
    stored = rows.unsettled or rows
    (total,) = rows.ranks.sum(sum((each.sum() for each in importances), rows.zeros()))

    def mark(at: int) -> tuple[Chunk, Tensor, Tensor]:
        chunk, chance = stored.stored(at), (importances[at] * (size / total)).clamp_(max=1)
        return chunk, chunk.draws(1 + rows.count % _SALTS) < chance, chance

    def weighted(chunk: Chunk, places: Tensor, chance: Tensor) -> Chunk:
        return replace(chunk, weights=chunk.weighted(1 / chance[places]))

    parts = picked(rows, mark, weighted)
    # The sample's chunks are half the usual size, so that it has some for every lane.
    groups = iter(lambda: list(islice(parts, max(1, rows.count // size // 2))), [])
    sample = stored.with_chunks([join(group) for group in groups])
    return replace(sample, dtype=rows.dtype, streamed=False).settled()
