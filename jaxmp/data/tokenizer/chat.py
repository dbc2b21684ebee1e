"""Turns conversations into ids with a model's chat template, and says which ids are trained."""

import bisect
import datetime
import functools
import json
import operator
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxmp.data.conversation import Conversation, Message
from jaxmp.data.remarks import Remarks
from jaxmp.data.tokenizer import omissions
from jaxmp.data.tokenizer.turns import Render, TurnFormat
from jaxmp.utils import extras

if TYPE_CHECKING:
    from jaxmp.data.tokenizer.base import Tokenizer
    from jaxmp.data.tokenizer.sandbox import Rendered, Span, Template

_DEFAULT, _FOR_TOOLS = "default", "tool_use"
_REASONING = ("reasoning_content", "thinking", "reasoning")
_ANY_DAY = datetime.date(2025, 1, 1)
_LONGEST_CAUSE = 300
_OTHER = "name another template with --chat-template"


class ChatTemplate:
    """Gives the ids that transformers' `apply_chat_template` gives.

    A template is compiled at its first use, so a broken one does not hinder training on text.

    Attributes:
        name: This says where the template is from, for messages.
        source: This is its text, or JSON if it has several by name.
    """

    def __init__(self, setting: Any, name: str, tokenizer: "Tokenizer") -> None:
        """`setting` is the "chat_template" of tokenizer_config.json."""
        self.name, self._setting, self._tokenizer = name, setting, tokenizer
        self.source: str = setting if isinstance(setting, str) else json.dumps(setting)
        self._compiled: dict[str, Template] = {}
        self._formats: dict[str, TurnFormat] = {}

    @property
    def end_tokens(self) -> tuple[int, ...]:
        """Returns the ids that end an assistant's turn. There is none if `end_text` does that."""
        found = (self._tokenizer.added_tokens.get(x.marker) for x in self._format(None).endings)
        return tuple(dict.fromkeys(x for x in found if x is not None))

    @property
    def end_text(self) -> str | None:
        """Returns the text that ends an assistant's turn, if the tokenizer has no token for it."""
        return None if self.end_tokens else self._format(None).endings[0].marker or None

    def encode(
        self,
        conversations: Sequence[Conversation],
        today: datetime.date,
        remarks: Remarks | None = None,
    ) -> list[tuple[np.ndarray, np.ndarray]]:
        """Returns each conversation's ids, and booleans that are true at its trained tokens.

        `today` is the date that the template sees. A token that is partly in a turn is trained.
        `remarks` is told what the template leaves out.
        """

        def text_of(messages: list[Message], tools: list[Any] | None) -> str:
            return self._renderer(tools, today)(messages, False).text

        texts, spans = [], []
        for conversation in conversations:
            messages = list(map(_as_given_to_templates, conversation.messages))
            try:
                render = self._renderer(conversation.tools, today)
                turns = self._format(conversation.tools)
            except ValueError as error:
                raise ValueError(f"{conversation.where} cannot be rendered. {error}") from None
            try:
                rendered = render(messages, False)
                spans.append(turns.trained_spans(render, messages, rendered))
            except ValueError as error:
                raise ValueError(
                    f"The chat template of {self.name} fails on {conversation.where}: {error}. "
                    f"Fix that record, or {_OTHER}."
                ) from None
            texts.append(rendered.text)
            if remarks is not None:
                for remark in omissions.remarks_on(
                    messages, conversation.tools, rendered.text, text_of
                ):
                    remarks.add(remark, conversation.where)
        encoded = self._tokenizer.encode_with_offsets(texts)
        return [(x[0], self._trained(*x, parts)) for x, parts in zip(encoded, spans, strict=True)]

    def prompt(self, messages: Sequence[Message], tools: list[Any] | None = None) -> list[int]:
        """Returns the ids of a conversation, up to where the assistant's next answer begins."""
        if not messages or not all(isinstance(x, Mapping) and "role" in x for x in messages):
            raise ValueError(
                'A conversation is a list of messages, each a dict with a "role" and a "content". '
                "If one prompt is a conversation, all must be."
            )
        render, turns = self._renderer(tools, datetime.date.today()), self._format(tools)
        try:
            # A template may call the methods of what it is given, so it gets only plain data.
            plain = json.loads(json.dumps(list(map(dict, messages))))
            text = render(list(map(_as_given_to_templates, plain)), True).text
        except (TypeError, ValueError) as error:
            raise ValueError(
                f"The chat template of {self.name} fails on these messages: {error}. Change them, "
                f"or {_OTHER}."
            ) from None
        return self._tokenizer.encode(text + turns.missing_prompt)

    def answer(self, written: str) -> str:
        """Returns a message's content, from what the model wrote before any of `end_tokens`."""
        turns = self._format(None)
        if self.end_text:
            written = written.partition(self.end_text)[0]
        ending = turns.endings[0]
        return written.removeprefix(turns.gap).removesuffix(
            ending.trained.removesuffix(ending.marker)
        )

    def _trained(
        self, ids: np.ndarray, offsets: Sequence["Span"], spans: list["Span"]
    ) -> np.ndarray:
        trained = np.zeros(len(ids), bool)
        for start, end in spans:
            first = bisect.bisect_right(offsets, start, key=operator.itemgetter(1))
            last = bisect.bisect_left(offsets, end, key=operator.itemgetter(0))
            # A header's special token may swallow the blanks with which an answer begins.
            if first < last - 1 and offsets[first][0] < start and ids[first] in self._special_ids:
                first += 1
            trained[first:last] = True
        return trained

    @functools.cached_property
    def _special_ids(self) -> set[int]:
        return self._tokenizer.special_ids

    @functools.cached_property
    def _named_tokens(self) -> dict[str, str]:
        return self._tokenizer.named_tokens()

    @functools.cached_property
    def _sources(self) -> dict[str, str]:
        return templates_by_name(self._setting, self.name)

    def _chosen(self, tools: list[Any] | None) -> str:
        """Returns the source of the template that transformers would choose."""
        key = _FOR_TOOLS if tools is not None and _FOR_TOOLS in self._sources else _DEFAULT
        if key not in self._sources:
            raise ValueError(
                f"{self.name} has the chat templates {', '.join(self._sources)}, and no default. "
                "Name one with --chat-template."
            )
        return self._sources[key]

    def _compile(self, source: str) -> "Template":
        if source not in self._compiled:
            extras.require("jinja2")
            from jaxmp.data.tokenizer.sandbox import Template  # It needs Jinja, which is an extra.

            try:
                self._compiled[source] = Template(source)
            except Exception as error:  # Python's compiler, too, refuses some templates.
                line = f" in line {error.lineno}" if hasattr(error, "lineno") else ""
                raise ValueError(
                    f"The chat template of {self.name} is not valid Jinja{line}: {_cause(error)}. "
                    f"Fix it, or {_OTHER}."
                ) from None
        return self._compiled[source]

    def _renderer(self, tools: list[Any] | None, today: datetime.date) -> Render:
        template = self._compile(self._chosen(tools))
        variables = self._named_tokens | {"tools": tools, "documents": None}

        def render(messages: list[Message], prompts: bool) -> "Rendered":
            try:
                given = variables | {"add_generation_prompt": prompts}
                return template.render(messages, today, given)
            except Exception as error:  # Somebody else's code may raise anything.
                raise ValueError(_cause(error)) from None

        return render

    def _format(self, tools: list[Any] | None) -> TurnFormat:
        if (source := self._chosen(tools)) not in self._formats:
            is_for_tools = source != self._sources.get(_DEFAULT)
            render = self._renderer(tools if is_for_tools else None, _ANY_DAY)
            added = self._tokenizer.added_tokens
            special = {token for token, number in added.items() if number in self._special_ids}
            try:
                has_prompt = "add_generation_prompt" in source
                self._formats[source] = TurnFormat(render, (special, added), has_prompt)
            except ValueError as error:
                raise ValueError(
                    f"The chat template of {self.name} fails on a plain conversation, so the "
                    f"assistant's turns cannot be found: {error}. Fix it, or {_OTHER}."
                ) from None
        return self._formats[source]


def templates_by_name(setting: Any, owner: str) -> dict[str, str]:
    """Returns the templates in a "chat_template" setting: a text, or a list of named ones."""
    found = {_DEFAULT: setting} if isinstance(setting, str) else setting
    if isinstance(setting, list) and all(isinstance(x, dict) for x in setting):
        found = {str(x.get("name")): x.get("template") for x in setting}
    if not isinstance(found, dict) or not all(isinstance(x, str) for x in found.values()):
        raise ValueError(
            f'The chat_template of {owner} must be a text, or a list of objects with a "name" and '
            f'a "template". Fix tokenizer_config.json, or {_OTHER}.'
        )
    return found


def _as_given_to_templates(message: Message) -> Message:
    """Returns a copy without nulls, and with any reasoning under both of its usual names."""
    given = {key: value for key, value in message.items() if value is not None}
    for name in _REASONING:
        if name in given:
            return {"thinking": given[name], **given, "reasoning_content": given[name]}
    return given


def _cause(error: Exception) -> str:
    return (str(error) or type(error).__name__)[:_LONGEST_CAUSE].rstrip(".")
