"""Defines the feed-forward sublayer of a transformer block."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax

from jaxmp.nn.dropout import dropout
from jaxmp.nn.fused_mlp import can_fuse, fused_mlp
from jaxmp.nn.linear import Linear, project_columns
from jaxmp.policy import Policy
from jaxmp_kernels.activation import FUNCTIONS, Activation


class MLP(nnx.Module):
    """Computes `down(activation(up(x)))`, or if `gated`, `down(activation(gate(x)) * up(x))`.

    It takes and returns (..., hidden), and shards the `inner` features over the tensor axis.
    `init_std` is the initial standard deviation of `up` and `gate`, and `output_std` of `down`.

    The activation is computed in fp32, and `dropout` follows it. With `fuse` it runs inside the
    matmuls wherever a kernel can do that, and the output of `up` is never stored.
    """

    def __init__(
        self,
        hidden: int,
        inner: int,
        *,
        policy: Policy,
        rngs: nnx.Rngs,
        activation: Activation = "gelu-tanh",
        gated: bool = False,
        bias: bool = True,
        dropout: float = 0.0,
        fuse: bool = True,
        init_std: float = 0.02,
        output_std: float = 0.02,
    ) -> None:
        if activation not in FUNCTIONS:
            raise ValueError(
                f"Unknown activation {activation!r}. Use one of {', '.join(FUNCTIONS)}."
            )
        self.policy = policy
        self.activation = activation
        self.dropout = dropout
        self.fuse = fuse
        linear = functools.partial(Linear, policy=policy, rngs=rngs, bias=bias)
        self.up = linear(hidden, inner, split="column", init_std=init_std)
        self.down = linear(inner, hidden, split="row", init_std=output_std)
        self.gate = nnx.data(
            linear(hidden, inner, split="column", init_std=init_std) if gated else None
        )

    def __call__(self, x: jax.Array, keys: jax.Array | None = None) -> jax.Array:
        with jax.named_scope("mlp"):
            if can_fuse(x, self.up, self.down, self._unsupported(training=keys is not None)):
                return fused_mlp(x, self.up, self.down, self.activation)
            layers = [self.up] if self.gate is None else [self.gate, self.up]
            inner = activate(self.activation, *project_columns(x, *layers, keys=keys))
            return self.down(dropout(inner, self.dropout, keys, split=-1), keys)

    def _unsupported(self, *, training: bool) -> str | None:
        """Says which of this MLP's settings the fused kernel lacks, if any."""
        if self.gate is not None:
            return "has no gated form"
        if training and self.dropout:
            return "has no dropout after the activation"
        if not self.fuse:
            return "is turned off by selective checkpointing or by fuse=False"
        return None


def _activate(name: Activation, x: jax.Array, factor: jax.Array | None = None) -> jax.Array:
    y = FUNCTIONS[name](x.astype(jnp.float32))
    return (y if factor is None else y * factor.astype(jnp.float32)).astype(x.dtype)


def _backward(name: Activation, inputs: Any, grad: jax.Array) -> Any:
    # Without the barriers XLA stores the forward pass's tanh, and then the result, in fp32.
    inputs, grad = lax.optimization_barrier((inputs, grad))
    return lax.optimization_barrier(jax.vjp(functools.partial(_activate, name), *inputs)[1](grad))


activate = jax.custom_vjp(_activate, nondiff_argnums=(0,))
activate.defvjp(lambda name, *inputs: (_activate(name, *inputs), inputs), _backward)
