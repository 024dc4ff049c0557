"""The processes that share one fit. Each is a rank, and a lone process is rank 0 of one."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor, distributed

from torchlogit.errors import TorchlogitError

T = TypeVar("T")


@dataclass(frozen=True)
class Ranks:
    rank: int = 0
    size: int = 1

    @property
    def device(self) -> torch.device:
        """Where a tensor must be to be summed."""
        backend = str(distributed.get_backend()) if self.size > 1 else ""
        if backend == "undefined":  # as torch names that of a group which was made with none
            backend = distributed.get_backend_config()
        return torch.device("cuda" if "nccl" in backend and "cpu:" not in backend else "cpu")

    def sum(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        """Each tensor summed over the ranks, in one all-reduce."""
        if self.size == 1:
            return tensors
        flat = torch.cat([tensor.reshape(-1) for tensor in tensors])
        # NCCL sums only on a GPU, even for a fit on the CPU. Gloo sums anywhere.
        summed = flat.to(self.device) if flat.is_cpu else flat
        with peers_alive():
            distributed.all_reduce(summed)
        flat = summed.to(flat.device)
        parts = flat.split([tensor.numel() for tensor in tensors])
        pairs = zip(parts, tensors, strict=True)
        return tuple(part.view_as(tensor).to(tensor.dtype) for part, tensor in pairs)

    def gather(self, value: T) -> list[T]:
        """Every rank's value, in rank order."""
        values: list[Any] = [value] * self.size
        if self.size > 1:
            with peers_alive():
                distributed.all_gather_object(values, value)
        return values

    def share(self, rows: int) -> range:
        """This rank's rows. There is no padding, so no row counts twice."""
        return range(rows * self.rank // self.size, rows * (self.rank + 1) // self.size)


ONE_PROCESS = Ranks()


@contextmanager
def peers_alive() -> Iterator[None]:
    """Words the error that an exchange gives when another rank has died."""
    try:
        yield
    except RuntimeError as error:
        # Gloo's errors have no class of their own.
        if not isinstance(error, distributed.DistError) and "gloo" not in str(error):
            raise
        raise TorchlogitError(
            f"Lost contact with another process of this run; its output has the cause. ({error})"
        ) from error
