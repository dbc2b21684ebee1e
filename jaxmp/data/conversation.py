"""Defines a conversation, as the record readers give it to a chat template."""

from typing import Any, NamedTuple

type Message = dict[str, Any]
"""It has a "role", such as "user" or "assistant", a "content", and perhaps "tool_calls"."""


class Conversation(NamedTuple):
    """Holds one record's messages, and the `tools` that it offers the model."""

    messages: list[Message]
    where: str
    """This names the record's file and row, for errors."""
    tools: list[Any] | None = None
