"""How rows' features change when one of their columns does."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import polars as pl
from scipy import sparse

from torchlogit.core.matrix.sparse import Sparse
from torchlogit.data.columns.parsing.dates import as_moments
from torchlogit.data.features.assembly import sparse_matrix
from torchlogit.data.features.protocol import Encoder, scoring_rows
from torchlogit.data.features.table_encoder import TableEncoder
from torchlogit.data.features.terms.bins import Bins
from torchlogit.data.features.terms.category import Category
from torchlogit.data.features.terms.curve import Curve, underlying
from torchlogit.data.features.terms.interaction import factors_of
from torchlogit.data.features.terms.number import Number
from torchlogit.data.features.terms.protocol import MISSING_LEVEL, Entries, Term, whole_entries
from torchlogit.data.features.terms.values import untransformed
from torchlogit.data.sources.frames import read_frame
from torchlogit.data.sources.protocol import Source
from torchlogit.data.sources.table import Block, Table, chunks_of
from torchlogit.options.groups import ReadOptions
from torchlogit.runtime.ranks import ONE_PROCESS

_CHUNK_ROWS = 2**16
_SPARE_ROWS = 200  # beyond two for each feature, so that even a small model meets every level


class Variation(NamedTuple):
    """The features' derivative by a number, or their change on moving every row to a level."""

    name: str
    change: sparse.csr_array
    to_reference: sparse.csr_array | None = None  # None for a derivative


class Varied(NamedTuple):
    """Some rows that hold no missing number, and nothing which training never saw."""

    ids: np.ndarray
    x: sparse.csr_array
    variations: Iterator[Variation]


def varied(encoder: Encoder, source: Source, zero_or_one: list[bool]) -> Iterator[Varied]:
    """Vary a prepared source. `zero_or_one` marks a matrix's columns that move from 0 to 1."""
    if not isinstance(encoder, TableEncoder):
        for places, x in scoring_rows(encoder, source, None):
            stored = x.scipy() if isinstance(x, Sparse) else x.dense().double().cpu().numpy()
            rows = sparse.csr_array(stored, dtype=np.float64)
            yield Varied(np.array(places), rows, _of_matrix(encoder.names, rows, zero_or_one))
        return
    assert isinstance(source, Table)
    every = range(len(encoder.terms))
    for ids, block in chunks_of(source, None, _CHUNK_ROWS):
        known = np.ones(len(ids), bool)
        for term in encoder.terms:
            if is_varied(term):
                known[term.encode(block).unseen] = False
        for column in encoder.watchers:
            if block.stored[column].dtype.is_float():  # a missing number has no slope
                known &= ~np.isnan(block.numbers_in(column))
        block = block if known.all() else block.filter(known)
        if known.any():
            yield Varied(ids[known], features_of(encoder, every, block), _of_table(encoder, block))


def features_of(encoder: TableEncoder, terms: Sequence[int], block: Block) -> sparse.csr_array:
    """With zeros for the other terms."""
    found = {at: whole_entries(encoder.terms[at], encoder.terms[at].encode(block)) for at in terms}
    return _matrix(encoder, found, block)


def levels_of(encoder: TableEncoder, column: str) -> dict[str, object] | None:
    """A cell for each level, by its name and from the reference on. None if the column has none."""
    readers = [
        each for term in encoder.terms for each in factors_of(term) if column in each.columns
    ]
    if any(isinstance(each, Number | Curve) for each in readers):
        return None
    term = readers[0]
    if isinstance(term, Category):
        levels: dict[str, object] = {level or MISSING_LEVEL: level for level in term.levels}
        first = term.reference_level().level
        return {first: levels[first]} | levels
    if not isinstance(term, Bins):
        return None
    # The column's own values, cut wherever any term cuts them.
    cuts = (untransformed(np.array(e.edges), e.transforms) for e in readers if isinstance(e, Bins))
    edges = np.unique(np.concatenate([*cuts]))
    ends = np.array([term.source.low, *edges, term.source.high])
    names = replace(term, transforms=(), edges=edges.tolist(), shares=[0] * (len(edges) + 1)).levels
    return dict(zip(names, ((ends[:-1] + ends[1:]) / 2).tolist(), strict=True))


