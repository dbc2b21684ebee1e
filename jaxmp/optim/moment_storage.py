"""The form in which each parameter's moments are stored, and where their blocks lie."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from jaxmp.mesh import mark_varying, varying_axes
from jaxmp.optim import arguments, clipping
from jaxmp.optim.layout import Axes, LeafLayout
from jaxmp.policy import FLOAT_DTYPES
from jaxmp.utils import trees
from jaxmp.utils.trees import KeyPath, PyTree
from jaxmp_kernels import AdamLeaf, AdamScalars, ScaledArray
from jaxmp_kernels.moments import read_moment, write_moment
from jaxmp_kernels.rounding import flat_positions
from jaxmp_kernels.scaled import BLOCK, Moment, RowBlocks, is_scaled, scales_shape, values_of

MOMENT_DTYPES = {**FLOAT_DTYPES, "int8": jnp.int8}
SHORTEST_SCALED_VECTOR = 4096
_FIELDS = ("mu", "nu")


def moment_dtype(dtype: DTypeLike | None, setting: str) -> jnp.dtype:
    try:
        found = jnp.dtype(jnp.float32 if dtype is None else MOMENT_DTYPES.get(dtype, dtype))  # type: ignore[arg-type]
        if found in MOMENT_DTYPES.values():
            return found
    except TypeError:
        pass
    raise ValueError(
        f"{setting} cannot be {getattr(dtype, '__name__', dtype)}. Use float32, bfloat16, float16 "
        "or int8."
    )


def has_scales(dtype: DTypeLike) -> bool:
    return dtype in (jnp.float16, jnp.int8)


def takes_scales(param: Any) -> bool:
    """Scalars and short vectors keep fp32 in place of fp16 and int8.

    They weigh nothing, and a pipeline joins them end to end, which would mix their blocks.
    """
    return bool(param.ndim > 1 or param.size >= SHORTEST_SCALED_VECTOR)


def by_parameter(field: PyTree) -> dict[KeyPath, Moment]:
    return trees.by_path(field, is_scaled)


def zeros(dtype: jnp.dtype, shard: jax.Array, scalable: bool, place: LeafLayout) -> Moment:
    """One device's part of a first `mu` or `nu`."""
    if not (has_scales(dtype) and scalable):
        return jnp.zeros_like(shard, jnp.float32 if has_scales(dtype) else dtype)
    scales = jnp.zeros(_scales_shape(shard.shape, place.cut_axes), jnp.int16)
    varying = varying_axes(shard) - set(place.cut_axes)
    return ScaledArray(jnp.zeros_like(shard, dtype), mark_varying(scales, varying))


def spec(is_scaled: bool, place: LeafLayout) -> Any:
    return ScaledArray(place.state_spec, place.scales_spec) if is_scaled else place.state_spec  # type: ignore[arg-type]


def read_field(
    inputs: arguments.Inputs, field: PyTree, name: str, dtype: jnp.dtype
) -> list[Moment]:
    """`mu` or `nu`, leaf by leaf, checked against the parameters."""
    found: Mapping[KeyPath, Any] = by_parameter(field)
    dtypes = []
    for path, param in zip(inputs.paths, inputs.params, strict=True):
        # A vector may be a piece of the one that init saw, or a stack of them.
        scalable = is_scaled(found.get(path)) if param.ndim == 1 else takes_scales(param)
        dtypes.append(jnp.float32 if has_scales(dtype) and not scalable else dtype)
    values = jax.tree.map(values_of, field, is_leaf=is_scaled)
    arrays = arguments.read_state(inputs, values, name, dtypes)
    for path, array, place in zip(inputs.paths, arrays, inputs.layout.leaves, strict=True):
        if not has_scales(array.dtype):
            continue
        manual = tuple(a for a in place.cut_axes if a in inputs.layout.mesh.manual_axes)
        shape, scales = _scales_shape(array.shape, manual), getattr(found[path], "scales", None)
        if scales is None or (scales.shape, scales.dtype) != (shape, jnp.int16):
            raise ValueError(
                f"The state's {name} for {trees.name(path)} needs scales of int16{list(shape)}. "
                "Use the state that this optimizer's init made. If your shard_map divides a "
                f"parameter's last dimension, leave each device a multiple of {BLOCK}."
            )
    return [found[path] for path in inputs.paths]


def widen_cut(leaf: AdamLeaf, place: LeafLayout) -> AdamLeaf:
    """Moments whose blocks lie across devices take their step in fp32."""
    return leaf._replace(
        **{
            name: read_moment(
                x, _CutBlocks(place.cut_axes, x.values.shape[-1]), signed=name == "mu"
            )
            for name, x in _cut_moments(leaf, place).items()
        }
    )


def narrow_cut(new: AdamLeaf, old: AdamLeaf, place: LeafLayout, scalars: AdamScalars) -> AdamLeaf:
    """The inverse of `widen_cut(old)`, after the step."""
    fields: dict[str, Any] = {}
    for name, before in _cut_moments(old, place).items():
        x, blocks = getattr(new, name), _CutBlocks(place.cut_axes, before.values.shape[-1])
        positions = functools.partial(flat_positions, x)
        after = write_moment(
            x, before.values.dtype, blocks, positions, scalars.seed, signed=name == "mu"
        )
        fields[name] = clipping.unless_skipped(scalars.skip, before, after)
    return new._replace(**fields)


def _cut_moments(leaf: AdamLeaf, place: LeafLayout) -> dict[str, ScaledArray]:
    return {name: x for name in _FIELDS if place.cut_axes and is_scaled(x := getattr(leaf, name))}


def _scales_shape(shard: tuple[int, ...], cut_axes: Axes) -> tuple[int, ...]:
    return scales_shape((*shard[:-1], shard[-1] * (lax.axis_size(cut_axes) if cut_axes else 1)))


@dataclasses.dataclass(frozen=True)
class _CutBlocks:
    """The blocks of rows of which each device on `axes` has `length` elements, and all scales."""

    axes: Axes
    length: int

    def largest(self, x: jax.Array) -> jax.Array:
        first, offset = divmod(lax.axis_index(self.axes) * self.length, BLOCK)
        own = self._window.largest(_placed(x, offset, self._window.length))
        count = _scales_shape(x.shape, self.axes)[-1]
        return lax.pmax(_placed(own, first, count + own.shape[-1])[..., :count], self.axes)

    def least(self, x: jax.Array) -> jax.Array:
        return ~self.largest(~x)

    def spread(self, x: jax.Array) -> jax.Array:
        rows = RowBlocks(self.length * lax.axis_size(self.axes)).spread(x)
        start = lax.axis_index(self.axes) * self.length
        return lax.dynamic_slice_in_dim(rows, start, self.length, -1)

    @property
    def _window(self) -> RowBlocks:
        """Holds a device's elements wherever in a block they start."""
        return RowBlocks(self.length + BLOCK)


def _placed(x: jax.Array, start: jax.Array, length: int) -> jax.Array:
    """Rows of `length` that hold `x` from `start` on, and elsewhere the least int32."""
    blank = jnp.full((*x.shape[:-1], length), jnp.iinfo(jnp.int32).min, jnp.int32)
    return lax.dynamic_update_slice_in_dim(blank, x, start, -1)
