"""Reads a checkpoint's weights with no training step, to generate, export or fine-tune."""

import math
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxmp.checkpoint.orbax_io import describe, read, stored_arrays
from jaxmp.checkpoint.step_folder import array_name, read_notes
from jaxmp.parallel.host_weights import LazyWeights, Shapes, Weights, groups_within, row_chunks
from jaxmp.utils.trees import KeyPath
from jaxmp_kernels import join

_UPDATES = "optimizer.count"
_PREFIXES = ("params", "optimizer.remainder", "optimizer.master")
_GROUP = 2**24  # A group of weights has up to this many elements.


def read_weights(where: Path, shapes: Shapes) -> Weights:
    """Checks a checkpoint's shapes, and returns its weights, in fp32 where it has master weights.

    A weight is read when it is asked for. Small ones are read in groups, since a read is slow.
    """
    read_notes(where)  # This refuses a checkpoint of another program or a newer format.
    stored = stored_arrays(where)
    names = {path: [array_name((prefix, *path)) for prefix in _PREFIXES] for path in shapes}
    for path, shape in shapes.items():
        value = stored.get(names[path][0])
        if value is None or value.shape[1:] != shape[1:] or value.shape[0] < shape[0]:
            raise ValueError(
                f"In {where}, {array_name(path)} is {describe(value)}, but the run's settings "
                f"call for the shape {shape}. Restore the run.json that it was saved with."
            )
    if _UPDATES in stored and _read(where, {_UPDATES: stored[_UPDATES]})[_UPDATES] == 0:
        warnings.warn(
            f"Every step before {where} was skipped, so it holds the initial weights.", stacklevel=2
        )
    groups = groups_within({path: math.prod(shape) for path, shape in shapes.items()}, _GROUP)
    group_of = {path: group for group in groups for path in group}
    held: dict[KeyPath, np.ndarray] = {}

    def read_weight(path: KeyPath) -> np.ndarray:
        if path not in held:
            held.clear()
            needed = {name for member in group_of[path] for name in names[member]}
            arrays = _read(where, {name: stored[name] for name in needed & stored.keys()})
            for member in group_of[path]:
                held[member] = _widest(*(arrays.pop(name, None) for name in names[member]))
        return held[path][: shapes[path][0]]  # This drops the padding rows.

    return LazyWeights(shapes, read_weight)


def _read(where: Path, stored: Mapping[str, Any]) -> dict[str, np.ndarray]:
    # Given NumPy arrays, Orbax loads to the host. These take no memory.
    wanted = {name: np.broadcast_to(np.zeros((), x.dtype), x.shape) for name, x in stored.items()}
    try:
        return read(where, wanted)
    finally:
        if not where.exists():  # Orbax may have taken the lost files for zeros.
            raise ValueError(
                f"{where} was deleted while it was read, as a run does to its older checkpoints. "
                "Try again, or stop that run first."
            )


def _widest(value: Any, remainder: Any, master: np.ndarray | None) -> np.ndarray:
    """Returns a parameter's master weight, or its `value` if it has none."""
    if remainder is not None:
        master = np.empty(value.shape, np.float32)
        with jax.set_mesh(None):
            for rows in row_chunks(value.shape):
                master[rows] = join(value[rows], remainder[rows])
    return value if master is None else master
