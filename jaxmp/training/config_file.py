"""Reads settings from a YAML file.

Values are read as text and converted by the setting's type, since YAML's own rules would make
`1e-4` a string, `010` eight and `no` a boolean.
"""

import dataclasses
import difflib
import types
import typing
from pathlib import Path
from typing import Any, Literal

import yaml

from jaxmp.data.text import read_text

_NULLS = ("", "~", "null", "none")
_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_NAMES = {int: "a whole number", float: "a number", bool: "true or false", types.NoneType: "null"}
_LISTS = {Path: "a path or a list of paths", int: "a list of whole numbers", str: "a list of names"}


def read_config[C](path: Path, base: C) -> C:
    """Returns the dataclass `base` with the file's settings. Paths stay relative to the shell."""
    if not path.is_file():
        raise FileNotFoundError(f"There is no config file {path}. Check the path after --config.")
    try:
        root = yaml.compose(read_text(path), yaml.SafeLoader)
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        line = f", line {mark.line + 1}" if mark else ""
        raise ValueError(
            f"{path}{line} is not valid YAML: {getattr(error, 'problem', error)}."
        ) from None
    try:
        return base if root is None else _merge(base, root, "")
    except _SettingError as error:
        raise ValueError(f"{path}, line {error.node.start_mark.line + 1}: {error}") from None


class _SettingError(Exception):
    def __init__(self, node: yaml.Node, message: str) -> None:
        super().__init__(message)
        self.node = node


def _merge(base: Any, node: yaml.Node, prefix: str) -> Any:
    if node.value == "":
        return base
    if not isinstance(node, yaml.MappingNode):
        raise _SettingError(node, f"{prefix[:-1] or 'the file'} must hold lines of `name: value`.")
    kinds = typing.get_type_hints(type(base))
    changes: dict[str, Any] = {}
    for key, value in node.value:
        name = str(key.value).strip().lower().replace("-", "_")
        if name not in kinds:
            raise _SettingError(key, f"unknown setting {prefix}{key.value}. {_hint(name, base)}")
        if name in changes:
            raise _SettingError(key, f"{prefix}{name} is set twice. Keep one.")
        if dataclasses.is_dataclass(getattr(base, name)):
            changes[name] = _merge(getattr(base, name), value, f"{prefix}{name}.")
            continue
        try:
            changes[name] = _convert(value, kinds[name])
        except ValueError:
            found = repr(value.value) if isinstance(value, yaml.ScalarNode) else f"a {value.id}"
            message = f"{prefix}{name} must be {_describe(kinds[name])}, not {found}."
            raise _SettingError(value, message) from None
    return dataclasses.replace(base, **changes)


def _hint(name: str, base: Any) -> str:
    homes = {}
    for field in dataclasses.fields(base):
        homes[field.name] = field.name
        if dataclasses.is_dataclass(section := getattr(base, field.name)):
            for inner in dataclasses.fields(section):
                homes.setdefault(inner.name, f"{inner.name}, indented under `{field.name}:`")
    if close := difflib.get_close_matches(name.rpartition(".")[2], homes, 1):
        return f"Did you mean {homes[close[0]]}?"
    return "`jaxmp train --help` lists the settings."


def _convert(node: yaml.Node, kind: Any) -> Any:
    origin, options = typing.get_origin(kind), typing.get_args(kind)
    if origin is tuple:
        items = node.value if isinstance(node, yaml.SequenceNode) else [node]
        return tuple(_convert(item, options[0]) for item in items)
    if not isinstance(node, yaml.ScalarNode):
        raise ValueError
    text = node.value.strip()
    if origin in (typing.Union, types.UnionType):
        if types.NoneType in options and text.lower() in _NULLS:
            return None
        for option in options:
            try:
                return _convert(node, option)
            except ValueError:
                continue
    elif origin is Literal and text.lower() in options:
        return text.lower()
    elif kind is bool and text.lower() in _BOOLEANS:
        return _BOOLEANS[text.lower()]
    elif kind is int and float(text).is_integer():
        return int(float(text))
    elif kind in (float, str) and text:
        return kind(text)
    elif kind is Path and text:
        return Path(text).expanduser()
    raise ValueError


def _describe(kind: Any) -> str:
    origin, options = typing.get_origin(kind), typing.get_args(kind)
    if origin is Literal:
        return "one of " + ", ".join(options)
    if origin is tuple:
        return _LISTS[options[0]]
    return " or ".join(map(_describe, options)) if origin else _NAMES.get(kind, "some text")
