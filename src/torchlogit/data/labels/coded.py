"""A column of labels or groups, as its distinct values and an index into them."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from torchlogit.data.sources.cells import distinct_integers

_STEP = 2**20  # rows at a time, so that long vectors need no wide temporary


@dataclass(frozen=True)
class Coded:
    """A column as its distinct values, None among them if some are missing, and an index."""

    values: list[Any]
    codes: np.ndarray

    @classmethod
    def of(cls, array: np.ndarray) -> "Coded":
        return cls.joined(_factorised(array[at : at + _STEP]) for at in range(0, len(array), _STEP))

    @classmethod
    def joined(cls, parts: Iterable["Coded"]) -> "Coded":
        index: dict[Any, int] = {}
        codes = [np.zeros(0, np.uint8)]
        for part in parts:
            if not index and len(set(part.values)) == len(part.values):  # which is far quicker
                places = list(range(len(part.values)))
                index = dict(zip(part.values, places, strict=True))
            else:
                places = [index.setdefault(value, len(index)) for value in part.values]
            codes.append(_looked_up(places, part.codes))
        return cls(list(index), np.concatenate(codes))

    def recoded(self, values: Sequence[Any]) -> "Coded":
        """With each distinct value replaced, merging those that become equal."""
        return Coded.joined([Coded(list(values), self.codes)])

    def as_text(self) -> "Coded":
        return self.recoded([value if value is None else str(value) for value in self.values])

    def counts(self, active: np.ndarray | None = None) -> np.ndarray:
        return tally(self.codes, len(self.values), active)

    def missing(self) -> np.ndarray | None:
        """Which rows have no value; None if all have one."""
        return self.codes == self.values.index(None) if None in self.values else None

    def indices(self, index: dict[Any, int]) -> np.ndarray:
        return _looked_up([index.get(value, 0) for value in self.values], self.codes)


def tally(codes: np.ndarray, size: int, *weights: np.ndarray | None) -> np.ndarray:
    """The summed product of `weights` for each code."""
    totals = np.zeros(size)
    if size == 2 and all(each is None for each in weights):
        return np.array([len(codes) - (ones := np.count_nonzero(codes)), ones], float)
    for at in range(0, len(codes), _STEP):
        given = [each[at : at + _STEP] for each in weights if each is not None]
        totals += np.bincount(codes[at : at + _STEP], math.prod(given) if given else None, size)
    return totals


def _factorised(array: np.ndarray) -> Coded:
    if array.dtype.kind in "iu" and (found := distinct_integers(array)):
        return Coded(*found)
    if array.dtype.kind in "biufU":
        values, codes = np.unique(array, return_inverse=True)
        return Coded([_plain(value) for value in values.tolist()], codes)
    cells = array.tolist()
    if set(map(type, cells)) != {str}:  # which are plain already
        cells = [_plain(cell) for cell in cells]
    index = {value: place for place, value in enumerate(dict.fromkeys(cells))}
    codes = np.array([index[cell] for cell in cells])
    return Coded(list(index), codes)


def _plain(value: Any) -> Any:
    """A label as a value that a model file can hold; None if it is missing."""
    value = value.item() if isinstance(value, np.generic) else value
    if isinstance(value, float):
        return None if math.isnan(value) else value
    if value is None or isinstance(value, str | int):
        return value
    text = value.decode(errors="replace") if isinstance(value, bytes) else str(value)
    return None if text in ("<NA>", "NaT") else text


def _looked_up(places: list[int], codes: np.ndarray) -> np.ndarray:
    """`places[codes]`, in the narrowest dtype."""
    top = max(places, default=0)
    dtype = np.uint8 if top < 2**8 else np.int16 if top < 2**15 else np.int32
    if places == list(range(len(places))):
        return codes.astype(dtype, copy=False)
    return np.array(places, dtype)[codes]
