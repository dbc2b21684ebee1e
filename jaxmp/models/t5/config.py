"""Defines the settings of a T5."""

import dataclasses
from typing import Any

from flax import nnx

from jaxmp.models.config import Depth, Length, ModelConfig, Positive
from jaxmp.models.t5.model import T5
from jaxmp.nn.mlp import Activation
from jaxmp.nn.relative_bias import check_buckets
from jaxmp.policy import Policy
from jaxmp.utils.ranges import Count, Index, Range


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

    def build(self, *, policy: Policy, rngs: nnx.Rngs) -> T5:
        return T5(self, policy=policy, rngs=rngs)

    def check(self, tensor: int = 1) -> None:
        super().check(tensor)
        check_buckets(self.position_buckets, self.max_distance)
        label = "For this model.vocab_size, model.start_token"
        Range(below=self.vocab_size).check("model.start_token", self.start_token, label)
