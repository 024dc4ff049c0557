"""Running Lightning without a trace in the caller's process."""

import logging
import os
import signal
import threading
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from lightning.pytorch.utilities import rank_zero_only
from lightning.pytorch.utilities.exceptions import SIGTERMException

from torchlogit.data.sources.batches import random_state_kept
from torchlogit.runtime.process import ignoring, shared

_CUBLAS_WORKSPACE = "CUBLAS_WORKSPACE_CONFIG"


@shared
@contextmanager
def quiet() -> Iterator[None]:
    """No device lines, adverts or tips about data loaders."""
    # Lightning uses `catch_warnings`, which in two threads at once would leave its filters behind.
    with warnings.catch_warnings(), ignoring(module=r"lightning\."), ExitStack() as stack:
        for name in ("lightning.pytorch", "lightning.fabric"):
            logger = logging.getLogger(name)
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.WARNING)
        yield


@contextmanager
def contained() -> Iterator[None]:
    """Keep the caller's random state, settings and handlers, and let signals end a run as usual."""
    main = threading.current_thread() is threading.main_thread()
    handlers = {each: signal.getsignal(each) for each in (signal.SIGINT, signal.SIGTERM) if main}
    with quiet(), _determinism_kept(), ExitStack() as stack:
        if "PL_GLOBAL_SEED" in os.environ:  # every Trainer would seed the process again
            stack.enter_context(random_state_kept())
        # Every Trainer also overwrites this process-wide rank, which a distributed host relies on.
        stack.callback(setattr, rank_zero_only, "rank", vars(rank_zero_only)["rank"])
        try:
            yield
        except SIGTERMException:  # which would exit with status 0
            raise SystemExit(128 + signal.SIGTERM) from None
        except SystemExit as exit:  # what Lightning makes of Ctrl-C
            if isinstance(exit.__context__, KeyboardInterrupt):
                raise exit.__context__ from None
            raise
        finally:
            for each, handler in handlers.items():
                if handler is not None:
                    signal.signal(each, handler)


@shared
@contextmanager
def _determinism_kept() -> Iterator[None]:
    """A Trainer's `deterministic` and `benchmark` are process-wide, and it never undoes them."""
    deterministic = torch.are_deterministic_algorithms_enabled()
    warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
    benchmark = torch.backends.cudnn.benchmark
    workspace = os.environ.get(_CUBLAS_WORKSPACE)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(deterministic, warn_only=warn_only)
        torch.backends.cudnn.benchmark = benchmark
        if workspace is None:
            os.environ.pop(_CUBLAS_WORKSPACE, None)
        else:
            os.environ[_CUBLAS_WORKSPACE] = workspace
