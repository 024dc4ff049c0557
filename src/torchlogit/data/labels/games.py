"""Games between two items: who played, who won, and whether the items can all be compared."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from scipy import sparse
from scipy.sparse import csgraph

from torchlogit.core.matrix.sparse import Sparse
from torchlogit.data.features.conversion import as_array
from torchlogit.data.labels import targets
from torchlogit.data.labels.coded import Coded
from torchlogit.data.labels.label_columns import LabelColumn, LabelRules
from torchlogit.data.labels.reading import read_columns
from torchlogit.data.labels.roles import read_roles
from torchlogit.data.sources.arrays import Array, as_array_source
from torchlogit.data.sources.cells import distinct_integers, key
from torchlogit.data.sources.opening import is_frame, open_source
from torchlogit.data.sources.table import Table
from torchlogit.errors import DataError, DataWarning, count, listing, quote, warn
from torchlogit.options.groups import Options
from torchlogit.options.keywords import Label
from torchlogit.runtime.ranks import ONE_PROCESS


@dataclass(frozen=True)
class Games:
    """Each array has a value for every game."""

    items: list[Label]
    first: np.ndarray  # an index into the items
    second: np.ndarray
    outcomes: np.ndarray  # the first item's share of the win
    covariates: sparse.csr_array
    names: list[str]  # of the covariates
    beside: dict[str, np.ndarray]  # weights, offsets and groups, by the keyword of `fit`

    @classmethod
    def read(
        cls, data: object, players: Sequence[str], y: object, x: object, options: Options
    ) -> "Games":
        """`players` names two columns of the data. `x` is covariates, or their columns' names."""
        columns = read_columns(data, y, options, ONE_PROCESS, wanted=players)
        table, active = columns.source, targets.usable_rows(columns)
        if not isinstance(table, Table) or len(columns.labels) > 1:
            raise DataError(f"{table.name} must be a table of games, each with one outcome.")
        ((name, labels),) = columns.labels.items()
        outcomes = _outcomes(labels, columns.where(name))
        named = dict(zip(("first", "second"), table.find(players, "an item"), strict=True))
        sides = [*read_roles(table, [], named, LabelRules())[1].values()]
        for role, side in zip(named, sides, strict=True):
            if isinstance(side, Coded) and (missing := side.missing()) is not None:
                replace(columns.rows, columns=named).refuse(role, missing, active, "is missing")
        columns.rows.units(active, options, training=True)  # which refuses a missing group
        items, (first, second) = _items(sides, options.read.case_sensitive)
        alone = (first == second) & (True if active is None else active)
        if alone.any():
            games = count(int(alone.sum()), "game")
            warn(DataWarning, f"{table.name}: left out {games} of an item against itself.")
            active = ~alone if active is None else active & ~alone
        kept = slice(None) if active is None else active
        if active is not None:
            playing, places = np.unique([first[kept], second[kept]], return_inverse=True)
            items, (first, second) = [items[at] for at in playing], places.reshape(2, -1)
        covariates, names = _covariates(table, x, options)
        beside = {
            role: (values.codes if isinstance(values, Coded) else values)[kept]
            for role, values in columns.rows.values.items()
        }
        covariates = covariates if active is None else covariates[active]
        return cls(items, first, second, outcomes[kept].astype(float), covariates, names, beside)

    def played(self, *, weighted: bool) -> np.ndarray:
        """Return how many games each item had."""
        weights = self.beside.get("sample_weight") if weighted else None
        first, second = (
            np.bincount(s, weights, len(self.items)) for s in (self.first, self.second)
        )
        total = first + second
        return total if (total % 1).any() else total.astype(np.int64)

    def unordered(self) -> "Games":
        """Return the same games, each with its earlier item first. They must have no covariates."""
        first, second = np.minimum(self.first, self.second), np.maximum(self.first, self.second)
        outcomes = np.where(first == self.first, self.outcomes, 1 - self.outcomes)
        return replace(self, first=first, second=second, outcomes=outcomes)

    def pooled(self) -> "Games":
        """Return a game for each pair, whose weight counts theirs. They must have nothing else."""
        size = len(self.items)
        pairs = self.first * size + self.second
        values, codes = distinct_integers(pairs) or np.unique(pairs, return_inverse=True)
        weights = self.beside.get("sample_weight")
        games = np.bincount(codes, weights).astype(float)
        wins = np.bincount(codes, self.outcomes if weights is None else weights * self.outcomes)
        first, second = np.divmod(values, size)
        nothing = sparse.csr_array((len(games), 0))
        return Games(self.items, first, second, wins / games, nothing, [], {"sample_weight": games})

    def matrix(self) -> sparse.csr_array:
        """Return a row for each game: 1 for its first item, -1 for the other, and covariates."""
        games = len(self.first)
        places = np.stack([self.first, self.second], 1).ravel().astype(np.int32)
        parts = (
            np.tile([1.0, -1.0], games),
            places,
            np.arange(0, 2 * games + 1, 2, dtype=np.int32),
        )
        sides = sparse.csr_array(parts, (games, len(self.items)))
        sides.sum_duplicates()
        return sparse.hstack([sides, self.covariates], "csr") if self.names else sides

    def apart(self, *, by_wins: bool) -> list[Label]:
        """Return the items outside the largest group in which all can be compared.

        They can if a chain of games joins them, or `by_wins` if a chain of wins runs each way. Then
        alone is the likelihood's maximum finite (Ford, 1957).
        """
        won, lost = self.outcomes > 0, self.outcomes < 1
        winners = np.concatenate([self.first[won], self.second[lost]])
        losers = np.concatenate([self.second[won], self.first[lost]])
        shape = (len(self.items),) * 2
        wins = sparse.coo_array((np.ones(len(winners), bool), (winners, losers)), shape)
        groups = csgraph.connected_components(wins, connection="strong" if by_wins else "weak")[1]
        return [self.items[at] for at in np.flatnonzero(groups != np.bincount(groups).argmax())]


