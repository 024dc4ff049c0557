"""The rows that a fit validates on: those set aside, or folds with their own encodings."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import cast

import numpy as np
import torch
from torch import Tensor

from torchlogit.core.families import EVEN, Family
from torchlogit.core.objective.penalty import Strengths
from torchlogit.data.labels import splits
from torchlogit.data.labels.encoding import rows_of
from torchlogit.data.labels.labelled import LabelledData
from torchlogit.data.labels.spec import DataSpec
from torchlogit.data.sources.arrays import Array
from torchlogit.errors import ConfigError, muted
from torchlogit.fitting.preparation import prepare
from torchlogit.fitting.training.entry import train, with_own_penalties
from torchlogit.fitting.training.job import Job, Prepared, Validation
from torchlogit.options.groups import Options, TrainingOptions
from torchlogit.options.keywords import ScoringKeywords
from torchlogit.results.classifier.scoring import Scores, score, scored_rows
from torchlogit.results.classifier.thresholds import fixed_rule
from torchlogit.runtime import progress

_EARLY_STOPPING_SHARE = 0.1  # of the rows, where early stopping is given no validation rows
_COPIED_BYTES = 2**27  # for all the folds, whose products then skip the held-out rows
_VALIDATION_PARTS = ("x", "y", "sample_weight")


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

    @property
    def size(self) -> float:
        return self.validation.rows.total

    def loss(self, theta: Tensor, strengths: Strengths) -> float:
        return self.validation.loss(*self.prepared.problem.coefficients(theta))

    def error(self, theta: Tensor, strengths: Strengths, loss: float) -> float:
        """Return the standard error of that `loss`."""
        return self.validation.error(*self.prepared.problem.coefficients(theta), loss)

    def accuracy(self, theta: Tensor) -> float:
        """On the held rows, deciding for the likeliest class."""
        rule, problem = fixed_rule(self.prepared.family, EVEN), self.prepared.problem
        with muted():
            scored = scored_rows(
                rule, self.prepared.encoder, *problem.coefficients(theta), self.held
            )
        return scored.metric("accuracy")


def make_folds(
    data: LabelledData, family: Family, options: Options, device: torch.device
) -> list[Fold]:
    """Folds do not copy a large matrix: each gives its held-out rows a weight of zero."""
    source, folds = data.source, []
    if isinstance(source, Array) and source.x.values.nbytes * options.fold_count <= _COPIED_BYTES:
        data = replace(data, copy_subsets=data.copy_subsets or not source.streamed)
    with muted():  # the full fit says what there is to say
        for rest, held in splits.folds(data, options.fold_count, options.seed):
            rest = rest.rescaled(firth=options.firth)
            folds.append(Fold.of(prepare(rest, family, options, device), rest, held))
    return folds


def out_of_fold(
    folds: list[Fold],
    strengths: Strengths,
    options: Options,
    by_label: Sequence[Strengths],
    starts: Sequence[Tensor],
) -> Scores:
    """Each row scored by a model that did not train on it. There may be `starts` for the folds."""
    # The user's loggers and callbacks are for the fit that they get back.
    plain = replace(options, max_epochs=options.epochs, early_stopping=0, trainer=None)
    parts = []
    for at, fold in enumerate(folds):
        with progress.stage(f"scoring fold {at + 1} of {len(folds)}"):
            job = Job(fold.prepared, strengths, guess=starts[at] if starts else None)
            trained = with_own_penalties(train(job, plain), job, by_label, plain.epochs)
        with muted():  # a level that one fold lacks is no news
            parts.append(score(fold.prepared.encoder, trained.weight, trained.bias, fold.held))
    weights = [part.weights for part in parts if part.weights is not None]
    return Scores(
        torch.cat([part.logits for part in parts]),
        torch.cat([part.targets for part in parts]),
        torch.cat(weights) if weights else None,
    )


def split_validation(
    data: LabelledData, data_spec: DataSpec, options: TrainingOptions
) -> tuple[LabelledData, LabelledData | None]:
    """The rows to train on, and those to validate on."""
    given = options.validation
    if given is None and options.patience:
        given = _EARLY_STOPPING_SHARE
    if given is None:
        return data, None
    if isinstance(given, LabelledData):
        return data, given
    if isinstance(given, float):
        return splits.hold_out(data, given, options.seed, "validation")
    parts = _validation_parts(given)
    x, y = parts.pop("x"), parts.pop("y", None)
    return data, data_spec.like(data, x, y, cast("ScoringKeywords", parts))


def _validation_parts(given: object) -> dict[str, object]:
    if isinstance(given, Mapping):
        parts = dict(given)
    elif isinstance(given, tuple | list):
        fitting = len(given) <= len(_VALIDATION_PARTS)
        parts = dict(zip(_VALIDATION_PARTS, given, strict=False)) if fitting else {}
    else:
        parts = {"x": given}
    if "x" not in parts:
        raise ConfigError(
            "validation must be a fraction, a table, (x, y), (x, y, weights), or a mapping such "
            'as {"x": x, "y": y, "offset": offset}.'
        )
    return parts
