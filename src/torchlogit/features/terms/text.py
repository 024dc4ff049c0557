"""Text as TF-IDF: a feature for each word."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import polars as pl

from torchlogit.errors import DataWarning, count, quote, warn
from torchlogit.features.graph import Graph, not_exportable
from torchlogit.features.terms.protocol import Encoding, Entries, Tally
from torchlogit.sources.table import Block, distinct

_VOCABULARY = 2**18  # rarer words add little, and every word is saved with the model


@dataclass(frozen=True)
class Text:
    """Word counts times inverse document frequency, scaled to unit length in each row."""

    name: str
    words: list[str]
    idf: list[float]

    standardised = ()
    unseen_noun = "a word"

    @property
    def columns(self) -> list[str]:
        return [self.name]

    @property
    def features(self) -> list[str]:
        return [f"{self.name}:{word}" for word in self.words]

    def dropped_feature(self) -> None:
        return None

    def stand_in(self) -> None:
        return None

    def encode(self, block: Block) -> Encoding:
        """New words are ordinary in new text, so they are skipped and not reported."""
        index = pl.col("word").cast(pl.Enum(self.words), strict=False).to_physical().cast(pl.Int32)
        known = _words(block.cells(self.name)).with_columns(index).drop_nulls()
        counts = known.group_by("row", "word").len().sort("row", "word")
        rows, words, times = (column.to_numpy() for column in counts)
        values = times * np.array(self.idf)[words]
        lengths = np.sqrt(np.bincount(rows, values**2))
        return Encoding([Entries(rows, words, values / lengths[rows])])

    def describe(self) -> str:
        return f"{count(len(self.words), 'word')}, TF-IDF"

    def state(self) -> dict[str, Any]:
        return {"words": self.words, "idf": self.idf}

    def onnx(self, graph: Graph, weight: np.ndarray) -> str:
        raise not_exportable(self.columns)


@dataclass(frozen=True)
class TextLearner:
    """Its tally has, for each word, the weight of the rows that hold it."""

    name: str

    def count(self, block: Block, weights: np.ndarray, tally: Tally) -> None:
        pairs = _words(block.cells(self.name)).unique(maintain_order=True)
        words, codes = distinct(pairs["word"])
        totals = np.bincount(codes, weights[pairs["row"].to_numpy()]).tolist()
        tally.update(dict(zip(words, totals, strict=True)))

    def learn(self, tally: Tally, total_weight: float) -> Text:
        commonest_first = sorted(tally, key=lambda word: (-tally[word], word))
        words = sorted(commonest_first[:_VOCABULARY])
        if len(words) < len(tally):
            kept = f"{len(words):,} of {len(tally):,} words"
            warn(DataWarning, f"Column {quote(self.name)}: kept the commonest {kept}.")
        documents = np.array([tally[word] for word in words])
        idf = np.log((1 + total_weight) / (1 + documents)) + 1  # smoothed, as scikit-learn's is
        return Text(self.name, words, idf.tolist())


def _words(cells: pl.Series) -> pl.DataFrame:
    """A (row, word) pair for each word in each cell."""
    words = cells.str.normalize("NFC").str.to_lowercase().str.extract_all(r"\w+")
    return pl.DataFrame({"word": words}).with_row_index("row").explode("word").drop_nulls()
