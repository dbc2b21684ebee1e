"""Describes how transformers stores a Llama, a Mistral, a Qwen2 and a Qwen3.

The four name their tensors alike. They differ in their defaults, and in which biases, norms and
sliding windows they can have.
"""

import json
from collections.abc import Mapping
from typing import Any

from jaxmp.models.hugging_face.converter import QKV, Converter, checked_type
from jaxmp.models.llama import hugging_face_rotary as rotary
from jaxmp.models.llama.model import LlamaConfig

_FULL, _SLIDING = "full_attention", "sliding_attention"


def _fields(mlp: int, kv_heads: int | None, positions: int, vocabulary: int) -> dict[str, Any]:
    """Returns the settings that all four types have, given the defaults in which they differ."""
    return {
        "layers": ("num_hidden_layers", 32),
        "hidden": ("hidden_size", 4096),
        "heads": ("num_attention_heads", 32),
        "kv_heads": ("num_key_value_heads", kv_heads),
        "head_size": ("head_dim", None),
        "mlp_hidden": ("intermediate_size", mlp),
        "max_positions": ("max_position_embeddings", positions),
        "vocab_size": ("vocab_size", vocabulary),
        "activation": ("hidden_act", "silu"),
        "norm_eps": ("rms_norm_eps", 1e-6),
        "tie_embeddings": ("tie_word_embeddings", False),
    }


_ATTENTION_BIAS = dict.fromkeys(("qkv_bias", "output_bias"), ("attention_bias", False))


class _Relative(Converter[LlamaConfig]):
    """Holds what the four types share.

    Attributes:
        fixed: holds those of our settings for which the type has no setting, with their values.
        default_ids: holds the special ids that the type has if config.json names none.
    """

    fixed: Mapping[str, Any]
    default_ids: Mapping[str, int] = {}

    nullable = ("num_key_value_heads", "sliding_window")
    required = {"is_causal": True, "per_layer_config": {}}
    dropouts = {"attention_dropout": "attention_dropout"}
    modules = {"tokens": "model.embed_tokens", "final_norm": "model.norm", "output": "lm_head"}
    blocks = "model.layers"
    block_modules = {
        "attention_norm": "input_layernorm",
        **{f"attention.{name}": f"self_attn.{name[0]}_proj" for name in (*QKV, "output")},
        "attention.query_norm": "self_attn.q_norm",
        "attention.key_norm": "self_attn.k_norm",
        "mlp_norm": "post_attention_layernorm",
        **{f"mlp.{name}": f"mlp.{name}_proj" for name in ("gate", "up", "down")},
    }
    renames = {r"^(?=(embed_tokens|layers|norm)\.)": "model."}
    ignored = r".*\.rotary_emb\.inv_freq"  # Old releases saved these, and all compute them anew.

    def from_json(self, stored: Mapping[str, Any], where: str) -> dict[str, Any]:
        stored = {**self.default_ids, **stored}
        values = super().from_json(stored, where) | dict(self.fixed)
        values |= rotary.from_json(stored, values["max_positions"], where)
        values |= self._read_window(stored, values, where)
        return values | {"export_type": self.model_type}

    def generation_settings(
        self, stored: Mapping[str, Any], generation: Mapping[str, Any]
    ) -> dict[str, Any]:
        stored = {**self.default_ids, **stored}
        kept = {name: stored.get(name) for name in ("bos_token_id", "pad_token_id")}
        kept |= {name: x for name, x in generation.items() if x is not None}
        for name in ("eos_token_id", "transformers_version", "_from_model_config"):
            kept.pop(name, None)
        return {"generation_config": json.dumps(kept, sort_keys=True)}

    def unsupported_reason(self, config: LlamaConfig) -> str | None:
        if config.export_type not in (None, self.model_type):
            return f"model.export_type is {config.export_type}, so no other type was tried."
        for name, value in self.fixed.items():
            if getattr(config, name) != value:
                return f"transformers' {self.model_type} needs model.{name} to be {value}."
        if "qkv_bias" in self.fields and config.qkv_bias != config.output_bias:
            return (
                f"transformers' {self.model_type} needs model.qkv_bias and model.output_bias to "
                "be equal."
            )
        return None

    def to_json(self, config: LlamaConfig) -> dict[str, Any]:
        return super().to_json(config) | rotary.to_json(config) | self._write_window(config)

    def token_ids(self, config: LlamaConfig) -> dict[str, Any]:
        kept, ids = json.loads(config.generation_config), super().token_ids(config)
        for name in ("bos_token_id", "pad_token_id"):
            # Some old models give -1 for none, which transformers refuses to save again.
            is_id = type(kept.get(name)) is int and 0 <= kept[name] < config.vocab_size
            ids[name] = kept[name] if is_id else None
        return ids

    def to_generation_json(self, config: LlamaConfig) -> dict[str, Any]:
        return json.loads(config.generation_config) | self.token_ids(config)

    def _read_window(
        self, stored: Mapping[str, Any], values: Mapping[str, Any], where: str
    ) -> dict[str, Any]:
        """Returns `window` and `window_layers`, given the `values` of our other settings."""
        return {}

    def _write_window(self, config: LlamaConfig) -> dict[str, Any]:
        """Returns what config.json needs, beside `fields`, to describe the sliding window."""
        return {}


