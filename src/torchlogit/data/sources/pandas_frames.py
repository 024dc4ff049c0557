"""A pandas frame as a polars one, by way of NumPy, which shares the memory of its numbers."""

import datetime
import math
from collections.abc import Sequence
from decimal import Decimal
from typing import TYPE_CHECKING, Any

import numpy as np
import polars as pl

from torchlogit.data.sources import arrow_types
from torchlogit.data.sources.arrays import declared_order
from torchlogit.data.sources.cells import unambiguous
from torchlogit.data.sources.table import unique_names

if TYPE_CHECKING:
    import pandas as pd

_MANY_COLUMNS = 30
_FEW_ROWS = 20  # which go through Python's objects sooner than pandas hands out each column
_NUMBERS = {"float64": pl.Float64, "int64": pl.Int64}
_SEQUENCES = (list, tuple, np.ndarray)


def from_pandas(
    data: "pd.DataFrame", labels: Sequence[str]
) -> tuple[pl.DataFrame, dict[str, list[Any]]]:
    """The frame and its declared orders, which the polars types would not show.

    A categorical that is named in `labels` keeps the types of its values.
    """
    names = unique_names([str(name) for name in data.columns])
    columns: dict[int, pl.Series] = {}
    if 0 < len(data) <= _FEW_ROWS:
        columns = _short_columns(data, names)
    elif len(data) < len(names) > _MANY_COLUMNS:
        columns = _plain_columns(data, names)
    others = [at for at in range(len(names)) if at not in columns]
    orders = {}
    rest = data.iloc[:, others] if columns and others else data
    for at, (_, column) in zip(others, rest.items(), strict=False):
        name = names[at]
        columns[at] = from_column(column, keep_type=name in labels).alias(name)
        if (order := declared_order(column)) is not None:
            orders[name] = order
    return pl.DataFrame([columns[at] for at in range(len(names))]), orders


def _short_columns(data: "pd.DataFrame", names: list[str]) -> dict[int, pl.Series]:
    """Return the columns of plain numbers and of text by position, from one copy of the cells."""
    columns = {}
    by_column = data.to_numpy(object).T.tolist()
    for at, (dtype, cells) in enumerate(zip(data.dtypes.tolist(), by_column, strict=True)):
        if (kind := str(dtype)) in _NUMBERS:
            columns[at] = pl.Series(names[at], cells, _NUMBERS[kind])
        elif kind in ("object", "str"):
            columns[at] = from_objects(cells).alias(names[at])
    return columns


def _plain_columns(data: "pd.DataFrame", names: list[str]) -> dict[int, pl.Series]:
    """By position, copied a type at a time: pandas is slow to hand out each of many columns."""
    columns: dict[int, pl.Series] = {}
    for dtype in (np.float64, np.float32, np.int64):
        places = np.flatnonzero(data.dtypes.to_numpy() == np.dtype(dtype)).tolist()
        values = np.ascontiguousarray(data.iloc[:, places].to_numpy().T)
        columns |= {at: pl.Series(names[at], row) for at, row in zip(places, values, strict=True)}
    return columns


def from_objects(cells: Sequence[object]) -> pl.Series:
    """Python values under their own type if they share one, or else as text."""
    types = set(map(type, cells)) - {type(None)}
    if types == {str}:
        return pl.Series(cells, dtype=pl.String)
    # pandas marks a missing text with NaN, which is the one value that differs from itself.
    if types == {str, float} and not any(type(cell) is float and cell == cell for cell in cells):
        return pl.Series([cell if cell == cell else None for cell in cells], dtype=pl.String)
    cells = [_plain(cell) for cell in cells]
    types = set(map(type, cells)) - {type(None)}
    if types == {int, float}:
        return pl.Series(cells, dtype=pl.Float64, strict=False)
    if types in ({bool}, {int}, {float}, {datetime.timedelta}, {datetime.time}, set()):
        return pl.Series(cells, strict=False)
    if all(issubclass(each, _SEQUENCES) for each in types):
        return _from_sequences(cells)
    return _as_text([unambiguous(cell) if isinstance(cell, float) else cell for cell in cells])


def from_column(column: "pd.Series", *, keep_type: bool) -> pl.Series:
    dtype = column.dtype
    if dtype == np.float64 or dtype == np.int64:
        return pl.Series(column.to_numpy())
    if dtype.name.endswith("[pyarrow]") and not dtype.name.startswith("string"):
        return arrow_types.as_series(column.array.__arrow_array__())
    if dtype.name.startswith("period"):
        column = column.dt.to_timestamp()
    kind = getattr(column.dtype, "kind", "O")
    if kind in "Mm":  # dates and durations
        unit = "ns" if "[ns" in dtype.name else "us"
        return pl.Series(column.to_numpy(f"{kind}8[{unit}]"))
    if kind in "biuf" and not column.hasnans:
        return pl.Series(column.to_numpy())
    if kind in "iu":  # whose largest values a float would round
        return pl.Series(column.fillna(0).to_numpy()).set(pl.Series(column.isna().to_numpy()), None)
    if kind == "f":
        return pl.Series(column.to_numpy("float64", na_value=float("nan")))

    if dtype.name == "category" and not keep_type:
        levels, codes = _levels(column)
        text = _as_text(levels)
        return text.cast(pl.Enum(text.drop_nulls().unique().sort())).gather(codes)
    if dtype.name in ("str", "string"):
        import pyarrow as pa  # here, as polars' frames do not need it; pandas has loaded it

        return pl.Series(pa.array(column, pa.large_string(), from_pandas=True))
    return from_objects(column.astype(object).to_numpy().tolist())


def _levels(column: "pd.Series") -> tuple[list[object], np.ndarray]:
    """A column's different values and then None, and each row's index among them."""
    codes, values = column.array.factorize()
    levels = [*values.tolist(), None]
    return levels, codes % len(levels)  # a missing cell's code is -1


def _plain(cell: object) -> object:
    """NumPy's, pandas' and torch's values as Python's, with None for any kind of missing."""
    if type(cell).__name__ in ("NAType", "NaTType", "MaskedConstant"):
        return None
    if isinstance(cell, np.datetime64 | np.timedelta64):
        return cell.astype(f"{cell.dtype.kind}8[us]").item()
    if hasattr(cell, "detach"):
        return cell.tolist()  # type: ignore[attr-defined]
    cell = cell.item() if isinstance(cell, np.generic) else cell
    if isinstance(cell, Decimal):
        cell = int(cell) if cell.is_finite() and cell == cell.to_integral() else float(cell)
    for convert in ("to_pytimedelta", "to_timestamp"):
        cell = getattr(cell, convert)() if hasattr(cell, convert) else cell
    return None if isinstance(cell, float) and math.isnan(cell) else cell


def _from_sequences(cells: Sequence[Any]) -> pl.Series:
    shapes = {
        (cell.shape, cell.dtype.kind) if isinstance(cell, np.ndarray) else None for cell in cells
    }
    if (
        len(shapes) == 1
        and None not in shapes
        and cells[0].ndim == 1
        and cells[0].dtype.kind == "f"
    ):
        return pl.Series(np.stack(cells))  # embeddings, which are too many to go through Python
    lists = [cell if cell is None else [_plain(item) for item in cell] for cell in cells]
    items = from_objects([item for each in lists for item in each or ()])
    return pl.Series(lists, dtype=pl.List(items.dtype), strict=False)


def _as_text(cells: Sequence[object]) -> pl.Series:
    return pl.Series([None if cell is None else str(cell) for cell in cells], dtype=pl.String)
