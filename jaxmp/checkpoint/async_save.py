"""Saves one checkpoint at a time in the background, and commits it once it is known to be good.

Training waits only while the arrays are copied to the host. The rest happens in a thread of each
process, as a two-phase commit:

1. Orbax writes the arrays to `STEP.draft`. Every process opens its share of them again, lists the
   checksums of its files, and waits at a barrier for the others.
2. Process 0 renames the draft to `STEP`, which is atomic, and only then deletes old checkpoints.

A kill at any moment therefore leaves the previous checkpoint or the new one. Orbax's `Checkpointer`
is not used, because it deletes the old checkpoint before the new one is checked, and holds back one
process's error until the others time out.
"""

import contextlib
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
from jax.sharding import Mesh

from jaxmp.checkpoint import integrity, orbax_io, orbax_layout, shared_folder, spread, step_folder
from jaxmp.parallel.multihost import is_primary
from jaxmp.utils.atomic_io import DRAFT
from jaxmp.utils.ranges import Range

_NO_LIMIT = 20 * 24 * 3600  # Orbax's barriers count milliseconds in 32 bits, so it is 20 days.


class Saver:
    """Saves checkpoints in `folder`. `step` is that of the save in progress, or None."""

    def __init__(self, folder: Path, keep: int | None, timeout: int | None) -> None:
        self._folder, self._keep = folder, keep
        self._timeout = _NO_LIMIT if timeout is None else min(timeout, _NO_LIMIT)
        Range(at_least=1).check("timeout", self._timeout, "timeout, in seconds,")
        if keep is not None:
            Range(at_least=1).check("keep", keep)
        self._pending: Future[None] | None = None
        self.step: int | None = None

    def start(
        self,
        step: int,
        arrays: dict[str, Any],
        mesh: Mesh,
        notes: dict[str, Any],
        spared: Collection[int],
    ) -> None:
        """Returns once `arrays` are on the host. Call `wait` for the previous save first.

        The checkpoints of the steps `spared` stay, however old they are.
        """
        draft = self._folder / f"{step}{DRAFT}"
        with self._explaining_failure(step):
            if is_primary():
                self._folder.mkdir(parents=True, exist_ok=True)
                step_folder.clear_unfinished(self._folder)
            written = spread.across_processes(arrays, mesh)
            if shapes := {n: list(x.shape) for n, x in arrays.items() if x.size < written[n].size}:
                notes = notes | {"format_version": step_folder.PADDED_FORMAT, "shapes": shapes}
            wait = orbax_io.start_writing(draft, written, notes, self._timeout)
        pool, barrier = ThreadPoolExecutor(1, "jaxmp-save"), orbax_io.new_barrier(self._timeout)
        arguments = step, sorted(arrays), spared, wait, barrier
        self._pending = pool.submit(self._verify_and_commit, *arguments)
        self.step = step
        pool.shutdown(wait=False)

    def wait(self) -> None:
        """Waits for the save in progress, and raises its error if it fails."""
        pending, self._pending, self.step = self._pending, None, None
        if pending is not None:
            pending.result()

    def raise_if_failed(self) -> None:
        if self._pending is not None and self._pending.done():
            self.wait()

    def _verify_and_commit(
        self,
        step: int,
        names: list[str],
        spared: Collection[int],
        wait: Callable[[], Any],
        barrier: Callable[[str], None],
    ) -> None:
        checkpoint, draft = self._folder / str(step), self._folder / f"{step}{DRAFT}"
        process = jax.process_index()
        with self._explaining_failure(step):
            wait()
            if not is_primary():
                shared_folder.wait_for(draft)
            if fault := orbax_layout.find_omission(draft, names, process, jax.process_count()):
                raise OSError(f"it was written, but does not open again, because {fault}")
            if is_primary():
                orbax_io.check_names(draft, names)
            integrity.write_checksums(draft, process)
            barrier("checked")
            if is_primary():
                step_folder.commit(draft, checkpoint, self._keep, spared)
            barrier("committed")
            if not is_primary():
                shared_folder.wait_for(checkpoint)

    @contextlib.contextmanager
    def _explaining_failure(self, step: int) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if orbax_io.is_timeout(error):
                cause = f"it took longer than {self._timeout} s"
                fix = "Raise --stall-timeout, or the timeout of Checkpoints, and resume."
            elif isinstance(error, OSError | ValueError):  # TensorStore raises ValueError.
                cause, fix = orbax_io.short_cause(error), "Fix that, and resume."
            else:
                raise
            if is_primary():  # This frees the draft's space on a full disk.
                with contextlib.suppress(OSError):
                    step_folder.clear_unfinished(self._folder)
            earlier = [x for x in step_folder.saved_steps(self._folder) if x < step]
            kept = f"The checkpoint of step {earlier[0]} is kept. " if earlier else ""
            raise OSError(
                f"Could not save step {step} in {self._folder}: {cause}. {kept}{fix}"
            ) from error
