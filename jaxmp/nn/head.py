"""Computes the LM head and its cross entropy in chunks of tokens, never holding all the logits.

The logits, (tokens, vocabulary), are usually a step's largest array. But the loss is a sum over
tokens, so a chunk's gradients are known, up to one scalar factor, as soon as its logits are. The
forward pass therefore computes each chunk's logits, losses and dlogits, turns the dlogits into the
gradients of the hidden states and of the weight, and frees them. The backward pass only multiplies
those gradients by the loss's own, and nothing is computed twice. Liger Kernel's fused linear cross
entropy works the same way.

That holds the weight's gradient in fp32 from the forward pass on. Where a large head sees few
tokens, all of their logits take less memory than that, so they are kept for an ordinary backward
pass instead.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from jaxmp.mesh import mark_varying, varying_axes
from jaxmp.nn import kernels, matmuls
from jaxmp.nn.embedding import Embedding
from jaxmp.nn.loss import Vocabulary, cross_entropy, fused_losses, losses_and_dlogits
from jaxmp.parallel.collectives import enter_tensor_region, with_reduced_gradient
from jaxmp_kernels import Implementation, backend, choices, softmax

# With a vocabulary of 50,000 and 768 features, a chunk's narrowest matmul then fills an H100 once.
CHUNK_LOGITS = 280_000_000
_MAX_CHUNKS = 32
_ROW_MULTIPLE = 128
# This keeps small dlogits from underflowing in fp16. The loss scale arrives too late for that.
_FP16_SCALE = 2.0**12


def head_loss(
    table: Embedding, x: jax.Array, targets: jax.Array, mask: jax.Array | None = None
) -> jax.Array:
    """Returns the summed cross entropy of `table.logits(x)`, over the tokens where `mask` is true.

    A target outside the vocabulary gives an infinite loss. The logits are computed in chunks unless
    `table` overrides `logits`, or the call is on a mesh but outside a `shard_map` over all axes.
    """
    is_custom = kernels.overrides(table, Embedding, "logits")
    if is_custom or not backend.is_local(x, targets, table.weight.get_value()):
        return summed_loss(table.logits(x), targets, mask, Vocabulary(table.size, table.split))
    if x.shape != (*targets.shape, table.weight.shape[1]):
        raise ValueError(
            f"Hidden states of shape {x.shape} need targets of shape {x.shape[:-1]} and an "
            f"embedding of {x.shape[-1]} features, not {targets.shape} and {table.weight.shape[1]}."
        )
    with jax.named_scope("lm_head_loss"):
        return _fused_loss(table, x, targets, mask)


def summed_loss(
    logits: jax.Array, targets: jax.Array, mask: jax.Array | None, vocabulary: Vocabulary
) -> jax.Array:
    """Returns what `head_loss` does, from logits that are already computed."""
    unsupported = "needs jaxmp's own LM head, but `head` or `logits` is overridden"
    choices.note(softmax.KERNEL, unsupported if backend.is_local(logits) else backend.NOT_LOCAL)
    with jax.named_scope("lm_head_loss"):
        losses = cross_entropy(logits, targets, vocabulary.size, split=vocabulary.split)
        return (losses if mask is None else jnp.where(mask, losses, 0)).sum()


def _fused_loss(
    head: Embedding, x: jax.Array, targets: jax.Array, mask: jax.Array | None
) -> jax.Array:
    mask = jnp.broadcast_to(True if mask is None else mask.astype(bool), targets.shape).ravel()
    targets = jnp.asarray(targets, jnp.int32).ravel()
    in_vocabulary = (targets >= 0) & (targets < head.size)
    summed = _whole_loss if _keeps_logits(head, len(targets)) else _chunked_loss
    loss = summed(head, x, jnp.where(in_vocabulary, targets, 0), mask & in_vocabulary)
    loss = with_reduced_gradient(loss) if head.split else loss
    return loss + jnp.where(jnp.any(mask & ~in_vocabulary), jnp.inf, 0.0)


def _keeps_logits(head: Embedding, tokens: int) -> bool:
    """Returns whether the weight's fp32 gradient is larger than all logits, and than a chunk."""
    (columns, features), dtype = head.weight.shape, jnp.dtype(head.policy.compute_dtype)
    if head.weight.is_frozen or dtype == jnp.float16:  # Only chunks scale fp16's dlogits.
        return False
    return 4 * columns * features >= dtype.itemsize * max(tokens * columns, CHUNK_LOGITS)


def _whole_loss(head: Embedding, x: jax.Array, targets: jax.Array, mask: jax.Array) -> jax.Array:
    logits = head.logits(mark_varying(x, varying_axes(mask))).reshape(len(targets), -1)
    vocabulary = Vocabulary(head.size, head.split)
    losses = fused_losses(vocabulary, logits, targets, kernels.implementation())
    return jnp.where(mask, losses, 0).sum()


