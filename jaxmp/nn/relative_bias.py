"""Defines T5's relative position bias, which is added to attention scores."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax

from jaxmp.nn import initializers
from jaxmp.policy import Policy
from jaxmp.utils.ranges import Range
from jaxmp_kernels.attention import Diagonals


class RelativePositionBias(nnx.Module):
    """Learns one bias per head and bucket of query-key distances. The tensor axis shards the heads.

    Half of the buckets hold one distance each. The others grow logarithmically, up to
    `max_distance`. Unless `causal`, each direction gets half of all buckets.
    """

    def __init__(
        self,
        heads: int,
        *,
        policy: Policy,
        rngs: nnx.Rngs,
        causal: bool,
        buckets: int = 32,
        max_distance: int = 128,
        init_std: float = 0.02,
    ) -> None:
        check_buckets(buckets, max_distance)
        self.policy = policy
        self.causal, self.buckets, self.max_distance = causal, buckets, max_distance
        self.weight = initializers.normal(rngs.params(), (buckets, heads), init_std, policy, 1)

    def __call__(self, queries: int, keys: int, first: jax.Array | int = 0) -> jax.Array:
        """Returns (local heads, queries, keys) in fp32. `first` is the first query's position."""
        return self.diagonals(queries, keys, first).dense()

    def diagonals(self, queries: int, keys: int, first: jax.Array | int = 0) -> Diagonals:
        """Returns the same bias in linear memory, in a form that jaxmp's own attention takes."""
        offsets = jnp.arange(1 - queries, keys) - first
        one_hot = jax.nn.one_hot(self._buckets_of(offsets), self.buckets, dtype=jnp.float32)
        weight = self.weight.read(jnp.float32)
        values = jnp.einsum("bh,db->hd", weight, one_hot, precision=lax.Precision.HIGHEST)
        return Diagonals(values, queries)

    def _buckets_of(self, offsets: jax.Array) -> jax.Array:
        """Returns the bucket of each offset, which is a key's position minus the query's."""
        each_way = self.buckets if self.causal else self.buckets // 2
        distances = jnp.maximum(-offsets, 0) if self.causal else jnp.abs(offsets)
        table = jnp.asarray(_bucket_table(each_way, self.max_distance))
        buckets = table[jnp.minimum(distances, self.max_distance)]
        return buckets if self.causal else jnp.where(offsets > 0, buckets + each_way, buckets)


def check_buckets(buckets: int, max_distance: int) -> None:
    Range(at_least=4).check("buckets", buckets, "The number of position buckets")
    Range(above=buckets // 2).check(
        "max_distance", max_distance, f"With {buckets} buckets, the largest distance"
    )


def _bucket_table(buckets: int, max_distance: int) -> np.ndarray:
    """Returns the bucket of each distance up to `max_distance`."""
    # This is fp32 on the host, so that a distance on a boundary falls as it did in pretraining.
    exact, distances = buckets // 2, np.arange(max_distance + 1)
    ratios = (np.maximum(distances, exact) / exact).astype(np.float32)
    logs = np.log(ratios, dtype=np.float64).astype(np.float32)
    steps = logs / np.float32(math.log(max_distance / exact)) * np.float32(buckets - exact)
    far = np.minimum(exact + steps.astype(np.int32), buckets - 1)
    return np.where(distances < exact, distances, far).astype(np.int32)
