"""The transformer block."""

import functools
from typing import Any, Literal

import jax
from flax import nnx

from jaxmp.nn.attention import AttentionImplementation, CrossAttention, SelfAttention
from jaxmp.nn.cache import Cache
from jaxmp.nn.dropout import dropout, fold_keys
from jaxmp.nn.linear import LINEAR_OUTPUT
from jaxmp.nn.mlp import MLP, Activation
from jaxmp.nn.norm import LayerNorm, RMSNorm
from jaxmp.nn.residual import branch
from jaxmp.policy import Policy

Checkpointing = Literal["none", "selective", "full"]

_KEPT = {
    "selective": jax.checkpoint_policies.save_only_these_names(LINEAR_OUTPUT),
    "full": jax.checkpoint_policies.nothing_saveable,
}


class TransformerBlock(nnx.Module):
    """Self-attention, cross-attention if asked for, and an MLP.

    Each has a norm before it, or with `post_norm` after its sum with the residual stream. The
    stream keeps the dtype in which it comes. `bias` is that of the linear layers.

    `inner` is the MLP's width. `dropout` follows each of the three, and `attention_dropout` and
    `mlp_dropout` act within them. `attention` and `attention_scale` are `SelfAttention`'s
    `implementation` and `scale`. Its other options and those of `MLP` keep their names.

    With `checkpointing="selective"` the backward pass keeps the linear layers' outputs and
    recomputes norms, attention and the activation. With "full" it keeps only the block's inputs.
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
        cross_attention: bool = False,
        head_size: int | None = None,
        attention_scale: float | None = None,
        activation: Activation = "gelu-tanh",
        gated: bool = False,
        bias: bool = True,
        norm: type[LayerNorm | RMSNorm] = LayerNorm,
        norm_eps: float = 1e-5,
        post_norm: bool = False,
        dropout: float = 0.0,
        attention_dropout: float = 0.0,
        mlp_dropout: float = 0.0,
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
        self.post_norm = post_norm
        self.dropout = dropout
        self.checkpointing = checkpointing
        linear: dict[str, Any] = {
            "policy": policy,
            "rngs": rngs,
            "bias": bias,
            "init_std": init_std,
            "output_std": output_std,
        }
        attending: dict[str, Any] = linear | {
            "head_size": head_size,
            "scale": attention_scale,
            "dropout": attention_dropout,
            "implementation": attention,
        }
        new_norm = functools.partial(norm, hidden, policy=policy, eps=norm_eps)
        self.attention_norm = new_norm()
        self.attention = SelfAttention(hidden, heads, causal=causal, **attending)
        self.cross_attention_norm = nnx.data(new_norm() if cross_attention else None)
        self.cross_attention = nnx.data(
            CrossAttention(hidden, heads, **attending) if cross_attention else None
        )
        self.mlp_norm = new_norm()
        self.mlp = MLP(
            hidden,
            inner,
            activation=activation,
            gated=gated,
            dropout=mlp_dropout,
            fuse=checkpointing != "selective",
            **linear,
        )
        self.adapters: Any = nnx.data(None)
        """From `jaxmp.peft`: for each of the three parts by name, a layer that follows it."""

    def __call__(
        self,
        x: jax.Array,
        keys: jax.Array | None = None,
        *,
        mask: jax.Array | None = None,
        position_bias: jax.Array | None = None,
        source: jax.Array | None = None,
        source_mask: jax.Array | None = None,
        cache: Cache | None = None,
    ) -> jax.Array:
        """`source` and `source_mask` go to cross-attention, and the others to self-attention."""
        if (source is None) != (self.cross_attention is None):
            raise ValueError(
                "A block takes a source if it has cross_attention=True, and only then."
            )
        forward = TransformerBlock._forward
        if self.checkpointing != "none" and cache is None:
            forward = jax.checkpoint(forward, policy=_KEPT[self.checkpointing])
        return forward(self, x, keys, mask, position_bias, source, source_mask, cache)

    def _forward(
        self,
        x: jax.Array,
        keys: jax.Array | None,
        mask: jax.Array | None,
        position_bias: jax.Array | None,
        source: jax.Array | None,
        source_mask: jax.Array | None,
        cache: Cache | None,
    ) -> jax.Array:
        plain = self.adapters is None and not (keys is not None and self.dropout)

        def add(x: jax.Array, part: str, sites: tuple[int, int], **options: Any) -> jax.Array:
            norm, layer, inputs = getattr(self, f"{part}_norm"), getattr(self, part), x
            inside, after = (fold_keys(keys, site) for site in sites)
            if not self.post_norm:
                layer, inputs, x = branch(norm, layer, x, plain=plain)
            change = layer(inputs, keys=inside, **options)
            change = change if self.adapters is None else self.adapters[part](change, inside)
            x = x + dropout(change, self.dropout, after).astype(x.dtype)
            return norm(x, x.dtype) if self.post_norm else x

        x = add(x, "attention", (0, 1), mask=mask, position_bias=position_bias, cache=cache)
        if source is not None:
            x = add(x, "cross_attention", (4, 5), source=source, mask=source_mask, cache=cache)
        return add(x, "mlp", (3, 2))
