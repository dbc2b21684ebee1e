"""Layer normalization, and its form without a mean or a bias."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from jaxmp.nn import initializers, kernels
from jaxmp.parallel.weight import Weight
from jaxmp.policy import Policy
from jaxmp_kernels import Implementation
from jaxmp_kernels.layer_norm import normalize, normalize_backward


class LayerNorm(nnx.Module):
    """`(x - mean) / sqrt(variance + eps) * scale + bias` over the last dimension, in fp32.

    `norm(x, dtype)` returns `dtype`, by default the compute dtype.
    """

    def __init__(self, features: int, *, policy: Policy, eps: float = 1e-5) -> None:
        self.policy = policy
        self.eps = eps
        self.scale = initializers.constant(1, (features,), policy)
        self.bias = initializers.constant(0, (features,), policy)

    def __call__(self, x: jax.Array, dtype: DTypeLike | None = None) -> jax.Array:
        return _apply(self, x, dtype)[0]


class RMSNorm(nnx.Module):
    """`x / sqrt(mean(x**2) + eps) * scale` over the last dimension, in `LayerNorm`'s dtypes."""

    def __init__(self, features: int, *, policy: Policy, eps: float = 1e-6) -> None:
        self.policy = policy
        self.eps = eps
        self.scale = initializers.constant(1, (features,), policy)

    def __call__(self, x: jax.Array, dtype: DTypeLike | None = None) -> jax.Array:
        return _apply(self, x, dtype)[0]


def norm_and_residual(
    norm: LayerNorm | RMSNorm, x: jax.Array, offset: Weight | None = None, *, copy: bool = False
) -> tuple[jax.Array, jax.Array]:
    """`norm(x)`, and `x` for a residual connection. One kernel then joins their gradients.

    `offset` gets the gradient that it would have if it were added to the second result.
    """
    return _apply(norm, x, None, offset, bypass=True, copy=copy)


class _Norm(NamedTuple):
    eps: float
    dtype: jnp.dtype
    is_frozen: bool
    sums_bypass: bool
    bypass: bool
    copy: bool
    implementation: Implementation


def _apply(
    norm: LayerNorm | RMSNorm,
    x: jax.Array,
    dtype: DTypeLike | None,
    offset: Weight | None = None,
    *,
    bypass: bool = False,
    copy: bool = False,
) -> Any:
    if x.shape[-1:] != norm.scale.shape:
        raise ValueError(
            f"This norm takes {norm.scale.shape[0]} features, but got the shape {x.shape}."
        )
    weights = norm.scale, norm.bias if isinstance(norm, LayerNorm) else None
    kind = _Norm(
        norm.eps,
        jnp.dtype(norm.policy.compute_dtype if dtype is None else dtype),
        is_frozen=all(weight is None or weight.is_frozen for weight in weights),
        sums_bypass=offset is not None,
        bypass=bypass,
        copy=copy,
        implementation=kernels.implementation(),
    )
    # The kernels widen the values themselves, which spares a launch for each.
    values = [None if w is None else w.operands(beside=x)[0] for w in weights]
    sinks = [None if w is None else w.read(jnp.float32, beside=x) for w in (*weights, offset)]
    return _normalize(kind, x, values, sinks)


# The derivative is written out so that the backward pass keeps `x`, not fp32 intermediates.
@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _normalize(kind: _Norm, x: jax.Array, weights: Any, sinks: Any) -> Any:
    return _forward(kind._replace(copy=False), x, weights, sinks)[0]


def _forward(kind: _Norm, x: jax.Array, weights: Any, _: Any) -> Any:
    scale, bias = weights
    y, statistics, copy = normalize(
        x, scale, bias, kind.eps, kind.dtype, copy=kind.copy, implementation=kind.implementation
    )
    return (y, copy if kind.copy else x if kind.bypass else None), (x, scale, statistics)


def _backward(kind: _Norm, saved: Any, grads: Any) -> Any:
    (x, scale, statistics), (grad, bypass_grad) = saved, grads
    x_grad, *sums = normalize_backward(
        x,
        scale,
        statistics,
        grad,
        bypass_grad,
        weights=not kind.is_frozen,
        sum_bypass=kind.sums_bypass,
        implementation=kind.implementation,
    )
    return x_grad, None, sums


_normalize.defvjp(_forward, _backward)
