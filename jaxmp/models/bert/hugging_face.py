"""Describes how transformers stores a BERT."""

import dataclasses
from typing import Any

from jaxmp.models.bert.model import BERTConfig
from jaxmp.models.hugging_face.converter import QKV, Converter, Link
from jaxmp.models.hugging_face.tensors import Tensors
from jaxmp.utils.trees import KeyPath

# transformers stores two biases for the masked-LM head, and uses the first if that is tied.
_BIASES = {"tokens": "cls.predictions.bias", "output": "cls.predictions.decoder.bias"}


class BERTConverter(Converter[BERTConfig]):
    model_type = "bert"
    architectures = ("BertForMaskedLM", "BertForPreTraining", "BertModel")
    fields = {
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
    }
    required = {
        "position_embedding_type": "absolute",
        "is_decoder": False,
        "add_cross_attention": False,
    }
    dropouts = {
        "hidden_dropout_prob": "dropout",
        "attention_probs_dropout_prob": "attention_dropout",
    }
    modules = {
        "tokens": "bert.embeddings.word_embeddings",
        "positions": "bert.embeddings.position_embeddings",
        "token_types": "bert.embeddings.token_type_embeddings",
        "embedding_norm": "bert.embeddings.LayerNorm",
        "transform": "cls.predictions.transform.dense",
        "transform_norm": "cls.predictions.transform.LayerNorm",
        "output": "cls.predictions.decoder",
        "pooler": "bert.pooler.dense",
        "order": "cls.seq_relationship",
    }
    blocks = "bert.encoder.layer"
    block_modules = {
        **{f"attention.{name}": f"attention.self.{name}" for name in QKV},
        "attention.output": "attention.output.dense",
        "attention_norm": "attention.output.LayerNorm",
        "mlp.up": "intermediate.dense",
        "mlp.down": "output.dense",
        "mlp_norm": "output.LayerNorm",
    }
    renames = {r"^(?=(embeddings|encoder|pooler)\.)": "bert."}
    ignored = r".*\.position_ids|bert\.pooler\..*"

    def link(self, config: BERTConfig, path: KeyPath) -> Link:
        if path[0] in _BIASES and path[-1] == "bias":
            return Link(_BIASES[path[0]])
        if path[0] in ("transform", "pooler", "order"):  # These are Linear layers too.
            return super().link(config, path)._replace(transposed=True)
        return super().link(config, path)

    def after_reading(self, config: BERTConfig, tensors: Tensors, where: str) -> BERTConfig:
        config = super().after_reading(config, tensors, where)
        # If both biases are stored, the first may be stale.
        if biases := [tensors.pop(name) for name in _BIASES.values() if name in tensors]:
            tensors[_BIASES["tokens" if config.tie_embeddings else "output"]] = biases[-1]
        return dataclasses.replace(config, sentence_order="cls.seq_relationship.weight" in tensors)

    def before_writing(self, config: BERTConfig, tensors: dict[str, Any]) -> None:
        if not config.tie_embeddings:
            tensors[_BIASES["tokens"]] = tensors[_BIASES["output"]]

    def to_json(self, config: BERTConfig) -> dict[str, Any]:
        stored = super().to_json(config)
        if config.sentence_order:
            stored["architectures"] = ["BertForPreTraining"]
        return stored
