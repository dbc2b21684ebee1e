"""Reads a run's settings from a YAML file, and names the line of any mistake."""

import dataclasses
import difflib
import typing
import warnings
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import yaml

from jaxmp.config import yaml_values
from jaxmp.config.schema import TrainConfig, flag, flatten
from jaxmp.config.yaml_nodes import NodeError, missing_space, read_nodes
from jaxmp.config.yaml_values import MAX_SHOWN, is_null, show
from jaxmp.utils.ranges import SettingError


class ConfigFile:
    """Reads a YAML file whose names and nesting mirror the settings' dataclasses."""

    def __init__(self, path: Path) -> None:
        if not path.is_file():
            raise FileNotFoundError(f"There is no config file {path}. Check the path of --config.")
        self._root = read_nodes(path)
        if is_null(self._root):
            warnings.warn(f"{path} holds no settings. Check that it was saved.", stacklevel=1)

    def apply[C](self, base: C, skip: Collection[str] = ()) -> C:
        """Returns the dataclass `base` with the file's settings, except the sections in `skip`."""
        return _merge(base, self._root, "", base, skip)

    def names(self) -> dict[str, yaml.Node]:
        """Returns the key of each setting by its dotted name. `apply` must have accepted them."""
        return dict(_keys(self._root))

    def check_values(self, config: TrainConfig) -> None:
        """Raises a ValueError with the line, if `config` has an invalid value from this file."""
        try:
            config.check()
        except SettingError as error:
            name, key = error.name, self.names().get(error.name)
            if key and flatten(self.apply(config))[name] == flatten(config)[name]:
                raise NodeError(key, str(error).replace(flag(name), name, 1)) from None
        except ValueError:
            pass  # The command checks for conflicts later, as the planner may replace the mesh.


def _keys(node: yaml.Node, prefix: str = "") -> Iterator[tuple[str, yaml.Node]]:
    for key, value in node.value if isinstance(node, yaml.MappingNode) else ():
        yield prefix + _name(key), key
        yield from _keys(value, f"{prefix}{_name(key)}.")


def _merge(base: Any, node: yaml.Node, section: str, root: Any, skip: Collection[str] = ()) -> Any:
    """Returns `base`, which is `section` of the dataclass `root`, with the settings in `node`."""
    if is_null(node):
        return base
    if not isinstance(node, yaml.MappingNode):
        _check_colon(node)
        message = f"{section or 'the file'} must hold lines of `name: value`, not {show(node)}."
        raise NodeError(node, message)
    hints, prefix = typing.get_type_hints(type(base)), f"{section}." if section else ""
    changes: dict[str, Any] = {}
    for key, value in node.value:
        if (name := _name(key)) not in {field.name for field in dataclasses.fields(base)}:
            _check_colon(key)
            advice = f"{yaml_values.odd_character(key)} {_advice(name, section, root)}".lstrip()
            raise NodeError(key, f"unknown setting {prefix}{key.value[:MAX_SHOWN]}. {advice}")
        if name in changes:
            raise NodeError(key, f"{prefix}{name} is set twice. Keep one.")
        if not dataclasses.is_dataclass(getattr(base, name)):
            changes[name] = yaml_values.read(value, hints[name], prefix + name)
        elif name not in skip:
            changes[name] = _merge(getattr(base, name), value, prefix + name, root)
    return dataclasses.replace(base, **changes)


def _check_colon(node: yaml.Node) -> None:
    if isinstance(node, yaml.ScalarNode) and (advice := missing_space(node.value)):
        raise NodeError(node, f"{advice}.")


def _name(key: yaml.Node) -> str:
    if not isinstance(key, yaml.ScalarNode):
        raise NodeError(key, f"a setting's name must be a word, not {show(key)}.")
    if key.value == "<<":
        raise NodeError(key, "merge keys (<<) are not supported. Write the settings out.")
    if key.value[:1].isspace():  # YAML took this space for a letter, and so misread the nesting.
        raise NodeError(key, f"it is indented with U+{ord(key.value[0]):04X}. Use plain spaces.")
    return key.value.strip().lower().replace("-", "_")


def _advice(name: str, section: str, root: Any) -> str:
    """Returns a guess at what the unknown setting `name` in `section` was meant to be."""
    if name.isdecimal():  # Within braces, `{eps: 0,001}` is read as a second setting named 001.
        return yaml_values.NO_COMMAS
    if name == "preset":
        return "The preset goes on the command line: `jaxmp train PRESET --config FILE`."
    if name == "config":
        return "A config file cannot include another. Write its settings out."
    if name in ("devices", "device_memory", "devices_per_host", "gpu", "document_length", "json"):
        return f"It goes on the command line, as {flag(name)} of `jaxmp plan`."
    sections_of: dict[str, list[str]] = {}
    for dotted in (*vars(root), *flatten(root)):
        parent, _, field = dotted.rpartition(".")
        sections_of.setdefault(field, []).append(parent)
    typed_section, _, name = name[:MAX_SHOWN].rpartition(".")
    initials = {"".join(word[0] for word in x.split("_")): x for x in sections_of if "_" in x}
    close = [initials[name]] if name in initials else difflib.get_close_matches(name, sections_of)
    if not close:
        return "`jaxmp train --help` lists the settings."
    meant, parent = close[0], typed_section or section
    if parent not in sections_of[meant]:
        parent = sections_of[meant][0]
    if parent == section:
        return f"Did you mean {meant}?"
    where = f"indented under `{parent}:`" if parent else "not indented"
    return f"Did you mean {meant}, {where}?"
