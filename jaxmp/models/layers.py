"""Builds layers with the sizes and options of a model's config."""

import itertools
import math
from typing import Any

import jax
from flax import nnx

from jaxmp import nn
from jaxmp.mesh import TENSOR
from jaxmp.models.config import ModelConfig
from jaxmp.policy import Policy


class LayerFactory:
    """Makes a model's layers, after checking its config against the current mesh."""

    def __init__(self, config: ModelConfig, policy: Policy, rngs: nnx.Rngs) -> None:
        self._tensor = jax.sharding.get_abstract_mesh().shape.get(TENSOR, 1)
        config.check(self._tensor)
        self._config, self._blocks = config, itertools.count()
        self.shared: dict[str, Any] = {"policy": policy, "rngs": rngs, "init_std": config.init_std}

    def embedding(self, size: int, **options: Any) -> nn.Embedding:
        return nn.Embedding(size, self._config.hidden, **self.shared | options)

    def token_embedding(self, **options: Any) -> nn.Embedding:
        """Returns a vocabulary-parallel embedding, which can also serve as an LM head."""
        pad_to = math.lcm(self._config.pad_vocab_to, self._tensor)
        return self.embedding(self._config.vocab_size, pad_to=pad_to, split=True, **options)

    def norm[N: (nn.LayerNorm, nn.RMSNorm)](self, kind: type[N]) -> N:
        return kind(self._config.hidden, policy=self.shared["policy"], eps=self._config.norm_eps)

    def residual_std(self) -> float:
        """Returns GPT-2's `output_std`, which allows for two residual sums in every block."""
        return self._config.init_std / math.sqrt(2 * self._config.layers)

    def block[B: nn.TransformerBlock](self, kind: type[B], **options: Any) -> B:
        """Returns the model's next block. Its number decides whether it is recomputed."""
        config = self._config
        return kind(
            config.hidden,
            config.heads,
            config.mlp_width,
            head_size=config.head_size,
            activation=config.activation,
            norm_eps=config.norm_eps,
            dropout=config.dropout,
            attention_dropout=config.attention_dropout,
            attention=config.attention,
            checkpointing=config.checkpointing_of(next(self._blocks)),
            **self.shared | options,
        )
