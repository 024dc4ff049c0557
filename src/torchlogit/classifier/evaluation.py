"""Scoring labelled rows, and the metrics of the result."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchlogit import metrics
from torchlogit.classifier.thresholds import Rule
from torchlogit.data.labelled import LabelledData
from torchlogit.errors import MetricWarning, listing, warn
from torchlogit.features.encoder import Encoder
from torchlogit.metrics.decisions import ConfusionMatrix, balanced_accuracy_of, mcc_of
from torchlogit.metrics.inputs import row_mean

_RESAMPLES = 200


def logit_chunks(
    encoder: Encoder, weight: Tensor, bias: Tensor, source: Any, active: np.ndarray | None = None
) -> Iterator[tuple[range | Tensor, Tensor]]:
    """Row ids and their float64 logits, computed where the data is."""
    weight = encoder.extend(weight)
    for ids, x in encoder.encode(source, active, scoring=True):
        device = x.values.device
        yield ids, x.cast(torch.float64).times(weight.to(device)) + bias.to(device)


def score(encoder: Encoder, weight: Tensor, bias: Tensor, data: LabelledData) -> tuple[Tensor, ...]:
    """The logits, targets and, if any, weights of all ranks' active rows."""
    rows = slice(None) if data.active is None else data.active
    given = [
        torch.from_numpy(each[rows]) for each in (data.targets, data.weights) if each is not None
    ]
    places = np.arange(len(data.targets)) if data.active is None else data.active.nonzero()[0]
    logits = torch.zeros(len(places), len(weight), dtype=torch.float64, device="cpu")
    for ids, piece in logit_chunks(encoder, weight, bias, data.source, data.active):
        start = int(places.searchsorted(int(ids[0])))
        logits[start : start + len(piece)] = piece
    ranks = data.source.ranks
    return ranks.sum(logits.to(ranks.device))[0].cpu(), *given  # each row is zero on other ranks


