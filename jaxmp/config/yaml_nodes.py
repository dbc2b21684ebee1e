"""Reads a YAML file as nodes of text, within limits. Nothing is constructed, so nothing can run."""

import collections
import re
from pathlib import Path
from typing import Any

import yaml

from jaxmp.data.text import read_text, without_line_marks
from jaxmp.utils.json_text import DEEPEST

LONGEST_FILE, MOST_VALUES, MOST_ALIASES = 2**20, 20_000, 100

_LOOK_ALIKES = {"\xa0": "a no-break space", "\uff1a": "a full-width colon"}
_LINE_END = re.compile("[\n\x85\u2028\u2029]")  # As YAML counts lines.
_NO_SPACE = re.compile(r"\s*(\w[\w.-]*):\S")
# Indentation before content, a tab that a backslash escapes, or any other tab.
_TABS = re.compile(r"(^[ \t]++(?=[^#\n])|\\\t)|\t", re.MULTILINE)
_TYPE_TAGS = {f"tag:yaml.org,2002:{kind.__name__}": kind for kind in (int, float, bool, str)}


class NodeError(Exception):
    def __init__(self, place: yaml.Node | yaml.Event, message: str) -> None:
        super().__init__(message)
        self.line = place.start_mark.line + 1 if place.start_mark else 1


def read_nodes(path: Path) -> yaml.Node | None:
    """An alias is its anchor's node, not a copy. Raises NodeError for what is valid but refused."""
    text = "".join(without_line_marks([read_text(path, LONGEST_FILE)]))
    try:
        loader = _Loader(text)
        return loader.get_single_node()
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        cause = f"it holds the control character U+{error.character:04X}. Remove that"
    except yaml.MarkedYAMLError as error:
        mark, begun = error.problem_mark, error.context_mark
        line, cause = mark.line + 1 if mark else 1, str(error.problem)
        if error.context and begun:
            cause = f"{error.context} from line {begun.line + 1}, {cause}"
        cause += _advice(cause, text)
        lines = _LINE_END.split(text)
        for number in loader.last_word_lines:  # YAML stumbles only on what follows `steps:100`.
            if number < line and (advice := missing_space(lines[number])):
                line, cause = number + 1, advice
                break
    except (ValueError, OverflowError) as error:  # From an escape beyond Unicode.
        raise ValueError(f"{path} is not valid YAML: {error}. Check its backslashes.") from None
    raise ValueError(f"{path}, line {line} is not valid YAML: {cause}.")


def _advice(cause: str, text: str) -> str:
    if "'\\t'" in cause:
        return ". Use spaces, not tabs"
    if "escape" in cause:
        return ". Put text that has backslashes in single quotes"
    for character, name in _LOOK_ALIKES.items():
        if character in text:
            line = text.count("\n", 0, text.index(character)) + 1
            return f". Line {line} has {name}, which YAML takes for a letter"
    return ""


def missing_space(text: str) -> str | None:
    """Advice, if `text` starts as `steps:100` does, which to YAML is one word."""
    if not (match := _NO_SPACE.match(text)):
        return None
    return f"put a space after the colon of `{match[1][:60]}:`"


def tagged_type(node: yaml.Node) -> type | None:
    return _TYPE_TAGS.get(node.tag)


class _Loader(yaml.BaseLoader):
    _depth = _values = _aliases = 0

    def __init__(self, text: str) -> None:
        # YAML allows tabs between words, and PyYAML does not. So it scans spaces in their place.
        super().__init__(_TABS.sub(lambda match: match[1] or " ", text))
        self._typed = text
        self.last_word_lines = collections.deque[int](maxlen=2)

    def prefix(self, length: int = 1) -> str:
        """The scanner takes each value's text from here, so a value keeps its tabs."""
        return self._typed[self.index : self.index + length]

    def scan_plain(self) -> Any:
        self.last_word_lines.append(self.line)
        return super().scan_plain()

    def resolve(self, kind: Any, value: Any, implicit: Any) -> str:
        return ""  # Leaves a tag only where one was typed.

    def compose_node(self, parent: yaml.Node | None, index: Any) -> yaml.Node:
        event = self.peek_event()
        self._depth += 1
        self._values += 1
        self._aliases += isinstance(event, yaml.AliasEvent)
        for count, limit, unit in (
            (self._depth, DEEPEST, "levels of nesting"),
            (self._values, MOST_VALUES, "names and values"),
            (self._aliases, MOST_ALIASES, "aliases"),
        ):
            if count > limit:
                raise NodeError(event, f"a config file may have at most {limit:,} {unit}.")
        tag = getattr(event, "tag", None)
        if tag and not (tag in _TYPE_TAGS and isinstance(event, yaml.ScalarEvent)):
            shown = tag.replace("tag:yaml.org,2002:", "!!")
            raise NodeError(event, f"the tag {shown} is not allowed. Write a plain value.")
        node = super().compose_node(parent, index)
        assert node is not None
        if node.end_mark is None:
            raise NodeError(event, f"the alias *{event.anchor} lies within itself. Remove it.")
        self._depth -= 1
        return node
