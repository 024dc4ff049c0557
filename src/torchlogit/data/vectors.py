"""Labels, weights and groups that are given beside the data, one for each row."""

import os
from typing import TYPE_CHECKING, Any

import numpy as np

from torchlogit.data import labels
from torchlogit.data.labels import Coded
from torchlogit.errors import ConfigError, DataError, count, listing, quote
from torchlogit.sources.arrays import Array, as_vector
from torchlogit.sources.batches import require_order
from torchlogit.sources.opening import load_array, locate

if TYPE_CHECKING:
    from torchlogit.sources.table import Table


def label_columns(y: Any, source: "Array | Table") -> dict[Any, Coded]:
    """By name if `y` is a data frame, else by position."""
    if y is None:
        if isinstance(source, Array):
            raise DataError(f"There are no labels for {source.name}. Pass y, or target LABELS.npy.")
        columns = listing(source.columns, 40)
        raise ConfigError(f"Name the label column with target. {source.name} has {columns}.")
    if isinstance(y, str) and not y.lower().endswith(".npy"):
        raise ConfigError(f"y must be the labels, or an .npy file. Did you mean target={quote(y)}?")
    array = load_array(locate(y)) if isinstance(y, str | os.PathLike) else as_vector(y, "y")
    if array.ndim not in (1, 2) or 0 in array.shape[1:]:
        raise DataError(f"y must be (rows,) or (rows, labels), but its shape is {array.shape}.")
    _check_length(array, "y", source)
    matrix = array.reshape(len(array), -1)
    labels.check_distinct(matrix.shape[1], "y")
    names = [str(name) for name in y.columns] if hasattr(y, "columns") else range(matrix.shape[1])
    return {name: Coded.of(column) for name, column in zip(names, matrix.T, strict=True)}


def per_row(values: Any, role: str, source: "Array | Table") -> np.ndarray | Coded:
    vector = as_vector(values, role)
    if vector.ndim != 1:
        raise DataError(f"{role} must have one value for each row, not shape {vector.shape}.")
    _check_length(vector, role, source)
    if role != "sample_weight":
        return Coded.of(vector)
    try:
        weights = vector.astype(np.float64)
    except (TypeError, ValueError) as error:
        raise DataError(f"sample_weight must hold numbers: {error}.") from None
    if (bad := ~(np.isfinite(weights) & (weights >= 0))).any():
        row = int(bad.argmax())
        raise DataError(f"sample_weight is {weights[row]} at row {row}; weights must be 0 or more.")
    return weights


def check_pairing(data: Any, vectors: dict[str, Any]) -> None:
    """Vectors pair with rows by position. Refuse those that visibly do not."""
    for role, vector in vectors.items():
        require_order(data, role)
        ours: Any = getattr(data, "index", None)
        theirs: Any = getattr(vector, "index", None)
        alike = hasattr(ours, "isin") and hasattr(theirs, "isin") and len(ours) == len(theirs)
        if alike and not ours.equals(theirs) and ours.isin(theirs).all():
            raise DataError(
                f"{role} has the data's pandas index in another order. Align it with "
                ".loc[data.index], or pass .to_numpy() to pair the rows by position."
            )


def own_columns(data: Any, vectors: dict[str, Any]) -> list[str]:
    """With fit(frame, frame["label"]), the label's column must not become a feature."""
    parts = [
        part
        for vector in vectors.values()
        for part in (
            [vector[c] for c in vector.columns] if hasattr(vector, "columns") else [vector]
        )
    ]
    columns = list(getattr(data, "columns", ())) if hasattr(data, "shape") else []
    return [
        str(part.name)
        for part in parts
        if getattr(part, "name", None) in columns and data[part.name].equals(part)
    ]


def _check_length(array: np.ndarray, name: str, source: "Array | Table") -> None:
    if len(array) != source.rows:
        rows = count(source.rows, "row")
        raise DataError(f"{source.name} has {rows}, but {name} has {len(array):,}.")