def on_random_rows(*encoders: Encoder) -> list[np.ndarray] | None:
    """Return each table encoder's features for the same invented rows, more than it has features.

    The result is None if a column is neither a number nor a category.
    """
    tables = [each for each in encoders if isinstance(each, TableEncoder)]
    if not all(is_varied(term) for each in tables for term in each.terms):
        return None
    random, rows = np.random.default_rng(0), _SPARE_ROWS + 2 * max(each.width for each in tables)
    readers = [factor for each in tables for term in each.terms for factor in factors_of(term)]
    # A column that either model takes for a category gets that category's levels.
    readers.sort(key=lambda each: isinstance(each, Category))
    by_column = {reader.columns[0]: reader for reader in readers}
    cells = {column: _random_cells(reader, rows, random) for column, reader in by_column.items()}
    table = read_frame(pl.DataFrame(cells), ReadOptions(), ONE_PROCESS)
    features = []
    for encoder in tables:
        every, blocks = range(len(encoder.terms)), encoder.prepare(table).blocks()
        features.append(np.vstack([features_of(encoder, every, each).toarray() for each in blocks]))
    return features


def _random_cells(reader: Term, rows: int, random: np.random.Generator) -> np.ndarray:
    if isinstance(reader, Category):
        return random.choice([level for level in reader.levels if level], rows)
    number = underlying(reader)
    assert isinstance(number, Number)
    values = random.uniform(number.low or 0, number.high or 0, rows)
    if number.is_date:
        return as_moments(values)
    return values.round() if number.zero_or_one else values


def cells_of(column: str, values: Sequence[object], encoder: TableEncoder) -> pl.Series:
    """As a typed block has them."""
    is_text = isinstance(encoder.watchers[column][0], Category)
    return pl.Series(column, values, pl.String if is_text else pl.Float64)


def is_varied(term: Term) -> bool:
    """Whether it is made of numbers and levels alone."""
    return all(isinstance(each, Number | Curve | Category | Bins) for each in factors_of(term))


def _of_table(encoder: TableEncoder, block: Block) -> Iterator[Variation]:
    for column, (first, _) in encoder.watchers.items():
        if not is_varied(first):
            continue
        terms = [at for at, term in enumerate(encoder.terms) if column in term.columns]
        levels = levels_of(encoder, column)
        number = first.source if isinstance(first, Curve) else first
        if isinstance(number, Number) and number.zero_or_one:
            levels = {"": 0.0, column: 1.0}
        elif levels is not None:
            levels = {f"{column}={name}": cell for name, cell in levels.items()}
        if levels is None:
            slopes = {at: encoder.terms[at].slopes(block, column) for at in terms}
            yield Variation(column, _matrix(encoder, slopes, block))
            continue
        now, to_reference = features_of(encoder, terms, block), None
        for name, cell in levels.items():
            cells = cells_of(column, [cell], encoder).new_from_index(0, len(block.rows))
            moved = block.with_column(cells)
            change = features_of(encoder, terms, moved) - now
            if to_reference is None:
                to_reference = change
            else:
                yield Variation(name, change, to_reference)


def _matrix(
    encoder: TableEncoder, by_term: dict[int, list[Entries]], block: Block
) -> sparse.csr_array:
    entries = [
        Entries(rows, encoder.slices[at].start + features, values)
        for at, own in by_term.items()
        for rows, features, values in own
    ]
    return sparse_matrix(entries, (len(block.rows), encoder.width), np.float64).scipy()


def _of_matrix(
    names: list[str], x: sparse.csr_array, zero_or_one: list[bool]
) -> Iterator[Variation]:
    rows = np.arange(x.shape[0])

    def in_column(place: int, values: np.ndarray | float) -> sparse.csr_array:
        return sparse_matrix([Entries(rows, place, values)], x.shape, np.float64).scipy()

    for place, (name, is_flag) in enumerate(zip(names, zero_or_one, strict=True)):
        if is_flag:
            now = x[:, [place]].toarray()[:, 0]
            yield Variation(name, in_column(place, 1 - now), in_column(place, -now))
        else:
            yield Variation(name, in_column(place, 1.0))
