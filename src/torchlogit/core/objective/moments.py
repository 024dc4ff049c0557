"""The weighted mean and standard deviation of each column."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from torchlogit.core.matrix.chunk import Chunk
from torchlogit.core.matrix.rows import Rows
from torchlogit.runtime.process import cached_property

_LARGEST_IN_FLOAT32 = 1e12  # its square, summed over many rows, still fits
_DENSE_ENTRIES = 2**21  # of sparse rows that are made dense at once
_SUSPECTS = 1024  # the widest columns, which alone are searched for outliers
_SAMPLE_ROWS, _SAMPLE_CHUNKS = 64, 4  # enough for a median
_INFLATION, _REACH = 10, 1000  # a column's deviation and range, in its ordinary rows' distances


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

    @property
    def too_large_for_float32(self) -> bool:
        """Whether the squares of any column are unsafe."""
        return bool(self.mean.abs().maximum(self.deviation).max() >= _LARGEST_IN_FLOAT32)

    @property
    def too_small_for_float32(self) -> Tensor:
        """Which columns would need weights whose squares are unsafe, to have any effect."""
        return self.gain >= _LARGEST_IN_FLOAT32

    def in_float32_range(self, scaled: Tensor | bool = True) -> bool:
        """Whether squares are safe. A tiny column matters only if it is `scaled` up."""
        return not (self.too_large_for_float32 or (self.too_small_for_float32 & scaled).any())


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
    columns = moments.deviation.topk(min(rows.width, _SUSPECTS)).indices.sort().values
    chunks = rows.chunks[:: 1 + len(rows.chunks) // _SAMPLE_CHUNKS]
    parts = []
    for chunk in chunks:
        size = min(len(chunk), _SAMPLE_ROWS // len(chunks))
        places = torch.linspace(0, len(chunk) - 1, size, device=chunk.targets.device).long()
        some = rows.with_chunks([chunk.take(places)])
        parts += [each.x.dense().double() for each in some.with_columns(columns)]
    parts = [torch.cat(parts).cpu()] if parts else []
    x = torch.cat([part for rank in rows.ranks.gather(parts) for part in rank])
    in_order = np.sort(x.T.contiguous().numpy())  # ten times as quick as torch's median
    by_column = torch.from_numpy(in_order).to(rows.device)
    medians = by_column[:, (len(x) - 1) // 2]
    distances = (by_column - medians[:, None]).abs_()
    varying = (distances > 0).sum(1)
    far = (distances >= moments.deviation[columns, None] / _INFLATION).sum(1)
    # Counting is quicker than a second median.
    inflated = ((varying > 0) & (2 * far <= varying)).nonzero()[:, 0]
    columns, medians, distances = columns[inflated], medians[inflated], distances[inflated]
    if not len(columns):
        return columns, medians
    # Many rows a little way out do no harm; it takes some a long way out.
    ordinary = distances.where(distances > 0, torch.nan).cpu().nanmedian(1).values.to(rows.device)
    low, high = _extremes(replace(rows.with_columns(columns), dtype=torch.float64))
    found = high - low > _REACH * ordinary
    return columns[found], medians[found]


def _averages(rows: Rows) -> tuple[Tensor, Tensor]:
    def sums(chunk: Chunk, _: int) -> tuple[Tensor, Tensor]:
        weights = chunk.row_weights()[:, None]
        return chunk.x.transposed_times(weights), chunk.x.squared().transposed_times(weights)

    total, squares = rows.summed(rows.across(sums))
    return total[0] / rows.total, squares[0] / rows.total


def _extremes(rows: Rows) -> tuple[Tensor, Tensor]:
    """A computed deviation can be rounding noise; only low == high proves a column constant."""
    low, high = rows.zeros(rows.width) + torch.inf, rows.zeros(rows.width) - torch.inf
    for chunk in rows:
        absent = chunk.row_weights()[:, None] == 0
        step = 1 + rows.entries_at_once(_DENSE_ENTRIES) // rows.width
        for start in range(0, len(chunk), step):
            part = slice(start, start + step)
            x = chunk.x.dense(part)
            low = low.minimum(x.masked_fill(absent[part], torch.inf).amin(0))
            high = high.maximum(x.masked_fill(absent[part], -torch.inf).amax(0))
    gathered = torch.stack(rows.ranks.gather(torch.stack([low, high]).cpu())).to(rows.device)
    return gathered[:, 0].amin(0), gathered[:, 1].amax(0)
