"""What `LogisticModule` trains on, and the checks on a user's own batches."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from torchlogit.core.families import Family
from torchlogit.core.families.choice import WHOLE_SETS
from torchlogit.core.matrix.chunk import Chunk
from torchlogit.data.labels.outcomes import (
    check_indices,
    check_offsets,
    check_weights,
    read_targets,
    row_of,
)
from torchlogit.data.sources.batches import LABEL_KEYS, pair
from torchlogit.errors import DataError, listing

_SIZES = (2, 3, 4)  # x and y, then perhaps a weight, then perhaps an offset
_WATCHED_ROWS = 64
_DIFFERENT_INDICES = 12  # counts seldom have so many values among a few rows
_DIFFERENT_SHARE = 0.4  # of the rows; a sampler that balances two classes leaves about half


class Minibatch(NamedTuple):
    """Known to be sound, and already on the model's device."""

    x: Tensor
    y: Tensor  # in one of the forms that `core/families/base.py` lists
    weight: Tensor | None = None
    offset: Tensor | None = None

    @classmethod
    def of(cls, chunk: Chunk) -> "Minibatch":
        return cls(chunk.x.tensor, chunk.targets, chunk.weights, chunk.offset)

    def to(self, *_: object, **__: object) -> "Minibatch":
        """Lightning moves a batch by this method, or else searches all through it for tensors."""
        return self


def unpack(batch: object) -> Minibatch:
    """A user's batch as it came, for `checked_batch`."""
    batch = pair(batch) if isinstance(batch, Mapping) else batch
    sized = isinstance(batch, list | tuple) and len(batch) in _SIZES
    if not (isinstance(batch, list | tuple) and sized and isinstance(batch[1], Tensor)):
        raise DataError(
            "Each batch must be (x, y), (x, y, weight) or (x, y, weight, offset), or a mapping "
            f"with a tensor under one of {listing(LABEL_KEYS)}."
        )
    if not all(isinstance(part, Tensor | None) for part in batch[2:]):
        raise DataError("A batch's third and fourth parts must be tensors of weights and offsets.")
    return Minibatch(*batch)


def checked_batch(batch: Minibatch, family: Family, logits: torch.Size) -> Minibatch:
    """Return it with its targets in shape, and a weight of zero for each row that has no label."""
    (x, y, weight, offset), rows = batch, logits[0]
    if weight is not None:
        if weight.numel() != rows:
            raise DataError("A batch's weights must be one number for each row.")
        weight = weight.flatten()
        check_weights(weight, row_of("A batch's weights"))
    if family.in_sets:
        return _of_sets(Minibatch(x, y, weight, offset), logits)
    if offset is not None:
        if not family.takes_offset or offset.numel() != rows:
            raise DataError("A batch's offsets must be one number for each row, of a binary model.")
        check_offsets(offset.flatten(), row_of("A batch's offsets"))
    shape = (rows,) if family.exclusive and y.numel() == rows else (rows, family.classes)
    if y.numel() != math.prod(shape) or len(y) != rows:
        wanted = f"({rows},) or {shape}" if family.exclusive else shape
        raise DataError(f"A batch must have y of shape {wanted}, not {tuple(y.shape)}.")
    y = (y if y.is_floating_point() else y.long()).reshape(shape)
    y, labelled = read_targets(y, family.classes, row_of("A batch's y"), exclusive=family.exclusive)
    if labelled is not None:
        weight = labelled if weight is None else weight * labelled
    return Minibatch(x, y, weight, offset)


def _of_sets(batch: Minibatch, logits: torch.Size) -> Minibatch:
    """An offset of minus infinity pads a set that has fewer candidates than the others."""
    x, y, weight, offset = batch
    if len(logits) != WHOLE_SETS or y.shape != logits[:1]:
        raise DataError(
            "A batch of choices must have x of shape (sets, candidates, features), and y of shape "
            "(sets,) with the index of each chosen candidate."
        )
    check_indices(y, logits[1], row_of("A batch's y"))
    if offset is not None:
        if offset.shape != logits[:2]:
            raise DataError("A batch's offsets must be one number for each candidate of each set.")
        padding = offset.isneginf().scatter(1, y.long()[:, None], False)
        check_offsets(offset.masked_fill(padding, 0), row_of("A batch's offsets"))
    return Minibatch(x, y.long(), weight, offset)


class IndexWatch:
    """Tells the row numbers of (x, y, index) from counts, most of which repeat a value."""

    def __init__(self) -> None:
        self.seen: list[int] = []

    def check(self, third: Tensor | None) -> None:
        if third is None or third.is_floating_point() or len(self.seen) >= _WATCHED_ROWS:
            return
        self.seen += third.flatten()[: _WATCHED_ROWS - len(self.seen)].tolist()
        if len(set(self.seen)) >= max(_DIFFERENT_INDICES, _DIFFERENT_SHARE * len(self.seen)):
            self.seen.clear()  # so that another try is refused too
            raise DataError(
                "A batch's third part is its weights, but these are integers of many values, as "
                "row numbers are. Leave them out or, if they are weights, make them floats."
            )
