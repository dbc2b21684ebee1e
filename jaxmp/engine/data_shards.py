"""Shards the stored parameters, or a tree that mirrors them, over the data axis.

ZeRO-3 stores the parameters in this form. ZeRO-2 stores them whole, and gives the optimizer their
shards, so that any optimizer keeps its state sharded.

JAX shards an array only into equal parts. A matrix with no dimension that the data axis divides
therefore gets rows of zeros. Those must not reach a checkpoint, and gathering the matrix to drop
them would undo the sharding. So `unstack` deals the real rows out again, to as many data ranks as
divide them. For 8 rows on 3 ranks:

    stored       [0 1 2] [3 4 5] [6 7 -]     shape (9, n), on all the ranks
    unstacked    [0 1 2 3] [4 5 6 7]         shape (8, n), on the first two
"""

import functools
import math
import warnings
from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from jaxmp.engine.pipeline import reshard
from jaxmp.engine.pipeline.stacks import Leaves, Stacks
from jaxmp.mesh import DATA, PIPELINE, TENSOR
from jaxmp.optim import shards
from jaxmp.optim.layout import LARGE, LeafLayout, ReplicatedStateWarning, as_axes, plan, restrict
from jaxmp.utils import trees
from jaxmp.utils.trees import KeyPath, PyTree
from jaxmp_kernels.scaled import is_scaled


def plan_layouts(
    stacks: Stacks, axis: str | None = DATA, *, pad: bool = False
) -> dict[KeyPath, LeafLayout]:
    """Returns how ZeRO shards each stored leaf over `axis`."""
    leaves = stacks.stored_leaves
    return (
        dict(zip(leaves, plan(leaves, axis, None, pad=pad).leaves, strict=True)) if leaves else {}
    )


class DataShards:
    """Converts between the stored tree of `stacks` and its shards.

    A leaf stays as it is unless `layouts` gives it ZeRO axes, so with no layouts nothing changes.

    Attributes:
        layouts: has an entry for each stored leaf that is sharded.
        abstract: is the sharded tree, with its padding.
    """

    def __init__(self, stacks: Stacks, layouts: Mapping[KeyPath, LeafLayout]) -> None:
        self.stacks = stacks
        self.layouts = {path: layout for path, layout in layouts.items() if layout.zero_axes}
        leaves = dict(stacks.stored_leaves)
        for path, layout in self.layouts.items():
            leaves[path] = _abstract_shards(leaves[path], layout)
        self.abstract = trees.rebuild(stacks.stored, leaves)
        self.specs = jax.tree.map(lambda x: x.sharding.spec, self.abstract)

    def take(self, stored: PyTree) -> PyTree:
        """Returns the shards of the stored tree. No device communicates."""
        return trees.rebuild(stored, self._map(_take, trees.by_path(stored)))

    def gather(self, sharded: PyTree) -> PyTree:
        """Undoes `take`."""
        return trees.rebuild(sharded, self._map(_gather, trees.by_path(sharded)))

    def gather_leaf(self, path: KeyPath, x: jax.Array) -> jax.Array:
        """Gathers one array, which may be a stack or one of its members, from outside `jit`."""
        with jax.set_mesh(self.stacks.mesh):
            return self._map(_gather, {path: x})[path]

    def layout_of(self, path: KeyPath) -> LeafLayout | None:
        return self.layouts.get(self.stacks.stacked_paths.get(path, path))

    def build(self, load: Callable[[Sequence[KeyPath]], Sequence[Any]]) -> PyTree:
        """Returns the sharded tree. It calls `load(logical paths)` for one block at a time."""
        undone: list[KeyPath] = []

        def load_shards(paths: Sequence[KeyPath]) -> list[jax.Array]:
            given = dict(zip(paths, load(paths), strict=True))
            shardings = [self.stacks.logical_leaves[path].sharding for path in paths]
            leaves = dict(zip(paths, jax.device_put(list(given.values()), shardings), strict=True))
            if not self.layouts:
                undone.extend(p for p in paths if _shard_size(given[p]) < _shard_size(leaves[p]))
            return list(self._map(_take, leaves).values())

        stored = self.stacks.build(load_shards, self.abstract)
        if undone and self.stacks.mesh.shape[DATA] > 1:
            warnings.warn(
                f"The weight {trees.name(undone[0])} came sharded, but this step keeps a copy of "
                "it on every data rank. Pass zero_stage=3 to make_train_step to shard the weights.",
                stacklevel=3,
            )
        return stored

    def unstack(self, sharded: PyTree) -> PyTree:
        """Works as `Stacks.unstack`, and drops the padding. That copies the padded arrays."""
        return self.stacks.unstack(self._deal(sharded, evenly=True), self._even_ranks)

    def stack(self, logical: PyTree, like: PyTree) -> PyTree:
        """Undoes `unstack`, for arrays on the devices where it puts them. `like` is abstract."""
        even = self.stacks.stack(logical, self._deal(like, evenly=True), self._even_ranks)
        return self._deal(even, evenly=False)

    def for_model(self, sharded: PyTree, may_stay_sharded: Container[KeyPath]) -> Leaves:
        """Returns the logical leaves on the whole mesh. Other sharded ones go to the host."""
        leaves = trees.by_path(reshard.gather(self.stacks, sharded))
        for path, x in leaves.items():
            layout = self.layout_of(path)
            if layout and (layout.padding or path not in may_stay_sharded):
                with jax.set_mesh(self.stacks.mesh):
                    leaves[path] = np.asarray(jax.reshard(self.gather_leaf(path, x), P()))
        return leaves

    def warn_of_replicated(self) -> None:
        if self.stacks.mesh.shape[DATA] == 1:
            return
        for path, x in self.stacks.logical_leaves.items():
            if x.size >= LARGE and self.layout_of(path) is None:
                warnings.warn(
                    f"No dimension of {trees.name(path)}, of shape {x.shape}, divides over "
                    f"{self.stacks.mesh.shape[DATA]} data ranks, and it cannot be padded for this "
                    "optimizer, so ZeRO leaves it replicated. Use another data size, or for a "
                    "matrix, jaxmp.adamw on its own.",
                    ReplicatedStateWarning,
                    stacklevel=4,
                )
                return

    @functools.cached_property
    def _even_ranks(self) -> dict[KeyPath, int]:
        """Returns, for each padded leaf, the most data ranks that divide its real rows."""
        return {
            path: max(n for n in range(1, layout.num_shards) if self._rows(path) % n == 0)
            for path, layout in self.layouts.items()
            if layout.padding
        }

    def _rows(self, path: KeyPath) -> int:
        x = self.stacks.stored_leaves[path]
        return x.sharding.shard_shape(x.shape)[self.layouts[path].dim]

    def _deal(self, tree: PyTree, *, evenly: bool) -> PyTree:
        """Gives each rank its rows of the unstacked form if `evenly`, or else of the stored one."""
        if not self._even_ranks:
            return tree
        leaves = trees.by_path(tree, is_scaled)
        # Sorted, because all processes must launch these collectives in the same order.
        for path in sorted(self._even_ranks.keys() & leaves.keys()):
            rows, layout = self._rows(path), self.layouts[path]
            share = math.ceil(rows / (self._even_ranks[path] if evenly else layout.num_shards))
            deal = functools.partial(self._deal_array, layout.dim, rows, share)
            leaves[path] = jax.tree.map(deal, leaves[path])
        return trees.rebuild(tree, leaves, is_scaled)

    def _deal_array(self, dim: int, rows: int, share: int, x: Any) -> Any:
        if isinstance(x, jax.ShapeDtypeStruct):
            return _with_local_length(x, dim, share, x.sharding)
        with jax.set_mesh(self.stacks.mesh):
            # Waiting keeps the gathered copies of several arrays from piling up.
            return jax.block_until_ready(_deal_rows(dim, rows, share, x))

    def _map(self, convert: Any, leaves: Leaves) -> Leaves:
        layouts = {path: layout for path in leaves if (layout := self.layout_of(path))}
        if not layouts:
            return leaves
        converted = convert(tuple(layouts.values()), [leaves[path] for path in layouts])
        return leaves | dict(zip(layouts, converted, strict=True))


