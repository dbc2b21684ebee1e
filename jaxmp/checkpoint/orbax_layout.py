"""Holds all that jaxmp knows about the files of an Orbax checkpoint, which are private to Orbax.

    _CHECKPOINT_METADATA               JSON, which includes jaxmp's notes
    state/_METADATA, state/_sharding   JSON on the arrays' names and shardings
    state/array_metadatas/process_N    JSON on the shards that process N wrote
    state/ocdbt.process_N/             the database of those shards
    state/manifest.ocdbt               the index

A database is a key-value store in TensorStore's OCDBT format. Each array is a Zarr array in it,
with the key `NAME/zarr.json` for its shape and a key `NAME/c/...` for each chunk. Every process
writes its own database. Process 0 then merges their keys into the index, which points into their
files. Orbax loads a chunk whose file is lost as zeros, so the checks here use TensorStore directly.
"""

import contextlib
import functools
import itertools
import json
import math
import posixpath
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

STATE = "state"
INDEX = "state/manifest.ocdbt"
TEMPORARY = ".orbax-checkpoint-tmp"  # Orbax appends this to a folder that it is still writing.

_METADATA = "_CHECKPOINT_METADATA"
_REQUIRED_JSON = (_METADATA, "state/_METADATA")
_SHARDING = "state/_sharding"
_SHARD_METADATA = "state/array_metadatas/process_{}"
_DATABASE = "state/ocdbt.process_{}"
_MARKERS = ("orbax.checkpoint", "commit_success.txt")
_MISREAD_PATHS = {
    "[\ud800-\udfff]": "bytes that are not UTF-8, which TensorStore needs",
    r"\\": "a backslash, which TensorStore takes for a slash",
    r"gs:(/|$)": 'a name that ends in "gs:", which Orbax takes for a bucket',
    r"^/(gs|s3|az|hf)(/|$)": "a first folder that Orbax takes for the scheme of a bucket",
    r"\.__lock(/|$)": 'a name that ends in ".__lock", which TensorStore keeps for itself',
}

type Check = Callable[[], str | None]  # It returns what is wrong, or None.


def check_path(folder: Path) -> None:
    path = str(folder.resolve())
    for pattern, cause in _MISREAD_PATHS.items():
        if re.search(pattern, path):
            raise ValueError(
                f"Checkpoints cannot be kept in {path!r}, because its path has {cause}. Rename or "
                "move that folder, or use another."
            )


def custom_metadata(checkpoint: Path) -> Any:
    """Returns what was given to Orbax as `custom_metadata`, without Orbax's slow import."""
    return json.loads((checkpoint / _METADATA).read_bytes())["custom_metadata"]


def writer_of(name: str | Path) -> int:
    """Returns the process that wrote the file `name`, a path within the checkpoint."""
    number = re.search(r"process_(\d+)", str(name))
    return int(number[1]) if number else 0


def find_omission(draft: Path, names: list[str], process: int, processes: int) -> str | None:
    """Returns what a new checkpoint lacks of this process's files and its share of `names`."""
    json_files, others = [_SHARD_METADATA.format(process)], []
    if process == 0:
        json_files += [*_REQUIRED_JSON, _SHARDING]
        others += [*_MARKERS, INDEX]
    # A process whose shards are all replicas of another's writes no database.
    if (draft / (database := _DATABASE.format(process))).exists():
        others.append(f"{database}/manifest.ocdbt")
    for name in (*others, *json_files):
        if not (draft / name).is_file():
            return f"{name} is missing"
        if name in json_files and (fault := _check_json(draft, name)):
            return fault
    try:
        return _find_missing_chunk(_open(draft), names[process::processes])
    except ValueError as error:
        return f"TensorStore reports {error}"


def trial_reads(checkpoint: Path) -> list[Check]:
    """Returns checks that read every JSON file and every chunk. They miss a flipped bit."""
    optional = (*checkpoint.glob(_SHARDING), *checkpoint.glob(_SHARD_METADATA.format("*")))
    names = (*_REQUIRED_JSON, *sorted(str(x.relative_to(checkpoint)) for x in optional))
    checks: list[Check] = [functools.partial(_check_json, checkpoint, name) for name in names]
    try:
        store = _open(checkpoint)
        keys = sorted(store.list().result())
    except ValueError:
        keys = []
    if not keys:
        checks.append(lambda: "the index of its arrays cannot be read")
    return checks + [functools.partial(_check_value, store, key) for key in keys]


def lacks_index(checkpoint: Path) -> bool:
    """Returns whether the processes' databases exist but were never merged."""
    try:
        return bool(_databases(checkpoint)) and not _open(checkpoint).list().result()
    except ValueError:  # An index that exists but cannot be read is damaged, not absent.
        return False


def write_index(checkpoint: Path) -> None:
    """Merges the processes' databases in one transaction. No array is copied or changed."""
    import tensorstore

    # With one context, TensorStore sees that both lie in one store, and copies only references.
    context, transaction = tensorstore.Context(), tensorstore.Transaction(atomic=True)
    index = _open(checkpoint, context=context).with_transaction(transaction)
    for database in _databases(checkpoint):
        _open(checkpoint, database.name, context).experimental_copy_range_to(index).result()
    transaction.commit_sync()


def _databases(checkpoint: Path) -> list[Path]:
    return sorted(checkpoint.glob(_DATABASE.format("*")))


def _open(checkpoint: Path, database: str = "", context: Any = None) -> Any:
    import tensorstore  # It is slow to import, and many commands do not need it.

    files = {"driver": "file", "path": f"{checkpoint.resolve() / STATE / database}/"}
    return tensorstore.KvStore.open({"driver": "ocdbt", "base": files}, context=context).result()


def _find_missing_chunk(store: Any, names: list[str]) -> str | None:
    for name in names:
        if not (zarr_json := store.read(posixpath.join(name, "zarr.json")).result().value):
            return f"the array {name} is not in {INDEX}"
        # Reading a chunk's last byte shows that its file exists and is long enough.
        ends = [store.read(key, byte_range=slice(-1, None)) for key in _chunk_keys(name, zarr_json)]
        if not all(end.result().value for end in ends):
            return f"a chunk of the array {name} is missing"
    return None


def _chunk_keys(name: str, zarr_json: bytes) -> Iterator[str]:
    array = json.loads(zarr_json)
    sizes = zip(array["shape"], array["chunk_grid"]["configuration"]["chunk_shape"], strict=True)
    for index in itertools.product(*(range(math.ceil(size / chunk)) for size, chunk in sizes)):
        yield posixpath.join(name, "c", *map(str, index))


def _check_value(store: Any, key: bytes) -> str | None:
    with contextlib.suppress(ValueError):
        if store.read(key).result().value:  # A lost file reads as empty.
            return None
    return f"the array {key.decode().partition('/')[0]} cannot be read"


def _check_json(checkpoint: Path, name: str) -> str | None:
    try:
        json.loads((checkpoint / name).read_bytes())
    except FileNotFoundError:
        return f"{name} is missing"
    except ValueError:
        return f"{name} is not valid JSON"
    return None
