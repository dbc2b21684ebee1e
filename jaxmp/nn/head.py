"""The output head and its loss, a chunk of tokens at a time, so that logits are never whole.

A chunk's gradients are taken while its logits exist, in the forward pass. The backward pass only
multiplies them by the loss's gradient, and nothing is computed twice.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from jaxmp.mesh import TENSOR, manual_size, mark_varying, varying_axes
from jaxmp.nn import kernels, matmuls
from jaxmp.nn.embedding import Embedding
from jaxmp.nn.loss import Vocabulary, cross_entropy, losses_and_dlogits
from jaxmp.parallel.collectives import enter_tensor_region, with_reduced_gradient
from jaxmp_kernels import Implementation, backend, choices, softmax

CHUNK_LOGITS = 280_000_000
"""With 50,000 tokens and 768 features, a chunk's narrow product then fills an H100 once."""
_MOST_CHUNKS = 32
_ROW_MULTIPLE = 128
_FP16_BOOST = 2.0**12
"""Keeps small probabilities above fp16's floor. The loss scale comes too late for that."""


def head_loss(
    table: Embedding, x: jax.Array, targets: jax.Array, mask: jax.Array | None = None
) -> jax.Array:
    """The sum of the cross entropies of `table.logits(x)`, where `mask` is true.

    A target outside the vocabulary gives an infinite loss. On a mesh, only within a `shard_map`
    over all axes are the logits cut into chunks, and never if the table overrides `logits`.
    """
    is_custom = kernels.overrides(table, Embedding, "logits")
    if is_custom or not backend.is_local(x, targets, table.weight.get_value()):
        return summed_loss(table.logits(x), targets, mask, Vocabulary(table.size, table.split))
    if x.shape != (*targets.shape, table.weight.shape[1]):
        raise ValueError(
            f"Features of shape {x.shape} need targets of shape {x.shape[:-1]} and a table of "
            f"{x.shape[-1]} features, not {targets.shape} and {table.weight.shape[1]}."
        )
    counts = jnp.broadcast_to(True if mask is None else mask.astype(bool), targets.shape).ravel()
    targets = jnp.asarray(targets, jnp.int32).ravel()
    known = (targets >= 0) & (targets < table.size)
    x = (enter_tensor_region(x) if table.split else x).astype(table.policy.compute_dtype)
    x = mark_varying(x, varying_axes(known & counts))
    value, sink = table.weight.operands(beside=x)
    x = mark_varying(x, varying_axes(value)).reshape(-1, x.shape[-1])
    kind = _Kind(
        Vocabulary(table.size, table.split),
        None if table.weight.is_frozen else table.policy.grad_dtype,
        sink.dtype,
        kernels.implementation(),
    )
    bias = None if table.bias is None else table.bias.read(jnp.float32, beside=x)
    total = _loss(kind, _Tokens(x, jnp.where(known, targets, 0), counts & known), value, sink, bias)
    total = with_reduced_gradient(total) if table.split else total
    return total + jnp.where(jnp.any(counts & ~known), jnp.inf, 0.0)


def summed_loss(
    logits: jax.Array, targets: jax.Array, mask: jax.Array | None, vocabulary: Vocabulary
) -> jax.Array:
    """`head_loss`, from whole logits."""
    unsupported = "needs jaxmp's own output head, whose logits it takes in chunks"
    choices.note(softmax.KERNEL, unsupported if backend.is_local(logits) else backend.NOT_LOCAL)
    losses = cross_entropy(logits, targets, vocabulary.size, split=vocabulary.split)
    return (losses if mask is None else jnp.where(mask, losses, 0)).sum()


class _Kind(NamedTuple):
    vocabulary: Vocabulary
    grad_dtype: DTypeLike | None
    """None for a frozen table."""
    sink_dtype: jnp.dtype
    implementation: Implementation


class _Tokens(NamedTuple):
    x: jax.Array
    targets: jax.Array
    counts: jax.Array


