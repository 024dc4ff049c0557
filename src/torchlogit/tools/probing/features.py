"""`probe` and `probe_layers`: extract once, sweep the weight decay, score."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from torchlogit.core.objective.penalty import Strengths
from torchlogit.data.labels.labelled import LabelledData
from torchlogit.data.labels.loading import load_training
from torchlogit.data.sources.arrays import as_vector
from torchlogit.data.sources.batches import require_order
from torchlogit.errors import ConfigError, DataError, muted
from torchlogit.fitting.cross_validation import CrossValidation
from torchlogit.fitting.folds import make_folds, out_of_fold
from torchlogit.fitting.single import fit_labelled
from torchlogit.options.groups import Options, is_searched
from torchlogit.results.classifier.classifier import Classifier
from torchlogit.results.classifier.thresholds import is_goal
from torchlogit.results.metrics.evaluation import Scored
from torchlogit.runtime import progress
from torchlogit.runtime.devices import computing, own_modes, resolve_device
from torchlogit.tools.probing.extraction import Extractor, Key, Pools, Unpack
from torchlogit.tools.probing.network import Layers
from torchlogit.tools.probing.result import LayerProbes, Probe

_OPTIMISTIC = "These rows also tuned the classifier. Pass a test_loader for a clean score."
_ROW_OPTIONS = ("sample_weight", "groups", "cluster", "split_by")


def probe(
    backbone: Callable[..., Any],
    train_loader: Any,
    val_loader: Any = None,
    *,
    test_loader: Any = None,
    layer: str | None = None,
    pool: Pools = None,
    **keywords: Any,
) -> Probe:
    """Fit a classifier to what `backbone`, or its submodule `layer`, makes of each batch.

    The keywords are those of `probe_layers`. Of several layers or pools, the best is returned.
    """
    found = probe_layers(
        backbone, train_loader, val_loader, layer, pool, test_loader=test_loader, **keywords
    )
    best = found[found.best]
    if len(found.probes) > 1:  # so the validation rows chose among them
        best.validation_metrics |= {"optimistic": True, "note": _OPTIMISTIC}
    return best


def probe_layers(
    model: Callable[..., Any],
    train: Any,
    val: Any = None,
    layers: Layers = None,
    pool: Pools = None,
    *,
    test_loader: Any = None,
    control: bool = False,
    refit: bool = False,
    normalize: bool = False,
    unpack: Unpack | None = None,
    owner: nn.Module | None = None,
    **keywords: Any,
) -> LayerProbes:
    """A probe for each layer and pool, from one pass over each loader.

    Other keywords are `fit`'s. A probe's `metrics` are on `test_loader` if given, else on `val`,
    else from cross-validation. docs/probes.md has the rest.
    """
    recipe = Recipe.of(keywords, control=control, refit=refit)
    for role in _ROW_OPTIONS:
        if getattr(recipe.options, role) is not None:
            require_order(train, role)
    extractor = Extractor.of(model, layers, pool, normalize, unpack, owner)
    stage = partial(progress.stage, show=recipe.options.progress)
    with stage("Features"):
        training = labelled_features(extractor, train)
        held = [
            {} if each is None else labelled_features(extractor, each)
            for each in (val, test_loader)
        ]
    probes = {}
    for at, key in enumerate(keys := list(training)):
        validation, test = (each.pop(key, None) for each in held)
        with own_modes(), stage(f"Probe {at + 1} of {len(keys)}"):
            classifier = recipe.run(training.pop(key), validation, test)
        probes[key] = Probe.of(classifier, extractor.only(key))
    return LayerProbes(probes, recipe.options.select)


class Features(NamedTuple):
    x: Tensor
    y: np.ndarray
    texts: np.ndarray | None = None  # where the rows are tokens, the example that each came from

    def joined(self, other: "Features") -> "Features":
        texts = None
        if self.texts is not None and other.texts is not None:
            texts = np.concatenate([self.texts, other.texts + self.texts.max() + 1])
        x = torch.cat([self.x, other.x.to(self.x)])
        return Features(x, np.concatenate([self.y, other.y]), texts)

    def labelled(self, options: Options) -> LabelledData:
        """The tokens of a text belong together. The user's groups may be of texts or of tokens."""
        if self.texts is not None:
            given = {role: getattr(options, role) for role in _ROW_OPTIONS}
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
    extractor: Extractor, loader: Any, most_batches: int | None = None
) -> dict[Key, Features]:
    features, labels, texts = extractor.run(loader, most_batches)
    if labels is None:
        raise DataError(
            'A probe needs batches of (x, y), or mappings with "labels". For others, pass unpack.'
        )
    return {key: Features(x, labels, texts) for key, x in features.items()}


