"""Reads a checkpoint's weights with no training step, to generate, export or fine-tune."""

import warnings
from pathlib import Path

import jax
import numpy as np

from jaxmp.checkpoint.orbax_io import describe, read, stored_arrays
from jaxmp.checkpoint.step_folder import array_name, read_notes
from jaxmp.parallel.host_weights import Shapes, Weights
from jaxmp_kernels import join

_UPDATES = "optimizer.count"
_PREFIXES = ("params", "optimizer.remainder", "optimizer.master")


def read_weights(where: Path, shapes: Shapes) -> Weights:
    """Returns a checkpoint's weights on the host, in fp32 where it has master weights."""
    read_notes(where)  # This refuses a checkpoint of another program or a newer format.
    names = {path: [array_name((prefix, *path)) for prefix in _PREFIXES] for path in shapes}
    needed = {_UPDATES}.union(*names.values())
    # Given NumPy arrays, Orbax loads to the host. These take no memory.
    wanted = {
        name: np.broadcast_to(np.zeros((), x.dtype), x.shape)
        for name, x in stored_arrays(where).items()
        if name in needed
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
        weights[path] = (value if master is None else master)[: shape[0]]  # Drops padding rows.
    return weights
