"""The encoder for tables, which lays its terms' features side by side."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import polars as pl
import torch
from torch import Tensor

from torchlogit import limits
from torchlogit.data.columns.field import Field
from torchlogit.data.columns.parsing.conventions import CONVENTIONS, PLAIN
from torchlogit.data.features import schema
from torchlogit.data.features.assembly import dense_matrix, sparse_matrix
from torchlogit.data.features.conversion import as_table
from torchlogit.data.features.design import Design, is_exempt, term_key
from torchlogit.data.features.graph import Graph, not_exportable
from torchlogit.data.features.protocol import Encoded
from torchlogit.data.features.terms.catalogue import fits, restore_term, term_state
from torchlogit.data.features.terms.curve import Curve
from torchlogit.data.features.terms.interaction import Interaction, factors_of
from torchlogit.data.features.terms.learning import learn_terms
from torchlogit.data.features.terms.oddities import Oddities
from torchlogit.data.features.terms.protocol import Encoding, Entries, Reference, Term
from torchlogit.data.sources.protocol import Source
from torchlogit.data.sources.table import Block, Table, chunks_of
from torchlogit.errors import (
    ConfigError,
    DataError,
    OptionWarning,
    UnseenValueWarning,
    count,
    quote,
    suggest,
    warn,
)
from torchlogit.options.groups import Options

_CHUNK_ENTRIES = 2**20  # a chunk that stays in cache between its two products
_ENTRIES_PER_FEATURE = 16  # at least, since each chunk gives a whole gradient
_LEAST_CHUNK_ROWS = 1000  # or a wide table's time would go on the overhead of each term
_MOST_ALWAYS_DENSE = 64  # features: so few multiply faster dense, however many are zero
_SPARSE_ENTRY_COST = 4  # in dense entries: it also has an index, and is held again transposed
_MANY_PRODUCTS = 1000  # in a row; with no more, memory grows much as the table itself does
_MOST_PRODUCTS = 2**22  # in a chunk, as each takes several temporary indices
_MOST_NOTES = 20  # a wide table in a new unit would have one for every column
_NOT_IN_ONNX = ("text", "date", "vector", "tags")


class _Flag(NamedTuple):
    """The extra column of a scoring matrix that marks the rows which one term never saw."""

    column: int
    stand_in: Tensor  # the term's features for such a row


@dataclass(frozen=True)
class TableEncoder:
    """With no terms it has learnt nothing, but can already `prepare` data."""

    fields: list[Field]  # unused ones too
    terms: list[Term]

    @classmethod
    def learn(
        cls,
        table: Table,
        fields: list[Field],
        active: np.ndarray | None,
        weights: np.ndarray | None,
        scale: float,
        options: Options,
    ) -> "TableEncoder":
        """From the active rows. `scale` makes the weights sum to at least their number."""
        design = Design.of(fields, table, options)
        learnt = learn_terms(list(design.learners.values()), table, active, weights, scale)
        encoder = cls(fields, design.terms(learnt))
        products = encoder._product_entries
        if products > _MANY_PRODUCTS and products * table.rows > limits.DENSE_CELLS:
            raise DataError(
                f"{table.name}: the interactions give {products:,} values in each of "
                f"{count(table.rows, 'row')}, over the limit of {limits.DENSE_CELLS:,} in all. "
                "Give their splines fewer degrees of freedom."
            )
        if not 0 < encoder.width <= limits.FEATURES:
            raise DataError(
                f"{table.name} gives {encoder.width:,} features; a model needs from 1 to "
                f"{limits.FEATURES:,}."
            )
        return encoder

    @classmethod
    def restore(cls, state: dict[str, Any]) -> "TableEncoder":
        fields = [Field(**field) for field in state["fields"]]
        return cls(fields, [restore_term(term) for term in state["terms"]])

    def is_sound(self) -> bool:
        kinds = {field.name: field.kind for field in self.fields if field.used}
        spellings = {field.detail for field in self.fields if field.used} - {None}
        factors = (factor for term in self.terms for factor in factors_of(term))
        return spellings <= CONVENTIONS.keys() and all(fits(each, kinds) for each in factors)

    def state(self) -> dict[str, Any]:
        return {
            "kind": "table",
            "fields": [asdict(field) for field in self.fields],
            "terms": [term_state(term) for term in self.terms],
        }

    @cached_property
    def names(self) -> list[str]:
        return [feature for term in self.terms for feature in term.features]

    @property
    def width(self) -> int:
        return self.slices[-1].stop if self.terms else 0

    def wanted(self) -> list[str]:
        return [field.name for field in self.fields if field.used]

    def list_columns(self) -> list[str]:
        return [field.name for field in self.fields if field.kind in ("vector", "tags")]

    def scaled(self) -> np.ndarray:
        scaled = np.zeros(self.width, bool)
        for term, features in zip(self.terms, self.slices, strict=True):
            for feature in term.standardised:
                scaled[features.start + feature] = True
        return scaled

    def exempt(self, options: Options) -> np.ndarray:
        marks = [is_exempt(term.name, term.columns, options) for term in self.terms]
        return np.repeat(marks, [term.width for term in self.terms])

    def named(self, name: str, option: str) -> np.ndarray:
        """A column stands for the terms that are of it alone, without their marks of a gap."""
        wanted, places = term_key(name), list[int]()
        for term, span in zip(self.terms, self.slices, strict=True):
            if wanted == term_key(term.name) or [wanted] == [*map(term_key, term.columns)]:
                places += range(span.start, span.stop - getattr(term, "indicator", False))
        places = places or [at for at, each in enumerate(self.names) if term_key(each) == wanted]
        is_level = term_key(name.partition("=")[0]) in map(term_key, self.term_names())
        if not places and is_level:  # which one fold of a search may well lack
            warn(
                OptionWarning,
                f"{option} had no effect on {quote(name)}, which is the reference or has no rows.",
            )
        elif not places:
            hint = suggest(name, dict.fromkeys([*self.term_names(), *self.names]))
            raise ConfigError(f"{option} names {quote(name)}, which the model lacks. {hint}")
        return np.array(places, np.int64)

    def bases(self) -> np.ndarray:
        marks = np.zeros(self.width, bool)
        for term, span in zip(self.terms, self.slices, strict=True):
            if any(isinstance(each, Curve) and each.basis.width > 1 for each in factors_of(term)):
                marks[span.start : span.stop - getattr(term, "indicator", False)] = True
        return marks

    def term_names(self) -> list[str]:
        return [term.name for term in self.terms]

    def containers(self) -> list[list[int]]:
        names = [{factor.name for factor in factors_of(term)} for term in self.terms]
        products = [at for at, own in enumerate(names) if len(own) > 1]
        columns = [set(term.columns) for term in self.terms]
        return [
            [at for at in products if own < names[at] or read < columns[at]]
            for own, read in zip(names, columns, strict=True)
        ]

    def owners(self) -> Tensor:
        features = np.repeat(np.arange(len(self.terms)), [term.width for term in self.terms])
        return torch.from_numpy(np.append(features, np.array(list(self._flags), np.int64)))

    def categories(self) -> list[tuple[slice, Reference]]:
        pairs = zip(self.slices, (term.reference_level() for term in self.terms), strict=True)
        found = [
            (slice(span.start, span.start + each.levels) if each.levels else span, each)
            for span, each in pairs
            if each is not None
        ]
        # Where products have every level too, a category's own weights are no contrast.
        crossed = {f.name for t in self.terms if isinstance(t, Interaction) for f in t.factors}
        whole = [
            span for span, term in zip(self.slices, self.terms, strict=True) if term.name in crossed
        ]
        return [(span, each) for span, each in found if each.place is None or span not in whole]

    def prepare(self, source: Source) -> Table:
        return schema.typed(as_table(source, self.fields), self.fields)

    def encode(
        self, source: Source, active: np.ndarray | None, *, scoring: bool = False
    ) -> Iterator[Encoded]:
        assert isinstance(source, Table), "prepare the source first"
        width = self.width + len(self._flags) if scoring else self.width
        assemble = sparse_matrix if self._is_sparse else dense_matrix
        entries_per_row = self._entries_per_row if self._is_sparse else width
        entries = max(_CHUNK_ENTRIES, _ENTRIES_PER_FEATURE * width)
        chunk_rows = max(_LEAST_CHUNK_ROWS, entries // entries_per_row)
        chunk_rows = min(chunk_rows, 1 + _MOST_PRODUCTS // max(1, self._product_entries))
        oddities: dict[str, Oddities] = {}  # by column
        rows = 0
        for ids, block in chunks_of(source, active, chunk_rows):
            encodings = [term.encode(block) for term in self.terms]
            dtype = np.float32 if not scoring and _is_float32(block) else np.float64
            x = assemble(self._entries(encodings, scoring), (len(ids), width), dtype)
            rows += len(ids)
            for column, (term, at) in self.watchers.items() if scoring else ():
                if found := term.inspect(
                    block, term.encode(block) if at is None else encodings[at]
                ):
                    oddities.setdefault(column, Counter()).update(found)
            yield Encoded(torch.from_numpy(ids), x)
        self._report(oddities, rows, source.name)

    def extend(self, weight: Tensor) -> Tensor:
        flag_weights = [
            weight[:, self.slices[at]] @ flag.stand_in.to(weight)[:, None]
            for at, flag in self._flags.items()
        ]
        return torch.cat([weight, *flag_weights], 1)

    def fold(self, x: Tensor) -> Tensor:
        for at, flag in self._flags.items():
            x[:, self.slices[at]] += x[:, flag.column, None] * flag.stand_in.to(x)
        return x[:, : self.width]

    def describe(self) -> list[tuple[str, str, str]]:
        """The fields, then any terms that are more than one plain column."""
        learnt = {term.name: term.describe() for term in self.terms}
        rows: list[tuple[str, str, str]] = []
        for field in self.fields:
            notes = [learnt.pop(field.name, ""), *_notes_on(field)]
            rows.append((field.name, field.kind, "; ".join(note for note in notes if note)))
        return rows + [(name, "term", description) for name, description in learnt.items()]

    def onnx(self, graph: Graph, weight: np.ndarray) -> str:
        if refused := [field.name for field in self.fields if field.kind in _NOT_IN_ONNX]:
            raise not_exportable(refused)
        total, *others = (
            term.onnx(graph, weight[self._span(at)]) for at, term in enumerate(self.terms)
        )
        for share in others:
            total = graph.node("Add", total, share)
        return total

    @cached_property
    def slices(self) -> list[slice]:
        """Each term's features."""
        slices = []
        start = 0
        for term in self.terms:
            stop = start + term.width
            slices.append(slice(start, stop))
            start = stop
        return slices

    @cached_property
    def _flags(self) -> dict[int, _Flag]:
        """By the index of each term that has a stand-in."""
        flags: dict[int, _Flag] = {}
        for at, term in enumerate(self.terms):
            if (stand_in := term.stand_in()) is not None:
                flags[at] = _Flag(self.width + len(flags), torch.from_numpy(stand_in))
        return flags

    @property
    def _is_sparse(self) -> bool:
        return self.width > max(_MOST_ALWAYS_DENSE, _SPARSE_ENTRY_COST * self._entries_per_row)

    @cached_property
    def _entries_per_row(self) -> int:
        return sum(term.entries for term in self.terms)

    @cached_property
    def _product_entries(self) -> int:
        return sum(term.entries for term in self.terms if isinstance(term, Interaction))

    @cached_property
    def watchers(self) -> dict[str, tuple[Term, int | None]]:
        """For each column, the first term or factor that reads it. A term has its index."""
        found: dict[str, tuple[Term, int | None]] = {}
        for at, term in enumerate(self.terms):
            if isinstance(term, Interaction):
                for factor in term.factors:
                    found.setdefault(factor.columns[0], (factor, None))
            else:
                found.setdefault(term.columns[0], (term, at))
        return found

    def _span(self, at: int) -> list[int]:
        """A term's columns in a scoring matrix: its features, then its flag if it has one."""
        features = self.slices[at]
        columns = list(range(features.start, features.stop))
        if at in self._flags:
            columns.append(self._flags[at].column)
        return columns

    def _entries(self, encodings: Sequence[Encoding], scoring: bool) -> list[Entries]:
        """Every term's entries, then the flags'."""
        entries = [
            Entries(rows, span.start + features, values)
            for span, encoding in zip(self.slices, encodings, strict=True)
            for rows, features, values in encoding.entries
        ]
        for at, flag in self._flags.items() if scoring else ():
            if len(encodings[at].unseen):
                entries.append(Entries(encodings[at].unseen, flag.column, 1.0))
        return entries

    def _report(self, oddities: dict[str, Oddities], rows: int, source: str) -> None:
        notes = [
            f"{source}, column {quote(column)}: {note}"
            for column, (term, _) in self.watchers.items()
            if column in oddities
            for note in term.notes(oddities[column], rows)
        ]
        if len(notes) > _MOST_NOTES:
            others = len(notes) - _MOST_NOTES
            notes[_MOST_NOTES:] = [f"{source}: {others:,} more such notes are not shown."]
        for note in notes:
            warn(UnseenValueWarning, note)


def _is_float32(block: Block) -> bool:
    dtypes = {getattr(dtype, "inner", dtype) for dtype in set(block.frame.dtypes)}
    return {dtype for dtype in dtypes if dtype.is_float()} == {pl.Float32}


def _notes_on(field: Field) -> list[str]:
    """Why a column is unused, or how it is spelt if that is not plain."""
    if not field.used:
        return [field.detail or ""]
    notes = []
    if field.detail not in (None, PLAIN):
        notes.append(f"written {field.detail}")
    if field.kind == "date":
        notes.append("as days since 1970")
    return notes
