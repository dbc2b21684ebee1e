"""Processes that compile side by side, and then have the GPU to themselves, one after another.

A process calls `wait_for_turn` once it has compiled. While it has its turn the others are
suspended, so that none of them takes the CPU or the GPU from what it times.
"""

import concurrent.futures
import contextlib
import json
import os
import signal
import subprocess
import sys
import threading
import time

READY, _VARIABLE = "Ready for a turn.", "BENCHMARK_TAKES_TURNS"
_UNTIMED, _TIMED = "The others may go on.", "The others must wait."
TAKES_TURNS = {_VARIABLE: "1", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}


def wait_for_turn(*, timed=True):
    """Call it after compiling. It returns at once in a process on its own.

    Without `timed`, the other processes go on compiling until this one calls `start_timing`.
    """
    if _VARIABLE in os.environ:
        print(READY, flush=True)
        input()
        if not timed:
            print(_UNTIMED, flush=True)


def start_timing():
    """Has the others suspended. That takes some milliseconds, so a warm-up should follow."""
    if _VARIABLE in os.environ:
        print(_TIMED, flush=True)


def finish(result):
    """Prints `result` and exits at once, since the others would wait for an orderly shutdown."""
    print(json.dumps(result), flush=True)
    os._exit(0)


def _signal(process, number):
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, number)


def _kill_later(name, process, seconds):
    def kill():
        print(f"{name} took more than {seconds} s.", file=sys.stderr, flush=True)
        _signal(process, signal.SIGKILL)

    timer = threading.Timer(seconds, kill)
    timer.daemon = True
    timer.start()
    return timer


class _Group:
    """Runs each script in a process group, which also holds the workers that it compiles with."""

    def __init__(self, limits):
        self._limits, self._running = limits, set()
        self._timed, self._is_closed = None, False
        self._changing, self._turn = threading.RLock(), threading.Lock()

    def run(self, name, command, environment):
        """Returns the JSON on the script's last line, or None if the script fails."""
        times, last = [time.perf_counter()], "null"
        with contextlib.ExitStack() as turn, self._process(command, environment) as process:
            limit = _kill_later(name, process, self._limits[0])
            for line in process.stdout:
                if (last := line.strip()) == READY:
                    limit.cancel()
                    times.append(time.perf_counter())
                    turn.enter_context(self._turn)
                    times.append(time.perf_counter())
                    limit = _kill_later(name, process, self._limits[1])
                    self._suspend_all_but(process)
                    with contextlib.suppress(BrokenPipeError):
                        os.write(process.stdin.fileno(), b"\n")
                elif last in (_UNTIMED, _TIMED):
                    self._suspend_all_but(process if last == _TIMED else None)
            process.wait()
            limit.cancel()
        if len(times) == 3:
            prepared, turn_s = times[1] - times[0], time.perf_counter() - times[2]
            print(f"{name}: ready after {prepared:.0f} s, and a turn of {turn_s:.1f} s", flush=True)
        return None if process.returncode else json.loads(last)

    def close(self):
        with self._changing:
            self._is_closed = True
            for process in self._running:
                _signal(process, signal.SIGKILL)

    @contextlib.contextmanager
    def _process(self, command, environment):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        words = [sys.executable, *map(str, command)]
        with self._changing:
            if self._is_closed:
                raise concurrent.futures.CancelledError
            process = subprocess.Popen(words, env=environment, process_group=0, **pipes)
            self._running.add(process)
            self._suspend_all_but(self._timed)
        with process:
            try:
                yield process
            finally:
                with self._changing:
                    _signal(process, signal.SIGKILL)
                    self._running.remove(process)
                    if self._timed is process:
                        self._suspend_all_but(None)

    def _suspend_all_but(self, timed):
        """Suspends every process but `timed`, or resumes all if it is None."""
        with self._changing:
            self._timed = timed
            for process in self._running:
                _signal(process, signal.SIGCONT if timed in (None, process) else signal.SIGSTOP)


def in_turns(commands, *, at_once=None, limits=(1800, 1800), variables=()):
    """Yields each name as its script ends, with the JSON on the last line that the script prints.

    The scripts start in their order, `at_once` at a time. `limits` has the seconds that each may
    take to get ready, and those for its turn. One that fails does not stop the others. `variables`
    are added to the scripts' environment.
    """
    group, failed = _Group(limits), []
    environment = os.environ | TAKES_TURNS | dict(variables)
    with (
        concurrent.futures.ThreadPoolExecutor(at_once or len(commands) or 1) as pool,
        contextlib.closing(group),
    ):
        jobs = {pool.submit(group.run, *item, environment): item[0] for item in commands.items()}
        for job in concurrent.futures.as_completed(jobs):
            if (result := job.result()) is None:
                failed.append(jobs[job])
            else:
                yield jobs[job], result
    if failed:
        raise SystemExit(f"These failed, with the errors above: {'; '.join(failed)}.")
