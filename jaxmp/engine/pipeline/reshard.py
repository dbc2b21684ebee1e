"""Turns the stored stacks into the logical tree on the whole mesh, and back, under `jit`.

An arbitrary Optax transformation may take a layer's norm or match its name, so it must not see
stacks. Gathering them would put every block on every rank. Instead, an all-to-all turns a stack,
where each rank has all of one member, into its members, each sharded over all the ranks.
"""

import functools
import warnings
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from jaxmp.engine.pipeline.stacks import Stacks
from jaxmp.mesh import DATA, PIPELINE, TENSOR
from jaxmp.optim.layout import LARGE, as_axes, restrict
from jaxmp.utils import trees
from jaxmp.utils.trees import PyTree


def to_logical(stacks: Stacks, stored: PyTree, *, replicate: bool = False) -> PyTree:
    """Returns the logical tree, sharded over the pipeline axis where a dimension allows it."""
    leaves = trees.by_path(stored)
    for stack, paths in stacks.members.items():
        x, scalars = leaves.pop(stack), stacks.holds_scalars(stack)
        dim = None if replicate or scalars else _pipeline_dim(stacks, x)
        spec = [] if scalars else list(restrict(_spec(x), (DATA, TENSOR)))
        if dim is not None:
            spec[dim] = (*as_axes(spec[dim]), PIPELINE)
        exchange = functools.partial(_to_members, dim=dim, scalars=scalars)
        members = jax.shard_map(exchange, out_specs=P(*spec), check_vma=False)(x)
        leaves |= {path: member for path, member in zip(paths, members, strict=True) if path}
    return trees.rebuild(stacks.logical, leaves)


def to_stored(stacks: Stacks, logical: PyTree, specs: PyTree) -> PyTree:
    """Undoes `to_logical`, for a stored tree that had these `specs`."""
    leaves, stored_specs = trees.by_path(logical), trees.by_path(specs)
    for stack, paths in stacks.members.items():
        like = leaves[next(filter(None, paths))]
        dim = next((d for d, entry in enumerate(_spec(like)) if PIPELINE in as_axes(entry)), None)
        exchange = functools.partial(_to_stack, dim=dim)
        spec = stored_specs[stack]
        members = [leaves[path] if path else jnp.zeros_like(like) for path in paths]
        leaves[stack] = jax.shard_map(exchange, out_specs=spec, check_vma=False)(members)
    return trees.rebuild(stacks.stored, leaves)


def gather(stacks: Stacks, stored: PyTree) -> PyTree:
    """Returns the logical tree with all blocks on every pipeline rank, from outside `jit`."""
    if not stacks.members:
        return stored
    with jax.set_mesh(stacks.mesh):
        return jax.jit(functools.partial(to_logical, stacks, replicate=True))(stored)


def warn_of_replicated(stacks: Stacks) -> None:
    for path, stack in stacks.stacked_paths.items():
        is_large = stacks.logical_leaves[path].size >= LARGE
        if is_large and _pipeline_dim(stacks, stacks.stored_leaves[stack]) is None:
            warnings.warn(
                f"No dimension of {trees.name(path)} divides over {stacks.mesh.shape[PIPELINE]} "
                "pipeline ranks, so this optimizer's state for it is replicated. Use jaxmp.adamw "
                "on its own, or another pipeline size.",
                stacklevel=5,
            )
            return


def _pipeline_dim(stacks: Stacks, x: Any) -> int | None:
    """Returns the last dimension that the pipeline axis divides, because ZeRO takes the first."""
    shape = NamedSharding(stacks.mesh, _spec(x)).shard_shape(x.shape)
    ranks = stacks.mesh.shape[PIPELINE]
    return max((dim for dim, length in enumerate(shape) if length % ranks == 0), default=None)


def _spec(x: Any) -> P:
    spec = jax.typeof(x).sharding.spec
    return P(*spec, *[None] * (x.ndim - len(spec)))


def _to_members(x: jax.Array, dim: int | None, scalars: bool) -> list[jax.Array]:
    if dim is None:
        return list(lax.all_gather(x.reshape(()) if scalars else x, PIPELINE))
    return list(lax.all_to_all(x[None], PIPELINE, dim + 1, 0, tiled=True))


def _to_stack(members: list[jax.Array], dim: int | None) -> jax.Array:
    if dim is None:
        return jnp.atleast_1d(lax.select_n(lax.axis_index(PIPELINE), *members))
    return lax.all_to_all(jnp.stack(members), PIPELINE, 0, dim + 1, tiled=True)[0]