class LlamaConverter(_Relative):
    model_type = "llama"
    architectures = ("LlamaForCausalLM", "LLaMAForCausalLM", "LlamaModel")
    fields = _fields(11008, None, 2048, 32000) | _ATTENTION_BIAS | {"mlp_bias": ("mlp_bias", False)}
    fixed = {"qk_norm": False, "window": None}
    default_ids = {"bos_token_id": 1, "eos_token_id": 2}

    def unsupported_reason(self, config: LlamaConfig) -> str | None:
        if not (reason := super().unsupported_reason(config)) and config.hidden % config.heads:
            return "transformers' llama needs model.hidden to be a multiple of model.heads."
        return reason


class MistralConverter(_Relative):
    """transformers' Auto classes load a Mistral that has `layer_types` as their Ministral."""

    model_type = "mistral"
    architectures = ("MistralForCausalLM", "MistralModel")
    fields = _fields(14336, 8, 131072, 32000) | {"window": ("sliding_window", 4096)}
    fixed = dict.fromkeys(("qkv_bias", "output_bias", "mlp_bias", "qk_norm"), False)
    default_ids = LlamaConverter.default_ids

    def _read_window(
        self, stored: Mapping[str, Any], values: Mapping[str, Any], where: str
    ) -> dict[str, Any]:
        return _window(stored, values["window"], 0, values["layers"], where)

    def _write_window(self, config: LlamaConfig) -> dict[str, Any]:
        types = _layer_types(config)
        return {"layer_types": types} if len(set(types)) > 1 else {}


class Qwen2Converter(_Relative):
    model_type = "qwen2"
    architectures: tuple[str, ...] = ("Qwen2ForCausalLM", "Qwen2Model")
    fields = _fields(22016, 32, 32768, 151936) | {"window": ("sliding_window", 4096)}
    fixed = {"qkv_bias": True, "output_bias": False, "mlp_bias": False, "qk_norm": False}

    def _read_window(
        self, stored: Mapping[str, Any], values: Mapping[str, Any], where: str
    ) -> dict[str, Any]:
        window, first = None, 0
        if stored.get("use_sliding_window"):
            window = values["window"]
            first = checked_type(
                stored.get("max_window_layers", 28), int, "max_window_layers", where
            )
        return _window(stored, window, first, values["layers"], where)

    def _write_window(self, config: LlamaConfig) -> dict[str, Any]:
        types = _layer_types(config)
        return {
            "use_sliding_window": _SLIDING in types,
            "max_window_layers": [*types, _SLIDING].index(_SLIDING),
            "layer_types": types,
        }


class Qwen3Converter(Qwen2Converter):
    model_type = "qwen3"
    architectures = ("Qwen3ForCausalLM", "Qwen3Model")
    fields = Qwen2Converter.fields | _ATTENTION_BIAS | {"head_size": ("head_dim", 128)}
    fixed = {"mlp_bias": False, "qk_norm": True}


CONVERTERS = (LlamaConverter(), MistralConverter(), Qwen2Converter(), Qwen3Converter())


def _window(
    stored: Mapping[str, Any], window: int | None, first: int, layers: int, where: str
) -> dict[str, Any]:
    """Gives `window` to the blocks that `layer_types` says, or else to those from `first` on."""
    sliding: Any = range(max(first, 0), layers) if window is not None else ()
    if (types := stored.get("layer_types")) is not None:
        if len(checked_type(types, list, "layer_types", where)) != layers:
            raise ValueError(f"In {where}, layer_types has {len(types)} entries, not {layers}.")
        if others := [x for x in types if x not in (_FULL, _SLIDING)]:
            raise ValueError(
                f"{where} has {others[0]!r} in layer_types, which jaxmp does not support. It "
                f"supports {_FULL} and {_SLIDING}."
            )
        sliding = [number for number, kind in enumerate(types) if kind == _SLIDING]
        if sliding and window is None:
            raise ValueError(
                f"In {where}, layer_types has {_SLIDING}, but no sliding_window is in use. Use the "
                "config that was saved with the weights."
            )
    if not sliding:
        return {"window": None}
    # The config refuses more blocks than this, which would take long to list.
    listed = tuple(sliding[:10_000])
    return {"window": window, "window_layers": () if len(listed) == layers else listed}


def _layer_types(config: LlamaConfig) -> list[str]:
    return [_SLIDING if config.window_of(number) else _FULL for number in range(config.layers)]
