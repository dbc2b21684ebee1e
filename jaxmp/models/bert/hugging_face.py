"""Describes how transformers stores a BERT."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxmp.models.bert.model import BERTConfig
from jaxmp.models.hugging_face.converter import QKV, Converter, Link, unsupported
from jaxmp.models.hugging_face.tensors import Tensors
from jaxmp.utils.trees import KeyPath

# transformers stores two biases for the masked-LM head, and uses the first if that is tied.
_BIASES = {"tokens": "cls.predictions.bias", "output": "cls.predictions.decoder.bias"}
_LINEAR_LAYERS = ("transform", "pooler", "order", "classifier")  # These lie outside the blocks.
_CLASSIFIER = "BertForSequenceClassification"
_SINGLE_LABEL = "single_label_classification"


class BERTConverter(Converter[BERTConfig]):
    model_type = "bert"
    architectures = ("BertForMaskedLM", "BertForPreTraining", "BertModel", _CLASSIFIER)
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
        "classifier": "classifier",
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

    def from_json(self, stored: Mapping[str, Any], where: str) -> dict[str, Any]:
        values = super().from_json(stored, where)
        if _CLASSIFIER not in (stored.get("architectures") or [_CLASSIFIER]):
            return values
        if (names := stored.get("id2label") or {}) and not (
            isinstance(names, dict) and names.keys() == set(map(str, range(len(names))))
        ):
            raise ValueError(f"In {where}, id2label must give a name to each number from 0 on.")
        # A softmax would misread several outputs that were trained apart.
        if len(names) != 1 and stored.get("problem_type") not in (None, _SINGLE_LABEL):
            raise unsupported("problem_type", stored["problem_type"], where)
        return values | {"labels": tuple(str(names[str(n)]) for n in range(len(names)))}

    def link(self, config: BERTConfig, path: KeyPath) -> Link:
        if path[0] in _BIASES and path[-1] == "bias":
            return Link(_BIASES[path[0]])
        if path[0] in _LINEAR_LAYERS:
            return super().link(config, path)._replace(transposed=True)
        return super().link(config, path)

    def after_reading(self, config: BERTConfig, tensors: Tensors, where: str) -> BERTConfig:
        config = super().after_reading(config, tensors, where)
        # If both biases are stored, the first may be stale.
        if biases := [tensors.pop(name) for name in _BIASES.values() if name in tensors]:
            tensors[_BIASES["tokens" if config.tie_embeddings else "output"]] = biases[-1]
        has_order, labels = "cls.seq_relationship.weight" in tensors, tuple[str, ...]()
        is_masked_lm = bool(biases) and not config.labels
        if (shape := np.shape(tensors.get("classifier.weight", 0))) and not is_masked_lm:
            # transformers leaves its default names out of config.json.
            labels = config.labels or tuple(f"LABEL_{number}" for number in range(shape[0]))
        return dataclasses.replace(config, sentence_order=has_order, labels=labels)

    def spare_modules(self, tensors: Tensors) -> frozenset[str]:
        return frozenset({"pooler"} if "bert.pooler.dense.weight" in tensors else ())

    def before_writing(self, config: BERTConfig, tensors: dict[str, Any]) -> None:
        if not config.tie_embeddings and not config.labels:
            tensors[_BIASES["tokens"]] = tensors[_BIASES["output"]]

    def to_json(self, config: BERTConfig) -> dict[str, Any]:
        stored = super().to_json(config)
        if config.labels:
            stored |= {"architectures": [_CLASSIFIER], "id2label": dict(enumerate(config.labels))}
            stored["label2id"] = {label: number for number, label in enumerate(config.labels)}
        elif config.sentence_order:
            stored["architectures"] = ["BertForPreTraining"]
        return stored
