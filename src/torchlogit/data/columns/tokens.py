"""Cutting texts into words and n-grams, and counting them in each cell."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import polars as pl

from torchlogit.data.sources.table import coded_texts
from torchlogit.runtime.process import require_polars_threads

if TYPE_CHECKING:
    from scipy.sparse import csr_array

# Scripts that put no space between words. Their characters, and pairs of them, stand in for words.
_UNSPACED = r"[\p{Han}\p{Hiragana}\p{Katakana}ー\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}]"
_SPACED_WORD = rf"[\w--{_UNSPACED}]+"
_CHARACTER = rf"{_UNSPACED}\p{{M}}*"
WORD = rf"{_UNSPACED}{{1,2}}|[\S--{_UNSPACED}]+"  # for a rough count of words in any script


class Counted(NamedTuple):
    tokens: pl.Series  # all different
    matrix: "csr_array"  # how many times each cell has each. (cells, tokens)

    def of_known(self, vocabulary: pl.Enum) -> "csr_array":
        """The counts of a vocabulary's tokens, in its order. Other tokens are left out."""
        places = self.tokens.cast(vocabulary, strict=False).to_physical()
        return self.matrix @ _indicators(places, places.is_not_null(), len(vocabulary.categories))


@dataclass(frozen=True)
class Tokeniser:
    """Each range gives the fewest and the most words, or characters, in an n-gram."""

    words: tuple[int, int] | None = (1, 1)
    chars: tuple[int, int] | None = None
    unspaced: bool = True  # whether to cut up scripts that have no spaces

    def __call__(self, cells: pl.Series) -> Counted:
        """Most pieces between spaces recur, so the slow steps see each different piece once."""
        require_polars_threads()
        pieces, pieces_in_cells = counted(cells.str.split(" "))
        lowered = pieces.str.normalize("NFC").str.to_lowercase()
        in_pieces = []
        if self.words and self.words[0] == 1:
            in_pieces += self._words(lowered)
        if self.chars:
            in_pieces += _character_grams(lowered, *self.chars)
        parts = [Counted(tokens, pieces_in_cells @ matrix) for tokens, matrix in in_pieces]
        if self.words and self.words[1] > 1:
            parts += _word_grams(cells, max(2, self.words[0]), self.words[1])
        return _side_by_side(parts)

    def are_fragments(self, tokens: list[str]) -> np.ndarray:
        """Which tokens stand in for words, in a script that has no spaces."""
        return pl.Series(tokens, dtype=pl.String).str.contains(f"^{_UNSPACED}").to_numpy()

    def _words(self, pieces: pl.Series) -> list[Counted]:
        if not (self.unspaced and pieces.str.contains(_UNSPACED).any()):
            return [counted(pieces.str.extract_all(r"\w+"))]
        runs, runs_in_pieces = counted(pieces.str.extract_all(f"(?:{_CHARACTER})+"))
        shifted = runs.str.replace(_CHARACTER, "")
        pair = f"(?:{_CHARACTER}){{2}}"
        pairs = runs.str.extract_all(pair).list.concat(shifted.str.extract_all(pair))
        tokens, in_runs = counted(runs.str.extract_all(_CHARACTER).list.concat(pairs))
        return [
            counted(pieces.str.extract_all(_SPACED_WORD)),
            Counted(tokens, runs_in_pieces @ in_runs),
        ]


def counted(lists: pl.Series) -> Counted:
    """The different texts in some lists, and a row for each list that counts them."""
    different, codes = coded_texts(lists.explode(empty_as_null=False, keep_nulls=False))
    lengths = lists.list.len().fill_null(0)
    return Counted(different, _indicators(codes, lengths, len(different)))


def _indicators(columns: pl.Series, lengths: pl.Series, width: int) -> "csr_array":
    """A 1 in each of `columns` that is not null, with `lengths` of them to each row."""
    from scipy import sparse  # here, so that tables without text never load it

    indices = columns.drop_nulls().cast(pl.Int32).to_numpy(writable=True)
    starts = np.concatenate([[0], lengths.to_numpy().cumsum(dtype=np.int64)])
    ones = np.ones(len(indices), np.int32)
    return sparse.csr_array((ones, indices, starts), (len(lengths), width))


def _character_grams(pieces: pl.Series, fewest: int, most: int) -> list[Counted]:
    """Within each word and the spaces around it, as scikit-learn's "char_wb" has them."""
    words, words_in_pieces = counted(pieces.str.extract_all(r"\S+"))
    padded = " " + words + " "
    whole = padded.str.extract_all(f"^.{{1,{fewest - 1}}}$") if fewest > 1 else None
    parts = [] if whole is None else [counted(whole)]  # a word too short for any counts as one
    for size in range(fewest, most + 1):
        # A search does not overlap its matches, so one starts at each of `size` places.
        grams = [padded.str.slice(start).str.extract_all(f".{{{size}}}") for start in range(size)]
        parts.append(counted(pl.select(pl.concat_list(grams)).to_series()))
    # In brackets, which no word has.
    return [Counted("[" + tokens + "]", words_in_pieces @ matrix) for tokens, matrix in parts]


def _word_grams(cells: pl.Series, fewest: int, most: int) -> list[Counted]:
    lowered = cells.str.normalize("NFC").str.to_lowercase()
    words, sequence = counted(lowered.str.extract_all(f"{_CHARACTER}|{_SPACED_WORD}"))
    # Before it is summed, that matrix lists each cell's words in order.
    starts, codes = sequence.indptr, pl.Series(sequence.indices)
    lengths = np.diff(starts)
    left_in_cell = np.repeat(starts[1:], lengths) - np.arange(len(codes))
    parts = []
    for size in range(fewest, most + 1):
        shifted = pl.DataFrame({str(at): codes.shift(-at) for at in range(size)})
        grams = shifted.filter(left_in_cell >= size)
        different = grams.unique(maintain_order=True).with_row_index("gram")
        places = grams.join(different, on=grams.columns, how="left", maintain_order="left")["gram"]
        spelt = [words.gather(different[column]) for column in grams.columns]
        tokens = pl.select(pl.concat_str(spelt, separator=" ")).to_series()
        per_cell = pl.Series(np.maximum(lengths - size + 1, 0))
        matrix = _indicators(places, per_cell, len(tokens))
        matrix.sum_duplicates()
        parts.append(Counted(tokens, matrix))
    return parts


def _side_by_side(parts: Sequence[Counted]) -> Counted:
    from scipy import sparse

    if len(parts) == 1:
        return parts[0]
    matrix = sparse.hstack([part.matrix for part in parts], format="csr")
    return Counted(pl.concat([part.tokens.alias("tokens") for part in parts]), matrix)
