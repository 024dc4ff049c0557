"""Whatever the user passes as data, opened as an `Array` or a `Table`.

The readers of tables are imported on use, so that fitting a tensor loads neither polars nor SciPy.
"""

import os
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np
from torch.utils.data import DataLoader, Dataset

from torchlogit.data.sources.arrays import Array, as_array_source
from torchlogit.data.sources.batches import gather_batches
from torchlogit.data.sources.data_file import STANDARD_INPUT, DataFile
from torchlogit.data.sources.numpy_files import load_array, read_npz
from torchlogit.errors import ConfigError
from torchlogit.options.groups import ReadOptions
from torchlogit.runtime.process import require_polars_threads
from torchlogit.runtime.ranks import ONE_PROCESS, Ranks

if TYPE_CHECKING:
    from torchlogit.data.sources.table import Table


@dataclass(frozen=True)
class Opened:
    """Data that several fits share, so that it is read only once."""

    source: "Array | Table"
    origin: object  # what it was opened from


def open_source(
    data: object,
    read: ReadOptions,
    wanted: Sequence[str],
    optional: Sequence[str] = (),
    ranks: Ranks = ONE_PROCESS,
) -> "Array | Table":
    """`wanted` and `optional` are column names, which help to find a text file's layout."""
    if isinstance(data, Opened):
        return data.source
    source: Array | Table
    if isinstance(data, str | os.PathLike):
        if data in STANDARD_INPUT and ranks.size > 1:
            raise ConfigError("Several processes cannot share standard input. Save it to a file.")
        source = _open_file(DataFile.of(data), read, wanted, optional, ranks)
    elif is_frame(data):
        from torchlogit.data.sources.frames import read_frame

        source = read_frame(data, read, ranks, wanted)
    elif isinstance(data, Dataset | DataLoader):
        x, y = gather_batches(data)
        source = replace(as_array_source(x), labels=y)
    else:
        source = as_array_source(data)

    if isinstance(source, Array):
        return replace(source, ranks=ranks)
    if read.missing:
        from torchlogit.data.sources.missing import with_marks_emptied

        require_polars_threads()
        return with_marks_emptied(source, read.missing)
    return source


def is_frame(data: object) -> bool:
    """Whether `data` has named columns: a frame, a dict, a list of dicts, or a record array."""
    if isinstance(data, np.ndarray):
        return data.dtype.names is not None
    if isinstance(data, list | tuple):
        return bool(data) and isinstance(data[0], Mapping)
    pandas, polars = map(sys.modules.get, ("pandas", "polars"))  # loaded, if it comes from them
    if pandas is not None and isinstance(data, pandas.Series):
        return data.index.inferred_type == "string"  # one row of a frame
    if pandas is not None and isinstance(data, pandas.DataFrame):
        return True
    if polars is not None and isinstance(data, polars.DataFrame | polars.LazyFrame):
        return True
    has_columns = hasattr(type(data), "schema") or hasattr(type(data), "columns")
    return isinstance(data, Mapping) or (has_columns and hasattr(data, "__arrow_c_stream__"))


def _open_file(
    file: DataFile, read: ReadOptions, wanted: Sequence[str], optional: Sequence[str], ranks: Ranks
) -> "Array | Table":
    if file.format in ("libsvm", "json lines"):  # which have no header to skip to
        read = replace(read, skip=None)
    if file.format == "npy":
        return as_array_source(load_array(file.path), file.name)
    if file.format == "npz":
        return read_npz(file)
    require_polars_threads()
    match file.format:
        case "libsvm":
            from torchlogit.data.sources.libsvm import read_libsvm

            return read_libsvm(file, read)
        case "parquet" | "arrow":
            from torchlogit.data.sources.columnar import read_columnar

            return read_columnar(file, read, ranks)
        case "workbook":
            from torchlogit.data.sources.workbook import read_workbook

            return read_workbook(file, read, wanted, optional, ranks)
        case "json lines":
            from torchlogit.data.sources.json_lines import read_json_lines

            return read_json_lines(file, read, ranks)
    from torchlogit.data.sources.delimited import read_delimited

    return read_delimited(file, read, wanted, optional, ranks)
