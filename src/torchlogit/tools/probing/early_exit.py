"""Ending a forward pass after the last probed layer, where the rest cannot change the features."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from inspect import ismethod
from typing import TypeAlias

import torch
from torch import Tensor, nn

Outline: TypeAlias = frozenset[tuple[bool, ...]]


class Finished(BaseException):
    """A hook raises this to leave the network. No `except Exception` on the way can swallow it."""


class EarlyExit:
    """What whole passes have shown of a network. Nothing is skipped until one has been seen."""

    def __init__(self, backbone: object, module: nn.Module, layers: Sequence[str | None]) -> None:
        self._module = module
        self._possible = None not in layers and _may_be_left(backbone, module, layers)
        self._trusted: set[Outline] = set()  # of the inputs for which the end was idle

    def allows(self, x: object) -> bool:
        return _outline(x) in self._trusted

    @contextmanager
    def learning(self, x: object, calls: Counter[str | None]) -> Iterator[None]:
        """Watch a whole pass, which counts each probed layer's `calls`.

        A layer that runs again has a later output. A network that changes itself, as one with a
        memory does, may need the end of one pass for the next.
        """
        before = _state(self._module) if self._possible else {}
        yield
        if self._possible and set(calls.values()) == {1} and _state(self._module) == before:
            self._trusted.add(_outline(x))
        else:
            self._trusted.clear()


def _may_be_left(backbone: object, module: nn.Module, layers: Sequence[str | None]) -> bool:
    """Say whether nothing around the layers has work to finish once they have run.

    A function of the user's may have, and so may the hooks and wrappers that shard or offload.
    """
    if backbone is not module and getattr(backbone, "__self__", None) is not module:
        return False
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return False
    around = (
        each
        for name, each in module.named_modules(remove_duplicate=False)
        if not name or any(str(layer).startswith(f"{name}.") for layer in layers)
    )
    return all(ismethod(each.forward) and not each._forward_hooks for each in around)  # noqa: SLF001


def _outline(x: object) -> Outline:
    """Say which of an input's dimensions are over 1. A loop over any other would not show."""
    if isinstance(x, Mapping | list | tuple):
        return frozenset().union(*map(_outline, x.values() if isinstance(x, Mapping) else x))
    return frozenset([tuple(size > 1 for size in x.shape)] if isinstance(x, Tensor) else [])


def _state(module: nn.Module) -> dict[tuple[int, str], object]:
    """Return a mark of each attribute and buffer, which changes when that does."""
    return {
        (id(each), name): _mark(value)
        for each in module.modules()
        for name, value in (*vars(each).items(), *each.named_buffers(recurse=False))
    }


def _mark(value: object) -> object:
    if isinstance(value, Tensor) and not value.is_inference():
        return id(value), value._version  # noqa: SLF001, as nothing public counts writes in place
    if isinstance(value, list | dict):
        members = value.values() if isinstance(value, dict) else value
        return [id(each) for each in members]
    return value if isinstance(value, int | float | str) else id(value)
