"""Computes attention in XLA, which stores the whole matrix of scores."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp

from jaxmp_kernels.attention.operands import Operands, Settings, dense
from jaxmp_kernels.dropout import is_kept
from jaxmp_kernels.hardware import matmul_precision

# The score of padding is finite, so that a row of nothing but padding gives no NaN.
_MASKED_SCORE = -1e30


def attention(
    settings: Settings,
    operands: Operands,
    drop: Callable[[jax.Array], jax.Array],
    query_offset: jax.Array | int = 0,
) -> jax.Array:
    """Returns `drop(softmax(scores)) @ value`. The first query is at the key `query_offset`."""
    query, key, value, *_ = operands
    probabilities = drop(jax.nn.softmax(_scores(settings, operands, query_offset)))
    g, group = _group(operands)
    shape = len(query), key.shape[2], *group, *probabilities.shape[2:]
    grouped = probabilities.astype(value.dtype).reshape(shape)
    return _einsum(f"bh{g}qk,bkhd->bqh{g}d", grouped, value).reshape(query.shape)


def forward(settings: Settings, operands: Operands) -> tuple[jax.Array, jax.Array]:
    """Returns what the forward kernel does."""
    output = attention(settings, operands, functools.partial(_drop, settings, operands.seeds))
    return output, jax.nn.logsumexp(_scores(settings, operands), -1)


def backward(
    settings: Settings, operands: Operands, results: tuple[jax.Array, jax.Array], grad: jax.Array
) -> Operands:
    """Returns what the backward kernel does. It computes the forward pass's `results` again."""

    def output(learned: Operands) -> jax.Array:
        return forward(settings, learned._replace(mask=operands.mask, seeds=operands.seeds))[0]

    return jax.vjp(output, operands._replace(mask=None, seeds=None))[1](grad)[0]


def _scores(settings: Settings, operands: Operands, query_offset: jax.Array | int = 0) -> jax.Array:
    query, key, _, mask, bias, _ = operands
    (batch, queries, heads, _), (_, keys, key_heads, _) = query.shape, key.shape
    g, group = _group(operands)
    grouped = query.reshape(batch, queries, key_heads, *group, -1)
    scores = _einsum(f"bqh{g}d,bkhd->bh{g}qk", grouped, key, jnp.float32)
    scores = scores.reshape(batch, heads, queries, keys) * settings.scale
    if bias is not None:
        scores += dense(bias)[None].astype(jnp.float32)
    if mask is not None:
        scores = jnp.where(mask.dense()[:, None], scores, _MASKED_SCORE)
    if settings.causal:
        is_past = jnp.arange(keys)[None] <= query_offset + jnp.arange(queries)[:, None]
        scores = jnp.where(is_past[None, None], scores, -jnp.inf)
    return scores


def _drop(settings: Settings, seeds: jax.Array | None, probabilities: jax.Array) -> jax.Array:
    if seeds is None:
        return probabilities
    (*_, queries, keys), rate = probabilities.shape, settings.dropout_rate
    index = jnp.arange(queries * keys, dtype=jnp.uint32).reshape(1, 1, queries, keys)
    kept = is_kept(rate, seeds[..., 0, None, None], seeds[..., 1, None, None], index)
    return jnp.where(kept, probabilities / (1 - rate), 0)


def _group(operands: Operands) -> tuple[str, tuple[int, ...]]:
    """Returns the letter and size of an axis for a group's query heads, if there are groups.

    With that axis, the group's keys and values are not copied for each head.
    """
    size = operands.query.shape[2] // operands.key.shape[2]
    return ("", ()) if size == 1 else ("g", (size,))


def _einsum(spec: str, a: jax.Array, b: jax.Array, dtype: jnp.dtype | None = None) -> jax.Array:
    return jnp.einsum(spec, a, b, precision=matmul_precision(a.dtype), preferred_element_type=dtype)
