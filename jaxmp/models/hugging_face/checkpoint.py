"""Reads a transformers checkpoint as `Pretrained`, and writes one, through a family's converter."""

import functools
import re
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from jaxmp.models.config import ModelConfig
from jaxmp.models.families import FAMILIES
from jaxmp.models.hugging_face.converter import Converter
from jaxmp.models.hugging_face.tensors import WEIGHTS_FILE, Tensors, map_tensors, write_tensors
from jaxmp.models.pretrained import Pretrained, parameter_shapes
from jaxmp.parallel.host_weights import Shapes, Weights, cast
from jaxmp.utils import hub, json_text

CONFIG_FILE, GENERATION_FILE = "config.json", "generation_config.json"
ADAPTER_CONFIG_FILE = "adapter_config.json"


def read(repository: hub.Repository) -> Pretrained:
    where, (converter, config) = repository.name, _read_config(repository)
    stored = map_tensors(repository)
    if config.blocks > len(stored):  # Refuse before anything takes the time to build that many.
        raise ValueError(
            f"In {where}, {CONFIG_FILE} calls for {config.blocks} blocks, but there are only "
            f"{len(stored)} tensors. Use the config that was saved with the weights."
        )
    tensors = {converter.canonical_name(name): x for name, x in stored.items()}
    config = converter.after_reading(config, tensors, where)
    return Pretrained(where, config, functools.partial(_weights, where, converter, config, tensors))


def write(
    config: ModelConfig, weights: Weights, folder: Path, dtype: np.dtype, **token_ids: Any
) -> None:
    converter = converter_for(config)
    settings = converter.to_json(config) | {"dtype": dtype.name} | token_ids
    if differing := sorted(weights.keys() ^ parameter_shapes(config).keys()):
        raise ValueError(
            f"The model differs from a plain {config.display_name()} in the parameter "
            f"{'.'.join(differing[0])}, so transformers cannot load it. Save it with "
            "jaxmp.Checkpoints."
        )
    links = {path: converter.link(config, path) for path in weights}
    tensors: dict[str, np.ndarray] = {}
    for path in sorted(links, key=lambda path: links[path].qkv_index or 0):
        name, transposed, _ = links[path]
        x = cast(weights[path].T if transposed else weights[path], dtype, path)
        if name in tensors:  # The key or the value joins a fused QKV projection.
            x = np.concatenate([tensors[name], x], axis=0 if transposed else -1)
        tensors[name] = x
    converter.before_writing(config, tensors)
    json_text.write_object(folder / CONFIG_FILE, settings)
    write_tensors(tensors, folder / WEIGHTS_FILE, like=folder / CONFIG_FILE)


def converter_for(config: ModelConfig) -> Converter:
    """Returns the first converter of the family that supports `config`, or else its first."""
    if config.family not in FAMILIES or not (converters := FAMILIES[config.family].converters):
        raise ValueError(
            f"A {config.display_name()} cannot be exported, because its family has no Hugging Face "
            "converter. Keep its run or checkpoint, which jaxmp loads."
        )
    return next((x for x in converters if not x.unsupported_reason(config)), converters[0])


def _read_config(repository: hub.Repository) -> tuple[Converter, ModelConfig]:
    where = repository.name
    if (stored := repository.settings(CONFIG_FILE)) is None:
        if repository.find(ADAPTER_CONFIG_FILE):
            raise ValueError(
                f"{where} is an adapter for peft, not a model. Give the jaxmp run that it came "
                "from, or merge it into its base with peft's merge_and_unload."
            )
        raise repository.missing(CONFIG_FILE, "Give a Hugging Face model, or a jaxmp run.")
    generation = repository.settings(GENERATION_FILE) or {}
    for name in ("eos_token_id", "decoder_start_token_id"):
        if generation.get(name) is not None:
            stored[name] = generation[name]
    converter, config_class = _recognize(stored, where)
    config = config_class(**converter.from_json(stored, where))
    try:
        config.check()
    except ValueError as error:
        raise ValueError(f"{where} has settings that no model can have: {error}") from None
    if stored.get("auto_map"):
        warnings.warn(
            f"{where} has an auto_map, but jaxmp runs none of the code that comes with a model. It "
            f"is loaded as a plain {config.display_name()}, which may compute something else.",
            stacklevel=2,
        )
    return converter, config


def _recognize(stored: Mapping[str, Any], where: str) -> tuple[Converter, type[ModelConfig]]:
    """Finds the converter by "model_type" and "architectures", either of which may be missing."""
    model_type, classes = stored.get("model_type"), stored.get("architectures") or []
    if not isinstance(classes, list) or not all(isinstance(name, str) for name in classes):
        raise ValueError(f"In {where}, architectures must be a list of names, not {classes!r}.")
    known = {x: family.config for family in FAMILIES.values() for x in family.converters}
    for converter, config_class in known.items():
        if model_type == converter.model_type and not classes:
            return converter, config_class
        if model_type in (converter.model_type, None) and set(classes) & {*converter.architectures}:
            return converter, config_class
    supported = ", ".join(f"{x.architectures[0]} ({x.model_type})" for x in known)
    raise ValueError(
        f"{where} has the architecture {', '.join(classes) or 'unnamed'} (model_type "
        f"{model_type!r}), which jaxmp does not support. It reads {supported}."
    )


def _weights(
    where: str, converter: Converter, config: ModelConfig, tensors: Tensors, shapes: Shapes
) -> Weights:
    """Returns views of `tensors` for the parameters in `shapes`, after checking that they fit."""
    links = {path: converter.link(config, path) for path in parameter_shapes(config)}
    needed = {link.name for link in links.values()}
    if missing := sorted(needed - tensors.keys()):
        raise ValueError(
            f"{where} lacks {_listed(missing)}. Use a complete checkpoint that has its LM head."
        )
    others = tensors.keys() - needed
    if unused := sorted(name for name in others if not re.fullmatch(converter.ignored, name)):
        warnings.warn(f"{where}: the model has no use for {_listed(unused)}.", stacklevel=2)
    weights = {}
    for path, shape in shapes.items():
        name, transposed, qkv_index = links[path]
        if isinstance(x := tensors[name], str):
            raise ValueError(f"In {where}, {name} is {x}. Use a checkpoint that holds floats.")
        fused = shape if qkv_index is None else (*shape[:-1], 3 * shape[-1])
        if x.shape != (expected := fused[::-1] if transposed else fused):
            raise ValueError(
                f"In {where}, {name} has the shape {x.shape}, but {CONFIG_FILE} calls for "
                f"{expected}. Use the config that was saved with the weights."
            )
        x = x.T if transposed else x
        weights[path] = x if qkv_index is None else np.split(x, 3, -1)[qkv_index]
    return weights


def _listed(names: list[str]) -> str:
    if len(names) == 1:
        return f"the tensor {names[0]}"
    more = f" and {len(names) - 3} more" if len(names) > 3 else ""
    return f"the tensors {', '.join(names[:3])}{more}"
