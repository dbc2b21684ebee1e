"""Turns the values in records' label fields into the numbers of a classifier's classes."""

import collections
import difflib
import math
import re
import unicodedata
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxmp.data.records import as_text, describe, is_null
from jaxmp.data.remarks import Remarks

MOST_LABELS, LONGEST_LABEL = 10_000, 1_000
_WRONG_FIELD = "If that field holds no labels, name another with --label-field."


def as_label(value: Any, name: str, where: str) -> str:
    """Returns a label as text, so that 1 in JSON, pandas' 1.0 and a table's "1" are one label."""
    if is_null(value) or (isinstance(value, str) and not value.strip()):
        raise ValueError(f'{where}: "{name}" is empty. Give the record a label, or remove it.')
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, int) or (isinstance(value, float) and math.isfinite(value)):
        return str(int(value) if value % 1 == 0 else value)
    if not isinstance(value, str):
        raise ValueError(
            f'{where}: "{name}" is {describe(value)}. Give each record one label, a word or a '
            "number."
        )
    if len(value) > LONGEST_LABEL:
        raise ValueError(
            f'{where}: "{name}" is longer than {LONGEST_LABEL:,} characters, the limit for a '
            f"label. {_WRONG_FIELD}"
        )
    return as_text(value, name, where)


class LabelSet:
    """Collects records' labels. Those that differ only in case or spaces are one class.

    If labels are `known`, any other is an error. With `by_number`, as in a Hugging Face dataset, a
    record may give a known label's number instead.
    """

    def __init__(self, known: Sequence[str] = (), *, by_number: bool = False) -> None:
        self._known = tuple(known)
        self._numbers = {_folded(label): n for n, label in enumerate(known)}
        self._exact = {label: n for n, label in enumerate(known)}
        by_number = by_number and not any(map(_is_number, known))
        self._by_number = {str(n): n for n in range(len(known))} if by_number else {}
        self._counts = collections.Counter[str]()
        self._firsts: dict[str, str] = {}
        self._spellings: list[str] = []

    def add(self, label: str, where: str) -> None:
        if label not in self._firsts:
            if self._known and self._known_number(label) is None:
                raise self._unknown(label, where)
            if not self._known and len(self._firsts) == MOST_LABELS:
                raise ValueError(
                    f"{where} has a label beyond the limit of {MOST_LABELS:,}. {_WRONG_FIELD}"
                )
            self._firsts[label] = where
        self._counts[label] += 1
        self._spellings.append(label)

    def numbered(self, remarks: Remarks) -> tuple[tuple[str, ...], np.ndarray]:
        """Returns the classes' names, and the class of each record that was added."""
        names = self._known or self._commonest_spellings()
        classes = LabelSet(names) if not self._known else self
        numbers = {label: classes._known_number(label) for label in self._counts}
        for label, number in numbers.items():
            assert number is not None
            if label == names[number]:
                continue
            where, name = self._firsts[label], names[number]
            sentence = "Read {count} label(s) as the numbers of the model's, such as {first}"
            if _folded(label) == _folded(name):
                sentence = (
                    "Merged {count} label(s) with others from which they differ only in case, "
                    "spaces or a final .0, such as {first}"
                )
            remarks.add(sentence, f"{label!r} ({where}) as {name!r}")
        return names, np.array([numbers[label] for label in self._spellings], np.int32)

    def renumbering(self, labels: Sequence[str]) -> np.ndarray | None:
        """Returns the known number of each of `labels`, or None unless they are all the known."""
        numbers = [*map(self._known_number, labels)]
        return np.array(numbers, np.int32) if {*numbers} == {*range(len(self._known))} else None

    def _commonest_spellings(self) -> tuple[str, ...]:
        spellings: dict[str, str] = {}
        for label in sorted(self._counts, key=lambda x: (-self._counts[x], x.strip())):
            spellings.setdefault(_folded(label), label.strip())
        names = sorted(spellings.values())
        return tuple(sorted(names, key=float) if all(map(_is_number, names)) else names)

    def _known_number(self, label: str) -> int | None:
        folded = _folded(label)
        return self._exact.get(label, self._numbers.get(folded, self._by_number.get(folded)))

    def _unknown(self, label: str, where: str) -> ValueError:
        close = difflib.get_close_matches(label, self._known, 1, 0.5)
        hint = f"Did you mean {close[0]!r}?" if close else f"They are {listed(self._known)}."
        return ValueError(
            f"{where} has the label {label[:80]!r}, which is none of the model's "
            f"{len(self._known):,} labels. {hint} Correct or remove the record, or train a new run "
            "on data that has this label."
        )


def listed(labels: Sequence[str], most: int = 6) -> str:
    more = f" and {len(labels) - most:,} more" if len(labels) > most else ""
    return ", ".join(map(repr, labels[:most])) + more


def _folded(label: str) -> str:
    """Returns what a label's spellings share. pandas often writes the number 1 as 1.0."""
    folded = unicodedata.normalize("NFC", "".join(label.split()).casefold())
    return re.sub(r"^(-?\d+)\.0$", r"\1", folded)


def _is_number(label: str) -> bool:
    try:
        return math.isfinite(float(label))
    except ValueError:
        return False
