"""Finding a network's layers and listening to them, without changing it."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from torchlogit.errors import ConfigError, quote, suggest

Layers = str | Sequence[str | None] | None  # None is the network's own output


def find_layers(module: nn.Module, layers: Layers) -> list[str | None]:
    """Their names, in order. `*` matches one level of a name."""
    patterns = [layers] if layers is None or isinstance(layers, str) else list(layers)
    if not patterns or not all(isinstance(each, str | None) for each in patterns):
        raise ConfigError("layers must be a layer's name, or a list of them.")
    found = (_matches(module, each) if each is not None else [None] for each in patterns)
    return list(dict.fromkeys(chain.from_iterable(found)))


def _matches(module: nn.Module, pattern: str) -> list[str]:
    names = [name for name, _ in module.named_modules()]
    if len(names) == 1 or isinstance(module, torch.jit.ScriptModule):
        raise ConfigError("layer needs an unscripted module, as the backbone or as its owner.")
    expression = re.compile("[^.]*".join(map(re.escape, re.split(r"\*+", pattern))))
    found = [name for name in names if expression.fullmatch(name) and (name or not pattern)]
    if not found:
        raise ConfigError(
            f"There is no layer {quote(pattern)}. {suggest(pattern, filter(None, names))}"
        )
    return found


def device_of(module: nn.Module) -> torch.device | None:
    return next((tensor.device for tensor in chain(module.parameters(), module.buffers())), None)


@contextmanager
def evaluating(module: nn.Module) -> Iterator[None]:
    """Each submodule gets its own mode back: `train()` would also wake those the user froze."""
    modes = [(each, each.training) for each in module.modules()]
    try:
        module.eval()
        with torch.no_grad():
            yield
    finally:
        for each, training in modes:
            each.training = training


@contextmanager
def tapped(layer: nn.Module, take: Callable[[object], None]) -> Iterator[None]:
    """Give `take` each output of the layer."""
    with layer.register_forward_hook(lambda _layer, _inputs, output: take(output)):
        yield


@contextmanager
def overhearing(module: nn.Module, take: Callable[[object], None]) -> Iterator[None]:
    """Give `take` the keywords of each call to the module. A scripted one cannot be overheard."""
    if isinstance(module, torch.jit.ScriptModule):
        yield
        return
    with module.register_forward_pre_hook(lambda _m, _a, named: take(named), with_kwargs=True):
        yield


def moved(x: Any, device: torch.device | None) -> Any:
    if isinstance(x, Mapping):
        return {key: moved(value, device) for key, value in x.items()}
    if type(x) in (list, tuple):
        return type(x)(moved(each, device) for each in x)
    return x.to(device) if isinstance(x, Tensor) else x
