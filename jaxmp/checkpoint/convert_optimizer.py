"""Converts a checkpoint whose optimizer had other moment dtypes or another master mode.

The arrays are loaded as they were stored, and then converted on the devices, one parameter at a
time. So a restore never holds the optimizer's state in both formats.
"""

import collections
import dataclasses
import functools
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding

from jaxmp.checkpoint.step_folder import array_name
from jaxmp.engine.pipeline.stacks import assemble
from jaxmp.engine.state import State
from jaxmp.optim import conversion, moment_storage
from jaxmp.optim.layout import as_axes, block_splitting_axes, restrict
from jaxmp.optim.state import AdamState, is_state
from jaxmp.utils import trees
from jaxmp.utils.trees import KeyPath
from jaxmp_kernels.adam import read_master, write_master
from jaxmp_kernels.scaled import ScaledArray, is_scaled, scales_shape, values_of

type Named = dict[str, Any]

_DTYPE_NAMES = {jnp.dtype(dtype): name for name, dtype in moment_storage.MOMENT_DTYPES.items()}
_MASTER_DTYPES = {"remainder": jnp.int16, "master": jnp.float32}
_MASTER_NAMES = {"remainder": "remainders", "master": "full copies", None: "none"}


@dataclasses.dataclass(frozen=True)
class _Change:
    """Converts the arrays `stored` into the arrays `wanted`. Both are abstract values, by name.

    `field` is "mu", "nu", or "master" for a parameter together with its remainder or master copy.
    """

    field: str
    stored: Named
    wanted: Named
    description: str

    def apply(self, arrays: list[jax.Array]) -> list[jax.Array]:
        wanted = list(self.wanted.values())
        if self.field == "master":
            return _convert_master(arrays, wanted)
        old, like = (ScaledArray(*x) if len(x) == 2 else x[0] for x in (arrays, wanted))
        with jax.set_mesh(wanted[0].sharding.mesh):
            return jax.tree.leaves(conversion.convert_moment(old, like, signed=self.field == "mu"))


class Conversion:
    """Turns the states of a checkpoint's jaxmp optimizers into those of the unstacked `target`.

    `found` has the checkpoint's shapes and dtypes by name. The caller refuses any other difference.
    """

    def __init__(self, found: Named, target: State) -> None:
        params, self._changes = trees.by_path(target.params), list[_Change]()
        for path, node in trees.by_path(target.optimizer, is_state).items():
            if isinstance(node, AdamState):
                self._changes += _moment_changes(found, ("optimizer", *path), node)
            # The checksum of `check_params` would not match after a change of master mode.
            if is_state(node) and node.checksum is None:
                self._changes += _master_changes(found, ("optimizer", *path), node, params)

    def describe(self) -> list[str]:
        """Returns phrases such as "nu of 8 arrays from fp16 to fp32"."""
        counts = collections.Counter(change.description for change in self._changes)
        return [text.format("1 array" if n == 1 else f"{n} arrays") for text, n in counts.items()]

    def as_stored(self, wanted: Named) -> Named:
        """Returns the abstract values to load in place of `wanted`."""
        replaced = {name for change in self._changes for name in change.wanted}
        kept = {name: x for name, x in wanted.items() if name not in replaced}
        return kept | {name: x for change in self._changes for name, x in change.stored.items()}

    def apply(self, loaded: Named) -> None:
        """Converts `loaded` in place, so that each old array is freed at once."""
        for change in self._changes:
            arrays, wanted = [loaded.pop(name) for name in change.stored], change.wanted
            if arrays[0].sharding.addressable_devices:
                with jax.set_mesh(None):
                    arrays = jax.block_until_ready(change.apply(arrays))
            else:  # They belong to another process's pipeline stage.
                arrays = [assemble([], like) for like in wanted.values()]
            loaded.update(zip(wanted, arrays, strict=True))