@dataclass(frozen=True)
class Scored:
    """Labelled rows as a model sees them."""

    rule: Rule
    classes: list[Any]
    logits: Tensor
    targets: Tensor
    weights: Tensor | None = None

    @property
    def kind(self) -> str:
        return self.rule.structure.kind

    @cached_property
    def probabilities(self) -> Tensor:
        """(rows,) of the positive class for binary, else (rows, classes)."""
        if self.kind == "binary":
            return self.logits[:, 0].sigmoid()
        return self.rule.structure.probabilities(self.logits)

    @cached_property
    def scores(self) -> Tensor:
        """Log-odds in the shape of `probabilities`, which keep their order where those saturate."""
        if self.rule.structure.thresholded:
            return self.logits[:, 0] if self.kind == "binary" else self.logits
        log_p = self.rule.structure.class_logits(self.logits).log_softmax(1)
        top = log_p.argmax(1, keepdim=True)
        rest = log_p.scatter(1, top, -torch.inf).logsumexp(1, keepdim=True)
        return log_p - (-log_p.exp()).log1p().scatter(1, top, rest)

    @cached_property
    def confusion(self) -> ConfusionMatrix:
        size = len(self.classes)
        parts = [slice(at, at + 2**18) for at in range(0, len(self.logits), 2**18)]
        counts: Any = sum(
            metrics.confusion_matrix(
                self.rule.decide(self.logits[rows]),
                self.targets[rows],
                sample_weight=None if self.weights is None else self.weights[rows],
                classes=size,
            ).counts
            for rows in parts
        )
        return ConfusionMatrix(counts, self.classes)

    @cached_property
    def per_class(self) -> dict[str, Tensor]:
        """Only the positive class for binary."""
        cells, given = self.confusion.cells, {"sample_weight": self.weights}
        last = slice(1, 2) if self.kind == "binary" else slice(None)
        values = {
            name: getattr(cells, name)()[last] for name in ("precision", "recall", "fpr", "f1")
        }
        for metric in (metrics.auroc, metrics.average_precision):
            values[metric.__name__] = metric(self.scores, self.targets, average=None, **given)
        values["prediction_bias"] = metrics.prediction_bias(
            self.probabilities, self.targets, **given
        )
        values["support"] = (cells.tp + cells.fn)[last]
        return {
            k: torch.as_tensor(v, dtype=torch.float64, device="cpu").reshape(-1)
            for k, v in values.items()
        }

    def numbers(self) -> dict[str, float]:
        given: dict[str, Any] = {"sample_weight": self.weights}
        counts = self.confusion.counts.double()
        logits = self.rule.structure.class_logits(self.logits)
        bias = self.per_class["prediction_bias"]
        means = ("precision", "recall", "fpr", "f1", "auroc", "average_precision")
        numbers: dict[str, Any] = {
            "log_loss": metrics.log_loss(logits, self.targets, **given),
            "accuracy": counts.diagonal(dim1=-2, dim2=-1).sum() / counts.sum(),
            "baseline_accuracy": counts.sum(-1).amax(-1).sum() / counts.sum(),
            "balanced_accuracy": balanced_accuracy_of(self.confusion),
            **{name: self.per_class[name].nanmean() for name in means},
            "mcc": mcc_of(self.confusion),
            "brier": metrics.brier(self.probabilities, self.targets, **given),
            "calibration_error": metrics.calibration_error(
                self.probabilities, self.targets, **given
            ),
            "prediction_bias": bias[bias.abs().argmax()],
        }
        if self.kind == "multilabel":
            exact = (self.rule.decide(self.logits) == self.targets).all(1)
            numbers["exact_match"] = row_mean(exact, self.weights)
            numbers["micro_f1"] = self.confusion.cells.summed().f1()
        elif len(self.classes) > 5:
            numbers["top_5_accuracy"] = metrics.top_k_accuracy(logits, self.targets, 5, **given)
        return {name: float(value) for name, value in numbers.items()}

    def intervals(self, level: float, seed: int = 0) -> dict[str, list[float]]:
        """Percentile intervals from resampling the rows."""
        random, rows = np.random.default_rng(seed), len(self.logits)
        counted = self.weights is not None and not self.weights.frac().any()
        samples = []
        for _ in range(_RESAMPLES):
            if self.weights is not None and counted:  # a weight of 2 is two rows
                total = int(self.weights.sum())
                weights = torch.from_numpy(random.multinomial(total, self.weights / total)).double()
                samples.append(replace(self, weights=weights).numbers())
            else:
                drawn = torch.from_numpy(random.integers(rows, size=rows))
                parts = (self.logits, self.targets, self.weights)
                samples.append(
                    Scored(
                        self.rule, self.classes, *(p[drawn] for p in parts if p is not None)
                    ).numbers()
                )
        table = torch.tensor([list(sample.values()) for sample in samples], dtype=torch.float64)
        bounds = table.nanquantile(table.new_tensor([1 - level, 1 + level]) / 2, dim=0)
        return dict(zip(samples[0], bounds.T.tolist(), strict=True))

    def results(self, level: float | None = None) -> dict[str, Any]:
        """Everything `Classifier.evaluate` returns, as plain values."""
        results: dict[str, Any] = {"rows": len(self.logits), "classes": self.classes}
        if self.weights is not None:
            results["total_weight"] = float(self.weights.sum())
        if self.kind == "binary":
            results |= {"positive": self.classes[1], "threshold": self.rule.thresholds[0]}
        elif self.kind == "multilabel":
            results["threshold"] = self.rule.thresholds
        results |= self.numbers()
        if self.confusion.counts.numel() <= 10**6:
            results["confusion_matrix"] = self.confusion.counts.tolist()
        if self.kind == "binary":
            results |= {cell: getattr(self.confusion, cell) for cell in ("tp", "fp", "fn", "tn")}
        else:
            results["per_class"] = {
                name: values.tolist() for name, values in self.per_class.items()
            }
            if note := self.undefined():
                warn(MetricWarning, note)
        if level:
            results |= {"interval_level": level, "intervals": self.intervals(level)}
        return results

    def undefined(self) -> str | None:
        """Which classes some of the means leave out."""
        gaps = torch.stack(list(self.per_class.values())).isnan().any(0).tolist()
        if self.kind == "binary" or not any(gaps):
            return None
        names = listing(label for label, gap in zip(self.classes, gaps, strict=True) if gap)
        return (
            f"Some metrics are undefined for {names} (absent from these rows, or never predicted); "
            "their means are over the other classes."
        )


def without_nan(value: Any) -> Any:
    """For JSON, which has no NaN."""
    if isinstance(value, dict):
        return {key: without_nan(each) for key, each in value.items()}
    if isinstance(value, list):
        return [without_nan(each) for each in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
