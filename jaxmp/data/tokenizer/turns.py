"""Finds the assistant's turns in a rendered conversation.

A template writes a header, a message's text, an end token, and often a line feed. The model is to
learn the middle two. Rendering tells which text each message produced, so nothing is searched for
by its content, which a template may trim and a user may have repeated. A made-up conversation,
rendered once, shows the header and the ending that are to be cut from that text.
"""

import contextlib
import os
import re
from collections.abc import Callable, Collection, Sequence
from typing import TYPE_CHECKING, NamedTuple

from jaxmp.data.conversation import Message

if TYPE_CHECKING:
    from jaxmp.data.tokenizer.sandbox import Rendered, Span

type Render = Callable[[list[Message], bool], Rendered]
"""It renders messages, with or without the generation prompt, or raises a ValueError."""

_WORD = re.compile(r"<[^<>]*>|\w+|.", re.DOTALL)


class Ending(NamedTuple):
    """Holds what follows an answer: "<|im_end|>" and "\\n" in ChatML, " </s>" and "" in Llama 2."""

    trained: str
    rest: str
    marker: str
    """With this end of `trained`, generation stops. It is a token, if the tokenizer has one."""


class TurnFormat:
    """Describes how one template frames an answer.

    Attributes:
        header: This comes before an answer, and the model is given it.
        endings: The first follows the last answer, and any other an earlier one.
        gap: These blanks, which the model writes, stand between the header and an answer.
        missing_prompt: This is the header, if the template does not write it to prompt an answer.
    """

    def __init__(self, render: Render, tokens: Sequence[Collection[str]], has_prompt: bool) -> None:
        """Renders a made-up conversation. `tokens` has the sets in which to seek an end token."""
        roles = ("system", "user", "assistant", "user", "assistant")
        messages = [{"role": role, "content": f"Jaxmp{n}text"} for n, role in enumerate(roles)]
        try:
            render(messages[1:], False)
            del messages[0]
        except ValueError:  # It may insist on a system message.
            render(messages, False)
        self.endings: list[Ending] = []
        index = len(messages) - 3  # The first answer is seen with later turns, and then without.
        for shown in (messages, messages[: index + 1]):
            rendered, answer = render(shown, False), shown[index]["content"]
            start, end = _text_of(render, shown, rendered, index)
            before, found, after = rendered.text[start:end].rpartition(answer)
            if not found:
                raise ValueError("it does not write the assistant's text")
            ending = _ending(after, rendered.text[end:], tokens)
            self.endings = list(dict.fromkeys((ending, *self.endings)))
        # A mark inside a macro has no position, since the macro's text is written afterwards.
        self._is_marked = any(first < last for first, last in rendered.marked)
        # The last rendering has one answer. Its header ends where the generation prompt does.
        self.header = _shared_words(render(messages[:index], True).text[start:], before)
        self.missing_prompt = ""
        if not self.header and not has_prompt:
            self.header = self.missing_prompt = before.rstrip(" ")
        gap = before.removeprefix(self.header)
        self.gap = gap if gap.isspace() else ""

    def trained_spans(
        self, render: Render, messages: list[Message], rendered: "Rendered"
    ) -> list["Span"]:
        """Returns the parts of the text that the assistant's messages of any weight but 0 wrote."""
        spans = []
        for index, message in enumerate(messages):
            if message.get("role") != "assistant" or message.get("weight") == 0:
                continue
            first, last = _text_of(render, messages, rendered, index)
            if first >= last and (self.header or message.get("content")):
                raise ValueError(f"the text of message {index + 1}, the assistant's, is not found")
            start = first + len(self.header)
            if not rendered.text.startswith(self.header, first):
                start = self._unusual_start(render, messages[:index], rendered.text, (first, last))
            closing, end = self._end(rendered.text, start, last)
            if not self._is_marked:
                spans.append((start, end))
            elif marks := [(a, b) for a, b in rendered.marked if a <= end and b >= start]:
                spans += [*((max(a, start), min(b, end)) for a, b in marks), (closing, end)]
        return [(start, end) for start, end in spans if start < end]

    def _unusual_start(
        self, render: Render, earlier: list[Message], text: str, span: "Span"
    ) -> int:
        """Returns where an answer starts whose header has, say, the turn's number or a BOS."""
        first, last = span
        with contextlib.suppress(ValueError):
            prompt = render(earlier, True).text
            if first < len(prompt) <= last and text.startswith(prompt):
                return len(prompt)
        if (found := text.find(self.header, first, last)) >= 0:
            return found + len(self.header)
        return first + len(_shared_words(self.header, text[first:last]))

    def _end(self, text: str, start: int, last: int) -> "Span":
        """Returns where the ending is of the turn whose message wrote the text up to `last`."""
        for trained, rest, _ in self.endings:
            if trained and text.endswith(trained + rest, start, last):
                return last - len(trained + rest), last - len(rest)
        for trained, *_ in self.endings:
            if trained and text.startswith(trained, last):  # It is written after the loop.
                return last, last + len(trained)
        # A tool call may end with a token of its own.
        end = start + len(text[start:last].rstrip())
        return end, end


def _text_of(render: Render, messages: list[Message], whole: "Rendered", index: int) -> "Span":
    """Returns the part of the text that one message wrote, which is empty if it is not found."""
    if index in whole.by_message:
        return whole.by_message[index]
    # The template collects its text in a variable or a macro, or does not loop over the messages.
    # Then only the conversation's beginnings tell, at the cost of rendering it for every turn.
    start, end = (
        len(os.path.commonprefix([render(messages[:n], False).text, whole.text])) if n else 0  # noqa: RUF071
        for n in (index, index + 1)
    )
    return start, max(start, end)


def _ending(after: str, beyond: str, tokens: Sequence[Collection[str]]) -> Ending:
    """Splits the text that a message wrote `after` its answer, just behind the first end token."""
    for kind in tokens:
        if found := [x for x in kind if x.strip() and x in after]:
            before, token, rest = after.partition(
                min(found, key=lambda x: (after.find(x), -len(x)))
            )
            return Ending(before + token, rest, token)
    if not after.strip() and beyond.strip() in tokens[0]:
        return Ending(after + beyond.rstrip(), "", beyond.strip())
    trained = after.rstrip() or after
    return Ending(trained, after[len(trained) :], trained.strip() or trained)


def _shared_words(one: str, other: str) -> str:
    """Returns the start that both texts share, in whole words and tags."""
    end = 0
    for word in _WORD.finditer(one):
        if not other.startswith(word[0], end):
            break
        end = word.end()
    return one[:end]
