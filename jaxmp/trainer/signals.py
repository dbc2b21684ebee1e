"""Turns Ctrl-C or a scheduler's signal into a stop after a step on which all processes agree.

A signal may reach only one process, or reach each during another step. But all must stop after the
same step, or the others would hang in its collectives. So a handler only records the signal. After
each step, every process contributes its signal's number, or 0, to an all-reduce of the maximum. The
result is read one step later, when it is long complete, so the devices never wait for the vote.
"""

import contextlib
import functools
import os
import signal
import threading
import time
from typing import Any, Self

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

_SIGNALS = (
    *(signal.SIGINT, signal.SIGTERM, signal.SIGHUP),
    # Schedulers send these as a warning before a time limit. By default each kills the process.
    *(signal.SIGUSR1, signal.SIGUSR2, signal.SIGXCPU),
)
TIME_LIMIT = signal.SIGALRM  # This stands for --time-limit in the vote. No handler takes it.
_ECHO_SECONDS = 1.0  # A launcher may pass on a Ctrl-C that the terminal has sent already.


class Stopped(Exception):
    """A signal or the time limit has stopped the run. Every process has saved, and may exit."""

    def __init__(self, cause: signal.Signals, step: int) -> None:
        name = {signal.SIGINT: "Ctrl-C", TIME_LIMIT: "--time-limit"}.get(cause, cause.name)
        super().__init__(f"stopped by {name}. Step {step} is saved, and the same command resumes.")
        self.exit_status = 124 if cause == TIME_LIMIT else 128 + cause  # `timeout` has 124 too.


class StopRequest:
    """Within this context a signal is only recorded, but a second Ctrl-C kills the process."""

    def __init__(self, mesh: Mesh) -> None:
        self._received, self._since = 0, 0.0
        self._ballots = NamedSharding(mesh, P(mesh.axis_names))
        self._tally = jax.jit(jax.numpy.max, out_shardings=NamedSharding(mesh, P()))
        self._ballot = functools.cache(self._make_ballot)
        self._vote: Any = 0
        self.cause: signal.Signals | None = None

    def __enter__(self) -> Self:
        # Python lets only the main thread handle signals.
        caught = set(_SIGNALS) if threading.current_thread() is threading.main_thread() else set()
        if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:  # The run was started with nohup.
            caught.discard(signal.SIGHUP)
        self._handlers = {number: signal.signal(number, self._record) for number in caught}
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._handlers.items():
            signal.signal(number, handler)

    def is_agreed(self, *, is_late: bool = False) -> bool:
        """Returns whether to stop after this step. Every process must call it once per step."""
        agreed = own = self._received or TIME_LIMIT * is_late
        if jax.process_count() > 1:
            agreed, self._vote = int(self._vote), self._tally(self._ballot(own))
        self.cause = signal.Signals(agreed) if agreed else None
        return self.cause is not None

    def _make_ballot(self, number: int) -> jax.Array:
        shape = (self._ballots.mesh.size,)
        return jax.make_array_from_callback(shape, self._ballots, lambda _: np.full(1, number, "i"))

    def _record(self, number: int, _: object) -> None:
        if not self._received:
            self._received, self._since = number, time.monotonic()
            with contextlib.suppress(OSError):  # The signal may have interrupted a `print`.
                os.write(2, b"\njaxmp: saving, then stopping. Ctrl-C now stops without saving.\n")
        elif number == signal.SIGINT and time.monotonic() - self._since > _ECHO_SECONDS:
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)
