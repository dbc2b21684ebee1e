"""Streams the rows of a Parquet file with pyarrow, and leaves unused columns on the disk."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from jaxmp.data import records
from jaxmp.data.field_lookup import Fields
from jaxmp.data.records import Record
from jaxmp.data.unpacking import MOST_RATIO, Progress, unpacks_too_far
from jaxmp.utils.extras import require

_SIGNATURE = b"PAR1\x15"  # The last byte starts a page's header, and tells it from text.
_BATCH_ROWS, _BATCH_BYTES, _BUFFER_BYTES = 256, 2**28, 2**20
_MOST_BYTES = 4 * records.MOST_CHARACTERS  # UTF-8 takes up to 4 bytes for a character.


def has_signature(path: Path) -> bool:
    if not path.is_file():  # A pipe would lose the bytes, and Parquet cannot be read from one.
        return False
    with path.open("rb") as file:
        return file.read(len(_SIGNATURE)) == _SIGNATURE


def read_rows(path: Path, fields: Fields, progress: Progress) -> Iterator[Record]:
    """Yields each row, with values as JSON would give them. Unused columns are None."""
    arrow = require("pyarrow", needed_by=f"{path} needs")
    library = require("pyarrow.parquet", needed_by=f"{path} needs")
    size, number, done, decoded = path.stat().st_size, 0, 0, 0
    with path.open("rb") as file:
        try:
            table = library.ParquetFile(
                file, buffer_size=_BUFFER_BYTES, pre_buffer=False, page_checksum_verification=True
            )
            keys = tuple(table.schema_arrow.names)
            if not fields.set_among(keys):
                raise fields.lacking(keys, f"{path} has the columns")
            for batch in _batches(path, table, [key for key in keys if fields.may_read(key)]):
                for row in _rows(batch, keys, f"{path}, row {number + 1}"):
                    number += 1
                    where = f"{path}, row {number}"
                    values = tuple(map(_as_from_json, row))
                    if (length := _characters(values)) > records.MOST_CHARACTERS:
                        raise records.too_long(where)
                    if unpacks_too_far(decoded := decoded + length, size):
                        raise _too_far(path)
                    yield Record(keys, values, where)
                share = size * number // table.metadata.num_rows
                progress(share - done)
                done = share
        except (arrow.ArrowException, OSError) as error:
            place = f", after row {number}," if number else ""
            raise ValueError(
                f"{path}{place} cannot be read as Parquet ({str(error).strip()}). If it is cut "
                "short or a Git LFS pointer, fetch it again. If it was packed, unpack it."
            ) from None


def _batches(path: Path, table: Any, columns: list[str]) -> Iterator[Any]:
    """Yields batches of rows, unless the sizes that the file declares are beyond the limits."""
    size, first_row, declared = path.stat().st_size, 1, 0
    for index in range(table.num_row_groups):
        group = table.metadata.row_group(index)
        chunks = (group.column(n) for n in range(group.num_columns))
        group_bytes = sum(
            chunk.total_uncompressed_size
            for chunk in chunks
            if any(f"{chunk.path_in_schema}.".startswith(f"{name}.") for name in columns)
        )
        if unpacks_too_far(declared := declared + group_bytes, size):
            raise _too_far(path)
        if group.num_rows and group_bytes > _MOST_BYTES * group.num_rows:
            raise records.too_long(f"{path}, row {first_row} or a later one")
        # Dictionary encoding stores a repeated value once, so each row may be as large as them all.
        rows = min(max(_BATCH_BYTES // max(group_bytes, 1), 1), _BATCH_ROWS)
        yield from table.iter_batches(rows, [index], columns, use_threads=False)
        first_row += group.num_rows


def _too_far(path: Path) -> ValueError:
    return ValueError(
        f"{path} unpacks to more than {MOST_RATIO} times its size, the limit for Parquet data. If "
        "it really is your text, save it as JSON Lines."
    )


def _rows(batch: Any, keys: tuple[str, ...], where: str) -> Iterator[tuple[Any, ...]]:
    """Returns the batch's rows with a value for each of `keys`, which may repeat a name."""
    read: dict[str, list[Any]] = {}
    for name, column in zip(batch.schema.names, batch.columns, strict=True):
        try:
            read.setdefault(name, []).append(column.to_pylist(maps_as_pydicts="strict"))
        except (ValueError, KeyError, OverflowError) as error:
            raise ValueError(
                f'{where} or one of the next {len(column) - 1}: "{name}" cannot be read ({error}). '
                "Write that column again."
            ) from None
    nulls = [None] * batch.num_rows
    return zip(*(read[key].pop(0) if key in read else nulls for key in keys), strict=True)


def _as_from_json(value: Any) -> Any:
    """Gives structs the form of `records.DECODER`'s objects, without the fields that are null.

    All of a column's structs have the same fields, so a null one is one that the record lacked.
    """
    if isinstance(value, bytes):  # Some writers do not mark a column of strings as such.
        with contextlib.suppress(UnicodeDecodeError):
            return value.decode()
    if isinstance(value, list):
        return [_as_from_json(item) for item in value]
    if isinstance(value, dict):
        return tuple((str(k), _as_from_json(v)) for k, v in value.items() if v is not None)
    return value


def _characters(value: Any) -> int:
    if isinstance(value, list | tuple):
        return sum(map(_characters, value))
    return len(value) if isinstance(value, str | bytes) else 1
