"""The linear layer, whole or split over the tensor axis."""

from typing import Literal

import jax
from flax import nnx
from jax.ad_checkpoint import checkpoint_name

from jaxmp.nn import initializers, products
from jaxmp.parallel.collectives import enter_tensor_region, leave_tensor_region, splits_positions
from jaxmp.policy import Policy

PRODUCT = "linear_output"
"""The name by which selective checkpointing keeps a linear layer's output."""

_TENSOR_DIMS = {None: (None, None), "column": (1, 0), "row": (0, None)}


class Linear(nnx.Module):
    """`x @ weight + bias`, from (..., inputs) to (..., outputs) in the compute dtype.

    With `split="column"` each tensor rank holds and returns some of the outputs. With
    `split="row"` each takes some of the inputs, and the ranks sum their results.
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

    def __call__(self, x: jax.Array) -> jax.Array:
        if self.split == "column":
            return project_columns(x, self)[0]
        y = products.matmul(x, self.weight, self.policy)
        return self._with_bias(leave_tensor_region(y) if self.split == "row" else y)

    def _with_bias(self, y: jax.Array) -> jax.Array:
        return checkpoint_name(y if self.bias is None else products.add_bias(y, self.bias), PRODUCT)


def project_columns(x: jax.Array, *layers: Linear) -> list[jax.Array]:
    """Applies several column layers to `x`, with the communication of one."""
    if others := [layer.split for layer in layers if layer.split != "column"]:
        raise ValueError(f'project_columns takes layers with split="column", not {others[0]!r}.')

    def multiply(x: jax.Array, layers: tuple[Linear, ...]) -> list[jax.Array]:
        x = enter_tensor_region(x)
        return [products.matmul(x, layer.weight, layer.policy) for layer in layers]

    # Keeps this rank's positions for the backward pass, which gathers the others again.
    results = (jax.checkpoint(multiply) if splits_positions() else multiply)(x, layers)
    return [layer._with_bias(y) for layer, y in zip(layers, results, strict=True)]
