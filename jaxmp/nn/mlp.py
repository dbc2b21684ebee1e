"""The feed-forward half of a transformer block."""

import functools
from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax

from jaxmp.nn.dropout import dropout
from jaxmp.nn.linear import Linear, project_columns
from jaxmp.policy import Policy

Activation = Literal["gelu-tanh", "gelu", "relu", "silu"]

_FUNCTIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "gelu-tanh": jax.nn.gelu,
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    "relu": jax.nn.relu,
    "silu": jax.nn.silu,
}


class MLP(nnx.Module):
    """`down(activation(up(x)))`, or if `gated`, `down(activation(gate(x)) * up(x))`.

    The activation is computed in fp32, and `dropout` follows it.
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
        init_std: float = 0.02,
        output_std: float = 0.02,
    ) -> None:
        if activation not in _FUNCTIONS:
            raise ValueError(
                f"Unknown activation {activation!r}. Use one of {', '.join(_FUNCTIONS)}."
            )
        self.policy = policy
        self.activation = activation
        self.dropout = dropout
        linear = functools.partial(Linear, policy=policy, rngs=rngs, bias=bias)
        self.up = linear(hidden, inner, split="column", init_std=init_std)
        self.down = linear(inner, hidden, split="row", init_std=output_std)
        self.gate = nnx.data(
            linear(hidden, inner, split="column", init_std=init_std) if gated else None
        )

    def __call__(self, x: jax.Array, keys: jax.Array | None = None) -> jax.Array:
        layers = [self.up] if self.gate is None else [self.gate, self.up]
        inner = activate(self.activation, *project_columns(x, *layers, keys=keys))
        return self.down(dropout(inner, self.dropout, keys, split=-1), keys)


def _activate(name: Activation, x: jax.Array, factor: jax.Array | None = None) -> jax.Array:
    wide = _FUNCTIONS[name](x.astype(jnp.float32))
    return (wide if factor is None else wide * factor.astype(jnp.float32)).astype(x.dtype)


def _backward(name: Activation, inputs: Any, grad: jax.Array) -> Any:
    # Without the barriers XLA stores the forward pass's tanh, and then the result, in fp32.
    inputs, grad = lax.optimization_barrier((inputs, grad))
    return lax.optimization_barrier(jax.vjp(functools.partial(_activate, name), *inputs)[1](grad))


activate = jax.custom_vjp(_activate, nondiff_argnums=(0,))
activate.defvjp(lambda name, *inputs: (_activate(name, *inputs), inputs), _backward)
