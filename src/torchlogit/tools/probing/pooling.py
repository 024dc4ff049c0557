"""From a layer's output to rows of features."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from typing import Any, TypeAlias, TypeVar

import numpy as np
import torch
from torch import Tensor

from torchlogit.data.sources.batches import as_tensor
from torchlogit.errors import ConfigError, DataError, listing, quote
from torchlogit.options.checks import is_list

Pool: TypeAlias = str | Callable[..., Tensor] | None
Pooling: TypeAlias = Pool | tuple[Pool, ...]  # a tuple has their features side by side
PartT = TypeVar("PartT")
_NAMES = ("mean", "max", "first", "last", "tokens", "flatten")
SEQUENCE = 3  # dimensions: (batch, tokens, features). With more it is (batch, channels, ...)


def read_pools(pool: object) -> list[Pooling]:
    """Return the ways to pool, of which an inner list is one that joins several."""
    given: list[Any] = list(pool) if is_list(pool) and pool else [pool]
    groups = [list(each) if is_list(each) and each else [each] for each in given]
    singles = [each for group in groups for each in group]
    for each in singles:
        if not (each is None or callable(each) or (isinstance(each, str) and each in _NAMES)):
            raise ConfigError(f"pool must be {listing(_NAMES)} or a function, not {quote(each)}.")
    if "tokens" in singles and len(singles) > 1:
        raise ConfigError('pool "tokens" has a label for each token, so it cannot join others.')
    return list(dict.fromkeys(joined(group) for group in groups))


def joined(parts: Iterable[PartT]) -> PartT | tuple[PartT, ...]:
    """Return layers or pools as one key: a tuple, unless there is only one of them."""
    distinct = tuple(dict.fromkeys(parts))
    return distinct[0] if len(distinct) == 1 else distinct


def parts_of(key: PartT | tuple[PartT, ...]) -> tuple[PartT, ...]:
    return key if isinstance(key, tuple) else (key,)


def main_tensor(output: object, what: str) -> Tensor:
    """Of a tuple, or a mapping such as Hugging Face's `ModelOutput`, the first that is no loss."""
    members = output.values() if isinstance(output, Mapping) else output
    for each in members if isinstance(output, Mapping | tuple | list) else [output]:  # type: ignore[attr-defined]
        if isinstance(each, Tensor | np.ndarray) and each.ndim:
            return as_tensor(each)
    raise DataError(f"A probe needs a tensor, but {what} gave a {type(output).__name__}.")


def pooled(output: Tensor, pool: Pool, mask: Tensor | None, what: str) -> Tensor:
    """(rows, features). `mask` is (batch, tokens), and true for those that are not padding."""
    if callable(pool):
        output = main_tensor(pool(output, mask) if _takes_mask(pool) else pool(output), "pool")
    elif pool is None and output.ndim == SEQUENCE:
        raise ConfigError(
            f"The output of {what} is a sequence, of shape {tuple(output.shape)}. Set pool to "
            f"one of {listing(_NAMES)}, or to a function."
        )
    elif pool == "tokens" and output.ndim < SEQUENCE:
        raise ConfigError(f'pool is "tokens", but {what} gives no sequence.')
    elif pool not in (None, "flatten") and output.ndim >= SEQUENCE:
        return _over_places(_as_sequence(output, mask, what), pool, mask)
    return output.reshape(len(output), -1)


def _as_sequence(output: Tensor, mask: Tensor | None, what: str) -> Tensor:
    """A feature map's places become its tokens."""
    sequence = output if output.ndim == SEQUENCE else output.flatten(2).mT
    if mask is not None and mask.shape != sequence.shape[:2]:
        raise DataError(
            f"The mask has shape {tuple(mask.shape)}, which does not fit the {tuple(output.shape)} "
            f"that {what} gives. Pool that with a function of your own."
        )
    return sequence


def _over_places(sequence: Tensor, pool: Pool, mask: Tensor | None) -> Tensor:
    kept = torch.ones_like(sequence[..., 0], dtype=torch.bool) if mask is None else mask
    kept = kept.to(sequence.device)
    if pool == "tokens":
        return sequence[kept]
    if pool == "max":
        return sequence.masked_fill(~kept[..., None], -torch.inf).amax(1)
    if pool == "mean":
        wide = torch.promote_types(sequence.dtype, torch.float32)
        return sequence.where(kept[..., None], 0).sum(1, dtype=wide) / kept.sum(1, keepdim=True)
    # The count of real tokens peaks first at the last of them, whichever side the padding is on.
    places = (kept.byte() if pool == "first" else kept.cumsum(1)).argmax(1)
    return sequence[torch.arange(len(sequence), device=sequence.device), places]


def _takes_mask(pool: Callable[..., Tensor]) -> bool:
    """Whether it needs a second argument, or has one named for the mask."""
    with suppress(ValueError, IndexError):  # torch's own functions have no signature
        second = list(inspect.signature(pool).parameters.values())[1]
        needed = second.default is second.empty and second.kind is second.POSITIONAL_OR_KEYWORD
        return needed or "mask" in second.name
    return False


def singles(keys: Iterable[PartT | tuple[PartT, ...]]) -> list[PartT]:
    """Return the layers or pools that these keys are made of."""
    return list(dict.fromkeys(part for key in keys for part in parts_of(key)))
