"""Every kind of term: how one is learnt for a factor, and how it is saved."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from torchlogit.data.columns.field import Field
from torchlogit.data.columns.tokens import Tokeniser
from torchlogit.data.features.terms.bins import Bins, BinsLearner
from torchlogit.data.features.terms.category import Category
from torchlogit.data.features.terms.category_learner import CategoryLearner
from torchlogit.data.features.terms.curve import Curve, CurveLearner
from torchlogit.data.features.terms.flag import Flag
from torchlogit.data.features.terms.interaction import Interaction
from torchlogit.data.features.terms.number import Number, NumberLearner
from torchlogit.data.features.terms.protocol import Learner, Term
from torchlogit.data.features.terms.tags import Tags, TagsLearner
from torchlogit.data.features.terms.text import Text, TextLearner
from torchlogit.data.features.terms.vector import Vector, VectorLearner
from torchlogit.data.sources.cells import fold
from torchlogit.data.sources.table import Table
from torchlogit.options.factors import TRANSFORMS, Factor
from torchlogit.options.groups import Options


def _restore_interaction(name: str, factors: list[Any], dropped: list[list[int]]) -> Interaction:
    return Interaction([restore_term(state) for state in factors], dropped)


# By the lower-cased name of the class. Each takes the term's name, and its state as keywords.
_TERMS: dict[str, Callable[..., Term]] = {
    "number": Number,
    "category": Category,
    "flag": Flag,
    "text": Text.restore,
    "vector": Vector,
    "tags": Tags,
    "curve": Curve.restore,
    "bins": Bins.restore,
    "interaction": _restore_interaction,
}


def learner_of(
    factor: Factor, field: Field, table: Table, options: Options, reference: object
) -> Learner[Any]:
    """`reference` is the level that the user named for a category, if any."""
    name = field.name
    match field.kind:
        case "category":
            order = table.orders.get(name, ())
            return CategoryLearner(name, table.read.case_sensitive, reference, order, table.typed)
        case "text":
            grams = {fold(column): ranges for column, ranges in (options.text or {}).items()}
            return TextLearner(name, _tokeniser(grams.get(fold(name))))
        case "vector":
            return VectorLearner(name)
        case "tags":
            return TagsLearner(name)
    plain = NumberLearner(name, is_date=field.kind == "date")
    if factor.shape == "bins":
        return BinsLearner(factor, plain)
    return plain if factor.is_plain else CurveLearner(factor, plain, options.splines is not None)


def _tokeniser(ranges: Mapping[str, list[int]] | None) -> Tokeniser:
    if not ranges:
        return Tokeniser()
    pairs = {unit: (fewest, most) for unit, (fewest, most) in ranges.items()}
    return Tokeniser(pairs.get("words"), pairs.get("chars"))


def term_state(term: Term) -> dict[str, Any]:
    state = {"term": type(term).__name__.lower(), "name": term.name, **term.state()}
    if isinstance(term, Interaction):
        state["factors"] = [term_state(factor) for factor in term.factors]
    return state


def restore_term(state: dict[str, Any]) -> Term:
    return _TERMS[state["term"]](**{key: value for key, value in state.items() if key != "term"})


def fits(term: Term, kinds: Mapping[str, str]) -> bool:
    """Say whether a restored term agrees with itself, and with the kind of its column."""
    kind = kinds.get(term.columns[0])
    match term:
        case Category():
            places = range(len(term.levels))
            known = term.baseline in places and (term.reference or 0) in places
            return kind == "category" and known and len(term.shares) == len(places)
        case Text():
            return kind == "text" and len(term.idf) == len(term.words)
        case Number():
            has_range = term.cuts is None or None not in (term.low, term.high)
            own = has_range and len(term.cuts or ()) == len(term.shares_below or ())
            return own and kind in ("number", "date")
        case Curve():
            shape = np.shape(term.basis.coefficients)[1:]
            own = shape == (len(term.basis.edges) + 1, len(term.means))
            return own and {*term.transforms} <= {*TRANSFORMS} and fits(term.source, kinds)
        case Bins():
            own = len(term.shares) - len(term.edges) in (1, 2)
            return own and {*term.transforms} <= {*TRANSFORMS} and fits(term.source, kinds)
    return kind == type(term).__name__.lower()
