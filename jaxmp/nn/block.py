"""Defines a transformer block made of given modules, and the standard one that builds its own."""

import functools
from collections.abc import Callable
from typing import Any, Literal

import jax
from flax import nnx

from jaxmp.nn.attention import CrossAttention, SelfAttention
from jaxmp.nn.attention_impl import AttentionImplementation
from jaxmp.nn.attention_inputs import AttentionInputs
from jaxmp.nn.cache import Cache
from jaxmp.nn.dropout import dropout, fold_keys
from jaxmp.nn.kernels import overrides
from jaxmp.nn.linear import LINEAR_OUTPUT, recomputed
from jaxmp.nn.mlp import MLP, Activation
from jaxmp.nn.norm import LayerNorm, RMSNorm
from jaxmp.nn.residual import add_residual, pre_norm
from jaxmp.policy import Policy

Checkpointing = Literal["none", "selective", "full"]

_REMAT_POLICIES = {
    "selective": jax.checkpoint_policies.save_only_these_names(LINEAR_OUTPUT),
    "full": jax.checkpoint_policies.nothing_saveable,
}
# The numbers that are folded into the dropout keys inside each sublayer, and after it.
# A resumed run's masks depend on them.
_DROPOUT_SITES = {"attention": (0, 1), "cross_attention": (4, 5), "mlp": (3, 2)}


class Block(nnx.Module):
    """Applies self-attention, optional cross-attention and an MLP, which it is given as modules.

    Each of these sublayers computes `x + dropout(layer(norm(x)))`, or with `post_norm`,
    `norm(x + dropout(layer(x)))`. The residual stream keeps the dtype in which it arrives. The
    modules may be any that can be called as `SelfAttention`, `CrossAttention`, `MLP` and
    `LayerNorm` are.

    `checkpointing` is that of `TransformerBlock`.
    """

    def __init__(
        self,
        *,
        attention_norm: Any,
        attention: Any,
        mlp_norm: Any,
        mlp: Any,
        policy: Policy,
        cross_attention_norm: Any = None,
        cross_attention: Any = None,
        post_norm: bool = False,
        dropout: float = 0.0,
        checkpointing: Checkpointing = "none",
    ) -> None:
        if checkpointing not in ("none", *_REMAT_POLICIES):
            raise ValueError(
                f'Unknown checkpointing {checkpointing!r}. Use "none", "selective" or "full".'
            )
        if (cross_attention is None) != (cross_attention_norm is None):
            raise ValueError("Give both cross_attention and cross_attention_norm, or neither.")
        self.policy = policy
        self.post_norm = post_norm
        self.dropout = dropout
        self.checkpointing = checkpointing
        self.attention_norm, self.attention = attention_norm, attention
        self.cross_attention_norm = nnx.data(cross_attention_norm)
        self.cross_attention = nnx.data(cross_attention)
        self.mlp_norm, self.mlp = mlp_norm, mlp
        # `jaxmp.peft` may put a dict here that maps each sublayer's name to the adapter after it.
        self.adapters: Any = nnx.data(None)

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
        positions: jax.Array | None = None,
        segment_ids: jax.Array | None = None,
    ) -> jax.Array:
        """Maps hidden states (batch, sequence, hidden) to new ones. `keys` are dropout keys.

        `source` and `source_mask` go to cross-attention, and the others to self-attention.
        """
        inputs = AttentionInputs.of(mask, position_bias=position_bias, cache=cache)
        inputs = inputs._replace(positions=positions, segment_ids=segment_ids)
        return self.call_with(x, keys, inputs, source, AttentionInputs.of(source_mask, cache=cache))

    def call_with(
        self,
        x: jax.Array,
        keys: jax.Array | None,
        inputs: AttentionInputs,
        source: jax.Array | None = None,
        source_inputs: AttentionInputs = AttentionInputs(),  # noqa: B008  It is immutable.
    ) -> jax.Array:
        """Runs the block. `inputs` go to self-attention, `source_inputs` to cross-attention."""
        if (source is None) != (self.cross_attention is None):
            raise ValueError(
                "A block takes a source if it has cross_attention=True, and only then."
            )
        if self.checkpointing == "none" or inputs.cache is not None:
            return Block._forward(self, x, keys, inputs, source, source_inputs)
        forward = jax.checkpoint(Block._forward, policy=_REMAT_POLICIES[self.checkpointing])
        # Only a norm or an adapter after the MLP needs its output for their gradients.
        full = "all" if self.post_norm or self.adapters is not None else "all but the output"
        with recomputed(full if self.checkpointing == "full" else "all but linear layers"):
            return forward(self, x, keys, inputs, source, source_inputs)

    def _forward(
        self,
        x: jax.Array,
        keys: jax.Array | None,
        inputs: AttentionInputs,
        source: jax.Array | None,
        source_inputs: AttentionInputs,
    ) -> jax.Array:
        # A layer with its own `__call__` gets the public keyword arguments, not the inputs.
        def attend(layer: Any, x: jax.Array, keys: jax.Array | None) -> jax.Array:
            if overrides(layer, SelfAttention, "__call__"):
                return layer(x, keys=keys, **inputs.as_keywords())
            return layer.call_with(x, keys, inputs)

        def cross_attend(layer: Any, x: jax.Array, keys: jax.Array | None) -> jax.Array:
            if overrides(layer, CrossAttention, "__call__"):
                mask, cache = source_inputs.mask, source_inputs.cache
                return layer(x, keys=keys, source=source, mask=mask, cache=cache)
            return layer.call_with(x, source, keys, source_inputs)

        x = self._sublayer("attention", attend, x, keys)
        if source is not None:
            x = self._sublayer("cross_attention", cross_attend, x, keys)
        return self._sublayer("mlp", lambda mlp, x, keys: mlp(x, keys=keys), x, keys)

    def _sublayer(
        self, name: str, call: Callable[..., Any], x: jax.Array, keys: jax.Array | None
    ) -> jax.Array:
        """Wraps `call(layer, x, keys)` in its norm, adapter, dropout and residual sum."""
        norm, layer = getattr(self, f"{name}_norm"), getattr(self, name)
        layer_keys, output_keys = (fold_keys(keys, site) for site in _DROPOUT_SITES[name])
        residual = x
        if not self.post_norm:
            adds_directly = self.adapters is None and (keys is None or not self.dropout)
            layer, x, residual = pre_norm(norm, layer, x, adds_directly=adds_directly)
        x = call(layer, x, layer_keys)
        if self.adapters is not None:
            x = self.adapters[name](x, layer_keys)
        x = add_residual(residual, dropout(x, self.dropout, output_keys))
        return norm(x, x.dtype) if self.post_norm else x


