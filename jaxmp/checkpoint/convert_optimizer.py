"""Converts a checkpoint whose optimizer had other moment dtypes or another master mode."""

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
from jaxmp.optim import conversion
from jaxmp.optim import moment_storage as forms
from jaxmp.optim.layout import as_axes, axes_within_a_block, restrict
from jaxmp.optim.state import AdamState, is_state
from jaxmp.utils import trees
from jaxmp.utils.trees import KeyPath
from jaxmp_kernels.adam import read_master, write_master
from jaxmp_kernels.scaled import ScaledArray, is_scaled, scales_shape, values_of

type Named = dict[str, Any]

_DTYPE_NAMES = {jnp.dtype(dtype): name for name, dtype in forms.MOMENT_DTYPES.items()}
_MASTERS = {"remainder": jnp.int16, "master": jnp.float32}
_MASTER_NAMES = {"remainder": "remainders", "master": "full copies", None: "none"}


@dataclasses.dataclass(frozen=True)
class _Change:
    """Turns the arrays `stored` into the arrays `wanted`. Both are types, by name."""

    field: str
    """"mu", "nu", or "master" for a parameter and what holds its other bits."""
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
    """How the jaxmp optimizers in a checkpoint differ from those of the unstacked `target`.

    `found` has the checkpoint's types by name. Any other difference is left for it to refuse.
    """

    def __init__(self, found: Mapping[str, Any], target: State) -> None:
        params, self._changes = trees.by_path(target.params), list[_Change]()
        for path, node in trees.by_path(target.optimizer, is_state).items():
            if isinstance(node, AdamState):
                self._changes += _moment_changes(found, ("optimizer", *path), node)
            # A checksum covers the parameters that have masters, and would no longer match.
            if is_state(node) and node.checksum is None:
                self._changes += _master_changes(found, ("optimizer", *path), node, params)

    def describe(self) -> list[str]:
        counts = collections.Counter(change.description for change in self._changes)
        return [text.format(f"{count} array{'s' * (count > 1)}") for text, count in counts.items()]

    def as_stored(self, wanted: Named) -> Named:
        """The types to load in place of `wanted`."""
        replaced = {name for change in self._changes for name in change.wanted}
        kept = {name: x for name, x in wanted.items() if name not in replaced}
        return kept | {name: x for change in self._changes for name, x in change.stored.items()}

    def apply(self, loaded: Named) -> None:
        """In place, and one parameter at a time, so that each old array is freed at once."""
        for change in self._changes:
            arrays, wanted = [loaded.pop(name) for name in change.stored], change.wanted
            if arrays[0].sharding.addressable_devices:
                with jax.set_mesh(None):
                    arrays = jax.block_until_ready(change.apply(arrays))
            else:  # Another process's pipeline stage.
                arrays = [assemble([], like) for like in wanted.values()]
            loaded.update(zip(wanted, arrays, strict=True))


def _moment_changes(found: Mapping[str, Any], home: KeyPath, node: AdamState) -> Iterator[_Change]:
    for field in ("mu", "nu"):
        for path, like in forms.by_parameter(getattr(node, field)).items():
            name, values = array_name((*home, field, *path)), values_of(like)
            old = found.get(f"{name}.values", found.get(name))
            if old is None or old.dtype == values.dtype or old.dtype not in _DTYPE_NAMES:
                continue
            stored = _moment_type(values, old.dtype)
            remark = ", which rounds them" * (values.dtype != jnp.float32)
            text = f"{field} of {{}} from {_DTYPE_NAMES[old.dtype]} to {_DTYPE_NAMES[values.dtype]}"
            yield _Change(field, _by_name(name, stored), _by_name(name, like), text + remark)


def _moment_type(values: Any, dtype: jnp.dtype) -> Any:
    values = jax.ShapeDtypeStruct(values.shape, dtype, sharding=values.sharding)
    if not (forms.has_scales(dtype) and values.ndim):
        return values
    mesh, spec = values.sharding.mesh, values.sharding.spec
    last = as_axes(spec[-1]) if len(spec) == values.ndim else ()
    whole = set(mesh.axis_names) - set(axes_within_a_block(values.shape[-1], last, mesh))
    sharding = NamedSharding(mesh, restrict(spec, whole))
    scales: Any = jax.ShapeDtypeStruct(scales_shape(values.shape), jnp.int16, sharding=sharding)
    return ScaledArray(values, scales)


def _by_name(name: str, moment: Any) -> Named:
    if is_scaled(moment):
        return {f"{name}.{part}": x for part, x in moment._asdict().items()}
    return {name: moment}


def _master_changes(
    found: Mapping[str, Any], home: KeyPath, node: Any, params: Mapping[KeyPath, Any]
) -> Iterator[_Change]:
    types = {field: trees.by_path(getattr(node, field)) for field in _MASTERS}
    mus = forms.by_parameter(getattr(node, "mu", None))
    for path, param in params.items():
        names = {field: array_name((*home, field, *path)) for field in _MASTERS}
        old = next((field for field in _MASTERS if names[field] in found), None)
        new = next((field for field in _MASTERS if path in types[field]), None)
        if old == new or param.dtype == jnp.float32 or not param.size:
            continue
        stored = {array_name(("params", *path)): param}
        wanted = stored | ({names[new]: types[new][path]} if new else {})
        if old:
            like = types[new][path] if new else values_of(mus.get(path, param))
            stored[names[old]] = jax.ShapeDtypeStruct(
                param.shape, _MASTERS[old], sharding=like.sharding
            )
        text = f"the master weights of {{}} from {_MASTER_NAMES[old]} to {_MASTER_NAMES[new]}"
        yield _Change("master", stored, wanted, text + ", which drops their low bits" * (not new))


def _convert_master(arrays: list[jax.Array], wanted: list[Any]) -> list[jax.Array]:
    """Each list has the parameter, and then its remainder or its master if it has one."""
    (param, *old), (like, *new) = arrays, wanted
    if not new:
        return [param]
    shard = jax.device_put(param, new[0].sharding)
    with jax.set_mesh(new[0].sharding.mesh):
        high, other = _with_master(shard, old, new[0].dtype)
    return [jax.device_put(high, like.sharding), other]


@functools.partial(jax.jit, static_argnums=2)
def _with_master(param: jax.Array, old: list[jax.Array], dtype: jnp.dtype) -> list[jax.Array]:
    held = {x.dtype.name: x for x in old}
    weight = read_master(param, held.get("int16"), held.get("float32"))
    form = (weight, None) if dtype == jnp.int16 else (None, weight)
    return jax.tree.leaves(write_master(weight, param, *form))
