"""A yes/no column under a penalty, encoded as the column of 0 and 1 that it stands for."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from torchlogit.data.features.graph import Graph
from torchlogit.data.features.terms.category import Category, are_answers
from torchlogit.data.features.terms.protocol import Encoding, Entries, Reference
from torchlogit.data.sources.table import Block

_ANSWERS = 2


@dataclass(frozen=True)
class Flag(Category):
    """One standardised feature, for the answer that is not the baseline.

    As for a number, a missing answer becomes the mean, with an indicator if training had any.
    """

    low: float = 0.0  # the feature's value for the baseline
    high: float = 1.0
    indicator: bool = False
    is_scaled: bool = False  # whether `scaled` made it

    @classmethod
    def of(cls, category: Category) -> Category:
        """Return a category as a flag, if it is one."""
        answers = [level for level in category.levels if level is not None]
        if len(answers) != _ANSWERS or category.baseline >= _ANSWERS or not are_answers(answers):
            return category
        known = (category.name, category.levels, category.shares, None, category.case_sensitive)
        return cls(*known, category.baseline, indicator=len(category.levels) > _ANSWERS)

    @property
    def standardised(self) -> tuple[int, ...]:  # type: ignore[override]
        return () if self.is_scaled else (0,)

    @property
    def width(self) -> int:
        return 1 + self.indicator

    @property
    def features(self) -> list[str]:
        name = self._feature(1 - self.baseline)
        own = f"scaled({name})" if self.is_scaled else name
        return [own, self._feature(_ANSWERS)] if self.indicator else [own]

    def scaled(self, *, centred: bool) -> "Flag":
        """Standardise the feature itself, for the reason that `Curve.scaled` gives."""
        share = self._share
        deviation = (share * (1 - share)) ** 0.5
        origin = share * centred
        return replace(self, low=-origin / deviation, high=(1 - origin) / deviation, is_scaled=True)

    def reference_level(self) -> Reference:
        level = str(self.levels[self.baseline])
        return Reference(level, self._feature(self.baseline), None, levels=1)

    def stand_in(self) -> np.ndarray:
        return self._by_level[-1]

    def encode(self, block: Block) -> Encoding:
        places = self.places(block)
        seen = (places >= 0).nonzero()[0]
        entries = [Entries(seen, 0, self._by_level[places[seen], 0])]
        if self.indicator:
            entries.append(Entries((places == _ANSWERS).nonzero()[0], 1, 1.0))
        return Encoding(entries, (places < 0).nonzero()[0])

    def state(self) -> dict[str, Any]:
        own = ("low", "high", "indicator", "is_scaled")
        return super().state() | {name: getattr(self, name) for name in own}

    def onnx(self, graph: Graph, weight: np.ndarray) -> str:
        return self._onnx_lookup(graph, self._by_level @ weight[: self.width])

    @property
    def _share(self) -> float:
        """Of the rows that have an answer, those that have the feature's."""
        return self.shares[1 - self.baseline] / sum(self.shares[:_ANSWERS])

    @cached_property
    def _by_level(self) -> np.ndarray:
        """The features of each level, and last of an unseen one. (levels + 1, features)"""
        table = np.zeros((len(self.levels) + 1, self.width))
        table[:, 0] = self.low + self._share * (self.high - self.low)
        table[[self.baseline, 1 - self.baseline], 0] = self.low, self.high
        table[_ANSWERS, 1:] = 1
        return table
