"""Computes an MLP's activation, forward and backward, within the casts to FP8.

The widest arrays of a block are those between the MLP's matmuls. The activation's output, and the
gradients of its inputs, are read only by FP8 matmuls, so they are never written in 16 bits.

A scale must be known before the cast. The forward pass takes the output's maximum in a pass of its
own. The backward pass would read three arrays for that. It takes an upper bound instead: for each
token, the largest gradient of the output times the largest derivative, which the forward pass has
noted. A bound that is 2**k too high costs k of the 30 binades of E5M2, and no precision above them.
"""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxmp_kernels.activation import WITH_DERIVATIVE, Activation
from jaxmp_kernels.backend import Implementation
from jaxmp_kernels.fp8.cast import quantize_results
from jaxmp_kernels.fp8.scaling import E4M3, E5M2, Copies, Quantized, amax, scale_for

_STEEPEST = 1.13  # No activation has a larger slope. GELU's reaches 1.129.


class Ranges(NamedTuple):
    """Holds the output's scale and, for each input, a bound on each token's derivatives."""

    scale: jax.Array
    slopes: list[jax.Array]


@dataclasses.dataclass(frozen=True)
class Forward:
    """Returns `activation(x)`, or in a gated MLP `activation(x) * factor`."""

    activation: Activation

    def __call__(self, x: jax.Array, factor: jax.Array | None = None) -> list[jax.Array]:
        y, _ = WITH_DERIVATIVE[self.activation](x)
        return [y if factor is None else y * factor]


@dataclasses.dataclass(frozen=True)
class Backward:
    """Returns the gradient of each input of `Forward`, and then its output."""

    activation: Activation

    def __call__(
        self, grad: jax.Array, x: jax.Array, factor: jax.Array | None = None
    ) -> list[jax.Array]:
        y, derivative = WITH_DERIVATIVE[self.activation](x)
        if factor is None:
            return [grad * derivative, y]
        return [grad * derivative * factor, grad * y, y * factor]


def ranges(activation: Activation, inputs: Sequence[jax.Array]) -> Ranges:
    """Measures the output and its derivatives, in one pass over the `inputs`."""
    x, *factors = (x.astype(jnp.float32) for x in inputs)
    [output] = Forward(activation)(x, *factors)
    scale = scale_for(amax(output, 1).max(initial=0), E4M3)
    if not factors:
        return Ranges(scale, [jnp.float32(_STEEPEST)])
    [activated] = Forward(activation)(x)
    return Ranges(scale, [_STEEPEST * amax(factors[0], 1), amax(activated, 1)])


def forward(
    activation: Activation,
    inputs: Sequence[jax.Array],
    scale: jax.Array,
    *,
    implementation: Implementation = None,
) -> Quantized:
    """Returns the activation's output, for the forward matmul that follows."""
    arguments = Forward(activation), inputs, [Copies(E4M3, matrix=True)], [scale]
    return quantize_results(*arguments, implementation=implementation)[0]


def backward(
    activation: Activation,
    inputs: Sequence[jax.Array],
    measured: Ranges,
    grad: jax.Array,
    learns: Sequence[bool],
    *,
    implementation: Implementation = None,
) -> list[Quantized]:
    """Returns the gradient of each input, and then the output again.

    Each of them is an operand of one weight's gradient. It is transposed if that weight `learns`.
    """
    largest = amax(grad, 1)
    scales = [scale_for(amax(largest * slopes), E5M2) for slopes in measured.slopes]
    copies = [Copies(E5M2, matrix=True, transposed=x) for x in learns[:-1]]
    return quantize_results(
        Backward(activation),
        [grad, *inputs],
        [*copies, Copies(E4M3, transposed=learns[-1])],
        [*scales, measured.scale],
        implementation=implementation,
    )
