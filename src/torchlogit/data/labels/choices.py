"""Rows that compete in sets: checking the sets, and making the rivals that a fit reads."""

from collections.abc import Iterator

import numpy as np
import torch

from torchlogit.core.matrix.chunk import Chunk, join
from torchlogit.data.labels.labelled import LabelledData, row_index
from torchlogit.errors import DataError, DataWarning, count, listing, quote, warn

_NAMED = 5  # sets in one message
_FEWEST_RIVALS = 1024  # in a chunk, or its time would go on Python


def check_sets(data: LabelledData) -> None:
    """Refuse labels or weights that do not make one choice from each set."""
    if data.multilabel or data.soft or len(data.classes) != 2:
        raise DataError(
            f"{data.name}: with choice, one label must mark each set's chosen row and another the "
            "rest. So there must be a row for each alternative, and no probabilities or counts."
        )
    chosen, label = _chosen_in_each(data), quote(data.classes[1])
    if (faulty := chosen != 1).any():
        none = bool((chosen == 0).any())
        raise DataError(
            f"{data.name}: {'no row' if none else 'more than one row'} is {label} in "
            f"{_named(data, chosen == 0 if none else faulty)}. Each set needs exactly one chosen "
            "row. Correct the labels or positive, or leave such sets out."
        )
    if data.weights is not None:
        weights = data.weights[data.index]
        if (uneven := weights != data.weights[_chosen_rows(data)]).any():
            raise DataError(
                f"{data.name}: sample_weight differs within {_named(data, uneven)}. A set has one "
                "weight, which all its rows must carry."
            )


def with_whole_choices(data: LabelledData) -> LabelledData:
    """Leave out the sets whose chosen row has itself been left out."""
    lost = _chosen_in_each(data) == 0
    if not lost.any():
        return data
    if lost.all():
        raise DataError(f"{data.name}: every chosen row has a missing value.")
    warn(DataWarning, f"{data.name}: left out {_named(data, lost)}, as the chosen row has gone.")
    kept = data.mask.copy()
    kept[data.index] = ~lost
    return data.subset(kept)


def rivals(chunks: list[Chunk], data: LabelledData) -> Iterator[Chunk]:
    """Yield the encoded rows as `core/families/choice.py` describes them.

    A set goes whole to the rank that has its chosen row.
    """
    rows, chosen = np.flatnonzero(data.mask), _chosen_rows(data)
    rows, chosen = rows[rows != chosen], chosen[rows != chosen]
    order = chosen.argsort(kind="stable")
    rows, chosen = rows[order], chosen[order]
    sizes = np.bincount(chosen, minlength=len(data.targets))
    is_weighted = data.weights is not None or sizes.max() > 1
    store = _Store(chunks, len(data.targets))
    mine = store.has(chosen)
    if data.source.ranks.size > 1:
        wanted_elsewhere = rows[~mine & store.has(rows)]
        sent = (
            [store.take(wanted_elsewhere).moved(torch.Tensor.cpu)] if len(wanted_elsewhere) else []
        )
        received = [part for rank in data.source.ranks.gather(sent) for part in rank]
        home = chunks[0].targets.device if chunks else "cpu"
        store = _Store([*(c.moved(lambda t: t.to(home)) for c in received), *chunks], len(sizes))
    rows, chosen = rows[mine], chosen[mine]
    step = max([_FEWEST_RIVALS, *map(len, chunks)])
    cuts = np.unique(chosen.searchsorted(chosen[::step]))[1:]
    for own, theirs in zip(np.split(rows, cuts), np.split(chosen, cuts), strict=True):
        if not len(own):
            continue
        rival, best = store.take(own), store.take(theirs)
        firsts = torch.from_numpy(np.diff(theirs, prepend=-1) > 0).to(
            best.targets.device, torch.uint8
        )
        shares = best.weighted(torch.from_numpy(1 / sizes[theirs]).to(firsts.device))
        offset = None if rival.offset is None or best.offset is None else rival.offset - best.offset
        x = rival.x.less(best.x)
        yield Chunk(x, firsts, shares if is_weighted else None, best.ids, offset, in_sets=True)


class _Store:
    """Chunks whose rows can be taken by their ids, in any order."""

    def __init__(self, chunks: list[Chunk], rows: int) -> None:
        self.chunks = chunks
        self.owners, self.places = np.full(rows, -1, np.int32), np.zeros(rows, np.int64)
        for at, chunk in enumerate(chunks):
            self.owners[row_index(chunk.ids)] = at
            self.places[row_index(chunk.ids)] = np.arange(len(chunk))

    def has(self, ids: np.ndarray) -> np.ndarray:
        return self.owners[ids] >= 0

    def take(self, ids: np.ndarray) -> Chunk:
        order = self.owners[ids].argsort(kind="stable")
        runs = np.split(ids[order], np.flatnonzero(np.diff(self.owners[ids][order])) + 1)
        parts = [_rows(self.chunks[self.owners[run[0]]], self.places[run]) for run in runs]
        return _rows(join(parts), order.argsort()) if parts[1:] else parts[0]


def _rows(chunk: Chunk, places: np.ndarray) -> Chunk:
    return chunk.take(torch.from_numpy(places).to(chunk.targets.device))


def _sets(data: LabelledData) -> np.ndarray:
    assert data.units.sets is not None
    return data.units.sets.codes[data.index].astype(np.int64)


def _chosen_in_each(data: LabelledData) -> np.ndarray:
    """Return for each active row how many are chosen in its set."""
    sets = _sets(data)
    return np.bincount(sets, data.targets[data.index])[sets]


def _chosen_rows(data: LabelledData) -> np.ndarray:
    """Return for each active row the id of its set's chosen row."""
    sets, is_chosen = _sets(data), data.targets[data.index] == 1
    ids = np.zeros(sets.max(initial=0) + 1, np.int64)
    ids[sets[is_chosen]] = np.flatnonzero(data.mask)[is_chosen]
    return ids[sets]


def _named(data: LabelledData, marked: np.ndarray) -> str:
    """Name the sets of some of the active rows."""
    assert data.units.sets is not None
    names = [data.units.sets.values[code] for code in dict.fromkeys(_sets(data)[marked].tolist())]
    return f"{count(len(names), 'set')} ({listing(names, _NAMED)})"
