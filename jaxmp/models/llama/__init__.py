"""Defines the Llama family, as which Mistral, Qwen2 and Qwen3 load too, and its presets."""

import functools

from jaxmp.models.family import SHORT_RUN, Family
from jaxmp.models.llama.hugging_face import CONVERTERS
from jaxmp.models.llama.model import Llama, LlamaConfig

__all__ = ["FAMILY", "Llama", "LlamaConfig"]

_llama_3 = functools.partial(
    LlamaConfig,
    heads=32,
    kv_heads=8,
    vocab_size=128_256,
    max_positions=131_072,
    rope_theta=500_000.0,
    rope_scaling="llama3",
    rope_original_positions=8192,
)

FAMILY = Family(
    LlamaConfig,
    converters=CONVERTERS,
    packs=True,
    chats=True,
    fine_tuning_length=1024,
    fitted_settings=frozenset({"steps", "global_batch", "micro_batch"}),
    presets={
        "llama-tiny": {
            **SHORT_RUN,
            "model": LlamaConfig(
                layers=2,
                hidden=128,
                heads=4,
                kv_heads=2,
                mlp_hidden=384,
                sequence_length=64,
                vocab_size=256,
                tie_embeddings=True,
            ),
            "optimizer": {"learning_rate": 4e-3},
        },
        "llama-1b": {  # This is Llama 3.2 1B's shape.
            "global_batch": 8,
            "model": _llama_3(
                layers=16, hidden=2048, sequence_length=2048, tie_embeddings=True, rope_factor=32.0
            ),
            "optimizer": {"learning_rate": 3e-4},
        },
        "llama-8b": {  # This is Llama 3.1 8B's shape, laid out for 8 GPUs of 80 GB.
            "global_batch": 64,
            "micro_batch": 1,
            "zero_stage": 2,
            "model": _llama_3(
                layers=32, hidden=4096, mlp_hidden=14_336, sequence_length=4096, rope_factor=8.0
            ),
            "optimizer": {"learning_rate": 3e-4},
        },
    },
)
