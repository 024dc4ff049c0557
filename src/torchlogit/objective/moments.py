"""The weighted mean and standard deviation of each column."""

from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from torchlogit.matrix.rows import Rows

_LARGEST_IN_FLOAT32 = 1e12  # its square, summed over many rows, still fits


@dataclass(frozen=True)
class Moments:
    mean: Tensor
    deviation: Tensor  # exactly 0 for a constant column; not finite where a value is not

    @cached_property
    def gain(self) -> Tensor:
        return torch.where(self.deviation > 0, 1 / self.deviation, 0)

    @property
    def uncentred_gain(self) -> Tensor:
        """1 / root mean square, or 0 for a column of zeros."""
        size = self.mean.hypot(self.deviation)
        return torch.where(size > 0, 1 / size, 0)

    def in_float32_range(self, scaled: Tensor | bool = True) -> bool:
        """Whether squares are safe. A tiny column matters only if it is `scaled` up."""
        sizes = self.mean.abs().maximum(self.deviation).maximum(self.gain * scaled)
        return bool(sizes.max() < _LARGEST_IN_FLOAT32)


def measure(rows: Rows) -> Moments:
    """One fast pass, then a careful one over the columns whose sums lost their digits."""
    mean, square = _averages(rows)
    variance = square - mean * mean
    cancelled = variance < (1e-2 if rows.dtype == torch.float32 else 1e-4) * square
    doubtful = cancelled | ~square.isfinite()
    if rows.dtype == torch.float32:  # squares may have underflowed; sparse columns are often empty
        doubtful |= (square < 1e-30) & ((square > 0) | (mean != 0) | rows.dense)
    index = doubtful.nonzero()[:, 0]
    if len(index):
        some = replace(rows.with_columns(index), dtype=torch.float64)
        low, high = _extremes(some)
        rough = torch.where(low == high, low, _averages(some)[0])
        offset, square = _averages(replace(some, shift=rough))
        mean[index], variance[index] = rough + offset, square - offset * offset
    return Moments(mean, variance.clamp(min=0).sqrt())


def outliers(rows: Rows, moments: Moments) -> tuple[Tensor, Tensor]:
    """The columns whose deviation is far more than their ordinary rows have, and their medians.

    Centred on a mean that outliers have dragged away, such a column would mimic the bias.
    """
    columns = moments.deviation.topk(min(rows.width, 1024)).indices.sort().values
    chunks = rows.chunks[:: 1 + len(rows.chunks) // 8]
    parts = []
    for chunk in chunks:
        places = torch.linspace(
            0, len(chunk) - 1, min(len(chunk), 256 // len(chunks)), device="cpu"
        ).long()
        some = rows.with_chunks([chunk.take(places.to(chunk.targets.device))])
        parts += [each.x.dense().double().cpu() for each in some.with_columns(columns)]
    x = torch.cat([part for rank in rows.ranks.gather(parts) for part in rank])
    medians = x.median(0).values
    distances = (x - medians).abs()
    ordinary = distances.where(distances > 0, torch.nan).nanmedian(0).values.to(rows.device)
    found = moments.deviation[columns] > 10 * ordinary
    if found.any():  # many rows a little way out do no harm; it takes some a long way out
        low, high = _extremes(replace(rows.with_columns(columns[found]), dtype=torch.float64))
        found[found.clone()] = high - low > 1000 * ordinary[found]
    return columns[found], medians.to(rows.device)[found]


def _averages(rows: Rows) -> tuple[Tensor, Tensor]:
    sums, squares = rows.zeros(rows.width), rows.zeros(rows.width)
    for chunk in rows:
        weights = chunk.row_weights()[:, None]
        sums += chunk.x.transposed_times(weights)[0]
        squares += chunk.x.square_sums(weights)[0]
    sums, squares = rows.ranks.sum(sums, squares)
    return sums / rows.total, squares / rows.total


def _extremes(rows: Rows) -> tuple[Tensor, Tensor]:
    """A computed deviation can be rounding noise; only low == high proves a column constant."""
    low, high = rows.zeros(rows.width) + torch.inf, rows.zeros(rows.width) - torch.inf
    for chunk in rows:
        for present in (chunk.row_weights() > 0).nonzero()[:, 0].split(1 + 2**21 // rows.width):
            if len(present):
                x = chunk.x.take(present).dense()
                low, high = low.minimum(x.amin(0)), high.maximum(x.amax(0))
    gathered = torch.stack(rows.ranks.gather(torch.stack([low, high]).cpu())).to(rows.device)
    return gathered[:, 0].amin(0), gathered[:, 1].amax(0)
