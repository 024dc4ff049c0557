"""`cross_validate`: the whole of `fit`, inside each fold."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from torchlogit.data.labels import splits
from torchlogit.data.labels.labelled import LabelledData
from torchlogit.errors import ConfigError, blaming, muted
from torchlogit.fitting.single import fit_labelled, read_arguments, shows_progress
from torchlogit.options.groups import Options
from torchlogit.results.classifier.class_shares import at_prior
from torchlogit.results.classifier.classifier import Classifier, load
from torchlogit.results.classifier.scoring import sampling_of, subgroups_of
from torchlogit.results.metrics.evaluation import Scored
from torchlogit.results.metrics.rule import Rule
from torchlogit.results.metrics.sets import Standing
from torchlogit.runtime import progress
from torchlogit.runtime.devices import own_modes

if TYPE_CHECKING:
    import polars as pl

_FOR_THE_FINAL_FIT = ("logger", "callbacks", "enable_checkpointing")  # of a Trainer's arguments


def cross_validate(
    x: object = None, y: object = None, folds: int | None = None, **keywords: Any
) -> "CrossValidation":
    """Score each row by a model that knew nothing of it. The keywords are `fit`'s.

    The encoding, the penalty and the threshold are all learnt or chosen inside each fold.
    `folds` is 5 by default. With `split_by`, each period is scored by a model of those before it.
    """
    keywords |= {} if folds is None else {"folds": folds}
    with own_modes():
        data, options = read_arguments(x, y, keywords)
        if options.folds == "loo":
            raise ConfigError('cross_validate needs a number of folds. For "loo", see influence.')
        return CrossValidation.of(data, options, options.fold_count)


@dataclass(frozen=True, repr=False)
class CrossValidation:
    classifiers: list[Classifier]  # one for each fold
    parts: list[Scored]  # the rows that each was scored on
    fold_of: np.ndarray  # each row's fold, or -1 if it was scored in none
    data: LabelledData

    @classmethod
    def of(cls, data: LabelledData, options: Options, folds: int) -> "CrossValidation":
        init = load(options.init) if isinstance(options.init, str) else options.init
        if init and (options.minibatch or options.patience) and init.trained_on(data):
            raise ConfigError("init was trained on these rows, so every fold would know its own.")
        kept = {k: v for k, v in (options.trainer or {}).items() if k not in _FOR_THE_FINAL_FIT}
        options = replace(
            options, trainer=kept or None, inference=False, profile=False, posterior=False
        )
        classifiers, parts, fold_of = [], [], np.full(len(data.targets), -1)
        pairs = splits.folds(data, folds, options.seed)
        for fold, (rest, held) in enumerate(pairs):
            name, show = f"Fold {fold + 1} of {len(pairs)}", shows_progress(data, options)
            inner = options.folds or folds
            inner = inner if isinstance(inner, str) else max(2, min(inner, splits.most_folds(rest)))
            # Muted, as a level that one fold lacks is no news.
            with blaming(name), muted(), progress.stage(name, show=show):
                classifiers.append(fit_labelled(rest, replace(options, folds=inner), held_out=True))
                parts.append(at_prior(classifiers[-1].scored(held), classifiers[-1].prior))
            fold_of[held.active] = fold
        return cls(classifiers, parts, fold_of, data)

    @property
    def classes(self) -> list[Any]:
        return self.data.classes

    @cached_property
    def lines(self) -> list[dict[str, float]]:
        """Each fold's metrics, and what it chose."""
        lines = []
        for fold, (model, part) in enumerate(zip(self.classifiers, self.parts, strict=True)):
            line = {"fold": fold + 1, "rows": len(part.logits), **part.numbers()}
            line |= {"weight_decay": model.weight_decay, "l1": model.l1}
            has_one = isinstance(model.threshold, float)
            lines.append(line | ({"threshold": model.threshold} if has_one else {}))
        return lines

    @property
    def folds(self) -> "pl.DataFrame":
        import polars as pl

        return pl.DataFrame(self.lines)

    @property
    def metrics(self) -> dict[str, float]:
        """Their means over the folds in which they are defined."""
        names = self.parts[0].names
        table = torch.tensor([[line[n] for n in names] for line in self.lines], dtype=torch.float64)
        return dict(zip(names, table.nanmean(0).tolist(), strict=True))

    @property
    def probabilities(self) -> Tensor:
        """(rows, classes), in the order of the rows. NaN for a row that was in no fold."""
        rule = self.parts[0].rule
        found = rule.family.probabilities(self.pooled(rule).logits)
        every = found.new_full((len(self.fold_of), found.shape[1]), torch.nan)
        every[torch.from_numpy(self.fold_of >= 0)] = found
        return every

    def pooled(self, rule: Rule) -> Scored:
        """All the rows in order, each decided as its own fold did. `rule` is for the curves."""
        order = torch.from_numpy(self.fold_of[self.fold_of >= 0]).argsort(stable=True).argsort()

        def joined(parts: Sequence[Tensor]) -> Tensor:
            return torch.cat(list(parts))[order]

        scored = self.data.subset(self.fold_of >= 0)
        weights = [part.weights for part in self.parts if part.weights is not None]
        sampling, prior = sampling_of(scored), self.parts[0].prior
        standings = [part.standing for part in self.parts if part.standing is not None]
        return Scored(
            rule,
            self.classes,
            joined([part.logits for part in self.parts]),
            joined([part.targets for part in self.parts]),
            joined(weights) if weights else None,
            joined([part.decisions() for part in self.parts]),
            subgroups_of(scored),
            sampling._replace(weighting="survey") if prior else sampling,
            Standing(*map(joined, zip(*standings, strict=True))) if standings else None,
            prior,
        )

    def __repr__(self) -> str:
        shown = ", ".join(
            f"{name} {self.metrics[name]:.4f}" for name in ("accuracy", "auroc", "log_loss")
        )
        return f"<CrossValidation: {len(self.parts)} folds; {shown}>"
