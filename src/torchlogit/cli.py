"""The command line: results on standard output, everything else on standard error."""

import gc
import io
import os
import signal
import sys
import warnings
from collections.abc import Sequence
from typing import Any, NoReturn

from torchlogit.errors import TorchlogitError, TorchlogitWarning, printable
from torchlogit.tools.cli import arguments


def run() -> NoReturn:
    """The entry point, for a process that is ours alone."""
    # Importing torch makes a million objects. Searching them for garbage, then and at exit,
    # would take a third of a short command's time.
    gc.set_threshold(200_000)
    if isinstance(sys.stdout, io.TextIOWrapper):  # a label need not fit the terminal's encoding
        sys.stdout.reconfigure(errors="backslashreplace")
    status = main()
    gc.freeze()
    sys.exit(status)


def main(argv: Sequence[str] | None = None) -> int:
    notes: list[Warning] = []
    show_other = warnings.showwarning

    def show(message: Warning, category: type[Warning], *rest: Any) -> None:
        if not issubclass(category, TorchlogitWarning):
            show_other(message, category, *rest)
        elif str(message) not in map(str, notes):
            notes.append(message)
            _say("note", message)

    previous = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("always", TorchlogitWarning)
            warnings.showwarning = show  # type: ignore[assignment]
            parsed = arguments.parse(sys.argv[1:] if argv is None else list(argv))
            from torchlogit.tools.cli import commands  # only now, so that --help loads no torch

            getattr(commands, parsed.command)(parsed, notes)
            sys.stdout.flush()
    except TorchlogitError as error:
        _say("error", error)
        return 2
    except KeyboardInterrupt:
        _say("stopped", "interrupted")
        return 128 + signal.SIGINT
    except OSError as error:  # of standard output: a closed pipe or a full disk
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or exiting would retry
        if isinstance(error, BrokenPipeError):
            return 141
        _say("error", error)
        return 2
    finally:
        signal.signal(signal.SIGTERM, previous)
    return 0


def _say(kind: str, message: object) -> None:
    print(f"torchlogit: {kind}: {printable(message, 5000)}", file=sys.stderr)
