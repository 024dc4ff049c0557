"""Picking rows from every chunk, with one wait for a GPU however many chunks there are."""

from collections.abc import Callable, Iterable, Iterator
from typing import Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

T = TypeVar("T")


class Picked(NamedTuple, Generic[T]):
    item: T  # whatever came with the mask
    groups: Tensor  # of each picked row, in increasing order
    rows: Tensor
    sizes: list[int]  # of the groups


def picked(
    masks: Callable[[], Iterable[tuple[T, Tensor]]], device: torch.device
) -> Iterator[Picked[T]]:
    """The true places of each (groups, rows) mask.

    The host must know how many those are. So on a GPU the masks are made twice: first to count them
    all, and then to use them.
    """
    if device.type == "cpu":
        for item, mask in masks():
            groups, rows = mask.nonzero().T
            yield Picked(item, groups, rows, groups.bincount(minlength=len(mask)).tolist())
        return
    counts = [mask.sum(1) for _, mask in masks()]
    every_size = torch.stack(counts).tolist() if counts else []
    for (item, mask), sizes in zip(masks(), every_size, strict=True):
        groups, rows = mask.nonzero_static(size=sum(sizes), fill_value=0).T
        yield Picked(item, groups, rows, sizes)
