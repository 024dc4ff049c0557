"""Putting chunks on the device that a fit computes on, and planning a GPU's memory.

Beside its rows a fit needs a few *rooms* of working memory: one for a chunk's temporaries, one for
the logits that it keeps between passes, one for copies and samples, and about two for Hessians. The
rooms share half of what is free, and a fit takes of them only what it needs.
Larger Hessians, on any device, may take half of what is free when they are planned.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from torchlogit.core.matrix.chunk import Chunk, join, rows_in_cache
from torchlogit.core.matrix.kernels import product_work
from torchlogit.core.matrix.rows import Rows
from torchlogit.core.matrix.sparse import Sparse
from torchlogit.runtime.devices import free_bytes
from torchlogit.runtime.lanes import even_slices, lane_count

_USUAL_HESSIANS = 2**26  # bytes that need no look at what is free
_GUEST_SHARE = 0.5  # of what is free beside the rows: the most that a fit plans to use
_LARGEST_CHUNK = 2**30  # bytes of its temporaries; a larger one would be no faster
_NARROW_CHUNK = 2**27  # or half the data, if that is in a narrow dtype and converted on every pass
_SMALLEST_ROOM = 2**21  # with less to spare beside the rows, they are streamed instead
_ROOMS = 6  # five, and one for the allocator's rounding and the libraries' own workspaces
_BYTES_PER_ENTRY = 16  # of a chunk's temporaries: a float64 copy, and its square
_BYTES_PER_LOGIT = 64  # eight arrays in float64
_BYTES_PER_PARAMETER = 160  # a solver holds about twenty vectors like theta
_SPARSE_COPIES = 2.6  # sparse rows also need their transpose, and the squares of that
_LANE_WORK = 6e7  # operations in a product, about half a millisecond: less is not worth sharing
_LARGEST_HESSIANS = 2**32  # bytes; larger ones would take longer to factor than they save
_MOST_PINNED = 2**32  # bytes of the host's memory; it is a second copy, which cannot be swapped out


class Placed(NamedTuple):
    chunks: list[Chunk]
    room: float = math.inf  # bytes; the CPU's memory is not planned


def placed(
    chunks: list[Chunk], device: torch.device, outputs: int, *, mapped: bool, frugal: bool
) -> Placed:
    """On `device` if they fit there. Otherwise they stay on the CPU, and `Rows` streams them.

    `mapped` rows are read from a disk. `frugal` asks for as little of a GPU's memory as will do.
    """
    if not chunks:
        return Placed(chunks)
    if device.type == "cpu":
        chunks = [each if each.targets.is_cpu else each.moved(Tensor.cpu) for each in chunks]
        return Placed(list(_recut(chunks, _lane_rows(chunks, outputs), copy=False)))
    size = sum(map(_bytes, chunks))
    is_there = chunks[0].x.values.device == device
    free = free_bytes(device) - _BYTES_PER_PARAMETER * outputs * chunks[0].x.shape[1]
    fits = is_there or (not frugal and size + _ROOMS * _SMALLEST_ROOM <= free)
    spare = free - size if fits and not is_there else free
    room = _SMALLEST_ROOM if frugal else max(_SMALLEST_ROOM, _GUEST_SHARE * spare / _ROOMS)

    is_narrow = chunks[0].x.values.element_size() < torch.float32.itemsize
    most = min(room, _LARGEST_CHUNK, max(_NARROW_CHUNK, size / 2) if is_narrow else room)
    cut = _recut(chunks, _chunk_rows(chunks, outputs, most), copy=not (is_there or mapped))
    if fits:
        return Placed([each.moved(lambda t: t.to(device, non_blocking=True)) for each in cut], room)
    if mapped or size > _MOST_PINNED:
        return Placed([each.moved(Tensor.cpu) for each in cut], room)
    return Placed([each.moved(lambda t: t.cpu().pin_memory()) for each in cut], room)


def hessian_fits(rows: Rows, entries: int) -> bool:
    """Say whether there is memory for so many entries of Hessians. All ranks decide alike."""
    size = entries * rows.dtype.itemsize
    if size <= min(2 * rows.room, _USUAL_HESSIANS):
        return True
    if size > _LARGEST_HESSIANS or rows.room <= _SMALLEST_ROOM:
        return False
    return 2 * size <= min(rows.ranks.gather(free_bytes(rows.device)))


def _bytes(chunk: Chunk) -> float:
    size: float = chunk.x.values.nbytes
    if isinstance(chunk.x, Sparse):
        size = _SPARSE_COPIES * (size + chunk.x.indices.nbytes + chunk.x.starts.nbytes)
    beside = (chunk.targets, chunk.weights, chunk.offset, chunk.ids)
    return size + sum(each.nbytes for each in beside if isinstance(each, Tensor))


def _lane_rows(chunks: list[Chunk], outputs: int) -> int:
    """Return how many rows a chunk on the CPU has: few enough for the cache, and for every lane."""
    x, rows = chunks[0].x, sum(map(len, chunks))
    in_cache = max(rows_in_cache(outputs), x.chunk_rows(0))
    work = product_work(1, x.values.numel() / x.shape[0], outputs, dense=not isinstance(x, Sparse))
    fewest = math.ceil(_LANE_WORK / work)
    return min(in_cache, max(math.ceil(rows / lane_count()), fewest))


def _chunk_rows(chunks: list[Chunk], outputs: int, room: float) -> int:
    entries = sum(chunk.x.values.numel() for chunk in chunks) / sum(map(len, chunks))
    return max(1, int(room / (_BYTES_PER_ENTRY * entries + _BYTES_PER_LOGIT * outputs)))


def _recut(chunks: list[Chunk], rows: int, *, copy: bool) -> Iterator[Chunk]:
    """Into chunks of at most `rows`. Short ones are joined only if they may be copied."""
    waiting: list[Chunk] = []
    for chunk in chunks:
        for some in chunk.cut(even_slices(len(chunk), rows)):
            if some.start == some.stop:
                continue
            part = chunk if len(chunk) <= rows else chunk.take(some)
            if waiting and (not copy or sum(map(len, waiting)) + len(part) > rows):
                yield join(waiting) if waiting[1:] else waiting[0]
                waiting = []
            waiting.append(part)
    yield join(waiting) if waiting[1:] else waiting[0]
