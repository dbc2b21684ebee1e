"""Where transformers keeps each of our parameters."""

import re
from typing import NamedTuple

from jaxmp.models.config import ModelConfig
from jaxmp.utils.trees import KeyPath

ADAPTER_CONFIG_FILE = "adapter_config.json"
TABLES = {
    "gpt": "transformer.wte.weight",
    "t5": "shared.weight",
    "bert": "bert.embeddings.word_embeddings.weight",
}
HEADS = {"gpt": "lm_head.weight", "t5": "lm_head.weight", "bert": "cls.predictions.decoder.weight"}
T5_TABLE_COPIES = ("encoder.embed_tokens.weight", "decoder.embed_tokens.weight")
BERT_BIAS, BERT_HEAD_BIAS = "cls.predictions.bias", "cls.predictions.decoder.bias"
BERT_ORDER_HEAD = "cls.seq_relationship.weight"

UNREAD = re.compile(
    r".*\.attn\.(masked_)?bias"  # GPT-2's causal mask.
    r"|.*\.EncDecAttention\.relative_attention_bias\.weight"
    r"|.*\.position_ids|bert\.pooler\..*"
)
"""Tensors that change no logit."""

_RELATIVE = "block.0.layer.0.SelfAttention.relative_attention_bias"
_TRUNKS = {
    "gpt": {"positions": "transformer.wpe", "final_norm": "transformer.ln_f"},
    "t5": {
        "encoder_bias": f"encoder.{_RELATIVE}",
        "decoder_bias": f"decoder.{_RELATIVE}",
        "encoder_norm": "encoder.final_layer_norm",
        "decoder_norm": "decoder.final_layer_norm",
    },
    "bert": {
        "positions": "bert.embeddings.position_embeddings",
        "token_types": "bert.embeddings.token_type_embeddings",
        "embedding_norm": "bert.embeddings.LayerNorm",
        "transform": "cls.predictions.transform.dense",
        "transform_norm": "cls.predictions.transform.LayerNorm",
        "pooler": "bert.pooler.dense",
        "order": "cls.seq_relationship",
    },
}
_TRUNK_LINEARS = ("transform", "pooler", "order")
_QKV = ("query", "key", "value")
_GPT_BLOCK = {
    "attention_norm": "ln_1",
    **{f"attention.{name}": "attn.c_attn" for name in _QKV},
    "attention.output": "attn.c_proj",
    "mlp_norm": "ln_2",
    "mlp.up": "mlp.c_fc",
    "mlp.down": "mlp.c_proj",
}
_BERT_BLOCK = {
    **{f"attention.{name}": f"attention.self.{name}" for name in _QKV},
    "attention.output": "attention.output.dense",
    "attention_norm": "attention.output.LayerNorm",
    "mlp.up": "intermediate.dense",
    "mlp.down": "output.dense",
    "mlp_norm": "output.LayerNorm",
}


class Link(NamedTuple):
    name: str
    transposed: bool = False
    third: int | None = None
    """Which part of the last dimension, where query, key and value are stored as one."""


def canonical(family: str, name: str) -> str:
    """The name that a model with a language head gives a tensor today."""
    name = re.sub(r"\.gamma$", ".weight", re.sub(r"\.beta$", ".bias", name))
    if family == "gpt" and re.match(r"(h|wte|wpe|ln_f)\.", name):
        return f"transformer.{name}"
    if family == "bert" and re.match(r"(embeddings|encoder|pooler)\.", name):
        return f"bert.{name}"
    return name


def link(config: ModelConfig, path: KeyPath) -> Link:
    family, (first, *middle, leaf) = config.family, path
    if first in ("tokens", "output"):
        table, bias = (TABLES, BERT_BIAS) if first == "tokens" else (HEADS, BERT_HEAD_BIAS)
        return Link(bias if leaf == "bias" else table[family])
    ending = "bias" if leaf == "bias" else "weight"
    if first != "blocks":
        return Link(f"{_TRUNKS[family][first]}.{ending}", first in _TRUNK_LINEARS)
    number, layer = int(middle[0]), ".".join(middle[1:])
    if family == "gpt":
        third = _QKV.index(middle[-1]) if middle[-1] in _QKV else None
        return Link(f"transformer.h.{number}.{_GPT_BLOCK[layer]}.{ending}", third=third)
    if family == "bert":
        return Link(f"bert.encoder.layer.{number}.{_BERT_BLOCK[layer]}.{ending}", transposed=True)
    return Link(f"{_t5_layer(config, number, *middle[1:])}.weight", transposed=True)


def _t5_layer(config: ModelConfig, number: int, part: str, linear: str = "") -> str:
    in_decoder = number >= config.layers
    block = f"decoder.block.{number - config.layers}" if in_decoder else f"encoder.block.{number}"
    place, module = {
        "attention": (0, "SelfAttention"),
        "cross_attention": (1, "EncDecAttention"),
        "mlp": (1 + in_decoder, "DenseReluDense"),
    }[part.removesuffix("_norm")]
    if not linear:
        return f"{block}.layer.{place}.layer_norm"
    names = {
        "gate": "wi_0",
        "up": "wi_1" if getattr(config, "gated", False) else "wi",
        "down": "wo",
    }
    return f"{block}.layer.{place}.{module}.{names.get(linear, linear[0])}"
