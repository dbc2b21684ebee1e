"""The settings that all model families share."""

import dataclasses
import math
from typing import Any, ClassVar, Literal

from flax import nnx

from jaxmp import nn
from jaxmp.nn.attention import AttentionImplementation, check_heads
from jaxmp.nn.block import Checkpointing
from jaxmp.nn.dropout import check_rate
from jaxmp.nn.initializers import check_divides
from jaxmp.nn.mlp import Activation
from jaxmp.policy import Policy
from jaxmp.utils import nearest

type Architecture = Literal["decoder", "encoder", "encoder-decoder"]
"""Objectives, special tokens and generation follow from this, and not from a family's name."""


@dataclasses.dataclass(frozen=True)
class ModelConfig:
    """The model."""

    family: ClassVar[str]
    architecture: ClassVar[Architecture]
    FREE: ClassVar[frozenset[str]] = frozenset(
        {"dropout", "attention_dropout", "fp32_residual", "checkpointing", "attention"}
        | {"init_std", "pad_vocab_to", "end_tokens"}
    )
    """Settings that may change without making the same weights another model."""

    layers: int = 12
    """Transformer blocks. In T5, the encoder's."""
    hidden: int = 768
    """Width of the residual stream."""
    heads: int = 12
    """Attention heads."""
    mlp_ratio: int = 4
    """Width of the MLP, as a multiple of hidden."""
    sequence_length: int = 1024
    """Tokens in a training sequence. In T5, the encoder's."""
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
    mlp_hidden: int | None = None
    """Width of the MLP, in place of mlp_ratio."""
    head_size: int | None = None
    """By default hidden over heads."""
    activation: Activation = "gelu-tanh"
    """In the MLP."""
    norm_eps: float = 1e-5
    """Added to the variance in norms."""
    end_tokens: tuple[int, ...] = ()
    """Generation stops at these ids. By default at the tokenizer's end token."""

    @property
    def blocks(self) -> int:
        return self.layers

    @property
    def encoder_blocks(self) -> int:
        """Those before an encoder-decoder's decoder."""
        return 0

    @property
    def lengths(self) -> tuple[int, ...]:
        """Of each sequence in a sample."""
        return (self.sequence_length,)

    @property
    def mlp_width(self) -> int:
        return self.mlp_hidden or self.mlp_ratio * self.hidden

    @property
    def head_width(self) -> int:
        return self.head_size or self.hidden // self.heads

    def differences(self, other: "ModelConfig") -> list[str]:
        """The settings in which `other`, of this family, differs. A default equals its value."""
        ours, theirs = self._resolved(), other._resolved()
        if self.mlp_hidden != other.mlp_hidden:
            theirs["mlp_ratio"] = ours["mlp_ratio"]  # The widths decide.
        return [
            name
            for name in ours
            if getattr(self, name) != getattr(other, name) and ours[name] != theirs[name]
        ]

    def _resolved(self) -> dict[str, Any]:
        widths = {"mlp_hidden": self.mlp_width, "head_size": self.head_width}
        return dataclasses.asdict(self) | widths

    def build(self, *, policy: Policy, rngs: nnx.Rngs) -> nn.StagedModel:
        """The model with these settings and new weights."""
        raise NotImplementedError("Use GPTConfig, T5Config or BERTConfig.")

    def check(self, tensor: int = 1) -> None:
        """Refuses sizes that do not fit each other, or `tensor` ranks."""
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            if field.type in (int, int | None) and value is not None:
                if value < (least := field.metadata.get("least", 1)):
                    raise ValueError(f"model.{field.name} must be at least {least}, not {value}.")
            elif field.name in ("init_std", "norm_eps") and not 0 < value < math.inf:
                raise ValueError(f"model.{field.name} must be above 0, not {value}.")
        check_rate(self.dropout, "model.dropout")
        check_rate(self.attention_dropout, "model.attention_dropout")
        if self.head_size is None and self.hidden % self.heads:
            raise ValueError(
                f"model.hidden {self.hidden} does not divide by model.heads {self.heads}. Use "
                f"{nearest.divisors(self.heads, self.hidden)} heads, or a hidden size of "
                f"{nearest.multiples(self.hidden, self.heads)}."
            )
        check_heads(self.heads, tensor)
        check_divides(self.mlp_width, tensor, "The MLP")


@dataclasses.dataclass(frozen=True)
class LearnedPositionsConfig(ModelConfig):
    max_positions: int | None = None
    """Rows of the position table. By default sequence_length."""

    @property
    def positions(self) -> int:
        return self.max_positions or self.sequence_length

    def _resolved(self) -> dict[str, Any]:
        return super()._resolved() | {"max_positions": self.positions}

    def check(self, tensor: int = 1) -> None:
        super().check(tensor)
        if self.sequence_length > self.positions:
            raise ValueError(
                f"model.sequence_length is {self.sequence_length}, but the model has only "
                f"{self.positions} positions. Use that or less."
            )
