"""The device that a fit's options ask for."""

import torch

from torchlogit.errors import ConfigError
from torchlogit.options import checks
from torchlogit.options.checks import checked
from torchlogit.options.groups import TrainingOptions
from torchlogit.runtime.devices import CPU, resolve_device
from torchlogit.runtime.ranks import Ranks


def device_for(options: TrainingOptions, ranks: Ranks, home: torch.device = CPU) -> torch.device:
    name = device_name(options)
    if ranks.size > 1 and name not in ("auto", "cpu", "cuda"):
        raise ConfigError('With several processes each has its own GPU, so device must be "cuda".')
    return resolve_device(name, home if ranks.size == 1 else CPU)


def device_name(options: TrainingOptions) -> str:
    accelerator = (options.trainer or {}).get("accelerator", "auto")
    name = checked(
        "trainer.accelerator", checks.device, "cuda" if accelerator == "gpu" else accelerator
    )
    return name if options.device == "auto" else options.device
