"""Says when a run has to stop if it is to be saved, and have exited, before its time limit."""

import math
import time
from pathlib import Path

import jax

from jaxmp.checkpoint import step_folder
from jaxmp.engine.state import State

_EXIT_SECONDS = 10  # Python takes these to start and to end.
# Until a save has been timed, each of up to 8 processes is assumed to write 200 MB a second.
_BYTES_A_SECOND, _MOST_WRITERS = 200e6, 8


class TimeLimit:
    """Watches the steps that follow `state`, and the saves in `folder`, by `time.monotonic`."""

    def __init__(self, deadline: float, state: State, folder: Path) -> None:
        size = sum(x.nbytes for x in jax.tree.leaves((state.params, state.optimizer)))
        self._guessed_save = size / _BYTES_A_SECOND / min(jax.process_count(), _MOST_WRITERS)
        self._deadline, self._folder, self._last = deadline, folder, time.monotonic()
        self._previous_step = self._longest_step = self._longest_save = 0.0
        self._saving: tuple[int, float] | None = None

    def time_save(self, step: int) -> None:
        """Starts to time the save of `step`, unless an earlier one is still being written."""
        self._saving = self._saving or (step, time.monotonic())

    def is_near(self) -> bool:
        """Returns whether to stop after this step. Call it once in each."""
        if self._deadline == math.inf:  # A run without a limit need not list its checkpoints.
            return False
        now = time.monotonic()
        step, self._last = now - self._last, now
        usual, self._previous_step = min(step, self._previous_step), step
        self._longest_step = max(self._longest_step, step)
        saving = now - self._saving[1] if self._saving else 0
        if self._saving and (step_folder.newest_step(self._folder) or 0) >= self._saving[0]:
            self._longest_save, self._saving = max(self._longest_save, saving), None
        # The next step may validate or compile, as the longest did, and the processes take one more
        # to agree. The last save may have to wait for the one before.
        save = max(self._longest_save or self._guessed_save, saving)
        return now + self._longest_step + usual + 2 * save + _EXIT_SECONDS > self._deadline
