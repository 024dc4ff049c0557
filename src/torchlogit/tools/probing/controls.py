"""Control tasks: other labels for the same rows, to show what a probe can learn by itself."""

from collections.abc import Sequence

import numpy as np

#: The control's accuracy, and how far the real task's is above it.
CONTROL_METRICS = ("control_accuracy", "selectivity")


def shuffled(labels: np.ndarray, seed: int) -> np.ndarray:
    return np.random.default_rng(seed).permutation(labels)


def by_type(labels: np.ndarray, ids: Sequence[np.ndarray], seed: int) -> list[np.ndarray]:
    """Give each token id one random label, in every set of `ids` (Hewitt and Liang, 2019).

    The first set is the training rows', and its ids draw from the real `labels` of those rows.
    An id that is new in a later set draws from what the first was given, so no class is unknown.
    """
    random, every = np.random.default_rng(seed), np.concatenate(ids)
    _, firsts, types = np.unique(every, return_index=True, return_inverse=True)
    # In order of appearance, so that adding a set changes no label of those before it.
    drawn = np.empty(len(firsts), np.int64)
    drawn[firsts.argsort()] = random.integers(len(labels), size=len(firsts))
    is_new = firsts >= len(labels)
    drawn[is_new] = drawn[types[drawn[is_new]]]
    return np.split(labels[drawn[types]], np.cumsum([len(each) for each in ids])[:-1])
