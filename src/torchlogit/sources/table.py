"""A table as a sequence of blocks, which are kept in memory or read again on each pass."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import polars as pl

from torchlogit import limits
from torchlogit.errors import DataError, DataWarning, listing, quote, suggest, warn
from torchlogit.options.groups import ReadOptions
from torchlogit.runtime.ranks import ONE_PROCESS, Ranks
from torchlogit.sources.cells import fold

STREAM_BYTES = 256 * 2**20


@dataclass(frozen=True)
class Block:
    frame: pl.DataFrame
    index: int  # among all blocks, on all ranks
    source: str
    numbers: Sequence[int] | np.ndarray  # what the user would call each row
    unit: str = "line"

    def cells(self, column: str) -> pl.Series:
        """Under a harmless name: polars would take one such as "^a$" for a pattern."""
        return self.frame.get_column(column).alias("cells")

    def place(self, row: int, column: str) -> str:
        return f"{self.source}, {self.unit} {self.numbers[row]}, column {quote(column)}"


@dataclass
class Table:
    name: str
    columns: list[str]
    load: Callable[[], Iterator[Block]]  # this rank's blocks
    read: ReadOptions
    streamed: bool = False
    ranks: Ranks = ONE_PROCESS
    typed: bool = True  # whether the source has types of its own, unlike a text file
    rows: int = -1  # known after `collect`
    starts: dict[int, int] = field(default_factory=dict)
    _kept: list[Block] | None = None

    def __post_init__(self) -> None:
        if len(self.columns) > limits.COLUMNS:
            raise DataError(
                f"{self.name} has {len(self.columns):,} columns; the limit is {limits.COLUMNS:,}."
            )
        self._folded: dict[str, str] = {}
        for name in self.columns:
            folded = fold(name, self.read.case_sensitive)
            if (first := self._folded.get(folded)) is not None:
                remedy = "" if first == name else ", or set read.case_sensitive"
                raise DataError(
                    f"{self.name} has duplicate columns, {quote(first)} and {quote(name)}. "
                    f"Rename one{remedy}."
                )
            self._folded[folded] = name

    def blocks(self) -> Iterator[Block]:
        if self.streamed:
            return self.load()
        if self._kept is None:
            self._kept = list(self.load())
        return iter(self._kept)

    def located(self, active: np.ndarray | None = None) -> Iterator[tuple[np.ndarray, Block]]:
        """Each block's active rows, with their places in the whole table."""
        start = 0
        for block in self.blocks():
            start = self.starts.get(block.index, start)
            ids = np.arange(start, start := start + block.frame.height)
            if active is not None and not (kept := active[ids]).all():
                numbers = np.asarray(block.numbers)[kept]
                ids, block = (
                    ids[kept],
                    replace(block, frame=block.frame.filter(kept), numbers=numbers),
                )
            if len(ids):
                yield ids, block

    def collect(self, extract: Callable[[Block], Any]) -> list[Any]:
        """`extract` of every block on every rank, in order. Also counts the rows."""
        mine = [(block.index, block.frame.height, extract(block)) for block in self.blocks()]
        parts = sorted(
            (part for rank in self.ranks.gather(mine) for part in rank), key=lambda p: p[0]
        )
        self.rows = 0
        for index, height, _ in parts:
            self.starts[index] = self.rows
            self.rows += height
        return [extracted for *_, extracted in parts]

    def mapped(self, columns: list[str], change: Callable[[Block], pl.DataFrame]) -> "Table":
        def load() -> Iterator[Block]:
            return (replace(block, frame=change(block)) for block in self.blocks())

        return replace(self, columns=columns, load=load, _kept=None)

    def has(self, name: str) -> bool:
        return fold(name, self.read.case_sensitive) in self._folded

    def find(self, names: Sequence[str], role: str) -> list[str]:
        """The table's own spelling of each name."""
        found = {name: self._folded.get(fold(name, self.read.case_sensitive)) for name in names}
        if absent := [name for name, column in found.items() if column is None]:
            others = [column for column in self.columns if column not in found.values()]
            raise DataError(
                f"{self.name} has no column {listing(absent)} ({role}). "
                + (suggest(absent[0], others) if others else "")
                + " For several columns, write a list: '[a, b]'." * ("," in absent[0])
                + " If the file has no header, give read.names." * (not self.typed)
            )
        if respelt := [(n, c) for n, c in found.items() if c and fold(n, True) != fold(c, True)]:
            name, column = respelt[0]
            warn(
                DataWarning,
                f"{self.name}: matched across case, such as {quote(column)} for {quote(name)}.",
            )
        return [found[name] or name for name in names]


def distinct(cells: pl.Series) -> tuple[list[Any], np.ndarray]:
    """A column's different values, None among them if any is missing, and each row's index."""
    if cells.dtype.is_float():
        cells = cells.fill_nan(None)
    values = cells.drop_nulls().unique().sort()
    if cells.dtype == pl.String:
        codes = cells.cast(pl.Enum(values)).to_physical().cast(pl.Int32)
    else:
        codes = cells.rank("dense").cast(pl.Int32) - 1
    return values.to_list() + [None] * cells.has_nulls(), codes.fill_null(len(values)).to_numpy()
