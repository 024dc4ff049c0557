"""Which terms a table's fields get, in training and from a model file."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torchlogit.errors import ConfigError, listing
from torchlogit.features.field import Field
from torchlogit.features.terms.category import Category, CategoryLearner
from torchlogit.features.terms.number import Number, NumberLearner
from torchlogit.features.terms.protocol import Learner, Term
from torchlogit.features.terms.tags import Tags, TagsLearner
from torchlogit.features.terms.text import Text, TextLearner
from torchlogit.features.terms.vector import Vector, VectorLearner
from torchlogit.features.tokens import Tokeniser
from torchlogit.options.groups import Options
from torchlogit.sources.cells import fold
from torchlogit.sources.table import Table

# Each takes the field's name, and the term's state as keywords.
_TERMS: dict[str, Callable[..., Term]] = {
    "number": Number,
    "date": Number,
    "category": Category,
    "text": Text.restore,
    "vector": Vector,
    "tags": Tags,
}


def plan_terms(fields: Sequence[Field], table: Table, options: Options) -> list[Learner[Any]]:
    """A learner for each used field.

    A category's indicators add up to a constant, so with no penalty each category drops a level.
    With no intercept one category supplies that constant, as in R: the first that has no level
    named in `reference` keeps them all.
    """
    categories = [field.name for field in fields if field.kind == "category"]
    named = _match_references(options.reference or {}, categories)
    kept_whole = None
    if not options.intercept:
        kept_whole = next((name for name in categories if named.get(name) is None), None)
    grams = {fold(name): ranges for name, ranges in (options.text or {}).items()}

    def learner(field: Field) -> Learner[Any]:
        name = field.name
        match field.kind:
            case "category":
                return CategoryLearner(
                    name,
                    table.read.case_sensitive,
                    drops_reference=options.unpenalised and name != kept_whole,
                    reference=named.get(name),
                    order=table.orders.get(name, ()),
                    has_nulls=table.typed,
                )
            case "text":
                return TextLearner(name, _tokeniser(grams.get(fold(name))))
            case "vector":
                return VectorLearner(name)
            case "tags":
                return TagsLearner(name)
        return NumberLearner(name, is_date=field.kind == "date")

    return [learner(field) for field in fields if field.used]


def _tokeniser(ranges: Mapping[str, list[int]] | None) -> Tokeniser:
    if not ranges:
        return Tokeniser()
    pairs = {unit: (fewest, most) for unit, (fewest, most) in ranges.items()}
    return Tokeniser(pairs.get("words"), pairs.get("chars"))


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
