"""Implements Llama's architecture (Touvron et al., 2023), which Mistral and Qwen share."""

import dataclasses
import json
from typing import Any, Literal

from flax import nnx

from jaxmp import nn
from jaxmp.models.base import Batch
from jaxmp.models.config import ModelConfig
from jaxmp.models.decoder_only import DecoderOnly
from jaxmp.models.layers import LayerFactory
from jaxmp.nn.cache import Cache
from jaxmp.nn.mlp import Activation
from jaxmp.nn.rotary import Scaling
from jaxmp.policy import Policy
from jaxmp.utils.ranges import Count, Index, Positive


@dataclasses.dataclass(frozen=True)
class LlamaConfig(ModelConfig):
    """These settings give a Llama's sizes and say how it computes."""

    family = "llama"
    architecture = "decoder"
    FREE = ModelConfig.FREE | {"max_positions", "export_type", "generation_config"}

    tie_embeddings: bool = False
    """Use the token embedding as the LM head."""
    activation: Activation = "silu"
    """Activation function of the MLP's gate. silu makes it SwiGLU."""
    kv_heads: Count | None = None
    """Number of key and value heads, each shared by a group of query heads. By default heads."""
    max_positions: Count | None = None
    """The context length that an export states. Rotary positions set no limit of their own."""
    qkv_bias: bool = False
    """Give the query, key and value projections a bias, as in Qwen2."""
    output_bias: bool = False
    """Give attention's output projection a bias."""
    mlp_bias: bool = False
    """Give the MLP's three projections a bias."""
    qk_norm: bool = False
    """Apply an RMSNorm to each head's query and key, as in Qwen3."""
    window: Count | None = None
    """Sliding window: a token attends to this many of the latest tokens, as in Mistral."""
    window_layers: tuple[Index, ...] = ()
    """The blocks that have the sliding window, counted from 0. By default all."""
    rope_theta: Positive = 10_000.0
    """Base of the rotary positions' wavelengths."""
    rope_scaling: Scaling = "none"
    """How the rotary positions are stretched to a longer context."""
    rope_factor: Positive = 1.0
    """How many times the rotary positions are stretched."""
    rope_original_positions: Count | None = None
    """The context length before stretching, for llama3 and yarn."""
    rope_low_freq_factor: Positive = 1.0
    """llama3 stretches the features that turn fewer times than this in the original context."""
    rope_high_freq_factor: Positive = 4.0
    """llama3 keeps the features that turn more often than this in the original context."""
    rope_beta_slow: Positive = 1.0
    """yarn stretches the features that turn fewer times than this in the original context."""
    rope_beta_fast: Positive = 32.0
    """yarn keeps the features that turn more often than this in the original context."""
    rope_attention_factor: Positive | None = None
    """yarn multiplies queries and keys by this. The default is 1 + 0.1 ln(rope_factor)."""
    rope_truncate: bool = True
    """Round the ends of yarn's blend to whole pairs of features."""
    export_type: Literal["llama", "mistral", "qwen2", "qwen3"] | None = None
    """The model_type of an export. By default the source's, or else the first that fits."""
    generation_config: str = "{}"
    """JSON for an export's generation_config.json, by default the source's. jaxmp only keeps it."""

    @classmethod
    def display_name(cls) -> str:
        return "Llama"

    @property
    def key_heads(self) -> int:
        return self.kv_heads or self.heads

    @property
    def rotary(self) -> nn.Rotary:
        names = (field.name for field in dataclasses.fields(nn.Rotary))
        return nn.Rotary(**{name: getattr(self, f"rope_{name}") for name in names})

    def window_of(self, block: int) -> int | None:
        return self.window if not self.window_layers or block in self.window_layers else None

    def resolved(self) -> dict[str, Any]:
        context = max(self.max_positions or 0, self.sequence_length)
        return super().resolved() | {"kv_heads": self.key_heads, "max_positions": context}

    def stretched(self, other: ModelConfig) -> list[str]:
        # Only slower rotations count, so a config that forgets the source's is still refused.
        assert isinstance(other, LlamaConfig)
        names = ["rope_theta"] if other.rope_theta > self.rope_theta else []
        if other.rope_factor > self.rope_factor:
            scaling = (field.name for field in dataclasses.fields(nn.Rotary))
            names += [f"rope_{name}" for name in scaling if name != "theta"]
        return [name for name in names if getattr(self, name) != getattr(other, name)]

    def check(self, tensor: int = 1) -> None:
        super().check(tensor)
        self.rotary.check(self.head_width, "model.rope_")
        if self.window_layers and self.window is None:
            raise ValueError("model.window_layers needs a model.window. Give one, or leave it out.")
        if (last := max(self.window_layers, default=0)) >= self.layers:
            raise ValueError(
                f"model.window_layers has {last}, but the blocks are 0 to {self.layers - 1}."
            )
        try:
            json.loads(self.generation_config).keys()
        except (ValueError, TypeError, AttributeError, RecursionError):
            raise ValueError(
                f"model.generation_config is {self.generation_config!r}. Give the text of a JSON "
                'object, such as {"top_k": 20}.'
            ) from None

    def build(self, *, policy: Policy, rngs: nnx.Rngs) -> "Llama":
        return Llama(self, policy=policy, rngs=rngs)


