"""From a layer's features to a scored classifier: sweep the weight decay, fit and score."""

from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor

from torchlogit.data.labels.labelled import LabelledData
from torchlogit.data.labels.loading import load_training
from torchlogit.data.sources.arrays import as_vector
from torchlogit.errors import ConfigError, DataError, blaming, muted, quote
from torchlogit.fitting.cross_validation import CrossValidation
from torchlogit.fitting.single import fit_labelled
from torchlogit.options.groups import Options
from torchlogit.results.classifier.classifier import Classifier
from torchlogit.results.classifier.scoring import Scores
from torchlogit.results.classifier.thresholds import is_goal
from torchlogit.results.metrics.evaluation import Scored
from torchlogit.tools.probing import controls
from torchlogit.tools.probing.controls import CONTROL_METRICS
from torchlogit.tools.probing.early_exit import EarlyExit
from torchlogit.tools.probing.extraction import Extractor, Key

Control: TypeAlias = bool | Literal["types"]
Folded: TypeAlias = Scores | CrossValidation
OPTIMISTIC = "These rows also tuned the classifier. Only a test_loader gives a clean score."
ROW_OPTIONS = ("sample_weight", "groups", "cluster", "split_by")


class Features(NamedTuple):
    x: Tensor
    y: np.ndarray
    texts: np.ndarray | None = None  # where the rows are tokens, the example that each came from
    ids: np.ndarray | None = None  # and their ids, if the input shows them

    def joined(self, other: "Features") -> "Features":
        texts = None
        if self.texts is not None and other.texts is not None:
            texts = np.concatenate([self.texts, other.texts + self.texts.max() + 1])
        x = torch.cat([self.x, other.x.to(self.x)])
        ids = (
            None if self.ids is None or other.ids is None else np.concatenate([self.ids, other.ids])
        )
        return Features(x, np.concatenate([self.y, other.y]), texts, ids)

    def labelled(self, options: Options) -> LabelledData:
        """The tokens of a text belong together. The user's groups may be of texts or of tokens."""
        if self.texts is not None:
            given = {role: getattr(options, role) for role in ROW_OPTIONS}
            given = {
                role: self._by_token(value) for role, value in given.items() if value is not None
            }
            free = [role for role in ("groups", "cluster") if role not in given]
            options = Options.of(options.values() | given | dict.fromkeys(free[:1], self.texts))
        return load_training(self.x, self.y, options)

    def _by_token(self, values: object) -> np.ndarray:
        assert self.texts is not None
        vector = as_vector(values, "groups")
        return vector[self.texts] if self.texts.max() < len(vector) < len(self.texts) else vector


def labelled_features(
    extractor: Extractor,
    loader: Any,
    most_batches: int | None = None,
    early: EarlyExit | None = None,
) -> dict[Key, Features]:
    features, labels, texts, ids = extractor.run(loader, most_batches, early)
    if labels is None:
        raise DataError(
            'A probe needs batches of (x, y), or mappings with "labels". For others, pass unpack.'
        )
    return {key: Features(x, labels, texts, ids) for key, x in features.items()}


