"""When two spellings are the same name, label or level."""

import numbers
import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from torchlogit.errors import DataError, listing, quote

MISSING = frozenset({"", "na", "n/a", "#n/a", "nan", "null", "?", "<na>", "\\n"})
# Among categories these can be real levels; among numbers and dates they cannot.
MISSING_NUMBER = MISSING | {"none", "-", "--", "\N{EN DASH}", "\N{EM DASH}", ".", "n.a.", "nat"}

#: What a spreadsheet shows in place of a result that it could not work out, as keys.
SHEET_ERRORS = frozenset({"#div/0!", "#name?", "#null!", "#num!", "#ref!", "#value!", "#spill!"})
#: The usual ways of writing each answer of a flag, as keys.
ANSWERS = {"true": True, "1": True, "yes": True, "false": False, "0": False, "no": False}

_COUNTED_RANGE = 2**16  # of integers: a table of counts this long costs less than any sort
# At most 18 digits, which int64 holds. ",000" is left out, because it may mark thousands.
_WHOLE = re.compile(r"\+?(-?(?:0|[1-9][0-9]{0,17}))(?:[.,]0{1,2}|\.0+)?")
_THREE_DECIMALS = re.compile(r"-?[1-9][0-9]{0,2}\.[0-9]{3}")
_TOTAL = re.compile(r"(?i)((grand |sub-? ?)?totals?|sum|summe|gesamt|totale|totaal|合计|合計):?")


def whole_number(text: str) -> int | None:
    """1 for "1", "+1" or "1.0". None for "01", which is a code."""
    match = _WHOLE.fullmatch(text)
    return int(match[1]) if match else None


def fold(text: str, case_sensitive: bool = False) -> str:
    """`text` with its spaces and Unicode form made uniform, and its case unless that matters."""
    text = " ".join(text.split())
    if text.isascii():
        return text if case_sensitive else text.lower()
    if case_sensitive:
        return unicodedata.normalize("NFC", text)
    return unicodedata.normalize("NFKC", text).casefold()


def key(value: object, case_sensitive: bool = False) -> str | None:
    """What identifies a label or level, whether it came as text or typed. None if it is blank."""
    if isinstance(value, str):
        return text_key(value, case_sensitive)
    if value is None:
        return None
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, numbers.Real) and value % 1 == 0:
        return str(int(value))  # type: ignore[call-overload]
    return text_key(str(value), case_sensitive)


def text_key(text: str, case_sensitive: bool) -> str | None:
    """`key` of a text."""
    if text.isascii() and (text.isidentifier() or text.isalnum()):  # which need no other folding
        return text if case_sensitive else text.lower()
    text = fold(text, case_sensitive)
    whole = whole_number(text)
    return (text or None) if whole is None else str(whole)


def with_answers_merged(keys: list[str | None]) -> list[str | None]:
    """Give each answer of a flag one key, as where one file has TRUE and the next has 1."""
    different = {each for each in keys if each is not None}
    if not different <= ANSWERS.keys():
        return keys
    chosen = {ANSWERS[each]: each for each in sorted(different)}
    return [each and chosen[ANSWERS[each]] for each in keys]


def is_flag(values: Sequence[object]) -> bool:
    """Say whether these are the two answers of a flag, in either order."""
    return len(values) == 2 and {ANSWERS.get(key(each) or "") for each in values} == {False, True}


def is_missing_mark(key: str | None) -> bool:
    """Whether a cell with this `key` means missing, in a source that has no nulls of its own."""
    return key is None or key.lower() in MISSING


def is_total(text: str) -> bool:
    return _TOTAL.fullmatch(text.strip()) is not None


def unambiguous(number: float) -> str:
    """A typed number that must become text, written so that its point cannot mark thousands."""
    text = repr(number)
    return text + "0" if _THREE_DECIMALS.fullmatch(text) else text


def commonest(spellings: Counter[str]) -> str:
    """A tie goes to the first in sorted order, so that the order of rows does not matter."""
    return min(spellings, key=lambda spelling: (-spellings[spelling], spelling))


def find(label: object, classes: Sequence[object], option: str) -> int:
    """The index in `classes` of the label that `option` names."""
    place = places_of([label], classes).get(label)
    if place is None:
        raise DataError(f"{option} names {quote(label)}, but the labels are {listing(classes)}.")
    return place


def distinct_integers(array: np.ndarray) -> tuple[list[Any], np.ndarray] | None:
    """Return the different values in order and each one's index, if counting can find them."""
    low, high = int(array.min()), int(array.max())
    if high - low >= max(_COUNTED_RANGE, len(array)) or high > np.iinfo(np.int64).max:
        return None
    shifted = array if low == 0 and array.dtype != np.uint64 else array.astype(np.int64) - low
    present = np.bincount(shifted) > 0 if high > low + 1 else np.ones(high - low + 1, bool)
    codes = shifted if present.all() else (present.cumsum() - 1)[shifted]
    return (present.nonzero()[0] + low).tolist(), codes


def places_of(labels: Sequence[object], classes: Sequence[object]) -> dict[Any, int]:
    """The index of each label that is in `classes`: as it is, or spelt in another way."""
    exact = {label: place for place, label in enumerate(classes)}
    respelt = {key(label, case_sensitive=True): place for place, label in enumerate(classes)}
    caseless = {key(label): place for place, label in enumerate(classes)}
    if len(caseless) < len(classes):  # only case tells some classes apart
        caseless = {}
    elif is_flag(classes) and ANSWERS[key(classes[1]) or ""]:  # so 1 can only mean the second
        caseless = {spelling: int(answer) for spelling, answer in ANSWERS.items()}
    places = {}
    for label in labels:
        place = exact.get(label)
        if place is None:
            place = respelt.get(key(label, case_sensitive=True))
        if place is None:
            place = caseless.get(key(label))
        if place is not None:
            places[label] = place
    return places
