"""Text as TF-IDF: a feature for each word or n-gram."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any

import numpy as np
import polars as pl

from torchlogit.data.columns.tokens import Tokeniser
from torchlogit.data.features.graph import Graph, not_exportable
from torchlogit.data.features.terms.oddities import Oddities, Oddity, blank_notes
from torchlogit.data.features.terms.protocol import (
    Encoding,
    Entries,
    OfOneColumn,
    Tally,
    merge_tallies,
)
from torchlogit.data.sources.table import Block
from torchlogit.errors import DataWarning, count, quote, warn

_VOCABULARY = 2**18  # rarer words add little, and every word is saved with the model
# A script with no spaces gives several overlapping pieces for each word. Those that only one row
# has would outweigh, by their number and their rarity, the pieces that rows share.
_LONE_FRAGMENT = 0.5
_UNKNOWN_SHARE = 0.01  # of the rows; in fewer, texts with no known word are ordinary


@dataclass(frozen=True)
class Text(OfOneColumn):
    """Counts times inverse document frequency, scaled to unit length in each row."""

    name: str
    words: list[str]
    idf: list[float]
    tokeniser: Tokeniser
    blank_share: float | None  # of the training rows, unless the model file lacked it

    standardised = ()
    entries = 1

    @classmethod
    def restore(cls, name: str, tokeniser: dict[str, Any], **state: Any) -> "Text":
        words, chars = (tokeniser[key] and tuple(tokeniser[key]) for key in ("words", "chars"))
        return cls(name, tokeniser=Tokeniser(words, chars, tokeniser["unspaced"]), **state)

    @property
    def width(self) -> int:
        return len(self.words)

    @property
    def features(self) -> list[str]:
        return [f"{self.name}:{word}" for word in self.words]

    def encode(self, block: Block) -> Encoding:
        """New words are ordinary in new text, so they are skipped."""
        counted = block.derived(self.name, self.tokeniser)
        known = counted.of_known(self._vocabulary)
        known.sort_indices()
        rows, places = known.tocoo().coords
        values = known.data * self._idf[places]
        lengths = np.sqrt(np.bincount(rows, values**2))
        unknown = (np.diff(known.indptr) == 0) & (np.diff(counted.matrix.indptr) > 0)
        return Encoding([Entries(rows, places, values / lengths[rows])], unknown.nonzero()[0])

    def inspect(self, block: Block, encoding: Encoding) -> Oddities:
        lengths = np.diff(block.derived(self.name, self.tokeniser).matrix.indptr)
        blank = int(np.count_nonzero(lengths == 0))
        return Counter({Oddity.UNSEEN: len(encoding.unseen), Oddity.BLANK: blank})

    def notes(self, oddities: Oddities, rows: int) -> Iterator[str]:
        yield from blank_notes(oddities, rows, self.blank_share)
        if (unknown := oddities[Oddity.UNSEEN]) >= _UNKNOWN_SHARE * rows:
            yield f"{count(unknown, 'row')} with no word known from training, scored as blank."

    def describe(self) -> str:
        plain = self.tokeniser.chars is None and self.tokeniser.words == (1, 1)
        return f"{count(self.width, 'word' if plain else 'n-gram')}, TF-IDF"

    def state(self) -> dict[str, Any]:
        return {
            "words": self.words,
            "idf": self.idf,
            "tokeniser": asdict(self.tokeniser),
            "blank_share": self.blank_share,
        }

    def onnx(self, graph: Graph, weight: np.ndarray) -> str:
        raise not_exportable(self.columns)

    @cached_property
    def _vocabulary(self) -> pl.Enum:
        return pl.Enum(self.words)

    @cached_property
    def _idf(self) -> np.ndarray:
        return np.array(self.idf)


@dataclass(frozen=True)
class TextLearner:
    """Its summary has the weight of the rows that hold each word, and under None of the blank."""

    name: str
    tokeniser: Tokeniser

    def summarise(self, block: Block, weights: np.ndarray) -> Tally:
        words, counts = block.derived(self.name, self.tokeniser)
        totals = weights @ counts.sign()
        tally = dict(zip(words.to_list(), totals.tolist(), strict=True))
        tally[None] = float(weights[np.diff(counts.indptr) == 0].sum())
        return tally

    def merge(self, ours: Tally, theirs: Tally) -> Tally:
        return merge_tallies(ours, theirs)

    def learn(self, summary: Tally, total_weight: float) -> Text:
        words = sorted(word for word in summary if word is not None)
        if len(words) > _VOCABULARY:
            kept = f"{_VOCABULARY:,} of {len(words):,} words"
            warn(DataWarning, f"Column {quote(self.name)}: kept the commonest {kept}.")
            commonest_first = sorted(words, key=lambda word: -summary[word])
            words = sorted(commonest_first[:_VOCABULARY])
        documents = np.array([summary[word] for word in words])
        idf = np.log((1 + total_weight) / (1 + documents)) + 1  # smoothed, as scikit-learn's is
        idf[(documents <= 1) & self.tokeniser.are_fragments(words)] *= _LONE_FRAGMENT
        return Text(self.name, words, idf.tolist(), self.tokeniser, summary[None] / total_weight)
