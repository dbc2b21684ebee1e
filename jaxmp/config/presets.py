"""Turns the families' presets into a run's settings, and gives the defaults for fine-tuning."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from jaxmp.config.schema import TrainConfig
from jaxmp.config.sections import MeshConfig, OptimizerConfig
from jaxmp.models.families import FAMILIES
from jaxmp.models.pretrained import Pretrained
from jaxmp.peft import PTuning
from jaxmp.peft.attach import Kind

DEFAULT_PRESET = "gpt-tiny"

_BERT_BASE_SIZE, _LARGEST_ENCODER_RATE = 12 * 768, 3e-4


class _Presets(Mapping[str, Callable[[], TrainConfig]]):
    """Maps each preset's name to a function that makes it, even for a family registered later."""

    def __getitem__(self, name: str) -> Callable[[], TrainConfig]:
        return functools.partial(_train_config, **self._arguments()[name])

    def __iter__(self) -> Iterator[str]:
        return iter(self._arguments())

    def __len__(self) -> int:
        return len(self._arguments())

    def _arguments(self) -> dict[str, Mapping[str, Any]]:
        return {
            name: {"pack": family.packs, **arguments}
            for family in FAMILIES.values()
            for name, arguments in family.presets.items()
        }


PRESETS = _Presets()


def preset(name: str) -> TrainConfig:
    if name.lower() not in PRESETS:
        raise ValueError(f"Unknown preset {name!r}. Use one of {', '.join(PRESETS)}.")
    return PRESETS[name.lower()]()


def _train_config(mesh: Mapping = {}, optimizer: Mapping = {}, **others: Any) -> TrainConfig:
    return TrainConfig(mesh=MeshConfig(**mesh), optimizer=OptimizerConfig(**optimizer), **others)


def fine_tuning(
    pretrained: Pretrained, named: TrainConfig | None = None, peft: Kind | None = None
) -> TrainConfig:
    """Returns fine-tuning settings: those of the preset `named`, or the defaults for `peft`."""
    config = dataclasses.replace(pretrained.config, labels=())
    if named is not None and named.model.family != config.family:
        raise ValueError(
            f"{pretrained.name} is a {config.display_name()}, but the preset is a "
            f"{named.model.display_name()}. Leave the preset out."
        )
    family = FAMILIES[config.family]
    rate = family.fine_tuning_rates[peft]
    length = min(config.sequence_length, family.fine_tuning_length)
    base = named or TrainConfig(
        global_batch=8,
        sample_bytes=0,
        pack=family.packs,
        model=dataclasses.replace(config, sequence_length=length),
        optimizer=OptimizerConfig(learning_rate=rate, b2=0.999, weight_decay=0.01),
    )
    lengths = {name: getattr(base.model, name) for name in config.LENGTHS}
    if config.positions is not None:
        lengths["sequence_length"] = min(base.model.sequence_length, config.positions)
    return dataclasses.replace(base, model=dataclasses.replace(config, **lengths))


def classifying(base: TrainConfig, peft: Kind | None, *, is_preset: bool) -> TrainConfig:
    """Returns the defaults for --task classify. A preset keeps its batch and its learning rate."""
    base = dataclasses.replace(
        with_validation(base), task="classify", pack=False, val_fraction=0.05
    )
    if is_preset:
        return base
    model, rate = base.model, base.optimizer.learning_rate
    if model.architecture == "encoder" and peft is None:
        # A smaller encoder needs a higher rate: BERT-base's would leave MiniLM far from trained.
        rate = min(rate * _BERT_BASE_SIZE / (model.layers * model.hidden), _LARGEST_ENCODER_RATE)
    optimizer = dataclasses.replace(base.optimizer, learning_rate=rate)
    return dataclasses.replace(base, global_batch=32, optimizer=optimizer)


def with_validation(base: TrainConfig) -> TrainConfig:
    """Returns the defaults for a run that is judged by all of its validation data."""
    return dataclasses.replace(base, val_fraction=0.0, eval_batches=None, keep_best=True)


def with_virtual_tokens(base: TrainConfig, sequence_length: int) -> TrainConfig:
    """Limits p-tuning's default number of virtual tokens to a quarter of the sequence."""
    tokens = min(base.ptuning.tokens, max(sequence_length // 4, 1))
    return dataclasses.replace(base, ptuning=PTuning(tokens))
