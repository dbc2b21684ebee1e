"""The transformer block and its feed-forward half."""

from typing import Any, Literal

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax

from jaxmp.nn.attention import AttentionImplementation, SelfAttention
from jaxmp.nn.dropout import dropout, fold_keys
from jaxmp.nn.linear import PRODUCT, Linear
from jaxmp.nn.norm import LayerNorm
from jaxmp.policy import Policy

Checkpointing = Literal["none", "selective", "full"]

_KEPT = {
    "selective": jax.checkpoint_policies.save_only_these_names(PRODUCT),
    "full": jax.checkpoint_policies.nothing_saveable,
}


class MLP(nnx.Module):
    """Two linear layers around GELU (its tanh form, in fp32)."""

    def __init__(
        self,
        hidden: int,
        inner: int,
        *,
        policy: Policy,
        rngs: nnx.Rngs,
        init_std: float = 0.02,
        output_std: float = 0.02,
    ) -> None:
        self.policy = policy
        self.up = Linear(hidden, inner, policy=policy, rngs=rngs, split="column", init_std=init_std)
        self.down = Linear(
            inner, hidden, policy=policy, rngs=rngs, split="row", init_std=output_std
        )

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.down(_gelu(self.up(x)))


def _plain_gelu(x: jax.Array) -> jax.Array:
    return jax.nn.gelu(x.astype(jnp.float32)).astype(x.dtype)


def _gelu_backward(x: jax.Array, grad: jax.Array) -> tuple[jax.Array]:
    # Without the barriers XLA stores the forward pass's tanh, and then the result, in fp32.
    x, grad = lax.optimization_barrier((x, grad))
    return lax.optimization_barrier(jax.vjp(_plain_gelu, x)[1](grad))


_gelu = jax.custom_vjp(_plain_gelu)
_gelu.defvjp(lambda x: (_plain_gelu(x), x), _gelu_backward)


class TransformerBlock(nnx.Module):
    """Pre-norm attention and MLP. The residual stream keeps the dtype in which it comes.

    With `checkpointing="selective"` the backward pass keeps the linear layers' outputs and
    recomputes norms, attention and GELU. With "full" it keeps only the block's input.
    """

    def __init__(
        self,
        hidden: int,
        heads: int,
        inner: int,
        *,
        policy: Policy,
        rngs: nnx.Rngs,
        causal: bool = True,
        dropout: float = 0.0,
        attention_dropout: float = 0.0,
        attention: AttentionImplementation = "auto",
        checkpointing: Checkpointing = "none",
        init_std: float = 0.02,
        output_std: float = 0.02,
    ) -> None:
        if checkpointing not in ("none", *_KEPT):
            raise ValueError(
                f'Unknown checkpointing {checkpointing!r}. Use "none", "selective" or "full".'
            )
        self.policy = policy
        self.dropout = dropout
        self.checkpointing = checkpointing
        shared: dict[str, Any] = {
            "policy": policy,
            "rngs": rngs,
            "init_std": init_std,
            "output_std": output_std,
        }
        self.attention_norm = LayerNorm(hidden, policy=policy)
        self.attention = SelfAttention(
            hidden,
            heads,
            causal=causal,
            dropout=attention_dropout,
            implementation=attention,
            **shared,
        )
        self.mlp_norm = LayerNorm(hidden, policy=policy)
        self.mlp = MLP(hidden, inner, **shared)

    def __call__(self, x: jax.Array, keys: jax.Array | None = None) -> jax.Array:
        if self.checkpointing == "none":
            return self._forward(x, keys)
        forward = jax.checkpoint(TransformerBlock._forward, policy=_KEPT[self.checkpointing])
        return forward(self, x, keys)

    def _forward(self, x: jax.Array, keys: jax.Array | None) -> jax.Array:
        attended = self.attention(self.attention_norm(x), fold_keys(keys, 0))
        x = x + dropout(attended, self.dropout, fold_keys(keys, 1)).astype(x.dtype)
        transformed = self.mlp(self.mlp_norm(x))
        return x + dropout(transformed, self.dropout, fold_keys(keys, 2)).astype(x.dtype)
