"""Cross-validation folds, each with an encoding and scaling of its own."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from torchlogit.core.families import EVEN, Family
from torchlogit.core.objective.penalty import Strengths
from torchlogit.data.labels import splits
from torchlogit.data.labels.encoding import rows_of
from torchlogit.data.labels.labelled import LabelledData
from torchlogit.errors import muted
from torchlogit.fitting.preparation import prepare
from torchlogit.fitting.training.entry import train, with_own_penalties
from torchlogit.fitting.training.job import Job, Prepared, Validation
from torchlogit.options.groups import Options
from torchlogit.results.classifier.scoring import Scores, score
from torchlogit.results.classifier.thresholds import fixed_rule
from torchlogit.results.metrics.evaluation import Scored
from torchlogit.runtime import progress


@dataclass(frozen=True)
class Fold:
    prepared: Prepared  # the rows to train on
    rest: LabelledData  # those rows, as they were read
    held: LabelledData
    validation: Validation  # the held rows, encoded as the others are

    @classmethod
    def of(cls, prepared: Prepared, rest: LabelledData, held: LabelledData) -> "Fold":
        with muted(held.drawn_at_random):
            rows = rows_of(held, prepared.encoder, prepared.problem.rows.device, scoring=True)
        units = held.units.groups
        if units is None and held.weighting != "counts":
            units = np.arange(len(held.targets))
        validation = Validation(rows.settled(), prepared.encoder, prepared.problem.family, units)
        return cls(prepared, rest, held, validation)

    def accuracy(self, theta: Tensor) -> float:
        """On the held rows, deciding for the likeliest class."""
        with muted():
            scores = score(
                self.prepared.encoder, *self.prepared.problem.coefficients(theta), self.held
            )
        rule = fixed_rule(self.prepared.family, EVEN)
        return Scored(rule, self.held.classes, *scores).metric("accuracy")


def make_folds(
    data: LabelledData, family: Family, options: Options, device: torch.device
) -> list[Fold]:
    """Folds do not copy a matrix: each gives its held-out rows a weight of zero."""
    folds = []
    with muted():  # the full fit says what there is to say
        for rest, held in splits.folds(data, options.fold_count, options.seed):
            rest = rest.rescaled(firth=options.firth)
            folds.append(Fold.of(prepare(rest, family, options, device), rest, held))
    return folds


def out_of_fold(
    folds: list[Fold], strengths: Strengths, options: Options, by_label: Sequence[Strengths] = ()
) -> Scores:
    """Each row scored by a model that did not train on it."""
    # The user's loggers and callbacks are for the fit that they get back.
    plain = replace(options, max_epochs=options.epochs, early_stopping=0, trainer=None)
    parts = []
    for at, fold in enumerate(folds):
        with progress.stage(f"scoring fold {at + 1} of {len(folds)}"):
            job = Job(fold.prepared, strengths)
            trained = with_own_penalties(train(job, plain), job, by_label, plain.epochs)
        with muted():  # a level that one fold lacks is no news
            parts.append(score(fold.prepared.encoder, trained.weight, trained.bias, fold.held))
    weights = [part.weights for part in parts if part.weights is not None]
    return Scores(
        torch.cat([part.logits for part in parts]),
        torch.cat([part.targets for part in parts]),
        torch.cat(weights) if weights else None,
    )
