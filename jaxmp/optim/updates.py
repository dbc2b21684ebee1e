"""Checks that the caller applied the Optax updates, which `jaxmp_kernels.updates` defines."""

from collections.abc import Iterable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxmp.optim import shards
from jaxmp.optim.layout import Axes
from jaxmp.policy import is_float
from jaxmp_kernels.bits import value_bits
from jaxmp_kernels.rounding import mix


def no_change(param: jax.Array) -> jax.Array:
    """Returns an update of -0.0, since adding +0.0 would turn a parameter's -0.0 into +0.0."""
    return -jnp.zeros_like(param) if is_float(param) else jnp.zeros_like(param)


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
