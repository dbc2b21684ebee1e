"""Implements T5 (Raffel et al., 2020), with its RMS norms and relative position bias.

A pipeline needs one list of blocks, so the decoder's follow the encoder's. The hidden states are a
dict of "encoder" and "decoder". Each block updates one entry and passes the other on, which is
also how the encoder's output reaches the cross-attention of later pipeline stages.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from jaxmp import nn
from jaxmp.models.base import Batch, Decode, LanguageModel, batch_of
from jaxmp.models.config import Depth, Length, ModelConfig
from jaxmp.models.layers import LayerFactory
from jaxmp.nn.cache import Cache
from jaxmp.nn.kernels import overrides
from jaxmp.nn.mlp import Activation
from jaxmp.nn.relative_bias import check_buckets
from jaxmp.parallel.collectives import sequence_shards
from jaxmp.policy import Policy
from jaxmp.utils.ranges import Count, Index, Positive, Range

type HiddenStates = dict[str, jax.Array]

_FINAL_DROPOUT_SITE = 100  # No block uses this site for a dropout of its own.


@dataclasses.dataclass(frozen=True)
class T5Config(ModelConfig):
    """These settings give a T5's sizes and say how it computes."""

    family = "t5"
    architecture = "encoder-decoder"
    LENGTHS = ("sequence_length", "target_length")

    sequence_length: Length = 512
    """Tokens that the encoder takes in training."""
    vocab_size: Count = 32128
    """Number of token ids."""
    init_std: Positive = 1.0
    """Standard deviation of the initial embeddings. Matrices start at this over sqrt(fan-in)."""
    activation: Activation = "relu"
    """Activation function of the MLP. T5 v1.1 and Flan-T5 use gelu-tanh with a gate."""
    norm_eps: Positive = 1e-6
    """Epsilon that the norms add to the mean square."""
    gated: bool = False
    """Multiply the MLP's activation by a second projection."""
    decoder_layers: Depth | None = None
    """Number of decoder blocks. The default is as many as the encoder has."""
    target_length: Length = 128
    """Tokens that the decoder takes in training."""
    position_buckets: Count = 32
    """Number of distance buckets in the relative position bias."""
    max_distance: Length = 128
    """Distance from which all keys share the last bucket."""
    scale_output: bool | None = None
    """Divide the LM head's input by sqrt(hidden). The default is to do so if the head is tied."""
    start_token: Index = 0
    """Id of the decoder's first input."""

    @property
    def blocks(self) -> int:
        return self.layers + (self.decoder_layers or self.layers)

    @property
    def encoder_blocks(self) -> int:
        return self.layers

    @property
    def scales_output(self) -> bool:
        return self.tie_embeddings if self.scale_output is None else self.scale_output

    def resolved(self) -> dict[str, Any]:
        own = {"decoder_layers": self.blocks - self.layers, "scale_output": self.scales_output}
        return super().resolved() | own

    def build(self, *, policy: Policy, rngs: nnx.Rngs) -> "T5":
        return T5(self, policy=policy, rngs=rngs)

    def check(self, tensor: int = 1) -> None:
        super().check(tensor)
        check_buckets(self.position_buckets, self.max_distance)
        label = "For this model.vocab_size, model.start_token"
        Range(below=self.vocab_size).check("model.start_token", self.start_token, label)


class LastEncoderBlock(nn.TransformerBlock):
    """Marks the block that the encoder's final norm follows."""


