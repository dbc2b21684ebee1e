"""Layer normalization, and its form without a mean or a bias."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jax.typing import DTypeLike

from jaxmp.nn import initializers
from jaxmp.parallel.weight import LayerVariable
from jaxmp.policy import Policy


class LayerNorm(nnx.Module):
    """Normalizes the last dimension in fp32, and returns `dtype` or the compute dtype."""

    def __init__(self, features: int, *, policy: Policy, eps: float = 1e-5) -> None:
        self.policy = policy
        self.eps = eps
        self.scale = initializers.constant(1, (features,), policy)
        self.bias = initializers.constant(0, (features,), policy)

    def __call__(self, x: jax.Array, dtype: DTypeLike | None = None) -> jax.Array:
        return _normalize(_kind(self, dtype), x, _row(self.scale, x), _row(self.bias, x))


class RMSNorm(nnx.Module):
    """Divides by the root of the mean square. Its dtypes are those of `LayerNorm`."""

    def __init__(self, features: int, *, policy: Policy, eps: float = 1e-6) -> None:
        self.policy = policy
        self.eps = eps
        self.scale = initializers.constant(1, (features,), policy)

    def __call__(self, x: jax.Array, dtype: DTypeLike | None = None) -> jax.Array:
        return _normalize(_kind(self, dtype), x, _row(self.scale, x), None)


class _Norm(NamedTuple):
    eps: float
    dtype: jnp.dtype
    is_frozen: bool


def _kind(norm: LayerNorm | RMSNorm, dtype: DTypeLike | None) -> _Norm:
    dtype = jnp.dtype(norm.policy.compute_dtype if dtype is None else dtype)
    weights = (norm.scale, norm.bias) if isinstance(norm, LayerNorm) else (norm.scale,)
    return _Norm(norm.eps, dtype, all(weight.is_frozen for weight in weights))


def _row(weight: LayerVariable, x: jax.Array) -> jax.Array:
    return lax.broadcast_to_rank(weight.read(jnp.float32, beside=x), x.ndim)


# The derivative is written out so that the backward pass keeps `x`, not fp32 intermediates.
@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _normalize(kind: _Norm, x: jax.Array, scale: jax.Array, bias: jax.Array | None) -> jax.Array:
    """Without a `bias`, the mean stays in too."""
    return _forward(kind, x, scale, bias)[0]


def _centered(x: jax.Array, mean: jax.Array | None) -> jax.Array:
    return x.astype(jnp.float32) if mean is None else x.astype(jnp.float32) - mean


def _forward(kind: _Norm, x: jax.Array, scale: jax.Array, bias: jax.Array | None) -> Any:
    mean = None if bias is None else x.astype(jnp.float32).mean(-1, keepdims=True)
    centered = _centered(x, mean)
    inverse_std = lax.rsqrt(jnp.square(centered).mean(-1, keepdims=True) + kind.eps)
    y = centered * inverse_std * scale
    return (y if bias is None else y + bias).astype(kind.dtype), (x, mean, inverse_std, scale)


def _backward(kind: _Norm, saved: Any, grad: jax.Array) -> Any:
    x, mean, inverse_std, scale = saved

    def widened(x: jax.Array, grad: jax.Array) -> tuple[jax.Array, jax.Array]:
        return _centered(x, mean) * inverse_std, grad.astype(jnp.float32)

    weight_grads: Any = None, None
    if not kind.is_frozen:
        # Sums along rows and along columns are two kernels. With a barrier between them, each
        # reads the 16-bit arrays; without, XLA hands fp32 products from one to the other.
        normal, wide = widened(x, grad)
        rows = tuple(range(x.ndim - 1))
        scale_grad = (wide * normal).sum(rows, keepdims=True)
        weight_grads = scale_grad, None if mean is None else wide.sum(rows, keepdims=True)
        x, grad, weight_grads = lax.optimization_barrier((x, grad, weight_grads))
    normal, wide = widened(x, grad)
    scaled = wide * scale
    along_normal = (scaled * normal).mean(-1, keepdims=True)
    level = scaled if mean is None else scaled - scaled.mean(-1, keepdims=True)
    return ((level - normal * along_normal) * inverse_std).astype(x.dtype), *weight_grads


_normalize.defvjp(_forward, _backward)
