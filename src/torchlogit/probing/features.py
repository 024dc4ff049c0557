"""`probe`: extract once, sweep the weight decay, refit, score."""

from collections.abc import Callable
from typing import Any

from torchlogit.classifier.classifier import Classifier
from torchlogit.classifier.thresholds import is_goal
from torchlogit.data.loading import load_training
from torchlogit.errors import ConfigError
from torchlogit.fitting.single import fit_labelled
from torchlogit.options.groups import Options, is_searched
from torchlogit.probing.extraction import Unpack, extract
from torchlogit.runtime.devices import own_modes
from torchlogit.sources.batches import pair, require_order


def probe(
    backbone: Callable[..., Any],
    train_loader: Any,
    val_loader: Any,
    *,
    test_loader: Any = None,
    layer: str | None = None,
    unpack: Unpack = pair,
    owner: Any = None,
    **keywords: Any,
) -> Classifier:
    """Fit a classifier to what `backbone`, or its submodule `layer`, makes of each batch.

    `unpack` turns a batch into (x, y). If `backbone` is a plain function around a module, give that
    module as `owner`, so that it runs in eval mode. Other keywords are `fit`'s.

    The result's `metrics` are on `test_loader` if given, else on `val_loader`; then
    `metrics["optimistic"]` says whether those same rows chose the penalty.
    """
    options = probe_options(keywords)
    for role in ("sample_weight", "groups", "cluster"):
        if getattr(options, role) is not None:
            require_order(train_loader, role)
    loaders = (train_loader, val_loader, *([] if test_loader is None else [test_loader]))
    train, val, *test = (extract(backbone, loader, layer, unpack, owner) for loader in loaders)

    options = Options.of({**options.values(), "validation": val})
    with own_modes():
        classifier = fit_labelled(load_training(*train, options), options)
    tuned = (
        is_searched(options.weight_decay) or is_searched(options.l1) or is_goal(options.threshold)
    )
    classifier.validation_metrics = {
        "scored_on": "validation",
        "optimistic": tuned,
        **classifier.evaluate(*val),
    }
    if tuned:
        classifier.validation_metrics["note"] = (
            "These rows also tuned the classifier. Pass a test_loader for a clean score."
        )
    classifier.metrics = classifier.validation_metrics
    if test:
        classifier.metrics = {
            "scored_on": "test",
            "optimistic": False,
            **classifier.evaluate(*test[0]),
        }
    return classifier


def probe_options(keywords: dict[str, Any]) -> Options:
    swept = {} if keywords.get("l1") or keywords.get("firth") else {"weight_decay": "auto"}
    options = Options.of({**swept, "early_stopping": 0, **keywords})
    if options.trainer or options.patience or options.validation is not None:
        raise ConfigError("A probe takes no trainer, validation or early_stopping.")
    return options
