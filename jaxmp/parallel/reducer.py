"""Sums gradients over mesh axes in buckets, for both `value_and_grad` and the training step.

A small collective costs mostly latency. So, as in PyTorch's DistributedDataParallel, small
gradients are flattened and concatenated into a bucket, which takes one collective. Unlike
Megatron's gradient buffers, a bucket exists only while it is sent: accumulators and results keep
their parameters' shapes.

A gradient whose optimizer state is replicated is all-reduced. Under ZeRO it is reduce-scattered,
and its bucket is a matrix with a row for each rank. For the gradients a and b on two ranks:

    [[a's first half,  b's first half ],      rank 0 gets this row, summed over the ranks
     [a's second half, b's second half]]      rank 1 gets this one

A `ReduceSpec` says what happens to each gradient, and the caller says when and over which axes.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxmp.mesh import varying_axes
from jaxmp.optim import shards
from jaxmp.optim.layout import Axes, LeafLayout
from jaxmp.parallel.accumulation import Arrays, Storage
from jaxmp.policy import float_dtype
from jaxmp.utils import trees
from jaxmp.utils.trees import KeyPath, PyTree
from jaxmp_kernels import SplitArray
from jaxmp_kernels.remainder import Gradient, widen

_UNBUCKETED_BYTES = 32 * 2**20
"""An array of this size fills the links by itself, so it is not worth copying into a bucket."""


class ReduceSpec(NamedTuple):
    """One gradient is accumulated as `storage`, sent in `dtype`, and sharded as `layout` says."""

    storage: Storage
    dtype: jnp.dtype
    layout: LeafLayout


def gradient_dtypes(
    params: PyTree, paths: Collection[KeyPath], accumulate_dtype: Any, reduce_dtype: Any
) -> dict[KeyPath, tuple[Storage, jnp.dtype]]:
    """Reads the two options into each gradient's storage format and the dtype it is sent in.

    By default a gradient is accumulated in its Weight's `grad_dtype` or in fp32, and sent as it
    was accumulated. A "remainder" pair is sent in fp32.
    """
    variables, dtypes = trees.variables_by_path(params), {}
    accumulated = trees.per_leaf(accumulate_dtype, params, paths, "accumulate_dtype")
    for path, sent in trees.per_leaf(reduce_dtype, params, paths, "reduce_dtype").items():
        if (storage := accumulated[path]) is None:
            storage = getattr(variables.get(path), "grad_dtype", jnp.float32)
        if isinstance(storage, str) and storage == "remainder":
            default = jnp.dtype(jnp.float32)
        else:
            storage = default = float_dtype(storage, "accumulate_dtype")
        dtypes[path] = storage, default if sent is None else float_dtype(sent, "reduce_dtype")
    return dtypes


def as_array(gradient: Gradient, dtype: jnp.dtype) -> jax.Array:
    if isinstance(gradient, SplitArray):  # Its upper half is its bf16 value already.
        gradient = gradient.high if dtype == jnp.bfloat16 else widen(gradient)
    return gradient.astype(dtype)


def reduce(
    grads: Mapping[KeyPath, Gradient],
    specs: Mapping[KeyPath, ReduceSpec],
    axes: Axes,
    bucket_bytes: float = math.inf,
) -> Arrays:
    """Sums each gradient over those of the manual `axes` on which its parameter is replicated.

    If these include its ZeRO axes, each device gets only its shard of the sum.
    """
    with jax.named_scope("reduce_gradients"):
        arrays = {path: as_array(x, specs[path].dtype) for path, x in grads.items()}
        layouts = {path: specs[path].layout for path in arrays}
        groups: dict[tuple[Axes, Axes], Arrays] = defaultdict(dict)
        for path, layout in layouts.items():
            summed = tuple(axis for axis in axes if axis not in layout.param_axes)
            scattered = layout.zero_axes if set(layout.zero_axes) <= set(summed) else ()
            if summed:
                groups[summed, scattered][path] = arrays[path]
        for summed, scattered in sorted(groups, key=lambda key: bool(key[1])):  # All-reduces first.
            group = groups[summed, scattered]
            if not jax.sharding.get_abstract_mesh().are_all_axes_manual:
                # The other axes may shard these arrays, and flattening would gather them.
                for path, x in group.items():
                    arrays[path] = shards.reduce_scatter(x, summed, layouts[path])
                continue
            for bucket in _buckets(group, bucket_bytes):
                if scattered:
                    arrays |= _reduce_scatter(bucket, layouts, summed, scattered)
                else:
                    arrays |= _all_reduce(bucket, summed)
        return arrays


def _buckets(arrays: Arrays, capacity: float) -> list[Arrays]:
    """Groups small arrays that can be concatenated. A bucket closes at `capacity` bytes."""
    buckets: dict[Any, Arrays] = defaultdict(dict)
    filled: dict[Any, int] = defaultdict(int)
    for path, x in arrays.items():
        size, array_type = x.size * x.dtype.itemsize, (x.dtype, varying_axes(x))
        if size >= _UNBUCKETED_BYTES:
            buckets[path][path] = x
        else:
            buckets[array_type, filled[array_type] // capacity][path] = x
            filled[array_type] += size
    return list(buckets.values())


def _all_reduce(bucket: Arrays, axes: Axes) -> Arrays:
    flat = lax.psum(jnp.concatenate([x.ravel() for x in bucket.values()]), axes)
    return _unpack(flat, {path: x.shape for path, x in bucket.items()})


def _reduce_scatter(
    bucket: Arrays, layouts: Mapping[KeyPath, LeafLayout], summed: Axes, scattered: Axes
) -> Arrays:
    matrix = jnp.concatenate([_row_per_rank(x, layouts[path]) for path, x in bucket.items()], 1)
    row = lax.psum_scatter(matrix, scattered)
    row = lax.psum(row, tuple(axis for axis in summed if axis not in scattered))
    return _unpack(row, {path: layouts[path].shard_shape(x.shape) for path, x in bucket.items()})


def _row_per_rank(x: jax.Array, layout: LeafLayout) -> jax.Array:
    x = shards.pad(x, layout.dim, layout.padding)
    x = x.reshape(*x.shape[: layout.dim], layout.num_shards, -1)
    return jnp.moveaxis(x, layout.dim, 0).reshape(layout.num_shards, -1)


def _unpack(flat: jax.Array, shapes: Mapping[KeyPath, tuple[int, ...]]) -> Arrays:
    pieces = lax.split(flat, [math.prod(shape) for shape in shapes.values()])
    return {path: x.reshape(shapes[path]) for path, x in zip(shapes, pieces, strict=True)}
