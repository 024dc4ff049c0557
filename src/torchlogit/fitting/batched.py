"""Solving small L2 problems side by side, in groups that bound the memory."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from torchlogit.core.families import family_of
from torchlogit.core.objective.batch import Batch, Points, dot, is_shared
from torchlogit.core.objective.batch_coordinates import Frame
from torchlogit.core.objective.coordinates import bias_part
from torchlogit.core.solvers.batched import minimise
from torchlogit.data.labels.many import ManyData
from torchlogit.options.groups import ModelOptions
from torchlogit.results.classifier.class_shares import with_absent_classes
from torchlogit.runtime.devices import free_bytes
from torchlogit.runtime.lanes import across, even_slices, lane_count

_RIDGE_GAP, _PILOT_GAP = 1e-9, 1e-2  # of the objective
_FEW = 10  # fits, which would not repay a pilot
_BYTES_PER_ENTRY = 40  # of a fit's own rows: five float64 copies
_BYTES_PER_LOGIT = 120  # and fifteen arrays like the logits, or like theta
_CPU_GROUP = 2**27  # bytes; larger groups leave the cache, and smaller ones are mostly Python
_LANE_GROUP = 2**23  # bytes; less is not worth a lane of its own
_GPU_GROUP, _GPU_SHARE = 2**32, 0.5  # bytes, and the share of what is free


class Group(NamedTuple):
    """Some fits' results, on the device that they were solved on."""

    fits: slice
    weight: Tensor  # (fits, outputs, features)
    bias: Tensor
    mean: Tensor  # of the columns, (fits, features)
    deviation: Tensor
    solved: Tensor  # (fits,); the other fits' results mean nothing


def solve_together(
    data: ManyData, decay: Tensor, options: ModelOptions, device: torch.device, gap: float
) -> Iterator[Group]:
    """`decay` is (fits,). A fit that is `solved` is within `gap` of its optimum, relatively."""
    shared = is_shared(data.x)
    if shared:  # then the rows are sent and framed once
        data = data.to(device)
        whole = _frame_of(data, options)
    resampled = shared and len(data) > _FEW and decay.min() == decay.max() and data.labels_shared
    pilot = _pilot(data, whole, decay.to(device), options) if resampled else None

    def solve(fits: slice) -> Group:
        some, own_decay = data.take(fits).to(device), decay[fits].to(device)
        frame = whole.take(fits) if shared else _frame_of(some, options)
        batch = _batch_of(some, frame, own_decay, options)
        theta, value, residual, solved = minimise(batch, _start(batch, some, pilot), gap)
        # The ridge acts as a tiny feature for each row, which must not have mattered.
        solved &= frame.ridge * dot(residual, residual) / own_decay <= _RIDGE_GAP * value
        weight, bias = frame.coefficients(theta)
        if batch.family.relative:
            weight, bias = with_absent_classes(weight, bias, batch.present[..., 0])
        return Group(fits, weight, bias, frame.mean[:, 0], frame.deviation[:, 0], solved)

    return (across if device.type == "cpu" else map)(solve, _groups(data, device))


def _batch_of(data: ManyData, frame: Frame, decay: Tensor, options: ModelOptions) -> Batch:
    family = replace(family_of(data.classes), smoothing=options.label_smoothing)
    present = (data.class_totals > 0)[:, -family.outputs :, None]
    l2 = frame.penalty * decay[:, None, None]
    return Batch(frame.x, data.targets, data.shares, l2, family, present, options.intercept)


def _frame_of(data: ManyData, options: ModelOptions) -> Frame:
    standardize, intercept = options.standardize, options.intercept
    return Frame.of(data.x, data.shares, standardize=standardize, intercept=intercept)


def _groups(data: ManyData, device: torch.device) -> list[slice]:
    """Cut the fits into groups of about equal sizes."""
    rows, width = data.x.shape[-2:]
    size = _BYTES_PER_LOGIT * family_of(data.classes).outputs * (rows + min(rows, width))
    size += _BYTES_PER_ENTRY * width * (data.classes if is_shared(data.x) else rows)
    if device.type == "cpu":
        room = min(_CPU_GROUP, max(_LANE_GROUP, size * math.ceil(len(data) / lane_count())))
    else:
        room = min(_GPU_GROUP, int(_GPU_SHARE * free_bytes(device)))
    return even_slices(len(data), max(1, room // size))


def _pilot(data: ManyData, frame: Frame, decay: Tensor, options: ModelOptions) -> Tensor:
    """With the same rows and labels, the optimum for the mean weights is a good start for all."""
    targets, weights = data.targets.amax(0, keepdim=True), data.weights.mean(0, keepdim=True)
    mean = ManyData(data.x, targets, weights, data.classes).to(decay.device)
    batch = _batch_of(mean, frame.take(slice(1)), decay[:1], options)
    return minimise(batch, _start(batch, mean, None), _PILOT_GAP).theta


def _start(batch: Batch, data: ManyData, pilot: Tensor | None) -> Points:
    """The best models without features, or a pilot's theta if that is better for them all."""
    theta = batch.l2.new_zeros(len(batch), batch.family.outputs, batch.x.shape[-1])
    if batch.intercept:
        logits = data.class_totals.log().nan_to_num_(neginf=0)
        bias_part(theta).copy_(logits if batch.family.relative else logits.diff())
    cold = batch.evaluate(theta)
    if pilot is None:
        return cold
    warm = batch.evaluate(pilot.expand_as(theta).contiguous())
    return warm if (warm.value < cold.value).all() else cold
