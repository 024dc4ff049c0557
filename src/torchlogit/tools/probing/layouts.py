"""Which way round a layer's three dimensions are. Pooling takes (batch, tokens, features)."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from torch import Tensor, nn

from torchlogit.errors import DataError
from torchlogit.tools.probing.network import tapped

_CHANNELS_FIRST = (
    *(nn.Conv1d, nn.ConvTranspose1d, nn.BatchNorm1d, nn.InstanceNorm1d, nn.GroupNorm),
    *(nn.MaxPool1d, nn.AvgPool1d, nn.AdaptiveMaxPool1d, nn.AdaptiveAvgPool1d),
)


class Layouts:
    """What one run over a loader has learnt of a network's outputs."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self._convolutions = [
            each for each in module.modules() if isinstance(each, _CHANNELS_FIRST)
        ]
        self._turns_sequences = False in _batch_first(module)
        self._tokens_first: dict[str | None, bool] = {}  # by layer
        self._feature_maps: set[tuple[object, ...]] = set()  # the shapes and strides in this pass

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Note the convolutions' outputs, since the activations after them are laid out alike."""

        def note(output: object) -> None:
            if isinstance(output, Tensor):
                self._feature_maps.add((output.shape, output.stride()))

        self._feature_maps.clear()
        with ExitStack() as hooks:
            for each in self._convolutions:
                hooks.enter_context(tapped(each, note))
            yield

    def has_channels_first(self, output: Tensor) -> bool:
        return (output.shape, output.stride()) in self._feature_maps

    def batch_first(
        self, layer: str | None, output: Tensor, batch: int | None, what: str
    ) -> Tensor:
        """Return a sequence with the batch first. torch's own layers put the tokens first."""
        if not self._turns_sequences or self.has_channels_first(output):
            return output
        sizes = output.shape[:2]
        if sizes[0] != sizes[1]:
            self._tokens_first[layer] = sizes[1] == batch
        if layer not in self._tokens_first and sizes[0] > 1:
            self._tokens_first[layer] = self._declares_tokens_first(layer, sizes[0], what)
        return output.transpose(0, 1) if self._tokens_first.get(layer) else output

    def _declares_tokens_first(self, layer: str | None, size: int, what: str) -> bool:
        """Only torch's own layers are known to give their output as they take their input."""
        own = self.module.get_submodule(layer or "")
        is_torchs = type(own).__module__.startswith("torch.nn") and not isinstance(
            own, nn.Sequential
        )
        if is_torchs and len(declared := _batch_first(own)) == 1:
            return declared == {False}
        raise DataError(
            f"The batch and the tokens of {what} both number {size:,}, and some layers of this "
            "network put the tokens first. Use another batch size, to show which comes first here."
        )


def _batch_first(module: nn.Module) -> set[bool]:
    return {bool(each.batch_first) for each in module.modules() if hasattr(each, "batch_first")}
