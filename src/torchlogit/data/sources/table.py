"""A table as a sequence of blocks, which are kept in memory or read again on each pass."""

import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal, TypeVar

import numpy as np
import polars as pl
import torch

from torchlogit import limits
from torchlogit.data.sources.cells import distinct_integers, fold
from torchlogit.errors import DataError, DataWarning, listing, quote, suggest, warn
from torchlogit.options.groups import ReadOptions
from torchlogit.runtime.process import require_polars_threads
from torchlogit.runtime.ranks import ONE_PROCESS, Ranks

T = TypeVar("T")

STREAM_BYTES = 256 * 2**20  # larger files stream by default: parsed, they take several times this
STREAM_CELLS = 2**25  # and so do text files of more cells, however short those are
ROW_NAMES = "(row names)"  # the first column of a table whose header does not name it
UNNAMED = "(column "  # and then its place
NAMELESS = (UNNAMED, "Unnamed: ")  # how our name for such a column starts, and pandas's
_BITS_AS_SPACES = str.maketrans("01", " \N{EN SPACE}")
_COUNTED_TYPES = (pl.Int8, pl.Int16, pl.Int32, pl.Int64, pl.UInt8, pl.UInt16, pl.UInt32)
_SHARED_CELLS = 2**17  # fewer are coded before the other cores would have started
FEW_CELLS = 5000  # Python is through so few before a library has planned its work


@dataclass(frozen=True)
class Block:
    """Some rows of a table, which know where the user can find them."""

    frame: pl.DataFrame
    index: int  # orders all blocks, on all ranks
    source: str
    numbers: Sequence[int] | np.ndarray  # what the user would call each row
    unit: str = "line"
    derivations: dict[tuple[str, Hashable], Any] = field(
        default_factory=dict, init=False, compare=False
    )

    def cells(self, column: str) -> pl.Series:
        """Under a harmless name: polars would take one such as "^a$" for a pattern."""
        return self.stored[column].alias("cells")

    @cached_property
    def stored(self) -> dict[str, pl.Series]:
        """The columns under their own names, which is quicker where no name is looked at."""
        return dict(zip(self.frame.columns, self.frame.get_columns(), strict=True))

    def numbers_in(self, column: str) -> np.ndarray:
        """A column of floats, with NaN for missing."""
        return self.stored[column].to_numpy()

    @cached_property
    def rows(self) -> np.ndarray:
        """The index of each row, made once for all the columns."""
        return np.arange(self.frame.height)

    def derived(self, column: str, derive: Callable[[pl.Series], T]) -> T:
        """`derive` of a column's cells, kept for the next pass that meets this very block."""
        if (column, derive) not in self.derivations:
            self.derivations[column, derive] = derive(self.cells(column))
        return self.derivations[column, derive]

    def derived_together(
        self, columns: Sequence[str], derive: "Callable[[Block, list[str]], Iterable[T]]"
    ) -> list[T]:
        """As `derived`, for a `derive` that takes many columns at once."""
        if new := [column for column in columns if (column, derive) not in self.derivations]:
            for column, result in zip(new, derive(self, new), strict=True):
                self.derivations[column, derive] = result
        return [self.derivations[column, derive] for column in columns]

    def place(self, row: int, column: str | None = None) -> str:
        """Where the user can find a row, from its index in this block."""
        return _place(self.source, f"{self.unit} {self.numbers[row]}", column)

    def with_column(self, cells: pl.Series) -> "Block":
        """With one column replaced. What was derived from the others is kept."""
        changed = replace(self, frame=self.frame.with_columns(cells))
        kept = {key: value for key, value in self.derivations.items() if key[0] != cells.name}
        changed.derivations.update(kept)
        return changed

    def filter(self, kept: np.ndarray) -> "Block":
        return replace(self, frame=self.frame.filter(kept), numbers=np.asarray(self.numbers)[kept])

    def slice(self, start: int, length: int) -> "Block":
        if length >= self.frame.height and not start:
            return self
        numbers = self.numbers[start : start + length]
        return replace(self, frame=self.frame.slice(start, length), numbers=numbers)


