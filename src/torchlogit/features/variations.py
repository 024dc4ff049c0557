"""How rows' features change when one of their columns does."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import polars as pl
from scipy import sparse

from torchlogit.features.assembly import sparse_matrix
from torchlogit.features.protocol import Encoder, scoring_rows
from torchlogit.features.table_encoder import TableEncoder
from torchlogit.features.terms.bins import Bins
from torchlogit.features.terms.category import Category
from torchlogit.features.terms.curve import Curve
from torchlogit.features.terms.interaction import Interaction
from torchlogit.features.terms.number import Number
from torchlogit.features.terms.protocol import MISSING_LEVEL, Entries, Term, whole_entries
from torchlogit.features.terms.values import untransformed
from torchlogit.matrix.sparse import Sparse
from torchlogit.sources.protocol import Source
from torchlogit.sources.table import Block, Table, chunks_of

_CHUNK_ROWS = 2**16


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


def varied(encoder: Encoder, source: Source) -> Iterator[Varied]:
    """Of a prepared source."""
    if not isinstance(encoder, TableEncoder):
        for places, x in scoring_rows(encoder, source, None):
            stored = x.scipy() if isinstance(x, Sparse) else x.dense().double().cpu().numpy()
            rows = sparse.csr_array(stored, dtype=np.float64)
            yield Varied(np.array(places), rows, _unit_slopes(encoder.names, len(places)))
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
    readers = [each for term in encoder.terms for each in _factors(term) if column in each.columns]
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


def cells_of(column: str, values: Sequence[object], encoder: TableEncoder) -> pl.Series:
    """As a typed block has them."""
    is_text = isinstance(encoder.watchers[column][0], Category)
    return pl.Series(column, values, pl.String if is_text else pl.Float64)


def _factors(term: Term) -> Sequence[Term]:
    return term.factors if isinstance(term, Interaction) else [term]


def is_varied(term: Term) -> bool:
    """Whether it is made of numbers and levels alone."""
    return all(isinstance(each, Number | Curve | Category | Bins) for each in _factors(term))


def _of_table(encoder: TableEncoder, block: Block) -> Iterator[Variation]:
    for column, (first, _) in encoder.watchers.items():
        if not is_varied(first):
            continue
        terms = [at for at, term in enumerate(encoder.terms) if column in term.columns]
        levels = levels_of(encoder, column)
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
                yield Variation(f"{column}={name}", change, to_reference)


def _matrix(
    encoder: TableEncoder, by_term: dict[int, list[Entries]], block: Block
) -> sparse.csr_array:
    entries = [
        Entries(rows, encoder.slices[at].start + features, values)
        for at, own in by_term.items()
        for rows, features, values in own
    ]
    return sparse_matrix(entries, (len(block.rows), encoder.width), np.float64).scipy()


def _unit_slopes(names: list[str], rows: int) -> Iterator[Variation]:
    for place, name in enumerate(names):
        entries = [Entries(np.arange(rows), place, 1.0)]
        yield Variation(name, sparse_matrix(entries, (rows, len(names)), np.float64).scipy())
