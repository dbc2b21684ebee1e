"""Describes how transformers stores a GPT-2."""

from typing import Any

from jaxmp.models.config import ModelConfig
from jaxmp.models.hugging_face.converter import QKV, Converter, Link
from jaxmp.utils.trees import KeyPath


class GPT2Converter(Converter):
    model_type = "gpt2"
    architectures = ("GPT2LMHeadModel", "GPT2Model", "GPT2DoubleHeadsModel")
    fields = {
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
    }
    required = {"add_cross_attention": False}
    dropouts = {
        "resid_pdrop": "dropout",
        "embd_pdrop": "dropout",
        "attn_pdrop": "attention_dropout",
    }
    aliases = {
        "n_embd": "hidden_size",
        "n_positions": "max_position_embeddings",
        "n_head": "num_attention_heads",
        "n_layer": "num_hidden_layers",
    }
    modules = {
        "tokens": "transformer.wte",
        "positions": "transformer.wpe",
        "final_norm": "transformer.ln_f",
        "output": "lm_head",
    }
    blocks = "transformer.h"
    block_modules = {
        "attention_norm": "ln_1",
        **{f"attention.{name}": "attn.c_attn" for name in QKV},
        "attention.output": "attn.c_proj",
        "mlp_norm": "ln_2",
        "mlp.up": "mlp.c_fc",
        "mlp.down": "mlp.c_proj",
    }
    renames = {r"^(?=(h|wte|wpe|ln_f)\.)": "transformer."}
    ignored = r".*\.attn\.(masked_)?bias"  # These hold the causal mask.

    def link(self, config: ModelConfig, path: KeyPath) -> Link:
        # GPT-2's Conv1D stores (inputs, outputs) as we do, and fuses query, key and value.
        qkv_index = QKV.index(path[-2]) if path[-2] in QKV else None
        return Link(super().link(config, path).name, transposed=False, qkv_index=qkv_index)

    def token_ids(self, config: ModelConfig) -> dict[str, Any]:
        return super().token_ids(config) | {"bos_token_id": next(iter(config.end_tokens), None)}
