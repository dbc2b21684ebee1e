"""Maps a repository's safetensors files into memory, and writes such files a tensor at a time."""

import json
import math
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxmp.parallel.host_weights import groups_within
from jaxmp.utils import extras, hub, json_text

WEIGHTS_FILE = "model.safetensors"
_INDEX_FILE = f"{WEIGHTS_FILE}.index.json"
_SHARD_BYTES = 5 * 10**9  # A model above this size is written in several files.

_FLOATS = {
    "F64": np.float64,
    "F32": np.float32,
    "F16": np.float16,
    "BF16": jnp.bfloat16,
    "F8_E4M3": jnp.float8_e4m3fn,
    "F8_E5M2": jnp.float8_e5m2,
}

type Tensors = dict[str, np.ndarray | str]
"""A tensor that holds no floats is represented by the name of its dtype."""


class PendingTensor(NamedTuple):
    """Describes a tensor that is yet to be written. `chunks()` yields its rows, a few at a time."""

    shape: tuple[int, ...]
    chunks: Callable[[], Iterable[np.ndarray]]

    @classmethod
    def of(cls, x: np.ndarray) -> "PendingTensor":
        return cls(x.shape, lambda: [x])


def has_weights(repository: hub.Repository) -> bool:
    return bool(repository.find(_INDEX_FILE) or repository.find(WEIGHTS_FILE))


def map_tensors(repository: hub.Repository) -> Tensors:
    if single := repository.find(WEIGHTS_FILE):
        return map_file(single)
    if (index := repository.settings(_INDEX_FILE)) is None:
        raise repository.missing(
            WEIGHTS_FILE,
            "jaxmp reads no pickle, such as pytorch_model.bin, since that can run code. If you "
            "trust the weights, convert them with transformers' save_pretrained.",
        )
    files: Any = index.get("weight_map")
    tensors: Tensors = {}
    for shard in _shards(files, f"{repository.name}/{_INDEX_FILE}"):
        if (file := repository.find(shard)) is None:
            raise repository.missing(shard, "Its index lists that shard: fetch it again.")
        tensors |= {n: x for n, x in map_file(file).items() if files.get(n, shard) == shard}
    return tensors


def write_model(tensors: Mapping[str, PendingTensor], dtype: np.dtype, folder: Path) -> None:
    """Writes model.safetensors or, for a large model, its shards and their index."""
    sizes = {name: math.prod(x.shape) * dtype.itemsize for name, x in tensors.items()}
    if len(shards := groups_within(sizes, _SHARD_BYTES)) == 1:
        write_file(tensors, dtype, folder / WEIGHTS_FILE)
        return
    files: dict[str, str] = {}
    for number, names in enumerate(shards, 1):
        file = f"model-{number:05}-of-{len(shards):05}.safetensors"
        write_file({name: tensors[name] for name in names}, dtype, folder / file)
        files |= dict.fromkeys(names, file)
    index = {"metadata": {"total_size": sum(sizes.values())}, "weight_map": files}
    json_text.write_object(folder / _INDEX_FILE, index)


def write_file(tensors: Mapping[str, PendingTensor], dtype: np.dtype, path: Path) -> None:
    """Writes one safetensors file. The library's own writer needs all the tensors in memory."""
    dtype_name = next(name for name, x in _FLOATS.items() if x == dtype)
    entries: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name, tensor in tensors.items():
        start, end = end, end + math.prod(tensor.shape) * dtype.itemsize
        entries[name] = {"dtype": dtype_name, "shape": tensor.shape, "data_offsets": (start, end)}
    header = json.dumps(entries, separators=(",", ":")).encode()
    header += b" " * (-len(header) % 8)  # This aligns the tensors.
    try:
        with path.open("wb") as file:
            file.write(len(header).to_bytes(8, "little") + header)
            for tensor in tensors.values():
                file.writelines(chunk.tobytes() for chunk in tensor.chunks())
    except OSError as error:
        if error.errno is None or error.filename not in (None, str(path)):
            raise  # It comes from reading the weights.
        raise OSError(
            f"{path.name} could not be written ({error.strerror}). Free some space, or use another "
            "disk."
        ) from None


def _shards(files: Any, index: str) -> list[str]:
    """Returns the files of a weight_map. They may be symlinks, as in the hub's cache."""
    if not (isinstance(files, dict) and files and all(isinstance(x, str) for x in files.values())):
        raise ValueError(f"{index} needs a weight_map from tensors to files. Fetch it again.")
    for shard in (shards := sorted(set(files.values()))):
        path = Path(shard)
        if path.suffix != ".safetensors" or path.is_absolute() or ".." in path.parts:
            raise ValueError(
                f"{index} names {shard!r}, which is not a safetensors file in its own folder. "
                "jaxmp reads no other: fix the index, or fetch the model again."
            )
    return shards


def map_file(path: Path) -> Tensors:
    # safetensors only validates the file: its NumPy reader lacks FP8 and transposed slices.
    safetensors = extras.require("safetensors")
    try:
        safetensors.safe_open(path, "np")
    except safetensors.SafetensorError as error:
        raise ValueError(
            f"{path} is not a whole safetensors file ({error}). Fetch it again; a Git clone needs "
            "`git lfs pull`."
        ) from None
    raw = np.asarray(np.memmap(path, mode="r"))
    start = 8 + int(raw[:8].view("<u8")[0])
    tensors: Tensors = {}
    for name, entry in json.loads(raw[8:start].tobytes()).items():
        if name == "__metadata__":
            continue
        if (dtype := _FLOATS.get(entry["dtype"])) is None:
            tensors[name] = entry["dtype"]
            continue
        shape, offset = entry["shape"], start + entry["data_offsets"][0]
        tensors[name] = np.frombuffer(raw, dtype, math.prod(shape), offset).reshape(shape)
    return tensors
