"""BERT's architecture: a post-norm encoder, with a masked-LM head and a binary one."""

import dataclasses
from typing import Annotated, Any

import jax
import jax.numpy as jnp
from flax import nnx

from jaxmp import nn
from jaxmp.models.base import Batch, LanguageModel, batch_of
from jaxmp.models.config import LearnedPositionsConfig, Length
from jaxmp.models.layers import Layers
from jaxmp.nn.mlp import Activation, activate
from jaxmp.policy import Policy
from jaxmp.utils.ranges import POSITIVE, Count


@dataclasses.dataclass(frozen=True)
class BERTConfig(LearnedPositionsConfig):
    """The settings of a BERT: its sizes, and how it computes."""

    family = "bert"
    architecture = "encoder"

    sequence_length: Length = 512
    """Tokens in a training sequence."""
    vocab_size: Count = 30522
    """Token ids that the model knows."""
    activation: Activation = "gelu"
    """In the MLP and the masked-LM head."""
    norm_eps: Annotated[float, POSITIVE] = 1e-12
    """Added to the variance in norms."""
    token_types: Count = 2
    """Segments that the model tells apart."""
    sentence_order: bool = True
    """A binary head, which learns whether a sequence's two segments were swapped."""

    def build(self, *, policy: Policy, rngs: nnx.Rngs) -> "BERT":
        return BERT(self, policy=policy, rngs=rngs)


class BERT(LanguageModel):
    """BERT's post-norm encoder. `model(ids)` gives the masked-LM logits.

    A batch has "ids" and "targets", and may have "mask", "attention_mask", "token_type_ids" and
    "position_ids". With "target_positions", (samples, n), "targets" and "mask" are of those alone.
    With "sentence_order", (samples,), the binary head's mean loss is added to the tokens' mean: 0
    is in order, 1 is swapped, and a sample with -1 is left out.
    """

    config: BERTConfig

    def __init__(self, config: BERTConfig, *, policy: Policy, rngs: nnx.Rngs) -> None:
        make = Layers(config, policy, rngs)
        self.config = config
        self.policy = policy
        self.tokens = make.vocabulary(bias=config.tie_embeddings)
        self.positions = make.table(config.positions)
        self.token_types = make.table(config.token_types)
        self.embedding_norm = make.norm(nn.LayerNorm)
        self.blocks = nnx.List(
            make.block(
                nn.TransformerBlock, causal=False, post_norm=True, output_std=config.init_std
            )
            for _ in range(config.layers)
        )
        self.transform = nn.Linear(config.hidden, config.hidden, **make.shared)
        self.transform_norm = make.norm(nn.LayerNorm)
        self.output = nnx.data(None if config.tie_embeddings else make.vocabulary(bias=True))
        self.pooler, self.order = (
            nnx.data(nn.Linear(config.hidden, n, **make.shared) if config.sentence_order else None)
            for n in (config.hidden, 2)
        )

    def __call__(
        self,
        ids: jax.Array,
        attention_mask: jax.Array | None = None,
        *,
        keys: jax.Array | None = None,
        token_type_ids: jax.Array | None = None,
        position_ids: jax.Array | None = None,
    ) -> jax.Array:
        """From (samples, positions) to (samples, positions, vocab_size), in the compute dtype."""
        batch = batch_of(
            ids=ids,
            attention_mask=attention_mask,
            token_type_ids=token_type_ids,
            position_ids=position_ids,
        )
        return self.logits(self.stream(batch, keys))

    def begin(self, batch: Batch, keys: jax.Array | None = None) -> jax.Array:
        ids = batch["ids"]
        self._check_ids(ids, self.config.positions)
        types = self._prompted_ids(batch.get("token_type_ids", jnp.zeros_like(ids)), 0)
        x = self._prompted(self.tokens(ids)) + self.token_types(types)
        x += self.positions(self._position_ids(batch))
        return self._as_stream(self.embedding_norm(x, jnp.float32), keys)

    def run_block(
        self, block: Any, stream: jax.Array, batch: Batch, keys: jax.Array | None
    ) -> jax.Array:
        return block(stream, keys, mask=self._attention_mask(batch))

    def features(self, stream: jax.Array, keys: jax.Array | None = None) -> jax.Array:
        x = activate(self.config.activation, self.transform(stream))
        return self.transform_norm(x)

    def order_logits(self, stream: jax.Array) -> jax.Array:
        """(samples, 2), for in order and swapped, from `model.stream(batch)`."""
        if self.pooler is None or self.order is None:
            raise ValueError(
                'This BERT has no binary head. Set sentence_order=True, or drop "sentence_order" '
                "from the batch."
            )
        return self.order(jnp.tanh(self.pooler(self.at_targets(stream)[:, 0]).astype(jnp.float32)))

    def finish(self, stream: jax.Array, batch: Batch, keys: jax.Array | None = None) -> jax.Array:
        chosen = self.at_targets(stream)
        if "target_positions" in batch:
            chosen = jax.vmap(lambda row, at: row[at])(chosen, batch["target_positions"])
        tokens = self._token_loss(chosen, batch, keys)
        if (labels := batch.get("sentence_order")) is None:
            return tokens
        losses = nn.cross_entropy(self.order_logits(stream), labels)
        return jnp.stack([tokens, jnp.where(labels == -1, 0, losses).sum()])

    def count(self, batch: Batch) -> jax.Array:
        if "sentence_order" not in batch:
            return super().count(batch)
        return jnp.stack([super().count(batch), jnp.count_nonzero(batch["sentence_order"] != -1)])
