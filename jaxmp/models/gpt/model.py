"""GPT-2's architecture: a pre-norm decoder with learned positions."""

import dataclasses
import math
from typing import Any

import jax
from flax import nnx

from jaxmp import nn
from jaxmp.models.base import Batch, LanguageModel, batch_of
from jaxmp.models.config import LearnedPositionsConfig
from jaxmp.models.layers import Layers
from jaxmp.nn.cache import Cache
from jaxmp.policy import Policy


@dataclasses.dataclass(frozen=True)
class GPTConfig(LearnedPositionsConfig):
    """The settings of a GPT: its sizes, and how it computes."""

    family = "gpt"
    architecture = "decoder"

    scale_by_head_size: bool = True
    """Divide attention scores by the root of the head size."""
    scale_by_layer: bool = False
    """Divide attention scores by the layer's number, counted from 1."""

    def build(self, *, policy: Policy, rngs: nnx.Rngs) -> "GPT":
        return GPT(self, policy=policy, rngs=rngs)


class GPT(LanguageModel):
    """GPT-2's pre-norm decoder, with learned positions. `model(ids)` gives logits.

    A batch has "ids" and "targets", and may have "mask", "attention_mask" and "position_ids".
    """

    config: GPTConfig

    def __init__(self, config: GPTConfig, *, policy: Policy, rngs: nnx.Rngs) -> None:
        make = Layers(config, policy, rngs)
        self.config = config
        self.policy = policy
        self.tokens = make.vocabulary()
        self.positions = make.table(config.positions)
        scale = config.head_width**-0.5 if config.scale_by_head_size else 1.0
        self.blocks = nnx.List(
            make.block(
                nn.TransformerBlock,
                attention_scale=scale / number if config.scale_by_layer else scale,
                # Every block adds to the residual stream twice.
                output_std=config.init_std / math.sqrt(2 * config.layers),
            )
            for number in range(1, config.layers + 1)
        )
        self.final_norm = make.norm(nn.LayerNorm)
        self.output = nnx.data(None if config.tie_embeddings else make.vocabulary())

    def __call__(
        self,
        ids: jax.Array,
        attention_mask: jax.Array | None = None,
        *,
        keys: jax.Array | None = None,
        position_ids: jax.Array | None = None,
    ) -> jax.Array:
        """From (samples, positions) to (samples, positions, vocab_size), in the compute dtype."""
        batch = batch_of(ids=ids, attention_mask=attention_mask, position_ids=position_ids)
        return self.logits(self.stream(batch, keys))

    def begin(self, batch: Batch, keys: jax.Array | None = None) -> jax.Array:
        self._check_ids(batch["ids"], self.config.positions)
        x = self._prompted(self.tokens(batch["ids"])) + self.positions(self._position_ids(batch))
        return self._as_stream(x, keys)

    def run_block(
        self,
        block: Any,
        stream: jax.Array,
        batch: Batch,
        keys: jax.Array | None,
        cache: Cache | None = None,
    ) -> jax.Array:
        return block(stream, keys, mask=self._attention_mask(batch), cache=cache)

    def features(self, stream: jax.Array, keys: jax.Array | None = None) -> jax.Array:
        return self.final_norm(stream)