@dataclass
class Table:
    """A `Source` with named columns."""

    name: str
    columns: list[str]
    load: Callable[[], Iterator[Block]]  # this rank's blocks
    read: ReadOptions
    streamed: bool = False
    ranks: Ranks = ONE_PROCESS
    typed: bool = True  # whether the source has types of its own, unlike a text file
    # For each column that declares an order, its categories in that order.
    orders: dict[str, list[Any]] = field(default_factory=dict)
    indexes: set[str] = field(default_factory=set)  # columns that store a frame's index
    categorical: set[str] = field(default_factory=set)  # declared so, though stored as numbers
    faults: dict[str, str] = field(default_factory=dict)  # why a column cannot be used
    rows: int = -1  # known after `collect`
    starts: dict[int, int] = field(default_factory=dict)  # each block's first row, likewise
    _kept: list[Block] | None = None

    def __post_init__(self) -> None:
        check_width(self.name, len(self.columns))
        self._folded: dict[str, str] = {}
        self._twins: dict[str, str] = {}  # for a column, a later one whose name folds alike
        for column in self.columns:
            first = self._folded.setdefault(fold(column, self.read.case_sensitive), column)
            if first != column:
                self._twins[first] = column
            if column.startswith(UNNAMED):  # which the user may still call by its empty name
                self._folded.setdefault("", column)

    @property
    def device(self) -> torch.device:
        return torch.device("cpu")

    def place(self, row: int, column: str | None = None) -> str:
        # A rank that has only some blocks cannot tell which rows they are before `collect`.
        if self.ranks.size == 1 or self.starts:
            for ids, block in self.located():
                if ids[0] <= row <= ids[-1]:
                    return block.place(int(row - ids[0]), column)
        return _place(self.name, f"data row {row + 1}", column)

    def blocks(self) -> Iterator[Block]:
        """This rank's blocks."""
        if self.streamed:
            return self.load()
        if self._kept is None:
            self._kept = list(self.load())
        return iter(self._kept)

    def located(self, active: np.ndarray | None = None) -> Iterator[tuple[np.ndarray, Block]]:
        """Each block's active rows, with their indices in the whole table."""
        stop = 0
        for block in self.blocks():
            start = self.starts.get(block.index, stop)
            stop = start + block.frame.height
            ids = np.arange(start, stop)
            if active is not None and not (kept := active[ids]).all():
                ids = ids[kept]
                block = block.filter(kept)
            if len(ids):
                yield ids, block

    def collect(self, extract: Callable[[Block], T]) -> list[T]:
        """`extract` of every block on every rank, in order. Also counts the rows."""
        mine = [(block.index, block.frame.height, extract(block)) for block in self.blocks()]
        parts = [part for rank in self.ranks.gather(mine) for part in rank]
        parts.sort(key=lambda part: part[0])
        self.rows = 0
        for index, height, _ in parts:
            self.starts[index] = self.rows
            self.rows += height
        return [extracted for _, _, extracted in parts]

    def mapped(self, columns: list[str], change: Callable[[Block], pl.DataFrame]) -> "Table":
        """The same rows, with the `columns` that `change` makes of each block. `orders` stays."""

        def load() -> Iterator[Block]:
            return (replace(block, frame=change(block)) for block in self.blocks())

        return replace(self, columns=columns, load=load, _kept=None)

    def has(self, name: str) -> bool:
        return fold(name, self.read.case_sensitive) in self._folded

    def find(self, names: Sequence[str], role: str) -> list[str]:
        """The table's own spelling of each name. `role` tells the user why it is needed."""
        columns = self._first_matches(names, role)
        self.refuse_unusable(columns)
        return columns

    def find_all(self, names: Sequence[str], role: str) -> list[str]:
        """As `find`, but with every column of each name."""
        wanted = {self._fold(name) for name in self._first_matches(names, role)}
        return [column for column in self.columns if wanted and self._fold(column) in wanted]

    def refuse_unusable(self, columns: Iterable[str]) -> None:
        """A column with a fault, or two of one name, do no harm until one is needed."""
        for column in columns:
            if column in self.faults:
                raise DataError(self.faults[column])
            if (twin := self._twins.get(column)) is not None:
                first, second = column.strip(), twin.strip()
                remedy = (
                    "Rename one" if first == second else "Rename one, or set read.case_sensitive"
                )
                raise DataError(
                    f"{self.name} has duplicate columns, {quote(first)} and {quote(second)}. "
                    f"{remedy}."
                )

    def _fold(self, name: str) -> str:
        return fold(name, self.read.case_sensitive)

    def _first_matches(self, names: Sequence[str], role: str) -> list[str]:
        found = [self._folded.get(fold(name, self.read.case_sensitive)) for name in names]
        columns = [column for column in found if column is not None]
        if len(columns) < len(names):
            absent = [name for name in dict.fromkeys(names) if not self.has(name)]
            raise self._no_such_columns(absent, columns, role)
        for name, column in zip(names, columns, strict=True):
            if name not in ("", column) and fold(name, True) != fold(column, True):
                example = f"{quote(column)} for {quote(name)}"
                warn(DataWarning, f"{self.name}: matched across case, such as {example}.")
                break
        return columns

    def _no_such_columns(self, absent: list[str], matched: list[str], role: str) -> DataError:
        message = f"{self.name} has no column {listing(absent)} ({role}). "
        taken = set(matched)
        if others := [column for column in self.columns if column not in taken]:
            message += suggest(absent[0], others)
        if "," in absent[0]:
            message += " For several columns, write a list: '[a, b]'."
        if not self.typed:
            message += " If the file has no header, give read.names or set read.header to false."
        return DataError(message)


