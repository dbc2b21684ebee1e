"""Converts between transformers' config.json and our settings."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from jaxmp.models.bert import BERTConfig
from jaxmp.models.config import ModelConfig
from jaxmp.models.gpt import GPTConfig
from jaxmp.models.t5 import T5Config

_ACTIVATIONS = {  # The first name for each of ours is the one that is written.
    **dict.fromkeys(("gelu_new", "gelu_pytorch_tanh", "gelu_fast", "gelu_accurate"), "gelu-tanh"),
    **dict.fromkeys(("gelu", "gelu_python"), "gelu"),
    **dict.fromkeys(("silu", "swish"), "silu"),
    "relu": "relu",
}
_REQUIRED_OF_ALL: dict[str, Any] = {"quantization_config": {}, "pruned_heads": {}}


@dataclasses.dataclass(frozen=True)
class _Family:
    config: type[ModelConfig]
    architectures: tuple[str, ...]
    """Those whose weights we read. The first is written."""
    fields: Mapping[str, tuple[str, Any]]
    """For each of our settings, their name and their default."""
    required: Mapping[str, Any]
    """Their settings of which we have only one value."""
    dropouts: Mapping[str, str]
    """Theirs and ours. Only written: how a model was trained does not bind the next run."""
    aliases: Mapping[str, str] = dataclasses.field(default_factory=dict)
    """transformers' `attribute_map`. Where a file has both names, the alias wins."""


_FAMILIES = {
    "gpt2": _Family(
        GPTConfig,
        ("GPT2LMHeadModel", "GPT2Model", "GPT2DoubleHeadsModel"),
        {
            "layers": ("n_layer", 12),
            "hidden": ("n_embd", 768),
            "heads": ("n_head", 12),
            "mlp_hidden": ("n_inner", None),
            "max_positions": ("n_positions", 1024),
            "vocab_size": ("vocab_size", 50257),
            "activation": ("activation_function", "gelu_new"),
            "norm_eps": ("layer_norm_epsilon", 1e-5),
            "scale_by_head_size": ("scale_attn_weights", True),
            "scale_by_layer": ("scale_attn_by_inverse_layer_idx", False),
            "tie_embeddings": ("tie_word_embeddings", True),
        },
        {"add_cross_attention": False},
        {"resid_pdrop": "dropout", "embd_pdrop": "dropout", "attn_pdrop": "attention_dropout"},
        {
            "hidden_size": "n_embd",
            "max_position_embeddings": "n_positions",
            "num_attention_heads": "n_head",
            "num_hidden_layers": "n_layer",
        },
    ),
    "t5": _Family(
        T5Config,
        ("T5ForConditionalGeneration", "T5WithLMHeadModel", "T5Model"),
        {
            "layers": ("num_layers", 6),
            "decoder_layers": ("num_decoder_layers", None),
            "hidden": ("d_model", 512),
            "heads": ("num_heads", 8),
            "head_size": ("d_kv", 64),
            "mlp_hidden": ("d_ff", 2048),
            "vocab_size": ("vocab_size", 32128),
            "activation": ("dense_act_fn", "relu"),
            "gated": ("is_gated_act", False),
            "norm_eps": ("layer_norm_epsilon", 1e-6),
            "position_buckets": ("relative_attention_num_buckets", 32),
            "max_distance": ("relative_attention_max_distance", 128),
            "start_token": ("decoder_start_token_id", 0),
            "tie_embeddings": ("tie_word_embeddings", True),
            "scale_output": ("scale_decoder_outputs", True),
        },
        {},
        {"dropout_rate": "dropout"},
        {
            "hidden_size": "d_model",
            "num_attention_heads": "num_heads",
            "num_hidden_layers": "num_layers",
            "head_dim": "d_kv",
        },
    ),
    "bert": _Family(
        BERTConfig,
        ("BertForMaskedLM", "BertForPreTraining", "BertModel"),
        {
            "layers": ("num_hidden_layers", 12),
            "hidden": ("hidden_size", 768),
            "heads": ("num_attention_heads", 12),
            "mlp_hidden": ("intermediate_size", 3072),
            "max_positions": ("max_position_embeddings", 512),
            "vocab_size": ("vocab_size", 30522),
            "token_types": ("type_vocab_size", 2),
            "activation": ("hidden_act", "gelu"),
            "norm_eps": ("layer_norm_eps", 1e-12),
            "tie_embeddings": ("tie_word_embeddings", True),
        },
        {"position_embedding_type": "absolute", "is_decoder": False, "add_cross_attention": False},
        {"hidden_dropout_prob": "dropout", "attention_probs_dropout_prob": "attention_dropout"},
    ),
}


