"""The device that a fit's options ask for."""

import torch

from torchlogit.data.labels.labelled import LabelledData
from torchlogit.errors import ConfigError
from torchlogit.options import checks
from torchlogit.options.checks import checked
from torchlogit.options.groups import TrainingOptions
from torchlogit.runtime.devices import resolve_device


def device_for(options: TrainingOptions, data: LabelledData) -> torch.device:
    name, ranks = device_name(options), data.source.ranks
    if ranks.size == 1:
        return resolve_device(name, data.source.device, data.work)
    if name not in ("auto", "cpu", "cuda"):
        raise ConfigError('With several processes each has its own GPU, so device must be "cuda".')
    return resolve_device(name)


def device_name(options: TrainingOptions) -> str:
    accelerator = (options.trainer or {}).get("accelerator", "auto")
    name = checked(
        "trainer.accelerator", checks.device, "cuda" if accelerator == "gpu" else accelerator
    )
    return name if options.device == "auto" else options.device
