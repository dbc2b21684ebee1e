"""Fuses the work around a pre-norm residual connection into the norm's kernels.

In `x + layer(norm(x))` the gradient of `x` is a sum of two: one through the norm, and one along
the residual connection. The norm's backward kernel adds them, which saves a pass over memory. The
second is also the gradient of the layer's output, so its sum over tokens is the gradient of the
layer's last bias. The kernel computes that sum too, and the layer runs with that bias frozen so
that the gradient is not counted twice.
"""

import copy
from typing import Any

import jax

from jaxmp.nn.attention import CrossAttention, SelfAttention
from jaxmp.nn.kernels import overrides
from jaxmp.nn.linear import Linear
from jaxmp.nn.mlp import MLP
from jaxmp.nn.norm import LayerNorm, RMSNorm, norm_and_residual
from jaxmp.parallel.weight import Frozen, Weight
from jaxmp_kernels import backend, choices, layer_norm

# Each class's last linear layer, and the methods that return that layer's output unchanged.
_LAST_LINEAR = {
    SelfAttention: ("output", ("__call__", "call_with", "_attend")),
    CrossAttention: ("output", ("__call__", "call_with", "_attend")),
    MLP: ("down", ("__call__",)),
}
_CUSTOM_NORM = "cannot add the residual's gradient, because {} has its own __call__"
_CUSTOM_LAYER = (
    "cannot sum the last bias's gradient, because {} or its last linear layer "
    "has its own forward pass"
)


def pre_norm(
    norm: Any, layer: Any, x: jax.Array, *, adds_directly: bool
) -> tuple[Any, jax.Array, jax.Array]:
    """Returns the `layer`, `norm(x)` and `x` from which to compute `x + layer(norm(x))`.

    `adds_directly` promises that nothing, such as dropout, comes between the layer and that sum.
    """
    # The norm is called before each note, because only a kernel's first reason is kept.
    if all(overrides(norm, cls, "__call__") for cls in (LayerNorm, RMSNorm)):
        normalized = norm(x)
        choices.note(layer_norm.KERNEL, _CUSTOM_NORM.format(type(norm).__name__))
        return layer, normalized, x
    if not adds_directly:
        return layer, *norm_and_residual(norm, x)
    if (name := _last_linear(layer)) is None:
        normalized, x = norm_and_residual(norm, x)
        choices.note(layer_norm.KERNEL, _CUSTOM_LAYER.format(type(layer).__name__))
        return layer, normalized, x
    last = getattr(layer, name)
    if x.dtype != last.policy.compute_dtype:
        return layer, *norm_and_residual(norm, x)
    bias = last.bias if isinstance(last.bias, Weight) and last.adapter is None else None
    if bias is not None:
        frozen = Frozen(bias.operands(beside=x)[0])
        layer = _replace(layer, name, _replace(last, "bias", frozen))
    return layer, *norm_and_residual(norm, x, bias)


def add_residual(residual: jax.Array, x: jax.Array) -> jax.Array:
    """Returns `residual + x` in the dtype of `residual`, in a form that XLA adds within a matmul.

    The backward pass needs the old residual. If XLA has to reshape it for the matmul that computes
    `x`, it overlooks that, lets the matmul overwrite it, and then has to copy it first.
    """
    x = x.astype(residual.dtype)
    if x.shape != residual.shape or not x.size or not backend.is_local(residual, x):
        return residual + x
    return (residual.reshape(-1, x.shape[-1]) + x.reshape(-1, x.shape[-1])).reshape(x.shape)


def _last_linear(layer: Any) -> str | None:
    """Returns the name of the `Linear` whose output `layer` is known to return, or None."""
    for cls, (name, methods) in _LAST_LINEAR.items():
        if not overrides(layer, cls, *methods):
            last = getattr(layer, name)
            # `_replace` cannot reach an attribute that a subclass has made a property.
            has_property = hasattr(type(layer), name) or hasattr(type(last), "bias")
            return None if has_property or overrides(last, Linear, "__call__") else name
    return None


def _replace(module: Any, name: str, value: Any) -> Any:
    """Returns a changed copy, because Flax forbids changing a module from an inner trace."""
    changed = copy.copy(module)
    vars(changed)[name] = value
    return changed
