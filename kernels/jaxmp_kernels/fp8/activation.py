"""Defines an MLP's activation and its derivative as functions for `quantize_results`.

The widest arrays of a block are those between the MLP's matmuls. The activation's output, and the
gradients of its inputs, are read only by FP8 matmuls, so they are never written in 16 bits.
"""

import dataclasses

import jax

from jaxmp_kernels.activation import WITH_DERIVATIVE, Activation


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
