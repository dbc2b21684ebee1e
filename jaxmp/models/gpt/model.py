"""Implements GPT-2's architecture (Radford et al., 2019)."""

import dataclasses

import jax
from flax import nnx

from jaxmp import nn
from jaxmp.models.base import Batch
from jaxmp.models.config import LearnedPositionsConfig
from jaxmp.models.decoder_only import DecoderOnly
from jaxmp.models.layers import LayerFactory
from jaxmp.policy import Policy


@dataclasses.dataclass(frozen=True)
class GPTConfig(LearnedPositionsConfig):
    """These settings give a GPT's sizes and say how it computes."""

    family = "gpt"
    architecture = "decoder"

    scale_by_head_size: bool = True
    """Divide attention scores by the square root of the head size."""
    scale_by_layer: bool = False
    """Divide attention scores by the layer's number, counted from 1."""

    def build(self, *, policy: Policy, rngs: nnx.Rngs) -> "GPT":
        return GPT(self, policy=policy, rngs=rngs)


class GPT(DecoderOnly):
    """GPT is a pre-norm decoder with learned positions. `model(ids)` returns logits.

    A batch has "ids" and "targets", and may have "mask", "attention_mask", "position_ids" and
    "segment_ids".
    """

    config: GPTConfig

    def __init__(self, config: GPTConfig, *, policy: Policy, rngs: nnx.Rngs) -> None:
        make = LayerFactory(config, policy, rngs)
        self.config = config
        self.policy = policy
        self.tokens = make.token_embedding()
        self.positions = make.embedding(config.positions)
        scale = config.head_width**-0.5 if config.scale_by_head_size else 1.0
        self.blocks = nnx.List(
            make.block(
                nn.TransformerBlock,
                attention_scale=scale / number if config.scale_by_layer else scale,
                output_std=make.residual_std(),
            )
            for number in range(1, config.layers + 1)
        )
        self.final_norm = make.norm(nn.LayerNorm)
        self.output = nnx.data(None if config.tie_embeddings else make.token_embedding())

    def _embeddings(self, batch: Batch) -> jax.Array:
        return super()._embeddings(batch) + self.positions(self._position_ids(batch))
