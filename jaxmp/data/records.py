"""Finds the text, or the input and the output, in the lines of a JSON Lines file."""

import dataclasses
import difflib
import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Literal

from jaxmp.utils import json_text

type RecordKind = Literal["text", "pairs", "conversations"]
type FieldSet = tuple[str, ...]
"""One field is a text. Of several, the last is the output, and the others make the input."""

DEFAULT_FIELD = "text"
TEXT_FIELDS: tuple[FieldSet, ...] = ((DEFAULT_FIELD,),)
_INSTRUCTION_FIELDS = ("instruction", "input", "output")
PAIR_FIELDS: tuple[FieldSet, ...] = (
    _INSTRUCTION_FIELDS,
    ("instruction", "output"),
    ("input", "output"),
    ("prompt", "completion"),
    ("question", "answer"),
)

_MOST_CHARACTERS = 2**26
_DECODER = json.JSONDecoder(strict=False, object_pairs_hook=tuple)  # A dict hides repeated keys.
_CONTAINERS: dict[type, str] = {tuple: "an object", list: "a list"}
_ARRAY_START = re.compile(r"\s*\[\s*(\{|$)")
_ONE_PER_LINE = "JSON Lines has one whole object on each line."


@dataclasses.dataclass(frozen=True)
class Reading:
    """Says which of a record's fields are read, and what they become."""

    text_field: str = DEFAULT_FIELD
    input_field: str | None = None
    output_field: str | None = None
    pairs_as_conversations: bool = False
    """A pair becomes a user's turn and an assistant's, for a model with a chat template."""
    as_released: bool = False
    """Files are read as jaxmp 0.1.0 read them, so that a run that began then keeps its data."""

    def field_sets(self) -> Sequence[FieldSet]:
        if self.input_field or self.output_field:
            return [(self.input_field or "input", self.output_field or "output")]
        if self.text_field != DEFAULT_FIELD:
            return [(self.text_field,)]
        return TEXT_FIELDS + PAIR_FIELDS


class RecordReader:
    """Reads the first of `fields` that a record has in full, in any letter case."""

    def __init__(self, fields: Sequence[FieldSet]) -> None:
        self._fields = list(dict.fromkeys(fields))
        starts = "|".join(re.escape(names[0]) for names in (*fields, *PAIR_FIELDS))
        self._known_field = re.compile(rf'"({starts})"\s*:\s*"', re.IGNORECASE)
        self._keys: tuple[str, ...] | None = None
        self._indices: list[list[int]] = []
        self.misspelling: str | None = None
        """This remarks on the first field that was left out and may be misspelt."""

    def recognizes(self, line: str) -> bool:
        """Returns whether `line`, which may be cut short, looks like a record."""
        return line.startswith("{") and self._known_field.search(line) is not None

    def read(self, path: Path, blocks: Iterator[str]) -> Iterator[tuple[str, list[str]]]:
        """Yields each record's file and line, with either `[text]` or `[input, output]`."""
        for number, line in _numbered_lines(path, blocks):
            if line and not line.isspace():
                where = f"{path}, line {number}"
                yield where, self._texts(_parse(line, where), where)

    def _texts(self, record: tuple[tuple[str, Any], ...], where: str) -> list[str]:
        if (keys := tuple(key for key, _ in record)) != self._keys:
            self._keys, self._indices = keys, self._find_fields(keys, where)
        *inputs, last = (_string([record[n] for n in field], where) for field in self._indices)
        return ["\n\n".join(filter(None, inputs)), last] if inputs else [last]

    def _find_fields(self, keys: tuple[str, ...], where: str) -> list[list[int]]:
        """Returns each field's indices in `keys`, which may repeat it. Its exact case wins."""
        folded = [key.casefold() for key in keys]

        def indices(name: str) -> list[int]:
            among, name = (keys, name) if name in keys else (folded, name.casefold())
            return [index for index, key in enumerate(among) if key == name]

        names = next((x for x in self._fields if all(n.casefold() in folded for n in x)), None)
        if names is None:
            raise ValueError(f"{where} has the fields {str(list(keys))[:200]}.{self._advice(keys)}")
        may_lack_one = set(names) < set(_INSTRUCTION_FIELDS) and not self.misspelling
        if may_lack_one and (hint := _suggestion(keys, _INSTRUCTION_FIELDS, 0.8)):
            self.misspelling = f"Left out a field of {where}.{hint}"
        return [indices(name) for name in names]

    def _advice(self, keys: tuple[str, ...]) -> str:
        wanted = [name for names in self._fields for name in names]
        if len(wanted) == 1:
            close = difflib.get_close_matches(wanted[0], keys, 1)
            fix = f"Did you mean {close[0]}?" if close else "Name one of them."
            return f" It lacks the --text-field {wanted[0]}. {fix}"
        shown = (names for names in self._fields if names != _INSTRUCTION_FIELDS)
        needs = ", or ".join(" and ".join(map(json.dumps, names)) for names in shown)
        return f"{_suggestion(keys, wanted)} A record needs {needs}. --text-field names another."


def _numbered_lines(path: Path, blocks: Iterator[str]) -> Iterator[tuple[int, str]]:
    begun: list[str] = []
    number, length = 1, 0
    for block in blocks:
        first, *others = block.split("\n")
        begun.append(first)
        if (length := length + len(first)) > _MOST_CHARACTERS:
            raise ValueError(
                f"{path}, line {number} is longer than {_MOST_CHARACTERS:,} characters, the limit "
                f"for a record. Split it, or give its text as a file. {_ONE_PER_LINE}"
            )
        if others:
            yield from enumerate(["".join(begun), *others[:-1]], number)
            number, begun, length = number + len(others), others[-1:], len(others[-1])
    yield number, "".join(begun)


def _parse(line: str, where: str) -> tuple[tuple[str, Any], ...]:
    if _ARRAY_START.match(line):
        raise ValueError(
            f"{where} starts a JSON array. {_ONE_PER_LINE} `jq -c '.[]' FILE` converts it."
        )
    try:
        record = json_text.parse(line, _DECODER)
    except json.JSONDecodeError as error:
        near = line[max(error.pos - 20, 0) : error.pos + 20]
        raise ValueError(
            f"{where} is not valid JSON: {error.msg.removesuffix(' at')}, column {error.colno}, "
            f"near {near!r}. {_ONE_PER_LINE}"
        ) from None
    if not isinstance(record, tuple):
        raise ValueError(f"{where} is not a JSON object. {_ONE_PER_LINE}")
    return record


def _string(copies: list[tuple[str, Any]], where: str) -> str:
    """Returns the value of a field, which a record may repeat."""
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
    """Returns "Did you mean ...?" for the first unknown key that is close to a missing one."""
    known, present = ({name.casefold(): name for name in names} for names in (wanted, keys))
    missing = [name for name in known if name not in present]
    for folded, key in present.items():
        close = difflib.get_close_matches(folded, missing, 1, likeness)
        if close and folded not in known:
            return f' Did you mean "{known[close[0]]}" for "{key}"?'
    return ""
