"""Defines the settings that all families share. A field's docstring is its flag's help text."""

import collections
import dataclasses
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, get_args

from flax import nnx

from jaxmp import nn
from jaxmp.nn.attention import AttentionImplementation, check_heads
from jaxmp.nn.block import Checkpointing
from jaxmp.nn.initializers import check_divides
from jaxmp.nn.mlp import Activation
from jaxmp.policy import Policy
from jaxmp.utils import nearest
from jaxmp.utils.ranges import (
    COUNT,
    INT32_MAX,
    Count,
    Positive,
    Range,
    Rate,
    Width,
    check_ranges,
)

type Architecture = Literal["decoder", "encoder", "encoder-decoder"]
"""Objectives, special tokens and generation follow from this, and not from a family's name."""

# Python builds each layer and position, and would need hours or all the memory for more.
Depth = Annotated[int, dataclasses.replace(COUNT, limit=10_000)]
Length = Annotated[int, Range(at_least=1, limit=2**24)]


@dataclasses.dataclass(frozen=True)
class ModelConfig:
    """These settings give the model's sizes and say how it computes."""

    family: ClassVar[str]
    architecture: ClassVar[Architecture]
    FREE: ClassVar[frozenset[str]] = frozenset(
        {"dropout", "attention_dropout", "fp32_residual", "checkpointing", "attention"}
        | {"checkpointed_layers", "init_std", "pad_vocab_to", "end_tokens"}
    )
    """These settings may change when a run resumes, since the weights keep their meaning."""
    LENGTHS: ClassVar[tuple[str, ...]] = ("sequence_length",)
    """These settings give the length of each sequence in a sample."""

    layers: Depth = 12
    """Number of transformer blocks. In an encoder-decoder, those of the encoder."""
    hidden: Width = 768
    """Hidden size: the width of the residual stream."""
    heads: Count = 12
    """Number of attention heads."""
    mlp_ratio: Annotated[int, Range(at_least=1, limit=INT32_MAX)] = 4
    """Width of the MLP, as a multiple of the hidden size."""
    sequence_length: Length = 1024
    """Tokens in a training sequence."""
    vocab_size: Count = 50257
    """Number of token ids."""
    pad_vocab_to: Count = 128
    """Pad the embedding to a multiple of this and of mesh.tensor. Padding gets no probability."""
    tie_embeddings: bool = True
    """Use the token embedding as the LM head."""
    dropout: Rate = 0.0
    """Dropout on the embeddings, and after attention and the MLP."""
    attention_dropout: Rate = 0.0
    """Dropout on attention weights. Only on Hopper GPUs does a fused kernel have it."""
    fp32_residual: bool = False
    """Keep the residual stream in fp32."""
    checkpointing: Checkpointing = "none"
    """Activations to recompute: all but the linear layers' outputs (selective), or all (full)."""
    attention: AttentionImplementation = "auto"
    """Attention implementation. auto takes the first of the others that supports the case."""
    init_std: Positive = 0.02
    """Standard deviation of the initial weights."""
    mlp_hidden: Count | None = None
    """Width of the MLP. It overrides mlp_ratio."""
    head_size: Count | None = None
    """Width of an attention head. The default is hidden / heads."""
    activation: Activation = "gelu-tanh"
    """Activation function of the MLP."""
    norm_eps: Positive = 1e-5
    """Epsilon that the norms add to the variance."""
    end_tokens: tuple[Annotated[int, Range(limit=INT32_MAX)], ...] = ()
    """Ids at which generation stops. The default is the tokenizer's end token."""
    checkpointed_layers: Depth | None = dataclasses.field(default=None, kw_only=True)
    """Recompute only this many blocks, evenly spaced. By default checkpointing applies to all."""
    labels: tuple[str, ...] = dataclasses.field(default=(), kw_only=True)
    """A classifier's labels, in the order of its outputs. By default those of --data, sorted."""

    @classmethod
    def display_name(cls) -> str:
        """Returns the family's name for messages. Override it if that is not an acronym."""
        return cls.family.upper()

    @property
    def blocks(self) -> int:
        return self.layers

    @property
    def encoder_blocks(self) -> int:
        """Returns how many blocks precede the decoder of an encoder-decoder, and otherwise 0."""
        return 0

    @property
    def positions(self) -> int | None:
        """Returns the longest sequence that the weights allow, or None if there is no limit."""
        return None

    @property
    def head_modules(self) -> tuple[str, ...]:
        """Returns the names of the modules that `labels` add. The last has an output for each.

        They start fresh where pretrained weights lack them, and train even beside a frozen base.
        """
        return ()

    @property
    def lengths(self) -> tuple[int, ...]:
        return tuple(getattr(self, name) for name in self.LENGTHS)

    @property
    def mlp_width(self) -> int:
        return self.mlp_hidden or self.mlp_ratio * self.hidden

    @property
    def head_width(self) -> int:
        return self.head_size or self.hidden // self.heads

    @property
    def key_heads(self) -> int:
        return self.heads

    def checkpointing_of(self, block: int) -> Checkpointing:
        """Returns a block's checkpointing. Even spacing lets every pipeline stage save memory."""
        chosen = self.checkpointed_layers or self.blocks
        return self.checkpointing if block * chosen % self.blocks < chosen else "none"

    def resolved(self) -> dict[str, Any]:
        """Returns the settings by name, with each None replaced by the value that it stands for."""
        widths = {"mlp_hidden": self.mlp_width, "head_size": self.head_width}
        return dataclasses.asdict(self) | widths

    def stretched(self, other: "ModelConfig") -> list[str]:
        """Returns the settings that `other` changes to give our weights a longer context."""
        return []

    def conflicts(self, other: "ModelConfig") -> list[str]:
        """Returns the settings in which `other`, of the same family, cannot load our weights."""
        ours, theirs = self.resolved(), other.resolved()
        allowed = {"labels", *other.FREE, *self.LENGTHS, *self.stretched(other)}
        if self.mlp_hidden != other.mlp_hidden:
            allowed.add("mlp_ratio")  # The resolved widths are compared instead.
        if other.vocab_size > self.vocab_size:
            allowed.add("vocab_size")  # Loading grows the embedding.
        changed = [name for name in ours if getattr(self, name) != getattr(other, name)]
        return [name for name in changed if name not in allowed and ours[name] != theirs[name]]

    def build(self, *, policy: Policy, rngs: nnx.Rngs) -> nn.StagedModel:
        """Returns a model with these settings and newly initialized weights."""
        raise NotImplementedError(f"{type(self).__name__} has no model. Use a family's config.")

    def check(self, tensor: int = 1) -> None:
        """Raises a ValueError if the sizes do not fit each other, or `tensor` parallel ranks."""
        if getattr(self, "architecture", None) not in get_args(Architecture.__value__):
            raise TypeError(
                f'{type(self).__name__}.architecture must be "decoder", "encoder" or '
                '"encoder-decoder". Set it in the class, and give no field that name.'
            )
        # A program may pass None for a setting that its model never reads.
        check_ranges(self, "model.", skip_none=True)
        if self.head_size is None and self.hidden % self.heads:
            raise ValueError(
                f"model.hidden {self.hidden} does not divide by model.heads {self.heads}. Use "
                f"{nearest.divisors(self.heads, self.hidden)} heads, or a hidden size of "
                f"{nearest.multiples(self.hidden, self.heads)}."
            )
        if self.checkpointed_layers is not None and self.checkpointing == "none":
            raise ValueError(
                "model.checkpointed_layers needs model.checkpointing to be full or selective."
            )
        if (self.checkpointed_layers or 0) > self.blocks:
            raise ValueError(
                f"model.checkpointed_layers is {self.checkpointed_layers}, but the model has only "
                f"{self.blocks} blocks. Use that or less."
            )
        if not isinstance(self.labels, tuple) or not all(isinstance(x, str) for x in self.labels):
            raise ValueError(f"model.labels must be a tuple of strings, not {self.labels!r}.")
        if repeated := [x for x, count in collections.Counter(self.labels).items() if count > 1]:
            raise ValueError(f"model.labels has {repeated[0]!r} twice. Give each label once.")
        check_heads(self.heads, self.key_heads, tensor)
        check_divides(self.mlp_width, tensor, "The MLP")


@dataclasses.dataclass(frozen=True)
class LearnedPositionsConfig(ModelConfig):
    """These settings are for a model whose position embedding limits its sequence length."""

    max_positions: Count | None = None
    """Rows of the position embedding. The default is sequence_length."""

    @property
    def positions(self) -> int:
        return self.max_positions or self.sequence_length

    def resolved(self) -> dict[str, Any]:
        return super().resolved() | {"max_positions": self.positions}

    def check(self, tensor: int = 1) -> None:
        super().check(tensor)
        if self.sequence_length > self.positions:
            raise ValueError(
                f"model.sequence_length is {self.sequence_length}, but the model has only "
                f"{self.positions} positions. Use that or less."
            )


def settings_in(section: str, settings: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a config class's arguments from stored settings, such as {"model.layers": 2}."""
    return {
        name.removeprefix(f"{section}."): tuple(x) if isinstance(x, list) else x
        for name, x in settings.items()
        if name.startswith(f"{section}.")
    }
