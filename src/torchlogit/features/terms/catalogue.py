"""Which terms a table's fields get, in training and from a model file."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torchlogit.errors import ConfigError, listing
from torchlogit.features.field import Field
from torchlogit.features.terms.category import Category, CategoryLearner
from torchlogit.features.terms.number import Number, NumberLearner
from torchlogit.features.terms.protocol import Learner, Term
from torchlogit.features.terms.text import Text, TextLearner
from torchlogit.sources.cells import fold

# Each takes the field's name, and the term's state as keywords.
_TERMS: dict[str, Callable[..., Term]] = {
    "number": Number,
    "date": Number,
    "category": Category,
    "text": Text,
}


def plan_terms(
    fields: Sequence[Field],
    *,
    case_sensitive: bool,
    full_rank: bool,
    intercept: bool,
    references: Mapping[str, object],
) -> list[Learner]:
    """A learner for each used field.

    A category's indicators add up to a constant, so with `full_rank` each category drops a level.
    With no intercept one category supplies that constant, as in R: the first that has no level
    named in `references` keeps them all.
    """
    categories = [field.name for field in fields if field.kind == "category"]
    named = _match_references(references, categories)
    kept_whole = None
    if not intercept:
        kept_whole = next((name for name in categories if named.get(name) is None), None)

    learners: list[Learner] = []
    for field in fields:
        name = field.name
        if field.kind in ("number", "date"):
            learners.append(NumberLearner(name))
        elif field.kind == "category":
            drop_first = full_rank and name != kept_whole
            learners.append(CategoryLearner(name, case_sensitive, drop_first, named.get(name)))
        elif field.kind == "text":
            learners.append(TextLearner(name))
    return learners


def restore_terms(fields: Sequence[Field], states: Sequence[dict[str, Any]]) -> list[Term]:
    """A model file holds one term's state for each used field, in the same order."""
    used = [field for field in fields if field.used]
    return [
        _TERMS[field.kind](field.name, **state) for field, state in zip(used, states, strict=True)
    ]


def _match_references(references: Mapping[str, object], categories: list[str]) -> dict[str, object]:
    """`references`, under the table's own spelling of each column."""
    columns = {fold(name): name for name in categories}
    if unknown := [name for name in references if fold(name) not in columns]:
        raise ConfigError(
            f"reference names {listing(unknown)}, but the category columns are "
            f"{listing(columns.values()) or 'none'}."
        )
    return {columns[fold(name)]: level for name, level in references.items()}
