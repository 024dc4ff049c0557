"""Finding a network's layers and listening to them, without changing it."""

import inspect
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from itertools import chain
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn

from torchlogit.core.model import COMPILED, uncompiled
from torchlogit.errors import ConfigError, quote, suggest
from torchlogit.options.checks import is_list
from torchlogit.runtime.process import shared
from torchlogit.tools.probing.pooling import joined

Name: TypeAlias = str | None  # None is the network's own output
Layer: TypeAlias = Name | tuple[Name, ...]  # a tuple has their features side by side
Layers: TypeAlias = Name | Sequence[Name | Sequence[Name]]

_WRONG_LAYERS = "layers must be a layer's name, or a list of names and of lists to join."
#: The arguments that mark padding, each with whether it is the real tokens that are not zero.
_MASKS = {"attention_mask": True, "src_key_padding_mask": False}


def find_layers(module: nn.Module, layers: Layers) -> list[Layer]:
    """Return their names, in order. `*` matches one level of a name, and an inner list joins."""
    found: list[Layer] = []
    for each in _listed(layers):
        names = [name for pattern in _listed(each) for name in _matches(module, pattern)]
        found += [joined(names)] if is_list(each) else names
    return list(dict.fromkeys(found))


def _listed(layers: object) -> list[Any]:
    if isinstance(layers, str) or not isinstance(layers, Iterable):
        return [layers]
    if not (listed := list(layers)):
        raise ConfigError(_WRONG_LAYERS)
    return listed


def unwrapped(module: nn.Module, layers: Layers) -> nn.Module:
    """Return the network inside torch.compile's wrapper, unless `layers` are named through it."""
    through = any(str(name).startswith(COMPILED) for name in named_exactly(layers))
    return module if through else uncompiled(module)


def named_exactly(layers: Layers) -> set[Name]:
    """Return those that were asked for by name. One that `*` found need not ever run."""
    patterns = (pattern for each in _listed(layers) for pattern in _listed(each))
    return {each for each in patterns if isinstance(each, str | None)}


def _matches(module: nn.Module, pattern: object) -> list[Name]:
    if pattern is None:
        return [None]
    if not isinstance(pattern, str):
        raise ConfigError(_WRONG_LAYERS)
    layers = dict(module.named_modules())
    names = list(layers)
    if len(names) == 1 or isinstance(module, torch.jit.ScriptModule):
        raise ConfigError("layer needs an unscripted module, as the backbone or as its owner.")
    expression = re.compile("[^.]*".join(map(re.escape, re.split(r"\*+", pattern))))
    found = [name for name in names if expression.fullmatch(name) and (name or not pattern)]
    if not found:
        raise ConfigError(
            f"There is no layer {quote(pattern)}. {suggest(pattern, filter(None, names))}"
        )
    if all(isinstance(layers[name], nn.ModuleList | nn.ModuleDict) for name in found):
        raise ConfigError(f'{quote(found[0])} only holds layers. For those, name "{found[0]}.*".')
    return list(found)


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


@shared
@contextmanager
def eager() -> Iterator[None]:
    """Code that torch.compile made before a hook was added would never call it."""
    is_compiling = "torch._dynamo" in sys.modules  # which takes a second to import
    with torch.compiler.set_stance("force_eager") if is_compiling else nullcontext():
        yield


def mask_takers(module: nn.Module) -> list[tuple[nn.Module, list[str]]]:
    """The module, and those in it that take a mask of padding, with their arguments' names."""
    found = []
    for each in module.modules():
        if not isinstance(each, torch.jit.ScriptModule):
            names = list(inspect.signature(each.forward).parameters)
            if each is module or _MASKS.keys() & names:
                found.append((each, names))
    return found


@contextmanager
def overhearing(
    module: nn.Module, names: list[str], take: Callable[[object], None]
) -> Iterator[None]:
    """Give `take` the arguments of each call to the module, by their `names`."""

    def hear(_module: nn.Module, given: tuple[object, ...], named: dict[str, object]) -> None:
        take(dict(zip(names, given, strict=False)) | named)

    with module.register_forward_pre_hook(hear, with_kwargs=True):
        yield


def real_tokens(inputs: object) -> Tensor | None:
    """From a mask among some named inputs, if there is one. (batch, tokens)"""
    for name, real in _MASKS.items() if isinstance(inputs, Mapping) else ():
        mask = inputs.get(name)  # type: ignore[attr-defined]
        if isinstance(mask, Tensor) and mask.ndim == 2:
            return (mask != 0) == real
    return None


def token_ids(inputs: object) -> Tensor | None:
    """Return the `input_ids` among some named inputs, or the input itself if it is integers."""
    ids = inputs.get("input_ids") if isinstance(inputs, Mapping) else inputs
    return ids if isinstance(ids, Tensor) and not ids.is_floating_point() else None


def tensors_in(x: object) -> list[Tensor]:
    if isinstance(x, Mapping | list | tuple):
        members = x.values() if isinstance(x, Mapping) else x
        return [tensor for each in members for tensor in tensors_in(each)]
    return [x] if isinstance(x, Tensor) else []


def moved(x: Any, device: torch.device | None) -> Any:
    if isinstance(x, Mapping):
        return {key: moved(value, device) for key, value in x.items()}
    if type(x) in (list, tuple):
        return type(x)(moved(each, device) for each in x)
    return x.to(device) if isinstance(x, Tensor) else x
