"""The fitted models that `fit_many` gives."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, overload

import numpy as np
import torch
from torch import Tensor

from torchlogit.core.families import EVEN, NO_LABEL, Family
from torchlogit.core.matrix.dense import Dense
from torchlogit.core.objective.batch import is_shared, of_fits
from torchlogit.data.features.array_encoder import ArrayEncoder
from torchlogit.data.labels.many import ManyData, check_size, read_features
from torchlogit.data.labels.spec import DataSpec
from torchlogit.data.sources.arrays import require_finite
from torchlogit.errors import DataError
from torchlogit.options import checks
from torchlogit.options.checks import checked
from torchlogit.options.keywords import Vector
from torchlogit.results.classifier.classifier import Classifier
from torchlogit.results.classifier.thresholds import fixed_rule
from torchlogit.results.metrics.evaluation import Scored
from torchlogit.results.metrics.rule import Rule
from torchlogit.runtime.devices import own_modes

if TYPE_CHECKING:
    import polars as pl

_WIDENED_ENTRIES = 2**20  # of rows that are cast to float64 at a time, so that they stay in cache


@dataclass(eq=False, repr=False)
class Classifiers:
    """Many models of one shape, in float64 on the CPU. `[i]` is one of them, as a `Classifier`.

    A slice, a list of indices or a mask gives those models, as another `Classifiers`.
    """

    family: Family
    weight: Tensor  # (fits, outputs, features)
    bias: Tensor  # (fits, outputs)
    weight_decay: Tensor  # (fits,)
    feature_means: Tensor  # (fits, features)
    feature_deviations: Tensor
    float32: bool  # as `Classifier` has them
    intercept: bool
    alone: dict[int, Classifier] = field(default_factory=dict)  # those that `fit` made

    def __len__(self) -> int:
        return len(self.weight)

    def __iter__(self) -> Iterator[Classifier]:
        return map(self._one, range(len(self)))

    @overload
    def __getitem__(self, index: int) -> Classifier: ...

    @overload
    def __getitem__(self, index: "slice | Vector") -> "Classifiers": ...

    def __getitem__(self, index: "int | slice | Vector") -> "Classifier | Classifiers":
        chosen: Any = index.cpu().numpy() if isinstance(index, Tensor) else index
        places = np.arange(len(self))[chosen]
        if places.ndim > 1 or not places.size:
            raise IndexError("The index must choose one model, or a list of at least one.")
        return self._some(places.tolist()) if places.ndim else self._one(int(places))

    def _some(self, places: list[int]) -> "Classifiers":
        tensors: dict[str, Any] = {
            name: v[places] for name, v in vars(self).items() if isinstance(v, Tensor)
        }
        alone = {new: self.alone[old] for new, old in enumerate(places) if old in self.alone}
        return replace(self, **tensors, alone=alone)

    def _one(self, index: int) -> Classifier:
        if index in self.alone:
            return self.alone[index]
        return Classifier(
            weight=self.weight[index].clone(),
            bias=self.bias[index].clone(),
            classes=list(range(self.family.classes)),
            rule=self._rule,
            encoder=ArrayEncoder(self.weight.shape[2], sparse=False),
            data_spec=DataSpec(),
            feature_means=self.feature_means[index].clone(),
            feature_deviations=self.feature_deviations[index].clone(),
            weight_decay=float(self.weight_decay[index]),
            l1=0.0,
            history=[],
            caveat="No standard errors or p-values: they are not valid for a penalised fit.",
            float32=self.float32,
            intercept=self.intercept or bool(self.bias[index].any()),
        )

    def logits(self, x: object) -> Tensor:
        """(fits, rows, outputs), on the device of `x`, which is shaped as for `fit_many`."""
        rows = read_features(x)
        logits = self._logits(rows)
        if not logits.sum().isfinite():
            for index, each in enumerate(rows.expand(len(self), -1, -1)):
                _require_finite(each, ~each.isnan().all(1), index)  # padding's logits are NaN too
        return logits

    def _logits(self, rows: Tensor) -> Tensor:
        fits, _, width = self.weight.shape
        if rows.shape[-1] != width or not (is_shared(rows) or len(rows) == fits):
            raise DataError(
                f"x must be ({fits}, rows, {width}) or (rows, {width}), not {tuple(rows.shape)}."
            )
        check_size("The fits, rows and outputs", fits, rows.shape[-2], self.family.outputs)
        step = fits if is_shared(rows) else max(1, _WIDENED_ENTRIES // rows[0].numel())
        with own_modes():
            weight, bias = self.weight.to(rows.device), self.bias.to(rows.device)
            groups = (slice(start, start + step) for start in range(0, fits, step))
            products = [weight[some] @ of_fits(rows, some).double().mT for some in groups]
            return torch.cat(products).mT + bias[:, None]

    def predict_proba(self, x: object) -> Tensor:
        """(fits, rows, classes)"""
        return self.family.probabilities(self.logits(x))

    def predict(self, x: object) -> Tensor:
        """Return each model's class index for each row, or -100 for one of NaN. (fits, rows)"""
        logits = self.logits(x)
        decided = self._rule.decide(logits.flatten(0, 1)).long().view(logits.shape[:2])
        return decided.masked_fill(logits[..., 0].isnan(), NO_LABEL)

    def evaluate(
        self,
        x: object,
        y: Vector,
        *,
        sample_weight: "Vector | None" = None,
        metrics: Sequence[str] | None = None,
    ) -> "pl.DataFrame":
        """Return a line for each fit, with the named `metrics` of `Classifier.evaluate`, or all.

        The arguments are shaped as for `fit_many`, and padding is left out in the same way.
        """
        import polars as pl

        wanted = None if metrics is None else checked("metrics", checks.names, metrics)
        classes, rule, lines = list(range(self.family.classes)), self._rule, []
        with own_modes():
            data = ManyData.read(x, y, sample_weight, len(classes), len(self), counted="the result")
            if len(data) != len(self):
                raise DataError(f"There is one model, but rows for {len(data):,} fits.")
            for index, logits in enumerate(self._logits(data.x)):
                rows = data.weights[index] > 0
                if not rows.any():
                    raise DataError(f"Fit {index} (from 0) has no row with a label and a weight.")
                if not logits[rows].sum().isfinite():
                    _require_finite(data.x.expand(len(self), -1, -1)[index], rows, index)
                weights = None if sample_weight is None else data.weights[index, rows]
                scored = Scored(rule, classes, logits[rows], data.targets[index, rows], weights)
                found = {name: scored.metric(name) for name in wanted or scored.names}
                lines.append({"fit": index, "rows": len(scored.logits), **found})
        return pl.DataFrame(lines)

    @property
    def _rule(self) -> Rule:
        return fixed_rule(self.family, EVEN)

    def __repr__(self) -> str:
        fits, _, width = self.weight.shape
        return f"<Classifiers: {fits:,} {self.family.name} fits of {width:,} features>"


def _require_finite(x: Tensor, rows: Tensor, fit: int) -> None:
    """Name the first value of the marked rows that is not finite."""
    require_finite(Dense(x.where(rows[:, None], 0)), range(len(x)), f"Fit {fit}: x")
