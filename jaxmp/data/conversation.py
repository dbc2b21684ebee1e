"""Defines a conversation, as a chat template takes it, and checks the messages of a record."""

import re
from typing import Any, NamedTuple

from jaxmp.data.records import as_text, decode_json, describe, given_twice, is_null

type Message = dict[str, Any]
"""It has a "role", such as "user" or "assistant", a "content", and perhaps "tool_calls"."""

_ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool")},
    **{role: role for role in ("function", "ipython")},  # OpenAI's and Llama's names for a tool.
    "human": "user",
    **dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "model", "bot", "ai"), "assistant"),
    **dict.fromkeys(("observation", "function_response"), "tool"),
    "function_call": "assistant",
}
_KEYS = {"role": "role", "from": "role", "content": "content", "value": "content"}
# Other trainers keep a turn out of the loss with one of these keys and values.
_UNTRAINED = {"train": False, "training": False, "loss": False, "masked": True}
_LIST_START = re.compile(r"\s*\[\s*[{\]]")
# pandas writes a list with single quotes. That is no JSON, but must not pass for text either.
_SPELT_KEYS = [re.compile(rf"""["']({x})["']\s*:""") for x in ("role|from", "content|value")]


class Conversation(NamedTuple):
    """Holds one record's messages, and the `tools` that it offers the model."""

    messages: list[Message]
    where: str
    """This names the record's file and row, for errors."""
    tools: list[Any] | None = None


def may_be_messages(value: Any) -> bool:
    """Returns whether a value starts as a list of objects does, decoded or as a string."""
    if isinstance(value, list):
        return not value or isinstance(value[0], tuple)
    return isinstance(value, str) and bool(_LIST_START.match(value))


def spells_messages(cell: str) -> bool:
    """Returns whether a cell that may be any text starts as a list of messages does."""
    return may_be_messages(cell) and all(key.search(cell) for key in _SPELT_KEYS)


def read_messages(value: Any, name: str, where: str) -> list[Message]:
    """Returns the messages in the field `name`, each with a usual "role" and a string "content".

    Their other keys are kept for the template, unless they are null.
    """
    messages = read_list(value, name, where)
    return [_message(x, f'{where}, message {n} of "{name}"') for n, x in enumerate(messages, 1)]


def read_list(value: Any, name: str, where: str) -> list[Any]:
    """Returns a field's list with dicts for its objects. A string must hold the list as JSON."""
    if isinstance(value, str) and value.lstrip().startswith("["):
        value = decode_json(value, f'{where}: "{name}"', "Write the list with `json.dumps`.")
    if not isinstance(value, list):
        raise ValueError(f'{where}: "{name}" is {describe(value)}. Make it a list of objects.')
    return _with_dicts(value, name, where)


def _with_dicts(value: Any, name: str, where: str) -> Any:
    if isinstance(value, list):
        return [_with_dicts(item, name, where) for item in value]
    if not isinstance(value, tuple):
        return as_text(value, name, where) if isinstance(value, str) else value
    found: dict[str, Any] = {}
    for key, item in value:
        item = _with_dicts(item, as_text(key, name, where), where)
        if key in found and found[key] != item:
            raise given_twice(key, where)
        found[key] = item
    return found


def _message(given: Any, where: str) -> Message:
    if not isinstance(given, dict):
        raise ValueError(
            f'{where} is {describe(given)}. Make it an object with a "role" and a "content".'
        )
    message: Message = {}
    for spelling, value in given.items():
        if not is_null(value):
            key: str = _KEYS.get(spelling.strip().casefold()) or spelling
            if message.setdefault(key, value) != value:
                raise given_twice(key, where)
    if calls := message.pop("tool_calls", None):
        message["tool_calls"] = read_list(calls, "tool_calls", where)
    if calls or message.get("function_call"):
        message.setdefault("content", "")
    for key, other in (("role", "from"), ("content", "value")):
        if key not in message:
            raise ValueError(
                f'{where} has no "{key}" or "{other}", or a null one. Its keys are '
                f"{str(list(given))[:200]}."
            )
    role = as_text(message["role"], "role", where).strip().casefold()
    if role not in _ROLES:
        raise ValueError(
            f"{where} has the role {message['role'][:40]!r}. Make it system, user, assistant or "
            "tool, so that it is clear which turns to learn."
        )
    message |= {"role": _ROLES[role], "content": _content(message["content"], where)}
    if role == "function_call":  # ShareGPT's way to call a tool has the call as its text.
        message |= {"content": "", "tool_calls": _calls_in(message["content"], where)}
    elif call := message.get("function_call"):  # OpenAI's older way, which few templates know.
        message.setdefault("tool_calls", [{"type": "function", "function": call}])
    if any(key in message and message[key] == value for key, value in _UNTRAINED.items()):
        message["weight"] = 0
    if (weight := message.get("weight", 1)) not in (0, 1):
        raise ValueError(
            f'{where}: "weight" is {describe(weight)}. Make it 1, or 0 to keep the turn out of '
            "the loss."
        )
    return message


def _content(content: Any, where: str) -> str:
    if not isinstance(content, list):
        return as_text(content, "content", where)
    texts = []
    for part in content:
        if isinstance(part, dict):
            if (kind := part.get("type", "text")) not in ("text", "input_text", "output_text"):
                raise ValueError(
                    f"{where} has a part of the type {str(kind)[:40]!r}, but jaxmp trains on text "
                    "alone. Remove that part, or the record."
                )
            part = part.get("text", part.get("content"))
        texts.append(as_text(part, "text", where))
    return "".join(texts)


def _calls_in(text: str, where: str) -> list[Any]:
    found = decode_json(text, where, 'A function_call is an object with "name" and "arguments".')
    calls = _with_dicts(found if isinstance(found, list) else [found], "value", where)
    return [{"type": "function", "function": call} for call in calls]
