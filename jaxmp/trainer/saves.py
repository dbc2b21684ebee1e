"""Decides at which steps a run saves, and which of its older checkpoints stay."""

from jaxmp.checkpoint.manager import Checkpoints
from jaxmp.engine.state import State
from jaxmp.metrics import jsonl
from jaxmp.trainer.best_step import BestStep
from jaxmp.trainer.startup import RunSetup


class Saves:
    """Follows the steps of a run. All processes make one, and call it, together.

    A save that is due waits for a sound step, so that a diverged run keeps its good checkpoints.
    """

    def __init__(self, setup: RunSetup, checkpoints: Checkpoints) -> None:
        self._setup, self._checkpoints = setup, checkpoints
        self._best = BestStep(setup.folder.path) if setup.config.keep_best else None
        self._is_due = self._is_for_good = False

    def is_due(self, step: int) -> bool:
        """Returns whether `step` should be saved. Call it once for each step."""
        config = self._setup.config
        self._is_for_good |= config.keep_every is not None and step % config.keep_every == 0
        self._is_due |= self._is_for_good or step % config.checkpoint_every == 0
        return self._is_due

    def wants(self, row: jsonl.Row) -> bool:
        """Returns whether to save a step that has these metrics, as it is due or the best."""
        self._is_due |= self._best is not None and self._best.is_beaten_by(row)
        return self._is_due and jsonl.may_checkpoint(row)

    def save(self, state: State, step: int) -> None:
        if self._is_for_good:
            self._setup.folder.keep_for_good(step)
        self._setup.save(state, self._checkpoints, self._best.steps if self._best else ())
        self._is_due = self._is_for_good = False
