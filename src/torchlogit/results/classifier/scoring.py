"""From a source's rows to their logits, in float64."""

import math
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchlogit.core.matrix.chunk import logits_of, rows_in_cache
from torchlogit.data.features.protocol import Encoded, Encoder
from torchlogit.data.labels.labelled import LabelledData, row_index
from torchlogit.data.sources.arrays import Array, require_finite
from torchlogit.data.sources.protocol import Source
from torchlogit.errors import muted
from torchlogit.results.metrics.bootstrap import Sampling
from torchlogit.results.metrics.evaluation import Scored, Subgroups
from torchlogit.results.metrics.rule import Rule
from torchlogit.runtime.lanes import across, in_lanes, lanes

_LANE_ENTRIES = 2**22  # times the outputs; fewer are scored before the lanes would have started


class Scores(NamedTuple):
    logits: Tensor
    targets: Tensor
    weights: Tensor | None


def logit_chunks(
    encoder: Encoder,
    weight: Tensor,
    bias: Tensor,
    source: Source,
    offsets: np.ndarray | None = None,
    active: np.ndarray | None = None,
) -> Iterator[tuple[range | Tensor, Tensor]]:
    """Row ids and their logits, computed where the data is."""
    weight = encoder.extend(weight)

    def scored(piece: Encoded) -> tuple[range | Tensor, Tensor]:
        (ids, x), device, offset = piece, piece.x.values.device, None
        if offsets is not None:
            offset = torch.from_numpy(offsets[row_index(ids)]).to(device)
        logits = logits_of(x.cast(torch.float64), weight.to(device), bias.to(device), offset)
        if not math.isfinite(logits.sum()):  # which spares clean rows a pass of their own
            require_finite(x, ids, source.name)
        return ids, logits.contiguous()

    # A sparse product copies the weights, which must not cost more than its logits.
    step = max(rows_in_cache(len(bias)), weight.shape[1])
    pieces = _at_most(encoder.encode(source, active, scoring=True), step)
    are_views = isinstance(source, Array) and source.x.values.is_cpu and active is None
    return across(scored, list(pieces)) if are_views and in_lanes() else map(scored, pieces)


def scoring_lanes(source: Source, outputs: int) -> AbstractContextManager[None]:
    """Open the lanes for an array that has a chunk for each. A table's time goes on encoding."""
    entries = source.x.values.numel() if isinstance(source, Array) else 0
    return lanes() if entries * outputs >= _LANE_ENTRIES else nullcontext()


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


def sampling_of(data: LabelledData) -> Sampling:
    """Say how the active rows were observed, for their intervals."""
    groups = data.units.groups
    return Sampling(
        None if groups is None else torch.from_numpy(groups[data.index]), data.weighting
    )


def scored_rows(
    rule: Rule, encoder: Encoder, weight: Tensor, bias: Tensor, data: LabelledData
) -> Scored:
    """Return the active rows as metrics take them."""
    logits, targets, weights = score(encoder, weight, bias, data)
    scored = Scored(
        rule,
        data.classes,
        logits,
        targets,
        weights,
        subgroups=subgroups_of(data),
        sampling=sampling_of(data),
    )
    return scored if data.units.sets is None else scored.within(data.units.sets.codes[data.index])


def score(encoder: Encoder, weight: Tensor, bias: Tensor, data: LabelledData) -> Scores:
    """Of all ranks' active rows, on the CPU."""
    places = np.flatnonzero(data.mask)
    logits = torch.zeros(len(places), len(bias), dtype=torch.float64, device="cpu")
    # A level that only our own random draw has kept from the training rows is no news.
    with muted(data.drawn_at_random), scoring_lanes(data.source, len(weight)):
        for ids, part in logit_chunks(
            encoder, weight, bias, data.source, data.offsets, data.active
        ):
            start = int(places.searchsorted(int(ids[0])))
            logits[start : start + len(part)] = part
    ranks = data.source.ranks
    (logits,) = ranks.sum(logits)  # each row is zero on the other ranks
    weights = None if data.weights is None else torch.from_numpy(data.weights[data.index])
    return Scores(logits.cpu(), torch.from_numpy(data.targets[data.index]), weights)
