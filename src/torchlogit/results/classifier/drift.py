"""The table of how far each column has moved from the training rows."""

from typing import TYPE_CHECKING

import numpy as np
import polars as pl
import torch

from torchlogit.core.matrix.chunk import Chunk
from torchlogit.core.matrix.rows import Rows
from torchlogit.core.objective.moments import measure
from torchlogit.data.features.drift import Drift, compared, histogram_of
from torchlogit.data.features.protocol import scoring_rows
from torchlogit.data.features.table_encoder import TableEncoder
from torchlogit.data.labels.labelled import row_index
from torchlogit.data.sources.arrays import Array
from torchlogit.data.sources.table import Table
from torchlogit.errors import ConfigError, DataError, InferenceWarning, listing, warn

if TYPE_CHECKING:
    from torchlogit.results.classifier.classifier import Classifier

_LEAST_SPREAD = 0.01  # of the other rows' deviation, so that a constant column's index is finite


def drift_of(
    model: "Classifier", source: Array | Table, weights: np.ndarray | None
) -> pl.DataFrame:
    """`source` is prepared."""
    if isinstance(source, Table):
        assert isinstance(model.encoder, TableEncoder)
        found = _of_table(model.encoder, source, weights, model.data_spec.blank_shares)
    else:
        found = _of_matrix(model, source, weights)
    if unknown := [column for column, drift in found.items() if drift.psi is None]:
        warn(InferenceWarning, f"The model has no summary of {listing(unknown)} to compare with.")
    lines = [(column, *drift) for column, drift in found.items()]
    schema = {"column": pl.String, "psi": pl.Float64, "change": pl.String}
    table = pl.DataFrame(lines, schema, orient="row")
    return table.sort("psi", descending=True, nulls_last=True, maintain_order=True)


def _of_table(
    encoder: TableEncoder, table: Table, weights: np.ndarray | None, left_out: dict[str, float]
) -> dict[str, Drift]:
    """If training `left_out` the rows with some blanks, then values are compared without those."""
    binned = {column: histogram_of(term) for column, (term, _) in encoder.watchers.items()}
    known = {column: bins for column, bins in binned.items() if not isinstance(bins, str)}
    # Of every row, and of the complete ones.
    counts = {column: np.zeros((2, len(bins.shares))) for column, bins in known.items()}
    rows = 0
    for ids, block in table.located():
        rows += len(ids)
        own = None if weights is None else weights[ids]
        complete = np.ones(len(ids)) if own is None else own.copy()
        for column in known.keys() & left_out:
            complete *= known[column].places(block) != len(known[column].shares) - 1
        for column, (of_every, of_complete) in counts.items():
            places = known[column].places(block)  # one column at a time, to spare memory
            of_every += np.bincount(places, own, len(of_every))
            if left_out:
                of_complete += np.bincount(places, complete, len(of_complete))
    if not rows:
        raise DataError(f"{table.name} has no rows.")
    for every, complete in counts.values():
        if complete[:-1].any():
            every[:-1] = complete[:-1] * every[:-1].sum() / complete[:-1].sum()
    return {
        column: Drift(None, bins)
        if isinstance(bins, str)
        else compared(bins, counts[column][0], left_out.get(column, 0.0))
        for column, bins in binned.items()
    }


def _of_matrix(model: "Classifier", source: Array, weights: np.ndarray | None) -> dict[str, Drift]:
    """Only means and deviations are kept, so the index is that of normal distributions."""
    if model.source_digest is None and not model.feature_means.any():
        raise ConfigError("This model was trained elsewhere, so it has no summary of its rows.")
    if not source.rows:
        raise DataError(f"{source.name} has no rows.")
    every = torch.from_numpy(np.ones(source.rows) if weights is None else weights).to(source.device)
    chunks = [
        Chunk(x, every.new_zeros(len(ids)), every[row_index(ids)], ids)
        for ids, x in scoring_rows(model.encoder, source, None)
    ]
    moments = measure(Rows(chunks, model.encoder.width, source.device))
    means = torch.stack([model.feature_means, moments.mean.cpu()])
    deviations = torch.stack([model.feature_deviations, moments.deviation.cpu()])
    shift = means.diff(dim=0)[0]
    then, now = deviations.maximum(_LEAST_SPREAD * deviations.amax(0).maximum(shift.abs())).square()
    psi = ((then - now).square() + shift.square() * (then + now)) / (2 * then * now)
    changes = (
        "mean {1:.4g} and deviation {3:.4g}, against {0:.4g} and {2:.4g} in training".format(*each)
        for each in torch.cat([means, deviations]).T.tolist()
    )
    return dict(
        zip(model.feature_names, map(Drift, psi.nan_to_num(0).tolist(), changes), strict=True)
    )
