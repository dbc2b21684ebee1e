"""Captures a profiler trace of a few steps."""

import contextlib
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Self

import jax

_WARM_UP, _TRACED = 5, 3


class Tracer:
    """A context manager for a run of `steps`. With no `folder` it does nothing."""

    def __init__(self, folder: Path | None, steps: range, say: Callable[[str], None]) -> None:
        self._folder, self._say, self._is_on = folder or Path(), say, False
        if jax.process_count() > 1:  # The files are named by their host alone.
            self._folder /= f"process-{jax.process_index()}"
        self._steps = steps[: _WARM_UP + _TRACED][-_TRACED:] if folder else range(0)
        try:
            if self._steps:  # JAX's profiler cannot be started again once it has failed to write.
                self._folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            self._warn(error)
            self._steps = range(0)
        self.last_step = max(self._steps, default=None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._is_on:
            self.finish()

    @contextlib.contextmanager
    def marking(self, step: int, state: Any) -> Iterator[None]:
        """For the launch of `step`, which follows `state`."""
        if step not in self._steps:
            yield
            return
        if not self._is_on:
            jax.block_until_ready(state)
            options = jax.profiler.ProfileOptions()
            options.python_tracer_level = 0  # It would slow the host down, and fill the trace.
            jax.profiler.start_trace(str(self._folder), profiler_options=options)
            self._is_on = True
        with jax.profiler.StepTraceAnnotation("train", step_num=step):
            yield

    def finish(self) -> None:
        """Call it once `last_step` has ended. A lost trace is not worth the run's unsaved steps."""
        self._is_on = False
        try:
            jax.profiler.stop_trace()
        except (OSError, jax.errors.JaxRuntimeError) as error:
            self._warn(error)
        else:
            self._say(
                f"A trace of steps {self._steps[0]} to {self._steps[-1]} is in {self._folder}"
            )

    def _warn(self, error: Exception) -> None:
        text = f"Could not write the trace to {self._folder}: {error}. The run goes on."
        warnings.warn(text, stacklevel=3)
