"""GPT-2's architecture: a pre-norm decoder with learned positions."""

import dataclasses
import math
from collections.abc import Mapping

import jax
import jax.numpy as jnp
from flax import nnx

from jaxmp import nearest, nn
from jaxmp.mesh import TENSOR
from jaxmp.nn import products
from jaxmp.nn.attention import AttentionImplementation, check_heads
from jaxmp.nn.block import Checkpointing
from jaxmp.nn.dropout import check_rate
from jaxmp.policy import Policy


@dataclasses.dataclass(frozen=True)
class GPTConfig:
    """The model."""

    layers: int = 12
    """Transformer blocks."""
    hidden: int = 768
    """Width of the residual stream."""
    heads: int = 12
    """Attention heads."""
    mlp_ratio: int = 4
    """Width of the MLP, as a multiple of hidden."""
    sequence_length: int = 1024
    """Tokens in a sequence."""
    vocab_size: int = 50257
    """Token ids that the model knows."""
    pad_vocab_to: int = 128
    """The table is padded to a multiple of this and of the tensor size, with no probability."""
    tie_embeddings: bool = True
    """Use the token table as the output head."""
    dropout: float = 0.0
    """Dropout on the embeddings, and after attention and the MLP."""
    attention_dropout: float = 0.0
    """Dropout on attention weights. Above 0, attention runs in XLA, which is slower than cuDNN."""
    fp32_residual: bool = False
    """Keep the residual stream in fp32."""
    checkpointing: Checkpointing = "none"
    """What the backward pass recomputes: all but matrix products (selective), or all (full)."""
    attention: AttentionImplementation = "auto"
    """With auto, cuDNN where it supports the case, and otherwise XLA."""
    init_std: float = 0.02
    """Standard deviation of the initial weights."""

    def check(self, tensor: int = 1) -> None:
        """Refuses sizes that do not fit each other, or `tensor` ranks."""
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            if field.type is int and value < 1:
                raise ValueError(f"model.{field.name} must be at least 1, not {value}.")
        if not 0 < self.init_std < math.inf:
            raise ValueError(f"model.init_std must be above 0, not {self.init_std}.")
        check_rate(self.dropout, "model.dropout")
        check_rate(self.attention_dropout, "model.attention_dropout")
        if self.hidden % self.heads:
            raise ValueError(
                f"model.hidden {self.hidden} does not divide by model.heads {self.heads}. Use "
                f"{nearest.divisors(self.heads, self.hidden)} heads, or a hidden size of "
                f"{nearest.multiples(self.hidden, self.heads)}."
            )
        check_heads(self.heads, tensor)


class GPT(nn.StagedModel):
    """`model(ids)` gives logits. A batch has "ids", "targets" and, if it likes, a "mask".

    Methods that take `keys`, one for each sample, apply dropout unless they are None.
    """

    def __init__(self, config: GPTConfig, *, policy: Policy, rngs: nnx.Rngs) -> None:
        tensor = jax.sharding.get_abstract_mesh().shape.get(TENSOR, 1)
        config.check(tensor)
        self.config = config
        self.policy = policy

        def table(size: int, pad_to: int = 1, split: bool = False) -> nn.Embedding:
            return nn.Embedding(
                size,
                config.hidden,
                policy=policy,
                rngs=rngs,
                pad_to=pad_to,
                split=split,
                init_std=config.init_std,
            )

        vocabulary = (config.vocab_size, math.lcm(config.pad_vocab_to, tensor), True)
        self.tokens = table(*vocabulary)
        self.positions = table(config.sequence_length)
        self.blocks = nnx.List(
            nn.TransformerBlock(
                config.hidden,
                config.heads,
                config.mlp_ratio * config.hidden,
                policy=policy,
                rngs=rngs,
                dropout=config.dropout,
                attention_dropout=config.attention_dropout,
                attention=config.attention,
                checkpointing=config.checkpointing,
                init_std=config.init_std,
                # Every block adds to the residual stream twice.
                output_std=config.init_std / math.sqrt(2 * config.layers),
            )
            for _ in range(config.layers)
        )
        self.final_norm = nn.LayerNorm(config.hidden, policy=policy)
        self.output = nnx.data(None if config.tie_embeddings else table(*vocabulary))

    def __call__(self, ids: jax.Array, keys: jax.Array | None = None) -> jax.Array:
        """From (samples, positions) to (samples, positions, vocab_size), in the compute dtype."""
        logits = nn.gather_columns(self.head(self.stream({"ids": ids}, keys)))
        if (spec := jax.typeof(logits).sharding.spec)[2] is not None:
            logits = jax.reshard(logits, products.sharded(logits, (spec[0], spec[1])))
        return logits[..., : self.config.vocab_size]

    def begin(self, batch: Mapping[str, jax.Array], keys: jax.Array | None = None) -> jax.Array:
        ids = batch["ids"]
        if ids.ndim != 2 or ids.shape[1] > self.config.sequence_length:
            raise ValueError(
                f"GPT takes ids of shape (samples, up to {self.config.sequence_length} positions), "
                f"not {ids.shape}."
            )
        # Looked up for every sample: a broadcast row makes XLA transpose the whole residual stream.
        positions = jnp.zeros_like(ids, jnp.int32) + jnp.arange(ids.shape[1])[None]
        x = self.tokens(ids) + self.positions(positions)
        x = nn.dropout(x, self.config.dropout, keys)
        return x if self.config.fp32_residual else x.astype(self.policy.compute_dtype)

    def head(self, x: jax.Array) -> jax.Array:
        """This tensor rank's logits, padding included."""
        return (self.tokens if self.output is None else self.output).logits(self.final_norm(x))

    def finish(
        self, stream: jax.Array, batch: Mapping[str, jax.Array], keys: jax.Array | None = None
    ) -> jax.Array:
        """The summed loss of `batch["targets"]` after `batch["ids"]`, where any "mask" is true."""
        logits = self.head(stream)
        losses = nn.cross_entropy(logits, batch["targets"], self.config.vocab_size, split=True)
        return (jnp.where(batch["mask"], losses, 0) if "mask" in batch else losses).sum()

    def count(self, batch: Mapping[str, jax.Array]) -> jax.Array:
        if not {"ids", "targets"} <= batch.keys():
            raise ValueError(f'A batch needs "ids" and "targets", but has {sorted(batch)}.')
        if "mask" in batch:
            return jnp.count_nonzero(batch["mask"])
        return jnp.int32(batch["targets"].size)
