"""Defines the linear layer, which is replicated, column-parallel or row-parallel."""

from collections.abc import Sequence
from typing import Any, Literal, Self

import jax
import jax.numpy as jnp
from flax import nnx
from jax.ad_checkpoint import checkpoint_name

from jaxmp.nn import fp8_matmuls, initializers, matmuls
from jaxmp.parallel.collectives import (
    enter_tensor_region,
    is_sequence_parallel,
    leave_tensor_region,
)
from jaxmp.policy import Policy

LINEAR_OUTPUT = "linear_output"  # Selective checkpointing keeps the arrays of this name.
recomputed = jax.make_user_context("nothing")
"""A checkpointed block says here what its backward pass computes again, so that a fused layer
stores what suits: "all", "all but the output" of its MLP, or "all but linear layers"."""
# For each `split`, the dimensions of the weight and of the bias that the tensor axis shards.
_TENSOR_DIMS = {None: (None, None), "column": (1, 0), "row": (0, None)}


class LinearAdapter(nnx.Module):
    """Changes a linear layer's input or output, as LoRA and IA3 do."""

    def before(self, x: jax.Array) -> jax.Array:
        """Returns the new input. Column layers skip this, because they may share their input."""
        return x

    @classmethod
    def after(
        cls, adapters: Sequence[Self], x: jax.Array, ys: Sequence[jax.Array], keys: jax.Array | None
    ) -> list[jax.Array]:
        """Returns the new outputs of the layers of `adapters`, which computed `ys` from one `x`."""
        raise NotImplementedError


class LowRankAdapter(LinearAdapter):
    """Adds `b(scale * a(dropout(x)))` to a layer's output. A fused matmul can take in that sum."""

    a: "Linear"
    b: "Linear"
    scale: float
    dropout: float

    @classmethod
    def reduce(
        cls, adapters: Sequence[Self], x: jax.Array, keys: jax.Array | None
    ) -> list[jax.Array]:
        """Returns `a(dropout(x))` for each of `adapters`."""
        raise NotImplementedError

    def scaled(self, reduced: jax.Array) -> jax.Array:
        """Returns the input of `b`."""
        return reduced.astype(jnp.float32) * self.scale

    @classmethod
    def after(
        cls, adapters: Sequence[Self], x: jax.Array, ys: Sequence[jax.Array], keys: jax.Array | None
    ) -> list[jax.Array]:
        parts = zip(adapters, cls.reduce(adapters, x, keys), ys, strict=True)
        return [y + adapter.b(adapter.scaled(reduced)) for adapter, reduced, y in parts]


class Linear(nnx.Module):
    """Computes `x @ weight + bias`, from (..., inputs) to (..., outputs) in the compute dtype.

    `split` chooses Megatron's tensor parallelism. With "column" each rank holds and returns a shard
    of the outputs. With "row" each takes a shard of the inputs, and the ranks sum their results.
    `keys` are dropout keys for the `adapter` that `jaxmp.peft` may set. The policy says whether
    the matmuls are in FP8.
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
        adapter_input, x = with_adapter_input(x, [self])
        [y] = _multiply(x, [self])
        y = leave_tensor_region(y) if self.split == "row" else y
        return finish([self], adapter_input, [y], keys)[0]


class WideLinear(Linear):
    """Multiplies in the compute dtype under an FP8 policy too, as adapters and heads must."""


def asks_for_fp8(layer: Any) -> bool:
    is_eligible = isinstance(layer, Linear) and not isinstance(layer, WideLinear)
    return is_eligible and layer.policy.matmul == "fp8"


def uses_fp8(layer: Linear, x: jax.Array) -> bool:
    return asks_for_fp8(layer) and fp8_matmuls.suits(layer.weight, layer.policy, x)


def finish_row(layer: Linear, partial_output: jax.Array) -> jax.Array:
    """Sums a row layer's matmul over the tensor ranks, and adds the bias."""
    return with_bias(layer, leave_tensor_region(partial_output))


def with_bias(layer: Linear, y: jax.Array) -> jax.Array:
    return y if layer.bias is None else matmuls.add_bias(y, layer.bias)


def project_columns(
    x: jax.Array, *layers: Linear, keys: jax.Array | None = None
) -> list[jax.Array]:
    """Applies several column layers to `x`, with the communication of one."""
    if others := [layer.split for layer in layers if layer.split != "column"]:
        raise ValueError(f'project_columns takes layers with split="column", not {others[0]!r}.')
    x, adapter_input = with_adapter_input(x, layers)
    return finish(layers, adapter_input, column_matmuls(x, layers), keys)


def with_adapter_input(x: jax.Array, layers: Sequence[Linear]) -> tuple[jax.Array, ...]:
    """Returns `x` twice: for the layers' own matmuls, and for their adapters."""
    return matmuls.fan_out(x, 2) if any(layer.adapter for layer in layers) else (x, x)


def column_matmuls(x: jax.Array, layers: Sequence[Linear]) -> list[jax.Array]:
    """Multiplies `x` by each column layer's weight, without its bias or its adapter."""

    def multiply(x: jax.Array, layers: Sequence[Linear]) -> list[jax.Array]:
        return _multiply(enter_tensor_region(x), layers)

    # The checkpoint saves only this rank's shard of the sequence. The backward pass gathers again.
    return (jax.checkpoint(multiply) if is_sequence_parallel() else multiply)(x, layers)


def _multiply(x: jax.Array, layers: Sequence[Linear]) -> list[jax.Array]:
    """Multiplies `x` by each layer's weight. FP8 layers with one policy quantize it together."""
    groups: dict[Policy | int, list[int]] = {}
    for number, layer in enumerate(layers):
        groups.setdefault(layer.policy if uses_fp8(layer, x) else number, []).append(number)
    ys: dict[int, jax.Array] = {}
    inputs = matmuls.fan_out(x, len(groups)) if len(groups) > 1 else [x]
    for own_x, (key, numbers) in zip(inputs, groups.items(), strict=True):
        if isinstance(key, Policy):
            weights = [layers[number].weight for number in numbers]
            ys.update(zip(numbers, fp8_matmuls.matmuls(own_x, weights, key), strict=True))
        else:
            ys[key] = matmuls.matmul(own_x, layers[key].weight, layers[key].policy)
    return [ys[number] for number in range(len(layers))]


def finish(
    layers: Sequence[Linear], x: jax.Array, results: Sequence[jax.Array], keys: jax.Array | None
) -> list[jax.Array]:
    """Applies the layers' biases, and their adapters, which are all of one type."""
    ys = {
        number: with_bias(layer, y)
        for number, (layer, y) in enumerate(zip(layers, results, strict=True))
    }
    if adapters := {n: layer.adapter for n, layer in enumerate(layers) if layer.adapter}:
        group = list(adapters.values())
        adapted = group[0].after(group, x, [ys[n] for n in adapters], keys)
        ys.update(zip(adapters, adapted, strict=True))
    return [checkpoint_name(y, LINEAR_OUTPUT) for y in ys.values()]
