"""Captures a profiler trace of a few steps."""

import contextlib
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax

_WARM_UP_STEPS, _TRACED_STEPS = 5, 3


class Profiler(contextlib.AbstractContextManager["Profiler"]):
    """Profiles a few of `steps` into `folder`, or does nothing if `folder` is None."""

    def __init__(self, folder: Path | None, steps: range, say: Callable[[str], None]) -> None:
        self._folder, self._say, self._is_on = folder or Path(), say, False
        if jax.process_count() > 1:  # JAX names the files by host, so processes would collide.
            self._folder /= f"process-{jax.process_index()}"
        self._steps = (
            steps[: _WARM_UP_STEPS + _TRACED_STEPS][-_TRACED_STEPS:] if folder else range(0)
        )
        try:
            if self._steps:  # JAX's profiler cannot be started again once it has failed to write.
                self._folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            self._warn(error)
            self._steps = range(0)
        self.last_step = max(self._steps, default=None)

    def __exit__(self, *_: object) -> None:
        if self._is_on:
            self.finish()

    @contextlib.contextmanager
    def annotate(self, step: int, state: Any) -> Iterator[None]:
        """Wraps the dispatch of `step`. The trace starts once the input `state` is ready."""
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
        """Writes the trace once `last_step` has ended. A failure warns, and the run goes on."""
        self._is_on = False
        try:
            jax.profiler.stop_trace()
        except (OSError, jax.errors.JaxRuntimeError) as error:
            self._warn(error)
        else:
            self._say(f"A trace of steps {self._steps[0]} to {self.last_step} is in {self._folder}")

    def _warn(self, error: Exception) -> None:
        text = f"Could not write the trace to {self._folder}: {error}. The run goes on."
        warnings.warn(text, stacklevel=3)
