"""Writes one checkpoint at a time in the background, and deletes old ones only after that.

A checkpoint is written under a draft's name. Every process then opens its share of the arrays
again, and lists the checksums of its own files. Only when all have done so does the first process
give the draft its step's name, from which moment it counts.
"""

import contextlib
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
from jax.sharding import Mesh

from jaxmp.checkpoint import integrity, orbax_io, shared_folder, step_folder
from jaxmp.parallel.multihost import is_primary

_NO_LIMIT = 20 * 24 * 3600
"""In seconds. Orbax needs a number, and its barriers count milliseconds in 32 bits."""


class Saver:
    """This stands in for Orbax's `Checkpointer`, which deletes the old checkpoint before the new
    one is checked, and holds back one process's error until the others time out.
    """

    def __init__(self, folder: Path, keep: int | None, timeout: int | None) -> None:
        self._folder, self._keep = folder, keep
        self._timeout = min(timeout or _NO_LIMIT, _NO_LIMIT)
        self._pending: Future[None] | None = None
        self.step: int | None = None
        """The step of the save that has not been waited for."""

    def start(self, step: int, arrays: dict[str, Any], mesh: Mesh, notes: dict[str, Any]) -> None:
        """Returns once `arrays` are on the host. The save before it must have been waited for."""
        draft = step_folder.draft_of(self._folder / str(step))
        with self._explaining(step):
            if is_primary():
                self._folder.mkdir(parents=True, exist_ok=True)
                step_folder.clear_unfinished(self._folder)
            wait = orbax_io.start_writing(draft, arrays, mesh, notes, self._timeout)
        pool, barrier = ThreadPoolExecutor(1, "jaxmp-save"), orbax_io.new_barrier(self._timeout)
        self._pending = pool.submit(self._finish, step, sorted(arrays), wait, barrier)
        self.step = step
        pool.shutdown(wait=False)

    def wait(self) -> None:
        pending, self._pending, self.step = self._pending, None, None
        if pending is not None:
            pending.result()

    def raise_if_failed(self) -> None:
        if self._pending is not None and self._pending.done():
            self.wait()

    def _finish(
        self,
        step: int,
        names: list[str],
        wait: Callable[[], object],
        barrier: Callable[[str], None],
    ) -> None:
        checkpoint = self._folder / str(step)
        draft, process = step_folder.draft_of(checkpoint), jax.process_index()
        with self._explaining(step):
            wait()
            if not is_primary():
                shared_folder.wait_for(draft)
            if fault := integrity.find_omission(draft, names, process, jax.process_count()):
                raise OSError(f"it was written, but does not open again, because {fault}")
            if is_primary():
                orbax_io.check_names(draft, names)
            integrity.write_checksums(draft, process)
            barrier("checked")
            if is_primary():
                step_folder.commit(draft, checkpoint, self._keep)
            barrier("committed")
            if not is_primary():
                shared_folder.wait_for(checkpoint)

    @contextlib.contextmanager
    def _explaining(self, step: int) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if orbax_io.is_timeout(error):
                cause = f"it took longer than {self._timeout} s"
                fix = "Raise --stall-timeout, or the timeout of Checkpoints, and resume."
            elif isinstance(error, OSError | ValueError):  # TensorStore raises the second.
                cause, fix = orbax_io.short_cause(error), "Mend that, and resume."
            else:
                raise
            if is_primary():  # A full disk gets its space back.
                with contextlib.suppress(OSError):
                    step_folder.clear_unfinished(self._folder)
            earlier = [x for x in step_folder.saved_steps(self._folder) if x < step]
            kept = f"The checkpoint of step {earlier[0]} is kept. " if earlier else ""
            raise OSError(
                f"Could not save step {step} in {self._folder}: {cause}. {kept}{fix}"
            ) from error
