"""Defines what a model family tells the rest of jaxmp about itself."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from jaxmp.models.config import ModelConfig
from jaxmp.models.hugging_face.converter import Converter

SHORT_RUN = {"steps": 1000, "global_batch": 16, "checkpoint_every": 200}
"""The tiny presets share these settings, with which a run suits a laptop's CPU."""


class Family(NamedTuple):
    """Describes one architecture for the registry."""

    config: type[ModelConfig]
    presets: Mapping[str, Mapping[str, Any]] = {}
    """Each holds arguments of `TrainConfig`, with dicts for "mesh" and "optimizer"."""
    converters: tuple[Converter, ...] = ()
    """There is one for each `model_type` of transformers that loads as this family."""
    fine_tuning_rates: Mapping[str | None, float] = {
        None: 5e-5,
        "lora": 5e-4,
        "adapter": 1e-3,
        "ia3": 1e-2,
        "ptuning": 1e-3,
        "adapter+ptuning": 1e-3,
    }
    """These are the default learning rates for each value of `--peft`."""
    fine_tuning_length: int = 256
    """Fine-tuning takes sequences of this length by default, if the model allows it."""
    fitted_settings: frozenset[str] = frozenset()
    """Fine-tuning lowers the defaults of these to suit the data. See `trainer/fitted_run.py`."""
    packs: bool = False
    """This is the default of `--pack`, for the presets and for fine-tuning."""
    chats: bool = False
    """`jaxmp generate` chats by default with a pretrained model that has a chat template."""
