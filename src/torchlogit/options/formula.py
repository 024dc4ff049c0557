"""Model formulas, in the notation of Wilkinson and Rogers (1973) as R has it.

formulaic's parser makes a tree of the text. Its evaluation, which would run Python, is never used:
the tree is multiplied out here, into products of `Factor`s.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import chain
from typing import Any, TypeAlias

from torchlogit import limits
from torchlogit.errors import ConfigError, printable, quote
from torchlogit.options.factors import Factor, read_call

Product: TypeAlias = tuple[Factor, ...]  # with no factors, it is the intercept
_Products: TypeAlias = dict[frozenset[Factor], Product]  # in order, and each only once
NO_TERM = "The formula has no term. Any fit's statistics have those of the intercept alone."
_DEEPEST = 50  # brackets within brackets


@dataclass(frozen=True)
class _Node:
    """An operator with its operands, or else a factor, ".", "0" or "1"."""

    what: Factor | str
    operands: tuple["_Node", ...] = ()


@dataclass(frozen=True)
class Formula:
    targets: list[str]  # empty if there is no left side
    parts: list[tuple[str, _Node]]  # of the right side, each after its "+" or "-"

    @cached_property
    def factors(self) -> list[Factor]:
        """Every one that is written, even if only to be taken away."""
        return list(dict.fromkeys(leaf for leaf in self._leaves() if isinstance(leaf, Factor)))

    @property
    def has_dot(self) -> bool:
        return "." in self._leaves()

    @cached_property
    def intercept(self) -> bool:
        """As in R, the last 1 or 0 decides, in whatever brackets, and each minus reverses it."""
        kept, waiting = True, [(node, sign == "+") for sign, node in reversed(self.parts)]
        while waiting:
            node, added = waiting.pop()
            if not node.operands and node.what in ("0", "1"):
                kept = added == (node.what == "1")
            waiting += [(each, added != (node.what == "-")) for each in reversed(node.operands)]
        return kept

    def products(self, dot: Sequence[str], resolve: Callable[[Factor], Factor]) -> list[Product]:
        """Main effects first, as in R. `dot` has the columns that "." stands for.

        `resolve` gives each factor as the table has it, so that two spellings are one.
        """
        found = _Expansion(dot, resolve).sum(self.parts)
        return sorted((product for product in found.values() if product), key=len)

    def _leaves(self) -> Iterator[Factor | str]:
        waiting = [node for _, node in reversed(self.parts)]
        while waiting:
            node = waiting.pop()
            waiting += reversed(node.operands)
            if not node.operands:
                yield node.what


@lru_cache(maxsize=32)  # options are checked again each time that they are copied
def parse(text: str) -> Formula:
    if len(text) > limits.FORMULA_CHARACTERS:
        raise ConfigError(f"A formula may have at most {limits.FORMULA_CHARACTERS:,} characters.")
    tree = _tree(text)
    *left, right = tree.args if _symbol(tree) == "~" else [tree]
    targets = []
    for sign, node in _parts(left[0], 0) if left else ():
        if sign == "-" or not (isinstance(node.what, Factor) and node.what.is_plain):
            raise ConfigError("The left side of a formula must be the label column, as it is.")
        targets.append(node.what.column)
    formula = Formula(targets, _parts(right, 0))
    if not (formula.factors or formula.has_dot):
        raise ConfigError(NO_TERM)
    formula.products([], lambda factor: factor)  # so that one past a limit is refused at once
    return formula


def _tree(text: str) -> Any:
    from formulaic.errors import FormulaicError  # here, since importing it takes most of a second
    from formulaic.parser import DefaultOperatorResolver
    from formulaic.parser.algos import tokenize, tokens_to_ast

    try:
        tree = tokens_to_ast(tokenize(text), DefaultOperatorResolver(feature_flags={"twosided"}))
    except (FormulaicError, RuntimeError, IndexError, AttributeError) as error:  # stray brackets
        cause = printable(str(error).partition("\n")[0], 200)
        raise ConfigError(f"The formula {quote(text)} cannot be read: {cause}") from None
    if tree is None:
        raise ConfigError("The formula is empty.")
    return tree


def _symbol(tree: Any) -> str | None:
    return tree.operator.symbol if hasattr(tree, "operator") else None


def _parts(tree: Any, depth: int) -> list[tuple[str, _Node]]:
    """A sum as a list, since a long one would be too deep to follow as a tree."""
    parts = []
    while (sign := _symbol(tree)) in ("+", "-"):
        parts.append((sign, _node(tree.args[-1], depth + 1)))
        if len(tree.args) == 1:
            return parts[::-1]
        tree = tree.args[0]
    return [("+", _node(tree, depth + 1)), *parts[::-1]]


def _node(tree: Any, depth: int) -> _Node:
    if depth > _DEEPEST:
        raise ConfigError(f"The formula is nested more than {_DEEPEST} deep.")
    symbol = _symbol(tree)
    if symbol in ("+", "-"):
        return _Node("sum", tuple(_Node(sign, (node,)) for sign, node in _parts(tree, depth)))
    if symbol in ("**", "^"):
        power = getattr(tree.args[1], "token", "")
        if power not in map(str, range(1, limits.INTERACTION_FACTORS + 1)):
            raise ConfigError(
                f"A power in a formula crosses terms, and must be from 1 to "
                f"{limits.INTERACTION_FACTORS}. For a column's power, write poly(x, 2) or sqrt(x)."
            )
        return _Node(power, (_node(tree.args[0], depth + 1),))
    if symbol in (":", "*", "/"):
        return _Node(symbol, tuple(_node(each, depth + 1) for each in tree.args))
    if symbol is not None:
        raise ConfigError(f"A formula cannot have the operator {quote(symbol)} there.")
    if tree.kind.value == "name":
        return _Node(Factor(tree.token))
    if tree.kind.value == "python":
        return _Node(read_call(tree.token))
    if tree.token not in (".", "0", "1"):
        raise ConfigError(
            f"The formula cannot have {quote(tree.token)}. Put an odd column name in backticks."
        )
    return _Node(tree.token)


def _refuse_power(node: _Node, first: _Products, second: _Products, power: str) -> None:
    """R takes a term crossed with itself for that term, which nobody means."""
    terms = [[key for key in each if key] for each in (first, second)]
    # A dot may happen to stand for one column.
    if power == "1" or [*map(len, terms)] != [1, 1] or Formula([], [("+", node)]).has_dot:
        return
    if shared := sorted(factor.name for factor in terms[0][0] & terms[1][0]):
        raise ConfigError(
            f"A formula has no arithmetic, so {quote(shared[0])} cannot be raised to a power or "
            f"multiplied by itself. Write poly({printable(shared[0])}, {power})."
        )


@dataclass(frozen=True)
class _Expansion:
    dot: Sequence[str]
    resolve: Callable[[Factor], Factor]

    def sum(self, parts: Sequence[tuple[str, _Node]]) -> _Products:
        total: _Products = {}
        for sign, node in parts:
            if node.what == "0":  # adding it takes the intercept away
                sign, node = "+" if sign == "-" else "-", _Node("1")
            for key, product in self._of(node).items():
                if sign == "+":
                    total.setdefault(key, product)
                else:
                    total.pop(key, None)
            _check_count(len(total))
        return total

    def _of(self, node: _Node) -> _Products:
        if isinstance(node.what, Factor):
            return _products([(self.resolve(node.what),)])
        if node.what == "sum":
            return self.sum([(str(each.what), each.operands[0]) for each in node.operands])
        if not node.operands:
            if node.what == ".":
                return _products([(self.resolve(Factor(column)),) for column in self.dot])
            return _products([()] if node.what == "1" else [])
        first = self._of(node.operands[0])
        if node.what.isdigit():
            _refuse_power(node, first, first, node.what)
            power = first
            for _ in range(int(node.what) - 1):
                power = first | _crossed(power, first)
            return power
        second = self._of(node.operands[1])
        if node.what == "/":  # the second within each combination of the first
            return first | _crossed(_products([tuple(chain(*first.values()))]), second)
        _refuse_power(node, first, second, "2")
        crossed = _crossed(first, second)
        return crossed if node.what == ":" else first | second | crossed


def _crossed(first: _Products, second: _Products) -> _Products:
    _check_count(len(first) * len(second))
    return _products([(*a, *b) for a in first.values() for b in second.values()])


def _products(products: Sequence[Product]) -> _Products:
    found: _Products = {}
    for product in products:
        distinct = tuple(dict.fromkeys(product))
        if len(distinct) > limits.INTERACTION_FACTORS:
            raise ConfigError(
                f"An interaction may have at most {limits.INTERACTION_FACTORS} factors."
            )
        found.setdefault(frozenset(distinct), distinct)
    return found


def _check_count(terms: int) -> None:
    if terms > limits.FORMULA_TERMS:
        raise ConfigError(f"The formula has over {limits.FORMULA_TERMS:,} terms, the limit.")
