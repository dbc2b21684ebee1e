"""Finds the parts of a conversation that a chat template leaves out or garbles without an error.

A template may trim or quote what it writes, so a search of its text proves nothing. A part is left
out if the text stays the same when that part is changed.
"""

import contextlib
import json
from collections.abc import Callable, Iterator
from typing import Any

from jaxmp.data.conversation import Message

_CHANGE = "jaxmp"
_END_OF_REASONING = "</think>"
_OTHER = "Give --chat-template one that writes them"

_TOOLS = f"the tools that are offered. {_OTHER}"
_SYSTEM = f"the system messages. {_OTHER}, or put them in the user's first turn"
_RESULTS = f"the tools' results. {_OTHER}"
_CALLS = f"the tool calls, so the model learns those turns without them. {_OTHER}"
_REASONING = "all reasoning, so the model learns none. Give --chat-template one that writes it"
_QUOTED = (
    "In {count} conversation(s), such as {first}, a tool call's arguments are a string of JSON, "
    "which the chat template quotes again. The model learns those quotes. Make them an object"
)


def remarks_on(
    messages: list[Message],
    tools: list[Any] | None,
    text: str,
    render: Callable[[list[Message], list[Any] | None], str],
) -> Iterator[str]:
    """Yields sentences for `Remarks`. `text` is what `render` makes of the messages and tools."""
    changed = {
        # Most conversations have a system message, and are spared a second rendering.
        _SYSTEM: [x if _is_in(x, text) else _changed(x, "system", "developer") for x in messages],
        _RESULTS: [_changed(x, "tool", "function", "ipython") for x in messages],
        _CALLS: [x | {"tool_calls": _other_calls(x)} if _calls(x) else x for x in messages],
        _REASONING: list(map(_with_other_reasoning, messages)),
    }
    trials = [(part, others, tools) for part, others in changed.items() if others != messages]
    if tools:
        trials.append((_TOOLS, messages, None))
    for part, others, offered in trials:
        with contextlib.suppress(ValueError):  # A template that refuses the change has read it.
            if render(others, offered) == text:
                yield "In {count} conversation(s), such as {first}, the chat template drops " + part
    arguments = (_function(call).get("arguments") for x in messages for call in _calls(x))
    if any(_is_quoted_again(x, text) for x in arguments):
        yield _QUOTED


def _is_in(message: Message, text: str) -> bool:
    return str(message.get("content", "")).strip() in text


def _changed(message: Message, *roles: str) -> Message:
    if message.get("role") not in roles:
        return message
    return message | {"content": f"{message.get('content', '')}{_CHANGE}"}


def _calls(message: Message) -> list[Any]:
    return message.get("tool_calls") or []


def _function(call: Any) -> dict[str, Any]:
    found = call.get("function", call) if isinstance(call, dict) else None
    return found if isinstance(found, dict) else {}


def _other_calls(message: Message) -> list[Any]:
    renamed = (_function(call) | {"name": _CHANGE} for call in _calls(message))
    return [function | {"type": "function", "function": function} for function in renamed]


def _with_other_reasoning(message: Message) -> Message:
    if message.get("role") != "assistant":
        return message
    if message.get("reasoning_content"):
        return message | dict.fromkeys(("reasoning_content", "thinking", "reasoning"), _CHANGE)
    reasoning, end, answer = str(message.get("content", "")).partition(_END_OF_REASONING)
    if end and reasoning.strip().removeprefix("<think>"):
        return message | {"content": reasoning + _CHANGE + end + answer}
    return message


def _is_quoted_again(arguments: Any, text: str) -> bool:
    is_object = isinstance(arguments, str) and arguments.lstrip().startswith("{")
    return is_object and json.dumps(arguments, ensure_ascii=False) in text
