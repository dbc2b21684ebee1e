"""Converts the text of a YAML value to its setting's type.

YAML's own typing rules would make `1e-4` a string, `010` eight and `no` a boolean.
"""

import decimal
import math
import re
import types
import typing
import unicodedata
from pathlib import Path
from typing import Any, Literal

import yaml

from jaxmp.config.yaml_nodes import TYPE_TAGS, NodeError
from jaxmp.utils.paths import local_path

MAX_SHOWN = 60  # An error quotes at most this many characters of a name or value.
NO_COMMAS = "Write numbers with no comma, as in 0.001 or 10_000."
_NO_VARIABLES = "Variables are not expanded. Write the value out (~/ is your home), or use a flag."
_VARIABLE = re.compile(r"\$[A-Za-z_{(]")
_CURLY_QUOTES = "\u2018\u2019\u201a\u201c\u201d\u201e\xab\xbb"
_FREE_TEXT = ("_field", "prompt_template", "labels")
_NULLS = ("", "~", "null", "none")
_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_TYPES = {int: "a whole number", float: "a number", bool: "true or false", types.NoneType: "null"}
_LISTS = {
    Path: "a path or a list of paths",
    int: "a list of whole numbers",
    float: "a list of numbers",
    str: "a list of names",
}


def read(node: yaml.Node, hint: Any, name: str) -> Any:
    """Returns the value of the setting `name`, of type `hint`. One item alone may be a list."""
    is_list = typing.get_origin(hint) is tuple
    values = []
    for item in node.value if is_list and isinstance(node, yaml.SequenceNode) else [node]:
        is_text = isinstance(item, yaml.ScalarNode)
        if is_text and not name.endswith(_FREE_TEXT) and _VARIABLE.search(item.value):
            raise NodeError(item, f"{name} is {show(item)}. {_NO_VARIABLES}")
        try:
            values.append(_convert(item, typing.get_args(hint)[0] if is_list else hint))
        except ValueError as error:
            advice = str(error) or odd_character(item)
            message = f"{name} must be {_describe(hint)}, not {show(item)}. {advice}"
            raise NodeError(item, message.rstrip()) from None
    return tuple(values) if is_list else values[0]


def _convert(node: yaml.Node, hint: Any) -> Any:
    """Returns a scalar as type `hint`, or raises a ValueError that may carry advice."""
    origin, options = typing.get_origin(hint), typing.get_args(hint)
    if not isinstance(node, yaml.ScalarNode):
        raise ValueError
    text = node.value.strip()
    if origin in (typing.Union, types.UnionType):
        advice = ""
        for option in options:
            try:
                return _convert(node, option)
            except ValueError as error:
                advice = advice or str(error)
        raise ValueError(advice)
    if TYPE_TAGS.get(node.tag) not in (None, hint if hint in _TYPES else str):
        raise ValueError("Remove the tag.")
    if hint is types.NoneType and text.lower() in _NULLS:
        return None
    if origin is Literal and text.lower() in options:
        return text.lower()
    if hint is bool and text.lower() in _BOOLEANS:
        return _BOOLEANS[text.lower()]
    if hint in (int, float):
        return _number(text, hint)
    if hint in (str, Path) and text:
        if is_null(node):
            raise ValueError("That means null. If it is a name, put it in quotes.")
        if not node.style and text[0] in _CURLY_QUOTES and text[-1] in _CURLY_QUOTES:
            raise ValueError("Its quotes are curly, and would be part of it. Use straight ones.")
        return Path(local_path(text)) if hint is Path else text
    raise ValueError


def _number(text: str, hint: type) -> float:
    try:
        rounded, exact = float(text), decimal.Decimal(text)
    except (ValueError, ArithmeticError):
        raise ValueError(NO_COMMAS if re.search(r"\d,\d", text) else "") from None
    if not exact.is_finite():
        raise ValueError("It must be finite.")
    if not abs(rounded) < (math.inf if hint is float else 1e19) or (exact and not rounded):
        raise ValueError("That is out of range.")
    if hint is float:
        return rounded
    if re.fullmatch(r"[1-9]\d{0,2}\.\d{3}", text):
        raise ValueError(f"If the point groups thousands, write {text.replace('.', '_')}.")
    if exact != int(exact):
        raise ValueError
    return int(exact)


def is_null(node: yaml.Node) -> bool:
    """Returns whether the node means None. A quoted or tagged "null" is text."""
    is_plain = isinstance(node, yaml.ScalarNode) and not (node.style or node.tag)
    return is_plain and node.value.lower() in _NULLS


def show(node: yaml.Node) -> str:
    if isinstance(node, yaml.ScalarNode):
        return repr(node.value[:MAX_SHOWN])
    return "a list" if isinstance(node, yaml.SequenceNode) else "a mapping"


def _describe(hint: Any) -> str:
    origin, options = typing.get_origin(hint), typing.get_args(hint)
    if origin is Literal:
        return "one of " + ", ".join(options)
    if origin is tuple:
        return _LISTS.get(options[0], "a list")
    return " or ".join(map(_describe, options)) if origin else _TYPES.get(hint, "some text")


def odd_character(node: yaml.Node) -> str:
    """Returns advice on the first non-ASCII character, which may be invisible or look Latin."""
    text = node.value if isinstance(node, yaml.ScalarNode) else ""
    if (odd := next((x for x in text if not x.isascii()), None)) is None:
        return ""
    return f"It holds U+{ord(odd):04X} ({unicodedata.name(odd, 'unnamed').lower()}): retype it."