def _moment_changes(found: Named, prefix: KeyPath, node: AdamState) -> Iterator[_Change]:
    for field in ("mu", "nu"):
        for path, like in moment_storage.by_parameter(getattr(node, field)).items():
            name, values = array_name((*prefix, field, *path)), values_of(like)
            old = found.get(f"{name}.values", found.get(name))
            if old is None or old.dtype == values.dtype or old.dtype not in _DTYPE_NAMES:
                continue
            stored = _abstract_moment(values, old.dtype)
            text = f"{field} of {{}} from {_DTYPE_NAMES[old.dtype]} to {_DTYPE_NAMES[values.dtype]}"
            if values.dtype != jnp.float32:
                text += ", which rounds them"
            yield _Change(field, _by_name(name, stored), _by_name(name, like), text)


def _abstract_moment(values: Any, dtype: jnp.dtype) -> Any:
    """Returns the abstract value of a moment that is sharded like `values`, in another dtype."""
    values = jax.ShapeDtypeStruct(values.shape, dtype, sharding=values.sharding)
    if not (moment_storage.has_scales(dtype) and values.ndim):
        return values
    mesh, spec = values.sharding.mesh, values.sharding.spec
    last = as_axes(spec[-1]) if len(spec) == values.ndim else ()
    kept_axes = set(mesh.axis_names) - set(block_splitting_axes(values.shape[-1], last, mesh))
    sharding = NamedSharding(mesh, restrict(spec, kept_axes))
    scales: Any = jax.ShapeDtypeStruct(scales_shape(values.shape), jnp.int16, sharding=sharding)
    return ScaledArray(values, scales)


def _by_name(name: str, moment: Any) -> Named:
    if is_scaled(moment):
        return {f"{name}.{field}": x for field, x in moment._asdict().items()}
    return {name: moment}


def _master_changes(
    found: Named, prefix: KeyPath, node: Any, params: Mapping[KeyPath, Any]
) -> Iterator[_Change]:
    targets = {field: trees.by_path(getattr(node, field)) for field in _MASTER_DTYPES}
    mus = moment_storage.by_parameter(getattr(node, "mu", None))
    for path, param in params.items():
        names = {field: array_name((*prefix, field, *path)) for field in _MASTER_DTYPES}
        old = next((field for field in _MASTER_DTYPES if names[field] in found), None)
        new = next((field for field in _MASTER_DTYPES if path in targets[field]), None)
        if old == new or param.dtype == jnp.float32 or not param.size:
            continue
        stored = {array_name(("params", *path)): param}
        wanted = stored | ({names[new]: targets[new][path]} if new else {})
        if old:
            like = targets[new][path] if new else values_of(mus.get(path, param))
            stored[names[old]] = jax.ShapeDtypeStruct(
                param.shape, _MASTER_DTYPES[old], sharding=_working_sharding(param, like)
            )
        text = f"the master weights of {{}} from {_MASTER_NAMES[old]} to {_MASTER_NAMES[new]}"
        if new is None:
            text += ", which drops their low bits"
        yield _Change("master", stored, wanted, text)


def _convert_master(arrays: list[jax.Array], wanted: list[Any]) -> list[jax.Array]:
    """Changes the master mode. Each list has the parameter, then any remainder or master copy."""
    (param, *old), (like, *new) = arrays, wanted
    if not new:
        return [param]
    sharding, target = _working_sharding(like, new[0]), new[0].sharding
    shard = jax.device_put(param, sharding)
    with jax.set_mesh(sharding.mesh):
        high, other = _with_master(shard, old, new[0].dtype)
    if sharding != target:  # Each of the target's data ranks has a replica to cut its shard from.
        other = assemble([other], new[0].update(sharding=target.update(spec=sharding.spec)))
        other = (
            jax.device_put(other, target) if target.addressable_devices else assemble([], new[0])
        )
    return [jax.device_put(high, like.sharding), other]


def _working_sharding(param: Any, state: Any) -> Any:
    """Returns the sharding of `state`, unless ZeRO's padding leaves that on fewer devices."""
    return state.sharding if state.sharding.mesh == param.sharding.mesh else param.sharding


@functools.partial(jax.jit, static_argnums=2)
def _with_master(param: jax.Array, old: list[jax.Array], dtype: jnp.dtype) -> list[jax.Array]:
    by_dtype = {x.dtype.name: x for x in old}
    weight = read_master(param, by_dtype.get("int16"), by_dtype.get("float32"))
    storage = (weight, None) if dtype == jnp.int16 else (None, weight)
    return jax.tree.leaves(write_master(weight, param, *storage))
