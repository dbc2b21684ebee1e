"""An MLP's bias and activation as epilogues of its products, forward and backward.

The forward pass stores the activation's slope in place of its input, so that the backward pass
only multiplies. All arithmetic is fp32, on products that have not been rounded.
"""

import functools
import math
from collections.abc import Callable
from typing import Literal

import jax
import jax.numpy as jnp
from jax import lax

from jaxmp_kernels import backend, matmul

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
    slopes: bool = True,
    implementation: backend.Implementation = None,
) -> list[jax.Array]:
    """`activation(x @ weight + bias)` and, if `slopes`, its derivative, in the dtype of `x`.

    ReLU's result shows its slope, and comes twice.
    """
    stores_slopes = slopes and activation != "relu"
    results = backend.dispatch(
        matmul.KERNEL,
        implementation,
        functools.partial(_forward_pallas, activation, stores_slopes),
        functools.partial(_forward_reference, activation, stores_slopes),
        x,
        weight,
        bias,
        unsupported=matmul.unsupported(len(x), weight.shape, x.dtype),
    )
    return [results[0], results[-1]] if slopes else results


def matmul_activation_backward(
    grad: jax.Array,
    weight: jax.Array,
    slopes: jax.Array,
    activation: Activation,
    *,
    column_sums: bool = True,
    implementation: backend.Implementation = None,
) -> list[jax.Array]:
    """`(grad @ weight.T) * slopes` and, if `column_sums`, those in fp32: the bias's gradient."""
    return backend.dispatch(
        matmul.KERNEL,
        implementation,
        functools.partial(_backward_pallas, activation, column_sums),
        functools.partial(_backward_reference, activation, column_sums),
        grad,
        weight,
        slopes,
        unsupported=matmul.unsupported(len(grad), weight.shape, grad.dtype),
    )


def _forward_reference(
    activation: Activation, slopes: bool, x: jax.Array, weight: jax.Array, bias: jax.Array | None
) -> list[jax.Array]:
    wide = jnp.dot(x, weight, preferred_element_type=jnp.float32)
    wide = wide if bias is None else wide + bias.astype(jnp.float32)[None]
    pair = jax.jvp(FUNCTIONS[activation], (wide,), (jnp.ones_like(wide),))
    return [y.astype(x.dtype) for y in pair[: 1 + slopes]]


def _sloped(activation: Activation, wide: jax.Array, slopes: jax.Array) -> list[jax.Array]:
    slopes = slopes.astype(jnp.float32)
    return [jnp.where(slopes > 0, wide, 0) if activation == "relu" else wide * slopes]


def _backward_reference(
    activation: Activation, column_sums: bool, grad: jax.Array, weight: jax.Array, slopes: jax.Array
) -> list[jax.Array]:
    [wide] = _sloped(
        activation, jnp.dot(grad, weight.T, preferred_element_type=jnp.float32), slopes
    )
    return [wide.astype(grad.dtype)] + [wide.sum(0)] * column_sums


@functools.partial(jax.jit, static_argnums=(0, 1))
def _forward_pallas(
    activation: Activation, slopes: bool, x: jax.Array, weight: jax.Array, bias: jax.Array | None
) -> list[jax.Array]:
    def epilogue(wide: jax.Array, _: None) -> list[jax.Array]:
        return list(_WITH_SLOPE[activation](wide))[: 1 + slopes]

    return matmul.product(x, weight, epilogue, name="activation", results=1 + slopes, bias=bias)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _backward_pallas(
    activation: Activation, column_sums: bool, grad: jax.Array, weight: jax.Array, slopes: jax.Array
) -> list[jax.Array]:
    return matmul.product(
        grad,
        weight,
        functools.partial(_sloped, activation),
        name="activation_backward",
        transpose=True,
        operand=slopes,
        column_sums=column_sums,
    )


def _reciprocal(x: jax.Array) -> jax.Array:
    """Two instructions, where a division takes ten."""
    return jnp.square(lax.rsqrt(x))


def _times_sigmoid(
    x: jax.Array, exponent: jax.Array, steepness: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """`x * sigmoid(u)` and its slope, from `exponent = -u / ln 2` and `steepness = x * du/dx`."""
    sigmoid = _reciprocal(1 + jnp.exp2(exponent))
    return x * sigmoid, sigmoid * (1 + steepness * (1 - sigmoid))


def _gelu_tanh(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    # As a sigmoid: the GPU's quick tanh has only 11 bits.
    linear = 2 * math.sqrt(2 / math.pi)
    cubic, square, base = 0.044715 * linear, x * x, -1 / math.log(2)
    exponent = x * (square * (cubic * base) + linear * base)
    return _times_sigmoid(x, exponent, x * (square * (3 * cubic) + linear))


def _gelu(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    # Abramowitz and Stegun's 26.2.17, within 8e-8. It shares its exponential with the slope.
    density = jnp.exp2(x * x * (-0.5 / math.log(2)) - math.log2(2 * math.pi) / 2)
    t = _reciprocal(1 + 0.2316419 * jnp.abs(x))
    series = 1.330274429 * t
    for coefficient in (-1.821255978, 1.781477937, -0.356563782, 0.319381530):
        series = (series + coefficient) * t
    below = jnp.where(x < 0, density * series, 1 - density * series)
    return x * below, below + x * density


_WITH_SLOPE: dict[str, Callable[[jax.Array], tuple[jax.Array, ...]]] = {
    "gelu-tanh": _gelu_tanh,
    "gelu": _gelu,
    "relu": lambda x: (jnp.where(x <= 0, 0, x),),
    "silu": lambda x: _times_sigmoid(x, x * (-1 / math.log(2)), x),
}
