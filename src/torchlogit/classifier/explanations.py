"""Each term's share of each row's logit."""

from collections.abc import Collection, Iterable, Sequence

import polars as pl
import torch
from torch import Tensor

from torchlogit import limits
from torchlogit.errors import DataError
from torchlogit.features.protocol import Encoded, Encoder


def contributions(
    encoder: Encoder,
    weight: Tensor,
    bias: Tensor,
    means: Tensor,
    outputs: Sequence[object],
    pieces: Iterable[Encoded],
) -> pl.DataFrame:
    """A line for each row and output, and a column for each term.

    They are measured from the average training row, `means`, whose logit is the baseline.
    """
    terms = encoder.term_names()
    extended, owners = encoder.extend(weight), encoder.owners()
    average = weight.new_zeros(len(weight), len(terms))  # (outputs, terms)
    average.index_add_(1, owners[: encoder.width], weight * means)

    shares = _shares(pieces, extended, owners, average)
    rows = len(shares)
    lines = shares.flatten(0, 1).numpy()
    if 0 < len(lines) < len(terms):  # polars makes many columns thirty times faster so
        table = pl.DataFrame(lines, orient="col").transpose()
    else:
        table = pl.DataFrame(lines, orient="row")
    table.columns = terms

    leading: dict[str, list[str] | list[float]] = {}
    if len(outputs) > 1:
        leading[_heading("class", terms)] = [str(output) for output in outputs] * rows
    baselines = bias + average.sum(1)
    leading[_heading("baseline", terms)] = baselines.tolist() * rows
    return pl.concat([pl.DataFrame(leading), table], how="horizontal")


def _shares(pieces: Iterable[Encoded], weight: Tensor, owners: Tensor, average: Tensor) -> Tensor:
    """Each term's share of the logits, less its `average`. (rows, outputs, terms)"""
    outputs, terms = average.shape
    parts = [average.new_zeros(0, outputs, terms)]
    rows = 0
    for ids, x in pieces:
        rows += len(ids)
        if rows * outputs * terms > limits.DENSE_CELLS:
            raise DataError(f"Over {limits.DENSE_CELLS:,} contributions. Explain fewer rows.")
        x = x.cast(torch.float64)
        by_output = [x.grouped(coefficients, owners, terms) for coefficients in weight]
        parts.append(torch.stack(by_output, 1) - average)
    return torch.cat(parts)


def _heading(name: str, terms: Collection[str]) -> str:
    """In brackets, if a term has the same name."""
    return f"({name})" if name in terms else name
