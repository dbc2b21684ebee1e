"""Bottleneck adapters: a small residual MLP after each attention and each MLP."""

import dataclasses

import jax
from flax import nnx

from jaxmp import nn
from jaxmp.models.base import LanguageModel
from jaxmp.nn.mlp import activate
from jaxmp.peft.method import DROPOUT_SITES, Method
from jaxmp.utils.ranges import Rate, Width


@dataclasses.dataclass(frozen=True)
class Adapters(Method):
    """Bottleneck adapters: x + up(silu(down(norm(x)))). up starts at zero."""

    kind = "adapter"

    width: Width = 32
    """Features in the bottleneck."""
    dropout: Rate = 0.0
    """On what an adapter adds."""

    def attach(self, model: LanguageModel, rngs: nnx.Rngs) -> None:
        for block in model.blocks:
            parts = ["attention", *["cross_attention"] * (block.cross_attention is not None), "mlp"]
            block.adapters = nnx.Dict({part: Bottleneck(block, self, rngs) for part in parts})


class Bottleneck(nnx.Module):
    """Whole on each tensor rank, so it needs no communication. Its norm is of the host's kind."""

    def __init__(self, host: nn.TransformerBlock, method: Adapters, rngs: nnx.Rngs) -> None:
        policy, [hidden] = host.policy, host.mlp_norm.scale.shape
        self.dropout = method.dropout
        self.norm = type(host.mlp_norm)(hidden, policy=policy, eps=host.mlp_norm.eps)
        self.down = nn.Linear(hidden, method.width, policy=policy, rngs=rngs, init_std=hidden**-0.5)
        self.up = nn.Linear(method.width, hidden, policy=policy, rngs=rngs, init_std=0)

    def __call__(self, x: jax.Array, keys: jax.Array | None) -> jax.Array:
        change = self.up(activate("silu", self.down(self.norm(x))))
        return x + nn.dropout(change, self.dropout, nn.fold_keys(keys, DROPOUT_SITES["adapter"]))
