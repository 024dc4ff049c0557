"""Each column's share of each row's logit."""

from collections.abc import Iterable
from typing import Any

import polars as pl
import torch
from torch import Tensor

from torchlogit.errors import DataError
from torchlogit.features.encoder import Encoded, Encoder

_MOST_CELLS = 2**28


def contributions(
    encoder: Encoder,
    weight: Tensor,
    bias: Tensor,
    means: Tensor,
    outputs: list[Any],
    pieces: Iterable[Encoded],
) -> pl.DataFrame:
    """Measured from the average training row, whose logit is the baseline."""
    spans, extended = encoder.spans(), encoder.extend(weight)
    owners = torch.zeros(extended.shape[1], dtype=torch.int64)
    for place, span in enumerate(spans.values()):
        owners[span] = place
    usual = weight.new_zeros(len(weight), len(spans))
    usual.index_add_(1, owners[: encoder.width], weight * means)

    parts, rows = [usual.new_zeros(0, *usual.shape)], 0
    for ids, x in pieces:
        if (rows := rows + len(ids)) * usual.numel() > _MOST_CELLS:
            raise DataError(f"Over {_MOST_CELLS:,} contributions. Explain fewer rows at a time.")
        x = x.cast(torch.float64)
        parts.append(torch.stack([x.grouped(w, owners, len(spans)) for w in extended], 1) - usual)
    table = pl.DataFrame(torch.cat(parts).flatten(0, 1).numpy(), list(spans), orient="row")

    first = {"class": list(map(str, outputs))} if len(outputs) > 1 else {}
    first |= {"baseline": (bias + usual.sum(1)).tolist()}
    named = {f"({name})" if name in spans else name: each * rows for name, each in first.items()}
    return pl.DataFrame(named).hstack(table)
