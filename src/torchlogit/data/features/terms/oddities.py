"""Ways in which rows that are being scored can differ from the training rows."""

import math
from collections import Counter
from collections.abc import Iterator
from enum import Enum, auto

from torchlogit.errors import count

_MORE_BLANK = 0.2  # of the rows; a smaller rise is no great change
SURPRISE = 7  # a chance of under exp(-7), or about one in a thousand


class Oddity(Enum):
    BLANK = auto()
    UNSEEN = auto()
    OUTSIDE = auto()  # the range of the training rows, by as much again
    WELL_OUTSIDE = auto()
    FAR_OUTSIDE = auto()
    SHRUNK = auto()  # to a fraction of the smallest size in training, or to below zero
    SMALL = auto()  # beside the mean, as is every row near it


Oddities = Counter[Oddity | str]  # rows by oddity, and by the text of some unseen levels


def blank_notes(oddities: Oddities, rows: int, usual: float | None) -> Iterator[str]:
    """A note if the column has turned blank, and chance cannot explain that from its `usual` share.

    The chance is Chernoff's bound on the binomial distribution's tail.
    """
    share = oddities[Oddity.BLANK] / rows
    if usual is None or share <= usual + _MORE_BLANK * (1 - usual):
        return
    surprise = share * math.log(share / usual) if usual else math.inf
    if share < 1:
        surprise += (1 - share) * math.log((1 - share) / (1 - usual))
    if rows * surprise > SURPRISE:
        yield (
            f"blank in {oddities[Oddity.BLANK]:,} of {count(rows, 'row')}, "
            f"against {100 * usual:.2g}% in training."
        )
