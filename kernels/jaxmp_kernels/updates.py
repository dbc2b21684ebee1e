"""Expresses a new 16-bit parameter as an Optax update, which the caller adds to the old one.

`optax.apply_updates` adds an update to a parameter and rounds the sum. The state already holds the
new master weight, so that sum must be exactly the master's 16-bit value. The true fp32 step would
not give it: added to the old, rounded parameter, it would often round away. So the update is the
difference between the new and the old 16-bit value. For a small step it is zero or one unit in the
last place, which is why no later transformation in a chain may rescale it.

The same functions run inside the kernels.
"""

import jax
import jax.numpy as jnp
import numpy as np

from jaxmp_kernels.bits import half_bits

NO_CHANGE = np.float32(-0.0)  # Unlike +0.0, adding it keeps the sign of a zero.


def canonical_zero(x: jax.typing.ArrayLike) -> jax.Array:
    """Returns `x` with -0.0 in place of either zero."""
    # XLA may merge a +0.0 with the zeros from which a scan's gradient starts, and then store it.
    return jnp.where(x == NO_CHANGE, NO_CHANGE, x)


def as_update(old: jax.Array, new: jax.Array) -> jax.Array:
    """Returns the fp32 update with which `optax.apply_updates` turns `old` into `new`."""
    difference = new.astype(jnp.float32) - old.astype(jnp.float32)
    return canonical_zero(difference)


def applied(param: jax.Array, update: jax.Array) -> jax.Array:
    """Returns what `optax.apply_updates` makes of a 16-bit `param` and its fp32 `update`."""
    return (param.astype(jnp.float32) + update).astype(param.dtype)


def reachable_remainder(old: jax.Array, new: jax.Array, remainder: jax.Array) -> jax.Array:
    """Zeroes the remainder where `old + update` cannot equal `new`, as after a huge shrink."""
    is_exact = half_bits(applied(old, as_update(old, new))) == half_bits(new)
    return jnp.where(is_exact, remainder, jnp.int16(0))
