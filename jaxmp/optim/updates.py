"""Turns new 16-bit parameters into Optax updates, and checks that they were applied.

`optax.apply_updates` adds an update to a parameter and rounds the sum. The state already holds the
new master weight, so that sum must be exactly the master's 16-bit value. The true fp32 step would
not give it: added to the old, rounded parameter, it would often round away. So the update is the
difference between the new and the old 16-bit value. For a small step it is zero or one unit in the
last place, which is why no later transformation in a chain may rescale it.
"""

from collections.abc import Iterable

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

from jaxmp.optim import shards
from jaxmp.optim.layout import Axes
from jaxmp.policy import is_float
from jaxmp_kernels.rounding import mix


def as_update(old: jax.Array, new: jax.Array) -> jax.Array:
    """Returns the fp32 update with which `optax.apply_updates` turns `old` into `new`."""
    difference = new.astype(jnp.float32) - old.astype(jnp.float32)
    return jnp.where(difference == 0, jnp.float32(-0.0), difference)  # See `no_change`.


def no_change(param: jax.Array) -> jax.Array:
    """Returns an update of -0.0, since adding +0.0 would turn a parameter's -0.0 into +0.0."""
    return -jnp.zeros_like(param) if is_float(param) else jnp.zeros_like(param)


def applied(param: jax.Array, update: jax.Array) -> jax.Array:
    return optax.apply_updates(param.astype(jnp.float32), update).astype(param.dtype)


def reachable_remainder(old: jax.Array, new: jax.Array, remainder: jax.Array) -> jax.Array:
    """Zeroes the remainder where `old + update` cannot equal `new`, as after a huge shrink."""
    is_exact = _bits(applied(old, as_update(old, new))) == _bits(new)
    return jnp.where(is_exact, remainder, jnp.int16(0))


def checksum(params: Iterable[tuple[Axes, jax.Array]]) -> jax.Array:
    """Hashes the 16-bit `params`, each given with the axes that shard it, alike on any mesh."""
    halves = [(axes, x) for axes, x in params if x.dtype.itemsize == 2]
    sums = [(axes, mix(value_bits(x)).sum(dtype=jnp.int32)) for axes, x in halves]
    return shards.sum_over_mesh(sums, jnp.zeros((), jnp.int32))


def require_match(found: jax.Array, expected: jax.Array) -> jax.Array:
    """Returns 0 if the checksums match. A mismatch raises at once, or under jit at run time."""
    matches = found == expected
    if not isinstance(matches, jax.core.Tracer):
        return jnp.asarray(_zero_or_raise(matches))

    def on_host() -> jax.Array:
        result = jax.ShapeDtypeStruct((), jnp.int32)
        return jax.pure_callback(_zero_or_raise, result, matches, vmap_method="sequential")

    return lax.cond(matches, lambda: jnp.zeros((), jnp.int32), on_host)


def _zero_or_raise(matches: jax.Array) -> np.int32:
    if matches:  # Under vmap both branches of a cond run.
        return np.int32(0)
    raise ValueError(
        "check_params: the parameters are not those that the last step produced, so their master "
        "weights are stale. Put the jaxmp optimizer last in its optax.chain (or wrap the chain in "
        "jaxmp.with_master_weights), apply each update once, and change weights with "
        "jaxmp.set_master_params."
    )


def value_bits(x: jax.Array) -> jax.Array:
    """Returns the bits of a 16-bit array, with those of 0 in place of those of -0."""
    return jnp.where(_bits(x) == -0x8000, 0, _bits(x))


def _bits(x: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(x, jnp.int16).astype(jnp.int32)