def _outcomes(labels: LabelColumn, where: str) -> np.ndarray:
    try:
        return targets.yes_shares(labels, where)
    except DataError:
        found = listing(labels.values, 5) if isinstance(labels, Coded) else "other numbers"
        raise DataError(
            f"{where} holds {found}, but an outcome must be 1 if the first item won, 0 if it lost, "
            "or 0.5 for a tie."
        ) from None


def _items(
    sides: Sequence[Coded | np.ndarray], case_sensitive: bool
) -> tuple[list[Label], list[np.ndarray]]:
    """Return the items in the order of their names, and each side's index into them."""
    both = Coded.joined(side for side in sides if isinstance(side, Coded))
    keys = [key(value, case_sensitive) or "" for value in both.values]
    spellings = dict(zip(reversed(keys), reversed(both.values), strict=True))
    places = {each: at for at, each in enumerate(sorted(spellings))}
    codes = np.array([places[each] for each in keys])[both.codes]
    return [spellings[each] for each in places], np.split(codes, 2)


def _covariates(table: Table, x: object, options: Options) -> tuple[sparse.csr_array, list[str]]:
    names: list[str] = []
    if x is None or (isinstance(x, list) and not x):
        return sparse.csr_array((table.rows, 0)), names
    if isinstance(x, list) and all(isinstance(each, str) for each in x):
        names = table.find(x, "a covariate")
        source: Array | Table = table
    elif is_frame(x):
        source = open_source(x, options.read, [])
    else:
        source = as_array_source(np.asarray(x)[:, None] if np.ndim(x) == 1 else x)  # type: ignore[arg-type]
    if isinstance(source, Table):
        names = names or source.columns
        source = as_array(source, names)
    if source.rows != table.rows:
        raise DataError(f"There are {count(table.rows, 'game')}, but x has {source.rows:,} rows.")
    matrix = source.x.cast(torch.float64)
    values = matrix.scipy() if isinstance(matrix, Sparse) else matrix.values.detach().cpu().numpy()
    names = names or [f"x{at}" for at in range(matrix.shape[1])]
    values = sparse.csr_array(values)
    if len(odd := np.flatnonzero(~np.isfinite(values.data))):
        place = table.place(int(values.indptr.searchsorted(odd[0], "right")) - 1)
        raise DataError(
            f"{place}: the covariate {quote(names[values.indices[odd[0]]])} is missing or infinite."
        )
    return values, names
