"""Fuses an MLP's bias and activation into its matmuls, forward and backward.

An epilogue runs on a tile of a matmul's fp32 accumulator while that is still in registers, which
saves writing the tile to memory and reading it back. The forward epilogue adds the bias, applies
the activation, and stores the activation's derivative where an unfused MLP would store its input.
The backward epilogue then only multiplies by that derivative and sums the bias's gradient.
"""

import functools
import math
from collections.abc import Callable
from typing import Literal

import jax
import jax.numpy as jnp
from jax import lax

from jaxmp_kernels import matmul
from jaxmp_kernels.backend import Implementation, dispatch
from jaxmp_kernels.matmul import KERNEL

Activation = Literal["gelu-tanh", "gelu", "relu", "silu"]

FUNCTIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "gelu-tanh": jax.nn.gelu,
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    "relu": jax.nn.relu,
    "silu": jax.nn.silu,
}


def matmul_activation(
    x: jax.Array,
    weight: jax.Array,
    bias: jax.Array | None,
    activation: Activation,
    *,
    derivative: bool = True,
    implementation: Implementation = None,
) -> list[jax.Array]:
    """Returns `activation(x @ weight + bias)` and, if asked, its derivative, in the dtype of `x`.

    For ReLU the result is returned twice, because its sign gives the derivative.
    """
    results = 2 if derivative and activation != "relu" else 1
    static = activation, results
    arrays = x, weight, bias
    reason = matmul.unsupported(len(x), weight.shape, x.dtype)
    outputs = dispatch(
        KERNEL, implementation, _forward_pallas, _forward_xla, static, arrays, reason
    )
    return [outputs[0], outputs[-1]] if derivative else outputs


def matmul_activation_backward(
    grad: jax.Array,
    weight: jax.Array,
    derivative: jax.Array,
    activation: Activation,
    *,
    column_sums: bool = True,
    implementation: Implementation = None,
) -> list[jax.Array]:
    """Returns `(grad @ weight.T) * derivative` and, if asked, its fp32 column sums for the bias."""
    static = activation, column_sums
    arrays = grad, weight, derivative
    reason = matmul.unsupported(len(grad), weight.shape, grad.dtype)
    return dispatch(KERNEL, implementation, _backward_pallas, _backward_xla, static, arrays, reason)


def _forward_xla(
    activation: Activation, results: int, x: jax.Array, weight: jax.Array, bias: jax.Array | None
) -> list[jax.Array]:
    y = jnp.dot(x, weight, preferred_element_type=jnp.float32)
    y = y if bias is None else y + bias.astype(jnp.float32)[None]
    pair = jax.jvp(FUNCTIONS[activation], (y,), (jnp.ones_like(y),))
    return [result.astype(x.dtype) for result in pair[:results]]


def _times_derivative(
    activation: Activation, y: jax.Array, derivative: jax.Array
) -> list[jax.Array]:
    derivative = derivative.astype(jnp.float32)
    return [jnp.where(derivative > 0, y, 0) if activation == "relu" else y * derivative]


def _backward_xla(
    activation: Activation, sums: bool, grad: jax.Array, weight: jax.Array, derivative: jax.Array
) -> list[jax.Array]:
    y = jnp.dot(grad, weight.T, preferred_element_type=jnp.float32)
    [y] = _times_derivative(activation, y, derivative)
    return [y.astype(grad.dtype), y.sum(0)] if sums else [y.astype(grad.dtype)]


@functools.partial(jax.jit, static_argnums=(0, 1))
def _forward_pallas(
    activation: Activation, results: int, x: jax.Array, weight: jax.Array, bias: jax.Array | None
) -> list[jax.Array]:
    def epilogue(y: jax.Array, _: None) -> list[jax.Array]:
        return list(_WITH_DERIVATIVE[activation](y))[:results]

    return matmul.with_epilogue(x, weight, epilogue, name="activation", results=results, bias=bias)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _backward_pallas(
    activation: Activation, sums: bool, grad: jax.Array, weight: jax.Array, derivative: jax.Array
) -> list[jax.Array]:
    return matmul.with_epilogue(
        grad,
        weight,
        functools.partial(_times_derivative, activation),
        name="activation_backward",
        transpose=True,
        operand=derivative,
        column_sums=sums,
    )


def _reciprocal(x: jax.Array) -> jax.Array:
    """Returns `1 / x` in two instructions, where a division takes ten."""
    return jnp.square(lax.rsqrt(x))


def _times_sigmoid(
    x: jax.Array, exponent: jax.Array, x_du_dx: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Returns `x * sigmoid(u)` and its derivative, given `exponent = -u / ln 2`."""
    sigmoid = _reciprocal(1 + jnp.exp2(exponent))
    return x * sigmoid, sigmoid * (1 + x_du_dx * (1 - sigmoid))


def _gelu_tanh(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    # It is written as a sigmoid, because the GPU's fast tanh has only 11 bits.
    linear = 2 * math.sqrt(2 / math.pi)
    cubic, square, base = 0.044715 * linear, x * x, -1 / math.log(2)
    exponent = x * (square * (cubic * base) + linear * base)
    return _times_sigmoid(x, exponent, x * (square * (3 * cubic) + linear))


def _gelu(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    # Abramowitz and Stegun's 26.2.17 is within 8e-8, and shares its exp with the derivative.
    density = jnp.exp2(x * x * (-0.5 / math.log(2)) - math.log2(2 * math.pi) / 2)
    t = _reciprocal(1 + 0.2316419 * jnp.abs(x))
    series = 1.330274429 * t
    for coefficient in (-1.821255978, 1.781477937, -0.356563782, 0.319381530):
        series = (series + coefficient) * t
    cdf = jnp.where(x < 0, density * series, 1 - density * series)
    return x * cdf, cdf + x * density


_WITH_DERIVATIVE: dict[str, Callable[[jax.Array], tuple[jax.Array, ...]]] = {
    "gelu-tanh": _gelu_tanh,
    "gelu": _gelu,
    "relu": lambda x: (jnp.where(x <= 0, 0, x),),
    "silu": lambda x: _times_sigmoid(x, x * (-1 / math.log(2)), x),
}
