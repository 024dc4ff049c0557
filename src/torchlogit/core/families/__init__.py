"""The families of models. Only this package knows which ones there are."""

from collections.abc import Mapping
from typing import Any

from torchlogit.core.families.base import EVEN, NO_LABEL, Family, Nesting, Tree
from torchlogit.core.families.choice import Choice
from torchlogit.core.families.ordinal import Ordinal
from torchlogit.core.families.softmax import Softmax
from torchlogit.core.families.yes_no import Binary, MultiLabel, Nested, OneVsRest, leaves

__all__ = [
    "EVEN",
    "NAMED",
    "NO_LABEL",
    "Family",
    "Nesting",
    "Tree",
    "family_of",
    "leaves",
    "restore",
]

#: The families that `multiclass` can name.
NAMED: dict[str, type[Family]] = {
    each.name: each for each in (Softmax, OneVsRest, MultiLabel, Ordinal, Choice)
}


def family_of(classes: int, multiclass: "str | Nesting" = "softmax") -> Family:
    """Return the family that `multiclass` names, or that of a nesting of class indices."""
    family = NAMED[multiclass](classes) if isinstance(multiclass, str) else None
    if classes == 2 and (family is None or (family.exclusive and not family.in_sets)):
        return Binary(classes)
    return family or Nested(classes, tree=multiclass)  # type: ignore[arg-type]


def restore(state: Mapping[str, Any]) -> Family:
    """Return the family whose `state` a model file holds."""
    name = "softmax" if state["kind"] == Binary.name else state["kind"]
    return family_of(state["classes"], state["tree"] or name)
