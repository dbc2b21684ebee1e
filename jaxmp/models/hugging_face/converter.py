"""Defines the base class of the maps between a model family and transformers' checkpoints."""

import dataclasses
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from jaxmp.models.config import ModelConfig
from jaxmp.models.hugging_face.tensors import Tensors
from jaxmp.parallel.host_weights import row_chunks
from jaxmp.utils.trees import KeyPath

QKV = ("query", "key", "value")
_ACTIVATIONS = {  # An export writes the first of transformers' names for each of ours.
    **dict.fromkeys(("gelu_new", "gelu_pytorch_tanh", "gelu_fast", "gelu_accurate"), "gelu-tanh"),
    **dict.fromkeys(("gelu", "gelu_python"), "gelu"),
    **dict.fromkeys(("silu", "swish"), "silu"),
    "relu": "relu",
}


class Link(NamedTuple):
    """Names the tensor in which transformers stores one of our parameters."""

    name: str
    transposed: bool = False
    qkv_index: int | None = None
    """In a fused QKV projection, this says which third of the output features is ours."""

    def stored_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """Returns the shape of the tensor, given that of our parameter."""
        fused = shape if self.qkv_index is None else (*shape[:-1], 3 * shape[-1])
        return fused[::-1] if self.transposed else fused

    def own_columns(self, x: np.ndarray) -> np.ndarray:
        """Returns our part of `x`, whose last axis has the output features of their layer."""
        return x if self.qkv_index is None else np.split(x, 3, -1)[self.qkv_index]


class Converter[C: ModelConfig]:
    """Maps one `model_type` of transformers ("theirs") to a family's config and parameters.

    A subclass fills in the attributes, and overrides methods for its quirks. A family may have
    several converters. An export then takes the first that has no `unsupported_reason`.

    Attributes:
        architectures: lists their classes whose weights we read. An export names the first.
        fields: maps each of our settings to their name and their default.
        aliases: maps their names to those of their `attribute_map`, which win if a file has both.
        nullable: lists their settings for which null means none, and not the default.
        required: holds their settings of which we support only one value.
        dropouts: maps their rates to ours. They are written but never read, because how a model
            was trained does not bind the next run.
        modules: maps our modules outside the blocks to theirs.
        blocks: is the name of their list of blocks.
        block_modules: maps our modules within a block to theirs.
        renames: holds regex substitutions that turn other spellings of a tensor's name into ours.
        ignored: is a regex for stored tensors that change no logit, and so get no warning.
    """

    model_type: str
    architectures: tuple[str, ...]
    fields: Mapping[str, tuple[str, Any]]
    aliases: Mapping[str, str] = {}
    nullable: tuple[str, ...] = ()
    required: Mapping[str, Any] = {}
    dropouts: Mapping[str, str] = {}
    modules: Mapping[str, str]
    blocks: str
    block_modules: Mapping[str, str]
    renames: Mapping[str, str] = {}
    ignored: str = ""

    def from_json(self, stored: Mapping[str, Any], where: str) -> dict[str, Any]:
        """Returns our config's arguments from their config.json. Errors call the model `where`."""
        stored = {name: x for name, x in stored.items() if x is not None or name in self.nullable}
        for name, value in {**self.required, "quantization_config": {}, "pruned_heads": {}}.items():
            if stored.get(name, value) != value:
                raise unsupported(name, stored[name], where)
        stored = self.implied_settings(stored) | stored
        values = {}
        for ours, (name, default) in self.fields.items():
            theirs = self.aliases[name] if self.aliases.get(name) in stored else name
            values[ours] = value = stored.get(theirs, default)
            if value is not None:
                checked_type(value, int if default is None else type(default), theirs, where)
        if values["activation"] not in _ACTIVATIONS:
            raise ValueError(
                f"{where} has the activation {values['activation']!r}. jaxmp supports "
                f"{', '.join(_ACTIVATIONS)}."
            )
        values["activation"] = _ACTIVATIONS[values["activation"]]
        if "max_positions" in values:
            values["sequence_length"] = values["max_positions"]
        return values | {"end_tokens": end_tokens(stored, where)}

    def implied_settings(self, stored: Mapping[str, Any]) -> dict[str, Any]:
        """Returns the defaults that transformers derives from other settings in config.json."""
        return {}

    def generation_settings(
        self, stored: Mapping[str, Any], generation: Mapping[str, Any]
    ) -> dict[str, Any]:
        """Returns our config's arguments that keep their generation_config.json for an export."""
        return {}

    def unsupported_reason(self, config: C) -> str | None:
        """Returns why this `model_type` cannot express `config`, or None if it can."""
        if "head_size" in self.fields or config.head_width * config.heads == config.hidden:
            return None
        return (
            f"transformers' {self.model_type} has no heads of {config.head_width} in a width of "
            f"{config.hidden}. Only a model without model.head_size can be exported."
        )

    def to_json(self, config: C) -> dict[str, Any]:
        """Returns the contents of their config.json."""
        if reason := self.unsupported_reason(config):
            raise ValueError(reason)
        values = config.resolved()
        values["activation"] = next(k for k, x in _ACTIVATIONS.items() if x == config.activation)
        return (
            {"model_type": self.model_type, "architectures": [self.architectures[0]]}
            | self.token_ids(config)
            | {theirs: values[ours] for ours, (theirs, _) in self.fields.items()}
            | {theirs: values[ours] for theirs, ours in self.dropouts.items()}
        )

    def token_ids(self, config: C) -> dict[str, Any]:
        """Returns the special ids with which transformers is to generate."""
        ends = config.end_tokens
        return {"eos_token_id": ends[0] if len(ends) == 1 else list(ends) or None}

    def to_generation_json(self, config: C) -> dict[str, Any]:
        """Returns the contents of their generation_config.json, or nothing if it needs none."""
        return {}

    def link(self, config: C, path: KeyPath) -> Link:
        """Returns where they store our parameter at `path`."""
        suffix = "bias" if path[-1] == "bias" else "weight"
        if path[0] != "blocks":
            return Link(f"{self.modules[path[0]]}.{suffix}")
        module = self.block_module(config, int(path[1]), ".".join(path[2:-1]))
        return Link(f"{module}.{suffix}", transposed=True)  # PyTorch stores (outputs, inputs).

    def block_module(self, config: C, number: int, path: str) -> str:
        """Returns their name for the module at `path`, such as "mlp.up", in block `number`."""
        return f"{self.blocks}.{number}.{self.block_modules[path]}"

    def canonical_name(self, name: str) -> str:
        """Returns the name that `link` uses for a tensor of an old or a headless checkpoint."""
        for pattern, new in {r"\.gamma$": ".weight", r"\.beta$": ".bias", **self.renames}.items():
            name = re.sub(pattern, new, name)
        return name

    def after_reading(self, config: C, tensors: Tensors, where: str) -> C:
        """Drops duplicates from `tensors`, and returns `config` with what only they reveal."""
        embedding, head = (f"{self.modules[name]}.weight" for name in ("tokens", "output"))
        # As in transformers, a stored LM head that differs from the embedding is kept.
        is_tied = config.tie_embeddings and merge_copy(tensors, embedding, head)
        return dataclasses.replace(config, tie_embeddings=is_tied)

    def spare_modules(self, tensors: Tensors) -> frozenset[str]:
        """Returns our names for stored modules that only a classifier's head may need."""
        return frozenset()

    def before_writing(self, config: C, tensors: dict[str, Any]) -> None:
        """Adds to `tensors` the duplicates that transformers expects."""


