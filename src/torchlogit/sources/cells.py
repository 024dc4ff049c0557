"""When two spellings are the same name, label or level."""

import numbers
import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from typing import Any

from torchlogit.errors import DataError, listing, quote

MISSING = frozenset({"", "na", "n/a", "#n/a", "nan", "null", "?", "<na>", "\\n"})
# Among categories these can be real levels; among numbers and dates they cannot.
MISSING_NUMBER = MISSING | {"none", "-", "--", "\N{EN DASH}", "\N{EM DASH}", ".", "n.a.", "nat"}

_WHOLE = re.compile(r"\+?(-?(?:0|[1-9][0-9]{0,17}))(?:[.,]0{1,2}|\.0+)?")


def whole_number(text: str) -> int | None:
    """1 for "1", "+1" or "1.0". None for "01", which is a code."""
    match = _WHOLE.fullmatch(text)
    return int(match[1]) if match else None


def fold(text: str, case_sensitive: bool = False) -> str:
    text = unicodedata.normalize("NFC" if case_sensitive else "NFKC", " ".join(text.split()))
    return text if case_sensitive else text.casefold()


def key(value: object, case_sensitive: bool = False) -> str | None:
    """What identifies a label or level, whether it came as text or typed. None if missing."""
    if value is None:
        return None
    if isinstance(value, numbers.Real) and not isinstance(value, bool) and value % 1 == 0:
        return str(int(value))  # type: ignore[call-overload]
    text = fold(str(value).lower() if isinstance(value, bool) else str(value), case_sensitive)
    if text.casefold() in MISSING:
        return None
    whole = whole_number(text)
    return text if whole is None else str(whole)


def commonest(spellings: Counter[str]) -> str:
    return min(spellings, key=lambda spelling: (-spellings[spelling], spelling))


def find(label: Any, classes: Sequence[Any], option: str) -> int:
    place = places_of([label], classes).get(label)
    if place is None:
        raise DataError(f"{option} names {quote(label)}, but the labels are {listing(classes)}.")
    return place


def places_of(labels: Sequence[Any], classes: Sequence[Any]) -> dict[Any, int]:
    exact = {label: place for place, label in enumerate(classes)}
    spelt = {key(label, True): place for place, label in enumerate(classes)}
    folded = {key(label): place for place, label in enumerate(classes)}
    folded = folded if len(folded) == len(classes) else {}
    found = {v: exact.get(v, spelt.get(key(v, True), folded.get(key(v)))) for v in labels}
    return {label: place for label, place in found.items() if place is not None}
