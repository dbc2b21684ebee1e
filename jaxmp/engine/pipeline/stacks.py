"""Stacks the blocks' parameters, so that each pipeline rank stores only its own blocks.

An argument of `jit` must span the whole mesh, so a block cannot live on one rank's devices alone.
Instead, matching parameters, one from each rank, are concatenated along their first dimension, and
the pipeline axis shards that. With 12 blocks on two ranks:

    logical tree    blocks/0/mlp/up/weight (768, 3072)    blocks/6/mlp/up/weight (768, 3072)
    stored tree     blocks/0|6/mlp/up/weight (1536, 3072), sharded as P("pipeline")

Inside the `shard_map` a rank sees its own block's weight. A rank with no matching parameter stores
zeros, and has "-" in the name. Other parameters, such as embeddings, are replicated on all ranks.
"""

import collections
import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from jaxmp.mesh import DATA, PIPELINE, TENSOR
from jaxmp.optim.layout import as_axes, restrict, sharded_over
from jaxmp.utils import trees
from jaxmp.utils.trees import KeyPath, PyTree
from jaxmp_kernels.scaled import ScaledArray, is_scaled, scales_shape

type Leaves = dict[KeyPath, Any]


class Stacks:
    """Converts between the logical tree and the stored tree, which without a pipeline are the same.

    Args:
        logical: the model's abstract parameters, sharded over the tensor axis.
        stages: the stage of each parameter that only one block uses. Its path is
            ("blocks", index, ...). Paths that `logical` lacks are ignored.
        tags: anything else in which the members of a stack must agree.

    Attributes:
        members: maps each stack to the parameter, or None, that each rank holds in it.
        stacked_paths: maps each stacked parameter to its stack.
        stored: is the abstract stored tree.
    """

    def __init__(
        self, logical: PyTree, stages: Mapping[KeyPath, int], tags: Leaves, mesh: Mesh
    ) -> None:
        self.mesh, ranks = mesh, mesh.shape[PIPELINE]
        self.logical, self.logical_leaves = logical, trees.by_path(logical)
        self.members = _group(self.logical_leaves, stages, tags, ranks) if ranks > 1 else {}
        self.stacked_paths = {
            path: stack for stack, paths in self.members.items() for path in paths if path
        }
        leaves = {p: x for p, x in self.logical_leaves.items() if p not in self.stacked_paths}
        for path, stack in self.stacked_paths.items():
            leaves[stack] = _abstract_stack(self.logical_leaves[path], mesh)
        self.stored = nnx.traversals.unflatten_mapping(leaves) if self.members else logical
        self.stored_leaves = trees.by_path(self.stored)
        self.tensor_sharded = {p for p, x in self.stored_leaves.items() if sharded_over(x, TENSOR)}

    def holds_scalars(self, stack: KeyPath) -> bool:
        return any(self.logical_leaves[p].shape == () for p in self.members.get(stack, ()) if p)

    def to_local(self, stored: PyTree) -> Leaves:
        """Returns a device's leaves inside the `shard_map`, where a stacked scalar is one again."""
        leaves = trees.by_path(stored).items()
        return {path: x.reshape(()) if self.holds_scalars(path) else x for path, x in leaves}

    def from_local(self, leaves: Leaves) -> PyTree:
        arrays = {p: jnp.atleast_1d(x) if p in self.members else x for p, x in leaves.items()}
        return trees.rebuild(self.stored, arrays)

    def build(
        self, load: Callable[[Sequence[KeyPath]], Sequence[jax.Array]], like: PyTree
    ) -> PyTree:
        """Returns a stored tree like the abstract `like`, from one block's arrays at a time.

        `load(logical paths)` gives those arrays, sharded as in `like` but for the pipeline axis.
        """
        abstract = trees.by_path(like)
        stored = {stack: assemble([], abstract[stack]) for stack in self.members}
        for _, group in itertools.groupby(self.logical_leaves, _block_of):
            paths = list(group)
            for path, x in zip(paths, jax.block_until_ready(load(paths)), strict=True):
                if stack := self.stacked_paths.get(path):
                    stored[stack] = _set_member(stored[stack], x, self.members[stack].index(path))
                else:
                    stored[path] = x
        return trees.rebuild(like, stored)

    def unstack(self, stored: PyTree, data_ranks: Mapping[KeyPath, int]) -> PyTree:
        """Returns the logical tree with each block on its rank's devices, sharing the buffers.

        `stored` mirrors the parameters, but may lack some. It may be abstract. A leaf in
        `data_ranks` has all its values on that many data ranks, and is left on those alone.
        """
        leaves = trees.by_path(stored, is_scaled)
        for name in {*self.members, *data_ranks} & leaves.keys():
            x, devices = leaves.pop(name), self.mesh.devices[:, : data_ranks.get(name)]
            paths = self.members.get(name, (name,))
            for path, own_devices in zip(paths, np.split(devices, len(paths)), strict=True):
                if path:
                    leaves[path] = self._view(x, own_devices, self.logical_leaves[path].shape)
        return trees.rebuild(self.logical, leaves)

    def stack(self, logical: PyTree, like: PyTree, data_ranks: Mapping[KeyPath, int]) -> PyTree:
        """Undoes `unstack`, for arrays on the devices where it puts them. `like` is abstract."""
        leaves = trees.by_path(logical, is_scaled)
        for name, abstract in trees.by_path(like, is_scaled).items():
            if name in self.members or name in data_ranks:
                members = [leaves[path] for path in self.members.get(name, (name,)) if path]
                leaves[name] = jax.tree.map(lambda like, *x: assemble(x, like), abstract, *members)
        return trees.rebuild(like, leaves, is_scaled)

    def _view(self, x: Any, devices: np.ndarray, shape: tuple[int, ...]) -> Any:
        if is_scaled(x):
            scales = self._view(x.scales, devices, scales_shape(shape))
            return ScaledArray(self._view(x.values, devices, shape), scales)
        mesh = Mesh(devices, self.mesh.axis_names, axis_types=self.mesh.axis_types)
        spec = restrict(x.sharding.spec, (DATA, TENSOR)) if shape else P()
        like = jax.ShapeDtypeStruct(shape, x.dtype, sharding=NamedSharding(mesh, spec))
        return like if isinstance(x, jax.ShapeDtypeStruct) else assemble([x], like)


