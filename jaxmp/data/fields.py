"""Finds the text, the input and the output, or the conversation among a record's fields."""

import functools
import itertools
import re
from collections.abc import Sequence
from typing import NamedTuple

from jaxmp.data import conversation
from jaxmp.data.conversation import Conversation, Message
from jaxmp.data.field_lookup import Fields, FieldSet, Values, fold, lacking_named, suggestion
from jaxmp.data.records import DEFAULT_FIELD, Reading, Record
from jaxmp.data.remarks import Remarks

type Content = list[str] | Conversation
"""A list is `[text]` or `[input, output]`."""

CONVERSATIONS = ("messages", "conversations", "conversation")
INPUTS = ("input", "prompt", "question", "query", "problem", "instruction")
OUTPUTS = ("output", "completion", "response", "solution", "answer", "target")
_SYSTEMS = ("system", "system_prompt")
_BESIDE_INPUT = ("instruction", "context")
_USUAL_PAIRS = (("input", "output"), ("instruction", "output"), ("prompt", "completion"))
_PAIRS = (
    *_USUAL_PAIRS,
    *itertools.product(INPUTS, OUTPUTS),
    *(("inputs", "targets"), ("source", "target")),
)
LABELS = ("label", "labels", "category", "class", "intent", "sentiment")
_NOTABLE = (  # A user would expect to hear that one of these was left out.
    *(DEFAULT_FIELD, *CONVERSATIONS, *_SYSTEMS, *INPUTS, *OUTPUTS),
    *("context", "history", "tools", *LABELS),
    *("functions", "choices", "options", "passage", "reasoning", "chosen", "rejected"),
)


class FieldReader(Fields):
    """Reads the first usual or named set of fields that a record has, in any letter case."""

    def __init__(self, reading: Reading, remarks: Remarks) -> None:
        sets = _field_sets(reading)
        super().__init__(sets, _NOTABLE, _record_starts(reading, sets))
        self._reading, self._remarks = reading, remarks
        self._look_up = functools.lru_cache(256)(self._find)  # Most records share their keys.

    def read(self, record: Record) -> Content:
        """Returns a record's content. An empty cell of messages gives an empty list."""
        found = self._look_up(record.keys)
        if not found.sets:
            raise self.lacking(record.keys, f"{record.where} has the fields")
        values = _Values(record, found.indices)
        if self._reading.as_released:
            *inputs, last = map(values.text, found.sets[0])
            return [_joined(inputs), last] if inputs else [last]
        # Parquet fills the columns that a row lacks with null, so a later set may be the one.
        names = next((x for x in found.sets if values.suit(x)), found.sets[0])
        content = self._pair(names, values) if len(names) == 2 else self._single(names[0], values)
        for name in [x for x in found.unremarked if values.is_left_out(x)]:
            found.unremarked.remove(name)
            fix = "--text-field, or --input-field and --output-field, choose what is read"
            if name in LABELS:
                fix = "To learn the labels, give --task classify"
            if name in LABELS[2:] and (len(names) == 2 or isinstance(content, Conversation)):
                continue  # Datasets of instructions often sort them by category.
            self._remarks.add(
                f'Left out the field "{name}", first in {{first}}. {fix}', record.where
            )
        if found.misspelling and len(names) == 2:
            self._remarks.add("Left out a field of {first}", f"{record.where}.{found.misspelling}")
        return content

    def lacking(self, keys: Sequence[str], subject: str) -> ValueError:
        reading, start = self._reading, f"{subject} {str(list(keys))[:200]}."
        named = {"input": reading.input_field, "output": reading.output_field}
        if reading.only_field:
            named = {"text": reading.text_field}
        if message := lacking_named(keys, named):
            return ValueError(f"{start} {message}")
        if reading.names_a_pair:
            side = "output" if reading.input_field else "input"
            return ValueError(f"{start} Name its {side} too, with --{side}-field.")
        if {"role", "content"} <= set(keys) or {"from", "value"} <= set(keys):
            return ValueError(f'{start} That is one message. Put each chat\'s in "messages".')
        if not set(LABELS).isdisjoint(map(fold, keys)):
            start += " To learn its labels, give --task classify."
        if "chosen" in keys:
            return ValueError(
                f"{start} To learn the preferred answers, give --output-field chosen, or "
                "--text-field chosen if that holds the prompt too."
            )
        missing = (set(names) - set(map(fold, keys)) for names in self.sets)
        wanted = [name for names in missing if len(names) == 1 for name in names]
        unknown = [key for key in keys if not self.may_read(key)]
        return ValueError(
            f"{start}{suggestion(unknown, wanted)} A record needs "
            '"text", or "messages", or a pair such as "input" and "output". --text-field names '
            "another text or list of messages, and --input-field and --output-field another pair."
        )

    def _find(self, keys: tuple[str, ...]) -> "_Found":
        indices = self.indices(keys, str.casefold if self._reading.as_released else fold)
        sets = [names for names in self.sets if all(name in indices for name in names)]
        unknown = [key for key in keys if not self.may_read(key)]
        missing = [name for name in ("instruction", "input") if name not in indices]
        hint = "" if self._reading.input_field else suggestion(unknown, missing, 0.8)
        return _Found(indices, sets, [name for name in _NOTABLE if name in indices], hint)

    def _single(self, name: str, values: "_Values") -> Content:
        is_named = name == self._reading.text_field
        if values.holds_messages(name) if is_named else name in CONVERSATIONS:
            is_empty = values.peek(name) == ""
            return [] if is_empty else _conversation(values.messages(name), values)
        return [values.text(name)]

    def _pair(self, names: FieldSet, values: "_Values") -> Content:
        are_lists = [values.holds_messages(name) for name in names]
        if values.record.has_cells and any(are_lists) and not all(are_lists):
            self._remarks.add(
                "Read a list of messages as text in {count} row(s), such as {first}",
                values.record.where,
            )
            # One cell of JSON beside plain text is what the model is asked about, or is to write.
            are_lists = [False, False]
        before, after = (
            values.messages(name) if is_list else [{"role": role, "content": values.text(name)}]
            for name, role, is_list in zip(names, ("user", "assistant"), are_lists, strict=True)
        )
        messages = _continued(before, after)
        is_alone = bool(self._reading.input_field)
        if not is_alone and (first := next((x for x in messages if x["role"] == "user"), None)):
            more = [values.unread_text(name) for name in _BESIDE_INPUT]
            first["content"] = _joined(
                [first["content"], *more]
                if names[0] == "instruction"
                else [*more, first["content"]]
            )
        if any(are_lists) or self._reading.pairs_as_conversations:
            return _conversation(messages, values, is_pair=True)
        given, wanted = (message["content"] for message in messages)
        return [given if is_alone else _joined([values.system(), given]), wanted]


