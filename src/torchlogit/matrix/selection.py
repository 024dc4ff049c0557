"""Picking rows from every chunk, with one wait for a GPU however many chunks there are."""

from collections.abc import Callable, Iterable, Iterator
from typing import Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

from torchlogit.matrix.chunk import Chunk

T = TypeVar("T")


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
