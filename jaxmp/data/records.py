"""Defines a record, which every file format gives alike, and the settings for reading one."""

import dataclasses
import json
import math
from typing import Any, Literal, NamedTuple

from jaxmp.utils import json_text

type RecordKind = Literal["text", "pairs", "conversations"]

DEFAULT_FIELD = "text"
MOST_CHARACTERS = 2**26
"""This is the limit for one record, in any format."""
DECODER = json.JSONDecoder(strict=False, object_pairs_hook=tuple)
"""It gives an object as a tuple of (key, value), because a dict would hide a repeated key."""

_TYPES: dict[type, str] = {
    tuple: "an object",
    dict: "an object",
    list: "a list",
    str: "a string",
    bytes: "binary data",
}


@dataclasses.dataclass(frozen=True)
class Reading:
    """Says which of a record's fields are read, and what they become."""

    text_field: str | None = None
    input_field: str | None = None
    output_field: str | None = None
    pairs_as_conversations: bool = False
    """A pair becomes a user's turn and an assistant's, for a model with a chat template."""
    as_released: bool = False
    """Files are read as jaxmp 0.1.0 read them, so that a run that began then keeps its data."""

    def __post_init__(self) -> None:
        if self.text_field and self.names_a_pair:
            raise ValueError(
                "--text-field reads a record as one text, but --input-field and --output-field "
                "read it as a pair. Give one or the others."
            )
        if self.input_field and self.input_field == self.output_field:
            raise ValueError(
                f"--input-field and --output-field both name {self.input_field}. Name two fields, "
                "or give that one as --text-field."
            )

    @property
    def only_field(self) -> str | None:
        """Returns the `text_field` that every record must have.

        `text` is only preferred, since jaxmp 0.1.0 took that name beside pairs, and stored it.
        """
        return None if self.text_field == DEFAULT_FIELD else self.text_field

    @property
    def names_a_pair(self) -> bool:
        return bool(self.input_field or self.output_field)


class Record(NamedTuple):
    """Holds a JSON object or a table's row, whose `keys` may repeat."""

    keys: tuple[str, ...]
    values: tuple[Any, ...]
    where: str
    """This names the file and the row, for errors."""
    has_cells: bool = False
    """The values are a CSV's cells, which are all strings, so JSON in them is not yet decoded."""


def too_long(where: str, advice: str = "") -> ValueError:
    """Returns the error for a record beyond `MOST_CHARACTERS`."""
    return ValueError(
        f"{where} is longer than {MOST_CHARACTERS:,} characters, the limit for a record. Split it, "
        f"or give its text as a file. {advice}".rstrip()
    )


def is_null(value: Any) -> bool:
    """Returns whether a value is null, or NaN, which is how pandas writes a missing one."""
    return value is None or (isinstance(value, float) and math.isnan(value))


def describe(value: Any) -> str:
    """Returns a few words for a value in a message, such as "a list" or "4"."""
    return _TYPES.get(type(value)) or json.dumps(value, default=repr)[:40]


def as_text(value: Any, name: str, where: str) -> str:
    """Returns the value of the field `name`, which must be a string of valid Unicode."""
    if not isinstance(value, str):
        raise ValueError(f'{where}: "{name}" is {describe(value)}. Make it a string, in quotes.')
    try:
        value.encode()
    except UnicodeEncodeError:
        raise ValueError(
            f'{where}: "{name}" holds half of a surrogate pair. Remove that escape.'
        ) from None
    return value


def given_twice(name: str, where: str) -> ValueError:
    """Returns the error for a key that an object or a header repeats with another value."""
    return ValueError(f'{where}: "{name}" is given twice, with different values. Keep one.')


def decode_json(text: str, where: str, advice: str) -> Any:
    """Returns the value of a line or a cell, as `DECODER` gives it."""
    try:
        return json_text.parse(text, DECODER)
    except json.JSONDecodeError as error:
        raise invalid_json(error, where, f"column {error.colno}", advice) from None


def invalid_json(error: json.JSONDecodeError, where: str, position: str, advice: str) -> ValueError:
    """Returns the error for faulty JSON, which quotes the text around the fault."""
    near = error.doc[max(error.pos - 20, 0) : error.pos + 20]
    cause = error.msg.removesuffix(" at")
    return ValueError(f"{where} is not valid JSON: {cause}, {position}, near {near!r}. {advice}")
