"""Features with their labels and weights. A subset is a mask, not a copy."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from torchlogit.data.labels import tally
from torchlogit.data.spool import spooled
from torchlogit.features.array_encoder import ArrayEncoder
from torchlogit.features.encoder import Encoded, Encoder
from torchlogit.matrix.dense import share_memory
from torchlogit.matrix.rows import Chunk, Rows, join
from torchlogit.options.groups import Options
from torchlogit.sources.arrays import Array

if TYPE_CHECKING:
    from torchlogit.features.schema import Field
    from torchlogit.sources.table import Table

_CHUNK_LOGITS = 2**20


@dataclass(frozen=True)
class LabelledData:
    """The per-row arrays cover every row on every rank. Only the features are sharded."""

    source: "Array | Table"
    classes: list[Any]
    targets: np.ndarray  # class indices, or a 0/1 matrix with a column for each of `classes`
    target: list[str] = field(default_factory=list)  # the label columns of a table
    weights: np.ndarray | None = None
    groups: np.ndarray | None = None
    clusters: np.ndarray | None = None
    active: np.ndarray | None = None  # None is every row
    fields: "list[Field]" = field(default_factory=list)
    copy_subsets: bool = False  # masked rows may hold anything, so they must not be multiplied

    @property
    def name(self) -> str:
        return self.source.name

    @property
    def multilabel(self) -> bool:
        return self.targets.ndim == 2

    @property
    def size(self) -> int:
        return len(self.targets) if self.active is None else int(np.count_nonzero(self.active))

    @property
    def total_weight(self) -> float:
        if self.weights is None:
            return self.size
        return float(self.weights.sum(where=True if self.active is None else self.active))

    def subset(self, mask: np.ndarray) -> "LabelledData":
        return replace(self, active=mask if self.active is None else mask & self.active)

    def class_totals(self, *, weighted: bool = True) -> np.ndarray:
        """The weight of each class; for multi-label, of the noes and yeses: (2, labels)."""
        weights = (self.active, self.weights if weighted else None)
        if self.multilabel:
            return np.stack([tally(column, 2, *weights) for column in self.targets.T], 1)
        return tally(self.targets, len(self.classes), *weights)

    def blank_encoder(self) -> Encoder:
        """One that has learnt nothing yet, but can already `prepare` data like this."""
        if isinstance(self.source, Array):
            return ArrayEncoder.learn(self.source)
        from torchlogit.features.table_encoder import TableEncoder

        return TableEncoder(self.fields, [])

    def learn_encoder(self, options: Options) -> Encoder:
        if isinstance(self.source, Array):
            return self.blank_encoder()
        from torchlogit.features.table_encoder import TableEncoder

        scale = max(1, self.size / self.total_weight)
        return TableEncoder.learn(
            self.source, self.fields, self.active, self.weights, scale, options
        )

    def rows(self, encoder: Encoder, device: torch.device, *, scoring: bool = False) -> Rows:
        """This rank's rows, encoded, and moved to `device` if they fit there."""
        most = 2 * self.size >= len(self.targets)
        masked = isinstance(self.source, Array) and most and not (scoring or self.copy_subsets)
        pieces = encoder.encode(self.source, None if masked else self.active, scoring=scoring)
        mask = self.active if masked else None
        chunks = (chunk for piece in pieces for chunk in self._chunks(piece, mask, device))
        views = isinstance(self.source, Array) and (masked or self.active is None)
        kept = spooled(chunks) if self.source.streamed and not views else list(chunks)
        return Rows(_placed(kept, device), encoder.width, device, self.source.ranks)

    def _chunks(
        self, piece: Encoded, mask: np.ndarray | None, device: torch.device
    ) -> Iterator[Chunk]:
        ids, home = piece.ids, piece.x.values.device
        index = slice(ids.start, ids.stop) if isinstance(ids, range) else ids.cpu().numpy()
        weights = None if self.weights is None else self.weights[index]
        if mask is not None:
            weights = mask[index] if weights is None else weights * mask[index]

        def tensor(array: np.ndarray) -> Tensor:
            return share_memory(array).to(home)

        whole = Chunk(
            piece.x, tensor(self.targets[index]), None if weights is None else tensor(weights), ids
        )
        # Many outputs make logits larger than the rows, and they too should stay in cache.
        step = max(256, _CHUNK_LOGITS // len(self.classes)) * (1 if device.type == "cpu" else 64)
        step = max(step, piece.x.chunk_rows(0))
        if len(whole) <= step:
            yield whole
        else:
            yield from (whole.take(slice(at, at + step)) for at in range(0, len(whole), step))


def _placed(chunks: list[Chunk], device: torch.device) -> list[Chunk]:
    if all(chunk.targets.device == device for chunk in chunks):
        return chunks
    if device.type == "cpu":
        return [chunk.moved(Tensor.cpu) for chunk in chunks]
    # Sparse rows also need their indices and a transpose, and the solver needs room to work.
    size = sum(chunk.x.values.numel() * chunk.x.values.element_size() for chunk in chunks)
    sparse = chunks[0].x.values.ndim == 1
    if size * (5 if sparse else 1.25) > torch.cuda.mem_get_info(device)[0]:
        return [chunk.moved(Tensor.cpu) for chunk in chunks]  # `Rows` streams them to the device
    step = max(1, len(chunks) * 2**28 // max(1, size))  # a GPU wants far larger chunks
    groups = (chunks[at : at + step] for at in range(0, len(chunks), step))
    return [
        (join(group) if group[1:] else group[0]).moved(lambda t: t.to(device)) for group in groups
    ]
