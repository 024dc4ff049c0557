"""Solving small L2 problems side by side, in groups that bound the memory."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from torchlogit.data.many import ManyData
from torchlogit.model.families import family_of
from torchlogit.objective.batch import Batch, Points, centred, dot, is_shared
from torchlogit.objective.batch_coordinates import Frame
from torchlogit.objective.coordinates import bias_part
from torchlogit.options.groups import ModelOptions
from torchlogit.runtime.devices import free_bytes
from torchlogit.solvers.batched import minimise

ABSENT_BIAS = -30.0  # of a class with no rows: its probability is under 1e-13, and its loss finite

_RIDGE_GAP, _PILOT_GAP = 1e-9, 1e-2  # of the objective
_FEW = 10  # fits, which would not repay a pilot
_BYTES_PER_ENTRY = 40  # of a fit's own rows: five float64 copies
_BYTES_PER_LOGIT = 120  # and fifteen arrays like the logits, or like theta
_CPU_GROUP = 2**26  # bytes; larger groups leave the cache, and smaller ones are mostly Python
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
    resampled = is_shared(data.x) and len(data) > _FEW and decay.min() == decay.max()
    pilot = None
    for fits, some, frame in _framed(data, options, device):
        own_decay = decay[fits].to(device)
        batch = _batch_of(some, frame, own_decay, options)
        if pilot is None and resampled and data.labels_shared:
            pilot = _pilot(data, frame, own_decay, options)
        theta, value, residual, solved = minimise(batch, _start(batch, some, pilot), gap)
        # The ridge acts as a tiny feature for each row, which must not have mattered.
        solved &= frame.ridge * dot(residual, residual) / own_decay <= _RIDGE_GAP * value
        weight, bias = frame.coefficients(theta)
        if batch.family.relative:
            weight, bias = with_absent_classes(weight, bias, batch.present[..., 0])
        yield Group(fits, weight, bias, frame.mean[:, 0], frame.deviation[:, 0], solved)


def _batch_of(data: ManyData, frame: Frame, decay: Tensor, options: ModelOptions) -> Batch:
    family = replace(family_of(data.classes), smoothing=options.label_smoothing)
    present = (data.class_totals > 0)[:, -family.outputs :, None]
    l2 = frame.penalty * decay[:, None, None]
    return Batch(frame.x, data.targets, data.shares, l2, family, present, options.intercept)


def _framed(
    data: ManyData, options: ModelOptions, device: torch.device
) -> Iterator[tuple[slice, ManyData, Frame]]:
    """Each group on the device. Rows that the fits share are sent and framed once."""

    def frame_of(some: ManyData) -> Frame:
        return Frame.of(
            some.x, some.shares, standardize=options.standardize, intercept=options.intercept
        )

    if not is_shared(data.x):
        for fits in _groups(data, device):
            some = data.take(fits).to(device)
            yield fits, some, frame_of(some)
        return
    data = data.to(device)
    frame = frame_of(data)
    for fits in _groups(data, device):
        yield fits, data.take(fits), frame.take(fits)


def _groups(data: ManyData, device: torch.device) -> Iterator[slice]:
    """Of about equal sizes."""
    rows, width = data.x.shape[-2:]
    size = _BYTES_PER_LOGIT * family_of(data.classes).outputs * (rows + min(rows, width))
    size += _BYTES_PER_ENTRY * width * (data.classes if is_shared(data.x) else rows)
    room = _CPU_GROUP if device.type == "cpu" else min(_GPU_GROUP, _GPU_SHARE * free_bytes(device))
    fits = len(data)
    groups = min(fits, 1 + int(fits * size / room))
    for group in range(groups):
        yield slice(fits * group // groups, fits * (group + 1) // groups)


def with_absent_classes(weight: Tensor, bias: Tensor, present: Tensor) -> tuple[Tensor, Tensor]:
    """A softmax's biases centred, and no chance for the classes that are not `present`."""
    bias = centred(bias[..., None], present[..., None])[..., 0]
    return weight.mul_(present[..., None]), bias.where(present, ABSENT_BIAS)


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
