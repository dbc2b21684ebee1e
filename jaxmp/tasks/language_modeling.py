"""Defines the tasks that train a model's own LM head, on plain text or on input/output pairs."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxmp import nn
from jaxmp.config.schema import TrainConfig
from jaxmp.data import objectives
from jaxmp.data.objectives import Objective
from jaxmp.models.base import Batch, LanguageModel
from jaxmp.tasks.task import Evaluate, Task

_SAMPLE_TEMPERATURE = 0.7


class _DecoderTask(Task):
    def final_report(self, evaluate: Evaluate, data_ranks: int) -> str | None:
        """Samples about `sample_bytes` characters, in the first row of a batch.

        Each token takes a full forward pass. Unlike `generate`, that runs through the training
        step, so no pipeline rank has to hold all blocks.
        """
        config, tokenizer = self.config, self.tokenizer
        if not config.sample_bytes or tokenizer is None:
            return None
        prompt = tokenizer.encode("\n") if tokenizer.end is None else [tokenizer.end]
        shape, rng = (data_ranks, config.text_lengths[0]), np.random.default_rng(config.seed)
        tokens: list[int] = []
        while max(len(tokens), len(text := tokenizer.decode(tokens))) < config.sample_bytes:
            context = (prompt + tokens)[-shape[1] :]
            ids, mask = np.zeros(shape, np.int32), np.zeros(shape, bool)
            ids[0, : len(context)], mask[0, len(context) - 1] = context, True
            batch = {"ids": ids, "targets": ids, "mask": mask}
            logits, _ = evaluate(batch, _masked_logits, microbatches=1)
            scores = np.asarray(logits)[: tokenizer.size] / _SAMPLE_TEMPERATURE
            tokens.append(int(np.argmax(scores + rng.gumbel(size=tokenizer.size))))
        return f"Sample:\n{text}"


class _PairsTask(Task):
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
    """Trains a masked LM, with sentence-order prediction if the model has `sentence_order`."""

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


def _masked_logits(model: LanguageModel, hidden: jax.Array, batch: Batch) -> jax.Array:
    """Returns the logits at the one token where `batch["mask"]` is true, or else zeros."""
    chosen = jnp.where(batch["mask"][..., None], model.at_targets(hidden), 0).sum((0, 1))
    logits = nn.gather_columns(model.head(chosen)).astype(jnp.float32)
    return jnp.where(batch["mask"].any(), logits, 0)
