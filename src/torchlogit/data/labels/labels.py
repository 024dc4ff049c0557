"""From the user's labels to class indices."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from torchlogit import limits
from torchlogit.core.families import NO_LABEL
from torchlogit.data.labels.coded import Coded
from torchlogit.data.sources.cells import (
    ANSWERS,
    commonest,
    is_missing_mark,
    key,
    places_of,
    whole_number,
    with_answers_merged,
)
from torchlogit.errors import DataError, DataWarning, listing, quote, warn
from torchlogit.options.keywords import Label

_MOST_FRACTIONS = 20  # grades such as 2.5 can be classes, but not more of them than this
_FEW_CLASSES = 30  # among so few, classes of one row can be real
_THOUSANDS = re.compile(r"[-+]?[1-9][0-9]{0,2}[.,][0-9]{3}")  # or three decimals
_ANSWERS = ANSWERS | {"-1": False}  # as labels for a support vector machine are written


def from_text(
    column: Coded, where: str, case_sensitive: bool, typed: bool, classes: Sequence[Label]
) -> Coded:
    """Trim the labels, and merge those that differ only in case, or as TRUE and 1 do.

    Unless the source is `typed`, they are numbers where they all are, and NA is no label if it is
    not one of the known `classes`.
    """
    keys = [key(value, case_sensitive) for value in column.values]
    known = {key(label, case_sensitive) for label in classes}
    if not typed or classes:
        keys = [None if is_missing_mark(each) and each not in known else each for each in keys]
    keys = with_answers_merged(keys)
    spellings: dict[str | None, Counter[str]] = {}
    for value, each, rows in zip(column.values, keys, column.counts(), strict=True):
        if each is not None:
            spellings.setdefault(each, Counter())[value.strip()] += rows
    names: dict[Any, Any] = {each: commonest(seen) for each, seen in spellings.items()}
    if not typed and all(whole_number(each) is not None for each in names):
        names = {each: int(each) for each in names}
    elif merged := [sorted(seen) for seen in spellings.values() if len(seen) > 1]:
        warn(
            DataWarning,
            f"{where}: merged spellings of one label, such as {listing(merged[0])}.",
        )
    return column.recoded([names.get(each) for each in keys])


def unmatched(relabel: dict[Label, Label], column: Coded, case_sensitive: bool) -> set[Label]:
    """Return the keys of `relabel` that no row has."""
    found = {key(value, case_sensitive) for value in column.values}
    return {old for old in relabel if key(old, case_sensitive) not in found}


def renamed(column: Coded, relabel: dict[Label, Label] | None, case_sensitive: bool) -> Coded:
    if not relabel:
        return column

    def spelling(value: Any) -> str | None:
        return key(value, case_sensitive)

    changes = {spelling(old): new for old, new in relabel.items()}
    # A new name given as text joins a label of the same spelling and type, if there is one.
    kept = {spelling(value): value for value in column.values if value is not None}
    renames = {old: kept.get(spelling(new), new) for old, new in changes.items()}
    return column.recoded([v if v is None else renames.get(spelling(v), v) for v in column.values])


def default_order(counts: dict[Label, float], where: str, *, table: bool) -> list[Label]:
    """The labels sorted, with 1, true or yes last of two."""
    _refuse_continuous(counts, where, table)
    classes = sorted(counts, key=sort_key)
    return classes[::-1] if len(classes) == 2 and natural_positive(classes) == 0 else classes


def ranked(classes: list[Label], where: str) -> list[Label]:
    """Return labels in their own order, which only numbers and a yes or no have."""
    if natural_positive(classes) is not None:
        return classes
    unclear = (isinstance(label, str) and _THOUSANDS.fullmatch(label) for label in classes)
    if any(unclear) or any(math.isnan(_number(label)) for label in classes):
        raise DataError(
            f"{where} holds text with no order that is certain: {listing(classes)}. For an ordinal "
            "model, list the labels from the lowest to the highest in classes."
        )
    return sorted(classes, key=_number)


def typed_like(label: Label, other: Label) -> Label:
    """Return a label that a config gave as text in the type that the data's labels have."""
    if isinstance(other, str):
        return str(label)
    if isinstance(other, bool):
        return _ANSWERS.get(key(label) or "", label)
    try:
        number = float(label)
    except ValueError:
        return label
    return int(number) if isinstance(other, int) and number.is_integer() else number


def sort_key(label: Any) -> Any:
    return (label.casefold(), label) if isinstance(label, str) else label


def natural_positive(classes: Sequence[Label]) -> int | None:
    """The place of 1, true or yes, where the two labels are such a pair."""
    answers = [_ANSWERS.get(key(label) or "") for label in classes]
    return answers.index(True) if answers in ([False, True], [True, False]) else None


def match(
    column: Coded, classes: Sequence[Label], active: np.ndarray | None, where: str
) -> np.ndarray:
    """Class indices for labels that a model already knows."""
    seen = [v for v, rows in zip(column.values, column.counts(active), strict=True) if rows]
    places = places_of(seen, classes)
    if unknown := [label for label in seen if label not in places]:
        raise DataError(
            f"{where} has the labels {listing(sorted(seen, key=str))}, but the model knows "
            f"{listing(classes)}. Map each unknown one with relabel: "
            f"{{{quote(str(unknown[0]))}: KNOWN}}."
        )
    return column.indices(places)


def outcomes(column: Coded, where: str) -> np.ndarray:
    """Return one of several label columns as 0 and 1, with NaN where there is no label."""
    column = column.recoded([None if value == NO_LABEL else value for value in column.values])
    keys = {value: key(value) for value in column.values if value is not None}
    if odd := [value for value, each in keys.items() if each not in _ANSWERS]:
        raise DataError(
            f"{where} holds {listing(odd, 3)}, but each of several label columns must be 0 or 1, "
            "true or false, yes or no, or a probability. Apply a softmax to logits first."
        )
    if {"0", "-1"} <= set(keys.values()):
        raise DataError(
            f"{where} holds -1 beside 0, so -1 cannot mean no. "
            f"Mark a cell with no label as NaN, empty or {NO_LABEL}."
        )
    values = column.indices({value: int(_ANSWERS[each or ""]) for value, each in keys.items()})
    missing = column.missing()
    return values if missing is None else np.where(missing, np.nan, values)


def check_distinct(distinct: int, where: str) -> None:
    if distinct > limits.CLASSES:
        raise DataError(
            f"{where} has more than {limits.CLASSES:,} different values, the limit for classes. "
            "If it is continuous, cut it into classes first."
        )


def _refuse_continuous(counts: dict[Label, float], where: str, table: bool) -> None:
    check_distinct(len(counts), where)
    fractions = sum(is_fraction(label) for label in counts)
    lonely = sum(rows == 1 for rows in counts.values())
    fractional = fractions > _MOST_FRACTIONS or (fractions > 2 and 2 * lonely > len(counts))
    # One row for each class is ordinary few-shot input, but in a table it is the wrong column.
    if fractional or (table and len(counts) > _FEW_CLASSES and 4 * lonely > len(counts)):
        raise DataError(
            f"{where} looks continuous or like an identifier, not like classes: it has "
            f"{len(counts):,} different values, such as {listing(list(counts)[:3])}. "
            "Choose another target, or cut this one into classes."
        )


def is_fraction(label: object) -> bool:
    return _number(label) % 1 > 0


def _number(label: object) -> float:
    """Return NaN for a label that is none."""
    try:
        return float(str(label).replace(",", "."))
    except ValueError:
        return math.nan
