"""Bottleneck adapters (Houlsby et al., 2019) add a small residual MLP after each sublayer."""

import dataclasses

import jax
from flax import nnx

from jaxmp import nn
from jaxmp.models.base import LanguageModel
from jaxmp.nn.block import Block
from jaxmp.nn.linear import WideLinear
from jaxmp.nn.mlp import activate
from jaxmp.peft.method import DROPOUT_SITES, Method
from jaxmp.utils.ranges import Rate, Width

_SUBLAYERS = ("attention", "cross_attention", "mlp")


@dataclasses.dataclass(frozen=True)
class Adapters(Method):
    """Maps each sublayer's output x to x + up(silu(down(norm(x)))). up starts at zero."""

    kind = "adapter"

    width: Width = 32
    """Width of the bottleneck."""
    dropout: Rate = 0.0
    """Dropout on what an adapter adds."""

    def attach(self, model: LanguageModel, rngs: nnx.Rngs) -> None:
        for block in model.blocks:
            names = [name for name in _SUBLAYERS if getattr(block, name) is not None]
            block.adapters = nnx.Dict({name: Bottleneck(block, self, rngs) for name in names})


class Bottleneck(nnx.Module):
    """Computes one adapter, which every tensor rank replicates, without communication."""

    def __init__(self, block: Block, method: Adapters, rngs: nnx.Rngs) -> None:
        policy, [hidden] = block.policy, block.mlp_norm.scale.shape
        self.dropout = method.dropout
        self.norm = type(block.mlp_norm)(hidden, policy=policy, eps=block.mlp_norm.eps)
        self.down = WideLinear(
            hidden, method.width, policy=policy, rngs=rngs, init_std=hidden**-0.5
        )
        self.up = WideLinear(method.width, hidden, policy=policy, rngs=rngs, init_std=0)

    def __call__(self, x: jax.Array, keys: jax.Array | None) -> jax.Array:
        change = self.up(activate("silu", self.down(self.norm(x))))
        return x + nn.dropout(change, self.dropout, nn.fold_keys(keys, DROPOUT_SITES["adapter"]))
