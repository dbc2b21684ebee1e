"""Defines LayerNorm and RMSNorm, which share one pair of kernels."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jax.typing import DTypeLike

from jaxmp.nn import initializers, kernels
from jaxmp.parallel.collectives import shared_by_shards
from jaxmp.parallel.weight import Weight
from jaxmp.policy import Policy
from jaxmp_kernels import Implementation
from jaxmp_kernels.layer_norm import normalize, normalize_backward


class LayerNorm(nnx.Module):
    """Computes `(x - mean) / sqrt(variance + eps) * scale + bias` over the last dimension, in fp32.

    `norm(x, dtype)` returns `dtype`, by default the compute dtype.
    """

    def __init__(self, features: int, *, policy: Policy, eps: float = 1e-5) -> None:
        self.policy = policy
        self.eps = eps
        self.scale = initializers.constant(1, (features,), policy)
        self.bias = initializers.constant(0, (features,), policy)

    def __call__(self, x: jax.Array, dtype: DTypeLike | None = None) -> jax.Array:
        return norm_and_residual(self, x, dtype=dtype, residual=False)[0]


class RMSNorm(nnx.Module):
    """Computes `x / sqrt(mean(x**2) + eps) * scale`, with the axis and dtypes of `LayerNorm`."""

    def __init__(self, features: int, *, policy: Policy, eps: float = 1e-6) -> None:
        self.policy = policy
        self.eps = eps
        self.scale = initializers.constant(1, (features,), policy)

    def __call__(self, x: jax.Array, dtype: DTypeLike | None = None) -> jax.Array:
        return norm_and_residual(self, x, dtype=dtype, residual=False)[0]


class HeadNorm(RMSNorm):
    """Applies one RMSNorm to each of this tensor rank's attention heads.

    By itself it takes no kernel. `head_norm.py` fuses it with the rotation that follows.
    """

    def __call__(self, x: jax.Array, dtype: DTypeLike | None = None) -> jax.Array:
        @jax.checkpoint  # The backward pass keeps `x`, not fp32 intermediates.
        def normalized(x: jax.Array, scale: jax.Array) -> jax.Array:
            x = x.astype(jnp.float32)
            y = x * lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + self.eps)
            y *= lax.broadcast_to_rank(scale, x.ndim)
            return y.astype(self.policy.compute_dtype if dtype is None else dtype)

        with jax.named_scope("norm"):
            return normalized(x, shared_by_shards(self.scale.read(jnp.float32, beside=x)))


class _Static(NamedTuple):
    eps: float
    dtype: jnp.dtype
    is_frozen: bool
    sum_residual: bool
    residual: bool
    implementation: Implementation


def norm_and_residual(
    norm: LayerNorm | RMSNorm,
    x: jax.Array,
    last_bias: Weight | None = None,
    *,
    dtype: DTypeLike | None = None,
    residual: bool = True,
) -> tuple[jax.Array, Any]:
    """Returns `norm(x, dtype)` and, if `residual`, `x` again. One kernel adds their gradients.

    `last_bias` gets the gradient that it would have if it were added to the second result.
    """
    if x.shape[-1:] != norm.scale.shape:
        raise ValueError(
            f"This norm takes {norm.scale.shape[0]} features, but got the shape {x.shape}."
        )
    weights = norm.scale, norm.bias if isinstance(norm, LayerNorm) else None
    static = _Static(
        norm.eps,
        jnp.dtype(norm.policy.compute_dtype if dtype is None else dtype),
        is_frozen=all(weight is None or weight.is_frozen for weight in weights),
        sum_residual=last_bias is not None,
        residual=residual,
        implementation=kernels.implementation(),
    )
    with jax.named_scope("norm"):
        # The kernels cast the weights to fp32 themselves, which saves a launch for each.
        values = [None if w is None else w.operands(beside=x)[0] for w in weights]
        sinks = [None if w is None else w.read(jnp.float32, x) for w in (*weights, last_bias)]
        return _normalize(static, x, values, sinks)


# The derivative is written out so that the backward pass keeps `x`, not fp32 intermediates.
@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _normalize(static: _Static, x: jax.Array, weights: Any, sinks: Any) -> Any:
    return _forward(static, x, weights, sinks)[0]


def _forward(static: _Static, x: jax.Array, weights: Any, _: Any) -> Any:
    scale, bias = weights
    y, statistics = normalize(
        x, scale, bias, static.eps, static.dtype, implementation=static.implementation
    )
    return (y, x if static.residual else None), (x, scale, statistics)


def _backward(static: _Static, saved: Any, grads: Any) -> Any:
    (x, scale, statistics), (grad, residual_grad) = saved, grads
    x_grad, *sums = normalize_backward(
        x,
        scale,
        statistics,
        grad,
        residual_grad,
        weights=not static.is_frozen,
        sum_residual=static.sum_residual,
        implementation=static.implementation,
    )
    return x_grad, None, sums


_normalize.defvjp(_forward, _backward)
