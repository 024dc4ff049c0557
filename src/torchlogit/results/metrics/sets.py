"""Scores of rows that compete in sets, as what each row's metrics need."""

from typing import NamedTuple

import torch
from torch import Tensor

from torchlogit.core.families.choice import Sets

_LEAST_ODDS = 1e-300  # of the rest of a set against a row, which keeps a lone row's log-odds finite


class Standing(NamedTuple):
    """How each row fared in its set. Rows that tie share their places, so order plays no part."""

    share: Tensor  # of its set's first place
    reciprocal_rank: Tensor  # of its set's chosen row
    chance: Tensor  # one over the size of its set

    @classmethod
    def of(cls, scores: Tensor, sets: Sets, chosen: Tensor) -> "Standing":
        first = (scores == sets.highest(scores, -torch.inf)).double()
        bar = sets.totals(scores * chosen)
        above, tied = (sets.totals(each.double()) for each in (scores > bar, scores == bar))
        harmonic = (above + tied + 1).digamma() - (above + 1).digamma()
        sizes = sets.totals(torch.ones_like(scores))
        return cls(first / sets.totals(first), harmonic / tied, 1 / sizes)

    def take(self, rows: slice | Tensor) -> "Standing":
        return Standing(*(each[rows] for each in self))


def log_odds(scores: Tensor, sets: Sets) -> Tensor:
    """Return each row's log-odds of being chosen, whose sigmoid is the softmax within its set."""
    behind = scores - sets.highest(scores, -torch.inf)
    first = (behind == 0).double()
    odds = behind.exp() * (1 - first)  # kept apart from the ones, which would take their digits
    others = (sets.totals(first) - first) + (sets.totals(odds) - odds)
    return behind - others.clamp(min=_LEAST_ODDS).log()


def winners(scores: Tensor, sets: Sets) -> Tensor:
    """Return 1 for the highest score of each set, or the first of several, and 0 for the rest."""
    places = torch.arange(len(scores), 0, -1, device=scores.device)
    places = places * (scores == sets.highest(scores, -torch.inf))
    return (places == sets.highest(places, 0)).to(torch.uint8)
