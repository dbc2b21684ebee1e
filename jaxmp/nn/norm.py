"""Layer normalization, and its form without a mean or a bias."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from jaxmp.nn import initializers, kernels
from jaxmp.policy import Policy
from jaxmp_kernels import Implementation
from jaxmp_kernels.layer_norm import normalize, normalize_backward


class LayerNorm(nnx.Module):
    """Normalizes the last dimension in fp32, and returns `dtype` or the compute dtype."""

    def __init__(self, features: int, *, policy: Policy, eps: float = 1e-5) -> None:
        self.policy = policy
        self.eps = eps
        self.scale = initializers.constant(1, (features,), policy)
        self.bias = initializers.constant(0, (features,), policy)

    def __call__(self, x: jax.Array, dtype: DTypeLike | None = None) -> jax.Array:
        return _apply(self, x, dtype)[0]


class RMSNorm(nnx.Module):
    """Divides by the root of the mean square. Its dtypes are those of `LayerNorm`."""

    def __init__(self, features: int, *, policy: Policy, eps: float = 1e-6) -> None:
        self.policy = policy
        self.eps = eps
        self.scale = initializers.constant(1, (features,), policy)

    def __call__(self, x: jax.Array, dtype: DTypeLike | None = None) -> jax.Array:
        return _apply(self, x, dtype)[0]


def branch(norm: LayerNorm | RMSNorm, x: jax.Array, *, copy: bool) -> tuple[jax.Array, jax.Array]:
    """`norm(x)`, and `x` for the residual connection. One kernel then joins their gradients.

    A product adds itself to the residual in place, while the backward pass needs the old one.
    With `copy` the norm's kernel writes the second, which is cheaper than XLA's copy.
    """
    if type(norm) not in (LayerNorm, RMSNorm):
        return norm(x), x
    return _apply(norm, x, None, bypass=True, copy=copy)


class _Norm(NamedTuple):
    eps: float
    dtype: jnp.dtype
    is_frozen: bool
    bypass: bool
    copy: bool
    implementation: Implementation


def _apply(
    norm: LayerNorm | RMSNorm,
    x: jax.Array,
    dtype: DTypeLike | None,
    *,
    bypass: bool = False,
    copy: bool = False,
) -> Any:
    if x.shape[-1:] != norm.scale.shape:
        raise ValueError(
            f"This norm takes {norm.scale.shape[0]} features, but got the shape {x.shape}."
        )
    weights = (norm.scale, norm.bias) if isinstance(norm, LayerNorm) else (norm.scale,)
    kind = _Norm(
        norm.eps,
        jnp.dtype(norm.policy.compute_dtype if dtype is None else dtype),
        all(weight.is_frozen for weight in weights),
        bypass,
        copy,
        kernels.implementation(),
    )
    scale, bias, *_ = *(weight.operands(beside=x)[0] for weight in weights), None
    sinks = [weight.read(jnp.float32, beside=x) for weight in weights]
    return _normalize(kind, x, (scale, bias), (*sinks, None)[:2])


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
    options: Any = {"weights": not kind.is_frozen, "implementation": kind.implementation}
    x_grad, *weight_grads = normalize_backward(*saved, *grads, **options)
    return x_grad, None, tuple(weight_grads)


_normalize.defvjp(_forward, _backward)
