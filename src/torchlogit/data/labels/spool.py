"""Encoded chunks kept on disk, so that a solver's passes never parse a file again."""

import tempfile
from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from torchlogit.core.matrix.chunk import Chunk
from torchlogit.runtime.files import in_temporary_folder


def spooled(chunks: Iterable[Chunk]) -> list[Chunk]:
    """The same chunks, mapped from a nameless temporary file that vanishes with them."""
    spans: list[slice] = []
    with in_temporary_folder("the encoded rows"), tempfile.TemporaryFile() as file:

        def write(tensor: Tensor) -> Tensor:
            start = file.seek(file.tell() + -file.tell() % 64)
            file.write(tensor.cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
            spans.append(slice(start, file.tell()))
            return tensor.to("meta")  # keeps the shape and dtype, and frees the memory

        outlines = [chunk.moved(write) for chunk in chunks]
        file.write(b"\0")
        file.flush()
        mapped = torch.from_numpy(np.memmap(file, np.uint8, "r+"))
    places = iter(spans)
    return [c.moved(lambda t: mapped[next(places)].view(t.dtype).view(t.shape)) for c in outlines]