def _chunked_loss(head: Embedding, x: jax.Array, targets: jax.Array, mask: jax.Array) -> jax.Array:
    x = (enter_tensor_region(x) if head.split else x).astype(head.policy.compute_dtype)
    x = mark_varying(x, varying_axes(mask))
    value, sink = head.weight.operands(beside=x)
    x = mark_varying(x, varying_axes(value)).reshape(-1, x.shape[-1])
    grad_dtype = None if head.weight.is_frozen else head.policy.grad_dtype
    vocabulary = Vocabulary(head.size, head.split)
    static = _Static(vocabulary, grad_dtype, sink.dtype, kernels.implementation())
    bias = None if head.bias is None else head.bias.read(jnp.float32, beside=x)
    return _loss(static, _Tokens(x, targets, mask), value, sink, bias)


class _Static(NamedTuple):
    vocabulary: Vocabulary
    grad_dtype: DTypeLike | None  # It is None for a frozen weight.
    sink_dtype: jnp.dtype
    implementation: Implementation


class _Tokens(NamedTuple):
    x: jax.Array
    targets: jax.Array
    mask: jax.Array


def _over_chunks(
    step: Callable[[Any, _Tokens], tuple[Any, Any]], tokens: _Tokens, columns: int, *, learns: bool
) -> tuple[Any, Any]:
    """Runs `step(carry, chunk)` as an unrolled scan from None, and concatenates its outputs."""
    (rows, features), logits = tokens.x.shape, CHUNK_LOGITS
    if learns:  # Each chunk reads and writes the weight's gradient, so a large one gets fewer.
        as_large_as_gradient = 4 * columns * features // tokens.x.dtype.itemsize
        logits = min(max(as_large_as_gradient, CHUNK_LOGITS), 2 * CHUNK_LOGITS)
    count = min(max(math.ceil(rows * columns / logits), 1), _MAX_CHUNKS)
    size = math.ceil(max(rows, 1) / (count * _ROW_MULTIPLE)) * _ROW_MULTIPLE
    sums, outputs = None, []
    for start in range(0, max(rows, 1), size):
        sums, output = step(sums, _Tokens(*(a[start : start + size] for a in tokens)))
        if size < rows:  # Without the barrier, XLA may keep several chunks' logits at once.
            tokens, sums, output = lax.optimization_barrier((tokens, sums, output))
        outputs.append(output)
    return sums, jax.tree.map(lambda *chunks: jnp.concatenate(chunks), *outputs)


def _dlogits_scale(x: jax.Array) -> float:
    return _FP16_SCALE if x.dtype == jnp.float16 else 1.0


def _logits(x: jax.Array, weight: jax.Array, bias: jax.Array | None) -> jax.Array:
    logits = matmuls.contract(x, 1, weight, 1, x.dtype)
    return logits if bias is None else logits + bias.astype(x.dtype)[None]


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _loss(
    static: _Static, tokens: _Tokens, value: jax.Array, sink: jax.Array, bias: jax.Array | None
) -> jax.Array:
    weight = value.astype(tokens.x.dtype)

    def step(_: None, chunk: _Tokens) -> tuple[None, jax.Array]:
        logits = _logits(chunk.x, weight, bias)
        return None, fused_losses(static.vocabulary, logits, chunk.targets, static.implementation)

    _, losses = _over_chunks(step, tokens, len(weight), learns=False)
    return jnp.where(tokens.mask, losses, 0).sum()


def _forward(
    static: _Static, tokens: _Tokens, value: jax.Array, sink: jax.Array, bias: jax.Array | None
) -> Any:
    weight, scale = value.astype(tokens.x.dtype), _dlogits_scale(tokens.x)
    is_frozen = static.grad_dtype is None

    def step(sums: Any, chunk: _Tokens) -> tuple[Any, Any]:
        arguments = _logits(chunk.x, weight, bias), chunk.targets, jnp.where(chunk.mask, scale, 0.0)
        losses, dlogits = losses_and_dlogits(static.vocabulary, *arguments, static.implementation)
        x_grad = matmuls.contract(dlogits, 1, weight, 0, jnp.float32)
        grads = (
            None if is_frozen else matmuls.contract(dlogits, 0, chunk.x, 0, jnp.float32),
            None if bias is None else dlogits.astype(jnp.float32).sum(0),
        )
        return grads if sums is None else jax.tree.map(jnp.add, grads, sums), (losses, x_grad)

    sums, (losses, x_grad) = _over_chunks(step, tokens, len(weight), learns=not is_frozen)
    return jnp.where(tokens.mask, losses, 0).sum(), (x_grad, *sums, tokens.x[:0])


def _backward(static: _Static, saved: Any, grad: jax.Array) -> Any:
    *grads, like = saved  # `like` is empty, and only carries the dtype of `x`.
    scale = _dlogits_scale(like)
    x_grad, weight_grad, bias_grad = jax.tree.map(lambda a: a * (grad / scale), grads)
    if weight_grad is not None:
        weight_grad = weight_grad.astype(static.grad_dtype).astype(static.sink_dtype)
    return _Tokens(x_grad.astype(like.dtype), None, None), None, weight_grad, bias_grad  # type: ignore[arg-type]


_loss.defvjp(_forward, _backward)
