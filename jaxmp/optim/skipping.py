"""Skips a step for a whole Optax chain, and not only for the jaxmp optimizer in it.

Otherwise a transformation before it, such as `optax.ema`, would keep an overflowed gradient
forever, and one after it would count a step that was never taken.
"""

import jax
import jax.numpy as jnp

from jaxmp.optim import clipping, loss_scale, shards
from jaxmp.optim.chains import ChainOptions
from jaxmp.optim.state import State, find_states, is_state, map_states
from jaxmp.policy import is_float
from jaxmp.utils.trees import PyTree


def undo_if_needed(
    old: PyTree, new: PyTree, grad_norm: jax.Array, options: ChainOptions
) -> tuple[jax.Array, PyTree]:
    """Returns whether to skip the step that took a chain from `old` to `new`, and the state.

    On a skip, that is `old` with the skip counted and the scale updated. `grad_norm` is that of the
    gradients that went into the chain. A jaxmp optimizer may not have seen them: `optax.clip` makes
    an infinity finite, and `optax.MultiSteps` holds it back.
    """
    pairs = list(zip(find_states(old), find_states(new), strict=True))
    skipped = jnp.array([after.skipped > before.skipped for before, after in pairs]).any()
    found_inf = ~jnp.isfinite(grad_norm)
    # A loss scale must fall, even if the chain hides the overflow. Without one, a chain that
    # repairs such gradients in time, as `optax.zero_nans` does, may take its step.
    if not any(before.loss_scale for before, _ in pairs):
        found_inf &= _became_nonfinite(old, new)
    skip = skipped | found_inf

    def count_skip(before: State, after: State) -> State:
        scale = after.loss_scale
        if before.loss_scale is not None and options.dynamic_scale is not None:
            scale = loss_scale.next_state(options.dynamic_scale, before.loss_scale, skip)
        return before._replace(
            skipped=before.skipped + 1,
            grad_norm=jnp.where(after.skipped > before.skipped, after.grad_norm, grad_norm),
            loss_scale=scale,
        )

    return skip, clipping.unless_skipped(skip, map_states(count_skip, old, new), new)


def _became_nonfinite(old: PyTree, new: PyTree) -> jax.Array:
    """Returns whether an array in another transformation's state now has a non-finite norm."""

    def is_finite(x: jax.Array) -> jax.Array:
        return jnp.isfinite(jnp.square(x.astype(jnp.float32)).sum())

    leaves = (jax.tree.leaves(state, is_state) for state in (old, new))
    manual_axes = jax.sharding.get_abstract_mesh().manual_axes
    became_nonfinite = [
        (manual_axes, (is_finite(before) & ~is_finite(after)).astype(jnp.int32))
        for before, after in zip(*leaves, strict=True)
        if not is_state(before) and is_float(before)
    ]
    return shards.sum_over_mesh(became_nonfinite, jnp.int32(0)) > 0
