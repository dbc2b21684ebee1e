"""Makes the (pipeline, data, tensor) mesh, and tells a traced function about its axes."""

import collections
import math
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.sharding import AbstractMesh, AxisType, Mesh

from jaxmp.utils import nearest
from jaxmp.utils.ranges import COUNT

PIPELINE, DATA, TENSOR = "pipeline", "data", "tensor"
AXES = DATA, TENSOR, PIPELINE
"""These are in the order of `make_mesh`'s arguments, not that of the mesh."""
_EXPLICIT = (AxisType.Explicit,) * 3


def make_mesh(
    data: int | None = 1,
    tensor: int = 1,
    pipeline: int = 1,
    *,
    devices: Sequence[jax.Device] | None = None,
    axis_types: AxisType | Sequence[AxisType] = AxisType.Explicit,
) -> Mesh:
    """Returns a mesh with the axes ("pipeline", "data", "tensor"), of these sizes.

    It uses as many of `jax.devices()` as it needs, or exactly `devices`. With `data=None` the data
    axis takes all the devices that the other two leave. A tensor-parallel group never spans hosts.

    `axis_types` is one type for all axes, or one for each in the order above. `make_train_step`
    needs Explicit axes. `AxisType.Auto` suits a model that does not annotate its shardings.
    """
    types = tuple(axis_types) if isinstance(axis_types, tuple | list) else (axis_types,) * 3
    if len(types) != 3 or not all(kind in (AxisType.Explicit, AxisType.Auto) for kind in types):
        raise ValueError(
            f"axis_types is {axis_types!r}. Use jax.sharding.AxisType.Explicit or AxisType.Auto, "
            "or a tuple of three, for the pipeline, data and tensor axes."
        )
    sizes = {DATA: 1 if data is None else data, TENSOR: tensor, PIPELINE: pipeline}
    for axis, size in sizes.items():
        COUNT.check(f"mesh.{axis}", size, f"The mesh's {axis} size")
    available = sorted(jax.devices(), key=_host) if devices is None else list(devices)
    count, replica = len(available), tensor * pipeline
    if data is None:
        if count % replica:
            raise ValueError(
                f"{count} devices do not divide by tensor {tensor} x pipeline {pipeline} = "
                f"{replica}. Use {nearest.multiples(count, replica)} devices, or sizes whose "
                f"product is {nearest.divisors(replica, count)}. {_cpu_advice(replica)}"
            )
        data = count // replica
    needed = data * replica
    # Every process of a job must have devices in the mesh.
    if needed > count or (needed < count and (devices is not None or jax.process_count() > 1)):
        fits = f"data {count // replica}"
        if count % replica:
            fits = f"a tensor x pipeline of {nearest.divisors(replica, count)}"
        raise ValueError(
            f"A mesh of data {data} x tensor {tensor} x pipeline {pipeline} needs {needed} "
            f"devices, but there are {count}. Use {fits}. {_cpu_advice(needed)}"
        )
    grid = np.array(available[:needed]).reshape(pipeline, data, tensor)
    if any(len(set(map(_host, group))) > 1 for group in grid.reshape(-1, tensor)):
        on_hosts = sorted(collections.Counter(map(_host, grid.flat)).values())
        raise ValueError(
            f"A tensor axis of {tensor} would span hosts, which have {on_hosts} devices. It needs "
            f"a host's fast links: use a tensor size of "
            f"{nearest.divisors(tensor, math.gcd(*on_hosts)) or 1}, with each host's devices "
            "in a row."
        )
    return Mesh(grid, (PIPELINE, DATA, TENSOR), types)


def abstract_mesh(data: int = 1, tensor: int = 1, pipeline: int = 1) -> AbstractMesh:
    """Returns a mesh like `make_mesh`'s with no devices, for tracing programs only."""
    return AbstractMesh((pipeline, data, tensor), (PIPELINE, DATA, TENSOR), _EXPLICIT)


def tracing_on(mesh: Mesh | AbstractMesh) -> AbstractContextManager[Any]:
    """Returns `jax.set_mesh(mesh)`, or its counterpart for a mesh with no devices."""
    return jax.set_mesh(mesh) if isinstance(mesh, Mesh) else jax.sharding.use_abstract_mesh(mesh)


def _host(device: jax.Device) -> int:
    """Returns the device's partition, which all GPUs of a machine or an NVLink domain share."""
    return getattr(device, "partition_index", 0)


def _cpu_advice(devices: int) -> str:
    return (
        f"To try it on a CPU, use --cpu-devices {devices}, or JAX_NUM_CPU_DEVICES={devices}. "
        "`jaxmp plan` estimates a run with no devices."
    )


def manual_size(axis: str) -> int:
    """Returns the size of `axis` inside a `shard_map` over it, and 1 anywhere else."""
    mesh = jax.sharding.get_abstract_mesh()
    return mesh.shape[axis] if axis in mesh.manual_axes else 1


def manual_index(axis: str) -> jax.Array | int:
    """Returns this device's index on `axis` inside a `shard_map` over it, and 0 anywhere else."""
    return lax.axis_index(axis) if manual_size(axis) > 1 else 0


def varying_axes(x: jax.Array) -> frozenset[str]:
    """Returns the manual axes over which `x` varies. There are none under `check_vma=False`."""
    return jax.typeof(x).mat.varying


def tracks_variance() -> bool:
    """Returns whether the caller is inside a `shard_map` that has `check_vma=True`."""
    axes = jax.sharding.get_abstract_mesh().manual_axes
    return bool(axes) and bool(varying_axes(lax.axis_index(axes)))


def mark_varying(x: jax.Array, axes: Iterable[str]) -> jax.Array:
    """Marks `x` as varying over `axes`. The backward pass sums its gradient over them here."""
    missing = tuple(sorted(set(axes) - varying_axes(x)))
    return lax.pcast(x, missing, to="varying") if missing and tracks_variance() else x
