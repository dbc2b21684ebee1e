"""Decides whether a run has failed at its last step, and keeps its state out of `checkpoints/`."""

import numpy as np

from jaxmp.engine.state import State
from jaxmp.metrics.jsonl import Row
from jaxmp.models.base import Batch
from jaxmp.trainer.divergence import Divergence
from jaxmp.trainer.startup import RunSetup


def find_failure(
    setup: RunSetup, divergence: Divergence, state: State, batch: Batch, row: Row
) -> str | None:
    """Returns why the run has failed, given its last step's batch and metrics, or else None."""
    if "val_loss" not in row and setup.config.policy.compute_dtype == np.float16:
        # Without validation, nothing else would show that the last update left fp16's range.
        row = row | {"val_loss": float(np.sum(setup.step.evaluate(state, batch)[0]))}
    return divergence.failure(row)


def set_aside(setup: RunSetup, divergence: Divergence, state: State) -> str:
    """Saves a failed run's last state where nothing loads it unasked, and says where that is."""
    if not divergence.updates:
        return "Its last state was not saved."
    setup.folder.clear_diverged()
    with setup.checkpoints_in(setup.folder.diverged) as checkpoints:
        setup.save(state, checkpoints)
    where = setup.folder.diverged / str(int(state.step))
    return f"The last state is in {where}, and counts only if you move it into checkpoints/."
