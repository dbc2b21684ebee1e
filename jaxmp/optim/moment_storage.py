"""How Adam's moments are stored: in fp32, or compactly in bf16, fp16 or int8.

fp16 and int8 lack the range, so each block of 32 elements along the last dimension shares a scale,
much as in 8-bit Adam (Dettmers et al., 2022). Such a moment is a `ScaledArray`, whose encoding is
in `jaxmp_kernels.scaled`. The update itself is always computed in fp32.

Blocks are defined on the global array, so the stored format does not depend on the mesh. Sharding
the last dimension can therefore split a block between devices. Such a moment is decoded before the
step and encoded after it, with an all-reduce to agree on each block's scale.
"""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from jaxmp.mesh import mark_varying, varying_axes
from jaxmp.optim import arguments, clipping
from jaxmp.optim.layout import Axes, LeafLayout
from jaxmp.policy import FLOAT_DTYPES, read_dtype
from jaxmp.utils import trees
from jaxmp.utils.trees import KeyPath, PyTree
from jaxmp_kernels import AdamLeaf, ScaledArray
from jaxmp_kernels.moments import read_moment, write_moment
from jaxmp_kernels.rounding import flat_indices
from jaxmp_kernels.scaled import BLOCK, Moment, RowBlocks, is_scaled, scales_shape, values_of

MOMENT_DTYPES = {**FLOAT_DTYPES, "int8": jnp.int8}
_SHORTEST_SCALED_VECTOR = 4096


def moment_dtype(dtype: DTypeLike | None, setting: str) -> jnp.dtype:
    return read_dtype(jnp.float32 if dtype is None else dtype, setting, MOMENT_DTYPES)


def has_scales(dtype: DTypeLike) -> bool:
    return dtype in (jnp.float16, jnp.int8)


def can_have_scales(param: Any) -> bool:
    """Returns False for scalars and short vectors, whose moments stay fp32.

    They take little memory, and a pipeline concatenates them, which would mix their blocks.
    """
    return bool(param.ndim > 1 or param.size >= _SHORTEST_SCALED_VECTOR)


def by_parameter(field: PyTree) -> dict[KeyPath, Moment]:
    return trees.by_path(field, is_scaled)


def zeros(dtype: jnp.dtype, shard: jax.Array, scalable: bool, layout: LeafLayout) -> Moment:
    """Returns this device's shard of an initial `mu` or `nu`."""
    if not (has_scales(dtype) and scalable):
        return jnp.zeros_like(shard, jnp.float32 if has_scales(dtype) else dtype)
    scales = jnp.zeros(_scales_shape(shard.shape, layout.block_axes), jnp.int16)
    varying = varying_axes(shard) - set(layout.block_axes)
    return ScaledArray(jnp.zeros_like(shard, dtype), mark_varying(scales, varying))


def moment_spec(scaled: bool, layout: LeafLayout) -> Any:
    return ScaledArray(layout.state_spec, layout.scales_spec) if scaled else layout.state_spec  # type: ignore[arg-type]


def read_field(
    inputs: arguments.Inputs, field: PyTree, name: str, wanted: Sequence[Any]
) -> list[Any]:
    """Returns each parameter's `mu` or `nu`, checked against its dtype in `wanted`, or None."""
    found: Mapping[KeyPath, Any] = by_parameter(field)
    dtypes = []
    for path, param, dtype in zip(inputs.paths, inputs.params, wanted, strict=True):
        # A vector's length does not tell: it may be a shard, or a stack, of those that init saw.
        scalable = is_scaled(found.get(path)) if param.ndim == 1 else can_have_scales(param)
        dtypes.append(jnp.float32 if has_scales(dtype) and not scalable else dtype)
    values = jax.tree.map(values_of, field, is_leaf=is_scaled)
    arrays = arguments.read_state(inputs, values, name, dtypes)
    for path, array, layout in zip(inputs.paths, arrays, inputs.layout.leaves, strict=True):
        if array is None or not has_scales(array.dtype):
            continue
        manual = tuple(a for a in layout.block_axes if a in inputs.layout.mesh.manual_axes)
        shape, scales = _scales_shape(array.shape, manual), getattr(found[path], "scales", None)
        if scales is None or (scales.shape, scales.dtype) != (shape, jnp.int16):
            raise ValueError(
                f"The state's {name} for {trees.name(path)} needs scales of int16{list(shape)}. "
                "Use the state that this optimizer's init made. If your shard_map shards a "
                f"parameter's last dimension, leave each device a multiple of {BLOCK}."
            )
    return [found.get(path) for path in inputs.paths]


