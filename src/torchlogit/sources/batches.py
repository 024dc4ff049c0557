"""Reading a torch `Dataset` or `DataLoader` once, leaving the caller's random state as it was."""

import random
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, IterableDataset, SequentialSampler

from torchlogit.errors import DataError, DataWarning, warn
from torchlogit.matrix.dense import share_memory
from torchlogit.sources.arrays import as_vector


@contextmanager
def random_state_kept(*loaders: Any) -> Iterator[None]:
    """Restore the global generators, and any that these loaders or their samplers own."""
    holders = [(each, getattr(each, "sampler", None)) for each in loaders]
    holders += [
        (getattr(getattr(each, "batch_sampler", None), "sampler", None),) * 2 for each in loaders
    ]
    owned = [getattr(holder, "generator", None) for pair in holders for holder in pair]
    states = [(each, each.get_state()) for each in owned if isinstance(each, torch.Generator)]
    python, numpy = random.getstate(), np.random.get_state()
    devices = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
    try:
        with torch.random.fork_rng(devices):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
        for generator, state in states:
            generator.set_state(state)


def require_order(data: Any, what: str) -> None:
    """Refuse a loader whose rows cannot be paired with `what` by position."""
    mapped = isinstance(data, DataLoader) and not isinstance(data.dataset, IterableDataset)
    if mapped and not isinstance(
        getattr(data.batch_sampler, "sampler", data.sampler), SequentialSampler
    ):
        raise DataError(
            f"The DataLoader shuffles or samples its rows, so they cannot be paired with {what}. "
            "Use one with shuffle=False."
        )


def pair(batch: Any) -> tuple[Any, Any]:
    """A batch as (x, y); y is None for a batch of features alone."""
    if isinstance(batch, Tensor):
        return batch, None
    if isinstance(batch, list | tuple) and len(batch) in (1, 2):
        return batch[0], batch[1] if len(batch) == 2 else None
    size = f" of {len(batch)}" if isinstance(batch, list | tuple) else ""
    raise DataError(
        f"Each batch must be an (x, y) pair, not a {type(batch).__name__}{size}. "
        "For probes, pass unpack=lambda batch: (x, y)."
    )


def gather_batches(
    loader: Iterable[Any] | Dataset[Any], unpack: Callable[[Any], tuple[Any, Any]] = pair
) -> tuple[Tensor, np.ndarray | None]:
    """All of x as (rows, features), and all of y."""
    if isinstance(loader, Dataset):
        loader = DataLoader(loader, batch_size=1024)
    if not isinstance(loader, Iterable) or (
        isinstance(loader, tuple) and hasattr(loader[0], "shape")
    ):
        raise DataError("A loader must be a DataLoader, a Dataset or a list of (x, y) batches.")
    if getattr(loader, "drop_last", False):
        warn(
            DataWarning,
            "The DataLoader has drop_last=True, so the rows of a last, short batch are left out.",
        )
    xs: list[Tensor] = []
    ys: list[np.ndarray] = []
    held = 0
    with random_state_kept(loader):
        for batch in loader:
            x, y = unpack(batch)
            x = x.detach() if isinstance(x, Tensor) else share_memory(np.asarray(x))
            held += x.numel() * x.element_size()
            # A copy, because a loader or a network may write its next batch to the same memory.
            home = x.device if _fits(x.device, held) else "cpu"
            xs.append(x.reshape(len(x), -1).to(home, copy=True))
            ys += [] if y is None else [as_vector(y, "y").copy()]
    if not xs:
        raise DataError("The loader gave no batches.")
    if len(widths := {x.shape[1] for x in xs}) > 1:
        raise DataError(f"Batches differ in their number of features: {sorted(widths)[:5]}.")
    return torch.cat([x.to(xs[-1].device) for x in xs]), np.concatenate(ys) if ys else None


def _fits(device: torch.device, size: int) -> bool:
    return device.type == "cuda" and 2 * size < torch.cuda.mem_get_info(device)[0]
