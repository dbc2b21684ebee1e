"""Defines the BERT family and its presets."""

from jaxmp.models.bert.hugging_face import BERTConverter
from jaxmp.models.bert.model import BERT, BERTConfig
from jaxmp.models.family import SHORT_RUN, Family

__all__ = ["BERT", "FAMILY", "BERTConfig"]

FAMILY = Family(
    BERTConfig,
    converters=(BERTConverter(),),
    presets={
        "bert-tiny": {
            **SHORT_RUN,
            "model": BERTConfig(layers=2, hidden=128, heads=4, sequence_length=64, vocab_size=384),
            "optimizer": {"learning_rate": 2e-3},
        },
        "bert-base": {
            "global_batch": 64,
            "model": BERTConfig(layers=12, hidden=768, heads=12),
            "optimizer": {"learning_rate": 1e-4},
        },
    },
)
