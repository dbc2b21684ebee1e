"""Finds a record's fields by their names, in any letter case."""

import abc
import difflib
import itertools
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from jaxmp.data.records import Record, as_text, given_twice, is_null

type FieldSet = tuple[str, ...]
"""These fields make a record together, as an input and an output do."""


def fold(name: str) -> str:
    return name.strip().casefold()


class Fields(abc.ABC):
    """Tells the readers of file formats which fields make a record.

    `sets` are in the order of preference, and the `others` may be read beside them. `starts`
    matches a field in JSON, with the start of its value.
    """

    reports_empty_rows = False
    """A prediction is matched to its row by counting, so a row that gets none must be reported."""

    def __init__(
        self, sets: Sequence[FieldSet], others: Iterable[str], starts: re.Pattern[str]
    ) -> None:
        self.sets, self._starts = sets, starts
        self._names = set(itertools.chain(others, *sets))
        self._known = set(map(fold, self._names))

    def recognizes(self, line: str) -> bool:
        """Returns whether `line`, which may be cut short, looks like a record in JSON."""
        return line.startswith("{") and self._starts.search(line) is not None

    def set_among(self, keys: Sequence[str]) -> FieldSet:
        """Returns the first set of fields that `keys` has in full, or an empty one."""
        folded = set(map(fold, keys)) & self._known
        found = (names for names in self.sets if folded.issuperset(map(fold, names)))
        return next(found, ()) if folded else ()

    def may_read(self, key: str) -> bool:
        return fold(key) in self._known

    @abc.abstractmethod
    def lacking(self, keys: Sequence[str], subject: str) -> ValueError:
        """Returns the error for `keys` that hold no set of fields. It starts with `subject`."""

    def indices(
        self, keys: Sequence[str], folded: Callable[[str], str] = fold
    ) -> dict[str, list[int]]:
        """Finds each field's indices in `keys`, which may repeat it. Its exact case wins."""
        by_fold: dict[str, list[int]] = {}
        for index, key in enumerate(keys):
            by_fold.setdefault(folded(key), []).append(index)
        return {
            name: [index for index in alike if keys[index] == name] or alike
            for name in self._names
            if (alike := by_fold.get(folded(name)))
        }


class Values:
    """Gives a record's values by the fields' usual names, and notes which of them were read."""

    def __init__(self, record: Record, indices: dict[str, list[int]]) -> None:
        self.record, self._indices = record, indices
        self._read: set[int] = set()

    def peek(self, name: str) -> Any:
        """Returns a field's value, or None if it is missing, and does not count it as read."""
        value = self.record.values[self._indices[name][0]] if name in self._indices else None
        return None if is_null(value) else value

    def is_left_out(self, name: str) -> bool:
        """Returns whether a field holds something, and has not been read."""
        return self.peek(name) not in (None, "", []) and self._indices[name][0] not in self._read

    def take(self, name: str) -> tuple[Any, str, str]:
        """Returns a field's value, its key as the record spells it, and where the record is."""
        (first, *others), (keys, values, where, _) = self._indices[name], self.record
        if any(values[other] != values[first] for other in others):
            raise given_twice(keys[first], where)
        self._read.add(first)
        return values[first], keys[first], where

    def text(self, name: str) -> str:
        return as_text(*self.take(name))


def lacking_named(keys: Sequence[str], named: Mapping[str, str | None]) -> str | None:
    """Returns a message on the first field that a flag names and `keys` lack, if there is one.

    `named` has an entry such as {"text": "body"} for `--text-field body`.
    """
    for flag, name in named.items():
        if name and fold(name) not in map(fold, keys):
            close = difflib.get_close_matches(name, keys, 1)
            fix = f"Did you mean {close[0]}?" if close else "Name one of them."
            return f"It lacks the --{flag}-field {name}. {fix}"
    return None


def suggestion(unknown: Sequence[str], missing: Sequence[str], likeness: float = 0.7) -> str:
    """Returns "Did you mean ...?" for the first unknown key that is close to a missing field."""
    for key in unknown:
        if close := difflib.get_close_matches(fold(key), missing, 1, likeness):
            return f' Did you mean "{close[0]}" for "{key}"?'
    return ""
