"""Finds the one or two texts, and the label, among a record's fields."""

import dataclasses
import functools
import re
from collections.abc import Sequence
from typing import NamedTuple

from jaxmp.data.field_lookup import Fields, FieldSet, Values, fold, lacking_named, suggestion
from jaxmp.data.fields import INPUTS, LABELS
from jaxmp.data.labels import as_label
from jaxmp.data.records import DEFAULT_FIELD, Record
from jaxmp.data.remarks import Remarks

_TEXTS = (
    DEFAULT_FIELD,
    "sentence",
    "review",
    "comment",
    "content",
    "message",
    "utterance",
    *INPUTS,
)
_TWO_TEXTS = (
    *(("sentence1", "sentence2"), ("text1", "text2"), ("text_a", "text_b"), ("text", "text_pair")),
    *(("premise", "hypothesis"), ("question1", "question2"), ("question", "sentence")),
)
_LABELS = (*LABELS, "topic", "label_text", "label_name", "target", "output")
_NOTABLE = (*_TEXTS, *(name for pair in _TWO_TEXTS for name in pair), "title", "passage", "context")


@dataclasses.dataclass(frozen=True)
class FieldNames:
    """Holds the fields that flags name. The others are found by their usual names."""

    text: str | None = None
    second_text: str | None = None
    label: str | None = None

    def __post_init__(self) -> None:
        names = [fold(name) for name in (self.text, self.second_text, self.label) if name]
        if len(set(names)) < len(names):
            raise ValueError(
                "Two of --text-field, --second-text-field and --label-field name the same field. "
                "Give each its own."
            )


class Labelled(NamedTuple):
    """Holds a record's texts, the names of their fields, and its label if that was asked for."""

    texts: tuple[str, ...]
    names: FieldSet
    label: str | None


class LabelledFields(Fields):
    """Reads a record's texts and, `with_labels`, its label."""

    def __init__(self, named: FieldNames, remarks: Remarks, *, with_labels: bool) -> None:
        sets = _text_sets(named)
        self._labels = ((named.label,) if named.label else _LABELS) if with_labels else ()
        firsts = "|".join(re.escape(names[0]) for names in sets)
        if with_labels:
            sets = [(*x, y) for x in sets for y in self._labels if fold(y) not in map(fold, x)]
        starts = re.compile(rf'"({firsts})"\s*:\s*"', re.IGNORECASE)
        super().__init__(sets, _NOTABLE, starts)
        self._named, self._remarks, self.reports_empty_rows = named, remarks, not with_labels
        self._look_up = functools.lru_cache(256)(self._find)  # Most records share their keys.

    def read(self, record: Record) -> Labelled | None:
        """Returns None for a record whose texts and label are all empty, as an empty row is."""
        names, indices, unremarked = self._look_up(record.keys)
        if not names:
            raise self.lacking(record.keys, f"{record.where} has the fields")
        values, label = Values(record, indices), None
        if self._labels:
            if all(values.peek(name) in (None, "") for name in names):
                return None
            names, label = names[:-1], as_label(*values.take(names[-1]))
        # pandas saves a table's empty cell as null.
        texts = tuple("" if values.peek(name) is None else values.text(name) for name in names)
        for name in [x for x in unremarked if values.is_left_out(x)]:
            unremarked.remove(name)
            flags = (
                "--label-field chooses"
                if name in _LABELS
                else ("--text-field and --second-text-field choose")
            )
            self._remarks.add(
                f'Left out the field "{name}", first in {{first}}. {flags} what is read',
                record.where,
            )
        return Labelled(texts, names, label)

    def lacking(self, keys: Sequence[str], subject: str) -> ValueError:
        named, start = self._named, f"{subject} {str(list(keys))[:200]}."
        flags = {"text": named.text, "second-text": named.second_text}
        if message := lacking_named(keys, flags | {"label": named.label if self._labels else None}):
            return ValueError(f"{start} {message} A run keeps the fields that it began with.")
        folded = set(map(fold, keys))
        missing = {}
        if not any(folded.issuperset(map(fold, names)) for names in _text_sets(named)):
            missing["text"] = "--text-field"
        if self._labels and (not missing or folded.isdisjoint(map(fold, self._labels))):
            missing["label"] = "--label-field"
        hint = suggestion([key for key in keys if not self.may_read(key)], list(missing))
        return ValueError(
            f"{start}{hint} Name the field that holds the {' and the '.join(missing)}, with "
            f"{' and '.join(missing.values())}. A table needs a header row."
        )

    def _find(self, keys: tuple[str, ...]) -> tuple[FieldSet, dict[str, list[int]], list[str]]:
        """Returns the fields to read, all fields' indices, and those that may deserve a remark."""
        indices = self.indices(keys)
        named = self._named
        notable = [*(() if named.text else _NOTABLE), *(() if named.label else self._labels)]
        return self.set_among(keys), indices, [x for x in dict.fromkeys(notable) if x in indices]


def _text_sets(named: FieldNames) -> list[FieldSet]:
    """Returns the sets of fields that may hold a record's texts, in the order of preference."""
    first, second = named.text, named.second_text
    if first:
        return [(first, second) if second else (first,)]
    if second:
        partners = [a for a, b in _TWO_TEXTS if b == fold(second)]
        return [(name, second) for name in (*partners, *_TEXTS) if name != fold(second)]
    singles = [(name,) for name in _TEXTS if name != fold(named.label or "")]
    return [*_TWO_TEXTS, *singles]
