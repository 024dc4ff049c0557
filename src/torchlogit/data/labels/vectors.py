"""Labels, weights, offsets and groups that are given beside the data, one for each row."""

import os
from typing import Any

import numpy as np

from torchlogit.data.labels import label_columns, labels
from torchlogit.data.labels.coded import Coded
from torchlogit.data.labels.label_columns import LabelColumn, LabelRules
from torchlogit.data.sources.arrays import as_vector
from torchlogit.data.sources.batches import require_order
from torchlogit.data.sources.data_file import locate
from torchlogit.data.sources.numpy_files import load_array
from torchlogit.data.sources.protocol import Source
from torchlogit.errors import ConfigError, DataError, count, listing, quote
from torchlogit.options.groups import is_npy
from torchlogit.options.keywords import Label

NUMERIC_ROLES = ("sample_weight", "offset", "trials", "split_by")
UNIT_ROLES = ("groups", "cluster")
GROUP_ROLES = (*UNIT_ROLES, "choice", "by")


def read_labels(y: object, source: Source, rules: LabelRules) -> dict[Label, LabelColumn]:
    """By name if `y` is a data frame, else by position."""
    if isinstance(y, str) and not is_npy(y):
        raise ConfigError(f"y must be the labels, or an .npy file. Did you mean target={quote(y)}?")
    array = load_array(locate(y)) if isinstance(y, str | os.PathLike) else as_vector(y, "y")
    if array.ndim not in (1, 2) or 0 in array.shape[1:]:
        raise DataError(f"y must be (rows,) or (rows, labels), but its shape is {array.shape}.")
    _check_length(array, "y", source)
    matrix = array.reshape(len(array), -1)
    labels.check_distinct(matrix.shape[1], "y")
    names: list[Label] = list(range(matrix.shape[1]))
    if hasattr(y, "columns"):
        names = [str(name) for name in y.columns]
    if len(set(names)) < len(names):
        raise DataError(f"y has two columns of the same name, among {listing(names)}.")
    return {
        name: label_columns.of_vector(column, rules, "y")
        for name, column in zip(names, matrix.T, strict=True)
    }


def read_role(values: object, role: str, source: Source) -> np.ndarray | Coded:
    """Floats for the numeric roles, where one number stands for every row. Times stay times."""
    vector = np.full(source.rows, values) if isinstance(values, float) else as_vector(values, role)
    if vector.ndim == 2 and vector.shape[1] == 1:
        vector = vector[:, 0]
    if vector.ndim != 1:
        raise DataError(f"{role} must have one value for each row, not shape {vector.shape}.")
    _check_length(vector, role, source)
    if role not in NUMERIC_ROLES:
        return Coded.of(vector)
    if role == "split_by" and vector.dtype.kind == "M":
        return vector
    try:
        return vector.astype(np.float64)
    except (TypeError, ValueError) as error:
        raise DataError(f"{role} must hold numbers: {error}.") from None


def check_pairing(data: Any, vectors: dict[str, Any]) -> None:
    """Vectors pair with rows by position. Refuse those that visibly do not."""
    for role, vector in vectors.items():
        if isinstance(vector, float):
            continue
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
    # An Arrow table's `columns` are the columns themselves, and they have no names.
    names = getattr(data, "columns", ()) if hasattr(data, "shape") else ()
    columns = [] if hasattr(data, "column_names") else list(names)
    return [
        str(part.name)
        for part in parts
        if getattr(part, "name", None) in columns and data[part.name].equals(part)
    ]


def _check_length(array: np.ndarray, name: str, source: Source) -> None:
    if len(array) != source.rows:
        rows = count(source.rows, "row")
        raise DataError(f"{source.name} has {rows}, but {name} has {len(array):,}.")
