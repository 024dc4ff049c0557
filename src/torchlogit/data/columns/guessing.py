"""Telling from its profile, and its name, what kind of thing a column holds."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass

from torchlogit.data.columns.field import Field
from torchlogit.data.columns.parsing.conventions import Hints, settle_dates, settle_numbers, unit_of
from torchlogit.data.columns.parsing.forms import FEW_VALUES, Traits
from torchlogit.data.columns.profile import ColumnProfile, Counts
from torchlogit.data.sources.table import NAMELESS
from torchlogit.errors import DataError, quote
from torchlogit.options.groups import ReadOptions

# Why a column is unused.
EMPTY = "empty"
IDENTIFIER = "an identifier"
REPEATED_ID = "an identifier that rows share, which suits groups or cluster"
FREE_TEXT = "free text"
NESTED = "nested objects or bytes"
STRAY = "a few stray cells under no name"

_ROWS_PER_LEVEL = 2  # on average, which makes texts a category however many they are
_COMMON_ROWS = 5  # a text with this many rows is common. A category of mostly rare ones needs
_COMMON_VALUES, _COMMON_SHARE = 2, 0.1  # this many common ones, in this share of its rows
_SENTENCE_WORDS = 3  # on average; shorter texts that do not repeat are names or codes
_TITLE_WORDS = 6  # and longer ones are sentences even if some repeat

_ROWS_PER_TYPO = 10  # a column that is nine tenths numbers is numbers with mistakes
_FEW_TYPOS = 2  # so few are mistakes in a short column too
_FEW_MARKS = 5  # different words, such as "unknown" and "<80", among many different numbers

_LEAST_ID_ROWS = 20  # fewer whole numbers can be distinct, or count upwards, by chance
_ID_DISTINCT_SHARE = 0.95  # leaves room for a few repeated rows
_ROWS_PER_ID = 30  # with so many, an id is a category like any other, such as a shop
_ANSWERS = 2  # a column such as has_id has no more values than this
_HANDFUL = 6  # values; a column of more is likelier a count than a code
_HALF = 5  # after a decimal comma
_TWO_ANSWERS = re.compile(r"([1-9]),([1-9])")
_COMPACT_DATES = (1900_01_01, 2100_12_31)
_DATE_NAME = re.compile(r"(?i)(^|[\s_.-])(date|day|dob|dt|datum|born)($|[\s_.-])|date$|ymd|yyyy")
_OWNERS = (
    "account|acct|case|client|cust|customer|emp|employee|household|invoice|member|order|participant"
    "|passenger|patient|person|phone|policy|product|record|respondent|serial|session|store|student"
    "|subj|study|subject|ticket|transaction|user"
)
# Under such a name, whole numbers are labels, however often they repeat.
_CODE_NAME = re.compile(r"(?i)(^|[\s_.-])(code|zip|zipcode|post(al)?code|fips)$")
_ID_NAME = re.compile(
    r"(?i:(^|[\s_.-])(id|uuid|guid|pid|uid|ssn|mrn|phone)\.?$|^id[\s_.-]|^(subject|patient|participant)$"
    rf"|^({_OWNERS})[\s_.-]?(id|no\.?|nr|nbr|number|key|#)$)|[a-z]I[dD]$"
)
# What pandas and R call the index that they write beside a table.
_INDEX_NAME = re.compile(
    r"(?i)unnamed: ?0(\.\d+)?|\((column 1|row names)\)|rownames?|__index_level_\d+__"
)
# And under these they are labels only if they hardly ever do.
_COUNTER_NAME = re.compile(r"(?i)(^|[\s_.-])(key|index|idx|obs|row)$|^unnamed|^\(column ")


@dataclass(frozen=True)
class Guesser:
    """One column, and what is known that bears on its kind."""

    name: str
    profile: ColumnProfile
    read: ReadOptions
    chosen: bool  # whether the user asked for this column, so that it is no identifier
    table_rows: int

    def needs_counts(self) -> bool:
        """Whether its kind turns on how often values repeat, and some were not counted."""
        profile = self.profile
        if profile.declared or profile.counts.total == profile.rows:
            return False
        named = self._is_named_as_id() or self._is_named_as_index()
        return named or not (self._is_numbers() or self._is_dates())

    def field(self, hints: Hints) -> Field:
        profile = self.profile
        if profile.declared:
            return self._as_declared()
        if not profile.forms:
            return Field(self.name, "unused", EMPTY)
        if self._is_stray():
            return Field(self.name, "unused", STRAY)
        if self._is_named_as_index() and not _repeats(profile.counts):
            return Field(self.name, "unused", IDENTIFIER)
        if self._is_compact_dates():
            return Field(self.name, "date")
        if self._is_numbers():
            self._refuse_multiple_answers()
            spelt = settle_numbers(profile.forms, self.read, hints).name
            return self._as_labels() or Field(self.name, "number", spelt, unit_of(profile.forms))
        if self._is_dates():
            return Field(self.name, "date", settle_dates(profile.forms, self.read, hints).name)
        return self._as_words()

    def _as_declared(self) -> Field:
        if "unused" in self.profile.declared:
            if self.chosen:
                raise DataError(
                    f"Column {quote(self.name)} holds {NESTED}. Turn it into plain columns, or "
                    "list it in ignore."
                )
            return Field(self.name, "unused", NESTED)
        kind, *others = sorted(self.profile.declared)
        if others or (kind != "category" and self.profile.forms):
            raise DataError(
                f"Column {quote(self.name)} holds lists in some rows, and other things in others. "
                "Give it one type, or list it in ignore."
            )
        return Field(self.name, kind)

    def _is_numbers(self) -> bool:
        """A code such as 007 is not the number 7, unless decimals beside it show it is padded.

        Numbers that are padded have as many decimals as each other, unlike 008.45 and 250.1.
        """
        forms = self.profile.forms
        coded = any(each.code for each in forms) and not any(each.is_marked for each in forms)
        if any(each.padded for each in forms):
            texts = (v for form in forms.values() for v in form.values if isinstance(v, str))
            coded = len({len(text.partition(".")[2]) for text in texts if "." in text}) > 1
        return not coded and self._fits_but_for_typos(lambda traits: traits.is_number)

    def may_be_codes(self) -> bool:
        """Say whether it holds a handful of whole numbers, which may stand for categories."""
        values = {value for form in self.profile.forms.values() for value in form.values}
        repeated = self.profile.rows >= _COMMON_ROWS * len(values)
        return self.profile.wholes is not None and _ANSWERS < len(values) <= _HANDFUL and repeated

    def _is_stray(self) -> bool:
        nameless = self.name.startswith(NAMELESS) and not self.chosen
        return nameless and _ROWS_PER_TYPO * self.profile.rows <= self.table_rows

    def _refuse_multiple_answers(self) -> None:
        """In a survey, 1,3 means the first answer and the third. Halves are likelier decimals.

        So are cells whose second part is far beyond any answer that stands alone.
        """
        forms = self.profile.forms
        marked = [form for traits, form in forms.items() if traits.is_marked]
        pairs = [_TWO_ANSWERS.fullmatch(str(value)) for form in marked for value in form.values]
        if self.read.decimal or not all(pair and pair[1] < pair[2] for pair in pairs):
            return
        seconds = {int(pair[2]) for pair in pairs if pair}
        alone = [v for traits, form in forms.items() if not traits.is_marked for v in form.values]
        last_answer = 1 + max((int(str(v)) for v in alone if str(v).isdecimal()), default=-1)
        if seconds - {_HALF} and max(seconds) <= last_answer:
            raise DataError(
                f"{min(form.first for form in marked)} may be two answers, or have a decimal "
                'comma. List the column in categorical, or set read.decimal to ",".'
            )

    def _is_compact_dates(self) -> bool:
        """Such as 20240131, which only the column's name tells from a number."""
        wholes = self.profile.wholes
        in_range = wholes and _COMPACT_DATES[0] <= wholes.low <= wholes.high <= _COMPACT_DATES[1]
        return bool(in_range and _DATE_NAME.search(self.name))

    def _is_dates(self) -> bool:
        return self._fits_but_for_typos(lambda traits: traits.is_date)

    def _fits_but_for_typos(self, fits: Callable[[Traits], bool]) -> bool:
        forms = self.profile.forms
        if all(map(fits, forms)):
            return True
        rows = self.profile.rows
        odd = [form for traits, form in forms.items() if not fits(traits)]
        odd_rows = sum(form.rows for form in odd)
        if _ROWS_PER_TYPO * odd_rows <= rows or (odd_rows <= _FEW_TYPOS and 2 * odd_rows < rows):
            return True
        fitting = {value for traits, form in forms.items() if fits(traits) for value in form.values}
        return len(fitting) > FEW_VALUES and sum(len(form.values) for form in odd) <= _FEW_MARKS

    def _is_named_as_id(self) -> bool:
        profile = self.profile
        if self.chosen or profile.wholes is None or profile.rows < _LEAST_ID_ROWS:
            return False
        return any(name.search(self.name) for name in (_ID_NAME, _CODE_NAME, _COUNTER_NAME))

    def _is_named_as_index(self) -> bool:
        return not self.chosen and _INDEX_NAME.fullmatch(self.name) is not None

    def _as_labels(self) -> Field | None:
        """Whole numbers that name or count the rows, and measure nothing. Else None."""
        profile = self.profile
        if not self.chosen and _counts_the_rows(profile):
            return Field(self.name, "unused", IDENTIFIER)
        if not self._is_named_as_id():
            return None
        if _ID_NAME.search(self.name) or _CODE_NAME.search(self.name):
            return self._as_words() if _different(profile.counts) > _ANSWERS else None
        if _different(profile.counts) > _ID_DISTINCT_SHARE * profile.rows:
            return Field(self.name, "unused", IDENTIFIER)
        return None

    def _as_words(self) -> Field:
        counts = self.profile.counts
        different, words = _different(counts), counts.words.mean()
        repeats = _repeats(counts)
        if self.chosen:
            sentences = words >= (_TITLE_WORDS if repeats else _SENTENCE_WORDS)
            varied = different > FEW_VALUES or not repeats
            return Field(self.name, "text" if sentences and varied else "category")
        few_rows_each = different > max(FEW_VALUES, counts.total / _ROWS_PER_ID)
        if few_rows_each and words < _SENTENCE_WORDS and _ID_NAME.search(self.name):
            return Field(self.name, "unused", REPEATED_ID if repeats else IDENTIFIER)
        never_repeats = different == counts.total > _COMMON_ROWS
        is_no_level = never_repeats and (words >= _SENTENCE_WORDS or _ID_NAME.search(self.name))
        if (repeats or different <= FEW_VALUES) and not is_no_level:
            return Field(self.name, "category")
        if words < _TITLE_WORDS and _has_common_values(counts):
            return Field(self.name, "category")
        return Field(self.name, "unused", FREE_TEXT if words >= _SENTENCE_WORDS else IDENTIFIER)


def _different(counts: Counts) -> float:
    return len(counts.hashes) / counts.share


def _repeats(counts: Counts) -> bool:
    return _ROWS_PER_LEVEL * _different(counts) <= counts.total


def _has_common_values(counts: Counts) -> bool:
    """As job titles have, and names do not. A sample may miss the common, so the rare are added."""
    rare = counts.rows < _COMMON_ROWS
    rare_rows = counts.rows[rare].sum() / counts.share
    several = (~rare).sum() >= _COMMON_VALUES
    return bool(several and rare_rows <= (1 - _COMMON_SHARE) * counts.total)


def _counts_the_rows(profile: ColumnProfile) -> bool:
    """Whether it is 0 or 1 up to the number of rows, in any order, to judge by its moments."""
    wholes, rows = profile.wholes, profile.rows
    if wholes is None or rows < _LEAST_ID_ROWS or wholes.low not in (0, 1):
        return False
    low, high = wholes.low, wholes.high
    squares = high * (high + 1) * (2 * high + 1) / 6
    return (
        high - low + 1 == rows
        and math.isclose(wholes.total, high * (high + 1) / 2)
        and math.isclose(wholes.squares, squares)
    )
