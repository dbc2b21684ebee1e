"""Calls cuDNN's fused attention, through JAX's public function."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxmp.nn.attention_inputs import AttentionInputs
from jaxmp_kernels import backend, hardware
from jaxmp_kernels.attention import Operands, Settings, reference
from jaxmp_kernels.attention.operands import dense

# cuDNN fits its tiles to whatever shared memory there is.
KERNEL = hardware.Kernel("cuDNN attention", (8, 0), shared_memory=0)
# This names what a run loses when cuDNN stands in for the Pallas kernel and reads a dense mask.
SKIPPING = hardware.Kernel("attention's mask", (9, 0))


def unsupported(
    device: hardware.Device,
    dtype: DTypeLike,
    head_size: int,
    dropout_rate: float,
    bias_shape: tuple[int, ...] = (),
) -> str | None:
    """Says what cuDNN lacks for this attention, or returns None.

    `bias_shape` is (queries, keys) if a position bias or a dense mask is added to the scores.
    """
    # JAX lets heads of 256 through on Blackwell too, where not every cuDNN 9 has their gradient.
    widest = 256 if device.capability == (9, 0) else 128
    if dtype == jnp.float32:
        return "needs a 16-bit compute dtype"
    if unmet := KERNEL.unmet_need(device):
        return unmet
    if head_size % 8 or head_size > widest:
        return f"needs a head size that is a multiple of 8 up to {widest}, not {head_size}"
    if dropout_rate:
        return "has no dropout that follows a JAX key"
    if any(length % 2 for length in bias_shape):
        return f"needs even sequence lengths with a position bias or a mask, not {bias_shape}"
    return None


def needs_dense_mask(inputs: AttentionInputs, window: int | None) -> bool:
    """Returns whether cuDNN needs a dense mask. Lengths alone, or a window alone, need none."""
    has_both = inputs.key_lengths is not None and window is not None
    return has_both or inputs.key_mask is not None or inputs.segment_ids is not None


def attention(
    settings: Settings, operands: Operands, inputs: AttentionInputs, window: int | None
) -> jax.Array:
    """Computes attention. `inputs` and `window` are what the operands' mask was made of."""
    query, key, value, visible, bias, _ = operands
    lengths = mask = window_size = None
    if needs_dense_mask(inputs, window):
        mask = visible.dense()[:, None]
    elif inputs.key_lengths is not None:
        lengths = jnp.clip(inputs.key_lengths, 1, key.shape[1]).astype(jnp.int32)
    elif window is not None:
        window_size = window - 1, 0
    return jax.nn.dot_product_attention(
        query,
        key,
        value,
        None if bias is None else dense(bias)[None].astype(query.dtype),
        mask,
        scale=settings.scale,
        is_causal=settings.causal,
        key_value_seq_lengths=lengths,
        local_window_size=window_size,
        implementation="cudnn",
    )


def stand_in(settings: Settings, operands: Operands) -> jax.Array:
    """Saves the residuals that cuDNN would, for the planner: JAX cannot trace cuDNN on a CPU."""

    def forward(operands: Operands) -> Any:
        results = backend.stand_in(lambda x: reference.forward(settings, x), operands)
        return results[0], (operands, results)

    def backward(saved: Any, grad: jax.Array) -> Any:
        return (backend.stand_in(lambda *x: reference.backward(settings, *x), *saved, grad),)

    kernel = jax.custom_vjp(lambda operands: forward(operands)[0])
    kernel.defvjp(forward, backward)
    bias = None if operands.bias is None else dense(operands.bias).astype(operands.query.dtype)
    return kernel(operands._replace(bias=bias))