@dataclass(frozen=True)
class Recipe:
    """From features to a scored classifier."""

    options: Options
    control: Control
    refit: bool

    @classmethod
    def of(cls, keywords: dict[str, Any], *, control: Control, refit: bool) -> "Recipe":
        swept = {} if keywords.get("l1") or keywords.get("firth") else {"weight_decay": "auto"}
        options = Options.of({**swept, "early_stopping": 0, **keywords})
        if options.trainer or options.patience or options.validation is not None:
            raise ConfigError("A probe takes no trainer, validation or early_stopping.")
        if (control := control or False) not in (False, True, "types"):
            raise ConfigError(f'control must be True, False or "types", not {quote(control)}.')
        if options.choice is not None:
            raise ConfigError("A probe takes no choice. Use extract, and then fit.")
        if refit and any(getattr(options, role) is not None for role in ROW_OPTIONS):
            raise ConfigError(
                "refit adds rows, which an option for each row, such as groups, lacks."
            )
        return cls(options, control, refit)

    @property
    def control_metrics(self) -> tuple[str, ...]:
        return {False: (), True: CONTROL_METRICS[:1], "types": CONTROL_METRICS}[self.control]

    def check(self, extractor: Extractor, *, has_held_rows: bool) -> None:
        """Refuse a control task that cannot work, before the network has run."""
        if self.control == "types" and not (extractor.pools == ["tokens"] and has_held_rows):
            raise ConfigError('control "types" needs pool="tokens", and validation or test rows.')

    def run(
        self, train: Features, val: Features | None, tests: Mapping[str | None, Features]
    ) -> Classifier:
        """Return the probe with its metrics. A lone test set has the name None."""
        options = self.options
        if val:
            options = replace(options, validation={"x": val.x, "y": val.y, "groups": val.texts})
        tuned = options.searches or is_goal(options.threshold)
        classifier, folded = _fit(train, options, cross_validated=not val)
        found = {"scored_on": "validation" if val else "cross-validation", "optimistic": tuned}
        found |= _score(classifier, val or folded)
        if tuned:
            found["note"] = OPTIMISTIC
        sets = [*filter(None, [val]), *tests.values()]
        on_val, *on_tests = self._controls(classifier, train, sets, cross_validated=not val)
        if self.refit and val:
            train = train.joined(val)
            with muted():
                final, _ = _fit(train, self._chosen(classifier))
            classifier = replace(final, rule=classifier.rule, path=classifier.path)
            on_tests = self._controls(classifier, train, sets[1:], cross_validated=False)
        classifier.metrics = classifier.validation_metrics = self._beside(found, on_val)
        for (name, test), control in zip(tests.items(), on_tests, strict=True):
            with blaming_test(name):
                own = self._beside(_score(classifier, test), control)
            if name is None:
                classifier.metrics = {"scored_on": "test", "optimistic": False} | own
            else:
                classifier.metrics = classifier.metrics | {f"{name}/{k}": v for k, v in own.items()}
        return classifier

    def _beside(self, found: dict[str, Any], control: float | None) -> dict[str, Any]:
        """Return metrics with the control's accuracy on the same rows, if there is one."""
        if control is None:
            return found
        values = (control, found["accuracy"] - control)
        return found | dict(zip(self.control_metrics, values, strict=False))

    def _chosen(self, classifier: Classifier) -> Options:
        """Return the options with the penalty that was chosen, for a fit to other rows."""
        chosen = {"weight_decay": classifier.weight_decay, "l1": classifier.l1}
        if classifier.label_penalties:  # which no option can give, so they are chosen again
            chosen = {}
        return Options.of(self.options.values() | chosen | {"threshold": None})

    def _controls(
        self,
        classifier: Classifier,
        train: Features,
        held: list[Features],
        *,
        cross_validated: bool,
    ) -> list[float | None]:
        """Train the same probe on the control's labels, and return its accuracy on each held set.

        That of cross-validation comes first, if it is wanted. None stands for no control.
        """
        if not (self.control and (held or cross_validated)):
            return [None] * (cross_validated + len(held))
        by_type = self.control == "types"  # whose rare labels may be too few for folds
        with muted(), blaming("The control task"):
            if by_type:
                train, *held = _by_type([train, *held], self.options.seed)
            else:
                train = train._replace(y=controls.shuffled(train.y, self.options.seed))
            wants_folds = cross_validated and not by_type
            control, folded = _fit(train, self._chosen(classifier), cross_validated=wants_folds)
            if control.classes == classifier.classes:  # a rare one may have been drawn for no type
                control.rule = classifier.rule
            sets = [*[folded] * cross_validated, *held]
            return [None if rows is None else _score(control, rows)["accuracy"] for rows in sets]


def blaming_test(name: str | None) -> AbstractContextManager[None]:
    """Begin any error of ours with the name of its test set, if that has one."""
    return nullcontext() if name is None else blaming(f"The test set {quote(name)}")


def _by_type(sets: list[Features], seed: int) -> list[Features]:
    """Return the sets, of which the first is for training, with a random label for each id."""
    ids = [rows.ids for rows in sets if rows.ids is not None]
    if len(ids) < len(sets):
        raise DataError(
            'It needs the id of each token: an x of integers, or one with "input_ids", in the '
            "shape of the labels."
        )
    labels = controls.by_type(sets[0].y, ids, seed)
    return [rows._replace(y=y) for rows, y in zip(sets, labels, strict=True)]


def _fit(
    rows: Features, options: Options, *, cross_validated: bool = False
) -> tuple[Classifier, Folded | None]:
    """Return the classifier and, if asked, each row as scored by a model that did not see it."""
    if not options.searches:  # then `select` only chooses among the layers
        options = replace(options, select="log_loss")
    data = rows.labelled(options)
    if not cross_validated:
        return fit_labelled(data, options, held_out=True), None
    if not (data.empty or options.prior is not None):
        found: list[Scores] = []
        return fit_labelled(data, options, held_out=True, take_folds=found.append), found[-1]
    # Only the whole of `fit` deals with those, so it is run for each fold.
    tuned = options.searches or is_goal(options.threshold)
    classifier = fit_labelled(
        data, options if tuned else replace(options, folds=None), held_out=True
    )
    chosen = replace(options, folds=None, weight_decay=classifier.weight_decay, l1=classifier.l1)
    return classifier, CrossValidation.of(data, chosen, options.fold_count)


def _score(classifier: Classifier, rows: Features | Folded | None) -> dict[str, Any]:
    if isinstance(rows, Features):
        return classifier.evaluate(rows.x, rows.y)
    if isinstance(rows, CrossValidation):
        return rows.pooled(classifier.rule).results()
    assert rows is not None
    return Scored(classifier.rule, classifier.classes, *rows).results()