class TransformerBlock(Block):
    """Applies self-attention, cross-attention if asked for, and an MLP, as GPT-2, BERT and T5 do.

    Each of the three has a norm before it, or with `post_norm` after its residual sum, and is
    followed by `dropout`. `attention_dropout` and `mlp_dropout` act inside them. `inner` is the
    MLP's width, and `bias` gives the linear layers biases. `attention` and `attention_scale` are
    `SelfAttention`'s `implementation` and `scale`; its other options and `MLP`'s keep their names.

    `checkpointing` is "none", "full" to keep only the block's inputs for the backward pass, or
    "selective" to keep the linear layers' outputs and recompute norms, attention and activations.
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
        shared: dict[str, Any] = {
            "policy": policy,
            "rngs": rngs,
            "bias": bias,
            "init_std": init_std,
            "output_std": output_std,
        }
        options: dict[str, Any] = shared | {
            "head_size": head_size,
            "scale": attention_scale,
            "dropout": attention_dropout,
            "implementation": attention,
        }
        new_norm = functools.partial(norm, hidden, policy=policy, eps=norm_eps)
        # The modules draw from `rngs` in this order, which fixes a seed's initial weights.
        super().__init__(
            attention_norm=new_norm(),
            attention=SelfAttention(hidden, heads, causal=causal, **options),
            cross_attention_norm=new_norm() if cross_attention else None,
            cross_attention=CrossAttention(hidden, heads, **options) if cross_attention else None,
            mlp_norm=new_norm(),
            mlp=MLP(
                hidden,
                inner,
                activation=activation,
                gated=gated,
                dropout=mlp_dropout,
                **shared,
            ),
            policy=policy,
            post_norm=post_norm,
            dropout=dropout,
            checkpointing=checkpointing,
        )
