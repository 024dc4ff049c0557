"""Which way round a layer's three dimensions are. Pooling takes (batch, tokens, features)."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from torch import Tensor, nn

from torchlogit.errors import DataError
from torchlogit.tools.probing.network import tapped
from torchlogit.tools.probing.pooling import SEQUENCE

_CHANNELS_FIRST = (
    *(nn.Conv1d, nn.ConvTranspose1d, nn.BatchNorm1d, nn.InstanceNorm1d, nn.GroupNorm),
    *(nn.MaxPool1d, nn.AvgPool1d, nn.AdaptiveMaxPool1d, nn.AdaptiveAvgPool1d),
)
_FEATURES_LAST = (
    nn.Linear,
    nn.LayerNorm,
    nn.RMSNorm,
    nn.Embedding,
    nn.RNNBase,
    nn.MultiheadAttention,
)


class Layouts:
    """What one run over a loader has learnt of a network's outputs."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        modules = [
            each for each in module.modules() if not isinstance(each, torch.jit.ScriptModule)
        ]
        convolves = any(isinstance(each, _CHANNELS_FIRST) for each in modules)
        kinds = (*_CHANNELS_FIRST, *_FEATURES_LAST) if convolves else ()
        self._telling = [each for each in modules if isinstance(each, kinds)]
        self._turns_sequences = False in _batch_first(module)
        self._tokens_first: dict[str | None, bool] = {}  # by layer
        self._feature_map: Tensor | None = None  # the latest, until a layer puts the features last

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Follow the layers whose layout is known, since those after them usually keep it."""

        def note(layer: nn.Module, output: object) -> None:
            first = output[0] if isinstance(output, tuple) else output
            if isinstance(first, Tensor) and first.ndim == SEQUENCE:
                self._feature_map = first if isinstance(layer, _CHANNELS_FIRST) else None

        self._feature_map = None
        with ExitStack() as hooks:
            for each in self._telling:
                hooks.enter_context(tapped(each, partial(note, each)))
            yield

    def has_channels_first(self, output: Tensor) -> bool:
        """It has, after a feature map, unless its sizes or its strides show it transposed."""
        if (known := self._feature_map) is None:
            return False
        (_, channels, places), (_, second, third) = known.shape, output.shape
        turned = (output.stride(1) < output.stride(2)) != (known.stride(1) < known.stride(2))
        kept = second == channels or (third != channels and second != places)
        return kept and not (turned and min(second, third, channels, places) > 1)

    def batch_first(
        self, layer: str | None, output: Tensor, batch: int | None, what: str
    ) -> Tensor:
        """Return a sequence with the batch first. torch's own layers put the tokens first."""
        if not self._turns_sequences or self.has_channels_first(output):
            return output
        sizes = output.shape[:2]
        if layer not in self._tokens_first:
            declared = self._declared(layer)
            if declared is None and sizes[0] == sizes[1] > 1:
                raise DataError(
                    f"The batch and the tokens of {what} both number {sizes[0]:,}, and some layers "
                    "of this network put the tokens first. Use another batch size, to show which "
                    "comes first here."
                )
            if declared is None and sizes[0] == sizes[1]:
                return output
            self._tokens_first[layer] = sizes[1] == batch if declared is None else not declared
        return output.transpose(0, 1) if self._tokens_first[layer] else output

    def _declared(self, layer: str | None) -> bool | None:
        """Return its `batch_first`, if it is torch's own and so gives its output as it takes it."""
        own = self.module.get_submodule(layer or "")
        is_torchs = type(own).__module__.startswith("torch.nn") and type(own) is not nn.Sequential
        declared = _batch_first(own) if is_torchs else set()
        return declared.pop() if len(declared) == 1 else None


def _batch_first(module: nn.Module) -> set[bool]:
    return {bool(each.batch_first) for each in module.modules() if hasattr(each, "batch_first")}
