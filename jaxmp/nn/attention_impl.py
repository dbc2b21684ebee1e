"""The arithmetic of attention, in cuDNN and in XLA."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from jaxmp.nn.dropout import dropout
from jaxmp.nn.matmuls import precision
from jaxmp_kernels import hardware
from jaxmp_kernels.backend import is_abstract, stand_in

CUDNN = hardware.Kernel("attention", (8, 0))
"""cuDNN fits its own tiles to the shared memory that there is."""
_HIDDEN = -1e30
"""Finite, so that a row of nothing but padding gives no NaN."""


class Operands(NamedTuple):
    query: jax.Array
    """(samples, positions, heads, head size), as key and value are."""
    key: jax.Array
    value: jax.Array
    mask: jax.Array | None = None
    position_bias: jax.Array | None = None
    causal: bool = False
    first: jax.Array | int = 0
    """The first query's position among the keys."""

    @property
    def lengths(self) -> tuple[int, int]:
        return self.query.shape[1], self.key.shape[1]

    @property
    def needs_matrix(self) -> bool:
        """Whether cuDNN gets an array to add to the scores."""
        return self.position_bias is not None or (self.mask is not None and self.mask.ndim == 2)

    def check(self) -> None:
        shape = self.key.shape[:2]
        if self.mask is not None and self.mask.shape not in (shape, shape[:1]):
            raise ValueError(
                f"The attention mask has the shape {self.mask.shape}. Give {shape}, with 1 at "
                f"tokens and 0 at padding, or {shape[:1]}, with each row's number of tokens."
            )

    def visible_keys(self) -> jax.Array:
        """(samples, keys)."""
        assert self.mask is not None
        if self.mask.ndim == 2:
            return self.mask.astype(bool)
        return jnp.arange(self.key.shape[1])[None] < self.mask[:, None]


def cudnn_unsupported(
    device: hardware.Device, dtype: DTypeLike, head_size: int, rate: float, lengths: tuple[int, ...]
) -> str | None:
    """Says why cuDNN cannot compute this attention, or returns None if it can.

    `rate` is that of dropout. `lengths` are those of the queries and the keys, if their scores get
    a bias or a mask.
    """
    if dtype == jnp.float32:
        return "needs a 16-bit compute dtype"
    if unmet := CUDNN.unmet_need(device):
        return unmet
    # JAX lets heads of 256 through on Blackwell too, where not every cuDNN 9 has their gradient.
    widest = 256 if device.capability == (9, 0) else 128
    if head_size % 8 or head_size > widest:
        return f"needs a head size that is a multiple of 8 up to {widest}, not {head_size}"
    if rate:
        return "has no dropout that follows a JAX key"
    if any(length % 2 for length in lengths):
        return f"needs even sequence lengths with a position bias or a mask, not {lengths}"
    return None


def with_cudnn(operands: Operands, scale: float) -> jax.Array:
    if is_abstract():
        return _outline_of_cudnn(operands, scale)
    if hardware.of_mesh(operands.query):
        return _call_cudnn(operands, scale)

    def on_gpu(*arrays: Any) -> jax.Array:
        return _call_cudnn(Operands(*arrays)._replace(causal=operands.causal), scale)

    @jax.checkpoint  # Otherwise its matrix of scores would join the residuals on a GPU too.
    def elsewhere(*arrays: Any) -> jax.Array:
        return with_xla(Operands(*arrays)._replace(causal=operands.causal), scale, 0.0, None)

    # Without a mesh, the arguments of a jitted function may still turn out to lie on the CPU.
    return lax.platform_dependent(*operands[:5], cuda=on_gpu, default=elsewhere)


def _call_cudnn(operands: Operands, scale: float) -> jax.Array:
    query, key, value, mask, bias, causal, _ = operands
    lengths = matrix = None
    if mask is not None and mask.ndim == 1:
        lengths = jnp.clip(mask, 1, key.shape[1]).astype(jnp.int32)
    elif mask is not None:
        matrix = operands.visible_keys()[:, None, None].repeat(query.shape[1], 2)
    return jax.nn.dot_product_attention(
        query,
        key,
        value,
        None if bias is None else bias[None].astype(query.dtype),
        matrix,
        scale=scale,
        is_causal=causal,
        key_value_seq_lengths=lengths,
        implementation="cudnn",
    )


def _outline_of_cudnn(operands: Operands, scale: float) -> jax.Array:
    """Keeps its operands for the backward pass, as cuDNN does. JAX cannot trace that on a CPU."""

    def reference(arrays: Any, mask: jax.Array | None) -> jax.Array:
        query, key, value, bias = arrays
        return with_xla(Operands(query, key, value, mask, bias, operands.causal), scale, 0.0, None)

    def pull(arrays: Any, mask: jax.Array | None, mixed: jax.Array, grad: jax.Array) -> Any:
        return jax.vjp(lambda arrays: reference(arrays, mask), arrays)[1](grad)[0]

    def forward(*inputs: Any) -> Any:
        return (mixed := stand_in(reference, *inputs)), (*inputs, mixed)

    kernel = jax.custom_vjp(lambda *inputs: forward(*inputs)[0])
    kernel.defvjp(forward, lambda saved, grad: (stand_in(pull, *saved, grad), None))
    bias = operands.position_bias
    bias = None if bias is None else bias.astype(operands.query.dtype)
    return kernel((*operands[:3], bias), operands.mask)


def with_xla(operands: Operands, scale: float, rate: float, keys: jax.Array | None) -> jax.Array:
    query, key, value, mask, bias, causal, first = operands
    exactness = precision(query.dtype)
    scores = jnp.einsum(
        "bqhd,bkhd->bhqk", query, key, precision=exactness, preferred_element_type=jnp.float32
    )
    scores *= scale
    if bias is not None:
        scores += bias[None].astype(jnp.float32)
    if mask is not None:
        scores = jnp.where(operands.visible_keys()[:, None, None], scores, _HIDDEN)
    if causal:
        queries, known = map(jnp.arange, operands.lengths)
        is_past = known[None] <= first + queries[:, None]
        scores = jnp.where(is_past[None, None], scores, -jnp.inf)
    weights = dropout(jax.nn.softmax(scores), rate, keys, split=1)
    return jnp.einsum("bhqk,bkhd->bqhd", weights.astype(value.dtype), value, precision=exactness)
