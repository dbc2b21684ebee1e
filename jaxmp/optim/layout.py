"""Where each parameter and its optimizer state lie on the mesh (ZeRO).

State keeps its parameter's global shape, with the shard axes added to the first dimension that
they divide. The same rule serves Explicit axes, Auto axes and the inside of a `shard_map`.
"""

import dataclasses
import functools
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
"""Elements from which a state that stays whole is worth a warning."""
GROUP = 256
"""Leaves in one `shard_map`. XLA's partitioner takes time by the square of one's results."""


@dataclasses.dataclass(frozen=True)
class LeafLayout:
    """The specs name only axes that were not manual when the layout was planned."""

    param_spec: P
    state_spec: P
    param_axes: Axes
    """The axes that divide the parameter itself."""
    zero_axes: Axes = ()
    """The axes that divide its state further, along `dim`, into `parts`."""
    dim: int = 0
    num_shards: int = 1
    cut_axes: Axes = ()
    """The axes that divide the state's last dimension within a block of scaled moments."""

    @property
    def scales_spec(self) -> P:
        """Devices that share a block each keep its scale."""
        return restrict(self.state_spec, set(self.state_axes) - set(self.cut_axes))

    @property
    def state_axes(self) -> Axes:
        return tuple(sorted({*self.param_axes, *self.zero_axes}))

    def shard_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(n // self.num_shards if d == self.dim else n for d, n in enumerate(shape))


@dataclasses.dataclass(frozen=True)
class Layout:
    mesh: Mesh | AbstractMesh
    leaves: tuple[LeafLayout, ...]
    open_axes: Axes
    """The axes that `per_device` makes manual. Empty if the shardings are not known."""

    @property
    def param_specs(self) -> list[P]:
        return [leaf.param_spec for leaf in self.leaves]

    @property
    def state_specs(self) -> list[P]:
        return [leaf.state_spec for leaf in self.leaves]

    @property
    def groups(self) -> list[slice]:
        """The leaves that `per_group` takes together."""
        if not self.open_axes or self.mesh.size == 1 or self.mesh.manual_axes:
            return [slice(None)]
        return [slice(first, first + GROUP) for first in range(0, len(self.leaves), GROUP)]

    def per_group(
        self, function: Callable[..., Any], in_specs: tuple[Any, ...], out_specs: tuple[Any, ...]
    ) -> Callable[..., list[Any]]:
        """As `per_device`, for `function(group, *args)` on each of `groups` in turn.

        Where a spec is a list, the argument or result has an entry for each leaf. Every group gets
        the other arguments, and must give the same for the other results.
        """

        def run(group: slice, args: tuple[Any, ...]) -> Any:
            def own(specs: tuple[Any, ...], values: tuple[Any, ...]) -> tuple[Any, ...]:
                pairs = zip(specs, values, strict=True)
                return tuple(x[group] if isinstance(spec, list) else x for spec, x in pairs)

            specs = own(in_specs, in_specs), own(out_specs, out_specs)
            return self.per_device(functools.partial(function, group), *specs)(*own(in_specs, args))

        return lambda *args: [
            [x for part in parts for x in part] if isinstance(spec, list) else parts[0]
            for spec, *parts in zip(out_specs, *(run(g, args) for g in self.groups), strict=True)
        ]

    def per_device[T](
        self, function: Callable[..., T], in_specs: tuple[Any, ...], out_specs: Any
    ) -> Callable[..., T]:
        """Makes `function` see one device's part of each argument."""
        if not self.open_axes:
            return function
        mapped = jax.shard_map(
            function,
            mesh=self.mesh,
            in_specs=in_specs,
            out_specs=out_specs,
            axis_names=set(self.open_axes),
            check_vma=not self.mesh.manual_axes or tracks_variance(),
        )
        return jax.jit(lambda *args: mapped(*jax.tree.map(self.place, in_specs, args)))

    def place(self, spec: P, tree: PyTree) -> PyTree:
        """Gives every array in `tree` the sharding `spec`."""
        if self.mesh.explicit_axes:
            explicit = restrict(spec, self.mesh.explicit_axes)
            tree = jax.reshard(tree, NamedSharding(self.mesh, explicit))
        if self.mesh.auto_axes and self.open_axes:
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
                    f"divides over {shard_axis!r}, so every device keeps its whole optimizer "
                    "state. Pad a dimension to shard it.",
                    stacklevel=4,
                )


