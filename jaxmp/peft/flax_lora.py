"""Adds LoRA to Flax's `nnx.Linear` and `nnx.LinearGeneral`, through their `dot_general` attribute.

Those layers multiply by calling `self.dot_general(inputs, kernel, ...)`. The adapter takes that
function's place, so the layer keeps its class, its place in the model and its weights' names.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax

from jaxmp.nn import matmuls

type FlaxLinear = nnx.Linear | nnx.LinearGeneral


class LowRankDot(nnx.Module):
    """Computes a layer's own product, and adds `dropout(x) @ lora_a @ lora_b * scale` to it.

    For a kernel of shape (*stack, *inputs, *outputs), `lora_a` is (*stack, *inputs, rank) and
    `lora_b` is (*stack, rank, *outputs). `stack` is the layer's batch axes, after any axes along
    which `nnx.vmap` has stacked several layers.
    """

    def __init__(
        self, layer: FlaxLinear, rank: int, scale: float, dropout: float, rngs: nnx.Rngs
    ) -> None:
        kernel, inputs, outputs = layer.kernel, layer.in_features, layer.out_features
        inputs, outputs = (x if isinstance(x, tuple) else (x,) for x in (inputs, outputs))
        stack = kernel.shape[: kernel.ndim - len(inputs) - len(outputs)]
        a = jax.random.normal(rngs.params(), (*stack, *inputs, rank)) * math.prod(inputs) ** -0.5
        b = jnp.zeros((*stack, rank, *outputs))
        marks = {"grad_dtype": kernel.grad_dtype} if kernel.has_metadata("grad_dtype") else {}
        self.lora_a, self.lora_b = (nnx.Param(x.astype(kernel.dtype), **marks) for x in (a, b))
        self.base, self.scale, self.stack_axes = layer.dot_general, scale, len(stack)
        self.dropout = nnx.Dropout(dropout)
        if dropout:
            layers = stack[: len(stack) - len(getattr(layer, "batch_axis", ()))]
            keys = jax.random.split(rngs.params(), layers)
            self.dropout.rngs = nnx.RngStream(keys, tag="dropout")

    def __call__(self, x: jax.Array, kernel: jax.Array, dims: Any, **options: Any) -> jax.Array:
        y = (self.base or lax.dot_general)(x, kernel, dims, **options)
        a, b = self.lora_a[...].astype(x.dtype), self.lora_b[...].astype(x.dtype)
        (contracted, _), (_, batch) = dims
        precision, spec, kept = options["precision"], matmuls.spec_of(y), x.ndim - len(contracted)
        low_sharding = matmuls.sharded(y, (*spec[:kept], None))
        low = lax.dot_general(self.dropout(x), a, dims, precision, out_sharding=low_sharding)
        low = (low.astype(jnp.float32) * self.scale).astype(x.dtype)
        over_rank = ((kept,), (len(batch),)), (batch, batch)
        change = lax.dot_general(
            low, b, over_rank, precision, out_sharding=matmuls.sharded(y, spec)
        )
        return y + change.astype(y.dtype)

    def merge_into(self, layer: FlaxLinear) -> None:
        """Adds the change to the layer's kernel in fp32, and gives it back its own product."""
        kernel, a, b = (
            x[...].astype(jnp.float32) for x in (layer.kernel, self.lora_a, self.lora_b)
        )
        stack = tuple(range(self.stack_axes))
        over_rank = ((a.ndim - 1,), (len(stack),)), (stack, stack)
        sharding = matmuls.sharded(kernel, matmuls.spec_of(kernel))
        change = lax.dot_general(a, b, over_rank, "highest", out_sharding=sharding)
        merged = (kernel + self.scale * change).astype(layer.kernel.dtype)
        # The variable is a new one, so a layer that is tied to the kernel keeps the old.
        layer.kernel = layer.kernel.replace(merged)  # type: ignore[assignment]
        layer.dot_general = (nnx.data if nnx.is_data(self.base) else nnx.static)(self.base)