class _Found(NamedTuple):
    """Holds what the records with the same keys have in common."""

    indices: dict[str, list[int]]
    sets: list[FieldSet]
    """These are the sets of fields that the keys have in full, in the order of preference."""
    unremarked: list[str]
    """These are the notable fields that no remark has yet said were left out."""
    misspelling: str


class _Values(Values):
    """Also reads the values that make a conversation."""

    def suit(self, names: FieldSet) -> bool:
        """Returns whether the values of a set of fields are there to be read."""
        if len(names) == 1 and names[0] in CONVERSATIONS:
            return conversation.may_be_messages(self.peek(names[0]))
        return all(self.peek(name) is not None for name in names)

    def unread_text(self, name: str) -> str:
        """Returns an optional field's text. Any other value stays unread, and gets a remark."""
        is_text = isinstance(self.peek(name), str)
        return self.text(name) if is_text and self.is_left_out(name) else ""

    def system(self) -> str:
        """Returns the system prompt that is a field of its own, or "" if there is none."""
        return _joined([self.unread_text(name) for name in _SYSTEMS])

    def holds_messages(self, name: str) -> bool:
        value = self.peek(name)
        if isinstance(value, str) and (self.record.has_cells or name in CONVERSATIONS):
            return conversation.spells_messages(value)
        return isinstance(value, list) and conversation.may_be_messages(value)

    def messages(self, name: str) -> list[Message]:
        return conversation.read_messages(*self.take(name))


def _continued(before: list[Message], after: list[Message]) -> list[Message]:
    """Joins a pair's sides. In preference data, the output often repeats the input first."""
    asked, whole = (
        [(x["role"], x["content"]) for x in side if x["role"] != "system"]
        for side in (before, after)
    )
    if not asked or whole[: len(asked)] != asked:
        return before + after
    has_system = after[0]["role"] == "system"
    return [x for x in before[:1] if x["role"] == "system" and not has_system] + after


def _conversation(
    messages: list[Message], values: _Values, *, is_pair: bool = False
) -> Conversation:
    """Returns the messages with the record's own `system` and `tools`."""
    where, system = values.record.where, values.system()
    if system and messages:
        if messages[0]["role"] != "system":
            messages.insert(0, {"role": "system", "content": system})
        elif messages[0]["content"] != system:
            raise ValueError(f'{where} has a "system" field and another system message. Keep one.')
    tools = None
    # Beside a pair, the name may mean anything.
    if values.peek("tools") and (not is_pair or conversation.may_be_messages(values.peek("tools"))):
        tools = conversation.read_list(*values.take("tools"))
    elif conversation.may_be_messages(values.peek("functions")):  # This is OpenAI's older name.
        functions = conversation.read_list(*values.take("functions"))
        tools = [{"type": "function", "function": function} for function in functions]
    return Conversation(messages, where, tools or None)


def _field_sets(reading: Reading) -> list[FieldSet]:
    """Returns the sets of fields that a record may have, in the order of preference."""
    if reading.only_field:
        return [(reading.only_field,)]
    if reading.as_released:
        return [(DEFAULT_FIELD,), ("instruction", "input", "output"), *_USUAL_PAIRS]
    if reading.names_a_pair:
        inputs = [reading.input_field] if reading.input_field else [*INPUTS, DEFAULT_FIELD]
        outputs = [reading.output_field] if reading.output_field else OUTPUTS
        return [(a, b) for a in inputs for b in outputs if fold(a) != fold(b)]
    text, chats = [(DEFAULT_FIELD,)], [(name,) for name in CONVERSATIONS]
    pairs = list(dict.fromkeys(_PAIRS))
    if not reading.pairs_as_conversations:  # Messages are of no use without a chat template.
        return [*text, *pairs, *chats]
    return [*text, *chats, *pairs] if reading.text_field else [*chats, *text, *pairs]


def _record_starts(reading: Reading, sets: Sequence[FieldSet]) -> re.Pattern[str]:
    """Returns a pattern for a set's first field in JSON, with the start of its value."""
    names = "|".join({re.escape(x[0]) for x in (*sets, *_USUAL_PAIRS)})
    if reading.as_released:
        return re.compile(rf'"({names})"\s*:\s*"', re.IGNORECASE)
    return re.compile(rf'"({names}|{"|".join(CONVERSATIONS)})"\s*:\s*("|\[\s*\{{)', re.IGNORECASE)


def _joined(parts: Sequence[str]) -> str:
    return "\n\n".join(filter(None, parts))
