"""Computes cross entropy over a padded vocabulary that may be sharded over the tensor axis.

As in Megatron's vocab-parallel cross entropy, the logits are never gathered. The ranks exchange
three numbers per token: the largest logit, the sum of exponentials, and the target's logit.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxmp.mesh import TENSOR, manual_index, manual_size
from jaxmp.parallel.collectives import tensor_max, tensor_sum, with_reduced_gradient


def cross_entropy(
    logits: jax.Array, targets: jax.Array, vocab_size: int | None = None, *, split: bool = False
) -> jax.Array:
    """Returns each token's fp32 loss, from `logits` (..., vocabulary) and integer `targets` (...).

    Columns from `vocab_size` on are padding. With `split`, `logits` are this tensor rank's
    columns, as a split layer gives them. A target outside the vocabulary gives an infinite loss.

    >>> print(f"{cross_entropy(jnp.zeros(8), jnp.int32(0), vocab_size=5):.4f}")  # ln 5
    1.6094
    """
    if logits.shape[:-1] != targets.shape:
        raise ValueError(
            f"Logits of shape {logits.shape} need targets of shape {logits.shape[:-1]}, "
            f"not {targets.shape}."
        )
    if vocab_size is None:
        vocab_size = logits.shape[-1] * (manual_size(TENSOR) if split else 1)
    targets = jnp.asarray(targets, jnp.int32)
    in_vocabulary = (targets >= 0) & (targets < vocab_size)
    losses = _cross_entropy(Vocabulary(vocab_size, split), logits, targets)
    return jnp.where(in_vocabulary, with_reduced_gradient(losses) if split else losses, jnp.inf)


class Vocabulary(NamedTuple):
    size: int
    split: bool


def losses_and_dlogits(
    vocabulary: Vocabulary, logits: jax.Array, targets: jax.Array, factors: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Returns each token's loss, and the gradient of `factors` times the losses."""
    losses, saved = _forward(vocabulary, logits, targets)
    return losses, _backward(vocabulary, saved, factors)[0]


# The derivative is written out so that logits are never stored in fp32.
@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _cross_entropy(vocabulary: Vocabulary, logits: jax.Array, targets: jax.Array) -> jax.Array:
    return _forward(vocabulary, logits, targets)[0]


def _fp32_logits(
    vocabulary: Vocabulary, logits: jax.Array, targets: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Returns the logits in fp32 with the padding at minus infinity, and a mask of the targets."""
    width = logits.shape[-1]
    first = manual_index(TENSOR) * width if vocabulary.split else 0
    columns = lax.broadcast_to_rank(jnp.arange(width) + first, logits.ndim)
    logits32 = jnp.where(columns < vocabulary.size, logits.astype(jnp.float32), -jnp.inf)
    return logits32, columns == targets[..., None]


def _forward(vocabulary: Vocabulary, logits: jax.Array, targets: jax.Array) -> Any:
    logits32, is_target = _fp32_logits(vocabulary, logits, targets)
    maximum = tensor_max(logits32.max(-1)) if vocabulary.split else logits32.max(-1)
    sums = jnp.exp(logits32 - maximum[..., None]).sum(-1), jnp.where(is_target, logits32, 0).sum(-1)
    sum_exp, target_logit = tensor_sum(jnp.stack(sums)) if vocabulary.split else sums
    logsumexp = jnp.log(sum_exp) + maximum
    return logsumexp - target_logit, (logits, targets, logsumexp)


def _backward(vocabulary: Vocabulary, saved: Any, grad: jax.Array) -> tuple[jax.Array, None]:
    logits, targets, logsumexp = saved
    logits32, is_target = _fp32_logits(vocabulary, logits, targets)
    dlogits = jnp.exp(logits32 - logsumexp[..., None]) - is_target.astype(jnp.float32)
    return (dlogits * grad[..., None]).astype(logits.dtype), None


_cross_entropy.defvjp(_forward, _backward)