def plan(
    params: Mapping[KeyPath, jax.Array],
    shard_axis: AxisNames,
    specs: Mapping[KeyPath, P | NamedSharding | None] | None,
    *,
    setting: str = "shard_axis",
    shard_state: bool = True,
) -> Layout:
    """Lays out the state of `params`. `setting` is what the caller's user calls `shard_axis`."""
    mesh = find_mesh([*params.values(), *(specs or {}).values()])
    shard_axes = as_axes(shard_axis)
    _check_axes(mesh, shard_axes, setting)
    free = tuple(axis for axis in mesh.axis_names if axis not in mesh.manual_axes)
    known = specs is not None or all(mesh.shape[axis] == 1 for axis in mesh.auto_axes)
    if specs is None and set(shard_axes) & set(mesh.auto_axes if known else free):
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
        leaves.append(_plan_leaf(param, spec, mesh, shard_axes if shard_state else ()))
    return Layout(mesh, tuple(leaves), free if known and params else ())


def _plan_leaf(
    param: jax.Array, spec: P, mesh: Mesh | AbstractMesh, shard_axes: Axes
) -> LeafLayout:
    entries = [as_axes(entry) for entry in spec] + [()] * (param.ndim - len(spec))
    param_axes = tuple(sorted({axis for entry in entries for axis in entry} | varying_axes(param)))
    free = set(mesh.axis_names) - set(mesh.manual_axes)
    param_spec = restrict(P(*entries), free)

    def cut() -> Axes:
        last = entries[-1] if entries else ()
        own = tuple(axis for axis in last if axis in free or axis in zero_axes)
        return axes_within_a_block(param.shape[-1], own, mesh) if own else ()

    zero_axes = tuple(a for a in shard_axes if a not in param_axes and mesh.shape[a] > 1)
    parts = math.prod(mesh.shape[axis] for axis in zero_axes)
    for dim, entry in enumerate(entries if zero_axes else []):
        if param.shape[dim] % (parts * math.prod(mesh.shape[a] for a in entry if a in free)) == 0:
            # Last in the entry, so that a state shard lies within the device's parameter shard.
            entries[dim] = entry + zero_axes
            state_spec = restrict(P(*entries), free)
            return LeafLayout(param_spec, state_spec, param_axes, zero_axes, dim, parts, cut())
    return LeafLayout(param_spec, param_spec, param_axes, cut_axes=cut())


def axes_within_a_block(length: int, axes: Axes, mesh: Mesh | AbstractMesh) -> Axes:
    """Of the `axes` that divide `length` in turn, those from the first that leaves part of one."""
    for number, axis in enumerate(axes):
        length //= mesh.shape[axis]
        if length % BLOCK and mesh.shape[axis] > 1:
            return axes[number:]
    return ()


def find_mesh(holders: Sequence[Any]) -> Mesh | AbstractMesh:
    """The mesh of these arrays or shardings, or else of the context; with its devices if known."""
    context = jax.sharding.get_abstract_mesh()
    if context.manual_axes:
        return context
    meshes = []
    for holder in holders:
        if isinstance(holder, jax.core.Tracer):
            holder = jax.typeof(holder)
        sharding = getattr(holder, "sharding", holder)
        if isinstance(sharding, NamedSharding) and not sharding.mesh.empty:
            meshes.append(sharding.mesh)
    return max(meshes, key=lambda mesh: isinstance(mesh, Mesh), default=context)


def as_axes(names: AxisNames) -> Axes:
    return () if names is None else (names,) if isinstance(names, str) else tuple(names)


def restrict(spec: P, axes: Collection[str]) -> P:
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
    spec = P() if given is None else given.spec if isinstance(given, NamedSharding) else given
    where = f"param_specs for {trees.name(path)}"
    if not isinstance(spec, P):
        raise TypeError(f"{where} is {given!r}. Use a PartitionSpec or a NamedSharding.")
    if len(spec) > param.ndim:
        raise ValueError(f"{where} is {spec}, too long for shape {param.shape}. Shorten it.")
    for length, entry in zip(param.shape, spec, strict=False):
        free = tuple(axis for axis in as_axes(entry) if axis not in mesh.manual_axes)
        _check_axes(mesh, free, where)
        parts = math.prod(mesh.shape[axis] for axis in free)
        if length % parts:
            raise ValueError(
                f"{where} is {spec}, but {length} in shape {param.shape} does not divide by "
                f"{parts}. Pad the parameter or shard another dimension."
            )
    return spec
