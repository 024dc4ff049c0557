"""A source with its targets, weights, offsets and groups."""

import hashlib
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from torchlogit.data.labels import Coded, tally
from torchlogit.data.spool import spooled
from torchlogit.features.array_encoder import ArrayEncoder
from torchlogit.features.protocol import Encoded, Encoder, scoring_rows
from torchlogit.matrix.chunk import Chunk
from torchlogit.matrix.dense import share_memory
from torchlogit.matrix.placement import placed
from torchlogit.matrix.rows import Rows
from torchlogit.options.groups import Options
from torchlogit.options.keywords import Label
from torchlogit.sources.arrays import Array

if TYPE_CHECKING:
    from torchlogit.features.schema import Field
    from torchlogit.sources.table import Table

_CHUNK_LOGITS = 2**20
_DIGESTED_LABELS, _DIGESTED_ROWS = 2**14, 8  # enough to tell files apart, and no time to read


@dataclass(frozen=True)
class LabelledData:
    """The per-row arrays cover every row on every rank. Only the features are sharded.

    A subset does not copy the source: it marks its own rows as `active`.
    """

    source: "Array | Table"
    classes: list[Label]
    targets: np.ndarray  # in one of the forms that `model/likelihood.py` lists
    multilabel: bool = False
    order_declared: bool = False  # whether the user said which class is the positive one
    target: list[str] = field(default_factory=list)  # the label columns of a table
    role_columns: dict[str, str] = field(default_factory=dict)  # its weight, offset... columns
    weights: np.ndarray | None = None  # times the trials, if there are any
    survey: bool = False  # whether the weights come from sampling, and do not count rows
    trials: np.ndarray | None = None
    offsets: np.ndarray | None = None
    groups: np.ndarray | None = None
    clusters: np.ndarray | None = None
    times: np.ndarray | None = None  # from `split_by`
    subgroups: Coded | None = None  # from `by`
    active: np.ndarray | None = None  # None is every row
    fields: "list[Field]" = field(default_factory=list)
    copy_subsets: bool = False  # masked rows may hold anything, so they must not be multiplied
    resident: Rows | None = None  # on a GPU; a subset gives the others a weight of zero
    frugal: bool = False  # whether a GPU has run out of memory on these rows once already

    @property
    def name(self) -> str:
        return self.source.name

    @property
    def soft(self) -> bool:
        """Whether the targets are shares of a row, not whole classes."""
        return self.targets.dtype.kind == "f"

    @property
    def size(self) -> int:
        return len(self.targets) if self.active is None else int(np.count_nonzero(self.active))

    @property
    def total_weight(self) -> float:
        if self.weights is None:
            return self.size
        return float(self.weights.sum(where=True if self.active is None else self.active))

    def labels_digest(self) -> str:
        """Of the active rows' targets, weights and offsets, in order."""
        rows = slice(None) if self.active is None else self.active
        digest = hashlib.sha256(np.ascontiguousarray(self.targets[rows], np.float64).data)
        if self.weights is not None and (self.weights[rows] != 1).any():
            digest.update(np.ascontiguousarray(self.weights[rows], np.float64).data)
        if self.offsets is not None and self.offsets[rows].any():
            digest.update(np.ascontiguousarray(self.offsets[rows], np.float64).data)
        return digest.hexdigest()

    def source_digest(self) -> int:
        """Of the source's size, its first labels and its first rows, by which it is known again."""
        labels = np.ascontiguousarray(self.targets[:_DIGESTED_LABELS], np.float32)
        digest = zlib.crc32(labels.data, len(self.targets) % 2**32)
        if isinstance(self.source, Array):
            first = self.source.x.take(slice(_DIGESTED_ROWS)).values.flatten()[:_DIGESTED_LABELS]
            return zlib.crc32(first.cpu().float().numpy().tobytes(), digest)
        blocks = islice(self.source.blocks(), 1)
        own = [block.frame.head(_DIGESTED_ROWS).rows() for block in blocks]
        return zlib.crc32(repr(self.source.ranks.gather(own)[0]).encode(), digest)

    def subset(self, mask: np.ndarray) -> "LabelledData":
        return replace(self, active=mask if self.active is None else mask & self.active)

    def class_totals(self, *, weighted: bool = True) -> np.ndarray:
        """The weight of each class; for multi-label, of the noes and yeses: (2, labels)."""
        weights = (self.active, self.weights if weighted else None)
        if self.soft:
            return self._summed_shares(*weights)
        if self.multilabel:
            return np.stack([tally(column, 2, *weights) for column in self.targets.T], 1)
        return tally(self.targets, len(self.classes), *weights)

    def class_rows(self) -> np.ndarray:
        """As `class_totals`, but counting the rows that have any share in each class."""
        if not self.soft:
            return self.class_totals(weighted=False)
        targets = self.targets if self.active is None else self.targets[self.active]
        if targets.ndim == 2 and not self.multilabel:
            return (targets > 0).sum(0)
        return np.stack([(targets < 1).sum(0), (targets > 0).sum(0)])

    def likeliest(self) -> np.ndarray:
        """The targets as whole classes. A cell with no label counts as a no."""
        if not self.soft:
            return self.targets
        if self.targets.ndim == 2 and not self.multilabel:
            return self.targets.argmax(1)
        return (self.targets > 1 - self.targets).astype(np.uint8)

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

    def resident_on(self, device: torch.device) -> "LabelledData":
        """With an array's rows moved to a GPU once, for all the subsets that are made of them."""
        if device.type == "cpu" or not isinstance(self.source, Array):
            return self
        return replace(self, resident=self.rows(self.blank_encoder(), device))

    def rows(self, encoder: Encoder, device: torch.device, *, scoring: bool = False) -> Rows:
        """This rank's rows, encoded, and moved to `device` if they fit there."""
        if self.resident is not None:
            return self._masked(self.resident)
        most = 2 * self.size >= len(self.targets)
        masked = isinstance(self.source, Array) and most and not (scoring or self.copy_subsets)
        active = None if masked else self.active
        if scoring:
            pieces = scoring_rows(encoder, self.source, active)
        else:  # training finds values that are not finite while it measures the columns
            pieces = encoder.encode(self.source, active)
        mask = self.active if masked else None
        chunks = (chunk for piece in pieces for chunk in self._chunks(piece, mask, device))
        views = isinstance(self.source, Array) and (masked or self.active is None)
        streamed, ranks = self.source.streamed, self.source.ranks
        kept = spooled(chunks) if streamed and not views else list(chunks)
        outputs = 1 if len(self.classes) == 2 and not self.multilabel else len(self.classes)
        kept, room = placed(kept, device, outputs, mapped=streamed, frugal=self.frugal)
        room = room if device.type == "cpu" else min(ranks.gather(room))  # as all must plan alike
        return Rows(kept, encoder.width, device, ranks, streamed=streamed, room=room)

    def _masked(self, rows: Rows) -> Rows:
        """`rows`, with no weight for those that are not active here."""
        if self.active is None or not rows.chunks:
            return rows
        active = share_memory(self.active).to(rows.chunks[0].targets.device, non_blocking=True)
        chunks = []
        for chunk in rows.chunks:
            mask = active[chunk.row_ids()]
            chunks.append(
                replace(chunk, weights=mask if chunk.weights is None else chunk.weights * mask)
            )
        return replace(rows.with_chunks(chunks), shared=True)

    def _summed_shares(self, active: np.ndarray | None, weights: np.ndarray | None) -> np.ndarray:
        weights = np.ones(len(self.targets)) if weights is None else weights
        weights = weights if active is None else weights * active
        if self.targets.ndim == 2 and not self.multilabel:
            return np.einsum("r,rc->c", weights, self.targets)
        sides = (np.nan_to_num(shares) for shares in (1 - self.targets, self.targets))
        return np.stack([np.einsum("r,r...->...", weights, shares) for shares in sides])

    def _chunks(
        self, piece: Encoded, mask: np.ndarray | None, device: torch.device
    ) -> Iterator[Chunk]:
        ids, home = piece.ids, piece.x.values.device
        index = row_index(ids)
        weights = None if self.weights is None else self.weights[index]
        if mask is not None:
            weights = mask[index] if weights is None else weights * mask[index]

        targets = share_memory(self.targets[index]).to(home, non_blocking=True)
        offsets = None if self.offsets is None else self.offsets[index]
        weight, offset = (
            v if v is None else share_memory(v).to(home, non_blocking=True)
            for v in (weights, offsets)
        )
        whole = Chunk(piece.x, targets, weight, ids, offset)
        # Many outputs make logits larger than the rows, and they too should stay in cache.
        step = max(256, _CHUNK_LOGITS // len(self.classes), piece.x.chunk_rows(0))
        if len(whole) <= step or device.type != "cpu":  # where `placed` cuts them
            yield whole
        else:
            yield from (whole.take(slice(at, at + step)) for at in range(0, len(whole), step))


def row_index(ids: range | Tensor) -> slice | np.ndarray:
    """Row ids as an index into the per-row arrays."""
    return slice(ids.start, ids.stop) if isinstance(ids, range) else ids.cpu().numpy()
