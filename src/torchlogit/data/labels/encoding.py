"""From labelled data to the encoded chunks that a solver reads."""

import tempfile
from collections.abc import Iterable
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from torchlogit.core.matrix.chunk import Chunk
from torchlogit.core.matrix.dense import share_memory
from torchlogit.core.matrix.placement import placed
from torchlogit.core.matrix.rows import Rows
from torchlogit.data.features.protocol import Encoded, Encoder, scoring_rows
from torchlogit.data.labels.choices import rivals
from torchlogit.data.labels.labelled import LabelledData, row_index
from torchlogit.data.sources.arrays import Array
from torchlogit.runtime.files import in_temporary_folder


def resident_on(data: LabelledData, device: torch.device) -> LabelledData:
    """With an array's rows moved to a GPU once, for all the subsets that are made of them."""
    if device.type == "cpu" or not isinstance(data.source, Array) or data.units.sets is not None:
        return data
    return replace(data, resident=rows_of(data, data.blank_encoder(), device))


def rows_of(
    data: LabelledData, encoder: Encoder, device: torch.device, *, scoring: bool = False
) -> Rows:
    """This rank's rows, encoded, and moved to `device` if they fit there."""
    if data.resident is not None:
        return _masked(data, data.resident)
    in_sets = data.units.sets is not None
    most = 2 * data.size >= len(data.targets) and not in_sets
    masked = isinstance(data.source, Array) and most and not (scoring or data.copy_subsets)
    active = None if masked else data.active
    if scoring:
        pieces = scoring_rows(encoder, data.source, active)
    else:  # training finds values that are not finite while it measures the columns
        pieces = encoder.encode(data.source, active)
    mask = data.active if masked else None
    chunks = (_chunk(data, piece, mask) for piece in pieces)
    views = isinstance(data.source, Array) and (masked or data.active is None)
    streamed, ranks = data.source.streamed, data.source.ranks
    kept = _spooled(chunks) if streamed and not views else list(chunks)
    if in_sets:
        kept = (_spooled if streamed else list)(rivals(kept, data))
    kept, room = placed(kept, device, data.outputs, mapped=streamed, frugal=data.frugal)
    room = room if device.type == "cpu" else min(ranks.gather(room))  # as all must plan alike
    divisor = data.observed.total_weight if in_sets else None  # as a set of one row has no rival
    return Rows(kept, encoder.width, device, ranks, streamed=streamed, room=room, divisor=divisor)


def _masked(data: LabelledData, rows: Rows) -> Rows:
    """`rows`, with no weight for those that are not active here."""
    if data.active is None or not rows.chunks:
        return rows
    active = share_memory(data.active).to(rows.chunks[0].targets.device, non_blocking=True)
    chunks = []
    for chunk in rows.chunks:
        mask = active[chunk.row_ids()]
        chunks.append(
            replace(chunk, weights=mask if chunk.weights is None else chunk.weights * mask)
        )
    return replace(rows.with_chunks(chunks), shared=True)


def _chunk(data: LabelledData, piece: Encoded, mask: np.ndarray | None) -> Chunk:
    ids, home = piece.ids, piece.x.values.device
    index = row_index(ids)
    weights = None if data.weights is None else data.weights[index]
    if mask is not None:
        weights = mask[index] if weights is None else weights * mask[index]

    targets = share_memory(data.targets[index]).to(home, non_blocking=True)
    offsets = None if data.offsets is None else data.offsets[index]
    weight, offset = (
        v if v is None else share_memory(v).to(home, non_blocking=True) for v in (weights, offsets)
    )
    return Chunk(piece.x, targets, weight, ids, offset)


def _spooled(chunks: Iterable[Chunk]) -> list[Chunk]:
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
