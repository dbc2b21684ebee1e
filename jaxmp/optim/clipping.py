"""Decides from the global gradient norm how to scale a step, and whether to skip it."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec as P

from jaxmp.optim import shards
from jaxmp.optim.layout import Layout, LeafLayout
from jaxmp_kernels import sum_squares
from jaxmp_kernels.remainder import Gradient


class Limits(NamedTuple):
    loss_scale: jax.Array | None
    clip_norm: jax.typing.ArrayLike | None


class Verdict(NamedTuple):
    grad_norm: jax.Array
    grad_scale: jax.Array
    """Unscales and clips."""
    skip: jax.Array


def judge(
    gradients: Sequence[Gradient], leaves: Sequence[LeafLayout], limits: Limits, may_skip: bool
) -> Verdict:
    """Takes each device's gradient shards; every device reaches the same verdict."""
    scale = jnp.float32(1) if limits.loss_scale is None else 1 / limits.loss_scale
    by_axes = defaultdict(list)
    for gradient, leaf in zip(gradients, leaves, strict=True):
        by_axes[leaf.state_axes].append(gradient)
    terms = [(axes, sum_squares(group, scale)) for axes, group in by_axes.items()]
    norm = jnp.sqrt(shards.sum_over_mesh(terms, jnp.float32(0)))
    if limits.clip_norm is not None:
        scale *= jnp.minimum(1, jnp.asarray(limits.clip_norm, jnp.float32) / norm)
    return Verdict(norm, scale, ~jnp.isfinite(norm) if may_skip else jnp.bool(False))


def judge_ahead(
    layout: Layout, params: list[jax.Array], grads: list[Gradient], limits: Limits, may_skip: bool
) -> Verdict | None:
    """From whole arrays, for a step in several groups. A single group judges for itself."""
    if len(layout.groups) == 1:
        return None

    def on_device(params: list[jax.Array], grads: list[Gradient], limits: Limits) -> Verdict:
        own = list(map(shards.gradient_shard, grads, params, layout.leaves))
        return judge(own, layout.leaves, limits, may_skip)

    in_specs = (layout.param_specs, layout.state_specs, P())
    return layout.per_device(on_device, in_specs, P())(params, grads, limits)


def unless_skipped[T](skip: jax.typing.ArrayLike, old: T, new: T) -> T:
    return jax.tree.map(lambda before, after: jnp.where(skip, before, after), old, new)
