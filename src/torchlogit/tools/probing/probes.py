"""`probe` and `probe_layers`: one pass over each loader, and then a fit for each layer."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from torch import Tensor, nn

from torchlogit.data.sources.batches import require_order
from torchlogit.errors import ConfigError
from torchlogit.options.checks import is_list
from torchlogit.runtime import progress
from torchlogit.runtime.devices import own_modes
from torchlogit.tools.probing.extraction import Extractor, Pools, Unpack
from torchlogit.tools.probing.network import Layers
from torchlogit.tools.probing.recipe import (
    OPTIMISTIC,
    ROW_OPTIONS,
    Control,
    Recipe,
    blaming_test,
    labelled_features,
)
from torchlogit.tools.probing.result import LayerProbes, Probe


def probe(
    backbone: Callable[..., Any],
    train_loader: Any,
    val_loader: Any = None,
    *,
    test_loader: Any = None,
    layer: Layers = None,
    pool: Pools = None,
    **keywords: Any,
) -> Probe:
    """Fit a classifier to what `backbone`, or its submodule `layer`, makes of each batch.

    A list of layers or pools joins their features. Of the layers that one name with `*` matches,
    the best is returned. The keywords are those of `probe_layers`.
    """
    chosen = (as_one(layer), as_one(pool))
    found = probe_layers(
        backbone, train_loader, val_loader, *chosen, test_loader=test_loader, **keywords
    )
    best = found[found.best]
    if len(found.probes) > 1:  # so the validation rows chose among them
        best.validation_metrics |= {"optimistic": True, "note": OPTIMISTIC}
    return best


def probe_layers(
    model: Callable[..., Any],
    train: Any,
    val: Any = None,
    layers: Layers = None,
    pool: Pools = None,
    *,
    test_loader: Any = None,
    control: Control = False,
    refit: bool = False,
    normalize: bool = False,
    unpack: Unpack | None = None,
    owner: nn.Module | None = None,
    **keywords: Any,
) -> LayerProbes:
    """A probe for each layer and pool, from one pass over each loader.

    Other keywords are `fit`'s. A probe's `metrics` are on `test_loader` if given, else on `val`,
    else from cross-validation. Test loaders in a mapping each add theirs as `NAME/accuracy` and so
    on. docs/probes.md has the rest.
    """
    recipe = Recipe.of(keywords, control=control, refit=refit)
    for role in ROW_OPTIONS:
        if getattr(recipe.options, role) is not None:
            require_order(train, role)
    extractor = Extractor.of(model, layers, pool, normalize, unpack, owner)
    tests = named_tests(test_loader)
    recipe.check(extractor, has_held_rows=val is not None or bool(tests))
    stage = partial(progress.stage, show=recipe.options.progress)
    with stage("Features"):
        features = partial(labelled_features, extractor, early=extractor.early_exit())
        training = features(train)
        validation = {} if val is None else features(val)
        tested = {}
        for name, loader in tests.items():
            with blaming_test(name):
                tested[name] = features(loader)
    probes = {}
    for at, key in enumerate(keys := list(training)):
        own_tests = {name: each.pop(key) for name, each in tested.items()}
        with own_modes(), stage(f"Probe {at + 1} of {len(keys)}"):
            classifier = recipe.run(training.pop(key), validation.pop(key, None), own_tests)
        probes[key] = Probe.of(classifier, extractor.only(key))
    return LayerProbes(probes, recipe.options.select)


def as_one(given: Any) -> Any:
    """Return `probe`'s layer or pool as `probe_layers` takes it, where an inner list joins."""
    return [given] if is_list(given) else given


def named_tests(test_loader: object) -> dict[str | None, Any]:
    """Return each test loader by its name, which is None for a lone one."""
    if not isinstance(test_loader, Mapping):
        return {} if test_loader is None else {None: test_loader}
    for name, loader in test_loader.items():
        if not isinstance(name, str) or isinstance(loader, Tensor):
            raise ConfigError(
                "test_loader must be a loader, or a mapping from names to loaders. Put a single "
                "batch in a list."
            )
    return dict(test_loader)