def assemble(arrays: Sequence[jax.Array], like: jax.ShapeDtypeStruct) -> jax.Array:
    """Returns an array like `like` from the buffers of `arrays`, with zeros on any other device."""
    shape = like.sharding.shard_shape(like.shape)
    given = {shard.device: shard.data for x in arrays for shard in x.addressable_shards}
    with jax.set_mesh(None):
        buffers = [
            given[d].reshape(shape) if d in given else jnp.zeros(shape, like.dtype, device=d)
            for d in like.sharding.addressable_devices
        ]
    return jax.make_array_from_single_device_arrays(
        like.shape, like.sharding, buffers, dtype=like.dtype
    )


def _block_of(path: KeyPath) -> KeyPath:
    """Returns the start of `path` up to its first number, or else the path of its layer."""
    numbers = (n for n, key in enumerate(path, 1) if key.isdigit())
    return path[: next(numbers, max(len(path) - 1, 1))]


def _group(
    leaves: Leaves, stages: Mapping[KeyPath, int], tags: Leaves, ranks: int
) -> dict[KeyPath, tuple[KeyPath | None, ...]]:
    """Stacks each rank's nth parameter of a signature with the other ranks' nth."""
    groups: dict[Any, list[KeyPath | None]] = collections.defaultdict(lambda: [None] * ranks)
    seen: collections.Counter[Any] = collections.Counter()
    for path in sorted(filter(leaves.__contains__, stages), key=lambda path: int(path[1])):
        x, (chunk, rank) = leaves[path], divmod(stages[path], ranks)
        signature = (chunk, path[2:], x.shape, x.dtype, x.sharding.spec, tags.get(path))
        seen[signature, rank] += 1
        groups[signature, seen[signature, rank]][rank] = path
    members = {}
    for paths in groups.values():
        root, _, *name = next(filter(None, paths))
        members[root, "|".join(path[1] if path else "-" for path in paths), *name] = tuple(paths)
    return members


def _abstract_stack(member: jax.ShapeDtypeStruct, mesh: Mesh) -> jax.ShapeDtypeStruct:
    length, *shape = member.shape or (1,)
    first, *spec = tuple(member.sharding.spec) or (None,)
    sharding = NamedSharding(mesh, P((PIPELINE, *as_axes(first)), *spec))
    return member.update(shape=(mesh.shape[PIPELINE] * length, *shape), sharding=sharding)


@functools.partial(jax.jit, donate_argnums=0)
def _set_member(stack: jax.Array, member: jax.Array, rank: int) -> jax.Array:
    def put(local: jax.Array, member: jax.Array, rank: Any) -> jax.Array:
        return jnp.where(lax.axis_index(PIPELINE) == rank, member.reshape(local.shape), local)

    spec = jax.typeof(stack).sharding.spec
    return jax.shard_map(put, out_specs=spec, check_vma=False)(stack, member, rank)
