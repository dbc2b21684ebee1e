"""Maps a repository's safetensors files into memory, and writes one."""

import json
import math
import shutil
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxmp.utils import extras, hub

WEIGHTS_FILE = "model.safetensors"
_INDEX_FILE = f"{WEIGHTS_FILE}.index.json"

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


def map_tensors(repository: hub.Repository) -> Tensors:
    if single := repository.find(WEIGHTS_FILE):
        return _map_file(single)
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
        tensors |= {n: x for n, x in _map_file(file).items() if files.get(n, shard) == shard}
    return tensors


def write_tensors(tensors: dict[str, np.ndarray], path: Path, *, like: Path) -> None:
    """Writes a file with the permissions of `like`, because safetensors makes it private."""
    try:
        extras.require("safetensors.numpy").save_file(tensors, path, {"format": "pt"})
    except extras.require("safetensors").SafetensorError as error:
        raise OSError(
            f"{path.name} could not be written ({error}). Free some space, or use another disk."
        ) from None
    shutil.copymode(like, path)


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


def _map_file(path: Path) -> Tensors:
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
