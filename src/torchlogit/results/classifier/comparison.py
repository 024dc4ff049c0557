"""`lr_test`: whether a larger model fits the same rows better than chance would let it."""

import numpy as np

from torchlogit.data.features.array_encoder import ArrayEncoder
from torchlogit.errors import ConfigError, DataError, listing, quote
from torchlogit.results.classifier.classifier import Classifier
from torchlogit.results.inference.statistics import Model, likelihood_ratio_test

_ROUNDING = 1e-6  # of a column's mean, in its deviations; and of a log-likelihood
_TINY = 1e-300  # stands for the size of a column of zeros


def lr_test(smaller: Classifier, larger: Classifier) -> dict[str, float]:
    """The likelihood-ratio test of two nested, unpenalised models: `statistic`, `df` and `p`."""
    small, large = _likelihood_of(smaller, "smaller"), _likelihood_of(larger, "larger")
    if smaller.family.name != larger.family.name:
        kinds = f"one is {smaller.family.name}, and the other {larger.family.name}"
        raise ConfigError(f"The models are not nested: {kinds}.")
    _require_same_rows(smaller, larger)
    if large.parameters <= small.parameters:
        raise ConfigError(
            f"The larger model, which comes second, must have more parameters. It has "
            f"{large.parameters:,}, and the smaller has {small.parameters:,}."
        )
    if extra := sorted({*smaller.encoder.wanted()} - {*larger.encoder.wanted()}):
        raise ConfigError(f"The models are not nested: only the smaller has {listing(extra)}.")
    if not _is_nested(smaller, larger):
        raise ConfigError("The models are not nested: the larger cannot make every smaller model.")
    if large.log_likelihood < small.log_likelihood - _ROUNDING * abs(small.log_likelihood):
        raise ConfigError("The models are not nested: the smaller fits better.")
    found = likelihood_ratio_test(large, small)
    return {name.removeprefix("lr_"): value for name, value in found.items()}


def _is_nested(smaller: Classifier, larger: Classifier) -> bool:
    """A matrix's columns are known only by place, so its models are taken on trust."""
    if isinstance(smaller.encoder, ArrayEncoder) or isinstance(larger.encoder, ArrayEncoder):
        return True
    from torchlogit.data.features.variations import on_random_rows  # which loads polars and SciPy

    features = on_random_rows(smaller.encoder, larger.encoder)
    if features is None:
        return True
    small, large = (
        np.c_[x, np.full(len(x), float(model.intercept))]
        for x, model in zip(features, (smaller, larger), strict=True)
    )
    small, large = (x / np.abs(x).max(0).clip(min=_TINY) for x in (small, large))
    logits = small @ np.random.default_rng(0).normal(size=small.shape[1])
    left = logits - large @ np.linalg.lstsq(large, logits)[0]
    return bool(np.abs(left).max() <= _ROUNDING * np.abs(logits).max())


def _likelihood_of(model: Classifier, name: str) -> Model:
    if not isinstance(model, Classifier):
        raise ConfigError(f"lr_test takes two classifiers, not a {type(model).__name__}.")
    if not model.statistics:
        raise ConfigError(f"The {name} model has no likelihood to test. {model.caveat}")
    if model.default_errors == "cluster":
        raise ConfigError(
            f"The {name} model has clusters, but this test takes rows to be independent. Use anova."
        )
    if "lr_p" not in model.statistics:
        raise ConfigError(
            f"The {name} model does not maximise a likelihood, as it has firth or survey weights. "
            "Use anova."
        )
    if model.labels_digest is None:
        raise ConfigError(f"The {name} model was saved with no record of its rows. Fit it again.")
    return Model(model.statistics["log_likelihood"], int(model.statistics["parameters"]))


def _require_same_rows(first: Classifier, second: Classifier) -> None:
    sizes = [model.statistics["observations"] for model in (first, second)]
    cause = None
    if sizes[0] != sizes[1]:
        cause = f"one has {sizes[0]:,g}, and the other {sizes[1]:,g}"
    elif first.labels_digest != second.labels_digest:
        cause = "their labels, weights, offsets or sets differ, or are in another order"
    elif not isinstance(first.encoder, ArrayEncoder):  # a matrix's columns are known only by place
        theirs = dict(zip(second.feature_names, second.feature_means.tolist(), strict=True))
        ours = zip(first.feature_names, first.feature_means, first.feature_deviations, strict=True)
        for name, mean, deviation in ours:
            if abs(theirs.get(name, mean) - mean) > _ROUNDING * deviation > 0:
                cause = f"the mean of {quote(name)} differs"
    if cause:
        raise DataError(
            f"The models were fitted to different rows: {cause}. Each leaves out rows that lack "
            "a value in its own columns, so drop all such rows first."
        )
