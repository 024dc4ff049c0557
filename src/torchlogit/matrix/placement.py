"""Putting chunks on the device that a fit computes on."""

import torch
from torch import Tensor

from torchlogit.matrix.chunk import Chunk, join

_DENSE_ROOM = 1.25  # times the data: the solver needs room to work
_SPARSE_ROOM = 5  # times the values: sparse rows also need their indices and a transpose
_GPU_CHUNK_BYTES = 2**28  # a GPU wants far larger chunks than a CPU's cache does


def placed(chunks: list[Chunk], device: torch.device) -> list[Chunk]:
    """On `device` if they fit there, and otherwise on the CPU."""
    if all(chunk.targets.device == device for chunk in chunks):
        return chunks
    if device.type == "cpu":
        return [chunk.moved(Tensor.cpu) for chunk in chunks]
    size = sum(chunk.x.values.numel() * chunk.x.values.element_size() for chunk in chunks)
    sparse = chunks[0].x.values.ndim == 1
    if size * (_SPARSE_ROOM if sparse else _DENSE_ROOM) > torch.cuda.mem_get_info(device)[0]:
        return [chunk.moved(Tensor.cpu) for chunk in chunks]  # `Rows` streams them to the device
    step = max(1, len(chunks) * _GPU_CHUNK_BYTES // max(1, size))
    groups = (chunks[at : at + step] for at in range(0, len(chunks), step))
    return [
        (join(group) if group[1:] else group[0]).moved(lambda t: t.to(device)) for group in groups
    ]