@dataclass(frozen=True)
class Recipe:
    """From features to a scored classifier."""

    options: Options
    control: bool
    refit: bool

    @classmethod
    def of(cls, keywords: dict[str, Any], *, control: bool, refit: bool) -> "Recipe":
        swept = {} if keywords.get("l1") or keywords.get("firth") else {"weight_decay": "auto"}
        options = Options.of({**swept, "early_stopping": 0, **keywords})
        if options.trainer or options.patience or options.validation is not None:
            raise ConfigError("A probe takes no trainer, validation or early_stopping.")
        if options.choice is not None:
            raise ConfigError("A probe takes no choice. Use extract, and then fit.")
        if refit and any(getattr(options, role) is not None for role in _ROW_OPTIONS):
            raise ConfigError(
                "refit adds rows, which an option for each row, such as groups, lacks."
            )
        return cls(options, control, refit)

    def run(self, train: Features, val: Features | None, test: Features | None) -> Classifier:
        options = self.options
        if val:
            options = replace(options, validation={"x": val.x, "y": val.y, "groups": val.texts})
        tuned = options.searches or is_goal(options.threshold)
        if not (tuned or val):  # the folds still score this probe, so they are not idle
            options = replace(options, folds=None)
        classifier = _fit(train, options)
        source = "validation" if val else "cross-validation"
        found = {"scored_on": source, "optimistic": tuned, **self._score(classifier, train, val)}
        if tuned:
            found["note"] = _OPTIMISTIC
        tested: dict[str, Any] = {"scored_on": "test", "optimistic": False}
        if self.control:
            control, shuffled = self._control(classifier, train)
            with muted():
                found["control_accuracy"] = self._score(control, shuffled, val)["accuracy"]
                if test:
                    tested["control_accuracy"] = self._score(control, shuffled, test)["accuracy"]
        if self.refit and val:
            final = self._again(classifier, train.joined(val))
            classifier = replace(final, rule=classifier.rule, path=classifier.path)
        classifier.validation_metrics = found
        classifier.metrics = tested | self._score(classifier, train, test) if test else found
        return classifier

    def _score(
        self, classifier: Classifier, train: Features, held: Features | None
    ) -> dict[str, Any]:
        """On the held rows, or else on each training row by a model that did not see it."""
        if held:
            return classifier.evaluate(held.x, held.y)
        data, options = train.labelled(self.options), self.options
        if data.empty or classifier.prior:  # which only the whole of `fit` deals with
            chosen = replace(
                options, folds=None, weight_decay=classifier.weight_decay, l1=classifier.l1
            )
            return (
                CrossValidation.of(data, chosen, options.fold_count)
                .pooled(classifier.rule)
                .results()
            )
        device = resolve_device(options.device, train.x.device, data.work)
        strengths = Strengths(classifier.weight_decay, classifier.l1)
        searched = "l1" if is_searched(options.l1) else "weight_decay"
        by_label = [strengths._replace(**{searched: own}) for own in classifier.label_penalties]
        with computing(device, data.work):
            folds = make_folds(data, classifier.family, options, device)
            scores = out_of_fold(folds, strengths, options, by_label)
        return Scored(classifier.rule, classifier.classes, *scores).results()

    def _again(self, classifier: Classifier, rows: Features) -> Classifier:
        """Fitted to other rows, with the penalty that was chosen."""
        chosen = {"weight_decay": classifier.weight_decay, "l1": classifier.l1}
        if classifier.label_penalties:  # which no option can give, so they are chosen again
            chosen = {}
        with muted():
            return _fit(rows, Options.of(self.options.values() | chosen | {"threshold": None}))

    def _control(self, classifier: Classifier, train: Features) -> tuple[Classifier, Features]:
        """Return the same probe as trained on shuffled labels, and the rows that have those."""
        shuffled = train._replace(y=np.random.default_rng(self.options.seed).permutation(train.y))
        return replace(self._again(classifier, shuffled), rule=classifier.rule), shuffled


def _fit(rows: Features, options: Options) -> Classifier:
    if not options.searches:  # then `select` only chooses among the layers
        options = replace(options, select="log_loss")
    return fit_labelled(rows.labelled(options), options, held_out=True)
