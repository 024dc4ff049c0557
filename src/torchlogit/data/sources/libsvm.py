"""The libsvm format: a label, then index:value pairs."""

from dataclasses import replace

import numpy as np
import polars as pl
from scipy import sparse

from torchlogit import limits
from torchlogit.data.sources.arrays import Array, as_array_source
from torchlogit.data.sources.data_file import DataFile
from torchlogit.data.sources.text_files import open_text
from torchlogit.errors import DataError, quote
from torchlogit.options.groups import ReadOptions

_PIECE_CHARACTERS = 2**24  # parsed at a time, because words take far more memory than numbers


def read_libsvm(file: DataFile, read: ReadOptions) -> Array:
    labels, pairs = _parse_file(file, read)
    rows = np.searchsorted(labels["line"].to_numpy(), pairs["line"].to_numpy())
    indices = pairs["index"].to_numpy()
    first_index = int(indices.min(initial=1))  # 0 if the file uses that index, else 1
    width = int(indices.max(initial=1)) + 1 - first_index
    places = (rows.astype(np.int32), (indices - first_index).astype(np.int32))
    x = sparse.coo_array((pairs["value"].to_numpy(), places), (len(labels), width))
    source = as_array_source(x, file.name)
    return replace(source, labels=_typed_labels(labels["label"]), first_index=first_index)


def _parse_file(file: DataFile, read: ReadOptions) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Each row's (line, label), and each pair's (line, index, value)."""
    labels = []
    pairs = []
    line = 1
    file.check_expansion(file.size)
    with open_text(file, read) as lines:
        while text := lines.piece(_PIECE_CHARACTERS):
            piece_labels, piece_pairs = _parse(text, line, file.name)
            labels.append(piece_labels)
            pairs.append(piece_pairs)
            line += text.count("\n")
    if not any(len(piece) for piece in labels):
        raise DataError(f"{file.name} is empty.")
    return pl.concat(labels), pl.concat(pairs)


def _parse(text: str, first_line: int, source: str) -> tuple[pl.DataFrame, pl.DataFrame]:
    lines = pl.DataFrame({"text": text.split("\n")}).with_row_index("line", first_line)
    uncommented = pl.col("text").str.replace("#.*", "")
    lines = lines.select("line", word=uncommented.str.extract_all(r"\S+"))
    lines = lines.filter(pl.col("word").list.len() > 0)
    first_word = pl.col("word").list.first()
    has_label = ~first_word.str.contains(":", literal=True)
    labels = lines.select("line", label=pl.when(has_label).then(first_word))

    after_label = pl.col("word").list.slice(has_label.cast(pl.Int32))
    pairs = lines.select("line", after_label).explode("word")
    pairs = pairs.filter(~pl.col("word").str.starts_with("qid:"))  # a ranking task's query id
    halves = pl.col("word").str.splitn(":", 2).struct
    pairs = pairs.with_columns(
        index=halves[0].cast(pl.Int64, strict=False),
        value=halves[1].cast(pl.Float64, strict=False),
    )
    _check_pairs(pairs, source)
    return labels, pairs.drop("word")


def _check_pairs(pairs: pl.DataFrame, source: str) -> None:
    def refuse(faulty: pl.Expr, cause: str) -> None:
        bad = pairs.filter(faulty)
        if len(bad):
            raise DataError(f"{source}, line {bad['line'][0]}: {quote(bad['word'][0])} {cause}.")

    sound = (pl.col("index") >= 0) & pl.col("value").is_finite()
    refuse(~sound.fill_null(False), "is not index:value, with a whole index and a finite value")
    too_far = pl.col("index") >= limits.FEATURES
    refuse(too_far, f"has an index over the limit of {limits.FEATURES:,} features")


def _typed_labels(labels: pl.Series) -> np.ndarray | pl.Series | None:
    """Whole numbers if all are, else numbers if all are, else text. None if there are none.

    A file with commas between labels is multi-label, and gives a list for each row.
    """
    if labels.null_count() == len(labels):
        return None
    if labels.str.contains(",", literal=True).any():
        return labels.str.extract_all("[^,]+").fill_null([])
    numbers = labels.cast(pl.Float64, strict=False)
    if numbers.has_nulls():
        return labels.to_numpy()
    whole = numbers.cast(pl.Int64, strict=False)
    if whole.eq_missing(numbers).all():
        return whole.to_numpy()
    return numbers.to_numpy()
