"""`few_shot`: the accuracy of classifiers fitted to a few rows of a few classes.

The protocol is the usual one of episodes (Vinyals and others, 2016).
"""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from statistics import NormalDist

import numpy as np
import polars as pl
import torch
from torch import Tensor

from torchlogit import limits
from torchlogit.core.matrix.dense import Dense
from torchlogit.data.labels.loading import load_training
from torchlogit.data.labels.many import check_size, read_features
from torchlogit.data.sources.arrays import require_finite
from torchlogit.errors import ConfigError, DataError, DataWarning, count, warn
from torchlogit.fitting.many import fit_many
from torchlogit.options import checks
from torchlogit.options.checks import checked
from torchlogit.options.groups import Options
from torchlogit.options.keywords import Vector
from torchlogit.results.classifier.many import Classifiers
from torchlogit.runtime.devices import own_modes
from torchlogit.runtime.lanes import even_slices

_GATHERED_ENTRIES = 2**24  # of the episodes that are drawn at a time
_REACH = NormalDist().inv_cdf(0.975)  # standard errors, for a 95% interval
_COUNTS = checks.either(checks.several(checks.integer(1)), lambda one: [checks.integer(1)(one)])


def few_shot(
    x: Vector,
    y: object,
    shots: int | Sequence[int] = (1, 5),
    ways: int = 5,
    episodes: int = 600,
    seed: int = 0,
    *,
    queries: int = 15,
    weight_decay: float | None = None,
    standardize: bool = False,
    device: str = "auto",
) -> pl.DataFrame:
    """A line for each number of `shots`: the mean `accuracy`, and its 95% interval.

    An episode draws `ways` classes. Of each it fits to `shots` rows, and scores `queries` others,
    or as many as are left. The last three keywords are `fit`'s, but `standardize` is off by
    default: so few rows cannot measure a column's spread.
    """
    sizes = checked("shots", _COUNTS, shots)
    ways = checked("ways", checks.integer(2), ways)
    episodes = checked("episodes", checks.integer(2, limits.EPISODES), episodes)
    queries = checked("queries", checks.integer(1), queries)
    seed = checked("seed", checks.integer(0), seed)
    with own_modes():
        features = read_features(x)
        if features.ndim != 2:
            raise DataError(f"x must be (rows, features), not {tuple(features.shape)}.")
        require_finite(Dense(features), range(len(features)), "x")
        members = _members(features, y, max(sizes), ways)
        fit = partial(fit_many, weight_decay=weight_decay, standardize=standardize, device=device)
        lines = []
        for size in sizes:
            longest = min(size + queries, max(map(len, members)))
            shape = (ways, longest, max(ways, features.shape[1]))
            check_size("An episode's ways, rows of each, and features or outputs", *shape)
            step = max(1, _GATHERED_ENTRIES // math.prod(shape))
            drawn = _episodes(members, ways, longest, even_slices(episodes, step), seed)
            each = [_accuracies(fit, features, rows.to(features.device), size) for rows in drawn]
            scored = min(episodes * ways * (longest - size), sum(map(len, members)))
            lines.append((size, *_with_interval(torch.cat(each), scored)))
    return pl.DataFrame(lines, ["shots", "accuracy", "low", "high"], orient="row")


def _with_interval(accuracies: Tensor, scored: int) -> tuple[float, float, float]:
    """If all episodes agree, it is that of a share of the `scored` rows (Wilson, 1927)."""
    mean, spread = float(accuracies.mean()), float(accuracies.std())
    middle, reach = mean, _REACH * spread / len(accuracies) ** 0.5
    if accuracies.min() == accuracies.max():
        added = _REACH**2 / scored
        middle = (mean + added / 2) / (1 + added)
        reach = math.sqrt(added * mean * (1 - mean) + added**2 / 4) / (1 + added)
    return mean, max(0.0, min(mean, middle - reach)), min(1.0, max(mean, middle + reach))


def _accuracies(fit: Callable[..., Classifiers], x: Tensor, rows: Tensor, shots: int) -> Tensor:
    """Of each episode. Its classes count alike, however many rows they had left to score."""
    support, query = rows[..., :shots], rows[..., shots:]
    labels = torch.arange(rows.shape[1], device=rows.device)[:, None]
    fitted = fit(x[support.flatten(1)], labels.expand(-1, shots).flatten())
    guesses = fitted.predict_proba(x[query.flatten(1)]).argmax(2).view_as(query)
    real = query >= 0
    return (((guesses == labels) & real).sum(2).double() / real.sum(2)).mean(1)


def _members(x: Tensor, y: object, shots: int, ways: int) -> list[np.ndarray]:
    """The rows of each class that has enough to fit to, and one more to score."""
    data = load_training(x, y, Options())
    if data.soft or data.multilabel:
        raise DataError("few_shot needs one class for each row.")
    rows = np.flatnonzero(data.mask)
    rows = rows[np.argsort(data.targets[rows], kind="stable")]
    groups = np.split(rows, np.flatnonzero(np.diff(data.targets[rows])) + 1)
    usable = [group for group in groups if len(group) > shots]
    if len(usable) < ways:
        raise ConfigError(
            f"ways is {ways}, but only {len(usable):,} of the classes have more than "
            f"{count(shots, 'row')}. Lower ways or shots."
        )
    if left_out := len(groups) - len(usable):
        warn(
            DataWarning,
            f"Episodes leave out {left_out:,} of the classes, which have no more than "
            f"{count(shots, 'row')}.",
        )
    return usable


def _episodes(
    members: list[np.ndarray], ways: int, size: int, batches: list[slice], seed: int
) -> Iterator[Tensor]:
    """Draw each batch's row numbers, with -1 where a class has run out. (episodes, ways, size)"""
    random = np.random.default_rng(seed)
    for batch in batches:
        drawn = np.full((batch.stop - batch.start, ways, size), -1)
        for episode in drawn:
            chosen = random.choice(len(members), ways, replace=False)
            for places, rows in zip(episode, (members[at] for at in chosen), strict=True):
                places[: len(rows)] = random.choice(rows, min(size, len(rows)), replace=False)
        yield torch.from_numpy(drawn)
