"""Keeps a Ctrl-C from being lost before the trainer installs its own signal handler."""

import contextlib
import signal
import sys
import threading
from collections.abc import Iterator


@contextlib.contextmanager
def held_back() -> Iterator[None]:
    """Delays Ctrl-C over an import, which an extension module would turn into an ImportError."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


@contextlib.contextmanager
def repeated_if_dropped() -> Iterator[None]:
    """Resends a Ctrl-C that lands in JAX's garbage-collection callback, where Python drops it."""
    before = sys.unraisablehook

    def hook(dropped: "sys.UnraisableHookArgs") -> None:
        if dropped.exc_type is not KeyboardInterrupt:
            return before(dropped)
        threading.Timer(0.01, signal.raise_signal, [signal.SIGINT]).start()

    sys.unraisablehook = hook
    try:
        yield
    finally:
        sys.unraisablehook = before
