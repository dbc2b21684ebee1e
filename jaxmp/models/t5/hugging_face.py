"""Describes how transformers stores a T5."""

from collections.abc import Mapping
from typing import Any

from jaxmp.models.hugging_face.converter import Converter, merge_copy
from jaxmp.models.hugging_face.tensors import Tensors
from jaxmp.models.t5.model import T5Config


class T5Converter(Converter[T5Config]):
    model_type = "t5"
    architectures = ("T5ForConditionalGeneration", "T5WithLMHeadModel", "T5Model")
    fields = {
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
    }
    dropouts = {"dropout_rate": "dropout"}
    aliases = {
        "d_model": "hidden_size",
        "num_heads": "num_attention_heads",
        "num_layers": "num_hidden_layers",
        "d_kv": "head_dim",
    }
    modules = {
        "tokens": "shared",
        "encoder_bias": "encoder.block.0.layer.0.SelfAttention.relative_attention_bias",
        "decoder_bias": "decoder.block.0.layer.0.SelfAttention.relative_attention_bias",
        "encoder_norm": "encoder.final_layer_norm",
        "decoder_norm": "decoder.final_layer_norm",
        "output": "lm_head",
    }
    ignored = r".*\.EncDecAttention\.relative_attention_bias\.weight"

    def block_module(self, config: T5Config, number: int, path: str) -> str:
        in_decoder = number >= config.layers
        half, number = ("decoder", number - config.layers) if in_decoder else ("encoder", number)
        sublayer, _, linear = path.partition(".")
        index, module = {
            "attention": (0, "SelfAttention"),
            "cross_attention": (1, "EncDecAttention"),
            "mlp": (2 if in_decoder else 1, "DenseReluDense"),
        }[sublayer.removesuffix("_norm")]
        names = {"query": "q", "key": "k", "value": "v", "output": "o"}
        names |= {"gate": "wi_0", "up": "wi_1" if config.gated else "wi", "down": "wo"}
        name = f"{module}.{names[linear]}" if linear else "layer_norm"
        return f"{half}.block.{number}.layer.{index}.{name}"

    def implied_settings(self, stored: Mapping[str, Any]) -> dict[str, Any]:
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

    def after_reading(self, config: T5Config, tensors: Tensors, where: str) -> T5Config:
        config = super().after_reading(config, tensors, where)
        for copy in ("encoder.embed_tokens.weight", "decoder.embed_tokens.weight"):
            if not merge_copy(tensors, "shared.weight", copy):
                raise ValueError(f"In {where}, {copy} differs from the shared embedding. Tie them.")
        return config

    def before_writing(self, config: T5Config, tensors: dict[str, Any]) -> None:
        if not config.scales_output:  # `to_json` then calls the head untied.
            tensors.setdefault("lm_head.weight", tensors["shared.weight"])

    def to_json(self, config: T5Config) -> dict[str, Any]:
        stored = super().to_json(config)
        activation = stored["dense_act_fn"]
        return stored | {
            "feed_forward_proj": f"gated-{activation}" if config.gated else activation,
            "num_decoder_layers": config.decoder_layers,
            # Before release 5, transformers scales the output if and only if the head is tied.
            "tie_word_embeddings": config.tie_embeddings and config.scales_output,
        }

    def token_ids(self, config: T5Config) -> dict[str, Any]:
        ids = {"decoder_start_token_id": config.start_token, "pad_token_id": 0}
        return super().token_ids(config) | ids
