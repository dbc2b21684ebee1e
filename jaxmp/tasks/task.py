"""Defines `Task`, through which the trainer and the planner see what a run learns."""

import abc
import dataclasses
import datetime
import functools
from collections.abc import Iterator, Sequence
from typing import Any

from jaxmp import nn
from jaxmp.config import build
from jaxmp.config.schema import TrainConfig
from jaxmp.data.corpus import Corpus
from jaxmp.data.labelled import LabelledRecords
from jaxmp.data.objectives import Objective
from jaxmp.data.records import Reading
from jaxmp.data.tokenizer import Tokenizer
from jaxmp.models.base import LanguageModel
from jaxmp.tasks.evaluator import Evaluator

type Metrics = dict[str, Any]
"""Training logs those that are floats. The others are counts and tables, for `jaxmp eval`."""


@dataclasses.dataclass(frozen=True)
class Task[C: (Corpus, LabelledRecords)](abc.ABC):
    """Holds a run's records, objective, head and metrics.

    A subclass defines `objective`, and gets a line in `registry.TASKS`. By default it reads plain
    text, trains the model's own LM head, and reports the validation loss.
    """

    config: TrainConfig
    corpus: C
    tokenizer: Tokenizer | None
    """It is None only for a decoder on token ids that another program wrote."""
    reading: Reading = Reading()
    today: datetime.date | None = None
    """This is the day on which the run began, which its chat template sees."""

    @abc.abstractmethod
    def objective(self) -> Objective:
        """Returns the objective that turns the corpus into samples."""

    def test_objective(self) -> Objective:
        """Returns an objective whose samples cover the whole corpus, to measure a model on it."""
        return self.objective()

    @functools.cached_property
    def test_samples(self) -> Objective:
        return self.test_objective()

    @property
    def tested_records(self) -> int:
        """Returns how many records `test_samples` holds."""
        return self.corpus.records

    def first_report(self) -> Iterator[str]:
        """Yields text to print before training."""
        yield from ()

    def head(self, model: LanguageModel) -> nn.StagedModel:
        """Returns the model that the step trains, given the family's language model."""
        return model

    def metrics(
        self, evaluator: Evaluator, objective: Objective, samples: Sequence[int]
    ) -> Metrics:
        """Measures the model on some samples. The result must include the "loss"."""
        # A model with several losses, such as BERT, has a sum and a token count for each.
        loss, count = evaluator.sums(objective, samples)
        return {"loss": float((loss / count.clip(1)).sum()), "tokens": int(count[0])}

    def test_metrics(self, evaluator: Evaluator, samples: Sequence[int]) -> Metrics:
        """Measures the model on some of `test_samples`."""
        return self.metrics(evaluator, self.test_samples, samples)

    def final_report(self, evaluator: Evaluator, data_ranks: int) -> str | None:
        """Returns text to print after training. A batch needs a sample for each data rank."""
        return None

    def config_to_record(self) -> TrainConfig:
        """Returns the settings for `run.json`, with whatever generation must know of the task."""
        return self.config

    def make_model(self) -> Any:
        """Builds the configured model, with its adapters and this task's head."""
        return self.head(build.make_model(self.config))
