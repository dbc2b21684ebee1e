"""Defines the settings of a BERT."""

import dataclasses

from flax import nnx

from jaxmp.models.bert.model import BERT
from jaxmp.models.config import LearnedPositionsConfig, Length, ModelConfig, Positive
from jaxmp.nn.mlp import Activation
from jaxmp.policy import Policy
from jaxmp.utils.ranges import Count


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

    def conflicts(self, other: ModelConfig) -> list[str]:
        # A model may leave out a stored binary head, but cannot get one that was not stored.
        droppable = ["sentence_order"] if self.sentence_order else []
        return [name for name in super().conflicts(other) if name not in droppable]

    def build(self, *, policy: Policy, rngs: nnx.Rngs) -> BERT:
        return BERT(self, policy=policy, rngs=rngs)
