"""Plans how each parameter and its optimizer state are sharded over the mesh (ZeRO-1).

Data-parallel ranks hold the same parameters, so each needs to update only its share of them and to
keep only that share's state. The new shards are then all-gathered (Rajbhandari et al., 2020).

Megatron's distributed optimizer shards one flat buffer. Here each state array keeps its parameter's
global shape, so a checkpoint does not depend on the mesh, and the ZeRO axes are added to the first
dimension that they divide evenly. With `shard_axis="data"`, a parameter of spec `P(None, "tensor")`
has state of spec `P("data", "tensor")`. If no dimension divides, the state stays replicated. The
same rule serves Explicit axes, Auto axes and the inside of a `shard_map`.
"""

import dataclasses
import functools
import itertools
import math
import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import jax
from jax import lax
from jax.sharding import AbstractMesh, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from jaxmp.mesh import tracks_variance, varying_axes
from jaxmp.utils import trees
from jaxmp.utils.trees import KeyPath, PyTree
from jaxmp_kernels.scaled import BLOCK

type Axes = tuple[str, ...]
type AxisNames = str | Sequence[str] | None

LARGE = 2**20
"""An array of this many elements is large enough to matter if it stays replicated."""
BUCKET_LEAVES = 256
"""One `shard_map` takes at most this many leaves. XLA's partitioning time is quadratic in them."""


