"""Fits the defaults of a fine-tuning run to its dataset and its devices.

No one number of steps suits both 20 conversations and 100,000. The size of the dataset is known
only once it is tokenized, long after the flags are parsed, so these defaults are lowered here.
"""

import dataclasses
import math
from collections.abc import Collection

from jax.sharding import Mesh

from jaxmp.checkpoint import run_record
from jaxmp.config.schema import TrainConfig
from jaxmp.mesh import DATA

_EPOCHS, _FEWEST_STEPS = 3, 20


def fitted(config: TrainConfig, names: Collection[str], sequences: int, mesh: Mesh) -> TrainConfig:
    """Lowers the settings in `names`, for an epoch of so many `sequences`."""
    if "global_batch" in names:
        config = dataclasses.replace(config, global_batch=_global_batch(config, sequences, mesh))
    if "steps" in names:
        steps = max(math.ceil(_EPOCHS * sequences / config.global_batch), _FEWEST_STEPS)
        config = dataclasses.replace(config, steps=min(steps, config.steps))
    # On a CPU one long sequence is no slower than several at once, and takes far less memory.
    is_one_stage = config.mesh.pipeline == 1
    if "micro_batch" in names and is_one_stage and mesh.devices.flat[0].platform == "cpu":
        config = dataclasses.replace(config, micro_batch=1)
    return config


def _global_batch(config: TrainConfig, sequences: int, mesh: Mesh) -> int:
    """Returns the batch of the run that resumes, or halves one that holds an epoch twice."""
    stored = run_record.find(config.out) if config.out else None
    if stored and run_record.has_checkpoint(config.out):
        return stored.settings["global_batch"]
    batch, unit = config.global_batch, mesh.shape[DATA] * (config.micro_batch or 1)
    while batch >= 2 * sequences and batch % (2 * unit * config.mesh.pipeline) == 0:
        batch //= 2
    return batch
