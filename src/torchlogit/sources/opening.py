"""Whatever the user passes as data, opened as an `Array` or a `Table`.

The readers of tables are imported on use, so that fitting a tensor loads neither polars nor SciPy.
"""

import os
import zipfile
import zlib
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from torch.utils.data import DataLoader, Dataset

from torchlogit import examples
from torchlogit.errors import DataError, listing
from torchlogit.options.groups import ReadOptions
from torchlogit.runtime.ranks import ONE_PROCESS, Ranks
from torchlogit.sources.arrays import Array, as_array_source
from torchlogit.sources.batches import gather_batches

if TYPE_CHECKING:
    from torchlogit.sources.table import Table

_PARQUET_SUFFIXES = (".parquet", ".pq")
_LIBSVM_SUFFIXES = (".libsvm", ".svm", ".svmlight")
_REFUSED_SUFFIXES = (".xlsx", ".xls", ".ods", ".zip", ".json")  # or they would be misread as CSV
_NUMPY_FAULTS = (OSError, ValueError, EOFError, KeyError, zipfile.BadZipFile, zlib.error)


def open_source(
    data: object,
    read: ReadOptions,
    wanted: Sequence[str],
    optional: Sequence[str] = (),
    ranks: Ranks = ONE_PROCESS,
) -> "Array | Table":
    """`wanted` and `optional` are column names, which help to find a text file's layout."""
    if isinstance(data, str | os.PathLike):
        path = locate(data)
        array = _open_array_file(path, read)
        if array is None:
            return _open_table_file(path, read, wanted, optional, ranks)
    elif _is_frame(data):
        from torchlogit.sources.frames import read_frame

        return read_frame(data, read, ranks, wanted)
    elif isinstance(data, Dataset | DataLoader):
        x, y = gather_batches(data)
        array = replace(as_array_source(x), labels=y)
    else:
        array = as_array_source(data)
    return replace(array, ranks=ranks)


def locate(data: str | os.PathLike[str]) -> Path:
    """The file or folder that a path or example:NAME stands for. It exists."""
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
    """An .npy file, mapped into memory."""
    try:
        return np.load(path, mmap_mode="r", allow_pickle=False)
    except _NUMPY_FAULTS as error:
        raise DataError(f"{path} cannot be read as a NumPy array: {error}") from None


def _is_frame(data: object) -> bool:
    library = type(data).__module__.partition(".")[0]
    return library in ("polars", "pandas") and hasattr(type(data), "columns")


def _format_suffix(path: Path) -> str:
    """The suffix under any compression: ".csv" for rows.CSV.gz."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def _open_array_file(path: Path, read: ReadOptions) -> Array | None:
    """None if the path's format is not one of arrays."""
    if path.is_dir():
        return None
    suffix = _format_suffix(path)
    if suffix == ".npy":
        return as_array_source(load_array(path), str(path))
    if suffix == ".npz":
        return _read_npz(path)
    if suffix in _LIBSVM_SUFFIXES:
        from torchlogit.sources.libsvm import read_libsvm

        return read_libsvm(path, read)
    return None


def _open_table_file(
    path: Path, read: ReadOptions, wanted: Sequence[str], optional: Sequence[str], ranks: Ranks
) -> "Table":
    """A file of no known format is taken to be delimited text."""
    from torchlogit.sources.delimited import read_delimited
    from torchlogit.sources.frames import read_parquet

    suffix = _format_suffix(path)
    if path.is_dir() or suffix in _PARQUET_SUFFIXES:
        return read_parquet(path, read, ranks)
    if suffix in _REFUSED_SUFFIXES:
        raise DataError(
            f"{path}: {suffix} files are not supported. Save the table as CSV or Parquet."
        )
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
