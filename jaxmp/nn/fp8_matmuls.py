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
        warnings.warn(message, StaysWideWarning, stacklevel=1)  # So each shape warns once.
    return reason is None


def matmuls(x: jax.Array, weights: Sequence[LayerVariable], policy: Policy) -> list[jax.Array]:
    """Returns `x @ weight` for each weight. They share one quantized `x`."""
    values, sinks = zip(*(weight.operands(beside=x) for weight in weights), strict=True)
    rows = as_rows(x, values, policy)
    static = tuple(
        Matmul.of(rows, policy, *own) for own in zip(weights, values, sinks, strict=True)
    )
    return [from_rows(y, x) for y in _matmuls(static, rows, values, sinks)]


class Matmul(NamedTuple):
    """Describes the multiplication of a matrix by one weight, for both passes."""

    dtype: jnp.dtype
    grad_dtype: DTypeLike | None  # It is None for a frozen weight.
    sink_dtype: jnp.dtype
    shardings: tuple[Any, Any, Any]  # On Explicit axes, these are those of y, dx and dw.
    implementation: Implementation

    @classmethod
    def of(
        cls, x: jax.Array, policy: Policy, weight: LayerVariable, value: jax.Array, sink: jax.Array
    ) -> Self:
        specs = (spec_of(x)[0], spec_of(value)[1]), spec_of(x), spec_of(value)
        shardings: Any = tuple(sharded(x, spec) or sharded(value, spec) for spec in specs)
        grad_dtype = None if weight.is_frozen else policy.grad_dtype
        return cls(x.dtype, grad_dtype, sink.dtype, shardings, kernels.implementation())

    @property
    def learns(self) -> bool:
        return self.grad_dtype is not None

    def forward(self, x: Quantized, weight: jax.Array) -> jax.Array:
        x, right = self._operands(x, weight, Copies(E4M3, transposed=True))
        return fp8.matmul(x, right, self.dtype, fast=True, out_sharding=self.shardings[0])

    def quantize_gradient(self, grad: jax.Array) -> Quantized:
        copies = Copies(E5M2, matrix=True, transposed=self.learns)
        return fp8.quantize(grad, copies, implementation=self.implementation)

    def input_gradient(self, grad: Quantized, weight: jax.Array) -> jax.Array:
        grad, right = self._operands(grad, weight, Copies(E4M3, matrix=True))
        return fp8.matmul(grad, right.T, self.dtype, out_sharding=self.shardings[1])

    def weight_gradient(self, x: Quantized, grad: Quantized) -> jax.Array | None:
        if not self.learns:
            return None
        product = fp8.matmul(x.T, grad, self.grad_dtype, out_sharding=self.shardings[2])
        return product.astype(self.sink_dtype)

    def _operands(
        self, left: Quantized, weight: jax.Array, copies: Copies
    ) -> tuple[Quantized, Quantized]:
        """Returns `left` and the quantized weight, whose cast waits for `left`."""
        weight = weight.astype(self.dtype)  # `value_and_grad` hands over a widened weight.
        # Without the barrier, XLA quantizes later layers' weights early and holds their copies.
        # Both results must be used, or it drops the other operand.
        estimate, scale = lax.optimization_barrier((fp8.estimate_scale(weight, E4M3), left.scale))
        right = fp8.quantize(weight, copies, estimate, implementation=self.implementation)
        return left._replace(scale=scale), right


def forward(
    static: Sequence[Matmul], x: jax.Array, weights: Sequence[jax.Array], *, keep: bool
) -> tuple[list[jax.Array], Quantized]:
    """Returns the products and, with `keep`, `x` as the weights' gradients read it."""
    copies = Copies(E4M3, matrix=True, transposed=keep)
    left = fp8.quantize(x, copies, implementation=static[0].implementation)
    ys = [matmul.forward(left, weight) for matmul, weight in zip(static, weights, strict=True)]
    return ys, left._replace(matrix=None)


def backward(
    static: Sequence[Matmul], x: Quantized, weights: Sequence[jax.Array], grads: Sequence[Quantized]
) -> tuple[jax.Array, tuple[jax.Array | None, ...]]:
    """Returns the gradient of `x`, and those for the weights' sinks."""
    x_grad = sum_of_matmuls(map(Matmul.input_gradient, static, grads, weights))
    return x_grad, tuple(m.weight_gradient(x, grad) for m, grad in zip(static, grads, strict=True))


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _matmuls(static: Any, x: jax.Array, weights: Any, sinks: Any) -> list[jax.Array]:
    return forward(static, x, weights, keep=False)[0]


def _matmuls_forward(static: Any, x: jax.Array, weights: Any, _: Any) -> Any:
    ys, kept = forward(static, x, weights, keep=any(matmul.learns for matmul in static))
    return ys, (kept, weights)


def _matmuls_backward(static: Any, saved: Any, grads: Any) -> Any:
    (x, weights), quantized = saved, list(map(Matmul.quantize_gradient, static, grads))
    x_grad, weight_grads = backward(static, x, weights, quantized)
    return x_grad, None, weight_grads


_matmuls.defvjp(_matmuls_forward, _matmuls_backward)