@dataclasses.dataclass(frozen=True)
class LeafLayout:
    """Describes the sharding of one parameter and of its state. The specs name no manual axis.

    `param_axes` shard the parameter. `zero_axes` shard its state further, into `num_shards` along
    `dim`, after a device's parameter has been given `padding` rows of zeros there. `block_axes`
    shard the last dimension in the middle of a block of compact moments. `state_dims` has the axes
    that shard each dimension of the state, manual ones included.
    """

    param_spec: P
    state_spec: P
    param_axes: Axes
    zero_axes: Axes = ()
    dim: int = 0
    num_shards: int = 1
    block_axes: Axes = ()
    padding: int = 0
    state_dims: tuple[Axes, ...] = ()

    @property
    def scales_spec(self) -> P:
        """Returns the spec of the moments' scales, replicated among devices that share a block."""
        return restrict(self.state_spec, set(self.state_axes) - set(self.block_axes))

    @property
    def state_axes(self) -> Axes:
        return tuple(sorted({*self.param_axes, *self.zero_axes}))

    def shard_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(
            (n + self.padding) // self.num_shards if d == self.dim else n
            for d, n in enumerate(shape)
        )

    def gathered_shape(self, shard: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(
            n * self.num_shards - self.padding if d == self.dim else n for d, n in enumerate(shard)
        )


@dataclasses.dataclass(frozen=True)
class Layout:
    """Holds the layout of every trainable leaf, and runs functions on their shards."""

    mesh: Mesh | AbstractMesh
    leaves: tuple[LeafLayout, ...]
    mapped_axes: Axes
    """`per_device` makes these axes manual. There are none if the shardings are unknown."""

    @property
    def param_specs(self) -> list[P]:
        return [leaf.param_spec for leaf in self.leaves]

    @property
    def state_specs(self) -> list[P]:
        return [leaf.state_spec for leaf in self.leaves]

    @property
    def buckets(self) -> list[slice]:
        """Returns the ranges of leaves that `per_bucket` puts into one `shard_map` each."""
        if not self.mapped_axes or self.mesh.size == 1 or self.mesh.manual_axes:
            return [slice(None)]
        return [slice(i, i + BUCKET_LEAVES) for i in range(0, len(self.leaves), BUCKET_LEAVES)]

    def per_bucket(
        self, function: Callable[..., Any], in_specs: tuple[Any, ...], out_specs: tuple[Any, ...]
    ) -> Callable[..., list[Any]]:
        """Works like `per_device`, but calls `function(bucket, *args)` for each of `buckets`.

        Where a spec is a list, the argument or result has an entry for each leaf, and a bucket has
        its slice. Every bucket gets the other arguments, and must agree on the other results.
        """

        def select(bucket: slice, specs: tuple[Any, ...], values: tuple[Any, ...]) -> Any:
            pairs = zip(specs, values, strict=True)
            return tuple(x[bucket] if isinstance(spec, list) else x for spec, x in pairs)

        def run(*args: Any) -> list[Any]:
            results = []
            for bucket in self.buckets:
                specs = select(bucket, in_specs, in_specs), select(bucket, out_specs, out_specs)
                mapped = self.per_device(functools.partial(function, bucket), *specs)
                results.append(mapped(*select(bucket, in_specs, args)))
            return [
                list(itertools.chain(*by_bucket)) if isinstance(spec, list) else by_bucket[0]
                for spec, *by_bucket in zip(out_specs, *results, strict=True)
            ]

        return run

    def per_device[T](
        self, function: Callable[..., T], in_specs: tuple[Any, ...], out_specs: Any
    ) -> Callable[..., T]:
        """Returns `function` in a `shard_map` over `mapped_axes`, so that it sees local shards."""
        if not self.mapped_axes:
            return function
        mapped = jax.shard_map(
            function,
            mesh=self.mesh,
            in_specs=in_specs,
            out_specs=out_specs,
            axis_names=set(self.mapped_axes),
            check_vma=not self.mesh.manual_axes or tracks_variance(),
        )
        return jax.jit(lambda *args: mapped(*jax.tree.map(self.reshard, in_specs, args)))

    def reshard(self, spec: P, tree: PyTree) -> PyTree:
        """Gives every array in `tree` the sharding `spec`, on Explicit and Auto axes alike."""
        if self.mesh.explicit_axes:
            explicit = restrict(spec, self.mesh.explicit_axes)
            tree = jax.reshard(tree, NamedSharding(self.mesh, explicit))
        if self.mesh.auto_axes and self.mapped_axes:
            auto = restrict(spec, self.mesh.auto_axes)
            tree = lax.with_sharding_constraint(tree, NamedSharding(self.mesh, auto))
        return tree

    def warn_of_replicated(
        self, params: Mapping[KeyPath, jax.Array], shard_axis: AxisNames
    ) -> None:
        axes = {axis for axis in as_axes(shard_axis) if self.mesh.shape[axis] > 1}
        for (path, param), leaf in zip(params.items(), self.leaves, strict=True):
            if param.size >= LARGE and not axes <= set(leaf.state_axes):
                warnings.warn(
                    f"No dimension of the parameter {trees.name(path)}, of shape {param.shape}, "
                    f"divides evenly over {shard_axis!r}, so its optimizer state is replicated. "
                    "Pad a dimension to shard it, or give make_train_step pad_shards=True.",
                    ReplicatedStateWarning,
                    stacklevel=4,
                )


class ReplicatedStateWarning(UserWarning):
    """Says that ZeRO cannot shard a large parameter's optimizer state."""


def plan(
    params: Mapping[KeyPath, jax.Array],
    shard_axis: AxisNames,
    specs: Mapping[KeyPath, P | NamedSharding | None] | None,
    *,
    setting: str = "shard_axis",
    shard_state: bool = True,
    pad: bool = False,
) -> Layout:
    """Returns the layout of `params` and their state. In errors, `setting` names `shard_axis`.

    With `pad`, a matrix that does not divide is padded. An optimizer never asks for that, since its
    state has the parameters' shapes. The training step does, and pads the parameters for it.
    """
    mesh = _find_mesh([*params.values(), *(specs or {}).values()])
    shard_axes = as_axes(shard_axis)
    _check_axes(mesh, shard_axes, setting)
    non_manual = tuple(axis for axis in mesh.axis_names if axis not in mesh.manual_axes)
    known = specs is not None or all(mesh.shape[axis] == 1 for axis in mesh.auto_axes)
    if specs is None and set(shard_axes) & set(mesh.auto_axes if known else non_manual):
        raise ValueError(
            f"{setting}={shard_axis!r} on a mesh with Auto axes needs param_specs, because jit "
            "hides how parameters are sharded there. Pass param_specs=P() if they are replicated, "
            "or a tree of PartitionSpecs; or take the mesh from jaxmp.make_mesh."
        )
    leaves = []
    for path, param in params.items():
        if specs is None or mesh.empty or mesh.are_all_axes_explicit:
            spec = jax.typeof(param).sharding.spec
        else:
            spec = _read_spec(specs[path], param, mesh, path)
        leaves.append(_plan_leaf(param, spec, mesh, shard_axes if shard_state else (), pad))
    return Layout(mesh, tuple(leaves), non_manual if known and params else ())


def _plan_leaf(
    param: jax.Array, spec: P, mesh: Mesh | AbstractMesh, shard_axes: Axes, pad: bool
) -> LeafLayout:
    entries = [as_axes(entry) for entry in spec] + [()] * (param.ndim - len(spec))
    param_axes = tuple(sorted({axis for entry in entries for axis in entry} | varying_axes(param)))
    non_manual = set(mesh.axis_names) - set(mesh.manual_axes)
    param_spec = restrict(P(*entries), non_manual)
    zero_axes = tuple(a for a in shard_axes if a not in param_axes and mesh.shape[a] > 1)

    def block_axes() -> Axes:
        last = entries[-1] if entries else ()
        axes = tuple(axis for axis in last if axis in non_manual or axis in zero_axes)
        return block_splitting_axes(param.shape[-1], axes, mesh) if axes else ()

    num_shards = math.prod(mesh.shape[axis] for axis in zero_axes)
    lengths = [
        length // math.prod(mesh.shape[axis] for axis in entry if axis in non_manual)
        for length, entry in zip(param.shape, entries, strict=True)
    ]
    dim = _dim_to_shard(lengths, num_shards, pad) if zero_axes and param.size else None
    if dim is None:
        specs = param_spec, param_spec
        return LeafLayout(*specs, param_axes, block_axes=block_axes(), state_dims=tuple(entries))
    # The ZeRO axes go last, so that a state shard lies within its device's parameter shard.
    entries[dim] += zero_axes
    specs, padding = (param_spec, restrict(P(*entries), non_manual)), -lengths[dim] % num_shards
    layout = LeafLayout(*specs, param_axes, zero_axes, dim, num_shards, block_axes(), padding)
    return dataclasses.replace(layout, state_dims=tuple(entries))


def _dim_to_shard(lengths: Sequence[int], num_shards: int, pad: bool) -> int | None:
    """Returns the first dimension that divides, or with `pad` the one that grows least."""
    dim = next((d for d, length in enumerate(lengths) if length % num_shards == 0), None)
    if dim is not None or not pad:
        return dim
    # The last dimension is never padded, because blocks of compact moments run along it.
    growth = {d: -n % num_shards / n for d, n in enumerate(lengths[:-1]) if n > 1}
    return min(growth, key=growth.__getitem__, default=None)


def block_splitting_axes(length: int, axes: Axes, mesh: Mesh | AbstractMesh) -> Axes:
    """Returns those of `axes` that split a block of 32 elements, when they shard `length` in turn.

    For example, two axes of size 2 cut 64 elements into 32 and then 16, so the second is returned.
    """
    for number, axis in enumerate(axes):
        length //= mesh.shape[axis]
        if length % BLOCK and mesh.shape[axis] > 1:
            return axes[number:]
    return ()


def _find_mesh(holders: Sequence[Any]) -> Mesh | AbstractMesh:
    """Returns the mesh of these arrays or shardings (concrete if possible), or the context's."""
    context = jax.sharding.get_abstract_mesh()
    if context.manual_axes:
        return context
    meshes = [sharding.mesh for sharding in map(named_sharding, holders) if sharding is not None]
    return max(meshes, key=lambda mesh: isinstance(mesh, Mesh), default=context)


def named_sharding(x: Any) -> NamedSharding | None:
    """Returns the sharding of `x`, which may itself be one, or None if it is on no mesh."""
    sharding = getattr(jax.typeof(x) if isinstance(x, jax.core.Tracer) else x, "sharding", x)
    return sharding if isinstance(sharding, NamedSharding) and not sharding.mesh.empty else None


def as_axes(names: AxisNames) -> Axes:
    if names is None:
        return ()
    return (names,) if isinstance(names, str) else tuple(names)


def sharded_over(x: Any, axis: str) -> bool:
    return any(axis in as_axes(entry) for entry in x.sharding.spec)


def restrict(spec: P, axes: Collection[str]) -> P:
    """Returns `spec` with only `axes` left in it."""
    return P(*(tuple(axis for axis in as_axes(entry) if axis in axes) or None for entry in spec))


def _check_axes(mesh: Mesh | AbstractMesh, axes: Axes, setting: str) -> None:
    if axes and mesh.empty:
        raise ValueError(
            f"{setting} names the axis {axes[0]!r}, but the parameters are on no mesh. Put them on "
            "one with jax.device_put, or work under jax.set_mesh."
        )
    for axis in axes:
        if axis not in mesh.axis_names:
            raise ValueError(
                f"{setting} names the axis {axis!r}, which the mesh does not have. "
                f"Use one of {mesh.axis_names}."
            )
    if len(set(axes)) < len(axes):
        raise ValueError(f"{setting} names an axis twice in {axes}. Name each once.")
    if 0 < len(set(axes) & set(mesh.manual_axes)) < len(axes):
        raise ValueError(
            f"{setting} has the axes {axes}, but the shard_map covers only {mesh.manual_axes}. "
            "Add the others to its axis_names."
        )


def _read_spec(given: Any, param: jax.Array, mesh: Mesh | AbstractMesh, path: KeyPath) -> P:
    if given is None:
        return P()
    spec = given.spec if isinstance(given, NamedSharding) else given
    where = f"param_specs for {trees.name(path)}"
    if not isinstance(spec, P):
        raise TypeError(f"{where} is {given!r}. Use a PartitionSpec or a NamedSharding.")
    if len(spec) > param.ndim:
        raise ValueError(f"{where} is {spec}, too long for shape {param.shape}. Shorten it.")
    for length, entry in zip(param.shape, spec, strict=False):
        non_manual = tuple(axis for axis in as_axes(entry) if axis not in mesh.manual_axes)
        _check_axes(mesh, non_manual, where)
        num_shards = math.prod(mesh.shape[axis] for axis in non_manual)
        if length % num_shards:
            raise ValueError(
                f"{where} is {spec}, but {length} in shape {param.shape} does not divide by "
                f"{num_shards}. Pad the parameter or shard another dimension."
            )
    return spec
