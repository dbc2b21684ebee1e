"""Turns new 16-bit parameters into Optax updates, and checks that they were applied."""

from collections.abc import Sequence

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
    """The fp32 update that `optax.apply_updates` turns into `new`."""
    difference = new.astype(jnp.float32) - old.astype(jnp.float32)
    return jnp.where(difference == 0, jnp.float32(-0.0), difference)  # Keeps a zero's sign.


def no_change(param: jax.Array) -> jax.Array:
    """Minus zero, since adding zero would turn a parameter's -0 into 0."""
    return -jnp.zeros_like(param) if is_float(param) else jnp.zeros_like(param)


def applied(param: jax.Array, update: jax.Array) -> jax.Array:
    return optax.apply_updates(param.astype(jnp.float32), update).astype(param.dtype)


def reachable_remainder(old: jax.Array, new: jax.Array, remainder: jax.Array) -> jax.Array:
    """Zeroes the remainder where the sum cannot land on `new`, which is then tiny beside `old`."""
    lands = _bits(applied(old, as_update(old, new))) == _bits(new)
    return jnp.where(lands, remainder, jnp.int16(0))


def checksum(params: Sequence[jax.Array], axes: Sequence[Axes]) -> jax.Array:
    """A sum of hashes of the 16-bit parameters, the same on any mesh. `axes` divide each."""
    terms = [
        (param_axes, mix(value_bits(x)).sum(dtype=jnp.int32))
        for x, param_axes in zip(params, axes, strict=True)
        if x.dtype.itemsize == 2
    ]
    return shards.sum_over_mesh(terms, jnp.zeros((), jnp.int32))


def require_match(found: jax.Array, expected: jax.Array) -> jax.Array:
    """Returns 0, or fails: at once if it can, and otherwise when the program runs."""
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
