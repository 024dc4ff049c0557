"""Giving a table to a model that was trained on an array, and the other way round."""

from collections.abc import Sequence

import numpy as np
import polars as pl

from torchlogit.data.columns.field import Field
from torchlogit.data.features import schema
from torchlogit.data.sources.arrays import Array, as_array_source
from torchlogit.data.sources.cells import fold
from torchlogit.data.sources.frames import read_frame
from torchlogit.data.sources.protocol import Source
from torchlogit.data.sources.table import Table
from torchlogit.errors import DataError, DataWarning, listing, warn
from torchlogit.options.groups import ReadOptions

_NAMES_SHOWN = 3  # enough to show the pattern x0, x1, x2


def as_array(source: Source, names: Sequence[str]) -> Array:
    """A table's columns of these names, as numbers."""
    assert isinstance(source, Table)
    present = {fold(column) for column in source.columns}
    if any(fold(name) not in present for name in names):
        raise DataError(
            f"The model was trained on an array, so its columns are {listing(names, _NAMES_SHOWN)}."
            f" Name the columns of {source.name} so, or pass an array."
        )
    numbers = schema.typed(source, [Field(name, "number") for name in names])
    parts = [block.frame.to_numpy() for block in numbers.blocks()]
    no_rows = np.zeros((0, len(names)))
    return as_array_source(np.concatenate([no_rows, *parts]), source.name)


def as_table(source: Source, fields: Sequence[Field]) -> Table:
    """A table as it is. An array's columns are taken to be the used fields, in order."""
    if isinstance(source, Table):
        return source
    assert isinstance(source, Array)
    used = [field for field in fields if field.used]
    names = [field.name for field in used]
    all_numbers = all(field.kind == "number" for field in used)
    if not all_numbers or source.x.shape[1] != len(names):
        raise DataError(
            "The model was trained on a table, so it needs a file or data frame with the "
            f"columns {listing(names)}."
        )
    if len(names) > 1:
        warn(
            DataWarning,
            f"{source.name} has no column names, so they were taken to be {listing(names)}.",
        )
    values = source.x.dense().double().cpu().numpy()
    return read_frame(pl.DataFrame(values, names, orient="row"), ReadOptions(), source.ranks)
