"""Generates a greedy answer to each of many prompts, in batches."""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from jaxmp.data.conversation import Conversation
from jaxmp.data.prompts import Prompt
from jaxmp.data.tokenizer import Tokenizer
from jaxmp.models import generation
from jaxmp.models.base import LanguageModel
from jaxmp.models.generation import Answer, Options
from jaxmp.tasks.evaluator import Progress

_POOL = 32
"""This many batches are sorted by length at a time, so that little of each is padding."""


class Answers:
    """Encodes all `prompts` at once, so that a bad one is refused before anything is generated.

    An answer has at most `max_tokens`, or as many as the model has positions for after its prompt.
    """

    def __init__(
        self, model: LanguageModel, tokenizer: Tokenizer, prompts: Sequence[Prompt], max_tokens: int
    ) -> None:
        generation.check_generates(model)
        self._model, self._tokenizer = model, tokenizer
        self._rows: list[np.ndarray] = []
        # Only prompts with the same kind and limit share a batch, which so changes no answer.
        self._kinds: list[tuple[bool, int]] = []
        for prompt in prompts:
            try:
                self._rows.append(row := self._encode(prompt.given))
                count = generation.token_count(model, len(row), None, max_tokens)
            except ValueError as error:
                raise ValueError(f"{prompt.where}: {error}") from None
            self._kinds.append((isinstance(prompt.given, Conversation), count))

    def in_order(self, size: int, progress: Progress) -> Iterator[Answer]:
        """Yields each prompt's answer. They are generated `size` at a time."""
        size, done = min(size, len(self._rows)), 0
        for pool in itertools.batched(range(len(self._rows)), _POOL * size):
            found: dict[int, Answer] = {}
            ordered = sorted(pool, key=lambda n: (self._kinds[n], len(self._rows[n])))
            for (is_chat, count), alike in itertools.groupby(ordered, self._kinds.__getitem__):
                generate = generation.answer_ids if is_chat else generation.continue_ids
                options = Options(count, None, None, None, 0)
                for numbers in itertools.batched(alike, size):
                    # Repeats fill the last batch, which would otherwise compile again.
                    rows = [self._rows[n] for n in np.resize(numbers, size)]
                    answers = generate(self._model, rows, self._tokenizer, options)
                    found.update(zip(numbers, answers, strict=False))
                    progress(done := done + len(numbers), len(self._rows))
            yield from (found[number] for number in pool)

    def _encode(self, given: str | Conversation) -> np.ndarray:
        if isinstance(given, str):
            return generation.prompt_ids(self._model, given, self._tokenizer)
        if self._model.config.architecture != "decoder":
            raise ValueError("Only a decoder can chat. Give this model inputs as plain text.")
        if not given.messages:
            raise ValueError("It has no message for the model to answer. Add one, or remove it.")
        if (template := self._tokenizer.chat_template) is None:
            raise self._tokenizer.no_chat_template()
        return generation.prompt_ids(
            self._model, template.prompt(given.messages, given.tools), None
        )
