"""Parses a YAML file into PyYAML's nodes, which keep each value's text and line.

No Python object is constructed, so a file cannot run code. An alias refers to its anchor's node and
is never expanded, and the file's size and depth are limited.
"""

import collections
import re
from pathlib import Path
from typing import Any

import yaml

from jaxmp.data.text import read_text, without_line_marks
from jaxmp.utils.json_text import DEEPEST

LONGEST_FILE, MOST_VALUES, MOST_ALIASES = 2**20, 20_000, 100

_LOOK_ALIKES = {"\xa0": "a no-break space", "\uff1a": "a full-width colon"}
_LINE_END = re.compile("[\n\x85\u2028\u2029]")  # YAML counts all of these as line ends.
_NO_SPACE = re.compile(r"\s*(\w[\w.-]*):\S")
# Group 1 holds the tabs that must stay: those in indentation, and those after a backslash.
_TABS = re.compile(r"(^[ \t]++(?=[^#\n])|\\\t)|\t", re.MULTILINE)
TYPE_TAGS = {f"tag:yaml.org,2002:{kind.__name__}": kind for kind in (int, float, bool, str)}


class NodeError(ValueError):
    """The file is valid YAML, but what it holds at `where` is refused."""

    def __init__(self, where: Any, message: str) -> None:
        super().__init__(f"{where.start_mark.name}, line {where.start_mark.line + 1}: {message}")


def read_nodes(path: Path) -> yaml.Node:
    """Returns the root node, which is an empty scalar if the file has no content."""
    text = "".join(without_line_marks([read_text(path, LONGEST_FILE)]))
    try:
        loader = _Loader(text, path)
        return loader.get_single_node() or yaml.ScalarNode("", "")
    except NodeError:
        raise
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        cause = f"it holds the control character U+{error.character:04X}. Remove that"
    except yaml.MarkedYAMLError as error:
        mark, begun = error.problem_mark, error.context_mark
        line, cause = mark.line + 1 if mark else 1, str(error.problem)
        if error.context and begun:
            cause = f"{error.context} from line {begun.line + 1}, {cause}"
        cause += _advice(text, mark.index if mark else 0)
        lines = _LINE_END.split(text)
        for number in loader.last_word_lines:  # PyYAML fails only on what follows `steps:100`.
            if number < line and (advice := missing_space(lines[number])):
                line, cause = number + 1, advice
                break
    except (ValueError, OverflowError) as error:  # An escape lies beyond Unicode's range.
        raise ValueError(f"{path} is not valid YAML: {error}. Check its backslashes.") from None
    raise ValueError(f"{path}, line {line} is not valid YAML: {cause}.")


def _advice(text: str, index: int) -> str:
    """Returns a likely fix for a syntax error at `text[index]`, or an empty string."""
    if text.startswith("\t", index):
        return ". Use spaces, not tabs"
    if text.endswith(("\\", "\\x", "\\u", "\\U"), 0, index):
        return ". Put text that has backslashes in single quotes"
    for character, name in _LOOK_ALIKES.items():
        if character in text:
            line = text.count("\n", 0, text.index(character)) + 1
            return f". Line {line} has {name}, which YAML takes for a letter"
    return ""


def missing_space(text: str) -> str | None:
    """Returns advice if `text` starts like `steps:100`, which YAML reads as one word."""
    match = _NO_SPACE.match(text)
    return match and f"put a space after the colon of `{match[1][:60]}:`"


class _Loader(yaml.BaseLoader):
    _depth = _values = _aliases = 0

    def __init__(self, text: str, path: Path) -> None:
        # YAML allows tabs between words but PyYAML does not, so the scanner gets spaces instead.
        super().__init__(_TABS.sub(lambda match: match[1] or " ", text))
        self.name, self._original = str(path), text
        self.last_word_lines = collections.deque[int](maxlen=2)

    def prefix(self, length: int = 1) -> str:
        """Gives the scanner each value's original text, so that a value keeps its tabs."""
        return self._original[self.index : self.index + length]

    def scan_plain(self) -> Any:
        self.last_word_lines.append(self.line)
        return super().scan_plain()

    def resolve(self, kind: Any, value: Any, implicit: Any) -> str:
        return ""  # A node then has a tag only if the file spells one out.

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
        if tag and not (tag in TYPE_TAGS and isinstance(event, yaml.ScalarEvent)):
            shown = tag.replace("tag:yaml.org,2002:", "!!")
            raise NodeError(event, f"the tag {shown} is not allowed. Write a plain value.")
        node = super().compose_node(parent, index)
        assert node is not None
        if node.end_mark is None:
            raise NodeError(event, f"the alias *{event.anchor} lies within itself. Remove it.")
        self._depth -= 1
        return node