class Llama(DecoderOnly):
    """Llama is a pre-norm decoder with RMSNorm, rotary positions, grouped queries and a gated MLP.

    `model(ids)` returns logits. A batch has "ids" and "targets", and may have "mask",
    "attention_mask", "position_ids" and "segment_ids".
    """

    config: LlamaConfig

    def __init__(self, config: LlamaConfig, *, policy: Policy, rngs: nnx.Rngs) -> None:
        make = LayerFactory(config, policy, rngs)
        self.config = config
        self.policy = policy
        self.tokens = make.token_embedding()
        self.blocks = nnx.List(self._block(make, number) for number in range(config.layers))
        self.final_norm = make.norm(nn.RMSNorm)
        self.output = nnx.data(None if config.tie_embeddings else make.token_embedding())

    def _block(self, make: LayerFactory, number: int) -> nn.Block:
        config = self.config
        shared: dict[str, Any] = make.shared | {"output_std": make.residual_std()}
        attention = nn.SelfAttention(
            config.hidden,
            config.heads,
            kv_heads=config.kv_heads,
            head_size=config.head_size,
            bias=config.qkv_bias,
            output_bias=config.output_bias,
            rotary=config.rotary,
            qk_norm=config.qk_norm,
            norm_eps=config.norm_eps,
            window=config.window_of(number),
            dropout=config.attention_dropout,
            implementation=config.attention,
            **shared,
        )
        mlp = nn.MLP(
            config.hidden,
            config.mlp_width,
            activation=config.activation,
            gated=True,
            bias=config.mlp_bias,
            **shared,
        )
        return nn.Block(
            attention_norm=make.norm(nn.RMSNorm),
            attention=attention,
            mlp_norm=make.norm(nn.RMSNorm),
            mlp=mlp,
            policy=self.policy,
            dropout=config.dropout,
            checkpointing=config.checkpointing_of(number),
        )

    def _attention_keywords(self, batch: Batch, cache: Cache | None) -> dict[str, Any]:
        keywords = super()._attention_keywords(batch, cache)
        if "position_ids" in batch:
            shape, given = batch["ids"].shape, batch["position_ids"].shape
            if given not in (shape, (1, shape[1]), shape[1:]):
                raise ValueError(f"position_ids must have the ids' shape, {shape}, not {given}.")
            # After the prompt, the cache holds the virtual tokens, and they are not run again.
            is_cached = cache is not None and cache.self_attention is not None
            skipped = self.virtual_tokens if is_cached else 0
            keywords["positions"] = self._position_ids(batch)[:, skipped:]
        return keywords
