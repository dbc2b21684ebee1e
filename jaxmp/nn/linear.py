"""The linear layer, whole or split over the tensor axis."""

from collections.abc import Sequence
from typing import Literal, Self

import jax
from flax import nnx
from jax.ad_checkpoint import checkpoint_name

from jaxmp.nn import initializers, matmuls
from jaxmp.parallel.collectives import (
    enter_tensor_region,
    is_sequence_parallel,
    leave_tensor_region,
)
from jaxmp.policy import Policy

LINEAR_OUTPUT = "linear_output"
"""The name by which selective checkpointing keeps a linear layer's output."""

_TENSOR_DIMS = {None: (None, None), "column": (1, 0), "row": (0, None)}


class LinearAdapter(nnx.Module):
    """Changes what a linear layer takes, or what it returns."""

    def before(self, x: jax.Array) -> jax.Array:
        """Asked of any but a column layer, whose input other layers may share."""
        return x

    @classmethod
    def after(
        cls, adapters: Sequence[Self], x: jax.Array, ys: Sequence[jax.Array], keys: jax.Array | None
    ) -> list[jax.Array]:
        """The layers of `adapters` made `ys`, all from `x`."""
        raise NotImplementedError


class Linear(nnx.Module):
    """`x @ weight + bias`, from (..., inputs) to (..., outputs) in the compute dtype.

    With `split="column"` each tensor rank holds and returns some of the outputs. With
    `split="row"` each takes some of the inputs, and the ranks sum their results.
    `keys` are for the dropout of its `adapter`, which `jaxmp.peft` sets.
    """

    def __init__(
        self,
        inputs: int,
        outputs: int,
        *,
        policy: Policy,
        rngs: nnx.Rngs,
        bias: bool = True,
        split: Literal["column", "row"] | None = None,
        init_std: float = 0.02,
    ) -> None:
        if split not in _TENSOR_DIMS:
            raise ValueError(f'Unknown split {split!r}. Use "column", "row" or None.')
        weight_dim, bias_dim = _TENSOR_DIMS[split]
        self.policy = policy
        self.split = split
        self.weight = initializers.normal(
            rngs.params(), (inputs, outputs), init_std, policy, weight_dim
        )
        self.bias = nnx.data(
            initializers.constant(0, (outputs,), policy, bias_dim) if bias else None
        )
        self.adapter: LinearAdapter | None = nnx.data(None)

    def __call__(self, x: jax.Array, keys: jax.Array | None = None) -> jax.Array:
        if self.split == "column":
            return project_columns(x, self, keys=keys)[0]
        x = x if self.adapter is None else self.adapter.before(x)
        again, x = matmuls.fan_out(x, 2) if self.adapter else (x, x)
        y = matmuls.matmul(x, self.weight, self.policy)
        y = leave_tensor_region(y) if self.split == "row" else y
        return _finish([self], again, [y], keys)[0]


def finish_row(layer: Linear, product: jax.Array) -> jax.Array:
    """What a row layer with no adapter returns, from this rank's `product`."""
    return _finish([layer], product, [leave_tensor_region(product)], None)[0]


def project_columns(
    x: jax.Array, *layers: Linear, keys: jax.Array | None = None
) -> list[jax.Array]:
    """Applies several column layers to `x`, with the communication of one."""
    if others := [layer.split for layer in layers if layer.split != "column"]:
        raise ValueError(f'project_columns takes layers with split="column", not {others[0]!r}.')
    x, again = matmuls.fan_out(x, 2) if any(layer.adapter for layer in layers) else (x, x)
    return _finish(layers, again, column_products(x, layers), keys)


def column_products(x: jax.Array, layers: Sequence[Linear]) -> list[jax.Array]:
    """Without the layers' biases and adapters."""

    def multiply(x: jax.Array, layers: Sequence[Linear]) -> list[jax.Array]:
        inputs = matmuls.fan_out(enter_tensor_region(x), len(layers))
        return [
            matmuls.matmul(x, layer.weight, layer.policy)
            for x, layer in zip(inputs, layers, strict=True)
        ]

    # Keeps this rank's positions for the backward pass, which gathers the others again.
    return (jax.checkpoint(multiply) if is_sequence_parallel() else multiply)(x, layers)


def _finish(
    layers: Sequence[Linear], x: jax.Array, results: Sequence[jax.Array], keys: jax.Array | None
) -> list[jax.Array]:
    """Applies the layers' biases, and their adapters, which are all of one type."""
    ys = {
        number: y if layer.bias is None else matmuls.add_bias(y, layer.bias)
        for number, (layer, y) in enumerate(zip(layers, results, strict=True))
    }
    if adapters := {n: layer.adapter for n, layer in enumerate(layers) if layer.adapter}:
        own = list(adapters.values())
        ys.update(zip(adapters, own[0].after(own, x, [ys[n] for n in adapters], keys), strict=True))
    return [checkpoint_name(y, LINEAR_OUTPUT) for y in ys.values()]
