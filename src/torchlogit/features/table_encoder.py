"""From a typed table to a design matrix, dense or sparse."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, fields
from functools import cached_property
from itertools import accumulate
from typing import Any

import numpy as np
import polars as pl
import torch
from torch import Tensor

from torchlogit import limits
from torchlogit.errors import (
    ConfigError,
    DataError,
    DataWarning,
    UnseenValueWarning,
    count,
    listing,
    quote,
    warn,
)
from torchlogit.features import schema
from torchlogit.features.encoder import Encoded
from torchlogit.features.schema import Field
from torchlogit.features.terms import (
    KINDS,
    Category,
    Column,
    Entries,
    Number,
    Settings,
    check_levels,
)
from torchlogit.matrix.dense import Dense
from torchlogit.matrix.protocol import Matrix
from torchlogit.matrix.sparse import Sparse
from torchlogit.options.groups import Options, ReadOptions
from torchlogit.sources.arrays import Array, as_array_source
from torchlogit.sources.cells import fold
from torchlogit.sources.table import Table

_CHUNK_ENTRIES = 2**20


@dataclass(frozen=True)
class TableEncoder:
    fields: list[Field]  # unused ones too
    columns: list[Column]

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
        used = [field for field in fields if field.kind != "unused"]
        tallies: list[Counter[Any]] = [Counter() for _ in used]
        total = 0.0
        for ids, block in table.located(active):
            counts = np.ones(len(ids)) if weights is None else weights[ids] * scale
            total += counts.sum()
            for field, tally in zip(used, tallies, strict=True):
                tally.update(KINDS[field.kind].tally(block.cells(field.name), counts))
                if field.kind == "category":
                    check_levels(field.name, len(tally))
        gathered = table.ranks.gather((total, tallies))
        total = float(sum(part for part, _ in gathered))
        references = _references(options, used)
        columns: list[Column] = []
        for at, field in enumerate(used):
            tally = sum((each[at] for _, each in gathered), Counter())
            sensitive, reference = table.read.case_sensitive, references.get(field.name)
            settings = Settings(sensitive, options.unpenalised, reference, total)
            columns.append(KINDS[field.kind].learn(field.name, tally, settings))
        encoder = cls(fields, columns)
        if not 0 < encoder.width <= limits.FEATURES:
            raise DataError(
                f"{table.name} gives {encoder.width:,} features; a model needs from 1 to "
                f"{limits.FEATURES:,}."
            )
        return encoder

    @classmethod
    def restore(cls, state: dict[str, Any]) -> "TableEncoder":
        known = [Field(**field) for field in state["fields"]]
        used = [field for field in known if field.kind != "unused"]
        columns = [KINDS[f.kind](f.name, **c) for f, c in zip(used, state["columns"], strict=True)]
        return cls(known, columns)

    def state(self) -> dict[str, Any]:
        columns = [{f.name: getattr(c, f.name) for f in fields(c)[1:]} for c in self.columns]
        return {"kind": "table", "fields": [asdict(f) for f in self.fields], "columns": columns}

    @cached_property
    def names(self) -> list[str]:
        return [feature for column in self.columns for feature in column.features]

    @cached_property
    def offsets(self) -> list[int]:
        return [0, *accumulate(len(column.features) for column in self.columns)]

    @property
    def width(self) -> int:
        return self.offsets[-1]

    def wanted(self) -> list[str]:
        return [field.name for field in self.fields if field.kind != "unused"]

    def scaled(self) -> np.ndarray:
        scaled = np.zeros(self.width, bool)
        scaled[[self.offsets[at] for at, c in enumerate(self.columns) if isinstance(c, Number)]] = (
            True
        )
        return scaled

    def spans(self) -> dict[str, list[int]]:
        return {
            column.name: [*range(*self.offsets[at : at + 2]), *self._flags.get(at, ())]
            for at, column in enumerate(self.columns)
        }

    def prepare(self, source: Table | Array) -> Table:
        if isinstance(source, Array):
            source = self._named(source)
        return schema.typed(source, self.fields)

    def encode(
        self, source: Table, active: np.ndarray | None, *, scoring: bool = False
    ) -> Iterator[Encoded]:
        unseen: Counter[int] = Counter()
        width = self.width + scoring * len(self._flags)
        sparse = self.width > 64 and self.width > 4 * len(self.columns)
        step = max(1000, _CHUNK_ENTRIES // (len(self.columns) if sparse else width))
        for ids, block in source.located(active):
            floats = {dtype for dtype in block.frame.dtypes if dtype.is_float()}
            narrow = floats == {pl.Float32} and not scoring
            for rows in np.array_split(np.arange(len(ids)), -(-len(ids) // step)):
                frame = block.frame.slice(rows[0], len(rows))
                entries = list(self._entries(frame, unseen))
                x = (_sparse if sparse else _dense)(entries, (frame.height, width), narrow)
                yield Encoded(torch.from_numpy(ids[rows]), x)
        for at, odd in unseen.items():
            column = self.columns[at]
            what = "a missing value" if isinstance(column, Number) else "a level"
            warn(
                UnseenValueWarning,
                f"{source.name}, column {quote(column.name)}: {count(odd, 'row')} with {what} "
                "unseen in training, scored as the training average.",
            )

    def extend(self, weight: Tensor) -> Tensor:
        averages = [weight[:, span] @ shares.to(weight)[:, None] for span, shares in self._mixtures]
        return torch.cat([weight, *averages], 1)

    def fold(self, x: Tensor) -> Tensor:
        for flags, (span, shares) in zip(x[:, self.width :].T, self._mixtures, strict=True):
            x[:, span] += flags[:, None] * shares.to(x)
        return x[:, : self.width]

    def describe(self) -> list[tuple[str, str, str]]:
        learnt = {column.name: column.describe() for column in self.columns}
        rows = []
        for field in self.fields:
            spelt = field.kind != "unused" and field.detail not in (None, "1234.5")
            notes = [learnt.get(field.name, field.detail), spelt and f"written {field.detail}"]
            notes += ["as days since 1970"] * (field.kind == "date")
            rows.append((field.name, field.kind, "; ".join(note for note in notes if note)))
        return rows

    @cached_property
    def _flags(self) -> dict[int, list[int]]:
        """For each category column, the extra feature that flags an unseen level."""
        places = [at for at, column in enumerate(self.columns) if isinstance(column, Category)]
        return {at: [self.width + flag] for flag, at in enumerate(places)}

    @cached_property
    def _mixtures(self) -> list[tuple[slice, Tensor]]:
        """For each category column, its features and how often each was on in training."""
        return [
            (slice(*self.offsets[at : at + 2]), torch.from_numpy(np.array(c.shares)[c.kept]))
            for at, c in enumerate(self.columns)
            if isinstance(c, Category)
        ]

    def _entries(self, frame: pl.DataFrame, unseen: Counter[int]) -> Iterator[Entries]:
        flagged = []
        for at, column in enumerate(self.columns):
            for rows, features, values, odd in column.encode(frame[column.name].alias("cells")):
                yield Entries(rows, features + self.offsets[at], values)
                if len(odd):
                    unseen[at] += len(odd)
                    flagged += [Entries(odd, flag, 1.0) for flag in self._flags.get(at, ())]
        yield from flagged

    def _named(self, source: Array) -> Table:
        from torchlogit.sources.frames import read_frame

        names = self.wanted()
        numeric = all(field.kind in ("number", "unused") for field in self.fields)
        if not numeric or source.x.shape[1] != len(names):
            raise DataError(
                f"The model was trained on a table, so it needs a file or data frame with the "
                f"columns {listing(names)}."
            )
        if len(names) > 1:
            warn(
                DataWarning,
                f"{source.name} has no column names, so they were taken to be {listing(names)}.",
            )
        values = source.x.dense().double().cpu().numpy()
        return read_frame(pl.DataFrame(values, names, orient="row"), ReadOptions(), source.ranks)


def numbers_of(table: Table, names: Sequence[str]) -> Array:
    """A table as input to a model that was trained on an array."""
    if not {fold(name) for name in names} <= {fold(name) for name in table.columns}:
        raise DataError(
            f"The model was trained on an array, so its columns are {listing(names, 3)}. Name the "
            f"columns of {table.name} so, or pass an array."
        )
    blocks = schema.typed(table, [Field(name, "number") for name in names]).blocks()
    arrays = [np.zeros((0, len(names))), *(block.frame.to_numpy() for block in blocks)]
    return as_array_source(np.concatenate(arrays), table.name)


def _references(options: Options, used: list[Field]) -> dict[str, Any]:
    categories = {fold(field.name): field.name for field in used if field.kind == "category"}
    given = options.reference or {}
    if unknown := [name for name in given if fold(name) not in categories]:
        raise ConfigError(
            f"reference names {listing(unknown)}, but the category columns are "
            f"{listing(categories.values()) or 'none'}."
        )
    return {categories[fold(name)]: level for name, level in given.items()}


def _dense(entries: list[Entries], shape: tuple[int, int], narrow: bool) -> Matrix:
    transposed = np.zeros(shape[::-1], np.float32 if narrow else np.float64)
    for rows, features, values, _ in entries:
        whole = isinstance(features, int) and len(rows) == shape[0]
        transposed[features, slice(None) if whole else rows] = values
    # NumPy's memory, because a long run of torch's aligned allocations fragments the heap.
    x = torch.from_numpy(np.empty(shape, transposed.dtype))
    return Dense(x.copy_(torch.from_numpy(transposed).T))


def _sparse(entries: list[Entries], shape: tuple[int, int], narrow: bool) -> Matrix:
    from scipy import sparse

    def joined(part: int, dtype: Any) -> np.ndarray:
        arrays = [np.broadcast_to(each[part], len(each.rows)) for each in entries]
        return np.concatenate(arrays, dtype=dtype, casting="unsafe")

    values = joined(2, np.float32 if narrow else np.float64)
    matrix = sparse.coo_array((values, (joined(0, np.int32), joined(1, np.int32))), shape).tocsr()
    matrix.eliminate_zeros()
    return Sparse.of(matrix)
