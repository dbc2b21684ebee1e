"""Reads settings from a YAML file.

Values are read as text and converted by the setting's type, since YAML's own rules would make
`1e-4` a string, `010` eight and `no` a boolean.
"""

import contextlib
import dataclasses
import decimal
import difflib
import math
import re
import types
import typing
import unicodedata
import warnings
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, Literal

import yaml

from jaxmp.config.schema import TrainConfig, flag, flatten
from jaxmp.config.yaml_nodes import NodeError, missing_space, read_nodes, tagged_type
from jaxmp.utils.paths import local_path
from jaxmp.utils.ranges import SettingError

_SHOWN = 60
"""Characters of a bad name or value."""
_NO_COMMAS = "Write numbers with no comma, as in 0.001 or 10_000."
_NO_VARIABLES = (
    "Variables are not expanded here. Write the value out, with ~/ for your home, or give it as a "
    "flag."
)
_VARIABLE = re.compile(r"\$[A-Za-z_{(]")
_ONLY_ARGUMENTS = {
    "preset": "The preset goes on the command line: `jaxmp train PRESET --config FILE`.",
    "config": "A config file cannot include another. Write its settings out.",
    **{
        name: f"It goes on the command line, as {flag(name)} of `jaxmp plan`."
        for name in ("devices", "device_memory", "devices_per_host", "json")
    },
}
_CURLY_QUOTES = "\u2018\u2019\u201a\u201c\u201d\u201e\xab\xbb"
_NULLS = ("", "~", "null", "none")
_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_NAMES = {int: "a whole number", float: "a number", bool: "true or false", types.NoneType: "null"}
_LISTS = {Path: "a path or a list of paths", int: "a list of whole numbers", str: "a list of names"}


class ConfigFile:
    """A YAML file of settings, which `apply` lays over a preset."""

    def __init__(self, path: Path) -> None:
        if not path.is_file():
            raise FileNotFoundError(
                f"There is no config file {path}. Check the path after --config."
            )
        self._path = path
        with self._naming_the_line():
            self._root = read_nodes(path)
        if self._root is None or _is_null(self._root):
            warnings.warn(f"{path} holds no settings. Check that it was saved.", stacklevel=1)

    def apply[C](self, base: C, skip: Collection[str] = ()) -> C:
        """Returns the dataclass `base` with the file's settings, except the sections in `skip`."""
        with self._naming_the_line():
            return base if self._root is None else _merge(base, self._root, "", base, skip)

    def lines(self) -> dict[str, int]:
        """Returns the line of each setting, by its dotted name. Call `apply` first to validate."""
        return dict(_lines(self._root))

    def check_values(self, config: TrainConfig) -> None:
        """Raises a ValueError with the line if `config` has an invalid value from this file.

        Other faults are left for later: a flag's value, or a mesh that the planner will replace.
        """
        try:
            config.check()
        except SettingError as error:
            name, line = error.name, self.lines().get(error.name)
            if line and flatten(self.apply(config))[name] == flatten(config)[name]:
                cause = str(error).replace(flag(name), name, 1)
                raise ValueError(f"{self._path}, line {line}: {cause}") from None
        except ValueError:
            pass

    @contextlib.contextmanager
    def _naming_the_line(self) -> Iterator[None]:
        try:
            yield
        except NodeError as error:
            raise ValueError(f"{self._path}, line {error.line}: {error}") from None


def _lines(node: yaml.Node | None, prefix: str = "") -> Iterator[tuple[str, int]]:
    for key, value in node.value if isinstance(node, yaml.MappingNode) else ():
        yield prefix + _name(key), key.start_mark.line + 1
        yield from _lines(value, f"{prefix}{_name(key)}.")


def _merge(base: Any, node: yaml.Node, section: str, whole: Any, skip: Collection[str] = ()) -> Any:
    if _is_null(node):
        return base
    if not isinstance(node, yaml.MappingNode):
        _check_colon(node)
        message = f"{section or 'the file'} must hold lines of `name: value`, not {_show(node)}."
        raise NodeError(node, message)
    hints, prefix = typing.get_type_hints(type(base)), section and f"{section}."
    kinds = {field.name: hints[field.name] for field in dataclasses.fields(base)}
    changes: dict[str, Any] = {}
    for key, value in node.value:
        if (name := _name(key)) not in kinds:
            _check_colon(key)
            hint = f"{_odd_character(key)} {_hint(name, section, whole)}".lstrip()
            raise NodeError(key, f"unknown setting {prefix}{key.value[:_SHOWN]}. {hint}")
        if name in changes:
            raise NodeError(key, f"{prefix}{name} is set twice. Keep one.")
        if name in skip:
            continue
        if dataclasses.is_dataclass(getattr(base, name)):
            changes[name] = _merge(getattr(base, name), value, prefix + name, whole)
        else:
            changes[name] = _value(value, kinds[name], prefix + name)
    return dataclasses.replace(base, **changes)


def _check_colon(node: yaml.Node) -> None:
    if isinstance(node, yaml.ScalarNode) and (advice := missing_space(node.value)):
        raise NodeError(node, f"{advice}.")


