"""Maps a repository's safetensors files into memory, and writes one."""

import json
import math
import shutil
from pathlib import Path

import jax.numpy as jnp
import numpy as np

from jaxmp import hub

WEIGHTS_FILE = "model.safetensors"

_FLOATS = {
    "F64": np.float64,
    "F32": np.float32,
    "F16": np.float16,
    "BF16": jnp.bfloat16,
    "F8_E4M3": jnp.float8_e4m3fn,
    "F8_E5M2": jnp.float8_e5m2,
}

type Tensors = dict[str, np.ndarray | str]
"""A tensor that holds no floats stands as the name of its dtype."""


def map_tensors(repository: hub.Repository) -> Tensors:
    if single := repository.find(WEIGHTS_FILE):
        return _map_file(single)
    if (index := repository.settings(f"{WEIGHTS_FILE}.index.json")) is None:
        raise repository.missing(
            WEIGHTS_FILE, "Convert other formats with transformers' save_pretrained."
        )
    tensors: Tensors = {}
    for name in sorted(set(index.get("weight_map", {}).values())):
        if (shard := repository.find(name)) is None:
            raise repository.missing(name, "Its index lists that shard: fetch it again.")
        tensors |= _map_file(shard)
    return tensors


def write_tensors(tensors: dict[str, np.ndarray], path: Path, *, like: Path) -> None:
    """The file gets the permissions of `like`, since the library makes it private."""
    hub.require("safetensors.numpy").save_file(tensors, path, {"format": "pt"})
    shutil.copymode(like, path)


def _map_file(path: Path) -> Tensors:
    # The library checks the file. Its NumPy reader has no 8-bit floats and no transposed slices.
    safetensors = hub.require("safetensors")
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
