"""`few_shot`: the accuracy of classifiers fitted to a few rows of a few classes.

The protocol is the usual one of episodes (Vinyals and others, 2016). With a test set it is that of
low-shot probes (Radford and others, 2021).
"""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from statistics import NormalDist
from typing import NamedTuple

import numpy as np
import polars as pl
import torch
from scipy.special import stdtrit
from torch import Tensor

from torchlogit import limits
from torchlogit.core.families import NO_LABEL
from torchlogit.core.matrix.dense import Dense
from torchlogit.data.labels.labelled import LabelledData
from torchlogit.data.labels.loading import load_training
from torchlogit.data.labels.many import check_size, read_features
from torchlogit.data.labels.spec import DataSpec
from torchlogit.data.sources.arrays import require_finite
from torchlogit.errors import ConfigError, DataError, DataWarning, blaming, count, warn
from torchlogit.fitting.many import fit_many
from torchlogit.options import checks
from torchlogit.options.checks import checked
from torchlogit.options.groups import Options
from torchlogit.options.keywords import Vector
from torchlogit.results.classifier.many import Classifiers
from torchlogit.runtime.devices import own_modes
from torchlogit.runtime.lanes import even_slices

_GATHERED_ENTRIES = 2**24  # of the episodes that are drawn at a time
_UPPER = 0.975  # the quantile at which a 95% interval ends
_WAYS, _EPISODES, _QUERIES = 5, 600, 15  # as most papers on episodes have them
_DRAWS = 10  # for a test set, where each is far larger and they vary less
_COUNTS = checks.either(checks.several(checks.integer(1)), lambda one: [checks.integer(1)(one)])


class _Episodes(NamedTuple):
    ways: Tensor  # the places of each episode's classes among those that may be drawn
    rows: Tensor  # (episodes, ways, size), with -1 where a class has run out


