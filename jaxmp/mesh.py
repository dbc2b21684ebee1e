"""The (pipeline, data, tensor) mesh, and what a traced function can ask about its axes."""

from collections.abc import Iterable, Sequence

import jax
from jax import lax
from jax.sharding import AxisType, Mesh

PIPELINE, DATA, TENSOR = "pipeline", "data", "tensor"


def make_mesh(
    data: int | None = 1,
    tensor: int = 1,
    pipeline: int = 1,
    *,
    devices: Sequence[jax.Device] | None = None,
) -> Mesh:
    """A mesh with the Explicit axes ("pipeline", "data", "tensor"), of these sizes.

    It takes the first devices that it needs, or exactly `devices`. With `data=None` the data axis
    takes all that the other two leave.
    """
    sizes = {DATA: 1 if data is None else data, TENSOR: tensor, PIPELINE: pipeline}
    for axis, size in sizes.items():
        if not isinstance(size, int) or size < 1:
            raise ValueError(f"The mesh's {axis} size must be a whole number from 1, not {size!r}.")
    available = list(jax.devices() if devices is None else devices)
    replica = tensor * pipeline
    if data is None:
        if len(available) % replica:
            raise ValueError(
                f"{len(available)} devices do not divide by tensor {tensor} x pipeline {pipeline} "
                f"= {replica}. Use a multiple of {replica} devices, or change those sizes."
            )
        data = len(available) // replica
    needed = data * replica
    if needed > len(available) or (devices is not None and needed != len(available)):
        raise ValueError(
            f"A mesh of data {data} x tensor {tensor} x pipeline {pipeline} needs {needed} "
            f"devices, but there are {len(available)}. Change the sizes or, to try it on a CPU, "
            f"make virtual devices: --cpu-devices {needed}, or JAX_NUM_CPU_DEVICES={needed}."
        )
    return jax.make_mesh(
        (pipeline, data, tensor),
        (PIPELINE, DATA, TENSOR),
        axis_types=(AxisType.Explicit,) * 3,
        devices=available[:needed],
    )


def manual_size(axis: str) -> int:
    """The size of `axis` inside a `shard_map` over it, and 1 anywhere else."""
    mesh = jax.sharding.get_abstract_mesh()
    return mesh.shape[axis] if axis in mesh.manual_axes else 1


def manual_index(axis: str) -> jax.Array | int:
    """This device's place on `axis` inside a `shard_map` over it, and 0 anywhere else."""
    return lax.axis_index(axis) if manual_size(axis) > 1 else 0


def varying_axes(x: jax.Array) -> frozenset[str]:
    """The manual axes over which `x` differs. Always empty under `check_vma=False`."""
    return jax.typeof(x).mat.varying


def tracks_variance() -> bool:
    """Whether we are inside a `shard_map` that has `check_vma=True`."""
    axes = jax.sharding.get_abstract_mesh().manual_axes
    return bool(axes) and bool(varying_axes(lax.axis_index(axes)))


def mark_varying(x: jax.Array, axes: Iterable[str]) -> jax.Array:
    """Types `x` as differing over `axes`, so that autodiff sums its gradient here, not later."""
    missing = tuple(sorted(set(axes) - varying_axes(x)))
    return lax.pcast(x, missing, to="varying") if missing and tracks_variance() else x