def decode_split_blocks(leaf: AdamLeaf, layout: LeafLayout) -> AdamLeaf:
    """Returns `leaf` with fp32 in place of each moment whose blocks are split between devices."""
    fields: dict[str, Any] = {}
    for name, x in _split_moments(leaf, layout).items():
        blocks = _SplitBlocks(layout.block_axes, x.values.shape[-1])
        fields[name] = read_moment(x, blocks, signed=name == "mu")
    return leaf._replace(**fields)


def encode_split_blocks(new: AdamLeaf, old: AdamLeaf, layout: LeafLayout, scalars: Any) -> AdamLeaf:
    """Undoes `decode_split_blocks(old)` on `new`, the result of the step."""
    fields: dict[str, Any] = {}
    for name, before in _split_moments(old, layout).items():
        x, blocks = getattr(new, name), _SplitBlocks(layout.block_axes, before.values.shape[-1])
        indices = functools.partial(flat_indices, x)
        after = write_moment(
            x, before.values.dtype, blocks, indices, scalars.seed, signed=name == "mu"
        )
        fields[name] = clipping.unless_skipped(scalars.skip, before, after)
    return new._replace(**fields)


def _split_moments(leaf: AdamLeaf, layout: LeafLayout) -> dict[str, ScaledArray]:
    moments: dict[str, Any] = {"mu": leaf.mu, "nu": leaf.nu}
    return {name: x for name, x in moments.items() if layout.block_axes and is_scaled(x)}


def _scales_shape(shard: tuple[int, ...], block_axes: Axes) -> tuple[int, ...]:
    devices = lax.axis_size(block_axes) if block_axes else 1
    return scales_shape((*shard[:-1], shard[-1] * devices))


@dataclasses.dataclass(frozen=True)
class _SplitBlocks:
    """Implements the kernels' `Blocks` for rows that are sharded over `axes` in mid-block.

    Each device holds `length` elements of a row, and the scales of the entire row.
    """

    axes: Axes
    length: int

    def largest(self, x: jax.Array) -> jax.Array:
        first, offset = divmod(lax.axis_index(self.axes) * self.length, BLOCK)
        window = RowBlocks(self.length + BLOCK)  # The local elements fit it at any offset.
        local = window.largest(_pad_at(x, offset, window.length))
        count = _scales_shape(x.shape, self.axes)[-1]
        return lax.pmax(_pad_at(local, first, count + local.shape[-1])[..., :count], self.axes)

    def least(self, x: jax.Array) -> jax.Array:
        return ~self.largest(~x)

    def broadcast(self, x: jax.Array) -> jax.Array:
        rows = RowBlocks(self.length * lax.axis_size(self.axes)).broadcast(x)
        start = lax.axis_index(self.axes) * self.length
        return lax.dynamic_slice_in_dim(rows, start, self.length, -1)


def _pad_at(x: jax.Array, start: jax.Array, length: int) -> jax.Array:
    """Returns rows of `length` that hold `x` from `start` on, and elsewhere the smallest int32."""
    blank = jnp.full((*x.shape[:-1], length), jnp.iinfo(jnp.int32).min, jnp.int32)
    return lax.dynamic_update_slice_in_dim(blank, x, start, -1)