def few_shot(
    x: Vector,
    y: object,
    shots: int | Sequence[int] = (1, 5),
    ways: int | None = None,
    episodes: int | None = None,
    seed: int = 0,
    *,
    queries: int | None = None,
    test: tuple[Vector, object] | None = None,
    weight_decay: float | None = None,
    standardize: bool = False,
    device: str = "auto",
) -> pl.DataFrame:
    """A line for each number of `shots`: the mean `accuracy`, and its 95% interval.

    Each of 600 `episodes` draws 5 classes, its `ways`. Of each class it fits to `shots` rows, and
    scores 15 `queries`, or as many rows as are left. With `test=(x, y)` it scores all those rows
    of its classes instead, and by default there are 10 episodes of every class.

    The last three keywords are `fit`'s, but `standardize` is off by default: so few rows cannot
    measure a column's spread.
    """
    if test is not None and queries is not None:
        raise ConfigError("Give queries or test, not both: every row of a test set is scored.")
    sizes = checked("shots", _COUNTS, shots)
    episodes = (_EPISODES if test is None else _DRAWS) if episodes is None else episodes
    episodes = checked("episodes", checks.integer(2, limits.EPISODES), episodes)
    queries = checked("queries", checks.integer(1), _QUERIES if queries is None else queries)
    seed = checked("seed", checks.integer(0), seed)
    with own_modes():
        features = _read_matrix(x)
        data = load_training(features, y, Options())
        scorer = _Queries(data, max(sizes), queries) if test is None else _TestSet(data, test)
        ways = checked("ways", checks.integer(2), scorer.usual_ways if ways is None else ways)
        members = scorer.members(ways)
        fit = partial(fit_many, weight_decay=weight_decay, standardize=standardize, device=device)
        lines = []
        for size in sizes:
            longest = min(size + scorer.queries, max(map(len, members)))
            shape = (ways, longest, max(ways, features.shape[1]))
            check_size("An episode's ways, rows of each, and features or outputs", *shape)
            step = max(1, _GATHERED_ENTRIES // max(math.prod(shape), ways * scorer.shared_rows))
            each = []
            for drawn in _episodes(members, ways, longest, even_slices(episodes, step), seed):
                rows = drawn.rows.to(features.device)
                support, query = rows[..., :size], rows[..., size:]
                labels = torch.arange(ways, device=rows.device)[:, None].where(
                    support >= 0, NO_LABEL
                )
                fitted = fit(features[support.flatten(1)], labels.flatten(1))
                each.append(scorer.accuracies(fitted, features, query, drawn.ways))
            queried = min(episodes * ways * (longest - size), sum(map(len, members)))
            lines.append((size, *_with_interval(torch.cat(each), scorer.shared_rows or queried)))
    return pl.DataFrame(lines, ["shots", "accuracy", "low", "high"], orient="row")


class _Queries:
    """Scores each episode on other rows of its classes, from the same data."""

    usual_ways = _WAYS
    shared_rows = 0

    def __init__(self, data: LabelledData, shots: int, queries: int) -> None:
        self.by_class, self.shots, self.queries = _rows_by_class(data), shots, queries

    def members(self, ways: int) -> list[np.ndarray]:
        """Return the rows of each class that has enough to fit to, and one more to score."""
        usable = [rows for rows in self.by_class.values() if len(rows) > self.shots]
        if len(usable) < ways:
            raise ConfigError(
                f"ways is {ways}, but only {len(usable):,} of the classes have more than "
                f"{count(self.shots, 'row')}. Lower ways or shots."
            )
        if left_out := len(self.by_class) - len(usable):
            warn(
                DataWarning,
                f"Episodes leave out {left_out:,} of the classes, which have no more than "
                f"{count(self.shots, 'row')}.",
            )
        return usable

    def accuracies(self, fitted: Classifiers, x: Tensor, query: Tensor, _ways: Tensor) -> Tensor:
        """An episode's classes count alike, however many rows they had left to score."""
        labels = torch.arange(query.shape[1], device=query.device)[:, None]
        guesses, real = fitted.predict(x[query.flatten(1)]).view_as(query), query >= 0
        return (((guesses == labels) & real).sum(2).double() / real.sum(2)).mean(1)


class _TestSet:
    """Scores each episode on all the test rows of its classes."""

    queries = 0

    def __init__(self, data: LabelledData, test: object) -> None:
        if not (isinstance(test, tuple | list) and len(test) == 2):
            raise ConfigError("test must be a pair of features and labels, (x, y).")
        self.by_class = _rows_by_class(data)
        with blaming("test"):
            x = _read_matrix(test[0])
            held = DataSpec.of(data, Options()).like(data, x, test[1], {})
            own = _rows_by_class(held)
        rows = [own.get(label, np.zeros(0, int)) for label in self.by_class]
        self.sizes = torch.tensor([*map(len, rows)], device=x.device)
        self.labels = torch.repeat_interleave(self.sizes)  # as places among the classes
        self.x = x[torch.from_numpy(np.concatenate(rows))]
        self.usual_ways, self.shared_rows = len(rows), len(self.x)

    def members(self, ways: int) -> list[np.ndarray]:
        """Return the rows of every class. One with fewer than the shots gives all that it has."""
        if ways > len(self.by_class):
            raise ConfigError(f"ways is {ways}, but there are only {len(self.by_class):,} classes.")
        if (lacking := int((self.sizes == 0).sum())) >= ways:
            raise DataError(
                f"test has no row of {lacking:,} of the classes, so an episode of {ways} might "
                "have nothing to score."
            )
        return list(self.by_class.values())

    def accuracies(self, fitted: Classifiers, _x: Tensor, _query: Tensor, ways: Tensor) -> Tensor:
        ways = ways.to(self.x.device)
        right = ways.gather(1, fitted.predict(self.x)) == self.labels
        return right.sum(1).double() / self.sizes[ways].sum(1)


def _read_matrix(x: object) -> Tensor:
    features = read_features(x)
    if features.ndim != 2:
        raise DataError(f"x must be (rows, features), not {tuple(features.shape)}.")
    require_finite(Dense(features), range(len(features)), "x")
    return features


def _rows_by_class(data: LabelledData) -> dict[int, np.ndarray]:
    if data.soft or data.multilabel:
        raise DataError("few_shot needs one class for each row.")
    rows = np.flatnonzero(data.mask)
    rows = rows[np.argsort(data.targets[rows], kind="stable")]
    labels, firsts = np.unique(data.targets[rows], return_index=True)
    return dict(zip(labels.tolist(), np.split(rows, firsts[1:]), strict=True))


def _episodes(
    members: list[np.ndarray], ways: int, size: int, batches: list[slice], seed: int
) -> Iterator[_Episodes]:
    random = np.random.default_rng(seed)
    for batch in batches:
        drawn = np.full((batch.stop - batch.start, ways, size), -1)
        classes = np.empty(drawn.shape[:2], np.int64)
        for episode, chosen in zip(drawn, classes, strict=True):
            chosen[:] = random.choice(len(members), ways, replace=False)
            for places, rows in zip(episode, (members[at] for at in chosen), strict=True):
                places[: len(rows)] = random.choice(rows, min(size, len(rows)), replace=False)
        yield _Episodes(torch.from_numpy(classes), torch.from_numpy(drawn))


def _with_interval(accuracies: Tensor, scored: int) -> tuple[float, float, float]:
    """Return the mean and Student's interval.

    If all episodes agree, the interval is that of a share of the `scored` rows (Wilson, 1927).
    """
    mean, spread, episodes = float(accuracies.mean()), float(accuracies.std()), len(accuracies)
    middle, reach = mean, stdtrit(episodes - 1, _UPPER) * spread / episodes**0.5
    if accuracies.min() == accuracies.max():
        added = NormalDist().inv_cdf(_UPPER) ** 2 / scored
        middle = (mean + added / 2) / (1 + added)
        reach = math.sqrt(added * mean * (1 - mean) + added**2 / 4) / (1 + added)
    return mean, max(0.0, min(mean, middle - reach)), min(1.0, max(mean, middle + reach))
