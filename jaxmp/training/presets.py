"""Named starting points for a run's settings."""

from collections.abc import Callable

from jaxmp.models import GPTConfig
from jaxmp.training.config import OptimizerConfig, TrainConfig

DEFAULT_PRESET = "gpt-tiny"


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


PRESETS: dict[str, Callable[[], TrainConfig]] = {
    "gpt-tiny": gpt_tiny,
    "gpt2-124m": gpt2_124m,
    "gpt-1.3b": gpt_1_3b,
}


def preset(name: str) -> TrainConfig:
    if name.lower() not in PRESETS:
        raise ValueError(f"Unknown preset {name!r}. Use one of {', '.join(PRESETS)}.")
    return PRESETS[name.lower()]()
