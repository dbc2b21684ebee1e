"""Defines the GPT family and its presets."""

from jaxmp.models.family import SHORT_RUN, Family
from jaxmp.models.gpt.hugging_face import GPT2Converter
from jaxmp.models.gpt.model import GPT, GPTConfig

__all__ = ["FAMILY", "GPT", "GPTConfig"]

FAMILY = Family(
    GPTConfig,
    converters=(GPT2Converter(),),
    presets={
        "gpt-tiny": {
            **SHORT_RUN,
            "model": GPTConfig(layers=2, hidden=128, heads=4, sequence_length=64, vocab_size=256),
            "optimizer": {"learning_rate": 4e-3},
        },
        "gpt2-124m": {"global_batch": 32, "model": GPTConfig(layers=12, hidden=768, heads=12)},
        "gpt-1.3b": {
            "global_batch": 8,
            "model": GPTConfig(layers=24, hidden=2048, heads=16),
            "optimizer": {"learning_rate": 2e-4},
        },
        "gpt3-175b": {  # It is laid out for 1024 GPUs of 80 GB.
            "steps": 75_000,
            "global_batch": 2048,
            "micro_batch": 1,
            "model": GPTConfig(
                layers=96, hidden=12288, heads=96, sequence_length=2048, init_std=0.006
            ),
            "mesh": {"data": 16, "tensor": 8, "pipeline": 8, "sequence_parallel": True},
            "optimizer": {"learning_rate": 9e-5},
        },
    },
)
