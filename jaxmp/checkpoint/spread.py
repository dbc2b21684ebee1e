"""Gives every process a shard of every array, without which Orbax does not save it.

An unstacked state has arrays that lie on only some of the devices. Each is extended with zeros on
the others, and none of its own buffers is copied:

- A pipeline stage's array gets the other stages as replicas. Orbax writes only the first replica,
  so the mesh is rolled until the stage comes first, and the zeros are never read.
- A matrix that the data ranks do not divide lies on the first few of them. If that leaves out a
  process, it gets rows of zeros on the other ranks, and the checkpoint notes its real shape.
"""

from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding

from jaxmp.engine.pipeline.stacks import assemble
from jaxmp.mesh import DATA, TENSOR
from jaxmp.optim.layout import as_axes


def across_processes(arrays: dict[str, Any], mesh: Mesh) -> dict[str, jax.Array]:
    spread, zeros = dict(arrays), dict[Any, jax.Array]()
    for name, x in arrays.items():
        if x.sharding.mesh.size < mesh.size:
            like = _extended(x, mesh)
            if like not in zeros:
                zeros[like] = assemble([], like)
            spread[name] = assemble([zeros[like], x], like)
    return spread


def _extended(x: Any, mesh: Mesh) -> jax.ShapeDtypeStruct:
    own, spec, shape = x.sharding.mesh, x.sharding.spec, list(x.shape)
    stage = list(mesh.devices[:, 0, 0]).index(own.devices[0, 0, 0])
    devices, spare = np.split(np.roll(mesh.devices, -stage, 0), [own.shape[DATA]], axis=1)
    if len({device.process_index for device in devices.flat}) < jax.process_count():
        dim = next(d for d, entry in enumerate(spec) if DATA in as_axes(entry))
        shape[dim] = shape[dim] // own.shape[DATA] * mesh.shape[DATA]
        devices = _append_ranks(devices, spare, tensor_first=TENSOR in as_axes(spec[dim]))
    sharding = NamedSharding(Mesh(devices, mesh.axis_names, axis_types=mesh.axis_types), spec)
    return jax.ShapeDtypeStruct(tuple(shape), x.dtype, sharding=sharding)


def _append_ranks(devices: np.ndarray, spare: np.ndarray, *, tensor_first: bool) -> np.ndarray:
    """Joins two grids along the data axis, so that the spare devices hold the last rows."""
    if not tensor_first:
        return np.concatenate([devices, spare], 1)
    stages, _, tensor = devices.shape
    in_row_order = [grid.swapaxes(1, 2).reshape(stages, -1) for grid in (devices, spare)]
    return np.concatenate(in_row_order, 1).reshape(stages, tensor, -1).swapaxes(1, 2)
