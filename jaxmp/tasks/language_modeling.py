"""Defines the tasks that train a model's own LM head, on plain text or on input/output pairs."""

import dataclasses
from typing import Any

from jaxmp.config.schema import TrainConfig
from jaxmp.data import objectives
from jaxmp.data.objectives import Objective
from jaxmp.data.records import PAIR_FIELDS
from jaxmp.tasks.sample import sample_text
from jaxmp.tasks.task import Evaluate, Task


class _DecoderTask(Task):
    def final_report(self, evaluate: Evaluate, data_ranks: int) -> str | None:
        if not self.config.sample_bytes or self.tokenizer is None:
            return None
        return "Sample:\n" + sample_text(evaluate, self.config, self.tokenizer, data_ranks)


class _PairsTask(Task):
    fields = PAIR_FIELDS

    def config_to_record(self) -> TrainConfig:
        """Records the id that ends an output, if the tokenizer has no end token of its own."""
        if self.tokenizer is None or self.tokenizer.end is not None:
            return self.config
        ends = tuple(dict.fromkeys((*self.config.model.end_tokens, _ending(self)["end"])))
        model = dataclasses.replace(self.config.model, end_tokens=ends)
        return dataclasses.replace(self.config, model=model)


class NextTokenTask(_DecoderTask):
    def objective(self) -> Objective:
        return objectives.NextToken(self.corpus, self.config.text_lengths[0])


class DecoderPairsTask(_PairsTask, _DecoderTask):
    def objective(self) -> Objective:
        return objectives.DecoderPairs(self.corpus, self.config.text_lengths[0], **_ending(self))


class SpanCorruptionTask(Task):
    def objective(self) -> Objective:
        assert self.tokenizer is not None
        model: Any = self.config.model  # An encoder-decoder's config has a `start_token`.
        return objectives.SpanCorruption(
            self.corpus,
            self.config.text_lengths,
            rate=self.config.mask_rate,
            mean_span=self.config.mean_span,
            sentinels=self.tokenizer.sentinels,
            start=model.start_token,
            **_ending(self),
        )


class EncoderDecoderPairsTask(_PairsTask):
    def objective(self) -> Objective:
        model: Any = self.config.model  # An encoder-decoder's config has a `start_token`.
        return objectives.EncoderDecoderPairs(
            self.corpus, self.config.text_lengths, start=model.start_token, **_ending(self)
        )


class MaskedTokensTask(Task):
    """Teaches masked tokens, and sentence order if the model's config sets `sentence_order`."""

    def objective(self) -> Objective:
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


def _ending(task: Task) -> dict[str, Any]:
    """Returns an objective's `end` and `single_end` arguments, which say how an output ends."""
    tokenizer = task.tokenizer
    assert tokenizer is not None
    # Without an end token the zero byte serves, since no text holds one.
    candidates = tokenizer.encode("\0") if tokenizer.end is None else [tokenizer.end]
    if not candidates:
        raise ValueError(f"Pairs need an end token, and {tokenizer.name} has none. Use another.")
    return {"end": candidates[-1], "single_end": not tokenizer.legacy_encoding}
