"""Fits the defaults of a fine-tuning run to its dataset and its devices.

No one number of steps suits both 20 conversations and 100,000. The size of the dataset is known
only once it is tokenized, long after the flags are parsed, so these defaults are set here.
"""

import dataclasses
import math
from collections.abc import Collection
from fractions import Fraction

from jax.sharding import Mesh

from jaxmp.checkpoint import run_record
from jaxmp.config.schema import TrainConfig
from jaxmp.data.phases import Phases
from jaxmp.mesh import DATA
from jaxmp.trainer.phases import going_on

CLASSIFIER_SETTINGS = frozenset({"steps", "global_batch", "eval_every"})
"""A classifier fits these to its data, whatever its family."""

_EPOCHS, _FEWEST_STEPS = 3, 20
_FEWEST_CLASSIFIER_STEPS = 100  # A new head learns little in fewer.


def with_usable_batch(config: TrainConfig, names: Collection[str], data: int) -> TrainConfig:
    """Gives a run that resumes its batch, or else raises the default to suit `data` ranks."""
    if "global_batch" not in names:
        return config
    unit = max(data * (config.micro_batch or 1), 1)  # `config.check` refuses a size below 1.
    if (stored := run_record.resumed(config.out, config.branch_from)) is None:
        batch = math.ceil(config.global_batch / unit) * unit
    elif (batch := stored.phases[-1].global_batch) % unit:
        micro = f"--micro-batch {config.micro_batch} x " if config.micro_batch else ""
        raise ValueError(
            f"{stored.folder} keeps the --global-batch {batch} that it began with, which does not "
            f"divide by {micro}--mesh.data {data}. Resume it with sizes that do, as on "
            "fewer devices, or use another --out."
        )
    return dataclasses.replace(config, global_batch=batch)


def fitted(
    config: TrainConfig,
    stored: run_record.RunRecord | None,
    names: Collection[str],
    sequences: int,
    mesh: Mesh,
) -> TrainConfig:
    """Fits the settings in `names` to an epoch of so many `sequences`, and applies --epochs."""
    if "global_batch" in names and not (stored or config.ramp_batches):
        config = dataclasses.replace(config, global_batch=_global_batch(config, sequences, mesh))
    epoch = Fraction(sequences, config.global_batch)
    weights = stored.phases[-1].data_weights if stored else [1]  # They do not change the batch.
    steps_for = Phases(
        going_on(stored, config, weights, stored.last_step if stored else 0)
    ).steps_for
    if config.epochs is not None:
        steps = steps_for(Fraction(str(config.epochs)) * sequences)
        config = dataclasses.replace(config, steps=steps)
    elif "steps" in names:
        steps = steps_for(_EPOCHS * sequences)
        if config.task == "classify":
            steps = max(steps, _FEWEST_CLASSIFIER_STEPS)
        else:
            steps = min(max(steps, _FEWEST_STEPS), config.steps)
        config = dataclasses.replace(config, steps=steps)
    if "eval_every" in names:
        config = dataclasses.replace(config, eval_every=max(math.ceil(epoch), _FEWEST_STEPS))
    # On a CPU one long sequence is no slower than several at once, and takes far less memory.
    is_one_stage = config.mesh.pipeline == 1
    if "micro_batch" in names and is_one_stage and mesh.devices.flat[0].platform == "cpu":
        config = dataclasses.replace(config, micro_batch=1)
    return config


def _global_batch(config: TrainConfig, sequences: int, mesh: Mesh) -> int:
    """Halves the batch as long as it holds an epoch twice."""
    batch, unit = config.global_batch, mesh.shape[DATA] * (config.micro_batch or 1)
    while batch >= 2 * sequences and batch % (2 * unit * config.mesh.pipeline) == 0:
        batch //= 2
    return batch