def checked_type(value: Any, kind: type, name: str, where: str) -> Any:
    """Returns the `value` of the JSON setting `name`, after checking its type."""
    is_whole_float = kind is float and type(value) is int and abs(value) < 2**1023
    if type(value) is not kind and not is_whole_float:
        raise ValueError(f"In {where}, {name} must be of the type {kind.__name__}, not {value!r}.")
    return value


def unsupported(name: str, value: Any, where: str) -> ValueError:
    """Returns the error for a setting that changes what a model computes in a way that we lack."""
    return ValueError(
        f"{where} has {name} = {value!r}, which jaxmp does not support. Use a checkpoint without "
        "it."
    )


def merge_copy(tensors: Tensors, name: str, copy: str) -> bool:
    """Keeps the tensor `copy` under `name` alone. Returns False and keeps both if they differ."""
    if name in tensors and copy in tensors and not _are_equal(tensors[name], tensors[copy]):
        return False
    if copy in tensors:
        tensors.setdefault(name, tensors.pop(copy))
    return True


def _are_equal(a: Any, b: Any) -> bool:
    """Compares two embeddings a few rows at a time, since each may take gigabytes."""
    if np.shape(a) != np.shape(b) or not np.ndim(a):
        return np.array_equal(a, b)
    return all(np.array_equal(a[rows], b[rows]) for rows in row_chunks(a.shape))


def end_tokens(stored: Mapping[str, Any], where: str) -> tuple[int, ...]:
    if (given := stored.get("eos_token_id")) is None:
        return ()
    ends = tuple(given) if isinstance(given, list) else (given,)
    if not all(type(end) is int and abs(end) < 2**31 for end in ends):
        raise ValueError(f"In {where}, eos_token_id must be an id or a list of ids, not {given!r}.")
    return ends
