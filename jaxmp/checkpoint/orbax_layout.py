"""Reads the store in which Orbax keeps a checkpoint's arrays, to learn whether all of it is there.

The store is a TensorStore key-value database (OCDBT). Each array is a Zarr array in it, with the
key `NAME/zarr.json` for its shape and a key `NAME/c/...` for each chunk. Every process writes a
database of its own, `state/ocdbt.process_N`. The first then merges their keys into one index,
`state/manifest.ocdbt`, which points into their files and through which all arrays are loaded.
"""

import itertools
import json
import math
import posixpath
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

INDEX = "state/manifest.ocdbt"

type Check = Callable[[], str | None]
"""It returns what is wrong, if anything."""


def check_path(folder: Path) -> None:
    """Refuses a folder that Orbax or TensorStore would misread or could not open."""
    path = str(folder.resolve())
    for pattern, cause in _MISREAD.items():
        if re.search(pattern, path):
            raise ValueError(
                f"Checkpoints cannot be kept in {path!r}, because its path has {cause}. Rename or "
                "move that folder, or use another."
            )


_MISREAD = {
    "[\ud800-\udfff]": "bytes that are not UTF-8, which TensorStore needs",
    r"\\": "a backslash, which TensorStore takes for a slash",
    r"gs:(/|$)": 'a name that ends in "gs:", which Orbax takes for a bucket',
    r"^/(gs|s3|az|hf)(/|$)": "a first folder that Orbax takes for the scheme of a bucket",
    r"\.__lock(/|$)": 'a name that ends in ".__lock", which TensorStore keeps for itself',
}


def find_missing(checkpoint: Path, names: list[str]) -> str | None:
    """Says which of the arrays `names` lacks a chunk, in the index or in the files, if any does."""
    try:
        store = _open(checkpoint)
        for name in names:
            if not (description := store.read(posixpath.join(name, "zarr.json")).result().value):
                return f"the array {name} is not in {INDEX}"
            # The last byte shows that a chunk's file is there, and is long enough.
            ends = [store.read(key, byte_range=slice(-1, None)) for key in _keys(name, description)]
            if not all(end.result().value for end in ends):
                return f"a part of the array {name} is missing"
    except ValueError as error:
        lost = re.search(r'local file "[^"]*/(state/[^"]*d/\w+)"', str(error))
        return f"{lost[1] if lost else INDEX} cannot be read"
    return None


def trial_reads(checkpoint: Path) -> Iterator[Check]:
    """Yields a check for each key, which reads all of its value."""
    try:
        store = _open(checkpoint)
        keys = sorted(store.list().result())
    except ValueError:
        keys = []
    if not keys:
        yield lambda: "the index of its arrays cannot be read"

    def check(key: bytes) -> Check:
        def read() -> str | None:
            try:
                is_there = bool(store.read(key).result().value)  # A lost file reads as empty.
            except ValueError:
                is_there = False
            return (
                None if is_there else f"the array {key.decode().partition('/')[0]} cannot be read"
            )

        return read

    yield from map(check, keys)


def lacks_index(checkpoint: Path) -> bool:
    """Whether the processes' databases are there, but were never merged."""
    try:
        return bool(_own_databases(checkpoint)) and not _open(checkpoint).list().result()
    except ValueError:  # An index that is there and cannot be read is damage.
        return False


def merge(checkpoint: Path) -> None:
    """Writes the index in one transaction. No array is copied or changed."""
    import tensorstore

    # With one context, TensorStore sees that both lie in one store, and copies only references.
    context, transaction = tensorstore.Context(), tensorstore.Transaction(atomic=True)
    index = _open(checkpoint, context=context).with_transaction(transaction)
    for database in _own_databases(checkpoint):
        _open(checkpoint, database.name, context).experimental_copy_range_to(index).result()
    transaction.commit_sync()


def _own_databases(checkpoint: Path) -> list[Path]:
    return sorted(checkpoint.glob("state/ocdbt.process_*"))


def _open(checkpoint: Path, database: str = "", context: Any = None) -> Any:
    import tensorstore  # It is slow to import, and many commands never come here.

    files = {"driver": "file", "path": f"{checkpoint.resolve() / 'state' / database}/"}
    return tensorstore.KvStore.open({"driver": "ocdbt", "base": files}, context=context).result()


def _keys(name: str, description: bytes) -> Iterator[str]:
    """Yields the key of each chunk of the array that its `zarr.json` describes."""
    array = json.loads(description)
    sizes = zip(array["shape"], array["chunk_grid"]["configuration"]["chunk_shape"], strict=True)
    for place in itertools.product(*(range(math.ceil(whole / chunk)) for whole, chunk in sizes)):
        yield posixpath.join(name, "c", *map(str, place))
