"""The device to compute on, and the torch modes to compute under."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import torch

from torchlogit.errors import ConfigError, OptionWarning, warn
from torchlogit.runtime.process import is_forked, shared

CPU = torch.device("cpu")
_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")  # which psutil does not read
_HOLD: ContextVar[ExitStack | None] = ContextVar("hold", default=None)  # this thread's, on TF32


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


def free_bytes(device: torch.device) -> int:
    """Return what can still be allocated. On a GPU that includes torch's own idle blocks."""
    if device.type == "cpu":
        return _free_host_bytes()
    idle = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + idle


def _free_host_bytes() -> int:
    """Return the least of what the machine has free and what a container's limit leaves."""
    import psutil

    free = psutil.virtual_memory().available
    with suppress(OSError, ValueError):  # with no container the file is absent, or says "max"
        free = min(free, int(_CONTAINER_LIMIT.read_text()) - psutil.Process().memory_info().rss)
    return free


@contextmanager
def exact_products(device: torch.device) -> Iterator[None]:
    """On a GPU, switch TF32 off for a while: its three digits cannot show where an optimum is."""
    if device.type != "cuda":
        yield
        return
    with ExitStack() as hold:
        hold.enter_context(_without_tf32())
        token = _HOLD.set(hold)
        try:
            yield
        finally:
            _HOLD.reset(token)


@contextmanager
def rough_products() -> Iterator[None]:
    """Within `exact_products`, use the caller's TF32 again, unless another thread needs it off."""
    hold = _HOLD.get()
    if hold is None:
        yield
        return
    hold.close()
    try:
        yield
    finally:
        hold.enter_context(_without_tf32())


@shared
@contextmanager
def _without_tf32() -> Iterator[None]:
    """torch has an older and a newer setting, and refuses to read either once they disagree."""
    on_gpu, on_cpu = torch.backends.cuda.matmul, torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    if on_gpu.fp32_precision != "tf32":
        yield
        return
    with ExitStack() as undo:
        for backend in (on_gpu, on_cpu):
            undo.callback(_restore_precision, backend, backend.fp32_precision)
        with suppress(RuntimeError):  # as it is for a caller who uses only the newer one
            undo.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
            torch.set_float32_matmul_precision("highest")
        on_gpu.fp32_precision = "ieee"
        yield


def _restore_precision(backend: Any, precision: str) -> None:
    """A value that was only inherited from torch's global switch must go on following it."""
    backend.fp32_precision = "none"
    if backend.fp32_precision != precision:
        backend.fp32_precision = precision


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
