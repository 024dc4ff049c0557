"""A function of a number: a transform, a spline or a polynomial."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np

from torchlogit.data.features.graph import Graph
from torchlogit.data.features.terms import bases
from torchlogit.data.features.terms.bases import Basis
from torchlogit.data.features.terms.number import Number, NumberLearner, NumberSummary
from torchlogit.data.features.terms.oddities import Oddities
from torchlogit.data.features.terms.protocol import MISSING_LEVEL, Encoding, Entries, Term
from torchlogit.data.features.terms.values import (
    Distribution,
    onnx_values,
    transform_slopes,
    transformed,
)
from torchlogit.data.sources.table import Block
from torchlogit.errors import DataError, count, quote
from torchlogit.options.factors import Factor

_VALUES_PER_FREEDOM = 2.5  # different ones, for a column to get a spline that was not named


@dataclass(frozen=True)
class OfNumber:
    """What the terms share that are made from one numeric column."""

    name: str
    source: Number  # the column as it is, which knows its range and its missing values
    transforms: Sequence[str]

    @property
    def columns(self) -> list[str]:
        return [self.source.name]

    def shown(self, value: float) -> str:
        """A transformed value, in a name."""
        is_date = self.source.is_date and not self.transforms
        return self.source.shown(value) if is_date else f"{value:.10g}"

    def values(self, block: Block) -> np.ndarray:
        return transformed(block, self.source.name, self.transforms)

    def inspect(self, block: Block, encoding: Encoding) -> Oddities:
        return self.source.inspect(block, encoding)

    def notes(self, oddities: Oddities, rows: int) -> Iterator[str]:
        return self.source.notes(oddities, rows)

    def state(self) -> dict[str, Any]:
        return {key: value for key, value in asdict(self).items() if key != "name"}


def underlying(term: Term) -> Term:
    """Return the number that a curve or bins are made from, or else the term itself."""
    return term.source if isinstance(term, OfNumber) else term


@dataclass(frozen=True)
class Curve(OfNumber):
    """A missing number gets the features' means, and an indicator if this term has one."""

    basis: Basis
    means: list[float]
    deviations: list[float]
    indicator: bool
    bends: int = 0  # the last features of a spline, whose sizes say how much they are penalised
    is_scaled: bool = False  # whether `scaled` made it

    @classmethod
    def restore(cls, name: str, source: dict[str, Any], basis: Any, **state: Any) -> "Curve":
        return cls(name, Number(**source), basis=Basis(**basis), **state)

    @property
    def width(self) -> int:
        return self.basis.width + self.indicator

    @property
    def entries(self) -> int:
        return self.basis.width

    @property
    def features(self) -> list[str]:
        numbered = [f"{self.name}[{at + 1}]" for at in range(self.basis.width)]
        own = numbered if len(numbered) > 1 else [self.name]
        own = [f"scaled({name})" for name in own] if self.is_scaled else own
        return [*own, f"{self.source.name}={MISSING_LEVEL}"][: self.width]

    @property
    def standardised(self) -> range:
        return range(0 if self.is_scaled else self.basis.width - self.bends)

    def scaled(self, *, centred: bool) -> "Curve":
        """With its features standardised, as a factor of a penalised interaction needs them.

        Standardising the products instead would spare a rare level's from the penalty, and that of
        a number far from zero would be little more than the other factor.
        """
        sizes = np.ones(self.basis.width)
        sizes[self.standardised] = [self.deviations[at] or 1 for at in self.standardised]
        table, means = np.array(self.basis.coefficients), np.array(self.means)
        table[0] -= means * centred
        basis = replace(self.basis, coefficients=(table / sizes).tolist())
        return replace(
            self, basis=basis, means=(means * (not centred) / sizes).tolist(), is_scaled=True
        )

    def reference_level(self) -> None:
        return None

    def stand_in(self) -> None:
        return None

    def encode(self, block: Block) -> Encoding:
        values = self.values(block)
        features, missing = self.basis.at(values), np.isnan(values).nonzero()[0]
        features[missing] = self.means
        entries = [Entries(block.rows, at, column) for at, column in enumerate(features.T)]
        if self.indicator:
            entries.append(Entries(missing, self.basis.width, 1.0))
        return Encoding(entries) if self.source.indicator else Encoding(entries, missing)

    def slopes(self, block: Block, column: str) -> list[Entries]:
        values = self.values(block)
        with np.errstate(invalid="ignore"):
            chain = transform_slopes(block, column, self.transforms)
            slopes = self.basis.slopes(values) * chain[:, None]
        slopes[np.isnan(values)] = 0
        if not (finite := np.isfinite(slopes).all(1)).all():
            place = block.place(int(finite.argmin()), column)
            raise DataError(f"{place}: {self.name} has no slope there, so there is no margin.")
        return [Entries(block.rows, at, each) for at, each in enumerate(slopes.T)]

    def describe(self) -> str:
        knots = [self.basis.origin + self.basis.scale * edge for edge in self.basis.edges[1:-1]]
        return f"knots at {', '.join(map(self.shown, knots))}" if knots else ""

    def onnx(self, graph: Graph, weight: np.ndarray) -> str:
        values, missing = onnx_values(graph, self.source.name, self.transforms)
        own, indicator = weight[: self.basis.width], weight[self.basis.width :]
        if_missing = self.means @ own + indicator.sum(0)
        return graph.node("Where", missing, if_missing, self.basis.onnx(graph, values, own))


Summary = tuple[NumberSummary, Distribution]


@dataclass(frozen=True)
class ValuesLearner:
    """The summary that curves and bins are learnt from."""

    factor: Factor
    plain: NumberLearner

    def summarise(self, block: Block, weights: np.ndarray) -> Summary:
        values = transformed(block, self.factor.column, self.factor.transforms)
        return self.plain.summarise(block, weights), Distribution.of(values, weights)

    def merge(self, ours: Summary, theirs: Summary) -> Summary:
        return self.plain.merge(ours[0], theirs[0]), ours[1].merged(theirs[1])

    def require_values(self, spread: Distribution, fewest: int) -> None:
        if len(spread.values) < fewest:
            raise DataError(
                f"{quote(self.factor.name)} needs {count(fewest, 'different value')}, but the rows "
                f"that train a model or a fold have {len(spread.values):,}. Change the formula."
            )


@dataclass(frozen=True)
class CurveLearner(ValuesLearner):
    optional: bool = False  # whether a column with too few values stays a plain number

    def learn(self, summary: Summary, total_weight: float) -> Term:
        source, spread = self.plain.learn(summary[0], total_weight), summary[1]
        factor, basis = self.factor, bases.LINE
        assert isinstance(factor.size, int)
        if self.optional and len(spread.values) < _VALUES_PER_FREEDOM * factor.size:
            return source
        self.require_values(spread, factor.size + 1)
        if factor.shape == "poly":
            basis = bases.polynomial(spread, factor.size)
        elif factor.shape == "spline":
            basis = bases.natural_spline(spread, factor.size, repeats=not self.optional)
        features = basis.at(spread.values)
        means = spread.mean(features)
        moments = means.tolist(), np.sqrt(spread.mean((features - means) ** 2)).tolist()
        bends = factor.size - 1 if factor.shape == "spline" else 0
        return Curve(
            factor.name, source, factor.transforms, basis, *moments, source.indicator, bends
        )
