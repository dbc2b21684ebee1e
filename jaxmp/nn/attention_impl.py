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
    """Holds the query, key and value, each (batch, sequence, heads, head size), and their mask."""

    query: jax.Array
    key: jax.Array
    value: jax.Array
    inputs: AttentionInputs


def attention(
    operands: Operands,
    *,
    scale: float,
    dropout_rate: float,
    dropout_keys: jax.Array | None,
    implementation: AttentionImplementation,
    causal: bool = False,
    query_offset: jax.Array | int = 0,
) -> jax.Array:
    """Returns `dropout(softmax(scale * query @ key.T)) @ value`, in the shape of the query."""
    query, key, _, inputs = operands
    inputs.check(*key.shape[:2])
    reason: str | None = "takes no key-value cache"
    if inputs.cache is None:
        has_bias = inputs.position_bias is not None or inputs.key_mask is not None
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
        return _xla(operands, scale, causal, query_offset, dropout_rate, dropout_keys)
    if backend.mode().abstract:
        return _cudnn_stand_in(operands, scale, causal)
    if hardware.of_mesh(query):
        return _cudnn(operands, scale, causal)
    # Without a mesh, the arguments of a jitted function may still turn out to lie on the CPU.
    # The checkpoint keeps that branch's scores out of the residuals, which a GPU would hold too.
    return lax.platform_dependent(
        operands,
        cuda=functools.partial(_cudnn, scale=scale, causal=causal),
        default=jax.checkpoint(functools.partial(_xla, scale=scale, causal=causal)),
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


def _cudnn(operands: Operands, scale: float, causal: bool) -> jax.Array:
    query, key, value, inputs = operands
    lengths = mask = bias = None
    if inputs.key_lengths is not None:
        lengths = jnp.clip(inputs.key_lengths, 1, key.shape[1]).astype(jnp.int32)
    if inputs.key_mask is not None:
        mask = inputs.key_mask.astype(bool)[:, None, None].repeat(query.shape[1], 2)
    if inputs.position_bias is not None:
        bias = inputs.position_bias[None].astype(query.dtype)
    return jax.nn.dot_product_attention(
        query,
        key,
        value,
        bias,
        mask,
        scale=scale,
        is_causal=causal,
        key_value_seq_lengths=lengths,
        implementation="cudnn",
    )


def _cudnn_stand_in(operands: Operands, scale: float, causal: bool) -> jax.Array:
    """Saves the residuals that cuDNN would, for the planner: JAX cannot trace cuDNN on a CPU."""

    def reference(arrays: Any, padding: AttentionInputs) -> jax.Array:
        query, key, value, bias = arrays
        inputs = padding._replace(position_bias=bias)
        return _xla(Operands(query, key, value, inputs), scale, causal)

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
    scale: float,
    causal: bool,
    query_offset: jax.Array | int = 0,
    dropout_rate: float = 0.0,
    dropout_keys: jax.Array | None = None,
) -> jax.Array:
    query, key, value, inputs = operands
    einsum = functools.partial(jnp.einsum, precision=precision(query.dtype))
    scores = einsum("bqhd,bkhd->bhqk", query, key, preferred_element_type=jnp.float32) * scale
    if inputs.position_bias is not None:
        scores += inputs.position_bias[None].astype(jnp.float32)
    if (visible := inputs.visible_keys(key.shape[1])) is not None:
        scores = jnp.where(visible[:, None, None], scores, _MASKED_SCORE)
    if causal:
        query_positions, key_positions = jnp.arange(query.shape[1]), jnp.arange(key.shape[1])
        is_past = key_positions[None] <= query_offset + query_positions[:, None]
        scores = jnp.where(is_past[None, None], scores, -jnp.inf)
    probabilities = dropout(jax.nn.softmax(scores), dropout_rate, dropout_keys, split=1)
    return einsum("bhqk,bkhd->bqhd", probabilities.astype(value.dtype), value)
