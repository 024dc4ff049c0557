"""The device to compute on, and the torch modes to compute under."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import torch

from torchlogit.errors import ConfigError, OptionWarning, warn
from torchlogit.runtime.lanes import lanes
from torchlogit.runtime.process import is_forked, shared

CPU = torch.device("cpu")
_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")  # which psutil does not read
_HOLD: ContextVar[ExitStack | None] = ContextVar("hold", default=None)  # this thread's, on TF32


#: The `kernels.product_work` that takes the CPU about as long as launching its kernels would.
_WORTH_A_GPU = 3e8
_FULL_GPU = 2**28  # bytes; with less free, a fit would go in slivers


def resolve_device(name: str, home: torch.device = CPU, work: float | None = None) -> torch.device:
    """Return the device that `name` asks for.

    "auto" leaves data that is on a GPU (`home`) there. If the `work` of a pass is given, it takes
    other data to a GPU only if that is worth it.
    """
    if name == "auto":
        if home.type == "cuda":
            return home
        wanted = work is None or (work >= _WORTH_A_GPU and _gpu_has_room())
        name = "cuda" if wanted and torch.cuda.is_available() else "cpu"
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


def _gpu_has_room() -> bool:
    if is_forked() or not torch.cuda.is_available():
        return False
    try:
        return free_bytes(torch.device("cuda", torch.cuda.current_device())) >= _FULL_GPU
    except RuntimeError:  # CUDA cannot start, on a full card or in a fork of a process that used it
        return False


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
def computing(device: torch.device, work: float) -> Iterator[None]:
    """Set up for a fit whose passes take this much `work`.

    On the CPU that opens the lanes. On a GPU it switches TF32 off, as its three digits cannot show
    where an optimum is.
    """
    if device.type != "cuda":
        with lanes(work):
            yield
        return
    with _callers_precision_kept(), ExitStack() as hold:
        hold.enter_context(_without_tf32())
        token = _HOLD.set(hold)
        try:
            yield
        finally:
            _HOLD.reset(token)


@contextmanager
def rough_products() -> Iterator[None]:
    """Within `computing` on a GPU, switch TF32 on, unless a fit in another thread needs it off."""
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
    """TF32 is on whenever no fit needs it off, so use this within `_callers_precision_kept`."""
    torch.backends.cuda.matmul.allow_tf32 = False  # which sets both of torch's spellings
    try:
        yield
    finally:
        torch.backends.cuda.matmul.allow_tf32 = True


@shared
@contextmanager
def _callers_precision_kept() -> Iterator[None]:
    """torch has an older and a newer setting, and refuses to read either once they disagree."""
    on_gpu, on_cpu = torch.backends.cuda.matmul, torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    older = "highest"
    with suppress(RuntimeError):  # as it is for a caller who uses only the newer one
        older = torch.get_float32_matmul_precision()
    with ExitStack() as undo:
        for backend in (on_gpu, on_cpu):
            undo.callback(_restore_precision, backend, backend.fp32_precision)
        undo.callback(torch.set_float32_matmul_precision, older)
        torch.set_float32_matmul_precision("highest")
        yield


def _restore_precision(backend: Any, precision: str) -> None:
    """A value that was only inherited from torch's global switch must go on following it."""
    backend.fp32_precision = "none"
    if backend.fp32_precision != precision:
        backend.fp32_precision = precision


@contextmanager
def own_modes() -> Iterator[None]:
    """Step out of a caller's inference mode and autocast, and record no gradients."""
    with ExitStack() as modes:
        if torch.is_inference_mode_enabled():
            modes.enter_context(torch.inference_mode(False))
        modes.enter_context(torch.set_grad_enabled(False))
        for kind in ("cpu", "cuda"):
            if torch.is_autocast_enabled(kind):
                modes.enter_context(torch.autocast(kind, enabled=False))
        if is_forked() and (threads := torch.get_num_threads()) > 1:
            modes.callback(torch.set_num_threads, threads)
            torch.set_num_threads(1)
        yield