def from_json(stored: Mapping[str, Any], where: str) -> ModelConfig:
    """`where` names the checkpoint in errors."""
    family = _family_of(stored, where)
    stored = {name: x for name, x in stored.items() if x is not None}
    for name, value in {**family.required, **_REQUIRED_OF_ALL}.items():
        if stored.get(name, value) != value:
            raise ValueError(
                f"{where} has {name} = {stored[name]!r}, which jaxmp does not support. Use a "
                "checkpoint without it."
            )
    if family.config is T5Config:
        stored = _implied_by_t5(stored) | stored
    aliased = {name: alias for alias, name in family.aliases.items() if alias in stored}
    values = {}
    for ours, (name, default) in family.fields.items():
        theirs = aliased.get(name, name)
        values[ours] = value = stored.get(theirs, default)
        kind = int if default is None else type(default)
        if value is not None and type(value) not in (kind, int if kind is float else kind):
            raise ValueError(
                f"In {where}, {theirs} must be of the type {kind.__name__}, not {value!r}."
            )
    if values["activation"] not in _ACTIVATIONS:
        raise ValueError(
            f"{where} has the activation {values['activation']!r}. jaxmp supports "
            f"{', '.join(_ACTIVATIONS)}."
        )
    values["activation"] = _ACTIVATIONS[values["activation"]]
    if "max_positions" in values:
        values["sequence_length"] = values["max_positions"]
    config = family.config(**values, end_tokens=_end_tokens(stored, where))
    try:
        config.check()
    except ValueError as error:
        raise ValueError(f"{where} has settings that no model can have: {error}") from None
    return config


def to_json(config: ModelConfig) -> dict[str, Any]:
    kind, family = next(item for item in _FAMILIES.items() if isinstance(config, item[1].config))
    values: dict[str, Any] = dataclasses.asdict(config) | {
        "mlp_hidden": config.mlp_width,
        "head_size": config.head_width,
        "max_positions": getattr(config, "positions", None),
        "activation": next(name for name, x in _ACTIVATIONS.items() if x == config.activation),
    }
    stored: dict[str, Any] = {"model_type": kind, "architectures": [family.architectures[0]]}
    stored |= generation_ids(config)
    if isinstance(config, T5Config):
        values["scale_output"] = config.scales_output
        # Releases before 5 scale the output if and only if the head is tied.
        values["tie_embeddings"] = config.tie_embeddings and config.scales_output
        stored["feed_forward_proj"] = "gated-" * config.gated + values["activation"]
    elif config.head_width * config.heads != config.hidden:
        raise ValueError(
            f"transformers' {kind} has no heads of {config.head_width} in a width of "
            f"{config.hidden}. Only a model without model.head_size can be exported."
        )
    if isinstance(config, BERTConfig) and config.sentence_order:
        stored["architectures"] = ["BertForPreTraining"]
    stored |= {theirs: values[ours] for ours, (theirs, _) in family.fields.items()}
    return stored | {theirs: values[ours] for theirs, ours in family.dropouts.items()}


def generation_ids(config: ModelConfig) -> dict[str, Any]:
    """Returns the ids at which transformers is to start and end an output."""
    ends = config.end_tokens
    ids = {"eos_token_id": ends[0] if len(ends) == 1 else list(ends) or None}
    if isinstance(config, GPTConfig):
        ids["bos_token_id"] = ends[0] if ends else None
    if isinstance(config, T5Config):
        ids["decoder_start_token_id"] = config.start_token
    return ids


def _family_of(stored: Mapping[str, Any], where: str) -> _Family:
    kind, named = stored.get("model_type"), stored.get("architectures") or []
    if not isinstance(named, list) or not all(isinstance(name, str) for name in named):
        raise ValueError(f"In {where}, architectures must be a list of names, not {named!r}.")
    for model_type, family in _FAMILIES.items():
        is_named = any(name in family.architectures for name in named)
        if (kind == model_type and not named) or (is_named and kind in (model_type, None)):
            return family
    supported = ", ".join(f"{f.architectures[0]} ({name})" for name, f in _FAMILIES.items())
    raise ValueError(
        f"{where} has the architecture {', '.join(named) or 'unnamed'} (model_type {kind!r}), "
        f"which jaxmp does not support. It reads {supported}."
    )


def _end_tokens(stored: Mapping[str, Any], where: str) -> tuple[int, ...]:
    given = stored.get("eos_token_id", [])
    ends = tuple(given) if isinstance(given, list) else (given,)
    if not all(type(end) is int and abs(end) < 2**31 for end in ends):
        raise ValueError(f"In {where}, eos_token_id must be an id or a list of ids, not {given!r}.")
    return ends


def _implied_by_t5(stored: Mapping[str, Any]) -> dict[str, Any]:
    projection = str(stored.get("feed_forward_proj", "relu"))
    activation = "gelu_new" if projection == "gated-gelu" else projection.removeprefix("gated-")
    # transformers gives the decoder its depth before it applies the alias of the encoder's.
    depth = stored.get("num_layers", 6) if "num_hidden_layers" in stored else None
    return {
        "num_decoder_layers": depth,
        "dense_act_fn": activation,
        "is_gated_act": projection.startswith("gated-"),
        "scale_decoder_outputs": stored.get("tie_word_embeddings", True),
        "eos_token_id": 1,
    }
