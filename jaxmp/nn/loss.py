"""Cross entropy over a padded vocabulary that may be split over the tensor axis."""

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
    """Each token's loss in fp32, from `logits` (..., vocabulary) and integer `targets` (...).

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
    known = (targets >= 0) & (targets < vocab_size)
    losses = _cross_entropy(Vocabulary(vocab_size, split), logits, targets)
    return jnp.where(known, with_reduced_gradient(losses) if split else losses, jnp.inf)


class Vocabulary(NamedTuple):
    size: int
    split: bool


def losses_and_dlogits(
    vocabulary: Vocabulary, logits: jax.Array, targets: jax.Array, factors: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Each token's loss, and the gradient of `factors` times the losses."""
    losses, saved = _forward(vocabulary, logits, targets)
    return losses, _backward(vocabulary, saved, factors)[0]


# The derivative is written out so that logits are never stored in fp32.
@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _cross_entropy(vocabulary: Vocabulary, logits: jax.Array, targets: jax.Array) -> jax.Array:
    return _forward(vocabulary, logits, targets)[0]


def _widen(
    vocabulary: Vocabulary, logits: jax.Array, targets: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """fp32 logits with the padding at minus infinity, and where the targets are."""
    width = logits.shape[-1]
    first = manual_index(TENSOR) * width if vocabulary.split else 0
    columns = lax.broadcast_to_rank(jnp.arange(width) + first, logits.ndim)
    wide = jnp.where(columns < vocabulary.size, logits.astype(jnp.float32), -jnp.inf)
    return wide, columns == targets[..., None]


def _forward(vocabulary: Vocabulary, logits: jax.Array, targets: jax.Array) -> Any:
    wide, is_target = _widen(vocabulary, logits, targets)
    peak = tensor_max(wide.max(-1)) if vocabulary.split else wide.max(-1)
    sums = jnp.exp(wide - peak[..., None]).sum(-1), jnp.where(is_target, wide, 0).sum(-1)
    total, target_logit = tensor_sum(jnp.stack(sums)) if vocabulary.split else sums
    log_total = jnp.log(total) + peak
    return log_total - target_logit, (logits, targets, log_total)


def _backward(vocabulary: Vocabulary, saved: Any, grad: jax.Array) -> tuple[jax.Array, None]:
    logits, targets, log_total = saved
    wide, is_target = _widen(vocabulary, logits, targets)
    slope = jnp.exp(wide - log_total[..., None]) - is_target.astype(jnp.float32)
    return (slope * grad[..., None]).astype(logits.dtype), None


_cross_entropy.defvjp(_forward, _backward)
