"""Whatever the user passes as data, opened as a `Array` or a `Table`."""

import os
import zipfile
import zlib
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch.utils import data as torch_data

from torchlogit import examples
from torchlogit.errors import DataError, listing
from torchlogit.options.groups import ReadOptions
from torchlogit.runtime.ranks import ONE_PROCESS, Ranks
from torchlogit.sources.arrays import Array, as_array_source

if TYPE_CHECKING:
    from torchlogit.sources.table import Table

_NUMPY_FAULTS = (OSError, ValueError, EOFError, KeyError, zipfile.BadZipFile, zlib.error)


def open_source(
    data: Any,
    read: ReadOptions,
    wanted: Sequence[str],
    optional: Sequence[str] = (),
    ranks: Ranks = ONE_PROCESS,
) -> "Array | Table":
    """`wanted` and `optional` are column names, which help to find a text file's layout."""
    if isinstance(data, str | os.PathLike):
        source = _open_file(locate(data), read, wanted, optional, ranks)
    elif type(data).__module__.split(".")[0] in ("polars", "pandas") and hasattr(
        type(data), "columns"
    ):
        from torchlogit.sources.frames import read_frame

        source = read_frame(data, read, ranks, wanted)
    elif isinstance(data, torch_data.Dataset | torch_data.DataLoader):
        from torchlogit.sources.batches import gather_batches

        x, y = gather_batches(data)
        source = replace(as_array_source(x), labels=y)
    else:
        source = as_array_source(data)
    return replace(source, ranks=ranks) if isinstance(source, Array) else source


def locate(data: str | os.PathLike[str]) -> Path:
    name = os.fspath(data)
    path = examples.path(name) if examples.is_example(name) else Path(name).expanduser()
    try:
        path.stat()
    except (OSError, ValueError) as error:
        raise DataError(f"Cannot read {name}: {getattr(error, 'strerror', error)}.") from None
    if not path.is_file() and not path.is_dir():
        raise DataError(
            f"{name} is a pipe or device. Data is read more than once: save it to a file."
        )
    return path


def load_array(path: Path) -> np.ndarray:
    try:
        array = np.load(path, mmap_mode="r", allow_pickle=False)
    except _NUMPY_FAULTS as error:
        raise DataError(f"{path} cannot be read as a NumPy array: {error}") from None
    return array


def home_of(source: "Array | Table") -> torch.device:
    """The device that the data is on."""
    return source.x.values.device if isinstance(source, Array) else torch.device("cpu")


def _open_file(
    path: Path, read: ReadOptions, wanted: Sequence[str], optional: Sequence[str], ranks: Ranks
) -> "Array | Table":
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    if path.is_dir() or suffix in (".parquet", ".pq"):
        from torchlogit.sources.frames import read_parquet

        return read_parquet(path, read, ranks)
    if suffix in (".libsvm", ".svm", ".svmlight"):
        from torchlogit.sources.libsvm import read_libsvm

        return read_libsvm(path, read)
    if suffix == ".npy":
        return as_array_source(load_array(path), str(path))
    if suffix == ".npz":
        return _read_npz(path)
    if suffix in (".xlsx", ".xls", ".ods", ".zip", ".json"):
        raise DataError(
            f"{path}: {suffix} files are not supported. Save the table as CSV or Parquet."
        )
    from torchlogit.sources.delimited import read_delimited

    return read_delimited(path, read, wanted, optional, ranks)


def _read_npz(path: Path) -> Array:
    """Arrays x and y, or a matrix from `scipy.sparse.save_npz`."""
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
            arrays = {name.lower(): archive[name] for name in archive.files}
        if "format" in arrays and "data" in arrays:
            from scipy import sparse

            arrays["x"] = sparse.load_npz(path)
    except _NUMPY_FAULTS as error:
        raise DataError(f"{path} cannot be read as .npz: {error}") from None
    if "x" not in arrays:
        raise DataError(f"{path} must hold arrays named x and y, but has {listing(arrays)}.")
    return replace(as_array_source(arrays["x"], str(path)), labels=arrays.get("y"))
