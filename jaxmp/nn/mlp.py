"""Defines the feed-forward sublayer of a transformer block."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax

from jaxmp.nn import fp8_mlp
from jaxmp.nn.dropout import dropout
from jaxmp.nn.fused_mlp import Parts, can_fuse, fused_mlp
from jaxmp.nn.kernels import overrides
from jaxmp.nn.linear import LINEAR_OUTPUT, Linear, asks_for_fp8, project_columns
from jaxmp.policy import Policy
from jaxmp.utils.ranges import RATE
from jaxmp_kernels.activation import FUNCTIONS, Activation

_KEEP_LINEAR_OUTPUTS = jax.checkpoint_policies.save_only_these_names(LINEAR_OUTPUT)


class MLP(nnx.Module):
    """Computes `down(activation(up(x)))`, or if `gated`, `down(activation(gate(x)) * up(x))`.

    It takes and returns (..., hidden), and shards the `inner` features over the tensor axis.
    `init_std` is the initial standard deviation of `up` and `gate`, and `output_std` of `down`.

    The activation is computed in fp32, and `dropout` follows it. With `fuse` both run inside the
    matmuls wherever a kernel can do that. A gated MLP keeps two arrays of `inner` features for the
    backward pass, not three.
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
        columns = [self.up] if self.gate is None else [self.gate, self.up]
        rate = 0.0 if keys is None else self.dropout
        RATE.check("dropout", rate, "The dropout rate")
        parts = Parts(columns, self.down, self.activation, rate, self.fuse)
        in_fp8 = any(map(asks_for_fp8, (*columns, self.down)))
        with jax.named_scope("mlp"):
            if in_fp8 and fp8_mlp.can_fuse(x, parts):
                return fp8_mlp.fused_mlp(x, keys, parts)
            if not in_fp8 and can_fuse(x, keys, parts):
                return fused_mlp(x, keys, parts)
            projected = project_columns(x, *columns, keys=keys)

            def finish(function: Any, down: Linear, projected: Any, keys: Any) -> jax.Array:
                inner = function(self.activation, *projected)
                return down(dropout(inner, rate, keys, split=-1), keys)

            # Another `__call__` might change its module, which a checkpoint does not allow.
            if (self.gate is None and not in_fp8) or overrides(self.down, Linear, "__call__"):
                return finish(activate, self.down, projected, keys)
            # The backward pass computes the output again, in the pass that makes its gradients.
            checkpointed = jax.checkpoint(finish, static_argnums=0, policy=_KEEP_LINEAR_OUTPUTS)
            return checkpointed(_activate, self.down, projected, keys)


def _activate(name: Activation, x: jax.Array, factor: jax.Array | None = None) -> jax.Array:
    y = FUNCTIONS[name](x.astype(jnp.float32))
    return (y if factor is None else y * factor.astype(jnp.float32)).astype(x.dtype)


def _backward(name: Activation, inputs: Any, grad: jax.Array) -> Any:
    # Without the barrier XLA stores the forward pass's tanh in fp32.
    inputs, grad = lax.optimization_barrier((inputs, grad))
    grads = jax.vjp(functools.partial(_activate, name), *inputs)[1](grad)
    # The selection changes no value. It makes XLA sum the bias's gradient from the rounded result,
    # in the same pass, where it would otherwise store that result in fp32 for the sum.
    return jax.tree.map(lambda x: jnp.where(grad != 0, x, 0), grads)


activate = jax.custom_vjp(_activate, nondiff_argnums=(0,))
activate.defvjp(lambda name, *inputs: (_activate(name, *inputs), inputs), _backward)
