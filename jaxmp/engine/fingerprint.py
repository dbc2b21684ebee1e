"""Identifies a base model by a hash of its weights that is the same on any mesh.

A row's hash is an int32 sum, which no sharding can change, so the devices compute it in place. The
host then takes the SHA-256 of the row hashes. That catches mistakes, not forgery. Checkpoints store
the result, so the method must never change.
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
    """Returns the fingerprint that host weights have once a run has rounded them to `dtype`."""
    with jax.set_mesh(None):
        hashes = {p: hash_rows(cast(cast(x, np.float32, p), dtype, p)) for p, x in weights.items()}
    return of_row_hashes(hashes)


def of_row_hashes(hashes: Mapping[KeyPath, np.ndarray]) -> str:
    digest = hashlib.sha256()
    for path in sorted(hashes):
        digest.update(".".join(path).encode() + hashes[path].astype("<i4").tobytes())
    return digest.hexdigest()


def hash_rows(x: Any) -> np.ndarray:
    sharding = getattr(x, "sharding", None)
    replicated = NamedSharding(sharding.mesh, P()) if isinstance(sharding, NamedSharding) else None
    return np.asarray(jax.jit(_hash_rows, out_shardings=replicated)(x))


def _hash_rows(x: jax.Array) -> jax.Array:
    x = jnp.atleast_1d(x)
    bits = lax.bitcast_convert_type(x, jnp.dtype(f"int{8 * x.dtype.itemsize}")).astype(jnp.int32)
    columns = jnp.arange(x.size // len(x), dtype=jnp.int32).reshape(1, *x.shape[1:])
    return (mix(bits) * (mix(columns) | 1)).sum(tuple(range(1, x.ndim)), jnp.int32)
