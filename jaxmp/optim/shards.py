"""Moves between one device's view of a parameter and its ZeRO shard. Runs under manual axes."""

from collections import defaultdict
from collections.abc import Iterable

import jax
import jax.numpy as jnp
from jax import lax

from jaxmp.mesh import mark_varying, tracks_variance, varying_axes
from jaxmp.optim.layout import Axes, LeafLayout
from jaxmp_kernels.remainder import Gradient, widen


def take(x: jax.Array, leaf: LeafLayout) -> jax.Array:
    """This device's shard of `x`."""
    if not leaf.zero_axes:
        return x
    length = x.shape[leaf.dim] // leaf.num_shards
    return lax.dynamic_slice_in_dim(x, lax.axis_index(leaf.zero_axes) * length, length, leaf.dim)


def gather(shard: jax.Array, leaf: LeafLayout) -> jax.Array:
    """The inverse of `take`."""
    if not leaf.zero_axes:
        return shard
    # As integers, since XLA may widen a 16-bit float before it is sent.
    bits = lax.bitcast_convert_type(shard, jnp.uint16) if shard.dtype.itemsize == 2 else shard
    to = "invarying" if tracks_variance() else "varying"
    whole = lax.all_gather(bits, leaf.zero_axes, axis=leaf.dim, tiled=True, to=to)
    return lax.bitcast_convert_type(whole, shard.dtype)


def reduce_scatter(x: jax.Array, axes: Axes, leaf: LeafLayout) -> jax.Array:
    """Sums `x` over `axes` and returns this device's shard of the sum."""
    if leaf.zero_axes and set(leaf.zero_axes) <= set(axes):
        x = lax.psum_scatter(x, leaf.zero_axes, scatter_dimension=leaf.dim, tiled=True)
        return lax.psum(x, tuple(axis for axis in axes if axis not in leaf.zero_axes))
    return take(lax.psum(x, axes), leaf)


def gradient_shard(gradient: Gradient, param: jax.Array, leaf: LeafLayout) -> Gradient:
    """This device's shard of the summed gradient, from a shard, a sum, or this device's term."""
    first = jax.tree.leaves(gradient)[0]
    if first.shape == param.shape:
        if unsummed := tuple(sorted(varying_axes(first) - set(leaf.param_axes))):
            gradient = reduce_scatter(widen(gradient), unsummed, leaf)
        else:
            gradient = jax.tree.map(lambda half: take(half, leaf), gradient)
    elif unsummed := tuple(sorted(varying_axes(first) - set(leaf.state_axes))):
        gradient = lax.psum(widen(gradient), unsummed)
    return gradient


def sum_over_mesh(terms: Iterable[tuple[Axes, jax.Array]], zero: jax.Array) -> jax.Array:
    """Adds up scalars, each over the axes that divide its array, so that no copy counts twice."""
    manual = jax.sharding.get_abstract_mesh().manual_axes
    by_axes = defaultdict(list)
    for axes, term in terms:
        by_axes[tuple(axis for axis in axes if axis in manual)].append(term)
    for axes, group in by_axes.items():
        zero += lax.psum(mark_varying(sum(group[1:], group[0]), axes), axes)
    return zero
