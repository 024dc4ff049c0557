"""Which terms a table gets: one for each column, or those of a formula."""

import math
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain, combinations
from typing import Any

from torchlogit import limits
from torchlogit.data.columns.field import Field
from torchlogit.data.features.terms.bins import Bins
from torchlogit.data.features.terms.catalogue import learner_of
from torchlogit.data.features.terms.category import Category
from torchlogit.data.features.terms.curve import Curve
from torchlogit.data.features.terms.flag import Flag
from torchlogit.data.features.terms.interaction import Interaction
from torchlogit.data.features.terms.number import Number
from torchlogit.data.features.terms.protocol import Learner, Term
from torchlogit.data.sources.cells import fold
from torchlogit.data.sources.table import Table
from torchlogit.errors import ConfigError, DataError, listing, quote, suggest
from torchlogit.options.factors import LINE, Factor
from torchlogit.options.formula import NO_TERM, Product, parse
from torchlogit.options.groups import Options

_NUMERIC = ("number", "date")


def products_of(fields: Sequence[Field], options: Options) -> list[Product]:
    """The model's terms, each as the factors that it multiplies."""
    used = [field for field in fields if field.used]
    if options.formula is None:
        curved = {field.name for field in used if options.splines and field.kind in _NUMERIC}
        splines = {name: Factor(name, (), "spline", options.splines or 0) for name in curved}
        return [(splines.get(field.name, Factor(field.name)),) for field in used]
    case_sensitive = options.read.case_sensitive
    by_name = {fold(field.name, case_sensitive): field for field in fields}

    def resolve(factor: Factor) -> Factor:
        field = by_name.get(fold(factor.column, case_sensitive))
        if field is None or not field.used:  # which is only taken away, or else is refused below
            return factor
        if not factor.is_plain and field.kind not in _NUMERIC:
            raise DataError(
                f"{quote(factor.name)} needs numbers, but {quote(field.name)} is read as "
                f"{field.kind}."
            )
        return Factor(field.name) if factor.is_plain else replace(factor, column=field.name)

    products = parse(options.formula).products([field.name for field in used], resolve)
    if not products:
        raise ConfigError(NO_TERM)
    written = Counter(map(_name, products))
    if twice := [name for name, times in written.items() if times > 1]:
        raise ConfigError(f"{listing(twice)} is both a column and a term. Rename the column.")
    if unusable := {factor.column for factor in chain(*products)} - {each.name for each in used}:
        raise ConfigError(
            f"The formula has {listing(sorted(unusable))}, which is empty, ignored, or has another "
            "role such as the target."
        )
    return products


def is_exempt(name: str, columns: Sequence[str], options: Options) -> bool:
    """Whether `unpenalized` names a term, or all of its columns."""
    named = {*map(term_key, options.unpenalized or ())}
    return bool(named) and (term_key(name) in named or {*map(term_key, columns)} <= named)


def term_key(name: str) -> frozenset[str]:
    """The same for any spelling of a term, in case, spaces and the order of its factors."""
    return frozenset(re.sub(r"C\((.*?)\)", r"\1", name).replace(" ", "").casefold().split(":"))


def check_exempt(terms: Sequence[Term], options: Options) -> None:
    known = [name for term in terms for name in (*term.columns, term.name)]
    for name in options.unpenalized or ():
        if term_key(name) not in map(term_key, known):
            hint = suggest(name, dict.fromkeys(known))
            raise ConfigError(f"unpenalized names {quote(name)}, which the model lacks. {hint}")


