"""Tells one base model from another by its weights, as a run holds them, on any mesh.

Devices hash each row where it lies, and the host hashes the rows. It guards against mistakes, not
against forgery. Checkpoints store the result, so it must never change.
"""

import hashlib
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from jaxmp.parallel.host_weights import Weights, cast
from jaxmp.utils.trees import KeyPath
from jaxmp_kernels.rounding import mix


def of_weights(weights: Weights, dtype: Any) -> str:
    """Of stored weights that a run rounded to `dtype`."""
    with jax.set_mesh(None):
        return of_sums(
            {p: row_sums(cast(cast(x, np.float32, p), dtype, p)) for p, x in weights.items()}
        )


def of_sums(sums: Mapping[KeyPath, np.ndarray]) -> str:
    digest = hashlib.sha256()
    for path in sorted(sums):
        digest.update(".".join(path).encode() + sums[path].astype("<i4").tobytes())
    return digest.hexdigest()


def row_sums(x: Any) -> np.ndarray:
    sharding = getattr(x, "sharding", None)
    whole = NamedSharding(sharding.mesh, P()) if isinstance(sharding, NamedSharding) else None
    return np.asarray(jax.jit(_row_sums, out_shardings=whole)(x))


def _row_sums(x: jax.Array) -> jax.Array:
    x = jnp.atleast_1d(x)
    bits = lax.bitcast_convert_type(x, jnp.dtype(f"int{8 * x.dtype.itemsize}")).astype(jnp.int32)
    columns = jnp.arange(x.size // len(x), dtype=jnp.int32).reshape(1, *x.shape[1:])
    return (mix(bits) * (mix(columns) | 1)).sum(tuple(range(1, x.ndim)), jnp.int32)
