"""The command line: `solver solve FILE` and `solver info`."""

from __future__ import annotations

import gc
import signal
import sys
import threading
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from solver._build_info import describe

from ._arguments import parse
from ._solve import solve

__all__ = ["main"]


def _say(message: object) -> None:
    print("solver:", *str(message).splitlines(), file=sys.stderr)


@contextmanager
def _as_a_program() -> Iterator[None]:
    """Warnings become single lines, and being terminated cleans up as Ctrl-C does."""

    def show(message: Any, *args: Any, **kwargs: Any) -> None:
        _say(f"warning: {message}")

    in_charge = threading.current_thread() is threading.main_thread()
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler) if in_charge else None
    gc.freeze()  # Otherwise the collector may walk all that torch imported, which takes longer than many a solve.
    try:
        with warnings.catch_warnings():
            warnings.showwarning = show
            yield
    finally:
        gc.unfreeze()
        if previous is not None:
            signal.signal(signal.SIGTERM, previous)


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs a command. The status is 0 on success, 1 on failure, 2 for bad arguments and 130 if interrupted."""
    options = parse(arguments)
    try:
        with _as_a_program():
            if options.command == "info":
                print(describe())
            else:
                solve(options)
    except KeyboardInterrupt:
        _say("interrupted")
        return 130
    except OSError as error:
        _say(f"{error.filename}: {error.strerror}" if error.filename else error)
    except MemoryError as error:
        _say(f"out of memory. {error}")
    except (ValueError, RuntimeError, ImportError) as error:
        _say(error)
    else:
        return 0
    return 1
