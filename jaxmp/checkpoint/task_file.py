"""Keeps a classifier's labels, prompt and fields beside its export, in `jaxmp_task.json`.

Hugging Face's files have no place for most of them. With this file, `jaxmp eval` and `predict`
need no more flags for an export than for its run.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from jaxmp.checkpoint import run_record
from jaxmp.utils import hub, json_text

NAME, FORMAT_VERSION = "jaxmp_task.json", 1
FIELDS = ("text_field", "input_field", "output_field", "label_field", "second_text_field")

_TYPES: dict[str, type] = {
    **dict.fromkeys(("task", "prompt_template", *FIELDS), str),
    **dict.fromkeys(("model.sequence_length", "model.target_length"), int),
    "model.labels": list,
}


def settings_of(source: hub.Name) -> dict[str, Any]:
    """Returns what a run or an export remembers of its task, by the settings' dotted names."""
    if record := run_record.find(source):
        return {name: x for name in _TYPES if (x := record.settings.get(name))}
    return read(hub.Repository(source))


def read(repository: hub.Repository) -> dict[str, Any]:
    if (path := repository.find(NAME)) is None:
        return {}
    stored = json_text.read_object(path)
    if (version := stored.pop("format_version", FORMAT_VERSION)) != FORMAT_VERSION:
        raise json_text.newer_format(path, "task", version, FORMAT_VERSION)
    for name, value in stored.items():
        if type(value) is not _TYPES.get(name):
            raise ValueError(f"{path} has an invalid {name}. Export the run again.")
    return stored


def write(folder: Path, settings: Mapping[str, Any]) -> None:
    """Writes the file if the task is classification. Other exports need none."""
    if settings.get("task") == "classify":
        json_text.write_object(folder / NAME, {"format_version": FORMAT_VERSION, **settings})


def write_labels(folder: Path, labels: Sequence[str]) -> None:
    if labels:
        write(folder, {"task": "classify", "model.labels": labels})
