"""The settings that all model families share."""

import dataclasses
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal

from flax import nnx

from jaxmp import nn
from jaxmp.nn.attention import AttentionImplementation, check_heads
from jaxmp.nn.block import Checkpointing
from jaxmp.nn.initializers import check_divides
from jaxmp.nn.mlp import Activation
from jaxmp.policy import Policy
from jaxmp.utils import nearest
from jaxmp.utils.ranges import COUNT, INT32_MAX, POSITIVE, Count, Range, Rate, Width, check_ranges

type Architecture = Literal["decoder", "encoder", "encoder-decoder"]
"""Objectives, special tokens and generation follow from this, and not from a family's name."""

# Python builds each layer and position, and would need hours or all the memory for more.
Depth = Annotated[int, dataclasses.replace(COUNT, limit=10_000)]
Length = Annotated[int, Range(at_least=1, limit=2**24)]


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

    layers: Depth = 12
    """Transformer blocks. In T5, the encoder's."""
    hidden: Width = 768
    """Width of the residual stream."""
    heads: Count = 12
    """Attention heads."""
    mlp_ratio: Count = 4
    """Width of the MLP, as a multiple of hidden."""
    sequence_length: Length = 1024
    """Tokens in a training sequence. In T5, the encoder's."""
    vocab_size: Count = 50257
    """Token ids that the model knows."""
    pad_vocab_to: Count = 128
    """The table is padded to a multiple of this and of the tensor size, with no probability."""
    tie_embeddings: bool = True
    """Use the token table as the output head."""
    dropout: Rate = 0.0
    """Dropout on the embeddings, and after attention and the MLP."""
    attention_dropout: Rate = 0.0
    """Dropout on attention weights. Above 0, attention runs in XLA, which is slower than cuDNN."""
    fp32_residual: bool = False
    """Keep the residual stream in fp32."""
    checkpointing: Checkpointing = "none"
    """What the backward pass recomputes: all but matrix products (selective), or all (full)."""
    attention: AttentionImplementation = "auto"
    """With auto, cuDNN where it supports the case, and otherwise XLA."""
    init_std: Annotated[float, POSITIVE] = 0.02
    """Standard deviation of the initial weights."""
    mlp_hidden: Count | None = None
    """Width of the MLP, in place of mlp_ratio."""
    head_size: Count | None = None
    """By default hidden over heads."""
    activation: Activation = "gelu-tanh"
    """In the MLP."""
    norm_eps: Annotated[float, POSITIVE] = 1e-5
    """Added to the variance in norms."""
    end_tokens: tuple[Annotated[int, Range(limit=INT32_MAX)], ...] = ()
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
        check_ranges(self, "model.")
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
    max_positions: Count | None = None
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


def settings_in(section: str, settings: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a config class's arguments from a run's stored settings, which have dotted names.

    >>> settings_in("model", {"steps": 9, "model.layers": 2, "model.end_tokens": [0]})
    {'layers': 2, 'end_tokens': (0,)}
    """
    return {
        name.removeprefix(f"{section}."): tuple(x) if isinstance(x, list) else x
        for name, x in settings.items()
        if name.startswith(f"{section}.")
    }
