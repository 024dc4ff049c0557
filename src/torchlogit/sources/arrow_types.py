"""What an Arrow schema says that polars' types do not: orders, periods and a stored index."""

import json
from typing import TYPE_CHECKING, Any

import numpy as np
import polars as pl

from torchlogit.errors import DataError, quote

if TYPE_CHECKING:
    import pyarrow as pa

_PERIOD = "pandas.period"
# For each pandas frequency, the NumPy unit that its periods are counted in, and how many make one.
_PERIOD_UNITS = {
    **{name: (name, 1) for name in ("M", "D", "h", "s", "ms", "us")},
    **dict.fromkeys(("Y-DEC", "A-DEC"), ("Y", 1)),
    "Q-DEC": ("M", 3),
    "min": ("m", 1),
    "W-SUN": ("D", 7),
}
_FIRST_WEEK = -10  # the day, counted from 1970, on which pandas starts week 0


def stored_indexes(schema: "pa.Schema") -> set[str]:
    """The columns in which pandas keeps a frame's index."""
    try:
        described = (schema.pandas_metadata or {}).get("index_columns", [])
    except (ValueError, AttributeError):  # which says nothing against the data itself
        return set()
    return {name for name in described if isinstance(name, str)}  # a range is only described


def ordered_columns(schema: "pa.Schema") -> list[str]:
    return [field.name for field in schema if getattr(field.type, "ordered", False)]


def declared_orders(table: "pa.Table | pa.RecordBatch") -> dict[str, list[Any]]:
    orders = {}
    for name in ordered_columns(table.schema):
        column = table.column(name)
        parts = getattr(column, "chunks", [column])
        levels = (level for part in parts for level in part.dictionary.to_pylist())
        orders[name] = list(dict.fromkeys(levels))
    return orders


def with_plain_types(frame: pl.DataFrame, source: str) -> pl.DataFrame:
    """A period becomes the time at which it starts, and any other extension what it stores."""
    if not any(isinstance(dtype, pl.BaseExtension) for dtype in frame.dtypes):
        return frame
    return pl.DataFrame([_plain(cells, source) for cells in frame])


def _plain(cells: pl.Series, source: str) -> pl.Series:
    dtype = cells.dtype
    if not isinstance(dtype, pl.BaseExtension):
        return cells
    stored = cells.alias("cells").ext.storage().alias(cells.name)
    if dtype.ext_name() != _PERIOD:
        return stored
    frequency = json.loads(dtype.ext_metadata() or "{}").get("freq")
    if frequency not in _PERIOD_UNITS:
        raise DataError(
            f"{source}, column {quote(cells.name)} holds periods of {quote(frequency)}. "
            "Save them as dates, with .dt.to_timestamp()."
        )
    unit, length = _PERIOD_UNITS[frequency]
    counts = stored.to_numpy() * length + (_FIRST_WEEK if frequency == "W-SUN" else 0)
    return pl.Series(cells.name, np.asarray(counts).astype(f"M8[{unit}]").astype("M8[us]"))
