"""From labelled data and an encoder to a problem that a solver can take."""

from dataclasses import replace

import torch
from torch import Tensor

from torchlogit.core.families import Family
from torchlogit.core.matrix.rows import Rows
from torchlogit.core.objective.moments import measure
from torchlogit.core.objective.occupied import Occupied
from torchlogit.core.objective.precision import Aim, Arithmetic, is_small
from torchlogit.core.objective.problem import Problem
from torchlogit.data.features.constraints import bounds_of, groups_of
from torchlogit.data.features.protocol import Encoder
from torchlogit.data.labels.encoding import rows_of
from torchlogit.data.labels.labelled import LabelledData
from torchlogit.data.labels.units import Units
from torchlogit.data.sources.arrays import require_finite
from torchlogit.errors import DataError, quote
from torchlogit.options.groups import Options


def problem_of(
    data: LabelledData, encoder: Encoder, family: Family, options: Options, device: torch.device
) -> Problem:
    """Encode the rows, and measure the columns."""
    rows = rows_of(data, encoder, device)
    if not rows.count:
        raise DataError(f"{data.name}: every set has only one row, so there is no choice to learn.")
    # Minibatches and covariances speak of every column, and a bound may exclude zero.
    has_covariance = options.unpenalised or options.unpenalized or options.posterior
    every_column = options.minibatch or has_covariance or options.bounds
    occupied = Occupied(rows.width) if every_column else Occupied.of(rows)
    rows = occupied.rows(rows)

    precision = Arithmetic.planned(
        rows, family.outputs, _aim(rows, family, options), options.tolerance
    )
    if options.asks_for_float64 or options.firth:
        precision = precision.widened()
    rows = precision.for_measuring(rows)
    if is_small(rows, family.outputs):
        rows = rows.settled()
    moments = measure(rows)
    if not (moments.mean + moments.deviation).isfinite().all():
        refuse_values(data, encoder, occupied.spread(moments.mean + moments.deviation), device)

    scaled = torch.from_numpy(encoder.scaled()).to(device, non_blocking=True)
    bounds, groups = bounds_of(encoder, options), groups_of(encoder, options)
    problem = Problem.of(
        rows,
        moments,
        replace(family, smoothing=options.label_smoothing),
        precision,
        occupied=occupied,
        class_totals=torch.from_numpy(data.class_totals()).to(device, non_blocking=True),
        standardised=occupied.select(scaled) & options.standardize,
        intercept=options.intercept,
        firth=options.firth,
        bounds=None if bounds is None else bounds.to(device),
        groups=None if groups is None else occupied.select(groups.to(device)),
    )
    if options.unpenalized:
        problem = problem.exempting(torch.from_numpy(encoder.exempt(options)).to(device))
    return problem


def _aim(rows: Rows, family: Family, options: Options) -> Aim:
    if not options.unpenalised_optimum:
        return "promise"
    return (
        "digits"
        if options.wants_errors(rows.count, family.slopes * (rows.width + 1))
        else "existence"
    )


def refuse_values(data: LabelledData, encoder: Encoder, sums: Tensor, device: torch.device) -> None:
    """Name the cell, or else the column, that made one of `sums` NaN or infinite."""
    for chunk in rows_of(replace(data, units=Units()), encoder, device).chunks:
        require_finite(chunk.x, chunk.ids, data.name)
    column = quote(encoder.names[int((~sums.isfinite()).nonzero()[0])])
    raise DataError(f"{data.name}, column {column}: values are not finite, or too large to square.")
