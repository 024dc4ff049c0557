"""Running Lightning without a trace in the caller's process."""

import logging
import os
import signal
import threading
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from lightning.pytorch.utilities import rank_zero_only
from lightning.pytorch.utilities.exceptions import SIGTERMException

from torchlogit.sources.batches import random_state_kept


@contextmanager
def quiet() -> Iterator[None]:
    """No device lines, adverts or tips about data loaders."""
    with warnings.catch_warnings(), ExitStack() as stack:
        warnings.filterwarnings("ignore", module=r"lightning\.")
        for name in ("lightning.pytorch", "lightning.fabric"):
            logger = logging.getLogger(name)
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.WARNING)
        yield


@contextmanager
def contained() -> Iterator[None]:
    """Keep the caller's random state and signal handlers, and let signals end a run as usual."""
    main = threading.current_thread() is threading.main_thread()
    handlers = {each: signal.getsignal(each) for each in (signal.SIGINT, signal.SIGTERM) if main}
    with quiet(), ExitStack() as stack:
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