def check_width(table: str, columns: int) -> None:
    if columns > limits.COLUMNS:
        raise DataError(f"{table} has {columns:,} columns; the limit is {limits.COLUMNS:,}.")


def unique_names(names: Sequence[str]) -> list[str]:
    """Names that a frame can hold.

    A column with no name is called by its place. A repeat gets trailing spaces, so that it still
    folds alike.
    """
    seen: Counter[str] = Counter()
    unique = []
    for place, given in enumerate(names, 1):
        name = given or f"{UNNAMED}{place})"
        stem = name.rstrip(" ")
        # A number in binary, written in two kinds of space, stays short however many there are.
        padding = f"{seen[stem]:b}".translate(_BITS_AS_SPACES)
        unique.append(stem + padding if seen[stem] else name)
        seen[stem] += 1
    return unique


def distinct(cells: pl.Series) -> tuple[list[Any], np.ndarray]:
    """A column's different values in order, then None if any is missing, and each row's index."""
    if isinstance(cells.dtype, pl.String) and len(cells) <= FEW_CELLS:
        return _few_texts(cells.to_list())
    require_polars_threads()
    if isinstance(cells.dtype, pl.String):
        return _many_texts(cells)
    are_whole = cells.dtype in _COUNTED_TYPES and len(cells) and not cells.has_nulls()
    if are_whole and (found := distinct_integers(cells.to_numpy())):
        return found[0], found[1].astype(np.int32)
    if cells.dtype.is_float():
        cells = cells.fill_nan(None)
    values = cells.drop_nulls().unique().sort().to_list()
    codes = (cells.rank("dense").cast(pl.Int32) - 1).fill_null(len(values))
    return [*values, None] if cells.has_nulls() else values, codes.to_numpy()


def _few_texts(cells: list[str | None]) -> tuple[list[str | None], np.ndarray]:
    different = set(cells)
    values: list[str | None] = [*sorted(cell for cell in different if cell is not None)]
    if None in different:
        values.append(None)
    places = dict(zip(values, range(len(values)), strict=True))
    return values, np.fromiter(map(places.__getitem__, cells), np.int32, len(cells))


def coded_texts(cells: pl.Series) -> tuple[pl.Series, pl.Series]:
    """The different texts in no fixed order, and each cell's index among them, or null."""
    categories = pl.Categories.random()  # of our own, so that none is added to the caller's
    coding = pl.col("cells").cast(pl.Categorical(categories))
    # The streaming engine shares a long column among the cores.
    engine: Literal["streaming", "in-memory"] = (
        "streaming" if len(cells) > _SHARED_CELLS else "in-memory"
    )
    coded = cells.to_frame("cells").lazy().select(coding).collect(engine=engine).to_series()
    return categories.to_series(), coded.to_physical()


def _many_texts(cells: pl.Series) -> tuple[list[str | None], np.ndarray]:
    texts, unsorted = coded_texts(cells)
    order = texts.arg_sort()
    places = np.arange(len(texts) + 1, dtype=np.int32)
    places[order.to_numpy()] = places[:-1].copy()
    values = texts.gather(order).to_list()
    codes = places[unsorted.fill_null(len(texts)).to_numpy()]
    return [*values, None] if cells.has_nulls() else values, codes


def _place(source: str, row: str, column: str | None) -> str:
    if column is None:
        return f"{source}, {row}"
    return f"{source}, {row}, column {quote(column)}"


def chunks_of(
    table: Table, active: np.ndarray | None, most_rows: int
) -> Iterator[tuple[np.ndarray, Block]]:
    """As `table.located`, with each block cut into equal parts of at most `most_rows`."""
    for ids, block in table.located(active):
        start = 0
        for part in np.array_split(ids, math.ceil(len(ids) / most_rows)):
            yield part, block.slice(start, len(part))
            start += len(part)
