"""From a source's rows to their logits, in float64."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchlogit.data.labelled import LabelledData, row_index
from torchlogit.features.protocol import Encoded, Encoder
from torchlogit.matrix.chunk import logits_of, rows_in_cache
from torchlogit.matrix.dense import Dense
from torchlogit.matrix.protocol import Matrix
from torchlogit.metrics.evaluation import Subgroups
from torchlogit.sources.arrays import require_finite
from torchlogit.sources.protocol import Source


class Scores(NamedTuple):
    logits: Tensor
    targets: Tensor
    weights: Tensor | None


class _Widener:
    """Casts dense chunks to float64 in one buffer, as fresh memory costs more than the product."""

    def __init__(self) -> None:
        self.buffer: Tensor | None = None

    def __call__(self, x: Matrix) -> Matrix:
        if not isinstance(x, Dense) or x.values.dtype == torch.float64:
            return x.cast(torch.float64)
        if self.buffer is None or self.buffer.shape != x.values.shape:
            self.buffer = x.values.double()
            return Dense(self.buffer)
        return Dense(self.buffer.copy_(x.values))


def logit_chunks(
    encoder: Encoder,
    weight: Tensor,
    bias: Tensor,
    source: Source,
    offsets: np.ndarray | None = None,
    active: np.ndarray | None = None,
) -> Iterator[tuple[range | Tensor, Tensor]]:
    """Row ids and their logits, computed where the data is."""
    weight, widen = encoder.extend(weight), _Widener()
    # A sparse product copies the weights, which must not cost more than its logits.
    step = max(rows_in_cache(len(weight)), weight.shape[1])
    for ids, x in _at_most(encoder.encode(source, active, scoring=True), step):
        device, offset = x.values.device, None
        if offsets is not None:
            offset = torch.from_numpy(offsets[row_index(ids)]).to(device)
        logits = logits_of(widen(x), weight.to(device), bias.to(device), offset)
        if not logits.sum().isfinite():  # which spares clean rows a pass of their own
            require_finite(x, ids, source.name)
        yield ids, logits


def _at_most(pieces: Iterable[Encoded], rows: int) -> Iterator[Encoded]:
    for ids, x in pieces:
        if len(ids) <= rows or not x.values.is_cpu:
            yield Encoded(ids, x)
            continue
        for start in range(0, len(ids), rows):
            part = slice(start, start + rows)
            yield Encoded(ids[part], x.take(part))


def subgroups_of(data: LabelledData) -> Subgroups | None:
    """Of the active rows."""
    if data.subgroups is None:
        return None
    codes = data.subgroups.codes[data.index]
    return Subgroups(data.subgroups.values, torch.from_numpy(codes.astype(np.int64)))


def score(encoder: Encoder, weight: Tensor, bias: Tensor, data: LabelledData) -> Scores:
    """Of all ranks' active rows, on the CPU."""
    places = np.flatnonzero(data.mask)
    logits = torch.zeros(len(places), len(weight), dtype=torch.float64, device="cpu")
    for ids, chunk in logit_chunks(encoder, weight, bias, data.source, data.offsets, data.active):
        start = int(places.searchsorted(int(ids[0])))
        logits[start : start + len(chunk)] = chunk
    ranks = data.source.ranks
    (logits,) = ranks.sum(logits)  # each row is zero on the other ranks
    weights = None if data.weights is None else torch.from_numpy(data.weights[data.index])
    return Scores(logits.cpu(), torch.from_numpy(data.targets[data.index]), weights)