class T5(LanguageModel):
    """T5 is a pre-norm encoder and decoder. `model(encoder_ids, decoder_ids)` returns logits.

    A batch has "encoder_ids", "decoder_ids" and "targets", and may have "mask", "attention_mask"
    for the encoder's ids, and "decoder_attention_mask", which padding on the right does not need.
    With "decoder_segment_ids", a row holds several outputs, which do not see each other.
    """

    INPUTS = ("encoder_ids", "decoder_ids")

    config: T5Config

    def __init__(self, config: T5Config, *, policy: Policy, rngs: nnx.Rngs) -> None:
        make = LayerFactory(config, policy, rngs)
        self.config = config
        self.policy = policy
        self.encoder_blocks = config.layers
        std = config.init_std * config.hidden**-0.5
        self.tokens = make.token_embedding()
        self.encoder_bias, self.decoder_bias = (
            nn.RelativePositionBias(
                config.heads,
                causal=causal,
                buckets=config.position_buckets,
                max_distance=config.max_distance,
                **make.shared | {"init_std": std},
            )
            for causal in (False, True)
        )
        self.blocks = nnx.List(
            make.block(
                LastEncoderBlock if number == config.layers - 1 else nn.TransformerBlock,
                causal=number >= config.layers,
                cross_attention=number >= config.layers,
                attention_scale=1.0,
                gated=config.gated,
                bias=False,
                norm=nn.RMSNorm,
                mlp_dropout=config.dropout,
                init_std=std,
                output_std=config.init_std * config.mlp_width**-0.5,
            )
            for number in range(config.blocks)
        )
        self.encoder_norm = make.norm(nn.RMSNorm)
        self.decoder_norm = make.norm(nn.RMSNorm)
        head_std = config.init_std if config.scales_output else std
        self.output = nnx.data(
            None if config.tie_embeddings else make.token_embedding(init_std=head_std)
        )

    def __call__(
        self,
        encoder_ids: jax.Array,
        decoder_ids: jax.Array,
        attention_mask: jax.Array | None = None,
        *,
        keys: jax.Array | None = None,
        decoder_attention_mask: jax.Array | None = None,
    ) -> jax.Array:
        """Returns logits of shape (batch, decoder sequence, vocab_size), in the compute dtype."""
        batch = batch_of(
            encoder_ids=encoder_ids,
            decoder_ids=decoder_ids,
            attention_mask=attention_mask,
            decoder_attention_mask=decoder_attention_mask,
        )
        return self.logits(self.stream(batch, keys))

    def begin(self, batch: Batch, keys: jax.Array | None = None) -> HiddenStates:
        return {
            half: self.embed(half, batch[f"{half}_ids"], nn.fold_keys(keys, site))
            for site, half in enumerate(("encoder", "decoder"))
        }

    def embed(self, half: str, ids: jax.Array, keys: jax.Array | None = None) -> jax.Array:
        self._check_ids(ids)
        x = self.tokens(ids)
        return self._to_hidden_states(self._with_prompt(x) if half == "encoder" else x, keys)

    def at_targets(self, stream: HiddenStates) -> HiddenStates:
        return stream  # Only the encoder has virtual tokens.

    def run_block(
        self,
        block: Any,
        stream: HiddenStates,
        batch: Batch,
        keys: jax.Array | None,
        cache: Cache | None = None,
    ) -> HiddenStates:
        source, mask = stream["encoder"], self._attention_mask(batch)
        if block.cross_attention is None:
            bias = _position_bias(self.encoder_bias, block, _length(source), _length(source))
            x = block(source, keys, mask=mask, position_bias=bias)
            if isinstance(block, LastEncoderBlock):
                x = self.encoder_norm(x, x.dtype)
                x = nn.dropout(x, self.config.dropout, nn.fold_keys(keys, _FINAL_DROPOUT_SITE))
            return stream | {"encoder": x}
        length = _length(stream["decoder"])
        key_length, first = (length, 0) if cache is None else (cache.capacity, cache.length)
        segments = batch.get("decoder_segment_ids")
        x = block(
            stream["decoder"],
            keys,
            mask=batch.get("decoder_attention_mask"),
            position_bias=_position_bias(self.decoder_bias, block, length, key_length, first),
            source=source,
            source_mask=mask,
            cache=cache,
            # A block that overrides `__call__` need not know this keyword.
            **({} if segments is None else {"segment_ids": segments}),
        )
        return stream | {"decoder": x}

    def features(self, stream: HiddenStates, keys: jax.Array | None = None) -> jax.Array:
        x = self.decoder_norm(stream["decoder"], jnp.float32)
        x = nn.dropout(x, self.config.dropout, keys)
        x = x * self.config.hidden**-0.5 if self.config.scales_output else x
        return x.astype(self.policy.compute_dtype)

    def prefill(
        self, ids: jax.Array, mask: jax.Array, count: int
    ) -> tuple[jax.Array, list[Cache], Decode]:
        """Encodes prompts that are padded on the right, and decodes the start token."""
        blocks, batch = list(self.blocks), {"attention_mask": mask.sum(1)}
        encoded = {"encoder": self.embed("encoder", ids)}
        for block in blocks[: self.encoder_blocks]:
            encoded = self.run_block(block, encoded, batch, None)

        def decode(tokens: jax.Array, step: Any, caches: list[Cache]) -> jax.Array:
            hidden = encoded | {"decoder": self.embed("decoder", tokens[:, None])}
            for block, cache in zip(blocks[self.encoder_blocks :], caches, strict=True):
                hidden = self.run_block(block, hidden, batch, None, cache)
            return self.logits(hidden)[:, 0]

        caches = [Cache(count) for _ in blocks[self.encoder_blocks :]]
        return decode(jnp.full(len(ids), self.config.start_token), 0, caches), caches, decode


def _position_bias(layer: nn.RelativePositionBias, block: Any, *sizes: Any) -> Any:
    """Returns the bias by its diagonals, unless a user's code would make or read the matrix."""
    is_custom = (
        overrides(layer, nn.RelativePositionBias, "__call__")
        or overrides(block, nn.Block, "__call__", "call_with")
        or overrides(block.attention, nn.SelfAttention, "call_with")
    )
    return layer(*sizes) if is_custom else layer.diagonals(*sizes)


def _length(x: jax.Array) -> int:
    """Returns the full sequence length, of which sequence parallelism gives this rank a shard."""
    return x.shape[1] * sequence_shards()
