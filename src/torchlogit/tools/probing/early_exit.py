"""Ending a forward pass after the last probed layer, where the rest cannot change the features."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from inspect import ismethod
from typing import TypeAlias

import torch
from torch import Tensor, nn

from torchlogit.tools.probing.network import Name, real_tokens, tensors_in

#: The largest size along each dimension of an input's tensors, by their rank and that dimension.
#: The key None has the number of tensors.
Extent: TypeAlias = Counter[tuple[int, int] | None]
_CHECKED_EXAMPLES = 2  # as a network that squeezes would lose a batch of one


class Finished(BaseException):
    """A hook raises this to leave the network. No `except Exception` on the way can swallow it."""


class EarlyExit:
    """What whole passes have shown of a network. Nothing is skipped until one has been seen.

    A layer may run again for a larger input, as in a loop over chunks. So the largest inputs that
    left early are kept as `doubts`, which a whole pass must clear before the features are used.
    """

    def __init__(self, backbone: object, module: nn.Module, layers: Sequence[Name]) -> None:
        self._module = module
        self._possible = None not in layers and _may_be_left(backbone, module, layers)
        self._cleared: list[Extent] = []  # of the inputs for which the end of the pass was idle
        self._doubts: list[tuple[Extent, object]] = []

    @property
    def is_open(self) -> bool:
        return self._possible and bool(self._cleared)

    def note_exit(self, x: object) -> None:
        extent = _extent(x)
        if not any(extent <= known for known in (*self._cleared, *(e for e, _ in self._doubts))):
            self._doubts = [each for each in self._doubts if not each[0] <= extent]
            self._doubts.append((extent, x))

    def doubts(self) -> list[object]:
        """Hand over the inputs to check. Under a mask, the longest examples stand for a batch."""
        doubts, self._doubts = self._doubts, []
        self._cleared += [extent for extent, _ in doubts]
        return [_longest_examples(x) for _, x in doubts]

    @contextmanager
    def learning(self, x: object, calls: Counter[Name]) -> Iterator[None]:
        """Watch a whole pass, which counts each probed layer's `calls`.

        A layer that runs again has a later output. A network that changes itself, as one with a
        memory does, may need the end of one pass for the next.
        """
        before = _state(self._module) if self._possible else {}
        yield
        if max(calls.values(), default=1) > 1:
            self._possible = False
        elif self._possible and _state(self._module) == before:
            self._cleared.append(_extent(x))


def _may_be_left(backbone: object, module: nn.Module, layers: Sequence[Name]) -> bool:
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


def _extent(x: object) -> Extent:
    tensors = tensors_in(x)
    extent: Extent = Counter({None: len(tensors)})
    for each in tensors:
        extent |= Counter({(each.ndim, at): size for at, size in enumerate(each.shape)})
    return extent


def _longest_examples(x: object) -> object:
    """Return those of named inputs which all have the shape of their mask, or else them all."""
    mask = real_tokens(x)
    if mask is None or not isinstance(x, Mapping):
        return x
    if any(getattr(value, "shape", None) != mask.shape for value in x.values()):
        return x
    longest = mask.sum(1).argsort(descending=True)[:_CHECKED_EXAMPLES]
    return {name: value[longest] for name, value in x.items()}


def _state(module: nn.Module) -> dict[tuple[int, str], object]:
    """Return a mark of each attribute and buffer, which changes when that does."""
    return {
        (id(each), name): _mark(value)
        for each in module.modules()
        for name, value in (*vars(each).items(), *each.named_buffers(recurse=False))
    }


def _mark(value: object) -> object:
    if isinstance(value, Tensor) and value.layout == torch.strided and not value.is_meta:
        numbers = value.dequantize() if value.is_quantized else value
        content = numbers.detach().cpu().flatten().clone().view(torch.uint8)
        return id(value), hash(content.numpy().tobytes())
    if isinstance(value, list | dict):
        members = value.values() if isinstance(value, dict) else value
        return [id(each) for each in members]
    return value if isinstance(value, int | float | str) else id(value)
