"""Which format a file's name stands for, and what to call the formats that are not read."""

from os import PathLike
from pathlib import Path
from typing import Literal

from torchlogit.errors import DataError

Format = Literal["text", "json lines", "libsvm", "parquet", "arrow", "workbook", "npy", "npz"]

_SUFFIXES: dict[Format, tuple[str, ...]] = {
    "json lines": (".jsonl", ".ndjson"),
    "libsvm": (".libsvm", ".svm", ".svmlight"),
    "parquet": (".parquet", ".pq"),
    "arrow": (".arrow", ".feather", ".ipc"),
    "workbook": (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"),
    "npy": (".npy",),
    "npz": (".npz",),
}
READ_IN_ORDER: tuple[Format, ...] = ("text", "json lines", "libsvm")  # so they may be compressed

_CONVERT = "Save the table as CSV or Parquet."
_UNREAD = {
    "a JSON document": (".json",),
    "a Stata file": (".dta",),
    "an SPSS file": (".sav", ".zsav", ".por"),
    "a SAS file": (".sas7bdat", ".xpt"),
    "an R data file": (".rds", ".rda", ".rdata"),
    "a MATLAB file": (".mat",),
    "a Weka ARFF file": (".arff",),
    "a Python pickle": (".pkl", ".pickle", ".joblib"),
    "a file of PyTorch tensors": (".pt", ".pth", ".ckpt"),
    "a safetensors model": (".safetensors",),
    "an HDF5 file": (".h5", ".hdf5", ".hdf", ".h5ad", ".nc"),
    "a database": (".db", ".sqlite", ".sqlite3", ".duckdb", ".mdb", ".accdb", ".dbf"),
    "an ORC file": (".orc",),
    "an Avro file": (".avro",),
    "an archive": (".tar", ".tgz", ".7z", ".rar"),
    "an HTML or XML document": (".html", ".htm", ".xml"),
    "a document": (".pdf", ".doc", ".docx", ".rtf", ".numbers"),
    "an image": (".png", ".jpg", ".jpeg"),
}
# How a file begins, what that makes it, and the suffix under which it would be read.
_SIGNATURES = {
    b"PAR1\x15": ("Parquet", ".parquet"),
    b"ARROW1\0": ("Arrow", ".arrow"),
    b"\x93NUMPY": ("a NumPy array", ".npy"),
    b"PK\x03\x04": ("a zip archive or an Excel workbook", ".zip or .xlsx"),
    b"\xd0\xcf\x11\xe0": ("an Excel workbook", ".xls"),
    b"\x1f\x8b": ("compressed with gzip", ".gz"),
    b"BZh91AY": ("compressed with bzip2", ".bz2"),
    b"\xfd7zXZ": ("compressed with xz", ".xz"),
    b"\x28\xb5\x2f\xfd": ("compressed with Zstandard", ".zst"),
    b'{"': ("JSON", ".jsonl"),
    b'[{"': ("a JSON document", None),
    b"SQLite format 3\0": ("an SQLite database", None),
    b"\x89HDF": ("an HDF5 file", None),
    b"\x89PNG": ("a PNG image", None),
    b"%PDF-": ("a PDF document", None),
    b"\x80\x04\x95": ("a Python pickle", None),
    b"\x80\x05\x95": ("a Python pickle", None),
    b"<stata_dta>": ("a Stata file", None),
    b"$FL2@": ("an SPSS file", None),
    b"<?xml": ("an XML document", None),
    b"<!DOCTYPE": ("a web page", None),
    b"version https://git-lfs": ("a Git LFS pointer, whose data was not fetched", None),
}
SIGNATURE_BYTES = max(map(len, _SIGNATURES))


def format_of(suffix: str, name: str) -> Format:
    """A suffix that stands for nothing else is delimited text."""
    for what, suffixes in _UNREAD.items():
        if suffix in suffixes:
            lines = ", or as JSON Lines under the suffix .jsonl." if suffix == ".json" else "."
            raise DataError(
                f"{name} is {what}, and {suffix} files are not supported. {_CONVERT[:-1]}{lines}"
            )
    return next((each for each, suffixes in _SUFFIXES.items() if suffix in suffixes), "text")


def is_parquet(suffix: str) -> bool:
    return suffix.lower() in _SUFFIXES["parquet"]


def is_workbook(data: object) -> bool:
    return isinstance(data, str | PathLike) and Path(data).suffix.lower() in _SUFFIXES["workbook"]


def require_delimited(start: bytes, name: str) -> None:
    """Refuse a file that begins as some other format does."""
    for signature, (what, suffix) in _SIGNATURES.items():
        if start.startswith(signature):
            remedy = f"Give it as a file whose name ends in {suffix}." if suffix else _CONVERT
            raise DataError(f"{name} is {what}, not delimited text. {remedy}")
