"""Defines the settings of a GPT."""

import dataclasses

from flax import nnx

from jaxmp.models.config import LearnedPositionsConfig
from jaxmp.models.gpt.model import GPT
from jaxmp.policy import Policy


@dataclasses.dataclass(frozen=True)
class GPTConfig(LearnedPositionsConfig):
    """These settings give a GPT's sizes and say how it computes."""

    family = "gpt"
    architecture = "decoder"

    scale_by_head_size: bool = True
    """Divide attention scores by the square root of the head size."""
    scale_by_layer: bool = False
    """Divide attention scores by the layer's number, counted from 1."""

    def build(self, *, policy: Policy, rngs: nnx.Rngs) -> GPT:
        return GPT(self, policy=policy, rngs=rngs)
