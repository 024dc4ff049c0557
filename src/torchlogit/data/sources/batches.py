"""Reading a torch `Dataset` or `DataLoader` once, leaving the caller's random state as it was."""

import inspect
import random
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import (
    DataLoader,
    Dataset,
    DistributedSampler,
    IterableDataset,
    SequentialSampler,
)

from torchlogit.core.matrix.dense import share_memory
from torchlogit.core.model import uncompiled
from torchlogit.data.sources.arrays import as_vector
from torchlogit.data.sources.row_store import RowStore
from torchlogit.errors import DataError, DataWarning, listing, warn

_DATASET_BATCH_ROWS = 1024  # enough that the cost of each batch does not show
_STARRED = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
LABEL_KEYS = ("labels", "label", "y")  # the first two are Hugging Face's


@contextmanager
def random_state_kept(*loaders: object) -> Iterator[None]:
    """Restore the global generators, and any that these loaders or their samplers own."""
    generators = [each for loader in loaders for each in _generators_of(loader)]
    states = [generator.get_state() for generator in generators]
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    gpus = torch.cuda.device_count() if torch.cuda.is_initialized() else 0
    try:
        with torch.random.fork_rng(range(gpus)):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        for generator, state in zip(generators, states, strict=True):
            generator.set_state(state)


def require_order(data: object, what: str) -> None:
    """Refuse a loader whose rows cannot be paired with `what` by position."""
    if not isinstance(data, DataLoader) or isinstance(data.dataset, IterableDataset):
        return
    sampler = getattr(data.batch_sampler, "sampler", data.sampler)
    if not isinstance(sampler, SequentialSampler):
        raise DataError(
            f"The DataLoader shuffles or samples its rows, so they cannot be paired with {what}. "
            "Use one with shuffle=False."
        )


def pair(batch: object) -> tuple[Any, Any]:
    """Return a batch as (x, y), where y is None if it has no labels.

    Of a mapping, x is the mapping of all but the labels.
    """
    if isinstance(batch, Mapping):
        name = next((key for key in LABEL_KEYS if key in batch), None)
        # Beside labels of another name, y is an input.
        left_out = {name, *LABEL_KEYS[:2]}
        inputs = {key: x for key, x in batch.items() if key not in left_out}
        return inputs, None if name is None else batch[name]
    if isinstance(batch, Tensor):
        return batch, None
    found = type(batch).__name__
    if isinstance(batch, list | tuple):
        if len(batch) == 1:
            return batch[0], None
        if len(batch) == 2:
            return batch[0], batch[1]
        found += f" of {len(batch)}"
    raise DataError(
        f"Each batch must be an (x, y) pair or a mapping, not a {found}. "
        "For probes, pass unpack=lambda batch: (x, y)."
    )


def sole_input(x: Any) -> Any:
    """Return the features of a batch's x, which in a mapping must be the only entry."""
    if not isinstance(x, Mapping):
        return x
    if len(x) != 1:
        raise DataError(
            f"A batch that is a mapping must hold one tensor of features, and its labels under one "
            f"of {listing(LABEL_KEYS)}. Apart from those, this has {listing(x) or 'nothing'}."
        )
    return next(iter(x.values()))


def called_with(backbone: Callable[..., Any], x: object) -> Any:
    """Run a network. A mapping goes in as keywords, or as its one value if that has no argument."""
    if not isinstance(x, Mapping):
        return backbone(x)
    by_position = len(x) == 1 and not _takes_keyword(uncompiled(backbone), next(iter(x)))
    return backbone(sole_input(x)) if by_position else backbone(**x)


def _takes_keyword(network: Callable[..., Any], name: str) -> bool:
    """Say whether it has an argument of that name, or else no named one for its input."""
    try:
        arguments = inspect.signature(getattr(network, "forward", network)).parameters
    except ValueError:  # as a traced network has no signature
        return False
    first = next(iter(arguments.values()), None)
    if first is None or name in arguments or first.kind in _STARRED:
        return True
    return first.default is not first.empty and first.default is not None  # then it is a setting


def gather_batches(loader: Iterable[Any] | Dataset[Any]) -> tuple[Tensor, np.ndarray | None]:
    """All of x as (rows, features), and all of y."""
    batches, xs, ys = as_batches(loader), RowStore(), []
    with random_state_kept(batches):
        for at, (x, y) in enumerate(map(pair, batches)):
            if not at:  # the others are laid out in the same way
                _require_rows(sole_input(x), y)
            x = as_tensor(sole_input(x))
            xs.add(x.reshape(len(x), -1))
            if y is not None:
                ys.append(as_vector(y, "y").copy())
    return xs.joined(), np.concatenate(ys) if ys else None


def _require_rows(x: Any, y: Any) -> None:
    """From examples that are lists, torch's default collation makes one tensor for each feature."""
    if isinstance(x, list | tuple) and len(x) and isinstance(x[0], Tensor):
        if x[0].shape[:1] == (len(x if y is None else y),):
            raise DataError(
                "A batch's features are a list of tensors, which may be its rows or its columns. "
                "Give each example's features as a tensor or an array, not as a list."
            )
    elif not isinstance(x, Tensor) and np.asarray(x).dtype.kind not in "biuf":
        raise DataError("A batch's features must be numbers. For text, give fit a table.")


def as_tensor(x: object) -> Tensor:
    return x.detach() if isinstance(x, Tensor) else share_memory(np.asarray(x))


def _generators_of(loader: object) -> list[torch.Generator]:
    batch_sampler = getattr(loader, "batch_sampler", None)
    owners = (loader, getattr(loader, "sampler", None), getattr(batch_sampler, "sampler", None))
    owned = (getattr(owner, "generator", None) for owner in owners)
    return [each for each in owned if isinstance(each, torch.Generator)]


def as_batches(loader: object) -> Iterable[object]:
    if isinstance(loader, Dataset):
        return DataLoader(loader, batch_size=_DATASET_BATCH_ROWS)
    lone_batch = isinstance(loader, tuple) and hasattr(loader[0], "shape")
    if lone_batch or not isinstance(loader, Iterable):
        raise DataError("A loader must be a DataLoader, a Dataset or a list of (x, y) batches.")
    if getattr(loader, "drop_last", False):
        warn(
            DataWarning,
            "The DataLoader has drop_last=True, so the rows of a last, short batch are left out.",
        )
    return loader


def unpadded_rows(sampler: DistributedSampler[Any]) -> int:
    """How many of a rank's rows are its own. The sampler pads its share with repeats after them."""
    dataset: Any = sampler.dataset
    return len(range(sampler.rank, len(dataset), sampler.num_replicas))