@functools.partial(jax.jit, static_argnums=0)
def _take(layouts: tuple[LeafLayout, ...], arrays: list[jax.Array]) -> list[jax.Array]:
    specs = [
        _with_data_axis(jax.typeof(x), layout.dim)
        for x, layout in zip(arrays, layouts, strict=True)
    ]
    take = functools.partial(_each, shards.take, layouts)
    return jax.shard_map(take, out_specs=specs, check_vma=False)(arrays)


@functools.partial(jax.jit, static_argnums=0)
def _gather(layouts: tuple[LeafLayout, ...], arrays: list[jax.Array]) -> list[jax.Array]:
    specs = [restrict(jax.typeof(x).sharding.spec, (PIPELINE, TENSOR)) for x in arrays]
    gather = functools.partial(_each, shards.gather, layouts)
    return jax.shard_map(gather, out_specs=specs, check_vma=False)(arrays)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _deal_rows(dim: int, rows: int, share: int, x: jax.Array) -> jax.Array:
    """Gives each data rank `share` of the first `rows` rows along `dim`, then rows of zeros."""

    def deal(shard: jax.Array) -> jax.Array:
        whole = lax.slice_in_dim(lax.all_gather(shard, DATA, axis=dim, tiled=True), 0, rows, 1, dim)
        whole = shards.pad(whole, dim, share * lax.axis_size(DATA) - rows)
        return lax.dynamic_slice_in_dim(whole, lax.axis_index(DATA) * share, share, dim)

    return jax.shard_map(deal, out_specs=jax.typeof(x).sharding.spec, check_vma=False)(x)


def _each(function: Any, layouts: Sequence[LeafLayout], arrays: list[jax.Array]) -> list[jax.Array]:
    return list(map(function, arrays, layouts))


def _with_data_axis(x: Any, dim: int) -> P:
    entries = [*x.sharding.spec, *[None] * x.ndim][: x.ndim]
    entries[dim] = (*as_axes(entries[dim]), DATA)
    return P(*entries)


def _abstract_shards(x: jax.ShapeDtypeStruct, layout: LeafLayout) -> jax.ShapeDtypeStruct:
    length = layout.shard_shape(x.sharding.shard_shape(x.shape))[layout.dim]
    sharding = NamedSharding(x.sharding.mesh, _with_data_axis(x, layout.dim))
    return _with_local_length(x, layout.dim, length, sharding)


def _with_local_length(x: Any, dim: int, length: int, sharding: Any) -> jax.ShapeDtypeStruct:
    """Returns an abstract array like `x`, of which each device holds `length` along `dim`."""
    shape = list(x.shape)
    shape[dim] = length * math.prod(sharding.mesh.shape[a] for a in as_axes(sharding.spec[dim]))
    return jax.ShapeDtypeStruct(tuple(shape), x.dtype, sharding=sharding)


def _shard_size(x: Any) -> int:
    return math.prod(x.sharding.shard_shape(x.shape) if isinstance(x, jax.Array) else np.shape(x))
