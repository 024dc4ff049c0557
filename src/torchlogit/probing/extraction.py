"""Running a backbone over a loader once, without changing either."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DistributedSampler

from torchlogit.errors import ConfigError, DataError, quote, suggest
from torchlogit.runtime.ranks import Ranks
from torchlogit.sources.batches import gather_batches, unpadded_rows

Unpack = Callable[[Any], tuple[Any, Any]]


def extract(
    backbone: Callable[..., Any], loader: Any, layer: str | None, unpack: Unpack, owner: Any = None
) -> tuple[Tensor, np.ndarray]:
    """Features and labels. `owner` is the module that `backbone` runs, if it is not one itself."""
    module = owner or getattr(backbone, "__self__", backbone)
    module = module if isinstance(module, nn.Module) else nn.Module()
    device = next((tensor.device for tensor in chain(module.parameters(), module.buffers())), None)

    with torch.no_grad(), _evaluating(module), _tapped(module, layer) as tapped:

        def features(batch: Any) -> tuple[Any, Any]:
            x, y = unpack(batch)
            x = _moved(x, device)
            tapped.clear()
            output = backbone(**x) if isinstance(x, Mapping) and backbone is module else backbone(x)
            if layer is not None and not tapped:
                raise ConfigError(f"The layer {quote(layer)} did not run in the forward pass.")
            output = tapped[-1] if tapped else output
            if y is None:
                raise DataError("A probe needs batches of (x, y). For others, pass unpack.")
            if not isinstance(output, Tensor | np.ndarray):
                raise DataError(
                    "A probe needs features as one tensor, but the backbone gave a "
                    f"{type(output).__name__}. Wrap it in a function, or name a layer."
                )
            return output, y

        x, y = gather_batches(loader, features)
    assert y is not None
    return _from_all_ranks(x, y, getattr(loader, "sampler", None))


def find_layer(module: nn.Module, layer: str) -> nn.Module:
    layers = dict(module.named_modules())
    if len(layers) == 1 or isinstance(module, torch.jit.ScriptModule):
        raise ConfigError("layer needs an unscripted module, as the backbone or as its owner.")
    if layer not in layers:
        raise ConfigError(
            f"There is no layer {quote(layer)}. {suggest(layer, filter(None, layers))}"
        )
    return layers[layer]


def _from_all_ranks(x: Tensor, y: np.ndarray, sampler: Any) -> tuple[Tensor, np.ndarray]:
    """A `DistributedSampler` gives each rank a share, padded with repeats that must not count."""
    if not isinstance(sampler, DistributedSampler) or not torch.distributed.is_initialized():
        return x, y
    real = unpadded_rows(sampler)
    ranks = Ranks(torch.distributed.get_rank(), torch.distributed.get_world_size())
    xs, ys = zip(*ranks.gather((x[:real].cpu(), y[:real])), strict=True)
    return torch.cat(xs).to(x.device), np.concatenate(ys)


@contextmanager
def _evaluating(module: nn.Module) -> Iterator[None]:
    """Each submodule gets its own mode back: `train()` would also wake those the user froze."""
    modes = [(each, each.training) for each in module.modules()]
    try:
        module.eval()
        yield
    finally:
        for each, training in modes:
            each.training = training


@contextmanager
def _tapped(module: nn.Module, layer: str | None) -> Iterator[list[Any]]:
    outputs: list[Any] = []
    if layer is None:
        yield outputs
        return

    def keep(_layer: nn.Module, _inputs: Any, output: Any) -> None:
        # A copy, because the next layer may work in place.
        outputs.append(output.clone() if isinstance(output, Tensor) else output)

    with find_layer(module, layer).register_forward_hook(keep):
        yield outputs


def _moved(x: Any, device: torch.device | None) -> Any:
    if isinstance(x, Mapping):
        return {key: _moved(value, device) for key, value in x.items()}
    if type(x) in (list, tuple):
        return type(x)(_moved(each, device) for each in x)
    return x.to(device) if isinstance(x, Tensor) else x
