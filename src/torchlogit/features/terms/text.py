"""Text as TF-IDF: a feature for each word."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import polars as pl

from torchlogit.errors import DataWarning, count, quote, warn
from torchlogit.features.graph import Graph, not_exportable
from torchlogit.features.terms.protocol import Encoding, Entries, Tally
from torchlogit.sources.table import Block

if TYPE_CHECKING:
    from scipy.sparse import csr_array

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
        words, counts = block.derived(self.name, _word_counts)
        features = words.cast(pl.Enum(self.words), strict=False).to_physical()
        known = counts @ _indicators(features, features.is_not_null(), len(self.words))
        known.sort_indices()
        rows, places = known.tocoo().coords
        values = known.data * np.array(self.idf)[places]
        lengths = np.sqrt(np.bincount(rows, values**2))
        return Encoding([Entries(rows, places, values / lengths[rows])])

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
        words, counts = block.derived(self.name, _word_counts)
        totals = weights @ counts.sign()
        tally.update(dict(zip(words.to_list(), totals.tolist(), strict=True)))

    def learn(self, tally: Tally, total_weight: float) -> Text:
        words = sorted(tally)
        if len(words) > _VOCABULARY:
            commonest_first = sorted(words, key=lambda word: -tally[word])
            words = sorted(commonest_first[:_VOCABULARY])
            kept = f"{len(words):,} of {len(tally):,} words"
            warn(DataWarning, f"Column {quote(self.name)}: kept the commonest {kept}.")
        documents = np.array([tally[word] for word in words])
        idf = np.log((1 + total_weight) / (1 + documents)) + 1  # smoothed, as scikit-learn's is
        return Text(self.name, words, idf.tolist())


def _word_counts(cells: pl.Series) -> tuple[pl.Series, "csr_array"]:
    """The different words, and how many times each cell has each. (cells, words)

    Most pieces between spaces recur, so the slow steps see each different piece only once.
    """
    pieces, pieces_in_cells = _counted(cells.str.split(" "))
    lowered = pieces.str.normalize("NFC").str.to_lowercase()
    words, words_in_pieces = _counted(lowered.str.extract_all(r"\w+"))
    return words, pieces_in_cells @ words_in_pieces


def _counted(lists: pl.Series) -> tuple[pl.Series, "csr_array"]:
    """The different texts in some lists, and a row for each list that marks those in it."""
    categories = pl.Categories.random()  # of our own, so that none is added to the caller's
    texts = lists.explode(empty_as_null=False, keep_nulls=False).cast(pl.Categorical(categories))
    different = categories.to_series()
    lengths = lists.list.len().fill_null(0)
    return different, _indicators(texts.to_physical(), lengths, len(different))


def _indicators(columns: pl.Series, lengths: pl.Series, width: int) -> "csr_array":
    """A 1 in each of `columns` that is not null, with `lengths` of them to each row."""
    from scipy import sparse  # here, so that tables without text never load it

    indices = columns.drop_nulls().cast(pl.Int32).to_numpy(writable=True)
    starts = np.concatenate([[0], lengths.to_numpy().cumsum(dtype=np.int64)])
    ones = np.ones(len(indices), np.int32)
    return sparse.csr_array((ones, indices, starts), (len(lengths), width))
