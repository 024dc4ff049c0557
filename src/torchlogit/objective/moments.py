"""The weighted mean and standard deviation of each column."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from torchlogit.matrix.rows import Rows


@dataclass(frozen=True)
class Moments:
    mean: Tensor
    deviation: Tensor  # exactly 0 for a constant column; not finite where a value is not

    @property
    def gain(self) -> Tensor:
        return torch.where(self.deviation > 0, 1 / self.deviation, 0)

    @property
    def uncentred_gain(self) -> Tensor:
        """1 / root mean square, or 0 for a column of zeros."""
        size = self.mean.hypot(self.deviation)
        return torch.where(size > 0, 1 / size, 0)

    @property
    def in_float32_range(self) -> bool:
        return bool(torch.stack([self.mean.abs(), self.deviation, self.gain]).max() < 1e12)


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
        some = replace(rows, columns=index, width=len(index), dtype=torch.float64)
        low, high = _extremes(some)
        rough = torch.where(low == high, low, _averages(some)[0])
        offset, square = _averages(replace(some, shift=rough))
        mean[index], variance[index] = rough + offset, square - offset * offset
    return Moments(mean, variance.clamp(min=0).sqrt())


def outliers(rows: Rows, moments: Moments) -> tuple[Tensor, Tensor]:
    """The columns whose deviation is far more than their ordinary rows have, and their medians.

    An extreme row that is nearly fitted has almost no loss but most of its column's curvature, so
    it makes the distance to the optimum look small when it is not.
    """
    columns = moments.deviation.topk(min(rows.width, 1024)).indices.sort().values
    chunks = rows.chunks[:: 1 + len(rows.chunks) // 8]
    parts = []
    for chunk in chunks:
        places = torch.linspace(
            0, len(chunk) - 1, min(len(chunk), 256 // len(chunks)), device="cpu"
        ).long()
        some = chunk.x.take(places.to(chunk.targets.device))
        parts.append(some.columns(columns.to(chunk.targets.device)).dense().double().cpu())
    x = torch.cat([part for rank in rows.ranks.gather(parts) for part in rank])
    medians = x.median(0).values
    distances = (x - medians).abs()
    ordinary = distances.where(distances > 0, torch.nan).nanmedian(0).values.to(rows.device)
    found = moments.deviation[columns] > 10 * ordinary
    if found.any():  # many rows a little way out do no harm; it takes some a long way out
        low, high = _extremes(
            replace(rows, columns=columns[found], width=int(found.sum()), dtype=torch.float64)
        )
        found[found.clone()] = high - low > 1000 * ordinary[found]
    return columns[found], medians.to(rows.device)[found]


def _averages(rows: Rows) -> tuple[Tensor, Tensor]:
    sums, squares = rows.zeros(rows.width), rows.zeros(rows.width)
    for chunk in rows:
        weights = chunk.row_weights()
        sums += chunk.x.transposed_times(weights[:, None])[0]
        squares += chunk.x.square_sums(weights)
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
