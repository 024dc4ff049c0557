"""Cross-validation folds, each with an encoding and scaling of its own."""

import warnings
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace

import torch

from torchlogit.classifier.scoring import Scores, score
from torchlogit.data import splits
from torchlogit.data.labelled import LabelledData
from torchlogit.errors import TorchlogitWarning
from torchlogit.fitting.preparation import prepare
from torchlogit.model.structure import Structure
from torchlogit.objective.penalty import Strengths
from torchlogit.options.groups import Options
from torchlogit.training.entry import train
from torchlogit.training.job import Job, Prepared, Validation


@dataclass(frozen=True)
class Fold:
    prepared: Prepared  # the rows to train on
    held: LabelledData
    validation: Validation  # the held rows, encoded as the others are

    @classmethod
    def of(cls, prepared: Prepared, held: LabelledData) -> "Fold":
        rows = held.rows(prepared.encoder, prepared.problem.rows.device, scoring=True)
        validation = Validation(rows.settled(), prepared.encoder, prepared.problem.likelihood)
        return cls(prepared, held, validation)


def make_folds(
    data: LabelledData, structure: Structure, options: Options, device: torch.device
) -> list[Fold]:
    """Folds do not copy a matrix: each gives its held-out rows a weight of zero."""
    with _no_notices():
        pairs = splits.folds(data, options.folds, options.seed)
        return [Fold.of(prepare(rest, structure, options, device), held) for rest, held in pairs]


def out_of_fold(folds: list[Fold], strengths: Strengths, options: Options) -> Scores:
    """Each row scored by a model that did not train on it."""
    # The user's loggers and callbacks are for the fit that they get back.
    plain = replace(options, max_epochs=options.epochs, early_stopping=0, trainer=None)
    parts = []
    for fold in folds:
        trained = train(Job(fold.prepared, strengths, fold.prepared.problem.start()), plain)
        with _no_notices():
            parts.append(score(fold.prepared.encoder, trained.weight, trained.bias, fold.held))
    weights = [part.weights for part in parts if part.weights is not None]
    return Scores(
        torch.cat([part.logits for part in parts]),
        torch.cat([part.targets for part in parts]),
        torch.cat(weights) if weights else None,
    )


def _no_notices() -> AbstractContextManager[object]:
    """The full fit says what there is to say, and a level that one fold lacks is no news."""
    return warnings.catch_warnings(action="ignore", category=TorchlogitWarning)
