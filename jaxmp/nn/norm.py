"""Layer normalization."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax

from jaxmp.nn import initializers
from jaxmp.policy import Policy


class LayerNorm(nnx.Module):
    """Normalizes the last dimension in fp32, and returns the compute dtype."""

    def __init__(self, features: int, *, policy: Policy, eps: float = 1e-5) -> None:
        self.policy = policy
        self.eps = eps
        self.scale = initializers.constant(1, (features,), policy)
        self.bias = initializers.constant(0, (features,), policy)

    def __call__(self, x: jax.Array) -> jax.Array:
        scale, bias = (
            lax.broadcast_to_rank(weight.read(jnp.float32, beside=x), x.ndim)
            for weight in (self.scale, self.bias)
        )
        return _normalize(self.eps, jnp.dtype(self.policy.compute_dtype), x, scale, bias)


# The derivative is written out so that the backward pass keeps `x`, not fp32 intermediates.
@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _normalize(
    eps: float, dtype: jnp.dtype, x: jax.Array, scale: jax.Array, bias: jax.Array
) -> jax.Array:
    return _forward(eps, dtype, x, scale, bias)[0]


def _forward(eps: float, dtype: jnp.dtype, x: jax.Array, scale: jax.Array, bias: jax.Array) -> Any:
    wide = x.astype(jnp.float32)
    mean = wide.mean(-1, keepdims=True)
    inverse_std = lax.rsqrt(jnp.square(wide - mean).mean(-1, keepdims=True) + eps)
    return ((wide - mean) * inverse_std * scale + bias).astype(dtype), (x, mean, inverse_std, scale)


def _backward(eps: float, dtype: jnp.dtype, saved: Any, grad: jax.Array) -> Any:
    x, mean, inverse_std, scale = saved

    def widened(x: jax.Array, grad: jax.Array) -> tuple[jax.Array, jax.Array]:
        return (x.astype(jnp.float32) - mean) * inverse_std, grad.astype(jnp.float32)

    # Sums along rows and along columns are two kernels. With a barrier between them, each reads
    # the 16-bit arrays; without, XLA hands fp32 products from one to the other.
    normal, wide = widened(x, grad)
    rows = tuple(range(x.ndim - 1))
    weight_grads = (wide * normal).sum(rows, keepdims=True), wide.sum(rows, keepdims=True)
    x, grad, weight_grads = lax.optimization_barrier((x, grad, weight_grads))
    normal, wide = widened(x, grad)
    scaled = wide * scale
    along_normal = (scaled * normal).mean(-1, keepdims=True)
    x_grad = (scaled - scaled.mean(-1, keepdims=True) - normal * along_normal) * inverse_std
    return x_grad.astype(x.dtype), *weight_grads


_normalize.defvjp(_forward, _backward)
