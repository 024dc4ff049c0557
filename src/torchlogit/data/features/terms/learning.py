"""Learning many terms from one pass over a table."""

from collections.abc import Sequence
from functools import reduce
from typing import Any

import numpy as np

from torchlogit.data.features.terms.protocol import Learner, Term
from torchlogit.data.sources.table import Table


def learn_terms(
    learners: Sequence[Learner[Any]],
    table: Table,
    active: np.ndarray | None,
    weights: np.ndarray | None,
    scale: float,
) -> list[Term]:
    """In one pass over the table, and one exchange between the ranks."""

    def merged(ours: list[Any], theirs: list[Any]) -> list[Any]:
        """An empty list stands for no rows."""
        if not (ours and theirs):
            return ours or theirs
        return [each.merge(*pair) for each, *pair in zip(learners, ours, theirs, strict=True)]

    summaries: list[Any] = []
    own_weight = 0.0
    for ids, block in table.located(active):
        row_weights = np.ones(len(ids)) if weights is None else weights[ids] * scale
        own_weight += row_weights.sum()
        summaries = merged(summaries, [each.summarise(block, row_weights) for each in learners])

    weight_by_rank, by_rank = zip(*table.ranks.gather((own_weight, summaries)), strict=True)
    total_weight = float(sum(weight_by_rank))
    pairs = zip(learners, reduce(merged, by_rank), strict=True)
    return [learner.learn(summary, total_weight) for learner, summary in pairs]
