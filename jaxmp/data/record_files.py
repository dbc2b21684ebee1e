"""Yields the records of some files, for the readers that make no documents of them."""

from collections.abc import Iterator

from jaxmp.data.field_lookup import Fields
from jaxmp.data.formats import table
from jaxmp.data.formats.detection import Opener, PlainText
from jaxmp.data.records import DEFAULT_FIELD, Reading, Record
from jaxmp.data.remarks import BESIDE_RECORDS, EMPTY_ROWS, OTHER_SPLIT, Remarks
from jaxmp.data.sources import Sources
from jaxmp.data.text import numbered_lines
from jaxmp.data.unpacking import Progress

_NO_LABELS = (
    "Left out {count} file(s) of plain text, such as {first}. A label must be a field of a record, "
    "and a folder's name is not read as one"
)


def each_record(
    sources: Sources, fields: Fields, remarks: Remarks, progress: Progress, *, lines: bool
) -> Iterator[Record]:
    """With `lines`, each line of a plain text file is a record too, unless it is blank."""
    if sources.prefixes:
        raise ValueError(
            f"{sources.prefixes[0]} is prepared data, which has only tokens. Give the records "
            "themselves: JSON, CSV or Parquet."
        )
    # A named field tells the opener that records are wanted, even from a folder of prose.
    opener = Opener(sources, Reading(DEFAULT_FIELD), fields, remarks, progress)
    single = next((names for names in fields.sets if len(names) == 1), None)
    for path in sources.texts:
        if not isinstance(found := opener.open(path), PlainText):
            if found and sources.is_other_split(path):
                remarks.add(OTHER_SPLIT, path)
            yield from found
        elif sources.is_accessory(path):
            remarks.add(BESIDE_RECORDS, path)
        elif path in sources.folders and not lines:
            remarks.add(_NO_LABELS, path)
        elif lines and single:
            remarks.add("Read each line of {count} text file(s) as a record, such as {first}", path)
            for number, line in numbered_lines(path, found.blocks):
                if line.strip():
                    yield Record(single, (line,), f"{path}, line {number}")
                else:
                    remarks.add(EMPTY_ROWS, f"{path}, line {number}")
        elif lines:
            raise ValueError(
                f"{path} is plain text, and each record needs two texts. Give a table or JSON with "
                f"the fields {' and '.join(fields.sets[0])}."
            )
        else:
            raise table.unknown_columns(path, next(found.blocks), fields)
