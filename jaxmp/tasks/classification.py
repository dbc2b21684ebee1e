"""Defines the tasks that predict a record's label.

BERT has a head with a logit for each label. The other architectures score each label's own words
after a prompt, as NeMo's p-tuning classifier does. Either way a softmax over the labels gives the
probabilities, so a prediction is always one of them.
"""

import abc
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax

from jaxmp import nn
from jaxmp.data import classes, label_scoring
from jaxmp.data.classes import Classes, Lengths
from jaxmp.data.labelled import LabelledRecords
from jaxmp.data.labels import listed
from jaxmp.data.objectives import Objective
from jaxmp.metrics.classes import class_metrics
from jaxmp.models.base import Batch, LanguageModel
from jaxmp.models.config import Architecture
from jaxmp.tasks import preview
from jaxmp.tasks.evaluator import Evaluator
from jaxmp.tasks.language_modeling import ending_of
from jaxmp.tasks.task import Metrics, Task


class Classification(Task[LabelledRecords]):
    @abc.abstractmethod
    def objective(self) -> Classes: ...

    @abc.abstractmethod
    def _scores(
        self, evaluator: Evaluator, objective: Any, samples: Sequence[int]
    ) -> Iterator[np.ndarray]:
        """Yields each sample's logits, one for each label."""

    def log_probabilities(
        self, evaluator: Evaluator, objective: Classes, samples: Sequence[int]
    ) -> Iterator[np.ndarray]:
        for scores in self._scores(evaluator, objective, samples):
            with np.errstate(invalid="ignore"):  # The callers report a model that has diverged.
                found = scores - np.logaddexp.reduce(scores, dtype=np.float64)
            yield found

    def metrics(self, evaluator: Evaluator, objective: Any, samples: Sequence[int]) -> Metrics:
        """The loss is the cross entropy over the labels, whichever way the model was trained."""
        true, predicted, loss = self.corpus.classes[objective.record_of[samples]], [], 0.0
        found = self.log_probabilities(evaluator, objective, samples)
        for label, row in zip(true, found, strict=True):
            predicted.append(row.argmax())
            loss -= float(row[label])
        return {"loss": loss / len(true)} | class_metrics(true, np.array(predicted), self.labels)

    @property
    def labels(self) -> tuple[str, ...]:
        return self.config.model.labels

    def first_report(self) -> Iterator[str]:
        counts = np.bincount(self.corpus.classes, minlength=len(self.labels))
        yield (
            f"{len(self.labels):,} labels, with {counts.min():,} to {counts.max():,} record(s) "
            f"each: {listed(self.labels)}"
        )
        if 2 * (counts == 1).sum() > max(len(counts), 20):
            yield "Note: most labels have one record. Check that --label-field holds the labels."
        objective = self.objective()
        split = objective.split(self.config.val_fraction)
        held_out = objective.record_of[[*map(split.validation_sample, range(split.held_out))]]
        np.subtract.at(counts, self.corpus.classes[held_out], 1)
        if untrained := [self.labels[number] for number in np.flatnonzero(counts == 0)]:
            fix = "Add some, or give --val-data." if split.held_out else "Add some."
            yield f"Note: there is no training record for {listed(untrained)}. {fix}"
        assert self.tokenizer is not None
        ids, is_trained = self._first_sample(objective.prompt(0))
        label = self.labels[self.corpus.classes[0]]
        yield f"The first record, {self.corpus.first}, has the label {label!r}:"
        yield preview.marked(self.tokenizer, ids, is_trained)

    def _first_sample(self, prompt: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns the first record's ids, given its prompt, and which of them are trained."""
        return prompt, np.zeros(len(prompt), bool)

    @property
    def _lengths(self) -> Lengths:
        config, limit = self.config, self.config.model.sequence_length
        unit = config.mesh.tensor if config.mesh.sequence_parallel else 1
        return Lengths(limit, limit - config.text_lengths[0], unit)


class HeadClassification(Classification):
    def objective(self) -> Classes:
        if not self.config.model.head_modules:
            raise ValueError(
                f"A {self.config.model.display_name()} has no head for labels. Use another model."
            )
        if self.corpus.lengths[:, -1].any() and getattr(self.config.model, "token_types", 2) < 2:
            raise ValueError("Two texts need 2 token types. Raise --model.token-types.")
        return classes.EncoderClasses(self.corpus, self._lengths)

    def _scores(
        self, evaluator: Evaluator, objective: Any, samples: Sequence[int]
    ) -> Iterator[np.ndarray]:
        return evaluator.rows(objective, samples, _head_logits)


class _WordsClassification(Classification):
    @abc.abstractmethod
    def _label_rows(self, objective: Any) -> Any: ...

    def _scores(
        self, evaluator: Evaluator, objective: Any, samples: Sequence[int]
    ) -> Iterator[np.ndarray]:
        rows = self._label_rows(objective)
        numbers = (np.array(samples)[:, None] * rows.groups + np.arange(rows.groups)).ravel()
        found = evaluator.rows(rows, numbers.tolist(), _label_scores)
        return (np.sum(group, 0) for group in itertools.batched(found, rows.groups))

    @functools.cached_property
    def _words(self) -> list[np.ndarray]:
        """Returns each label's tokens, as they follow the prompt, with the end token."""
        assert self.tokenizer is not None
        template, texts = self.config.prompt_template or "", list(self.labels)
        if self.config.model.architecture == "decoder":
            texts = [x if template[-1:].isspace() else f" {x}" for x in texts]
            encoded = self.tokenizer.encode_after([template] * len(texts), texts)
        else:
            encoded = self.tokenizer.encode_many(texts)
        end, owners = ending_of(self)["end"], dict[bytes, str]()
        words = [np.concatenate([tokens, [end]]) for tokens in encoded]
        for label, tokens in zip(self.labels, words, strict=True):
            if (other := owners.setdefault(tokens.tobytes(), label)) != label:
                raise ValueError(
                    f"The tokenizer {self.tokenizer.name} gives the labels {other!r} and {label!r} "
                    "the same tokens, so the model cannot tell them apart. Rename one of them."
                )
        return words

    def _first_sample(self, prompt: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        ids = np.concatenate([prompt, self._words[self.corpus.classes[0]]])
        return ids, np.arange(len(ids)) >= len(prompt)


class DecoderClassification(_WordsClassification):
    def objective(self) -> Classes:
        return classes.DecoderClasses(self.corpus, self._lengths, self._words)

    def _label_rows(self, objective: Any) -> Objective:
        return label_scoring.DecoderLabelRows(objective, self.config.model.positions)


class EncoderDecoderClassification(_WordsClassification):
    def objective(self) -> Classes:
        model: Any = self.config.model  # An encoder-decoder's config has a `start_token`.
        outputs = Lengths(model.lengths[1], unit=self._lengths.unit)
        return classes.EncoderDecoderClasses(
            self.corpus, self._lengths, self._words, outputs, model.start_token
        )

    def _label_rows(self, objective: Any) -> Objective:
        return label_scoring.EncoderDecoderLabelRows(objective)


TASKS: dict[Architecture, type[Classification]] = {
    "encoder": HeadClassification,
    "decoder": DecoderClassification,
    "encoder-decoder": EncoderDecoderClassification,
}


def _head_logits(model: LanguageModel, hidden: jax.Array, batch: Batch) -> jax.Array:
    return model.logits(hidden)


def _label_scores(model: LanguageModel, hidden: Any, batch: Batch) -> jax.Array:
    """Returns the log-probabilities of the labels in each row, and 0 for the other labels."""
    config, width = model.config, batch["targets"].shape[1]

    def score(row: tuple[Any, jax.Array, jax.Array]) -> jax.Array:
        states, targets, owners = row
        logits = model.head(jax.tree.map(lambda x: x[None, -width:], states))[0]
        losses = nn.cross_entropy(logits, targets, config.vocab_size, split=True)
        return -jax.ops.segment_sum(losses, owners, len(config.labels))  # It drops padding's -1.

    # One row's logits at a time are enough to fill a GPU, and all rows' might not fit.
    return lax.map(score, (hidden, batch["targets"], batch["classes"]))