@dataclass(frozen=True)
class Design:
    """Each factor is learnt once, with all its levels, and the terms are then made of those."""

    parts: dict[Product, Product]  # for each term, the factors that are learnt for it
    learners: dict[Factor, Learner[Any]]
    references: Mapping[str, object]  # the levels that the user named, by column
    options: Options

    @classmethod
    def of(cls, fields: Sequence[Field], table: Table, options: Options) -> "Design":
        products, by_name = products_of(fields, options), {field.name: field for field in fields}
        categories = [field.name for field in fields if field.kind == "category"]
        named = _match_references(options.reference or {}, categories)

        def as_curve(factor: Factor) -> Factor:
            plain_number = factor.is_plain and by_name[factor.column].kind in _NUMERIC
            return replace(factor, shape=LINE) if plain_number else factor

        parts = {p: tuple(map(as_curve, p)) if _is_scaled(p, options) else p for p in products}
        learners = {
            each: learner_of(each, by_name[each.column], table, options, named.get(each.column))
            for each in dict.fromkeys(chain(*parts.values()))
        }
        return cls(parts, learners, named, options)

    def terms(self, learnt: Sequence[Term]) -> list[Term]:
        """`learnt` has what each of the learners gave."""
        factors = dict(zip(self.learners, learnt, strict=True))
        spanned = _Spanned(intercept=self.options.spans_constant)
        flagged: set[str] = set()  # the columns that already have an indicator for missing
        terms: list[Term] = []
        for product, own in self.parts.items():
            parts = [factors[factor] for factor in own]
            if not _is_free(product, self.options):
                parts = [self._as_flag(*pair, product) for pair in zip(parts, product, strict=True)]
            if len(parts) > 1:
                terms.append(self._interaction(product, parts, spanned))
                continue
            (term,), column = parts, product[0].column
            if isinstance(term, Number | Curve | Flag):
                term = _unflagged(term) if column in flagged else term
                flagged.add(column)
            if _is_free(product, self.options):
                # With no intercept, the first category with no named reference stands in for one.
                whole = self.references.get(column) is None and not spanned.has_constant
                spanned.add(parts, whole=whole or term.reference_level() is None)
                if isinstance(term, Category | Bins) and not whole:
                    term = replace(term, reference=term.baseline)
            elif isinstance(term, Category | Bins) and _is_bounded(term, self.options):
                term = replace(term, reference=term.baseline)
            terms.append(term)
        check_exempt(terms, self.options)
        return terms

    def _as_flag(self, part: Term, factor: Factor, product: Product) -> Term:
        """An interaction needs both answers, unless the model has it without this factor too."""
        has_rest = len(product) == 1 or frozenset(product) - {factor} in self._present
        return Flag.of(part) if has_rest and isinstance(part, Category) else part

    def _interaction(self, product: Product, parts: list[Term], spanned: "_Spanned") -> Interaction:
        _check_width(_name(product), parts)
        dropped = spanned.add(parts) if _is_free(product, self.options) else []
        if _is_scaled(product, self.options):
            curves = [
                f for f, part in zip(product, parts, strict=True) if isinstance(part, Curve | Flag)
            ]
            # Centring adds the products without those factors, so the model must have them already.
            without = (
                each for size in range(len(curves)) for each in combinations(curves, size + 1)
            )
            centred = all(frozenset(product) - {*each} in self._present for each in without)
            parts = [p.scaled(centred=centred) if isinstance(p, Curve | Flag) else p for p in parts]
        return Interaction([_unflagged(part) for part in parts], dropped)

    @cached_property
    def _present(self) -> set[frozenset[Factor]]:
        return {
            *map(frozenset, self.parts),
            *([frozenset()] if self.options.spans_constant else []),
        }


def _name(product: Product) -> str:
    return ":".join(factor.name for factor in product)


def _is_free(product: Product, options: Options) -> bool:
    """Of any penalty."""
    columns = [factor.column for factor in product]
    return options.unpenalised or is_exempt(_name(product), columns, options)


def _is_bounded(term: Term, options: Options) -> bool:
    """With a weight for every level, the others could all move to undo a bound on one."""
    if not (options.bounds and options.spans_constant):
        return False
    if not isinstance(options.bounds, dict):
        return True
    own = {*map(term_key, [term.name, *term.columns, *term.features])}
    return not own.isdisjoint(map(term_key, options.bounds))


def _is_scaled(product: Product, options: Options) -> bool:
    return len(product) > 1 and options.standardize and not _is_free(product, options)


class _Spanned:
    """What the unpenalised terms so far can express, so that later ones add only what is new.

    A product of categories spans a piece for each subset of them: the cells in which just those are
    off their reference levels. Giving each piece to the first term that has it makes the design of
    full rank, and is R's treatment coding wherever that has full rank.
    """

    def __init__(self, *, intercept: bool) -> None:
        self.pieces: set[frozenset[str]] = {frozenset()} if intercept else set()

    @property
    def has_constant(self) -> bool:
        return frozenset() in self.pieces

    def add(self, factors: Sequence[Term], *, whole: bool = True) -> list[list[int]]:
        """The patterns of this product that were already spanned, as `Interaction` takes them.

        Unless it is `whole`, it lacks the cell in which every category is at its reference.
        """
        levelled = [at for at, each in enumerate(factors) if each.reference_level() is not None]
        numeric = {each.name for at, each in enumerate(factors) if at not in levelled}
        known = []
        for size in range(0 if whole else 1, len(levelled) + 1):
            for pattern in combinations(levelled, size):
                piece = frozenset(numeric | {factors[at].name for at in pattern})
                if piece in self.pieces:
                    known.append(list(pattern))
                self.pieces.add(piece)
        return known


def _unflagged(term: Term) -> Term:
    return replace(term, indicator=False) if isinstance(term, Number | Curve | Flag) else term


def _check_width(name: str, factors: Sequence[Term]) -> None:
    if (width := math.prod(factor.width for factor in factors)) > limits.FEATURES:
        raise DataError(f"{quote(name)} has {width:,} features; the limit is {limits.FEATURES:,}.")


def _match_references(references: Mapping[str, object], categories: list[str]) -> dict[str, object]:
    """`references`, under the table's own spelling of each column."""
    columns = {fold(name): name for name in categories}
    if unknown := [name for name in references if fold(name) not in columns]:
        raise ConfigError(
            f"reference names {listing(unknown)}, but the category columns are "
            f"{listing(columns.values()) or 'none'}."
        )
    return {columns[fold(name)]: level for name, level in references.items()}
