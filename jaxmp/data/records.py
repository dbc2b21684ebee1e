"""Finds the text, or the input and the output, in the lines of a JSON Lines file."""

import difflib
import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from jaxmp.utils import json_text

LONGEST_RECORD = 2**26
"""In characters."""

_PAIR_FIELDS = (  # The last is the output. The others are joined, with an empty line between.
    ("instruction", "input", "output"),
    ("instruction", "output"),
    ("input", "output"),
    ("prompt", "completion"),
)
_DECODER = json.JSONDecoder(strict=False, object_pairs_hook=tuple)  # A dict hides repeated keys.
_CONTAINERS: dict[type, str] = {tuple: "an object", list: "a list"}
_ARRAY_START = re.compile(r"\s*\[\s*(\{|$)")
_ONE_A_LINE = "JSON Lines has one whole object on each line."


class RecordReader:
    def __init__(self, field: str, *, is_chosen: bool) -> None:
        """A `field` that the user chose rules out pairs."""
        self._field, self._is_chosen = field, is_chosen
        self._layouts = [(field,)] if is_chosen else [(field,), *_PAIR_FIELDS]
        starts = "|".join(map(re.escape, {field, *(pair[0] for pair in _PAIR_FIELDS)}))
        self._known_field = re.compile(rf'"({starts})"\s*:\s*"', re.IGNORECASE)
        self._keys: tuple[str, ...] | None = None
        self._places: list[list[int]] = []
        self.doubt: str | None = None
        """A remark on the first field that was left out and may be misspelt."""

    def recognizes(self, line: str) -> bool:
        """The line may be cut short."""
        return line.startswith("{") and self._known_field.search(line) is not None

    def read(self, path: Path, blocks: Iterator[str]) -> Iterator[tuple[str, list[str]]]:
        """Where each record is, and its text, or its input and output."""
        for number, line in _numbered_lines(path, blocks):
            if line and not line.isspace():
                where = f"{path}, line {number}"
                yield where, self._texts(_parse(line, where), where)

    def _texts(self, record: tuple[tuple[str, Any], ...], where: str) -> list[str]:
        if (keys := tuple(key for key, _ in record)) != self._keys:
            self._keys, self._places = keys, self._find_fields(keys, where)
        *given, last = (_string([record[n] for n in places], where) for places in self._places)
        return ["\n\n".join(filter(None, given)), last] if given else [last]

    def _find_fields(self, keys: tuple[str, ...], where: str) -> list[list[int]]:
        """For each field that is read, its places among `keys`. The exact letter case wins."""
        folded = [key.casefold() for key in keys]

        def places(name: str) -> list[int]:
            among, name = (keys, name) if name in keys else (folded, name.casefold())
            return [place for place, key in enumerate(among) if key == name]

        layout = next((x for x in self._layouts if all(n.casefold() in folded for n in x)), None)
        if layout is None:
            raise ValueError(f"{where} has the fields {str(list(keys))[:200]}.{self._lack(keys)}")
        is_partial = layout != _PAIR_FIELDS[0] and set(layout) < set(_PAIR_FIELDS[0])
        if is_partial and not self.doubt and (hint := _suggestion(keys, _PAIR_FIELDS[0], 0.8)):
            self.doubt = f"Left out a field of {where}.{hint}"
        return [*map(places, layout)]

    def _lack(self, keys: tuple[str, ...]) -> str:
        if self._is_chosen:
            close = difflib.get_close_matches(self._field, keys, 1)
            fix = f"Did you mean {close[0]}?" if close else "Name one of them."
            return f" It lacks the --text-field {self._field}. {fix}"
        wanted = [name for names in self._layouts for name in names]
        return (
            f'{_suggestion(keys, wanted)} A record needs "{self._field}", or "input" and "output", '
            'or "prompt" and "completion". --text-field names another.'
        )


def _numbered_lines(path: Path, blocks: Iterator[str]) -> Iterator[tuple[int, str]]:
    begun: list[str] = []
    number, length = 1, 0
    for block in blocks:
        first, *others = block.split("\n")
        begun.append(first)
        if (length := length + len(first)) > LONGEST_RECORD:
            raise ValueError(
                f"{path}, line {number} is longer than {LONGEST_RECORD:,} characters, the limit "
                f"for a record. Split it, or give its text as a file. {_ONE_A_LINE}"
            )
        if others:
            yield from enumerate(["".join(begun), *others[:-1]], number)
            number, begun, length = number + len(others), others[-1:], len(others[-1])
    yield number, "".join(begun)


def _parse(line: str, where: str) -> tuple[tuple[str, Any], ...]:
    if _ARRAY_START.match(line):
        raise ValueError(
            f"{where} starts a JSON array. {_ONE_A_LINE} `jq -c '.[]' FILE` converts it."
        )
    try:
        record = json_text.parse(line, _DECODER)
    except json.JSONDecodeError as error:
        near = line[max(error.pos - 20, 0) : error.pos + 20]
        raise ValueError(
            f"{where} is not valid JSON: {error.msg.removesuffix(' at')}, column {error.colno}, "
            f"near {near!r}. {_ONE_A_LINE}"
        ) from None
    if not isinstance(record, tuple):
        raise ValueError(f"{where} is not a JSON object. {_ONE_A_LINE}")
    return record


def _string(copies: list[tuple[str, Any]], where: str) -> str:
    """The value of a field, which a record may repeat."""
    (name, value), *others = copies
    if any(other != value for _, other in others):
        raise ValueError(f'{where}: "{name}" is given twice, with different values. Keep one.')
    if not isinstance(value, str):
        found = _CONTAINERS.get(type(value)) or json.dumps(value)[:40]
        raise ValueError(f'{where}: "{name}" is {found}. Make it a string, in quotes.')
    try:
        value.encode()
    except UnicodeEncodeError:
        raise ValueError(
            f'{where}: "{name}" holds half of a surrogate pair. Remove that escape.'
        ) from None
    return value


def _suggestion(keys: Sequence[str], wanted: Sequence[str], likeness: float = 0.7) -> str:
    """For the first unknown key that is close to a missing one."""
    known, present = ({name.casefold(): name for name in names} for names in (wanted, keys))
    missing = [name for name in known if name not in present]
    for folded, key in present.items():
        if folded not in known and (
            close := difflib.get_close_matches(folded, missing, 1, likeness)
        ):
            return f' Did you mean "{known[close[0]]}" for "{key}"?'
    return ""
