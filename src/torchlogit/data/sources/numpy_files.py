"""NumPy's own files: .npy and .npz."""

import math
import zipfile
from dataclasses import replace
from pathlib import Path
from tokenize import TokenError

import numpy as np

from torchlogit.data.sources.arrays import Array, as_array_source
from torchlogit.data.sources.data_file import UNPACKING_FAULTS, DataFile
from torchlogit.errors import DataError, listing

_FAULTS = (
    *(*UNPACKING_FAULTS, ValueError, LookupError, TypeError, OverflowError),
    *(SyntaxError, TokenError),  # of a header, which is a Python literal
)
_BYTES_PER_ROW = 64  # what a fit holds for a sparse row, even an empty one


def load_array(path: Path) -> np.ndarray:
    """An .npy file, mapped into memory."""
    try:
        return np.load(path, mmap_mode="r", allow_pickle=False)
    except _FAULTS as error:
        raise DataError(f"{path} cannot be read as a NumPy array: {error}") from None


def read_npz(file: DataFile) -> Array:
    """Arrays x and y, or a matrix from `scipy.sparse.save_npz`."""
    try:
        _check_sizes(file)
        with file.path.open("rb") as raw, np.lib.npyio.NpzFile(raw, allow_pickle=False) as archive:
            arrays = {name.lower(): archive[name] for name in archive.files}
        if "format" in arrays and "data" in arrays:
            from scipy import sparse

            rows = int(arrays["shape"][0])
            if rows > arrays["data"].size:
                _check_rows(file, rows)
            arrays["x"] = sparse.load_npz(file.path)
    except DataError:
        raise
    except _FAULTS as error:
        raise DataError(f"{file.name} cannot be read as .npz: {error}") from None
    if "x" not in arrays:
        raise DataError(f"{file.name} must hold arrays named x and y, but has {listing(arrays)}.")
    return replace(as_array_source(arrays["x"], file.name), labels=arrays.get("y"))


def _check_sizes(file: DataFile) -> None:
    """From the headers alone, since NumPy sets memory aside for whatever they declare."""
    with zipfile.ZipFile(file.path) as archive:
        file.check_expansion(sum(member.file_size for member in archive.infolist()))
        for member in archive.infolist():
            with archive.open(member) as stream:
                version = np.lib.format.read_magic(stream)
                read_header = np.lib.format.read_array_header_2_0
                if version == (1, 0):
                    read_header = np.lib.format.read_array_header_1_0
                shape, _, dtype = read_header(stream)
            if math.prod(shape) * dtype.itemsize > member.file_size:
                raise ValueError(f"{member.filename} declares the shape {shape}, but holds less")


def _check_rows(file: DataFile, rows: int) -> None:
    try:
        file.check_expansion(rows * _BYTES_PER_ROW)
    except DataError:
        raise DataError(
            f"{file.name} declares {rows:,} rows, most of them empty, which is over the limit for "
            "a file of its size. Leave the empty rows out."
        ) from None
