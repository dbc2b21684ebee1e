"""Reads records as prompts for generation, each with the answer that it holds, if any."""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from jaxmp.data.conversation import Conversation
from jaxmp.data.field_lookup import Fields, fold, lacking_named
from jaxmp.data.fields import CONVERSATIONS, INPUTS, FieldReader
from jaxmp.data.record_files import each_record
from jaxmp.data.records import DEFAULT_FIELD, Reading, Record, is_null
from jaxmp.data.remarks import Remarks
from jaxmp.data.sources import Sources


class Prompt(NamedTuple):
    """Holds a text, or a conversation up to the assistant's last turn, and that turn or output."""

    given: str | Conversation
    answer: str | None
    where: str

    @property
    def can_be_matched(self) -> bool:
        """Returns whether it has an answer, and is not empty or only that answer."""
        given = self.given
        is_asked = given.messages if isinstance(given, Conversation) else given or self.answer
        return self.answer is not None and bool(is_asked)


def read_prompts(sources: Sources, reading: Reading, remarks: Remarks) -> Iterator[Prompt]:
    """Yields a prompt for each record, or for each line of a plain text file."""
    fields = _PromptFields(reading, remarks)
    return map(fields.read, each_record(sources, fields, remarks, lambda _: None, lines=True))


class _PromptFields(Fields):
    """Reads records as training does, but lets them lack their output."""

    reports_empty_rows = True

    def __init__(self, reading: Reading, remarks: Remarks) -> None:
        self._reading, self._whole = reading, FieldReader(reading, remarks)
        named = reading.input_field or reading.only_field
        names = [named] if named else [DEFAULT_FIELD, *CONVERSATIONS, *INPUTS, "inputs", "source"]
        starts = re.compile(rf'"({"|".join(map(re.escape, names))})"\s*:\s*["\[]', re.IGNORECASE)
        super().__init__([*self._whole.sets, *((name,) for name in names)], (), starts)

    def may_read(self, key: str) -> bool:
        return super().may_read(key) or self._whole.may_read(key)

    def lacking(self, keys: Sequence[str], subject: str) -> ValueError:
        named = {"input": self._reading.input_field, "text": self._reading.only_field}
        usual = 'A record needs "input", "text" or "messages". --input-field names another input.'
        return ValueError(
            f"{subject} {str(list(keys))[:200]}. {lacking_named(keys, named) or usual}"
        )

    def read(self, record: Record) -> Prompt:
        filled = {k: x for k, x in zip(record.keys, record.values, strict=True) if not is_null(x)}
        if not (has_all := bool(self._whole.set_among(list(filled)))):
            if not (names := self.set_among(list(filled))):
                raise self.lacking(list(filled), f"{record.where} has the fields")
            # An empty output makes a pair of it, with any instruction or system prompt.
            outputs = (x[1] for x in self._whole.sets if len(x) == 2 and x[0] == names[0])
            if (output := next(outputs, None)) is None:
                raise self._whole.lacking(record.keys, f"{record.where} has the fields")
            filled = {k: x for k, x in filled.items() if fold(k) != fold(output)} | {output: ""}
            record = record._replace(keys=tuple(filled), values=tuple(filled.values()))
        content = self._whole.read(record)
        if isinstance(content, Conversation):
            prompt = _before_last_answer(content)
        elif len(content) == 2:
            prompt = Prompt(content[0], content[1], record.where)
        elif self._reading.pairs_as_conversations:
            messages = [{"role": "user", "content": text} for text in content]
            prompt = Prompt(Conversation(messages, record.where), None, record.where)
        else:
            prompt = Prompt("".join(content), None, record.where)
        return prompt if has_all else prompt._replace(answer=None)


def _before_last_answer(conversation: Conversation) -> Prompt:
    *earlier, last = conversation.messages or [{"role": "user"}]
    if last["role"] != "assistant":
        return Prompt(conversation, None, conversation.where)
    answer = None if "tool_calls" in last else last["content"]
    return Prompt(conversation._replace(messages=earlier), answer, conversation.where)
