"""The libsvm format: a label, then index:value pairs."""

from pathlib import Path

import numpy as np
import polars as pl
from scipy import sparse

from torchlogit import limits
from torchlogit.errors import DataError, quote
from torchlogit.options.groups import ReadOptions
from torchlogit.sources.arrays import Array, as_array_source
from torchlogit.sources.text_files import open_text


def read_libsvm(path: Path, read: ReadOptions) -> Array:
    parts, line = [], 1
    with open_text(path, read) as file:
        while text := file.piece(2**24):
            parts.append(_parse(text, line, path))
            line += text.count("\n")
    if not sum(len(labels) for labels, _ in parts):
        raise DataError(f"{path} is empty.")
    labels, pairs = (pl.concat(frames) for frames in zip(*parts, strict=True))
    rows = np.searchsorted(labels["line"].to_numpy(), pairs["line"].to_numpy())
    indices = pairs["index"].to_numpy()
    first = int(indices.min(initial=1))
    shape = (len(labels), int(indices.max(initial=1)) + 1 - first)
    entries = (rows.astype(np.int32), (indices - first).astype(np.int32))
    x = as_array_source(sparse.coo_array((pairs["value"].to_numpy(), entries), shape), str(path))
    return Array(x.x, x.name, _labels(labels["label"]), first_index=first)


def _parse(text: str, line: int, path: Path) -> tuple[pl.DataFrame, pl.DataFrame]:
    lines = pl.DataFrame({"text": text.split("\n")}).with_row_index("line", line)
    words = pl.col("text").str.replace("#.*", "").str.extract_all(r"\S+")
    lines = lines.select("line", word=words).filter(pl.col("word").list.len() > 0)
    first = pl.col("word").list.first()
    labelled = ~first.str.contains(":", literal=True)
    labels = lines.select("line", label=pl.when(labelled).then(first))

    pairs = lines.select("line", pl.col("word").list.slice(labelled.cast(pl.Int32)))
    pairs = pairs.explode("word").filter(~pl.col("word").str.starts_with("qid:"))
    halves = pl.col("word").str.splitn(":", 2).struct
    pairs = pairs.with_columns(
        index=halves[0].cast(pl.Int64, strict=False), value=halves[1].cast(pl.Float64, strict=False)
    )
    sound = ((pl.col("index") >= 0) & pl.col("value").is_finite()).fill_null(False)
    too_far = f"has an index over the limit of {limits.FEATURES:,} features"
    for fault, cause in (
        (~sound, "is not index:value, with a whole index and a finite value"),
        (pl.col("index") >= limits.FEATURES, too_far),
    ):
        if len(bad := pairs.filter(fault)):
            raise DataError(f"{path}, line {bad['line'][0]}: {quote(bad['word'][0])} {cause}.")
    return labels, pairs.drop("word")


def _labels(labels: pl.Series) -> np.ndarray | None:
    if labels.null_count() == len(labels):
        return None
    numbers = labels.cast(pl.Float64, strict=False)
    if numbers.has_nulls():
        return labels.to_numpy()
    whole = numbers.cast(pl.Int64, strict=False)
    return (whole if whole.eq_missing(numbers).all() else numbers).to_numpy()
