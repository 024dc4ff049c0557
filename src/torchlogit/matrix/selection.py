"""Picking rows from every chunk, with one wait for a GPU however many chunks there are."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from itertools import islice
from typing import Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

from torchlogit.matrix.chunk import Chunk, join
from torchlogit.matrix.rows import Rows

T = TypeVar("T")

FEWEST_SAMPLE_ROWS = 5000  # fewer would save little, and be too unlike the rest
_SALTS = 97  # a sample of a sample must not repeat the draws, so they depend on the rows' count
_SAMPLE_ENTRIES = 10**7  # the most that a sample may have, as it is a copy
_SAMPLE_GATHERS = 4  # it is one copy, so on a GPU it may be this many times what a step gathers


class Picked(NamedTuple, Generic[T]):
    chunk: Chunk
    item: T  # whatever came with the mask
    groups: Tensor  # of each picked row, in increasing order
    rows: Tensor
    sizes: list[int]  # of the groups
    entries: int | None = None  # stored in the picked rows, for `take`; the CPU counts them there


def picked(
    masks: Callable[[], Iterable[tuple[Chunk, T, Tensor]]], device: torch.device
) -> Iterator[Picked[T]]:
    """The true places of each chunk's (groups, rows) mask.

    The host must know how many those are. So on a GPU the masks are made twice: first to count them
    all, and then to use them.
    """
    if device.type == "cpu":
        for chunk, item, mask in masks():
            groups, rows = mask.nonzero().T
            yield Picked(chunk, item, groups, rows, groups.bincount(minlength=len(mask)).tolist())
        return
    counts = [
        torch.cat([mask.sum(1), (mask.sum(0) * chunk.x.row_entries()).sum()[None]])
        for chunk, _, mask in masks()
    ]
    known = torch.stack(counts).tolist() if counts else []
    for (chunk, item, mask), (*sizes, entries) in zip(masks(), known, strict=True):
        groups, rows = mask.nonzero_static(size=sum(sizes), fill_value=0).T
        yield Picked(chunk, item, groups, rows, sizes, entries)


def largest_sample(rows: Rows) -> int:
    """Return how many rows a sample may have."""
    entries = _SAMPLE_GATHERS * rows.entries_at_once(_SAMPLE_ENTRIES // _SAMPLE_GATHERS)
    return entries * rows.count // max(1, rows.entries)


def drawn(rows: Rows, importances: list[Tensor], size: int) -> Rows:
    """Copy about `size` rows, each with a chance in proportion to its importance.

    `importances` has a tensor for each chunk, which is overwritten. The rows are weighted so that
    their sums are unbiased estimates of those over all the rows.
    """
    stored = rows.unsettled or rows
    (total,) = rows.ranks.sum(sum((each.sum() for each in importances), rows.zeros()))
    chances = [each.mul_(size / total).clamp_(max=1) for each in importances]

    def masks() -> Iterator[tuple[Chunk, Tensor, Tensor]]:
        for chunk, chance in zip(stored.on_device(), chances, strict=True):
            yield chunk, chance, (chunk.draws(1 + rows.count % _SALTS) < chance)[None]

    def taken(some: Picked[Tensor]) -> Chunk:
        chunk = some.chunk.take(some.rows, some.entries)
        return replace(chunk, weights=chunk.weighted(1 / some.item[some.rows]))

    parts = map(taken, picked(masks, rows.device))
    groups = iter(lambda: list(islice(parts, max(1, rows.count // size))), [])
    sample = stored.with_chunks([join(group) for group in groups])
    return replace(sample, dtype=rows.dtype, streamed=False).settled()
