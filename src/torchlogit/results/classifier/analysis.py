"""The statistician's tables for a fitted model: coefficients, tests, intervals and margins."""

import math
from dataclasses import dataclass
from itertools import pairwise
from typing import TYPE_CHECKING

import numpy as np
import polars as pl
import torch
from torch import Tensor

from torchlogit.core.objective.coordinates import bias_part, feature_part
from torchlogit.data.features.protocol import scoring_rows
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
from torchlogit.results.classifier.contrasts import contrasts
from torchlogit.results.inference.covariance import without_error
from torchlogit.results.inference.estimates import Estimates, are_estimable, stands_in
from torchlogit.results.inference.summary import coefficient_table, tails
from torchlogit.results.metrics.bootstrap import USUAL_LEVEL
from torchlogit.results.metrics.inputs import chosen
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
        centred = model.covariances[self.errors]
        return Estimates(model.family, model.weight, centred, model.feature_means, self._freedom)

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
        constant = model.intercept or model.family.in_sets  # which a set's softmax absorbs
        shown = contrasts(model.encoder, model.weight, model.bias, intercept=constant)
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
        return coefficient_table(
            terms,
            [references[at] for at in places.tolist()],
            None if model.family.exclusive and len(model.weight) == 1 else outputs,
            coefficients[self._outputs][:, places] * signs,
            None if se is None else se[self._outputs][:, places],
            self.level,
            self._freedom,
        )

    def covariance(self) -> Tensor:
        covariance = self.estimates.covariance(self._base)
        errors = self.model.standard_errors[self.errors]
        _, shown, signs = self._lines()
        order = (
            torch.arange(len(covariance), device="cpu")
            .view(errors.shape)[self._outputs][:, shown]
            .flatten()
        )
        held, signs = (
            each.repeat(len(self._outputs)) for each in (errors[-1, shown].isnan(), signs)
        )
        return (covariance[order[:, None], order] * signs * signs[:, None]).masked_fill(
            held | held[:, None], torch.nan
        )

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
            lines.append((name, freedom, *([math.nan] * 2 if is_open else test)))
        return pl.DataFrame(lines, ["term", "df", "statistic", "p"], orient="row")

    def intervals(self, source: Source, offsets: np.ndarray | None) -> pl.DataFrame:
        """`source` is prepared."""
        self.model.refuse_sets("predict_interval")
        model, estimates = self.model, self.estimates
        outputs = 1 if model.family.has_positive else len(model.classes)
        step = 1 + _DENSE_ENTRIES // model.encoder.width
        parts = [torch.zeros(0, outputs, 3, dtype=torch.float64)]
        for ids, matrix in scoring_rows(model.encoder, source, None):
            for start in range(0, len(ids), step):
                rows = slice(start, start + step)
                x = model.encoder.fold(matrix.dense(rows).double().cpu())
                logits = x @ model.weight.T + model.bias
                if offsets is not None:
                    logits += torch.from_numpy(offsets[np.array(ids[rows]), None])
                odds, errors = estimates.log_odds(x, logits)
                reach = self.reach * errors
                parts.append(torch.stack([odds, odds - reach, odds + reach], 2).sigmoid())
                parts[-1][~are_estimable(model.aliases, x[:, None], x.new_ones(len(x), 1))] = (
                    math.nan
                )
                parts[-1][self.lack_errors(x, biased=True), :, 1:] = math.nan
        joined = torch.cat(parts)
        if unknown := int(joined[:, 0, 1].isnan().sum()):
            warn(
                InferenceWarning,
                f"{source.name}: {count(unknown, 'row')} cannot be estimated, as no training row, "
                "or only a cluster or two, had such a combination of values.",
            )
        values = joined.flatten(0, 1).numpy()
        return self._by_class(pl.DataFrame(values, ["p", "low", "high"], orient="row"))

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
