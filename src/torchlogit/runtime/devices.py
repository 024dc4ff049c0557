"""The device to compute on, and the torch modes to compute under."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch

from torchlogit.errors import ConfigError, OptionWarning, warn
from torchlogit.runtime.process import is_forked

CPU = torch.device("cpu")


def resolve_device(name: str, home: torch.device = CPU) -> torch.device:
    """The device that `name` asks for. "auto" leaves data that is on a GPU (`home`) there."""
    if name == "auto":
        if home.type == "cuda":
            return home
        name = "cuda" if torch.cuda.is_available() else "cpu"
    kind, _, number = name.partition(":")
    if kind == "mps":
        if not torch.backends.mps.is_available():
            raise ConfigError('device "mps" is not available here. Use "cpu" or "auto".')
        warn(
            OptionWarning,
            "MPS has no float64, which the solvers' sums need, so this fit runs on the CPU.",
        )
    if kind != "cuda":
        return CPU
    if int(number or 0) >= (found := torch.cuda.device_count()):
        raise ConfigError(
            f'device "{name}" is not available: torch finds {found} CUDA devices. '
            'Use "cpu" or "auto".'
        )
    return torch.device("cuda", int(number) if number else torch.cuda.current_device())


@contextmanager
def own_modes() -> Iterator[None]:
    """Step out of a caller's inference mode and autocast, and record no gradients."""
    with torch.inference_mode(False), torch.no_grad(), ExitStack() as modes:
        for kind in ("cpu", "cuda"):
            if torch.is_autocast_enabled(kind):
                modes.enter_context(torch.autocast(kind, enabled=False))
        if is_forked() and (threads := torch.get_num_threads()) > 1:
            modes.callback(torch.set_num_threads, threads)
            torch.set_num_threads(1)
        yield