def _odd_character(node: yaml.Node) -> str:
    """It may be invisible, or look just like a Latin letter."""
    text = node.value if isinstance(node, yaml.ScalarNode) else ""
    if (odd := next((x for x in text if not x.isascii()), None)) is None:
        return ""
    return f"It holds U+{ord(odd):04X} ({unicodedata.name(odd, 'unnamed').lower()}): retype it."


def _name(key: yaml.Node) -> str:
    if not isinstance(key, yaml.ScalarNode):
        raise NodeError(key, f"a setting's name must be a word, not {_show(key)}.")
    if key.value == "<<":
        raise NodeError(key, "merge keys (<<) are not read. Write the settings out.")
    if key.value[:1].isspace():  # YAML took it for a letter, so the name is in another section.
        raise NodeError(key, f"it is indented with U+{ord(key.value[0]):04X}. Use plain spaces.")
    return key.value.strip().lower().replace("-", "_")


def _hint(name: str, section: str, whole: Any) -> str:
    if name.isdecimal():  # Within braces a comma ends a value.
        return _NO_COMMAS
    if name in _ONLY_ARGUMENTS:
        return _ONLY_ARGUMENTS[name]
    homes: dict[str, list[str]] = {}
    for field in dataclasses.fields(whole):
        homes.setdefault(field.name, []).insert(0, "")
        if dataclasses.is_dataclass(inner := getattr(whole, field.name)):
            for setting in dataclasses.fields(inner):
                homes.setdefault(setting.name, []).append(field.name)
    meant, _, name = name[:_SHOWN].rpartition(".")
    initials = {"".join(word[0] for word in x.split("_")): x for x in homes if "_" in x}
    close = [initials[name]] if name in initials else difflib.get_close_matches(name, homes, 1)
    if not close:
        return "`jaxmp train --help` lists the settings."
    home = next(x for x in (meant or section, *homes[close[0]]) if x in homes[close[0]])
    place = f", indented under `{home}:`" if home else ", not indented"
    return f"Did you mean {close[0]}{place * (home != section)}?"


def _value(node: yaml.Node, kind: Any, name: str) -> Any:
    is_list = typing.get_origin(kind) is tuple
    values = []
    for item in node.value if is_list and isinstance(node, yaml.SequenceNode) else [node]:
        is_text = isinstance(item, yaml.ScalarNode)
        if is_text and name != "text_field" and _VARIABLE.search(item.value):
            raise NodeError(item, f"{name} is {_show(item)}. {_NO_VARIABLES}")
        try:
            values.append(_convert(item, typing.get_args(kind)[0] if is_list else kind))
        except ValueError as error:
            advice = str(error) or _odd_character(item)
            message = f"{name} must be {_describe(kind)}, not {_show(item)}. {advice}"
            raise NodeError(item, message.rstrip()) from None
    return tuple(values) if is_list else values[0]


def _convert(node: yaml.Node, kind: Any) -> Any:
    """The text of its ValueError is advice, or empty."""
    origin, options = typing.get_origin(kind), typing.get_args(kind)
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
    if tagged_type(node) not in (None, kind if kind in _NAMES else str):
        raise ValueError("Remove the tag.")
    if kind is types.NoneType and text.lower() in _NULLS:
        return None
    if origin is Literal and text.lower() in options:
        return text.lower()
    if kind is bool and text.lower() in _BOOLEANS:
        return _BOOLEANS[text.lower()]
    if kind in (int, float):
        return _number(text, kind)
    if kind in (str, Path) and text:
        if _is_null(node):
            raise ValueError("That means null. If it is a name, put it in quotes.")
        if not node.style and text[0] in _CURLY_QUOTES and text[-1] in _CURLY_QUOTES:
            raise ValueError("Its quotes are curly, and would be part of it. Use straight ones.")
        return Path(local_path(text)) if kind is Path else text
    raise ValueError


def _number(text: str, kind: type) -> float:
    try:
        rounded, exact = float(text), decimal.Decimal(text)
    except (ValueError, ArithmeticError):
        raise ValueError(_NO_COMMAS if re.search(r"\d,\d", text) else "") from None
    if not exact.is_finite():
        raise ValueError("It must be finite.")
    if not abs(rounded) < (math.inf if kind is float else 1e19) or (exact and not rounded):
        raise ValueError("That is out of range.")
    if kind is float:
        return rounded
    if re.fullmatch(r"[1-9]\d{0,2}\.\d{3}", text):
        raise ValueError(f"If the point groups thousands, write {text.replace('.', '_')}.")
    if exact != int(exact):
        raise ValueError
    return int(exact)


def _is_null(node: yaml.Node) -> bool:
    """Quotes or a tag make it text."""
    is_plain = isinstance(node, yaml.ScalarNode) and not (node.style or node.tag)
    return is_plain and node.value.lower() in _NULLS


def _show(node: yaml.Node) -> str:
    if isinstance(node, yaml.ScalarNode):
        return repr(node.value[:_SHOWN])
    return "a list" if isinstance(node, yaml.SequenceNode) else "a mapping"


def _describe(kind: Any) -> str:
    origin, options = typing.get_origin(kind), typing.get_args(kind)
    if origin is Literal:
        return "one of " + ", ".join(options)
    if origin is tuple:
        return _LISTS[options[0]]
    return " or ".join(map(_describe, options)) if origin else _NAMES.get(kind, "some text")
