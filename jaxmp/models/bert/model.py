"""Implements BERT (Devlin et al., 2019), with its pretraining heads or a classifier."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from jaxmp import nn
from jaxmp.models.base import Batch, LanguageModel, batch_of
from jaxmp.models.config import LearnedPositionsConfig, Length, ModelConfig
from jaxmp.models.layers import LayerFactory
from jaxmp.nn.linear import WideLinear
from jaxmp.nn.mlp import Activation, activate
from jaxmp.policy import Policy
from jaxmp.utils.ranges import Count, Positive


@dataclasses.dataclass(frozen=True)
class BERTConfig(LearnedPositionsConfig):
    """These settings give a BERT's sizes and say how it computes."""

    family = "bert"
    architecture = "encoder"

    sequence_length: Length = 512
    """Tokens in a training sequence."""
    vocab_size: Count = 30522
    """Number of token ids."""
    activation: Activation = "gelu"
    """Activation function of the MLP and of the masked-LM head."""
    norm_eps: Positive = 1e-12
    """Epsilon that the norms add to the variance."""
    token_types: Count = 2
    """Number of token types, which tell a sequence's segments apart."""
    sentence_order: bool = True
    """Add a binary head, which learns whether a sequence's two segments were swapped."""

    @property
    def head_modules(self) -> tuple[str, ...]:
        return ("pooler", "classifier") if self.labels else ()

    def conflicts(self, other: ModelConfig) -> list[str]:
        # A model may leave out a stored binary head, but cannot get one that was not stored.
        droppable = ["sentence_order"] if self.sentence_order or other.labels else []
        return [name for name in super().conflicts(other) if name not in droppable]

    def build(self, *, policy: Policy, rngs: nnx.Rngs) -> "BERT":
        return BERT(self, policy=policy, rngs=rngs)


class BERT(LanguageModel):
    """BERT is a post-norm encoder with learned positions. `model(ids)` returns masked-LM logits.

    A batch has "ids" and "targets", and may have "mask", "attention_mask", "token_type_ids" and
    "position_ids". With "target_positions", of shape (batch, n), the LM head runs only at those
    positions, and "targets" and "mask" have that shape too. With "sentence_order", of shape
    (batch,), the binary head's mean loss is added to that of the tokens. Its labels are 0 for in
    order, 1 for swapped, and -1 to leave a sample out.

    With `config.labels` it is a classifier instead, and has neither of those heads. `model(ids)`
    then returns a logit for each label, and "targets" and "mask" have the shape (batch,).
    """

    config: BERTConfig

    def __init__(self, config: BERTConfig, *, policy: Policy, rngs: nnx.Rngs) -> None:
        make = LayerFactory(config, policy, rngs)
        self.config = config
        self.policy = policy
        self.tokens = make.token_embedding(bias=config.tie_embeddings and not config.labels)
        self.positions = make.embedding(config.positions)
        self.token_types = make.embedding(config.token_types)
        self.embedding_norm = make.norm(nn.LayerNorm)
        self.blocks = nnx.List(
            make.block(
                nn.TransformerBlock, causal=False, post_norm=True, output_std=config.init_std
            )
            for _ in range(config.layers)
        )
        self.pooler: WideLinear | None
        self.order: WideLinear | None
        if config.labels:
            self.pooler = WideLinear(config.hidden, config.hidden, **make.shared)
            self.classifier = WideLinear(config.hidden, len(config.labels), **make.shared)
            self.output = self.order = nnx.data(None)
            return
        self.transform = WideLinear(config.hidden, config.hidden, **make.shared)
        self.transform_norm = make.norm(nn.LayerNorm)
        self.output = nnx.data(None if config.tie_embeddings else make.token_embedding(bias=True))
        self.pooler, self.order = (
            nnx.data(WideLinear(config.hidden, n, **make.shared) if config.sentence_order else None)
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
        """Returns logits of shape (batch, sequence, vocab_size), or a classifier's (batch, labels).

        They are in the compute dtype.
        """
        batch = batch_of(
            ids=ids,
            attention_mask=attention_mask,
            token_type_ids=token_type_ids,
            position_ids=position_ids,
        )
        return self.logits(self.stream(batch, keys))

    def begin(self, batch: Batch, keys: jax.Array | None = None) -> jax.Array:
        ids = batch["ids"]
        self._check_ids(ids)
        types = self._pad_for_prompt(batch.get("token_type_ids", jnp.zeros_like(ids)), 0)
        x = self._with_prompt(self.tokens(ids)) + self.token_types(types)
        x += self.positions(self._position_ids(batch))
        return self._to_hidden_states(self.embedding_norm(x, jnp.float32), keys)

    def run_block(
        self, block: Any, stream: jax.Array, batch: Batch, keys: jax.Array | None
    ) -> jax.Array:
        return block(stream, keys, mask=self._attention_mask(batch))

    def features(self, stream: jax.Array, keys: jax.Array | None = None) -> jax.Array:
        x = activate(self.config.activation, self.transform(stream))
        return self.transform_norm(x)

    def logits(self, stream: jax.Array, keys: jax.Array | None = None) -> jax.Array:
        if not self.config.labels:
            return super().logits(stream)
        # Under p-tuning the first position is a virtual token's, as it is in Hugging Face's peft.
        pooled = nn.dropout(self._pooled(stream)[:, None], self.config.dropout, keys)
        return self.classifier(pooled[:, 0])

    def order_logits(self, stream: jax.Array) -> jax.Array:
        """Returns (batch, 2) logits for in order and swapped, from `model.stream(batch)`."""
        if self.order is None:
            raise ValueError(
                'This BERT has no binary head. Set sentence_order=True, or drop "sentence_order" '
                "from the batch."
            )
        return self.order(self._pooled(self.at_targets(stream)))

    def _pooled(self, hidden: jax.Array) -> jax.Array:
        assert self.pooler is not None
        return jnp.tanh(self.pooler(hidden[:, 0]).astype(jnp.float32))

    def finish(self, stream: jax.Array, batch: Batch, keys: jax.Array | None = None) -> jax.Array:
        if self.config.labels:
            losses = nn.cross_entropy(self.logits(stream, keys), batch["targets"])
            return jnp.where(batch.get("mask", True), losses, 0).sum()
        hidden = self.at_targets(stream)
        if "target_positions" in batch:
            hidden = jax.vmap(lambda row, at: row[at])(hidden, batch["target_positions"])
        tokens = self._token_loss(hidden, batch, keys)
        if (labels := batch.get("sentence_order")) is None:
            return tokens
        losses = nn.cross_entropy(self.order_logits(stream), labels)
        return jnp.stack([tokens, jnp.where(labels == -1, 0, losses).sum()])

    def count(self, batch: Batch) -> jax.Array:
        if "sentence_order" not in batch:
            return super().count(batch)
        return jnp.stack([super().count(batch), jnp.count_nonzero(batch["sentence_order"] != -1)])
