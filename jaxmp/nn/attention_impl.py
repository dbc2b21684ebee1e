"""Computes scaled dot-product attention in cuDNN or in XLA, and chooses between the two.

cuDNN's fused (flash) attention never stores the matrix of scores, so it runs wherever it supports
the GPU, the dtype and the shapes. XLA computes every other case, and the reason is recorded for the
run's report, as it is for the Pallas kernels.
"""

import functools
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from jaxmp.nn.attention_inputs import AttentionInputs
from jaxmp.nn.dropout import dropout
from jaxmp.nn.matmuls import precision
from jaxmp_kernels import backend, choices, hardware

AttentionImplementation = Literal["auto", "cudnn", "xla"]

# cuDNN fits its tiles to whatever shared memory there is.
CUDNN = hardware.Kernel("attention", (8, 0), shared_memory=0)
# The score of padding is finite, so that a row of nothing but padding gives no NaN.
_MASKED_SCORE = -1e30


class Operands(NamedTuple):
    """Holds the query, key and value, each (batch, sequence, heads, head size), and their mask.

    With grouped queries there are fewer key and value heads, and each serves adjacent query heads.
    """

    query: jax.Array
    key: jax.Array
    value: jax.Array
    inputs: AttentionInputs


class _Scores(NamedTuple):
    """Says how scores are scaled, and which of them are hidden whatever the batch holds."""

    scale: float
    causal: bool
    window: int | None


def attention(
    operands: Operands,
    *,
    scale: float,
    dropout_rate: float,
    dropout_keys: jax.Array | None,
    implementation: AttentionImplementation,
    causal: bool = False,
    window: int | None = None,
    query_offset: jax.Array | int = 0,
) -> jax.Array:
    """Returns `dropout(softmax(scale * query @ key.T)) @ value`, in the shape of the query."""
    query, key, _, inputs = operands
    inputs.check(*key.shape[:2])
    form = _Scores(scale, causal, window if window is not None and window < key.shape[1] else None)
    reason: str | None = "takes no key-value cache"
    if inputs.cache is None:
        has_bias = inputs.position_bias is not None or _needs_dense_mask(inputs, form)
        reason = why_not_cudnn(
            implementation,
            backend.target(query),
            query.dtype,
            query.shape[-1],
            0.0 if dropout_keys is None else dropout_rate,
            (query.shape[1], key.shape[1]) if has_bias else (),
        )
    choices.note(CUDNN, reason)
    if reason:
        return _xla(operands, form, query_offset, dropout_rate, dropout_keys)
    if backend.mode().abstract:
        return _cudnn_stand_in(operands, form)
    if hardware.of_mesh(query):
        return _cudnn(operands, form)
    # Without a mesh, the arguments of a jitted function may still turn out to lie on the CPU.
    # The checkpoint keeps that branch's scores out of the residuals, which a GPU would hold too.
    return lax.platform_dependent(
        operands,
        cuda=functools.partial(_cudnn, form=form),
        default=jax.checkpoint(functools.partial(_xla, form=form)),
    )


def why_not_cudnn(
    implementation: AttentionImplementation,
    device: hardware.Device,
    dtype: DTypeLike,
    head_size: int,
    dropout_rate: float,
    bias_shape: tuple[int, ...] = (),
) -> str | None:
    """Says why XLA computes this attention, or returns None if cuDNN does.

    `bias_shape` is (queries, keys) if a position bias or a dense mask is added to the scores.
    It raises a `ValueError` if `implementation` demands cuDNN for a case that it does not support.
    """
    if implementation not in ("auto", "cudnn", "xla"):
        raise ValueError(f'Unknown attention {implementation!r}. Use "auto", "cudnn" or "xla".')
    if implementation == "xla":
        return backend.TURNED_OFF
    # JAX lets heads of 256 through on Blackwell too, where not every cuDNN 9 has their gradient.
    widest = 256 if device.capability == (9, 0) else 128
    if dtype == jnp.float32:
        reason = "needs a 16-bit compute dtype"
    elif unmet := CUDNN.unmet_need(device):
        reason = unmet
    elif head_size % 8 or head_size > widest:
        reason = f"needs a head size that is a multiple of 8 up to {widest}, not {head_size}"
    elif dropout_rate:
        reason = "has no dropout that follows a JAX key"
    elif any(length % 2 for length in bias_shape):
        reason = f"needs even sequence lengths with a position bias or a mask, not {bias_shape}"
    else:
        return None
    if implementation == "cudnn":
        raise ValueError(f'cuDNN attention {reason}. Set attention to "auto" or "xla".')
    return reason


