"""Moves between a device's copy of a parameter and its ZeRO shard, inside a `shard_map`."""

from collections import defaultdict
from collections.abc import Iterable

import jax
import jax.numpy as jnp
from jax import lax

from jaxmp.mesh import mark_varying, tracks_variance, varying_axes
from jaxmp.optim.layout import Axes, LeafLayout
from jaxmp_kernels.remainder import Gradient, widen


def pad(x: jax.Array, dim: int, rows: int) -> jax.Array:
    """Appends `rows` rows of zeros to `x` along `dim`."""
    return jnp.pad(x, [(0, rows if d == dim else 0) for d in range(x.ndim)]) if rows else x


def take(x: jax.Array, layout: LeafLayout) -> jax.Array:
    """Returns this device's ZeRO shard of `x`."""
    if not layout.zero_axes:
        return x
    x = pad(x, layout.dim, layout.padding)
    length = x.shape[layout.dim] // layout.num_shards
    return lax.dynamic_slice_in_dim(
        x, lax.axis_index(layout.zero_axes) * length, length, layout.dim
    )


def gather(shard: jax.Array, layout: LeafLayout) -> jax.Array:
    """All-gathers the ZeRO shards, which undoes `take`."""
    if not layout.zero_axes:
        return shard
    # Send integers, since XLA may upcast a 16-bit float before the collective.
    bits = lax.bitcast_convert_type(shard, jnp.uint16) if shard.dtype.itemsize == 2 else shard
    to = "invarying" if tracks_variance() else "varying"
    gathered = lax.all_gather(bits, layout.zero_axes, axis=layout.dim, tiled=True, to=to)
    if layout.padding:
        gathered = lax.slice_in_dim(gathered, 0, -layout.padding, axis=layout.dim)
    return gathered if bits is shard else lax.bitcast_convert_type(gathered, shard.dtype)


def reduce_scatter(x: jax.Array, axes: Axes, layout: LeafLayout) -> jax.Array:
    """Sums `x` over `axes` and returns this device's shard of the sum."""
    if layout.zero_axes and set(layout.zero_axes) <= set(axes):
        x = pad(x, layout.dim, layout.padding)
        x = _psum_scatter(x, layout)
        return lax.psum(x, tuple(axis for axis in axes if axis not in layout.zero_axes))
    return take(lax.psum(x, axes), layout)


def _psum_scatter(x: jax.Array, layout: LeafLayout) -> jax.Array:
    def scatter(x: jax.Array) -> jax.Array:
        return lax.psum_scatter(x, layout.zero_axes, scatter_dimension=layout.dim, tiled=True)

    if not (explicit := jax.sharding.get_abstract_mesh().explicit_axes):
        return scatter(x)
    # JAX cannot lower this collective while some of the mesh's axes are Explicit.
    return jax.sharding.auto_axes(scatter, axes=explicit, out_sharding=jax.typeof(x).sharding.spec)(
        x
    )


def gradient_shard(gradient: Gradient, param: jax.Array, layout: LeafLayout) -> Gradient:
    """Returns this device's ZeRO shard of the reduced gradient.

    `gradient` has the shape of `param` or of its shard. Where it varies over an axis that does not
    shard it, it is a partial gradient, and is summed over that axis.
    """
    first = jax.tree.leaves(gradient)[0]
    if first.shape == param.shape:
        if partial_axes := tuple(sorted(varying_axes(first) - set(layout.param_axes))):
            gradient = reduce_scatter(widen(gradient), partial_axes, layout)
        else:
            gradient = jax.tree.map(lambda half: take(half, layout), gradient)
    elif partial_axes := tuple(sorted(varying_axes(first) - set(layout.state_axes))):
        gradient = lax.psum(widen(gradient), partial_axes)
    return gradient


def sum_over_mesh(scalars: Iterable[tuple[Axes, jax.Array]], zero: jax.Array) -> jax.Array:
    """Sums scalars, each over the axes that shard its array, so that no replica counts twice."""
    manual = jax.sharding.get_abstract_mesh().manual_axes
    by_axes = defaultdict(list)
    for axes, scalar in scalars:
        by_axes[tuple(axis for axis in axes if axis in manual)].append(scalar)
    for axes, group in by_axes.items():
        zero += lax.psum(mark_varying(sum(group[1:], group[0]), axes), axes)
    return zero
