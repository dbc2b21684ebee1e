"""Defines the tasks that train a model's own LM head, on text, pairs or conversations."""

import abc
import dataclasses
import functools
import math
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxmp import nn
from jaxmp.config.schema import TrainConfig
from jaxmp.data import objectives, packing, supervised
from jaxmp.data.corpus import Corpus
from jaxmp.data.objectives import Objective
from jaxmp.data.tokenizer.chat import ChatTemplate
from jaxmp.data.whole_documents import WholeDocuments
from jaxmp.models.base import Batch, LanguageModel
from jaxmp.tasks import preview
from jaxmp.tasks.evaluator import Evaluator
from jaxmp.tasks.task import Metrics, Task

_SAMPLE_TEMPERATURE = 0.7


class _DecoderTask(Task[Corpus]):
    def final_report(self, evaluator: Evaluator, data_ranks: int) -> str | None:
        if not self.config.sample_bytes or (tokenizer := self.tokenizer) is None:
            return None
        if tokenizer.document_start is not None:
            prompt = [tokenizer.document_start]
        elif tokenizer.end is None or self.config.pack:  # Packed, nothing follows an end token.
            prompt = tokenizer.encode("\n")
        else:
            prompt = [tokenizer.end]
        return f"Sample:\n{self._sample(evaluator, data_ranks, prompt)}"

    def _packed_to_test(self, samples: supervised.Supervised) -> Objective:
        if not self.config.pack:
            return samples
        packed = packing.PackedSamples(samples, val_fraction=0, seed=0)
        packed.description = samples.description
        return packed

    def _sample(
        self, evaluator: Evaluator, data_ranks: int, prompt: list[int], ends: Collection[int] = ()
    ) -> str:
        """Samples about `sample_bytes` characters, or up to one of `ends`, in a batch's first row.

        Each token takes a full forward pass. Unlike `generate`, that runs through the training
        step, so no pipeline rank has to hold all blocks.
        """
        config, tokenizer = self.config, self.tokenizer
        assert tokenizer is not None
        shape, rng = (data_ranks, config.text_lengths[0]), np.random.default_rng(config.seed)
        tokens: list[int] = []
        while max(len(tokens), len(text := tokenizer.decode(tokens))) < config.sample_bytes:
            context = (prompt + tokens)[-shape[1] :]
            ids, mask = np.zeros(shape, np.int32), np.zeros(shape, bool)
            ids[0, : len(context)], mask[0, len(context) - 1] = context, True
            batch = {"ids": ids, "targets": ids, "mask": mask}
            logits, _ = evaluator(batch, _masked_logits, microbatches=1)
            scores = np.asarray(logits)[: tokenizer.size] / _SAMPLE_TEMPERATURE
            tokens.append(int(np.argmax(scores + rng.gumbel(size=tokenizer.size))))
            if tokens[-1] in ends:
                break
        return text


class _SupervisedTask(_DecoderTask):
    @abc.abstractmethod
    def _make_samples(self) -> supervised.Supervised: ...

    @functools.cached_property
    def samples(self) -> supervised.Supervised:
        return self._make_samples()

    def objective(self) -> Objective:
        if not (config := self.config).pack:
            return self.samples
        return packing.PackedSamples(
            self.samples, val_fraction=config.val_fraction, seed=config.seed
        )

    def test_objective(self) -> Objective:
        return self._packed_to_test(self.samples)

    @property
    def tested_records(self) -> int:
        return self.samples.count

    def first_report(self) -> Iterator[str]:
        assert self.tokenizer is not None
        yield (
            f"{self.samples.trained_share():.1%} of the tokens are trained. The first sample has "
            f"them between {preview.OPEN} and {preview.CLOSE}:"
        )
        yield preview.marked(self.tokenizer, *self.samples.tokens(0))


class _PairsTask(Task[Corpus]):
    def config_to_record(self) -> TrainConfig:
        """Records the id that ends an output, if the tokenizer has no end token of its own."""
        if self.tokenizer is None or self.tokenizer.end is not None:
            return self.config
        return _with_end_tokens(self.config, *self.config.model.end_tokens, ending_of(self)["end"])


class NextTokenTask(_DecoderTask):
    def objective(self) -> Objective:
        windows = packing.PackedDocuments if self.config.pack else objectives.NextToken
        return windows(self.corpus, self.config.text_lengths[0])

    @functools.cached_property
    def _documents(self) -> WholeDocuments:
        return WholeDocuments(self.corpus, self.config.text_lengths[0], self.tokenizer)

    def test_objective(self) -> Objective:
        return self._packed_to_test(self._documents)

    def test_metrics(self, evaluator: Evaluator, samples: Sequence[int]) -> Metrics:
        found = super().test_metrics(evaluator, samples)
        with np.errstate(over="ignore"):
            found["perplexity"] = float(np.exp(found["loss"]))
        if len(samples) == self.test_samples.count and (size := self._documents.bytes):
            found["bits_per_byte"] = found["loss"] * found["tokens"] / math.log(2) / size
            found["bytes"] = size
        return found


