"""T5's architecture: a pre-norm encoder and decoder, with RMS norms and relative positions."""

import dataclasses
from typing import Annotated, Any

import jax
import jax.numpy as jnp
from flax import nnx

from jaxmp import nn
from jaxmp.models.base import Batch, LanguageModel, batch_of
from jaxmp.models.config import Depth, Length, ModelConfig
from jaxmp.models.layers import Layers
from jaxmp.nn.cache import Cache
from jaxmp.nn.mlp import Activation
from jaxmp.nn.relative_bias import check_buckets
from jaxmp.parallel.collectives import sequence_shards
from jaxmp.policy import Policy
from jaxmp.utils.ranges import POSITIVE, Count, Index

type Stream = dict[str, jax.Array]
"""Of "encoder" and "decoder". Each block changes one, and hands the other on."""


@dataclasses.dataclass(frozen=True)
class T5Config(ModelConfig):
    """The settings of a T5: its sizes, and how it computes."""

    family = "t5"
    architecture = "encoder-decoder"

    sequence_length: Length = 512
    """Tokens that the encoder takes in training."""
    vocab_size: Count = 32128
    """Token ids that the model knows."""
    init_std: Annotated[float, POSITIVE] = 1.0
    """Standard deviation of the initial embeddings, and of matrices times their inputs' root."""
    activation: Activation = "relu"
    """In the MLP. T5 v1.1 and Flan-T5 have gelu-tanh, gated."""
    norm_eps: Annotated[float, POSITIVE] = 1e-6
    """Added to the mean square in norms."""
    gated: bool = False
    """Multiply the MLP's activation by a second projection."""
    decoder_layers: Depth | None = None
    """By default as many as the encoder has."""
    target_length: Length = 128
    """Tokens that the decoder takes in training."""
    position_buckets: Count = 32
    """Distances that the position bias tells apart."""
    max_distance: Length = 128
    """From here on all distances have one bias."""
    scale_output: bool | None = None
    """Divide the head's input by the root of hidden. By default if the head is tied."""
    start_token: Index = 0
    """The decoder's first input."""

    @property
    def blocks(self) -> int:
        return self.layers + (self.decoder_layers or self.layers)

    @property
    def encoder_blocks(self) -> int:
        return self.layers

    @property
    def lengths(self) -> tuple[int, ...]:
        return self.sequence_length, self.target_length

    @property
    def scales_output(self) -> bool:
        return self.tie_embeddings if self.scale_output is None else self.scale_output

    def _resolved(self) -> dict[str, Any]:
        own = {"decoder_layers": self.blocks - self.layers, "scale_output": self.scales_output}
        return super()._resolved() | own

    def build(self, *, policy: Policy, rngs: nnx.Rngs) -> "T5":
        return T5(self, policy=policy, rngs=rngs)

    def check(self, tensor: int = 1) -> None:
        super().check(tensor)
        check_buckets(self.position_buckets, self.max_distance)
        if self.start_token >= self.vocab_size:
            raise ValueError(
                f"model.start_token must be below model.vocab_size {self.vocab_size}, not "
                f"{self.start_token}."
            )


class LastEncoderBlock(nn.TransformerBlock):
    """The encoder's final norm follows it."""


class T5(LanguageModel):
    """T5's encoder and decoder. `model(encoder_ids, decoder_ids)` gives logits.

    A batch has "encoder_ids", "decoder_ids" and "targets", and may have "mask", "attention_mask"
    for the encoder's ids, and "decoder_attention_mask", which padding on the right does not need.
    `blocks` are the encoder's, and then the decoder's.
    """

    INPUTS = ("encoder_ids", "decoder_ids")

    config: T5Config

    def __init__(self, config: T5Config, *, policy: Policy, rngs: nnx.Rngs) -> None:
        make = Layers(config, policy, rngs)
        self.config = config
        self.policy = policy
        self.encoder_blocks = config.layers
        std = config.init_std * config.hidden**-0.5
        self.tokens = make.vocabulary()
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
            None if config.tie_embeddings else make.vocabulary(init_std=head_std)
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
        """(samples, the decoder's positions, vocab_size), in the compute dtype."""
        batch = batch_of(
            encoder_ids=encoder_ids,
            decoder_ids=decoder_ids,
            attention_mask=attention_mask,
            decoder_attention_mask=decoder_attention_mask,
        )
        return self.logits(self.stream(batch, keys))

    def begin(self, batch: Batch, keys: jax.Array | None = None) -> Stream:
        return {
            half: self.embed(half, batch[f"{half}_ids"], nn.fold_keys(keys, site))
            for site, half in enumerate(("encoder", "decoder"))
        }

    def embed(self, half: str, ids: jax.Array, keys: jax.Array | None = None) -> jax.Array:
        self._check_ids(ids)
        x = self.tokens(ids)
        return self._as_stream(self._prompted(x) if half == "encoder" else x, keys)

    def at_targets(self, stream: Stream) -> Stream:
        return stream

    def run_block(
        self,
        block: Any,
        stream: Stream,
        batch: Batch,
        keys: jax.Array | None,
        cache: Cache | None = None,
    ) -> Stream:
        source, mask = stream["encoder"], self._attention_mask(batch)
        if block.cross_attention is None:
            bias = self.encoder_bias(_length(source), _length(source))
            x = block(source, keys, mask=mask, position_bias=bias)
            if isinstance(block, LastEncoderBlock):
                x = self.encoder_norm(x, x.dtype)
                x = nn.dropout(x, self.config.dropout, nn.fold_keys(keys, _AFTER_THE_BLOCK))
            return stream | {"encoder": x}
        length = _length(stream["decoder"])
        known, first = (length, 0) if cache is None else (cache.capacity, cache.length)
        x = block(
            stream["decoder"],
            keys,
            mask=batch.get("decoder_attention_mask"),
            position_bias=self.decoder_bias(length, known, first),
            source=source,
            source_mask=mask,
            cache=cache,
        )
        return stream | {"decoder": x}

    def features(self, stream: Stream, keys: jax.Array | None = None) -> jax.Array:
        x = self.decoder_norm(stream["decoder"], jnp.float32)
        x = nn.dropout(x, self.config.dropout, keys)
        x = x * self.config.hidden**-0.5 if self.config.scales_output else x
        return x.astype(self.policy.compute_dtype)


_AFTER_THE_BLOCK = 100
"""A dropout site that the block itself does not use."""


def _length(x: jax.Array) -> int:
    """Of the whole sequence, of which this rank may hold a part."""
    return x.shape[1] * sequence_shards()
