"""What an Arrow schema says that polars' types do not: orders, periods and a stored index."""

import json
from typing import TYPE_CHECKING, Any

import numpy as np
import polars as pl

from torchlogit.data.sources.arrays import is_chosen_order
from torchlogit.data.sources.table import unique_names

if TYPE_CHECKING:
    import pyarrow as pa

_EXTENSION, _EXTENSION_DETAILS = b"ARROW:extension:name", b"ARROW:extension:metadata"
_PERIOD = "pandas.period"
_BRACKETS = {"right": "(]", "left": "[)", "both": "[]", "neither": "()"}
# For each pandas frequency, the NumPy unit that its periods are counted in, and how many make one.
_PERIOD_UNITS = {
    **{name: (name, 1) for name in ("M", "D", "h", "s", "ms", "us")},
    "Y": ("M", 12),
    "A": ("M", 12),
    "Q": ("M", 3),
    "W": ("D", 7),
    "min": ("m", 1),
}
_MONTHS = ("JAN", "FEB", "MAR", "APR", "MAY", "JUN", "JUL", "AUG", "SEP", "OCT", "NOV", "DEC")
_DAYS = ("SUN", "MON", "TUE", "WED", "THU", "FRI", "SAT")
# By what a period ends with, as in Q-MAR: where period 0 starts, in those units from 1970.
_FIRST_PERIOD = {name: at - 11 for at, name in enumerate(_MONTHS)} | {
    name: at - 10 for at, name in enumerate(_DAYS)
}


def as_frame(table: "pa.Table") -> pl.DataFrame:
    columns = zip(unique_names(table.column_names), table.columns, table.schema, strict=True)
    return pl.DataFrame(
        [as_series(column, field.metadata).alias(name) for name, column, field in columns]
    )


def as_series(column: "pa.ChunkedArray", notes: dict[bytes, bytes] | None = None) -> pl.Series:
    """`notes` are those of its field, which name an extension that pyarrow has not been taught.

    It learns pandas' extensions only when pandas reads or writes an Arrow table.
    """
    import pyarrow as pa

    if pa.types.is_dictionary(column.type):
        return _looked_up(column, notes)
    column = column.cast(_supported(column.type))
    if _EXTENSION not in (notes or {}):
        return pl.Series(column)
    schema = pa.schema([pa.field("cells", column.type, metadata=notes)])
    return pl.DataFrame(pa.table([column], schema=schema)).to_series()


def _looked_up(column: "pa.ChunkedArray", notes: dict[bytes, bytes] | None) -> pl.Series:
    """polars refuses the dictionaries in which pandas has left gaps."""
    import pyarrow as pa

    # Each chunk has its own levels, and together they can be too many for their narrow indices.
    chunks = [
        pa.DictionaryArray.from_arrays(chunk.indices.cast(pa.int64()), chunk.dictionary)
        for chunk in column.chunks
    ]
    whole = pa.chunked_array(chunks or column).unify_dictionaries().combine_chunks()
    return pl.Series(pa.array(_levels(whole.dictionary, notes)).take(whole.indices))


def _supported(kind: "pa.DataType") -> "pa.DataType":
    """polars has no 256-bit decimals, and no time zones such as +05:30."""
    import pyarrow as pa

    if pa.types.is_decimal256(kind):
        return pa.float64()
    if pa.types.is_timestamp(kind) and kind.tz and kind.tz.startswith(("+", "-")):
        return pa.timestamp(kind.unit, "UTC")
    return kind


def stored_indexes(schema: "pa.Schema") -> set[str]:
    """The columns in which pandas keeps a frame's index."""
    described = _pandas_notes(schema).get("index_columns", [])
    return {name for name in described if isinstance(name, str)}  # a range is only described


def categorical_columns(schema: "pa.Schema") -> set[str]:
    """Parquet keeps a dictionary only of texts, but pandas notes the others."""
    noted = _noted_categoricals(schema)
    return {each.name for each in schema if each.name in noted or hasattr(each.type, "index_type")}


def ordered_columns(schema: "pa.Schema") -> list[str]:
    """Return those that may declare an order. Only pandas' other dictionaries keep one."""
    noted = _noted_categoricals(schema)
    dictionaries = [field for field in schema if hasattr(field.type, "ordered")]
    return [field.name for field in dictionaries if field.type.ordered or field.name in noted]


def declared_orders(table: "pa.Table | pa.RecordBatch") -> dict[str, list[Any]]:
    orders = {}
    for name in ordered_columns(table.schema):
        column, notes = table.column(name), table.schema.field(name).metadata
        parts = getattr(column, "chunks", [column])
        levels = (level for part in parts for level in _levels(part.dictionary, notes))
        order = list(dict.fromkeys(levels))
        if column.type.ordered or is_chosen_order(order):
            orders[name] = order
    return orders


def with_plain_types(frame: pl.DataFrame) -> pl.DataFrame:
    """A period becomes the time at which it starts, and any other extension what it stores."""
    if not any(isinstance(dtype, pl.BaseExtension) for dtype in frame.dtypes):
        return frame
    return pl.DataFrame([_plain(cells) for cells in frame])


def _plain(cells: pl.Series) -> pl.Series:
    dtype = cells.dtype
    if not isinstance(dtype, pl.BaseExtension):
        return cells
    stored = cells.alias("cells").ext.storage().alias(cells.name)
    if dtype.ext_name() != _PERIOD:
        return stored
    frequency, _, end = json.loads(dtype.ext_metadata() or "{}").get("freq", "").partition("-")
    if frequency not in _PERIOD_UNITS:  # such as business days, whose count is a fair number
        return stored
    unit, length = _PERIOD_UNITS[frequency]
    counts = stored.to_numpy() * length + _FIRST_PERIOD.get(end, 0)
    return pl.Series(cells.name, np.asarray(counts).astype(f"M8[{unit}]").astype("M8[us]"))


def _levels(dictionary: "pa.Array", notes: dict[bytes, bytes] | None) -> list[Any]:
    """An interval from `pandas.cut` becomes the text that pandas shows."""
    levels = dictionary.to_pylist()
    if levels and isinstance(levels[0], dict) and levels[0].keys() == {"left", "right"}:
        details = json.loads((notes or {}).get(_EXTENSION_DETAILS) or "{}")
        brackets = _BRACKETS[getattr(dictionary.type, "closed", details.get("closed", "right"))]
        return [f"{brackets[0]}{each['left']}, {each['right']}{brackets[1]}" for each in levels]
    return levels


def _noted_categoricals(schema: "pa.Schema") -> set[str]:
    columns = _pandas_notes(schema).get("columns", [])
    return {each.get("field_name") for each in columns if each.get("pandas_type") == "categorical"}


def _pandas_notes(schema: "pa.Schema") -> dict[str, Any]:
    try:
        return dict(schema.pandas_metadata or {})
    except (ValueError, TypeError):  # which says nothing against the data itself
        return {}