class DecoderPairsTask(_PairsTask, _SupervisedTask):
    def _make_samples(self) -> supervised.Supervised:
        assert self.tokenizer is not None
        length, start = self.config.text_lengths[0], self.tokenizer.document_start
        return supervised.DecoderPairs(self.corpus, length, start=start, **ending_of(self))


class ConversationsTask(_SupervisedTask):
    def _make_samples(self) -> supervised.Supervised:
        return supervised.Conversations(self.corpus, self.config.text_lengths[0])

    def first_report(self) -> Iterator[str]:
        yield from super().first_report()
        assert self.tokenizer is not None
        ends, known = self._template.end_tokens, {*self.config.model.end_tokens, self.tokenizer.end}
        if self.config.peft and ends and known.isdisjoint(ends):
            yield (
                f"Note: a turn ends with {self.tokenizer.decode(ends[:1])}, which is no end token "
                "of the base, and --peft freezes its embedding. If the model does not learn to "
                "stop, train without --peft, or start from a chat model."
            )

    def config_to_record(self) -> TrainConfig:
        """Records the ids that end a turn, before those at which generation stopped so far."""
        assert self.tokenizer is not None
        usual = () if self.tokenizer.end is None else (self.tokenizer.end,)
        others = self.config.model.end_tokens or usual
        return _with_end_tokens(self.config, *self._template.end_tokens, *others)

    def final_report(self, evaluator: Evaluator, data_ranks: int) -> str | None:
        """Has the model answer the first sample's first question."""
        if not self.config.sample_bytes:
            return None
        ids, is_trained = self.samples.tokens(0)
        prompt = ids[: 1 + is_trained[1:].argmax()].tolist()
        answer = self._sample(
            evaluator, data_ranks, prompt, self.config_to_record().model.end_tokens
        )
        if end := self._template.end_text:
            answer = answer.partition(end)[0]
        return f"The model's own first answer in the first sample:\n{answer}"

    @property
    def _template(self) -> ChatTemplate:
        assert self.tokenizer is not None
        assert self.tokenizer.chat_template is not None
        return self.tokenizer.chat_template


class SpanCorruptionTask(Task[Corpus]):
    def test_objective(self) -> Objective:
        return self.objective().noting_the_rest()

    def objective(self) -> objectives.SpanCorruption:
        assert self.tokenizer is not None
        model: Any = self.config.model  # An encoder-decoder's config has a `start_token`.
        return objectives.SpanCorruption(
            self.corpus,
            self.config.text_lengths,
            rate=self.config.mask_rate,
            mean_span=self.config.mean_span,
            sentinels=self.tokenizer.sentinels,
            start=model.start_token,
            **ending_of(self),
        )


class EncoderDecoderPairsTask(_PairsTask):
    def objective(self) -> Objective:
        model: Any = self.config.model  # An encoder-decoder's config has a `start_token`.
        return objectives.EncoderDecoderPairs(
            self.corpus, self.config.text_lengths, start=model.start_token, **ending_of(self)
        )


class MaskedTokensTask(Task[Corpus]):
    """Trains a masked LM, with sentence-order prediction if the model has `sentence_order`."""

    def test_objective(self) -> Objective:
        return self.objective().noting_the_rest()

    def objective(self) -> objectives.MaskedTokens:
        assert self.tokenizer is not None
        model: Any = self.config.model
        sentence_order = getattr(model, "sentence_order", False)
        if sentence_order and model.token_types < 2:
            raise ValueError(
                "Sentence order needs 2 token types. Raise --model.token-types, or give "
                "--model.no-sentence-order."
            )
        return objectives.MaskedTokens(
            self.corpus,
            self.config.text_lengths[0],
            rate=self.config.mask_rate,
            order=sentence_order,
            start=self.tokenizer.required_role("cls_token"),
            separator=self.tokenizer.required_role("sep_token"),
            mask=self.tokenizer.required_role("mask_token"),
            vocabulary=self.tokenizer.size,
            single_end=not self.tokenizer.legacy_encoding,
        )


def _with_end_tokens(config: TrainConfig, *ends: int) -> TrainConfig:
    model = dataclasses.replace(config.model, end_tokens=tuple(dict.fromkeys(ends)))
    return dataclasses.replace(config, model=model)


def ending_of(task: Task) -> dict[str, Any]:
    """Returns an objective's `end` and `single_end` arguments, which say how an output ends."""
    tokenizer = task.tokenizer
    assert tokenizer is not None
    # Without an end token the zero byte serves, since no text holds one.
    candidates = tokenizer.encode("\0") if tokenizer.end is None else [tokenizer.end]
    if not candidates:
        raise ValueError(f"Pairs need an end token, and {tokenizer.name} has none. Use another.")
    return {"end": candidates[-1], "single_end": not tokenizer.legacy_encoding}


def _masked_logits(model: LanguageModel, hidden: jax.Array, batch: Batch) -> jax.Array:
    """Returns the logits at the one token where `batch["mask"]` is true, or else zeros."""
    chosen = jnp.where(batch["mask"][..., None], model.at_targets(hidden), 0).sum((0, 1))
    logits = nn.gather_columns(model.head(chosen)).astype(jnp.float32)
    return jnp.where(batch["mask"].any(), logits, 0)