def _needs_dense_mask(inputs: AttentionInputs, form: _Scores) -> bool:
    """Returns whether cuDNN needs a dense mask. Lengths alone, or a window alone, need none."""
    has_both = inputs.key_lengths is not None and form.window is not None
    return has_both or inputs.key_mask is not None or inputs.segment_ids is not None


def _cudnn(operands: Operands, form: _Scores) -> jax.Array:
    query, key, value, inputs = operands
    (batch, queries), keys = query.shape[:2], key.shape[1]
    lengths = mask = bias = window = None
    if _needs_dense_mask(inputs, form):
        visible: Any = inputs.dense_mask(queries, keys, form.window)
        mask = jnp.broadcast_to(visible[:, None], (batch, 1, queries, keys))
    elif inputs.key_lengths is not None:
        lengths = jnp.clip(inputs.key_lengths, 1, keys).astype(jnp.int32)
    elif form.window is not None:
        window = form.window - 1, 0
    if inputs.position_bias is not None:
        bias = inputs.position_bias[None].astype(query.dtype)
    return jax.nn.dot_product_attention(
        query,
        key,
        value,
        bias,
        mask,
        scale=form.scale,
        is_causal=form.causal,
        key_value_seq_lengths=lengths,
        local_window_size=window,
        implementation="cudnn",
    )


def _cudnn_stand_in(operands: Operands, form: _Scores) -> jax.Array:
    """Saves the residuals that cuDNN would, for the planner: JAX cannot trace cuDNN on a CPU."""

    def reference(arrays: Any, padding: AttentionInputs) -> jax.Array:
        query, key, value, bias = arrays
        inputs = padding._replace(position_bias=bias)
        return _xla(Operands(query, key, value, inputs), form)

    def backward(arrays: Any, padding: AttentionInputs, output: jax.Array, grad: jax.Array) -> Any:
        return jax.vjp(lambda arrays: reference(arrays, padding), arrays)[1](grad)[0]

    def forward(*arguments: Any) -> Any:
        output = backend.stand_in(reference, *arguments)
        return output, (*arguments, output)

    kernel = jax.custom_vjp(lambda *arguments: forward(*arguments)[0])
    kernel.defvjp(forward, lambda saved, grad: (backend.stand_in(backward, *saved, grad), None))
    query, key, value, inputs = operands
    bias = None if inputs.position_bias is None else inputs.position_bias.astype(query.dtype)
    return kernel((query, key, value, bias), inputs._replace(position_bias=None))


def _xla(
    operands: Operands,
    form: _Scores,
    query_offset: jax.Array | int = 0,
    dropout_rate: float = 0.0,
    dropout_keys: jax.Array | None = None,
) -> jax.Array:
    query, key, value, inputs = operands
    (batch, queries, heads, _), (_, keys, key_heads, _) = query.shape, key.shape
    einsum = functools.partial(jnp.einsum, precision=precision(query.dtype))
    # A group's query heads get an axis, g, so that its keys and values are not copied for each.
    g, group = ("", ()) if heads == key_heads else ("g", (heads // key_heads,))
    grouped = query.reshape(batch, queries, key_heads, *group, -1)
    scores = einsum(f"bqh{g}d,bkhd->bh{g}qk", grouped, key, preferred_element_type=jnp.float32)
    scores = scores.reshape(batch, heads, queries, keys) * form.scale
    if inputs.position_bias is not None:
        scores += inputs.position_bias[None].astype(jnp.float32)
    if (visible := inputs.dense_mask(queries, keys, form.window, query_offset)) is not None:
        scores = jnp.where(visible[:, None], scores, _MASKED_SCORE)
    if form.causal:
        is_past = jnp.arange(keys)[None] <= query_offset + jnp.arange(queries)[:, None]
        scores = jnp.where(is_past[None, None], scores, -jnp.inf)
    probabilities = dropout(jax.nn.softmax(scores), dropout_rate, dropout_keys, split=1)
    probabilities = probabilities.astype(value.dtype).reshape(batch, key_heads, *group, queries, -1)
    return einsum(f"bh{g}qk,bkhd->bqh{g}d", probabilities, value).reshape(query.shape)
