"""Named starting points for a run's settings."""

import dataclasses
from collections.abc import Callable

from jaxmp.config.schema import MeshConfig, OptimizerConfig, TrainConfig
from jaxmp.models import BERTConfig, GPTConfig, T5Config
from jaxmp.models.config import LearnedPositionsConfig
from jaxmp.models.pretrained import Pretrained
from jaxmp.peft import PTuning
from jaxmp.peft.surgery import Kind

DEFAULT_PRESET = "gpt-tiny"

_FINE_TUNING_RATES: dict[Kind | None, tuple[float, float]] = {
    None: (5e-5, 3e-4),
    "lora": (5e-4, 1e-3),
    "adapter": (1e-3, 3e-3),
    "ia3": (1e-2, 1e-2),
    "ptuning": (1e-3, 3e-2),
    "adapter+ptuning": (1e-3, 3e-3),
}
"""For GPT and BERT, and for T5, whose weights are larger."""


def gpt_tiny() -> TrainConfig:
    """Learns the look of its text in about a minute on a laptop's CPU."""
    return TrainConfig(
        steps=1000,
        global_batch=16,
        checkpoint_every=200,
        model=GPTConfig(layers=2, hidden=128, heads=4, sequence_length=64, vocab_size=256),
        optimizer=OptimizerConfig(learning_rate=4e-3),
    )


def gpt2_124m() -> TrainConfig:
    return TrainConfig(global_batch=32, model=GPTConfig(layers=12, hidden=768, heads=12))


def gpt_1_3b() -> TrainConfig:
    return TrainConfig(
        global_batch=8,
        model=GPTConfig(layers=24, hidden=2048, heads=16),
        optimizer=OptimizerConfig(learning_rate=2e-4),
    )


def gpt3_175b() -> TrainConfig:
    """For 1024 GPUs of 80 GB."""
    return TrainConfig(
        steps=75_000,
        global_batch=2048,
        micro_batch=1,
        model=GPTConfig(layers=96, hidden=12288, heads=96, sequence_length=2048, init_std=0.006),
        mesh=MeshConfig(data=16, tensor=8, pipeline=8, sequence_parallel=True),
        optimizer=OptimizerConfig(learning_rate=9e-5),
    )


def t5_tiny() -> TrainConfig:
    model = T5Config(
        layers=2, hidden=96, heads=4, sequence_length=64, target_length=32, vocab_size=384
    )
    return dataclasses.replace(gpt_tiny(), model=model)


def t5_220m() -> TrainConfig:
    return TrainConfig(global_batch=64, model=T5Config(layers=12, hidden=768, heads=12))


def t5_41b() -> TrainConfig:
    """NeMo's sizes, for 256 GPUs of 80 GB."""
    model = T5Config(
        layers=48, hidden=6144, heads=96, mlp_hidden=10880, gated=True, activation="gelu-tanh"
    )
    return TrainConfig(
        global_batch=1920,
        micro_batch=2,
        model=model,
        mesh=MeshConfig(data=16, tensor=4, pipeline=4, sequence_parallel=True),
        optimizer=OptimizerConfig(learning_rate=1e-4, b2=0.999, weight_decay=0.01),
    )


def bert_tiny() -> TrainConfig:
    model = BERTConfig(layers=2, hidden=128, heads=4, sequence_length=64, vocab_size=384)
    return dataclasses.replace(gpt_tiny(), model=model, optimizer=OptimizerConfig(2e-3))


def bert_base() -> TrainConfig:
    return TrainConfig(
        global_batch=64,
        model=BERTConfig(layers=12, hidden=768, heads=12),
        optimizer=OptimizerConfig(learning_rate=1e-4),
    )


def fine_tuning(
    pretrained: Pretrained, named: TrainConfig | None = None, peft: Kind | None = None
) -> TrainConfig:
    """The model of `pretrained`, trained as the preset `named` says, or else as suits `peft`."""
    config = pretrained.config
    if named is not None and named.model.family != config.family:
        raise ValueError(
            f"{pretrained.name} is a {config.family.upper()}, but the preset is a "
            f"{named.model.family.upper()}. Leave the preset out."
        )
    base = named or TrainConfig(
        global_batch=8,
        sample_bytes=0,
        model=dataclasses.replace(config, sequence_length=min(config.sequence_length, 256)),
        optimizer=OptimizerConfig(
            learning_rate=_FINE_TUNING_RATES[peft][config.family == "t5"],
            b2=0.999,
            weight_decay=0.01,
        ),
    )
    lengths = dict(zip(("sequence_length", "target_length"), base.model.lengths, strict=False))
    if isinstance(config, LearnedPositionsConfig):
        lengths["sequence_length"] = min(base.model.sequence_length, config.positions)
    return dataclasses.replace(base, model=dataclasses.replace(config, **lengths))  # type: ignore[arg-type]


def with_virtual_tokens(base: TrainConfig, sequence_length: int) -> TrainConfig:
    """They take at most a quarter of the sequence."""
    tokens = min(base.ptuning.tokens, max(sequence_length // 4, 1))
    return dataclasses.replace(base, ptuning=PTuning(tokens))


PRESETS: dict[str, Callable[[], TrainConfig]] = {
    "gpt-tiny": gpt_tiny,
    "gpt2-124m": gpt2_124m,
    "gpt-1.3b": gpt_1_3b,
    "gpt3-175b": gpt3_175b,
    "t5-tiny": t5_tiny,
    "t5-220m": t5_220m,
    "t5-41b": t5_41b,
    "bert-tiny": bert_tiny,
    "bert-base": bert_base,
}


def preset(name: str) -> TrainConfig:
    if name.lower() not in PRESETS:
        raise ValueError(f"Unknown preset {name!r}. Use one of {', '.join(PRESETS)}.")
    return PRESETS[name.lower()]()
