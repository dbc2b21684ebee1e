"""Computes cross entropy over a padded vocabulary that may be sharded over the tensor axis.

As in Megatron's vocab-parallel cross entropy, the logits are never gathered. The ranks exchange
three numbers per token: the largest logit, the sum of exponentials, and the target's logit.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxmp.mesh import TENSOR, manual_index, manual_size, varying_axes
from jaxmp.parallel.collectives import tensor_max, tensor_sum, with_reduced_gradient
from jaxmp_kernels import Implementation, softmax, softmax_xla
from jaxmp_kernels.softmax_xla import Statistics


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
    losses = _losses(Vocabulary(vocab_size, split), _XLA, logits, targets)
    return jnp.where(in_vocabulary, with_reduced_gradient(losses) if split else losses, jnp.inf)


class Vocabulary(NamedTuple):
    size: int
    split: bool


def fused_losses(
    vocabulary: Vocabulary, logits: jax.Array, targets: jax.Array, implementation: Implementation
) -> jax.Array:
    """Returns the losses of targets within the vocabulary, with a kernel for each direction."""
    return _losses(vocabulary, _kernels(implementation), logits, targets)


def losses_and_dlogits(
    vocabulary: Vocabulary,
    logits: jax.Array,
    targets: jax.Array,
    factors: jax.Array,
    implementation: Implementation,
) -> tuple[jax.Array, jax.Array]:
    """Returns each token's loss, and the gradient of `factors` times the losses."""
    if not vocabulary.split or (manual_size(TENSOR) == 1 and TENSOR not in varying_axes(logits)):
        return softmax.losses_and_dlogits(
            logits, targets, factors, vocabulary.size, implementation=implementation
        )
    passes = _kernels(implementation)
    losses, saved = _forward(vocabulary, passes, logits, targets)
    return losses, _backward(vocabulary, passes, saved, factors)[0]


class _Passes(NamedTuple):
    """Holds the passes over a rank's logits that come before and after the ranks' exchange."""

    statistics: Callable[..., tuple[Statistics, jax.Array]]
    dlogits: Callable[..., jax.Array]


_XLA = _Passes(softmax_xla.statistics_in_two_passes, softmax_xla.dlogits)


@functools.cache
def _kernels(implementation: Implementation) -> _Passes:
    return _Passes(
        functools.partial(softmax.softmax_statistics, implementation=implementation),
        functools.partial(softmax.dlogits, implementation=implementation),
    )


# The derivative is written out so that logits are never stored in fp32.
@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _losses(
    vocabulary: Vocabulary, passes: _Passes, logits: jax.Array, targets: jax.Array
) -> jax.Array:
    return _forward(vocabulary, passes, logits, targets)[0]


def _first_column(vocabulary: Vocabulary, logits: jax.Array) -> Any:
    return manual_index(TENSOR) * logits.shape[-1] if vocabulary.split else 0


def _forward(vocabulary: Vocabulary, passes: _Passes, logits: jax.Array, targets: jax.Array) -> Any:
    first = _first_column(vocabulary, logits)
    statistics, target_logits = passes.statistics(logits, targets - first, vocabulary.size - first)
    if vocabulary.split:
        maximum = tensor_max(statistics.maximum)
        sums = jnp.stack([statistics.sum_exp_below(maximum), target_logits])
        sum_exp, target_logits = tensor_sum(sums)
        statistics = Statistics(maximum, sum_exp)
    return statistics.losses(target_logits), (logits, targets, statistics)


def _backward(vocabulary: Vocabulary, passes: _Passes, saved: Any, grad: jax.Array) -> Any:
    logits, targets, statistics = saved
    first = _first_column(vocabulary, logits)
    return passes.dlogits(logits, targets - first, grad, vocabulary.size - first, statistics), None


_losses.defvjp(_forward, _backward)
