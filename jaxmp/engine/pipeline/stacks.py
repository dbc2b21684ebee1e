"""Stores the blocks' parameters so that each pipeline rank holds only its own.

An array lies on the whole mesh. So parameters that are alike, one from each rank, are joined
along their first dimension, which the pipeline axis then divides. Such a stack is named after its
blocks: "0|6" holds a parameter of block 0 and the same of block 6, and "-" stands for zeros.
"""

import collections
import functools
import itertools
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from jaxmp.mesh import DATA, PIPELINE, TENSOR
from jaxmp.optim.layout import LARGE, as_axes, restrict
from jaxmp.utils import trees
from jaxmp.utils.trees import KeyPath, PyTree
from jaxmp_kernels.scaled import ScaledArray, is_scaled, scales_shape

type Leaves = dict[KeyPath, Any]


class Stacks:
    """Converts between the model's own tree, the logical one, and the tree that is stored.

    Args:
        logical: the parameters' types, sharded over the tensor axis.
        stages: the stage of each parameter that only one block uses. Its path is
            ("blocks", number, ...). All other parameters stay whole on every rank. Paths that
            `logical` lacks are passed over.
        tags: anything else in which the members of a stack must agree.
    """

    def __init__(
        self, logical: PyTree, stages: Mapping[KeyPath, int], tags: Leaves, mesh: Mesh
    ) -> None:
        self._mesh, self._ranks = mesh, mesh.shape[PIPELINE]
        self.logical, self._types = logical, trees.by_path(logical)
        self.members = _group(self._types, stages, tags, self._ranks) if self._ranks > 1 else {}
        """For each stack, the parameter that each rank holds in it."""
        self.homes = {
            path: stack for stack, paths in self.members.items() for path in paths if path
        }
        leaves = {path: x for path, x in self._types.items() if path not in self.homes}
        for stack, paths in self.members.items():
            leaves[stack] = self._stacked_type(self._types[next(filter(None, paths))])
        self.stored = nnx.traversals.unflatten_mapping(leaves) if self.members else logical
        """The stored tree's types."""
        self._stored_types = trees.by_path(self.stored)

    @property
    def specs(self) -> PyTree:
        return jax.tree.map(lambda x: x.sharding.spec, self.stored)

    @property
    def split_by_tensor_rank(self) -> set[KeyPath]:
        types = self._stored_types.items()
        return {path for path, x in types if any(TENSOR in as_axes(e) for e in x.sharding.spec)}

    def local(self, stored: PyTree) -> Leaves:
        """Within a `shard_map`, gives a scalar parameter its own shape back."""
        return {
            path: x.reshape(()) if self._holds_scalars(path) else x
            for path, x in trees.by_path(stored).items()
        }

    def from_local(self, leaves: Leaves) -> PyTree:
        arrays = {p: jnp.atleast_1d(x) if p in self.members else x for p, x in leaves.items()}
        return trees.rebuild(self.stored, arrays)

    def gathered(self, stored: PyTree) -> PyTree:
        """The logical tree, with all blocks on every pipeline rank."""
        if not self.members:
            return stored
        with jax.set_mesh(self._mesh):
            return jax.jit(functools.partial(self.spread, divide=False))(stored)

    def spread(self, stored: PyTree, *, divide: bool = True) -> PyTree:
        """The logical tree on the whole mesh, under `jit`.

        With `divide`, the pipeline axis divides each parameter along a dimension of its own.
        """
        leaves = trees.by_path(stored)
        for stack, paths in self.members.items():
            x, scalars = leaves.pop(stack), self._holds_scalars(stack)
            dim = self._spread_dim(x) if divide and not scalars else None
            spec = P() if scalars else _with_pipeline(restrict(_spec(x), (DATA, TENSOR)), dim)
            exchange = functools.partial(_exchange, dim=dim, scalars=scalars)
            pieces = jax.shard_map(exchange, out_specs=spec, check_vma=False)(x)
            leaves |= {path: piece for path, piece in zip(paths, pieces, strict=True) if path}
        return trees.rebuild(self.logical, leaves)

    def collect(self, logical: PyTree) -> PyTree:
        """The inverse of `spread`."""
        leaves = trees.by_path(logical)
        for stack, paths in self.members.items():
            like = leaves[next(filter(None, paths))]
            dims = [dim for dim, entry in enumerate(_spec(like)) if PIPELINE in as_axes(entry)]
            keep = functools.partial(_keep_own, dim=dims[0] if dims else None)
            spec = self._stored_types[stack].sharding.spec
            pieces = [leaves[path] if path else jnp.zeros_like(like) for path in paths]
            leaves[stack] = jax.shard_map(keep, out_specs=spec, check_vma=False)(pieces)
        return trees.rebuild(self.stored, leaves)

    def build(self, make: Callable[[Sequence[KeyPath]], Sequence[Any]]) -> PyTree:
        """The stored tree, from `make(logical paths)`. It asks for one block at a time."""
        types = self._stored_types
        stored = {stack: assemble([], types[stack]) for stack in self.members}
        for _, group in itertools.groupby(self._types, lambda path: path[:2]):
            paths = list(group)
            made = jax.device_put(list(make(paths)), [self._types[p].sharding for p in paths])
            for path, x in zip(paths, jax.block_until_ready(made), strict=True):
                if stack := self.homes.get(path):
                    stored[stack] = _with_piece(stored[stack], x, self.members[stack].index(path))
                else:
                    stored[path] = x
        return trees.rebuild(self.stored, stored)

    def warn_of_undivided(self) -> None:
        types = self._stored_types
        for path, stack in self.homes.items():
            if self._types[path].size >= LARGE and self._spread_dim(types[stack]) is None:
                warnings.warn(
                    f"No dimension of {trees.name(path)} divides over {self._ranks} pipeline "
                    "ranks, so for this optimizer each keeps its whole state. Use jaxmp.adamw on "
                    "its own, or another pipeline size.",
                    stacklevel=5,
                )
                return

    def unstack(self, stored: PyTree) -> PyTree:
        """The logical tree, with each block on its own rank's devices. No large array is copied.

        `stored` mirrors the parameters, and may lack some. It holds arrays or their types.
        """
        leaves = trees.by_path(stored, is_scaled)
        for stack in self.members.keys() & leaves.keys():
            x = leaves.pop(stack)
            for rank, path in enumerate(self.members[stack]):
                if path:
                    leaves[path] = self._view(x, rank, self._types[path].shape)
        return trees.rebuild(self.logical, leaves)

    def stack(self, logical: PyTree, like: PyTree) -> PyTree:
        """The inverse of `unstack`. `like` has the stored types, and `logical` lies in place."""
        leaves = trees.by_path(logical, is_scaled)
        for stack, kinds in trees.by_path(like, is_scaled).items():
            if stack in self.members:
                held = [leaves[path] for path in self.members[stack] if path]
                leaves[stack] = jax.tree.map(lambda kind, *x: assemble(x, kind), kinds, *held)
        return trees.rebuild(like, leaves, is_scaled)

    def _view(self, x: Any, rank: int, shape: tuple[int, ...]) -> Any:
        if is_scaled(x):
            scales = self._view(x.scales, rank, scales_shape(shape))
            return ScaledArray(self._view(x.values, rank, shape), scales)
        devices = self._mesh.devices[rank : rank + 1]
        mesh = Mesh(devices, self._mesh.axis_names, axis_types=self._mesh.axis_types)
        spec = restrict(x.sharding.spec, (DATA, TENSOR)) if shape else P()
        like = jax.ShapeDtypeStruct(shape, x.dtype, sharding=NamedSharding(mesh, spec))
        return like if isinstance(x, jax.ShapeDtypeStruct) else assemble([x], like)

    def _stacked_type(self, x: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
        (length, *shape), (first, *spec) = x.shape or (1,), tuple(x.sharding.spec) or (None,)
        sharding = NamedSharding(self._mesh, P((PIPELINE, *as_axes(first)), *spec))
        return jax.ShapeDtypeStruct((self._ranks * length, *shape), x.dtype, sharding=sharding)

    def _holds_scalars(self, path: KeyPath) -> bool:
        return any(self._types[p].shape == () for p in self.members.get(path, ()) if p)

    def _spread_dim(self, x: Any) -> int | None:
        """The last that fits, since ZeRO takes the first."""
        local = NamedSharding(self._mesh, _spec(x)).shard_shape(x.shape)
        return max((d for d, length in enumerate(local) if length % self._ranks == 0), default=None)


def assemble(arrays: Sequence[jax.Array], like: jax.ShapeDtypeStruct) -> jax.Array:
    """An array of the type `like` on the buffers of `arrays`, with zeros on any other device."""
    shape, buffers = like.sharding.shard_shape(like.shape), []
    held = {shard.device: shard.data for x in arrays for shard in x.addressable_shards}
    with jax.set_mesh(None):
        for device in like.sharding.addressable_devices:
            x = held.get(device)
            buffers.append(
                jnp.zeros(shape, like.dtype, device=device) if x is None else x.reshape(shape)
            )
    return jax.make_array_from_single_device_arrays(
        like.shape, like.sharding, buffers, dtype=like.dtype
    )


def _group(
    types: Leaves, stages: Mapping[KeyPath, int], tags: Leaves, ranks: int
) -> dict[KeyPath, tuple[KeyPath | None, ...]]:
    groups: dict[Any, list[KeyPath | None]] = collections.defaultdict(lambda: [None] * ranks)
    seen: collections.Counter[Any] = collections.Counter()
    for path in sorted(filter(types.__contains__, stages), key=lambda path: int(path[1])):
        x, (chunk, rank) = types[path], divmod(stages[path], ranks)
        kind = (chunk, path[2:], x.shape, x.dtype, x.sharding.spec, tags[path])
        seen[kind, rank] += 1
        groups[kind, seen[kind, rank]][rank] = path
    members = {}
    for paths in groups.values():
        root, _, *name = next(filter(None, paths))
        members[root, "|".join(path[1] if path else "-" for path in paths), *name] = tuple(paths)
    return members


def _spec(x: Any) -> P:
    spec = jax.typeof(x).sharding.spec
    return P(*spec, *[None] * (x.ndim - len(spec)))


def _with_pipeline(spec: P, dim: int | None) -> P:
    return P(*((*as_axes(e), PIPELINE) if d == dim else e for d, e in enumerate(spec)))


def _exchange(x: jax.Array, dim: int | None, scalars: bool) -> list[jax.Array]:
    if dim is None:
        return list(lax.all_gather(x.reshape(()) if scalars else x, PIPELINE))
    return list(lax.all_to_all(x[None], PIPELINE, dim + 1, 0, tiled=True))


@functools.partial(jax.jit, donate_argnums=0)
def _with_piece(stack: jax.Array, piece: jax.Array, rank: int) -> jax.Array:
    def put(own: jax.Array, piece: jax.Array, rank: Any) -> jax.Array:
        return jnp.where(lax.axis_index(PIPELINE) == rank, piece.reshape(own.shape), own)

    return jax.shard_map(put, out_specs=_spec(stack), check_vma=False)(stack, piece, rank)


def _keep_own(pieces: list[jax.Array], dim: int | None) -> jax.Array:
    if dim is None:
        return jnp.atleast_1d(lax.select_n(lax.axis_index(PIPELINE), *pieces))
    return lax.all_to_all(jnp.stack(pieces), PIPELINE, 0, dim + 1, tiled=True)[0]
