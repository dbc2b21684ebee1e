"""Splits a command line into flags, their values and the preset, as tyro will."""

import re
from collections.abc import Container, Mapping, Sequence
from pathlib import Path
from typing import Any

_FLAG = re.compile(r"--$|-+(?!(inf|infinity|nan)$)[^\W\d_]", re.IGNORECASE)
_PATHS = {"data": "--data", "val_data": "--val-data"}
_NUMBERS = {
    "data_weights": "--data-weights",
    "ramp_batches": "--ramp-batches",
    "ramp_steps": "--ramp-steps",
}


def refuse_repeated_paths(argv: Sequence[str]) -> None:
    """Refuses a list's flag given twice, since tyro would drop the first list without a word."""
    flags = [word.partition("=")[0].replace("_", "-") for word in argv]
    for name, flag in (_PATHS | _NUMBERS).items():
        if flags.count(flag) > 1:
            values = "paths" if name in _PATHS else "numbers"
            raise ValueError(f"{flag} is repeated. List all the {values} after one {flag}.")


class CommandLine:
    """Groups a command's words by setting in `values`, without converting or validating them.

    A setting's entry in `defaults` says how many values its flag takes: none for a bool, any
    number for a list, and otherwise one. A list would swallow a preset that follows it, as in
    `--data a.txt gpt2-124m`, so `words` has such a preset moved to the front.
    """

    def __init__(self, argv: Sequence[str], defaults: Mapping[str, Any], presets: Container[str]):
        refuse_repeated_paths(argv)
        self.words = list(argv)
        self.values: dict[str, list[str]] = {}
        self.unknown: list[str] = []
        switches = {"", "h", "help"}  # "" stands for the start of the line, and for `--`.
        for name, default in defaults.items():
            if isinstance(default, bool):
                section, dot, field = name.rpartition(".")
                switches |= {name, f"{section}{dot}no_{field}"}

        name, positional, swallowed = "", [], None
        for index, typed in enumerate(argv):
            word, has_value = typed, True
            if _FLAG.match(typed):
                flag, equals, word = typed.partition("=")
                name, has_value = flag.lstrip("-").replace("-", "_"), bool(equals)
                self.values[name] = []
            values = self.values.get(name, [])
            if name not in defaults and name not in switches:
                self.unknown.append(typed)
            if not has_value:
                continue
            if name in switches or (values and not isinstance(defaults.get(name, []), list)):
                positional.append(word)
                continue
            if values and word.lower() in presets:
                swallowed = index, name, values, len(values)
            values.append(word)

        for name, flag in _PATHS.items():
            if self.values.get(name) == []:
                raise ValueError(
                    f"{flag} has no path after it. Give files or folders, or leave it out."
                )
        if self.values.get("data_weights") == []:
            raise ValueError("--data-weights has no number after it. Give one for each path.")
        if swallowed and not positional:
            index, name, values, place = swallowed
            positional = [word := values.pop(place)]
            if name in _PATHS and Path(word).exists():
                raise ValueError(
                    f"{word} after {_PATHS[name]} is both a preset and a path. For the preset, put "
                    f"it before the flags. For the path, write ./{word}."
                )
            self.words.insert(0, self.words.pop(index))
        self.values["preset"] = positional

    def value(self, name: str) -> str | None:
        """Returns the value of a flag or the preset, or None if it is absent or given as `None`."""
        words = self.values.get(name)
        return words[0] if words and words[0] != "None" else None
