"""Computes cross entropy in XLA, as the reference for the kernels in `softmax.py`."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jaxmp_kernels import backend

# It stands for the maximum of no logits. Minus infinity would give NaN when it is subtracted.
LOWEST = float(jnp.finfo(jnp.float32).min)
_LOGITS_PER_MERGE = 4


class Statistics(NamedTuple):
    """Holds each row's largest logit, and its sum of `exp(logit - maximum)`, in fp32."""

    maximum: jax.Array
    sum_exp: jax.Array

    def sum_exp_below(self, maximum: jax.Array) -> jax.Array:
        """Returns the sum for a larger `maximum`, so that it can be added to other columns'."""
        return self.sum_exp * jnp.exp(self.maximum - maximum)

    def losses(self, target_logits: jax.Array) -> jax.Array:
        return jnp.log(self.sum_exp) + (self.maximum - target_logits)


def _columns(logits: jax.Array) -> jax.Array:
    return lax.broadcast_to_rank(jnp.arange(logits.shape[-1]), logits.ndim)


def _fp32_logits(logits: jax.Array, vocab_size: ArrayLike) -> jax.Array:
    """Returns the logits in fp32, with the padding at minus infinity."""
    return jnp.where(_columns(logits) < vocab_size, logits.astype(jnp.float32), -jnp.inf)


def gather_targets(logits: jax.Array, targets: jax.Array) -> jax.Array:
    picked = jnp.take_along_axis(logits, targets[..., None], -1, mode="clip")[..., 0]
    return jnp.where((targets >= 0) & (targets < logits.shape[-1]), picked.astype(jnp.float32), 0)


def statistics_in_two_passes(
    logits: jax.Array, targets: jax.Array, vocab_size: jax.Array
) -> tuple[Statistics, jax.Array]:
    """Does the work of `softmax.softmax_statistics`, on logits with any sharding."""
    x, is_target = _fp32_logits(logits, vocab_size), _columns(logits) == targets[..., None]
    maximum = x.max(-1, initial=LOWEST)
    sum_exp = jnp.exp(x - maximum[..., None]).sum(-1)
    return Statistics(maximum, sum_exp), jnp.where(is_target, x, 0).sum(-1)


def running_statistics(logits: jax.Array, vocab_size: ArrayLike) -> Statistics:
    """Takes the maximum and the sum in one XLA reduction, as an online softmax does."""

    def merge(a: Any, b: Any) -> tuple[jax.Array, jax.Array]:
        maximum, is_first = jnp.maximum(a[0], b[0]), a[0] > b[0]
        factor = jnp.exp(jnp.minimum(a[0], b[0]) - maximum)
        return maximum, jnp.where(is_first, a[1], b[1]) + jnp.where(is_first, b[1], a[1]) * factor

    # A merge for every logit would be slower than the memory, so each takes a few.
    slices = jnp.split(_fp32_logits(logits, vocab_size), _LOGITS_PER_MERGE, -1)
    maxima = jnp.maximum(functools.reduce(jnp.maximum, slices), LOWEST)
    sums = functools.reduce(jnp.add, [jnp.exp(x - maxima) for x in slices])
    start = np.float32(LOWEST), np.float32(0)
    return Statistics(*lax.reduce((maxima, sums), start, merge, (logits.ndim - 1,)))


def local_statistics(
    logits: jax.Array, targets: jax.Array, vocab_size: jax.Array
) -> tuple[Statistics, jax.Array]:
    """Takes one pass on a GPU, and two on a CPU, which would not vectorize the merges."""
    is_gpu = backend.is_local(logits) and backend.target(logits).capability is not None
    if not is_gpu or logits.shape[-1] % _LOGITS_PER_MERGE:
        return statistics_in_two_passes(logits, targets, vocab_size)
    return running_statistics(logits, vocab_size), gather_targets(logits, targets)


def dlogits(
    logits: jax.Array,
    targets: jax.Array,
    factors: jax.Array,
    vocab_size: jax.Array,
    statistics: Statistics,
) -> jax.Array:
    x, is_target = _fp32_logits(logits, vocab_size), _columns(logits) == targets[..., None]
    scaled = jnp.exp(x - statistics.maximum[..., None]) * (factors / statistics.sum_exp)[..., None]
    return (scaled - jnp.where(is_target, factors[..., None], 0)).astype(logits.dtype)


def losses_and_dlogits(
    logits: jax.Array, targets: jax.Array, factors: jax.Array, vocab_size: jax.Array
) -> tuple[jax.Array, jax.Array]:
    statistics, target_logits = local_statistics(logits, targets, vocab_size)
    losses = statistics.losses(target_logits)
    return losses, dlogits(logits, targets, factors, vocab_size, statistics)
