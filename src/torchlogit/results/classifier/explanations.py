"""Each term's share of each row's logit."""

from collections.abc import Collection, Iterable, Iterator
from typing import TYPE_CHECKING

import numpy as np
import polars as pl
import torch
from torch import Tensor

from torchlogit import limits
from torchlogit.core.families import Family
from torchlogit.core.matrix.chunk import logits_of
from torchlogit.data.features.protocol import Encoded
from torchlogit.data.labels.labelled import row_index
from torchlogit.errors import ConfigError, DataError

if TYPE_CHECKING:
    from torchlogit.results.classifier.classifier import Classifier

_REASON_CELLS = 2**21  # rows x terms at a time
_NO_PUSH = 1e-12  # of a logit: rounding


def contributions(model: "Classifier", pieces: Iterable[Encoded]) -> pl.DataFrame:
    """A line for each row and output, and a column for each term.

    They are measured from the average training row, whose logit is the baseline.
    """
    encoder, outputs = model.encoder, model.output_names
    weight = model.weight.expand(len(outputs), -1)
    terms, average = encoder.term_names(), _average_shares(model, weight)

    shares = _shares(pieces, encoder.extend(weight), encoder.owners(), average)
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
    baselines = model.bias + average.sum(1)
    leading[_heading("baseline", terms)] = baselines.tolist() * rows
    return pl.concat([pl.DataFrame(leading), table], how="horizontal")


def reasons(
    model: "Classifier", pieces: Iterable[Encoded], offsets: np.ndarray | None, count: int
) -> Iterator[pl.DataFrame]:
    """The terms that most favour each row's decision, against the average training row.

    A cell is null once no further term favours it.
    """
    model.refuse_sets("reasons")
    encoder, rule = model.encoder, model.rule
    names, owners = pl.Series(encoder.term_names()), encoder.owners()
    toward = _directions(rule.family) @ model.weight  # (classes, features)
    average = _average_shares(model, toward)
    toward, weight = encoder.extend(toward), encoder.extend(model.weight)
    headings = [f"reason_{number}" for number in range(1, count + 1)]
    yield pl.DataFrame(schema=dict.fromkeys(headings, pl.String))  # for a source with no rows
    for ids, matrix in pieces:
        step = 1 + _REASON_CELLS // len(names)
        for start in range(0, len(ids), step):
            part = slice(start, start + step)
            x = matrix.take(part).moved(Tensor.cpu).cast(torch.float64)
            offset = None if offsets is None else torch.from_numpy(offsets[row_index(ids[part])])
            decided = rule.decide(logits_of(x, weight, model.bias, offset))
            pushes = average.new_zeros(len(decided), max(count, len(names)))
            for label in decided.unique().tolist():
                rows = (decided == label).nonzero()[:, 0]
                shares = x.take(rows).grouped(toward[label], owners, len(names))
                pushes[rows, : len(names)] = shares - average[label]
            sizes, places = pushes.topk(count)
            places = places.double().masked_fill(sizes <= _NO_PUSH, torch.nan)
            chosen = (pl.Series(each.numpy(), nan_to_null=True).cast(pl.Int64) for each in places.T)
            yield pl.DataFrame(dict(zip(headings, map(names.gather, chosen), strict=True)))


def _average_shares(model: "Classifier", weight: Tensor) -> Tensor:
    """Each term's share of the product of `weight` with the average training row."""
    encoder = model.encoder
    shares = weight.new_zeros(len(weight), len(encoder.term_names()))
    return shares.index_add_(1, encoder.owners()[: encoder.width], weight * model.feature_means)


def _directions(family: Family) -> Tensor:
    """The combination of the outputs that argues for each class. (classes, outputs)"""
    if not family.exclusive:
        raise ConfigError("reasons needs one prediction for each row. Use Python's clf.explain.")
    return family.arguments()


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
