"""The fitted models that `fit_many` gives."""

import operator
from collections.abc import Iterator
from dataclasses import dataclass, field

import torch
from torch import Tensor

from torchlogit.core.families import EVEN, Family
from torchlogit.core.matrix.dense import Dense
from torchlogit.core.objective.batch import is_shared, of_fits
from torchlogit.data.features.array_encoder import ArrayEncoder
from torchlogit.data.labels.many import check_size, read_features
from torchlogit.data.labels.spec import DataSpec
from torchlogit.data.sources.arrays import require_finite
from torchlogit.errors import DataError
from torchlogit.results.classifier.classifier import Classifier
from torchlogit.results.classifier.thresholds import fixed_rule
from torchlogit.runtime.devices import own_modes

_WIDENED_ENTRIES = 2**20  # of rows that are cast to float64 at a time, so that they stay in cache


@dataclass(eq=False, repr=False)
class Classifiers:
    """Many models of one shape, in float64 on the CPU. `[i]` is one of them, as a `Classifier`."""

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
        return (self[index] for index in range(len(self)))

    def __getitem__(self, index: int) -> Classifier:
        index = range(len(self))[operator.index(index)]
        if index in self.alone:
            return self.alone[index]
        return Classifier(
            weight=self.weight[index].clone(),
            bias=self.bias[index].clone(),
            classes=list(range(self.family.classes)),
            rule=fixed_rule(self.family, EVEN),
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
        rows, (fits, _, width) = read_features(x), self.weight.shape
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
            logits = torch.cat(products).mT + bias[:, None]
        if not logits.sum().isfinite():
            for index, each in enumerate(rows.expand(fits, -1, -1)):
                padding = each.isnan().all(1, keepdim=True)  # whose logits are NaN too
                require_finite(
                    Dense(each.masked_fill(padding, 0)), range(len(each)), f"Fit {index}: x"
                )
        return logits

    def predict_proba(self, x: object) -> Tensor:
        """(fits, rows, classes)"""
        return self.family.probabilities(self.logits(x))

    def __repr__(self) -> str:
        fits, _, width = self.weight.shape
        return f"<Classifiers: {fits:,} {self.family.name} fits of {width:,} features>"
