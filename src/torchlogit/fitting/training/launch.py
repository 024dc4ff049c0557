"""Starting, or joining, the processes of a distributed fit."""

import os
from typing import Any

import torch
from lightning import Trainer
from lightning.fabric import Fabric
from lightning.fabric.plugins.environments import LightningEnvironment
from lightning.pytorch.accelerators import CUDAAccelerator
from torch import distributed

from torchlogit.errors import ConfigError
from torchlogit.fitting.training.containment import quiet
from torchlogit.fitting.training.placement import device_name
from torchlogit.options import checks
from torchlogit.options.checks import checked
from torchlogit.options.groups import TrainingOptions
from torchlogit.runtime.devices import resolve_device
from torchlogit.runtime.ranks import ONE_PROCESS, Ranks


def assemble(options: TrainingOptions) -> Ranks:
    """The ranks that `trainer` asks for. Someone else's process group is not joined unasked."""
    trainer = options.trainer or {}
    strategy = checked(
        "trainer.strategy", checks.choice("auto", "ddp"), trainer.get("strategy", "auto")
    )
    local = int(os.environ.get("LOCAL_WORLD_SIZE", 1)) if strategy == "ddp" else 1  # from torchrun
    devices = checked("trainer.devices", checks.integer(1, 1024), trainer.get("devices", local))
    nodes = int(os.environ.get("WORLD_SIZE", 0)) // devices if strategy == "ddp" else 1
    nodes = checked("trainer.num_nodes", checks.integer(1), trainer.get("num_nodes", nodes or 1))
    if devices * nodes == 1 and not (strategy == "ddp" and distributed.is_initialized()):
        return ONE_PROCESS
    if not distributed.is_initialized():
        kind = resolve_device(device_name(options)).type
        try:
            with quiet():
                Fabric(accelerator=kind, devices=devices, num_nodes=nodes, strategy="ddp").launch()
        except (ValueError, RuntimeError) as error:
            raise ConfigError(f"Cannot start {devices * nodes} processes: {error}") from error
    return Ranks(distributed.get_rank(), distributed.get_world_size())


def placement_arguments(ranks: Ranks, device: torch.device) -> dict[str, Any]:
    """Trainer arguments that put it where the ranks already are, whatever the environment says."""
    devices = 1 if device.type == "cpu" else [device.index]
    # To the Trainer each rank is a node with one device, so it launches nothing.
    shared = {"strategy": "ddp", "num_nodes": ranks.size} if ranks.size > 1 else {}
    accelerator = "cpu" if device.type == "cpu" else _GuestOnGpu()
    return {"accelerator": accelerator, "devices": devices, "plugins": [_Joined(ranks)], **shared}


def keep_allocator_cache(trainer: Trainer) -> None:
    """A Trainer empties the cache after restoring a checkpoint, even if it has restored none."""
    trainer._checkpoint_connector.resume_end = lambda: None  # type: ignore[method-assign]  # noqa: SLF001


class _GuestOnGpu(CUDAAccelerator):
    """Lightning's own changes the current device, and empties the allocator's cache twice."""

    def setup_device(self, device: torch.device) -> None:
        """Each tensor knows its device."""

    def setup(self, trainer: Trainer) -> None:
        pass

    def teardown(self) -> None:
        pass


class _Joined(LightningEnvironment):
    def __init__(self, ranks: Ranks) -> None:
        super().__init__()
        self.ranks = ranks

    @property
    def creates_processes_externally(self) -> bool:
        return True

    def local_rank(self) -> int:
        return 0

    def node_rank(self) -> int:
        return self.ranks.rank

    def teardown(self) -> None:
        """The base class would delete the caller's WORLD_SIZE."""
