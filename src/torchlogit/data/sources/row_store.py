"""Collecting batches of rows: on their GPU while they fit, then in memory, then on disk."""

import tempfile
from typing import IO

import numpy as np
import torch
from torch import Tensor

from torchlogit.errors import DataError
from torchlogit.runtime.devices import free_bytes
from torchlogit.runtime.files import in_temporary_folder

_MOST_IN_MEMORY = 2**31  # bytes; the system still caches a file in whatever memory is free
_COPIES_WHILE_JOINING = 2  # the batches and their concatenation exist together


class RowStore:
    def __init__(self, stores: int = 1) -> None:
        """It takes its share of memory among this many `stores`."""
        self._stores = stores
        self._parts: list[Tensor] = []
        self._file: IO[bytes] | None = None
        self._first: Tensor | None = None  # with no rows, but the width and dtype of them all
        self._bytes = 0

    def add(self, rows: Tensor) -> None:
        """(rows, features). They are copied: a loader may write its next batch to that memory."""
        if self._first is None:
            self._first = rows.new_empty(0, rows.shape[1], device="cpu")
        if rows.shape[1] != self._first.shape[1]:
            raise DataError(
                f"Batches differ in their number of features: {self._first.shape[1]:,} and "
                f"{rows.shape[1]:,}."
            )
        self._bytes += rows.nbytes
        needed = self._stores * self._bytes
        stays = rows.is_cuda and _COPIES_WHILE_JOINING * needed < free_bytes(rows.device)
        self._parts.append(rows.to(rows.device if stays else "cpu", copy=True))
        if self._file or (not stays and needed > _MOST_IN_MEMORY):
            self._write(self._first.dtype)

    def joined(self) -> Tensor:
        """All the rows. The store is left empty."""
        if self._first is None:
            raise DataError("The loader gave no batches.")
        parts, self._parts = self._parts, []
        if self._file is None:
            return torch.cat([part.to(parts[-1].device) for part in parts])
        with in_temporary_folder("the features"), self._file as file:
            file.flush()
            mapped = torch.from_numpy(np.memmap(file, np.uint8, "r+"))
        return mapped.view(self._first.dtype).view(-1, self._first.shape[1])

    def _write(self, dtype: torch.dtype) -> None:
        with in_temporary_folder("the features"):
            self._file = self._file or tempfile.TemporaryFile()  # noqa: SIM115, as `joined` closes it
            for part in self._parts:
                if not torch.can_cast(part.dtype, dtype):
                    raise DataError(f"Batches differ in their dtype: {dtype} and {part.dtype}.")
                self._file.write(part.to("cpu", dtype).flatten().view(torch.uint8).numpy().data)
        self._parts = []
