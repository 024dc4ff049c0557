"""The statistician's tables for a fitted model: coefficients, tests, intervals and margins."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import TYPE_CHECKING, Any

import numpy as np
import polars as pl
import torch
from torch import Tensor
from torch.nn import functional as F

from torchlogit import limits
from torchlogit.core.matrix.chunk import logits_of
from torchlogit.core.matrix.dense import Dense
from torchlogit.core.matrix.protocol import Matrix
from torchlogit.core.matrix.sparse import Sparse
from torchlogit.core.objective.coordinates import bias_part, feature_part
from torchlogit.data.features.protocol import scoring_rows
from torchlogit.data.labels.labelled import row_index
from torchlogit.data.sources.cells import find
from torchlogit.data.sources.protocol import Source
from torchlogit.errors import (
    ConfigError,
    DataError,
    DataWarning,
    InferenceWarning,
    count,
    listing,
    warn,
)
from torchlogit.options import checks
from torchlogit.options.checks import checked
from torchlogit.results.classifier.contrasts import Contrasts, contrasts
from torchlogit.results.inference.covariance import without_error
from torchlogit.results.inference.curvature import Covariance
from torchlogit.results.inference.estimates import Estimates, are_estimable, stands_in
from torchlogit.results.inference.influence import information
from torchlogit.results.inference.summary import coefficient_table, tails, wald_columns
from torchlogit.results.metrics.bootstrap import USUAL_LEVEL
from torchlogit.results.metrics.inputs import chosen
from torchlogit.runtime.lanes import even_slices
from torchlogit.runtime.process import require_polars_threads

if TYPE_CHECKING:
    from torchlogit.results.classifier.classifier import Classifier

_KINDS = checks.choice("classical", "robust", "cluster")
_MOMENT_ROUNDING = 1e-4  # relative, of a variance that was summed in float32
_DENSE_ENTRIES = 2**22  # of rows at a time


@dataclass(frozen=True)
class Analysis:
    model: "Classifier"
    errors: str  # their kind
    level: float

    @classmethod
    def of(cls, model: "Classifier", errors: str | None, level: float = USUAL_LEVEL) -> "Analysis":
        require_polars_threads()
        kind = checked("errors", _KINDS, errors or model.default_errors)
        if model.standard_errors and kind not in model.standard_errors:
            if kind == "cluster":
                raise ConfigError("Clustered errors need the clusters: fit with cluster=COLUMN.")
            raise ConfigError(
                "Classical errors take weights as counts of rows, but these were survey weights. "
                "Use the robust ones, which are design-based, or fit with survey=False."
            )
        return cls(model, kind, checked("level", checks.number(0, 1, strict=True), level))

    @property
    def estimates(self) -> Estimates:
        model = self.model
        if not model.standard_errors:
            raise ConfigError(f"This needs the coefficients' covariance. {model.caveat}")
        if not model.covariances:
            raise ConfigError("This model was saved before covariances were. Fit it again.")
        spread = Covariance(model.covariances[self.errors], model.feature_means, len(model.weight))
        return Estimates(model.family, model.weight, spread, self._freedom)

    @property
    def posterior(self) -> Estimates:
        """The Laplace posterior, which for a fit with no penalty is its `estimates`."""
        model = self.model
        if model.empty_classes:
            raise ConfigError(f"This needs rows of every class. {model.caveat}")
        if model.posterior is None and not model.standard_errors:
            raise ConfigError(
                f"This needs the coefficients' covariance. {model.caveat} Or keep a penalised "
                "fit's with posterior=True."
            )
        if model.posterior is None:
            return self.estimates
        return Estimates(model.family, model.weight, model.posterior, None)

    def _lines(self) -> tuple[list[str], Tensor, Tensor]:
        """The terms of one output in a summary, with their places among its coefficients and signs.

        An intercept comes first. Cutpoints come last, and are the biases with the sign changed.
        """
        model, width = self.model, self.model.encoder.width
        names, places = model.feature_names, list(range(width))
        if model.family.ordered:
            names += [f"{below}|{above}" for below, above in pairwise(model.classes)]
            places += range(width, len(names))
        elif model.intercept:
            names, places = ["Intercept", *names], [width, *places]
        order = torch.tensor(places, device="cpu")
        return names, order, 1 - 2 * ((order >= width) & model.family.ordered)

    def summary(self) -> pl.DataFrame:
        model = self.model
        if model.caveat:
            warn(InferenceWarning, model.caveat)
        shown = self._contrasts(model.weight, model.bias)
        coefficients = torch.cat([shown.weight, shown.bias.view(len(shown.weight), -1)], 1)
        se = model.standard_errors.get(self.errors)
        outputs = [model.output_names[at] for at in self._outputs]
        if model.family.relative:
            if se is not None and self._base:
                variances = self.estimates.covariance(self._base).diagonal().view(se.shape)
                se = variances.sqrt().masked_fill(se[1].isnan(), torch.nan)
            coefficients = coefficients - coefficients[self._base]
        terms, places, signs = self._lines()
        references = [*shown.references, *[None] * len(model.classes)]
        se = torch.full_like(coefficients, math.nan) if se is None else se
        columns = wald_columns(coefficients, se, self.level, self._freedom) | self._profiled(
            coefficients
        )
        columns = {name: each[self._outputs][:, places] for name, each in columns.items()}
        low, high = (columns[name] * signs for name in ("low", "high"))
        columns |= {name: columns[name] * signs for name in ("coef", "z")}
        table = coefficient_table(
            terms,
            [references[at] for at in places.tolist()],
            None if model.family.ordered else outputs,
            columns | {"low": low.minimum(high), "high": low.maximum(high)},
            F.pad(torch.from_numpy(~model.encoder.bases()), (0, len(model.classes)), value=True)[
                places
            ],
        )
        return table if model.standard_errors else table.fill_nan(None)

    @property
    def is_profiled(self) -> bool:
        """Whether `summary` gives profile intervals. A softmax's are for one base class."""
        profiles = self.model.profiles
        if profiles is None or self.errors != "classical":
            return False
        return not self.model.family.relative or bool(profiles.offsets[self._base].isnan().all())

    def _profiled(self, coefficients: Tensor) -> dict[str, Tensor]:
        """Return the columns of `summary` that profiles replace."""
        profiles = self.model.profiles
        if profiles is None or not self.is_profiled:
            return {}
        low, high = (coefficients[..., None] + profiles.reaches(self.level)).unbind(-1)
        if profiles.at_zero.isnan().all():
            return {"low": low, "high": high}
        z = -profiles.at_zero
        return {"z": z, "p": tails(z, self.level, None)[0], "low": low, "high": high}

    def _contrasts(self, weight: Tensor, bias: Tensor) -> Contrasts:
        constant = self.model.intercept or self.model.family.in_sets  # which a softmax absorbs
        return contrasts(self.model.encoder, weight, bias, intercept=constant)

    def covariance(self) -> Tensor:
        model, estimates = self.model, self.posterior
        slopes, width = model.weight.shape
        if (slopes * width) ** 2 > limits.DENSE_CELLS:
            raise ConfigError(
                f"The covariance of {slopes * width:,} weights is too large to write out."
            )
        covariance, (_, shown, signs) = estimates.covariance(self._base), self._lines()
        for _ in range(2):  # its rows, then its columns
            weight, bias = covariance.reshape(len(covariance) * slopes, -1).tensor_split([width], 1)
            if not model.standard_errors:  # then every level has a weight
                weight, bias, _ = self._contrasts(weight, bias[:, 0])
            by_slope = torch.column_stack([weight, bias]).view(len(covariance), slopes, -1)
            covariance = (by_slope[:, self._outputs][..., shown] * signs).flatten(1).T
        if not model.standard_errors:
            return covariance
        held = model.standard_errors[self.errors][-1, shown].isnan().repeat(len(self._outputs))
        return covariance.masked_fill(held | held[:, None], torch.nan)

    def anova(self) -> pl.DataFrame:
        estimates, encoder = self.estimates, self.model.encoder
        owners = encoder.owners()[: encoder.width]
        if self.model.caveat:
            warn(InferenceWarning, self.model.caveat)
        lost = feature_part(
            without_error(self.model.standard_errors, self.errors, self.model.encoder.width)
        )
        lines = []
        for at, (name, wider) in enumerate(
            zip(encoder.term_names(), encoder.containers(), strict=True)
        ):
            own, without = owners == at, torch.isin(owners, owners.new_tensor(wider))
            freedom, *test = estimates.wald_test(own.nonzero()[:, 0], without.nonzero()[:, 0])
            is_open = lost[own].any() or stands_in(self.model.aliases, own, without)
            test.append(estimates.inflation(own.nonzero()[:, 0]))
            lines.append((name, freedom, *([math.nan] * len(test) if is_open else test)))
        return pl.DataFrame(lines, ["term", "df", "statistic", "p", "vif"], orient="row")

    def intervals(self, source: Source, offsets: np.ndarray | None) -> pl.DataFrame:
        """`source` is prepared."""
        self.model.refuse_sets("predict_interval")
        model, estimates = self.model, self.posterior
        outputs = 1 if model.family.has_positive else len(model.classes)
        parts = [model.weight.new_zeros(0, outputs, 3)]
        for x, logits in self._pieces(source, offsets, estimates.spread):
            odds, errors = estimates.log_odds(x, logits)
            reach = self.reach * errors
            parts.append(torch.stack([odds, odds - reach, odds + reach], 2).sigmoid())
            if model.aliases is not None:
                ones = logits.new_ones(len(logits), 1)
                parts[-1][~are_estimable(model.aliases, x.dense()[:, None], ones)] = math.nan
            if model.standard_errors:
                parts[-1][self.lack_errors(x.dense(), biased=True), :, 1:] = math.nan
        joined = torch.cat(parts)
        if unknown := int(joined[:, 0, 1].isnan().sum()):
            warn(
                InferenceWarning,
                f"{source.name}: {count(unknown, 'row')} cannot be estimated, as no training row, "
                "or only a cluster or two, had such a combination of values.",
            )
        values = joined.flatten(0, 1).numpy()
        return self._by_class(pl.DataFrame(values, ["p", "low", "high"], orient="row"))

    def uncertainty(self, source: Source, offsets: np.ndarray | None) -> pl.DataFrame:
        """`source` is prepared."""
        family, spread = self.model.family, self.posterior.spread
        if family.ordered or family.in_sets:
            raise ConfigError("uncertainty is for binary and softmax models.")
        parts = [self.model.weight.new_zeros(0, 2)]
        for x, logits in self._pieces(source, offsets, spread):
            entropy = torch.special.entr(family.probabilities(logits)).sum(1)
            gain = information(family, logits, spread.of_logits(x))
            parts.append(torch.stack([entropy, gain.minimum(entropy)], 1))  # all a label can say
        return pl.DataFrame(torch.cat(parts).numpy(), ["entropy", "information"], orient="row")

    def contrast(self, change: Tensor) -> dict[str, Any]:
        """Return the odds ratio of a change of the features. A softmax has one for each class."""
        model, slopes = self.model, len(self.model.weight)
        mixes = torch.eye(slopes, dtype=change.dtype, device="cpu")
        mixes = (mixes - mixes[self._base] * model.family.relative)[self._outputs]
        by_weight = mixes[..., None] * change
        coef, no_bias = mixes @ model.weight @ change, change.new_zeros(len(mixes), len(model.bias))
        se = torch.full_like(coef, math.nan)
        if model.covariances or (model.posterior and not model.empty_classes):
            se = self.posterior.errors(by_weight, no_bias)
        elif model.caveat:
            warn(InferenceWarning, model.caveat)
        if model.standard_errors and self.lack_errors(change[None]):
            se = se + math.nan
        coef[~are_estimable(model.aliases, by_weight, model.family.by_slope(no_bias))] = math.nan
        found = wald_columns(coef, se, self.level, self._freedom)
        values = {"odds_ratio": coef.exp(), "low": found["low"].exp(), "high": found["high"].exp()}
        lists = {name: each.tolist() for name, each in (values | {"p": found["p"]}).items()}
        lists["p"] = lists["p"] if model.standard_errors else [None] * len(coef)
        if slopes == 1:
            return {name: each[0] for name, each in lists.items()}
        return lists | {"class": [model.output_names[at] for at in self._outputs]}

    def _pieces(
        self, source: Source, offsets: np.ndarray | None, spread: Covariance
    ) -> Iterator[tuple[Matrix, Tensor]]:
        """Yield some rows at a time, as features and logits. Only a diagonal takes sparse rows."""
        model, (slopes, width) = self.model, self.model.weight.shape
        weight = model.encoder.extend(model.weight)
        step = 1 + _DENSE_ENTRIES // (width * (slopes if spread.form == "whole" else 1))
        for ids, matrix in scoring_rows(model.encoder, source, None):
            is_sparse = spread.form == "diagonal" and isinstance(matrix, Sparse)
            for rows in even_slices(len(ids), len(ids) if is_sparse else step):
                x = matrix.take(rows)
                x = (x if x.values.is_cpu else x.moved(Tensor.cpu)).cast(torch.float64)
                offset = (
                    None if offsets is None else torch.from_numpy(offsets[row_index(ids[rows])])
                )
                logits = logits_of(x, weight, model.bias, offset).contiguous()
                if is_sparse:
                    yield x.columns(torch.arange(width, device="cpu")), logits
                else:
                    yield Dense(model.encoder.fold(x.dense())), logits

    def margins(
        self, source: Source, offsets: np.ndarray | None, weights: np.ndarray | None
    ) -> pl.DataFrame:
        """`source` is prepared, and its rows have been counted."""
        # Imported here, as they load scipy.
        from torchlogit.data.features.variations import varied
        from torchlogit.results.classifier.margins import Linear, average_effects

        model = self.model
        model.refuse_sets("margins")
        estimates = self.estimates if model.standard_errors else None
        if model.caveat:
            warn(InferenceWarning, model.caveat)
        effects, rows = average_effects(
            Linear(model.family, model.weight, model.bias),
            varied(model.encoder, source, self._zero_or_one),
            offsets,
            weights,
            gradients=estimates is not None or model.aliases is not None,
        )
        if not effects:
            raise DataError(f"{source.name} has no complete row with a number or a category.")
        if left_out := source.rows - rows:
            warn(
                DataWarning,
                f"{source.name}: the margins leave out {count(left_out, 'row')} with a missing "
                "value or a level that training never saw.",
            )
        effect = torch.cat([each.values for each in effects.values()])
        se = torch.full_like(effect, torch.nan)
        if estimates:
            se = torch.cat(
                [estimates.errors(each.by_weight, each.by_bias) for each in effects.values()]
            )
        terms = [name for name, each in effects.items() for _ in each.values]
        if model.aliases is not None:
            known = torch.cat(
                [
                    are_estimable(
                        model.aliases, each.by_weight, model.family.by_slope(each.by_bias)
                    )
                    for each in effects.values()
                ]
            )
            effect[~known] = se[~known] = torch.nan
            if unknown := dict.fromkeys(chosen(terms, ~known)):
                warn(InferenceWarning, f"No margin can be estimated for {listing(unknown)}.")
        if estimates:
            moved = [each.moved.expand(len(each.values), -1) for each in effects.values()]
            se[self.lack_errors(torch.cat(moved))] = torch.nan
        columns = {"effect": effect, "se": se, "low": effect - self.reach * se}
        columns |= {
            "high": effect + self.reach * se,
            "p": tails(effect / se, self.level, self._freedom)[0],
        }
        table = pl.DataFrame({"term": terms} | {name: v.numpy() for name, v in columns.items()})
        return self._by_class(table if estimates else table.fill_nan(None))

    def lack_errors(self, changes: Tensor, *, biased: bool = False) -> Tensor:
        """Say which changes of the features involve a coefficient with no error of this kind."""
        lost = without_error(self.model.standard_errors, self.errors, self.model.encoder.width)
        # Where every cluster has its own effect, the bias is that of the reference cluster.
        is_bias_lost = bias_part(lost) | (
            lost.sum() >= self.model.statistics.get("clusters", math.inf) - 1
        )
        return changes[:, feature_part(lost)].any(1) | (is_bias_lost & biased)

    @property
    def reach(self) -> float:
        """Of an interval, in standard errors."""
        return tails(torch.zeros(1), self.level, self._freedom)[1]

    @property
    def _base(self) -> int:
        model = self.model
        if not model.family.relative:
            return 0
        if model.base_class is None:
            return min({*range(len(model.classes))} - {*model.empty_classes})
        return find(model.base_class, model.classes, "base_class")

    @property
    def _outputs(self) -> list[int]:
        """Those that have lines in the summary."""
        outputs = len(self.model.weight)
        hidden = [*self.model.empty_classes, *[self._base] * self.model.family.relative]
        return [at for at in range(outputs) if at not in hidden or outputs == 1]

    @property
    def _freedom(self) -> float | None:
        """Of Student's t: the clusters less one, as in Stata, or for a survey as in R's svyglm."""
        model = self.model
        units = model.statistics.get("clusters" if self.errors == "cluster" else "observations")
        if not model.standard_errors or units is None:  # older files did not count the clusters
            return None
        if "classical" not in model.standard_errors:
            return units - model.statistics["parameters"]
        return units - 1 if self.errors == "cluster" else None

    @property
    def _zero_or_one(self) -> list[bool]:
        """Which features have the moments of a column of 0 and 1."""
        means, variances = self.model.feature_means, self.model.feature_deviations.square()
        alike = torch.isclose(variances, means * (1 - means), rtol=_MOMENT_ROUNDING, atol=0)
        return (alike & (variances > 0)).tolist()

    def _by_class(self, table: pl.DataFrame) -> pl.DataFrame:
        """With a column for the class, if the table's lines go round the classes."""
        classes = self.model.classes
        if self.model.family.has_positive:
            return table
        labels = pl.Series("class", classes, strict=False)
        return table.with_columns(labels.gather(np.arange(len(table)) % len(classes)))
