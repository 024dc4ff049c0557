"""What `LogisticModule` trains on, and the checks on a user's own batches."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from torchlogit.data.labels import PROBABILITY_ROUNDING
from torchlogit.errors import DataError
from torchlogit.matrix.chunk import Chunk
from torchlogit.metrics.inputs import check_indices
from torchlogit.model.families import NO_LABEL, Family

_SIZES = (2, 3, 4)  # x and y, then perhaps a weight, then perhaps an offset


class Batch(NamedTuple):
    """Known to be sound, and already on the model's device."""

    x: Tensor
    y: Tensor  # in one of the forms that `model/families/base.py` lists
    weight: Tensor | None = None
    offset: Tensor | None = None

    @classmethod
    def of(cls, chunk: Chunk) -> "Batch":
        return cls(chunk.x.tensor, chunk.targets, chunk.weights, chunk.offset)

    def to(self, *_: object, **__: object) -> "Batch":
        """Lightning moves a batch by this method, or else searches all through it for tensors."""
        return self


def unpack(batch: object) -> Batch:
    """A user's batch as it came, for `checked_batch`."""
    sized = isinstance(batch, list | tuple) and len(batch) in _SIZES
    if not (isinstance(batch, list | tuple) and sized and isinstance(batch[1], Tensor)):
        raise DataError("Each batch must be (x, y), (x, y, weight) or (x, y, weight, offset).")
    return Batch(*batch)


def checked_batch(batch: Batch, family: Family, rows: int) -> Batch:
    """With its targets in shape, and a weight of zero for each row that has no label."""
    x, y, weight, offset = batch
    if weight is not None:
        if weight.numel() != rows or not (weight >= 0).all():
            raise DataError("A batch's weights must be one number, 0 or more, for each row.")
        weight = weight.flatten()
    if offset is not None and (not family.takes_offset or offset.numel() != rows):
        raise DataError("A batch's offsets must be one number for each row, of a binary model.")
    y, labelled = _targets(y, rows, family)
    if labelled is not None:
        weight = labelled if weight is None else weight * labelled
    return Batch(x, y, weight, offset)


def _targets(y: Tensor, rows: int, family: Family) -> tuple[Tensor, Tensor | None]:
    """And which rows have a label; None if all do."""
    y = y if y.is_floating_point() else y.long()
    distribution = not family.thresholded and y.is_floating_point() and y.numel() > rows
    wide = distribution or not family.exclusive
    shape = (rows, family.classes) if wide else (rows,)
    if y.numel() != math.prod(shape) or len(y) != rows:
        raise DataError(f"A batch must have y of shape {shape}, not {tuple(y.shape)}.")
    y = y.reshape(shape)

    missing = (y == NO_LABEL) | y.isnan()
    any_missing = bool(missing.any())
    present = y.masked_fill(missing, 0) if any_missing else y
    if y.is_floating_point() and (family.thresholded or distribution):
        _check_probabilities(present, ~missing.all(-1) if distribution else None)
    else:
        check_indices(present, 2 if family.thresholded else family.classes, "y")
        present = present.long()
    if not any_missing:
        return present, None
    if not family.exclusive:
        shares = present if present.is_floating_point() else present.float()
        return shares.masked_fill(missing, torch.nan), ~missing.all(1)
    return present, ~missing.all(1) if wide else ~missing


def _check_probabilities(y: Tensor, summing_to_one: Tensor | None) -> None:
    if (outside := (y < 0) | (y > 1)).any():
        raise DataError(f"y must lie between 0 and 1, but has {y[outside][0].item():g}.")
    if (
        summing_to_one is not None
        and ((y.sum(1) - 1).abs()[summing_to_one] > PROBABILITY_ROUNDING).any()
    ):
        raise DataError("Each row of a two-dimensional y must hold probabilities that sum to 1.")
