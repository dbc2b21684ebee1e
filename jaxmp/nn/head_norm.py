"""Applies the norm of each attention head together with the rotary positions that follow it."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from jaxmp.nn import kernels
from jaxmp.nn.norm import HeadNorm
from jaxmp.nn.rotary import Rotary
from jaxmp.parallel.collectives import shared_by_shards
from jaxmp_kernels import backend, choices, head_norm
from jaxmp_kernels.head_norm import Angles


def norm_and_rotate(norm: Any, rotary: Rotary, x: jax.Array, positions: jax.Array) -> jax.Array:
    """Returns `rotary(norm(x), positions)`, from one kernel where that is possible."""
    reason: str | None
    if kernels.overrides(norm, HeadNorm, "__call__") or kernels.overrides(
        rotary, Rotary, "__call__"
    ):
        reason = "cannot rotate the heads, because their norm or the Rotary has its own __call__"
    elif jnp.issubdtype(positions.dtype, jnp.floating) or x.dtype != norm.policy.compute_dtype:
        reason = "needs integer positions, and heads in their norm's compute dtype"
    else:
        angles = Angles(*rotary.cos_and_sin(x, positions))
        reason = head_norm.unsupported(x, angles)
    reason = backend.why_not(head_norm.KERNEL, kernels.implementation(), reason, x)
    if reason is not None:
        choices.note(head_norm.KERNEL, reason)
        return rotary(norm(x), positions)
    with jax.named_scope("norm_and_rotary"):
        scale = shared_by_shards(norm.scale.read(jnp.float32, beside=x))
        return _fused(norm.eps, x, scale, angles)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _fused(eps: float, x: jax.Array, scale: jax.Array, angles: Angles) -> jax.Array:
    return head_norm.normalize_and_rotate(x, scale, angles, eps)


def _backward(eps: float, inputs: Any, grad: jax.Array) -> Any:
    x, scale, angles = inputs
    return *head_norm.normalize_and_rotate_backward(x, scale, angles, grad, eps), None


_fused.defvjp(lambda eps, *inputs: (_fused(eps, *inputs), inputs), _backward)
