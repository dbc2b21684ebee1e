"""Defines the T5 family and its presets."""

from jaxmp.models.family import SHORT_RUN, Family
from jaxmp.models.t5.hugging_face import T5Converter
from jaxmp.models.t5.model import T5, LastEncoderBlock, T5Config

__all__ = ["FAMILY", "T5", "LastEncoderBlock", "T5Config"]

_TINY = T5Config(layers=2, hidden=96, heads=4, sequence_length=64, target_length=32, vocab_size=384)
_NEMO_41B = T5Config(
    layers=48, hidden=6144, heads=96, mlp_hidden=10880, gated=True, activation="gelu-tanh"
)

FAMILY = Family(
    T5Config,
    converters=(T5Converter(),),
    presets={
        "t5-tiny": {**SHORT_RUN, "model": _TINY, "optimizer": {"learning_rate": 4e-3}},
        "t5-220m": {"global_batch": 64, "model": T5Config(layers=12, hidden=768, heads=12)},
        "t5-41b": {  # It is laid out for 256 GPUs of 80 GB.
            "global_batch": 1920,
            "micro_batch": 2,
            "model": _NEMO_41B,
            "mesh": {"data": 16, "tensor": 4, "pipeline": 4, "sequence_parallel": True},
            "optimizer": {"learning_rate": 1e-4, "b2": 0.999, "weight_decay": 0.01},
        },
    },
    fine_tuning_rates={  # They are higher than the defaults because T5's weights are larger.
        None: 3e-4,
        "lora": 1e-3,
        "adapter": 3e-3,
        "ia3": 1e-2,
        "ptuning": 3e-2,
        "adapter+ptuning": 3e-3,
    },
)
