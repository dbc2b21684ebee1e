"""Unscales and clips the gradients, and checks them for inf and NaN, all from one global norm.

The gradients are not rewritten. The result is one factor, which the update multiplies them by as it
reads them. One inf or NaN makes the norm non-finite, so `found_inf` needs no pass of its own.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec as P

from jaxmp.optim import shards
from jaxmp.optim.layout import Layout, LeafLayout
from jaxmp_kernels import sum_squares
from jaxmp_kernels.remainder import Gradient


class ClipSettings(NamedTuple):
    loss_scale: jax.Array | None
    clip_norm: jax.typing.ArrayLike | None


class ClipResult(NamedTuple):
    """`grad_norm` is that of the unscaled gradients, and `grad_scale` unscales and clips them."""

    grad_norm: jax.Array
    grad_scale: jax.Array
    found_inf: jax.Array


def unscale_and_clip(
    grads: Sequence[Gradient], layouts: Sequence[LeafLayout], settings: ClipSettings, may_skip: bool
) -> ClipResult:
    """Takes each device's gradient shards, and returns the same result on every device."""
    scale = jnp.float32(1) if settings.loss_scale is None else 1 / settings.loss_scale
    by_axes = defaultdict(list)
    for grad, layout in zip(grads, layouts, strict=True):
        by_axes[layout.state_axes].append(grad)
    squares = [(axes, sum_squares(arrays, scale)) for axes, arrays in by_axes.items()]
    norm = jnp.sqrt(shards.sum_over_mesh(squares, jnp.float32(0)))
    if settings.clip_norm is not None:
        scale *= jnp.minimum(1, jnp.asarray(settings.clip_norm, jnp.float32) / norm)
    return ClipResult(norm, scale, ~jnp.isfinite(norm) if may_skip else jnp.bool(False))


def across_buckets(
    layout: Layout, params: list[Any], grads: list[Gradient], settings: ClipSettings, may_skip: bool
) -> ClipResult | None:
    """Runs `unscale_and_clip` on global arrays, ahead of a step that has several `layout.buckets`.

    It returns None for a single bucket, which sees every gradient within its own `shard_map`.
    """
    if len(layout.buckets) == 1:
        return None

    def on_device(params: list[jax.Array], grads: list[Gradient], settings: ClipSettings) -> Any:
        local = list(map(shards.gradient_shard, grads, params, layout.leaves))
        return unscale_and_clip(local, layout.leaves, settings, may_skip)

    in_specs = (layout.param_specs, layout.state_specs, P())
    return layout.per_device(on_device, in_specs, P())(params, grads, settings)


def unless_skipped[T](skip: jax.typing.ArrayLike, old: T, new: T) -> T:
    return jax.tree.map(lambda before, after: jnp.where(skip, before, after), old, new)
