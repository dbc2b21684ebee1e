"""The registry of model families."""

import dataclasses

from jaxmp.models.bert import BERTConfig
from jaxmp.models.config import ModelConfig
from jaxmp.models.gpt import GPTConfig
from jaxmp.models.t5 import T5Config


@dataclasses.dataclass(frozen=True)
class Family:
    config: type[ModelConfig]


FAMILIES: dict[str, Family] = {
    "gpt": Family(GPTConfig),
    "t5": Family(T5Config),
    "bert": Family(BERTConfig),
}