def _over_chunks(
    step: Callable[[Any, _Tokens], tuple[Any, Any]], tokens: _Tokens, columns: int
) -> tuple[Any, Any]:
    """A scan from None, whose outputs have a row for each token."""
    rows = len(tokens.x)
    count = min(max(math.ceil(rows * columns / CHUNK_LOGITS), 1), _MOST_CHUNKS)
    size = math.ceil(max(rows, 1) / (count * _ROW_MULTIPLE)) * _ROW_MULTIPLE
    sums, outputs = None, []
    for start in range(0, max(rows, 1), size):
        sums, output = step(sums, _Tokens(*(a[start : start + size] for a in tokens)))
        if size < rows:  # Or XLA may keep several chunks' logits.
            tokens, sums, output = lax.optimization_barrier((tokens, sums, output))
        outputs.append(output)
    return sums, jax.tree.map(lambda *parts: jnp.concatenate(parts), *outputs)


def _boost(x: jax.Array) -> float:
    return _FP16_BOOST if x.dtype == jnp.float16 else 1.0


def _logits(x: jax.Array, table: jax.Array, bias: jax.Array | None) -> jax.Array:
    logits = matmuls.contract(x, 1, table, 1, x.dtype)
    return logits if bias is None else logits + bias.astype(x.dtype)[None]


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _loss(
    kind: _Kind, tokens: _Tokens, value: jax.Array, sink: jax.Array, bias: jax.Array | None
) -> jax.Array:
    table = value.astype(tokens.x.dtype)

    def step(_: None, chunk: _Tokens) -> tuple[None, jax.Array]:
        logits, (size, split) = _logits(chunk.x, table, bias), kind.vocabulary
        return None, cross_entropy(logits, chunk.targets, size, split=split)

    return jnp.where(tokens.counts, _over_chunks(step, tokens, len(table))[1], 0).sum()


def _forward(
    kind: _Kind, tokens: _Tokens, value: jax.Array, sink: jax.Array, bias: jax.Array | None
) -> Any:
    table, boost, frozen = value.astype(tokens.x.dtype), _boost(tokens.x), kind.grad_dtype is None

    def step(sums: Any, chunk: _Tokens) -> tuple[Any, Any]:
        arguments = (
            _logits(chunk.x, table, bias),
            chunk.targets,
            jnp.where(chunk.counts, boost, 0.0),
        )
        if kind.vocabulary.split and (manual_size(TENSOR) > 1 or TENSOR in varying_axes(chunk.x)):
            choices.note(softmax.KERNEL, "needs whole rows of logits, which the tensor axis splits")
            losses, dlogits = losses_and_dlogits(kind.vocabulary, *arguments)
        else:
            losses, dlogits = softmax.losses_and_dlogits(
                *arguments, kind.vocabulary.size, implementation=kind.implementation
            )
        terms = (
            None if frozen else matmuls.contract(dlogits, 0, chunk.x, 0, jnp.float32),
            None if bias is None else dlogits.astype(jnp.float32).sum(0),
        )
        x_grad = matmuls.contract(dlogits, 1, table, 0, jnp.float32)
        return terms if sums is None else jax.tree.map(jnp.add, terms, sums), (losses, x_grad)

    sums, (losses, x_grad) = _over_chunks(step, tokens, len(table))
    return jnp.where(tokens.counts, losses, 0).sum(), (x_grad, *sums, tokens.x[:0])


def _backward(kind: _Kind, saved: Any, grad: jax.Array) -> Any:
    *unit_grads, like = saved
    x_grad, table_grad, bias_grad = jax.tree.map(lambda a: a * (grad / _boost(like)), unit_grads)
    if table_grad is not None:
        table_grad = table_grad.astype(kind.grad_dtype).astype(kind.sink_dtype)
    return _Tokens(x_grad.astype(like.dtype), None, None), None, table_grad, bias_grad  # type: ignore[arg-type]


_loss.defvjp(_forward, _backward)
