"""Defines `Task`, through which the trainer and the planner see what a run learns."""

import abc
import dataclasses
import datetime
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import numpy as np

from jaxmp import nn
from jaxmp.config import build
from jaxmp.config.schema import TrainConfig
from jaxmp.data.corpus import Corpus
from jaxmp.data.objectives import Objective
from jaxmp.data.records import Reading
from jaxmp.data.tokenizer import Tokenizer
from jaxmp.models.base import Batch, LanguageModel

type Evaluate = Callable[..., tuple[Any, jax.Array]]
"""This is `TrainStep.evaluate`, with the run's current state as its first argument."""


@dataclasses.dataclass(frozen=True)
class Task(abc.ABC):
    """Holds a run's records, objective, head and metrics.

    A subclass defines `objective`, and gets a line in `registry.TASKS`. By default it reads plain
    text, trains the model's own LM head, and reports the validation loss.
    """

    config: TrainConfig
    corpus: Corpus
    tokenizer: Tokenizer | None
    """It is None only for a decoder on token ids that another program wrote."""
    reading: Reading = Reading()
    today: datetime.date | None = None
    """This is the day on which the run began, which its chat template sees."""

    @abc.abstractmethod
    def objective(self) -> Objective:
        """Returns the objective that turns the corpus into samples."""

    def first_report(self) -> Iterator[str]:
        """Yields text to print before training."""
        yield from ()

    def head(self, model: LanguageModel) -> nn.StagedModel:
        """Returns the model that the step trains, given the family's language model."""
        return model

    def metrics(self, evaluate: Evaluate, batches: Iterable[Batch]) -> dict[str, float]:
        """Returns what validation adds to `metrics.jsonl`, which must include "val_loss"."""
        results = jax.device_get([evaluate(batch) for batch in batches])
        # A model with several losses, such as BERT, has a sum and a token count for each.
        loss, count = np.sum(results, axis=0, dtype=np.float64)
        return {"val_loss": float(np.sum(loss / np.maximum(count, 1)))}

    def final_report(self, evaluate: Evaluate, data_ranks: int) -> str | None:
        """Returns text to print after training. A batch needs a sample for each data rank."""
        return None

    def config_to_record(self) -> TrainConfig:
        """Returns the settings for `run.json`, with whatever generation must know of the task."""
        return self.config

    def make_model(self) -> Any:
        """Builds the configured model, with its adapters and this task's head."""
        return self.head(build.make_model(self.config))
