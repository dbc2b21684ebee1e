"""Defines a linear layer's three matmuls in FP8: forward, input gradient and weight gradient.

    y = x @ w                  E4M3 by E4M3, with fast accumulation
    dx = dy @ w.T              E5M2 by E4M3
    dw = x.T @ dy              E4M3 by E5M2, in the gradient dtype, sent to the weight's sink

The backward pass keeps `x` in FP8, and quantizes the weight again: a copy of every weight would
take more memory than the FP8 activations save. `jaxmp_kernels.fp8` has the recipe.
"""

import functools
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from jaxmp.mesh import mark_varying, varying_axes
from jaxmp.nn import kernels
from jaxmp.nn.matmuls import as_rows, from_rows, sharded, spec_of, sum_of_matmuls
from jaxmp.parallel.weight import LayerVariable
from jaxmp.policy import Policy
from jaxmp_kernels import Implementation, fp8
from jaxmp_kernels.fp8 import E4M3, E5M2, Copies, Quantized


class StaysWideWarning(UserWarning):
    """Says that a layer under an FP8 policy multiplies in its compute dtype."""


def suits(weight: LayerVariable, policy: Policy, x: jax.Array) -> bool:
    """Returns whether FP8 can multiply by `weight`, and warns if not."""
    fp8.check_device(x)
    if reason := fp8.unsupported(weight.shape):
        message = f"A linear layer stays in {jnp.dtype(policy.compute_dtype)}, since FP8 {reason}."
        warnings.warn(message, StaysWideWarning, stacklevel=3)
    return reason is None


def matmuls(x: jax.Array, weights: Sequence[LayerVariable], policy: Policy) -> list[jax.Array]:
    """Returns `x @ weight` for each weight. They share one quantized `x`."""
    return _apply(x, weights, policy, has_sinks=False)[0]


def matmuls_with_sinks(
    x: jax.Array, weights: Sequence[LayerVariable], policy: Policy
) -> tuple[list[jax.Array], list[Quantized]]:
    """Returns what `matmuls` does and, for each result, a sink that nothing may read.

    The caller's backward pass must send each result's gradient to its sink, already quantized. The
    gradient of the result itself is ignored, so XLA computes it only if a bias or LoRA needs it.
    """
    return _apply(x, weights, policy, has_sinks=True)


class Matmul(NamedTuple):
    """Describes the multiplication of a matrix by one weight, for both passes."""

    dtype: jnp.dtype
    grad_dtype: DTypeLike | None  # It is None for a frozen weight.
    sink_dtype: jnp.dtype
    shardings: tuple[Any, Any, Any]  # On Explicit axes, these are those of y, dx and dw.
    implementation: Implementation

    @classmethod
    def of(cls, x: jax.Array, weight: LayerVariable, policy: Policy) -> Self:
        value, sink = weight.operands(beside=x)
        specs = (spec_of(x)[0], spec_of(value)[1]), spec_of(x), spec_of(value)
        shardings: Any = tuple(sharded(x, spec) or sharded(value, spec) for spec in specs)
        grad_dtype = None if weight.is_frozen else policy.grad_dtype
        return cls(x.dtype, grad_dtype, sink.dtype, shardings, kernels.implementation())

    @property
    def learns(self) -> bool:
        return self.grad_dtype is not None

    def forward(self, x: Quantized, weight: jax.Array) -> jax.Array:
        right = self._quantized(weight, Copies(E4M3, transposed=True), after=x)
        return fp8.matmul(x, right, self.dtype, fast=True, out_sharding=self.shardings[0])

    def quantize_gradient(self, grad: jax.Array) -> Quantized:
        copies = Copies(E5M2, matrix=True, transposed=self.learns)
        return fp8.quantize(grad, copies, implementation=self.implementation)

    def input_gradient(self, grad: Quantized, weight: jax.Array) -> jax.Array:
        right = self._quantized(weight, Copies(E4M3, matrix=True), after=grad).T
        return fp8.matmul(grad, right, self.dtype, out_sharding=self.shardings[1])

    def weight_gradient(self, x: Quantized, grad: Quantized) -> jax.Array | None:
        if not self.learns:
            return None
        product = fp8.matmul(x.T, grad, self.grad_dtype, out_sharding=self.shardings[2])
        return product.astype(self.sink_dtype)

    def _quantized(self, weight: jax.Array, copies: Copies, *, after: Quantized) -> Quantized:
        # Without the barrier, XLA may quantize all weights at the start and hold their copies.
        estimate, _ = lax.optimization_barrier((fp8.estimate_scale(weight, E4M3), after.scale))
        return fp8.quantize(weight, copies, estimate, implementation=self.implementation)


def _apply(
    x: jax.Array, weights: Sequence[LayerVariable], policy: Policy, *, has_sinks: bool
) -> tuple[list[jax.Array], list[Quantized]]:
    values, sinks = zip(*(weight.operands(beside=x) for weight in weights), strict=True)
    rows = as_rows(x, values, policy)
    static = tuple(Matmul.of(rows, weight, policy) for weight in weights)
    ys, gradient_sinks = _matmuls(static, has_sinks, rows, values, sinks)
    return [from_rows(y, x) for y in ys], gradient_sinks


def _run(
    static: Sequence[Matmul], has_sinks: bool, x: jax.Array, weights: Any, *, keep: bool
) -> tuple[Any, Any]:
    copies = Copies(E4M3, matrix=True, transposed=keep and any(m.learns for m in static))
    left = fp8.quantize(x, copies, implementation=static[0].implementation)
    ys = [m.forward(left, weight) for m, weight in zip(static, weights, strict=True)]
    sinks = [_gradient_sink(y, m) for y, m in zip(ys, static, strict=True)] if has_sinks else []
    return (ys, sinks), (left._replace(matrix=None), weights)


def _gradient_sink(y: jax.Array, matmul: Matmul) -> Quantized:
    matrix = jnp.zeros_like(y, E5M2)
    scale = mark_varying(jnp.zeros((), jnp.float32), varying_axes(y))
    return Quantized(matrix, matrix.T if matmul.learns else None, scale)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _matmuls(static: Any, has_sinks: bool, x: jax.Array, weights: Any, sinks: Any) -> Any:
    return _run(static, has_sinks, x, weights, keep=False)[0]


def _forward(static: Any, has_sinks: bool, x: jax.Array, weights: Any, _: Any) -> Any:
    return _run(static, has_sinks, x, weights, keep=True)


def _backward(static: Sequence[Matmul], has_sinks: bool, saved: Any, cotangents: Any) -> Any:
    (x, weights), (wide, grads) = saved, cotangents
    if not has_sinks:
        grads = list(map(Matmul.quantize_gradient, static, wide))
    x_grad = sum_of_matmuls(map(Matmul.input_gradient, static, grads, weights))
    return x_grad, None, tuple(m.weight_gradient(x, g) for m, g in zip(static, grads, strict=True))


_matmuls.defvjp(_forward, _backward)
