"""Reads a checkpoint's weights with no training step, to generate, export or fine-tune."""

import warnings
from pathlib import Path

import jax
import numpy as np

from jaxmp.checkpoint.orbax_io import describe, read, stored_types
from jaxmp.checkpoint.step_folder import array_name, read_notes
from jaxmp.parallel.host_weights import Shapes, Weights
from jaxmp_kernels import join

_UPDATES = "optimizer.count"


def read_weights(where: Path, shapes: Shapes) -> Weights:
    """The fp32 masters in one checkpoint of a run, on the host."""
    read_notes(where)
    stored, homes = stored_types(where), ("params", "optimizer.remainder", "optimizer.master")
    names = {path: [f"{home}.{array_name(path)}" for home in homes] for path in shapes}
    wanted = {
        name: np.broadcast_to(np.zeros((), found.dtype), found.shape)
        for own in (*names.values(), [_UPDATES])
        for name in own
        if (found := stored.get(name)) is not None
    }
    arrays = read(where, wanted)
    if arrays.get(_UPDATES) == 0:
        warnings.warn(
            f"Every step before {where} was skipped, so it holds the initial weights.", stacklevel=2
        )
    weights = {}
    for path, shape in shapes.items():
        value, remainder, master = (arrays.pop(name, None) for name in names[path])
        if value is None or value.shape[1:] != shape[1:] or len(value) < shape[0]:
            raise ValueError(
                f"In {where}, {array_name(path)} is {describe(value)}, but the run's settings "
                f"call for the shape {shape}. Restore the run.json that it was saved with."
            )
        if remainder is not None:
            with jax.set_mesh(None):
                master = np.asarray(join(value, remainder))
        weights[path] = (value if master is None else master)[: shape[0]]
    return weights
