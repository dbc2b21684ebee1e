"""Reads a transformers checkpoint as `Pretrained`, and writes one, through a family's converter."""

import functools
import re
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from jaxmp.models.config import ModelConfig
from jaxmp.models.families import FAMILIES
from jaxmp.models.hugging_face.converter import Converter, Link
from jaxmp.models.hugging_face.tensors import PendingTensor, Tensors, map_tensors, write_model
from jaxmp.models.pretrained import Pretrained, parameter_shapes
from jaxmp.parallel.host_weights import Shapes, Weights, cast, row_chunks
from jaxmp.utils import hub, json_text
from jaxmp.utils.trees import KeyPath

CONFIG_FILE, GENERATION_FILE = "config.json", "generation_config.json"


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
    read = functools.partial(_weights, where, converter, config, tensors)
    return Pretrained(where, config, read, converter.spare_modules(tensors))


def write(
    config: ModelConfig, weights: Weights, folder: Path, dtype: np.dtype, **token_ids: Any
) -> None:
    """Writes the settings, and then `weights` one at a time."""
    converter, shapes = converter_for(config), parameter_shapes(config)
    if converter.unsupported_reason(config):
        reasons = (x.unsupported_reason(config) for x in FAMILIES[config.family].converters)
        raise ValueError(
            f"This {config.display_name()} cannot be exported: "
            f"{' '.join(dict.fromkeys(filter(None, reasons)))} Keep its run or checkpoint, which "
            "jaxmp loads."
        )
    if differing := sorted(weights.keys() ^ shapes.keys()):
        raise ValueError(
            f"The model differs from a plain {config.display_name()} in the parameter "
            f"{'.'.join(differing[0])}, so transformers cannot load it. Save it with "
            "jaxmp.Checkpoints."
        )
    members: dict[str, dict[KeyPath, Link]] = {}
    for path in shapes:
        link = converter.link(config, path)
        members.setdefault(link.name, {})[path] = link
    tensors = {name: _pending(links, weights, shapes, dtype) for name, links in members.items()}
    converter.before_writing(config, tensors)
    settings = converter.to_json(config) | {"dtype": dtype.name} | token_ids
    json_text.write_object(folder / CONFIG_FILE, settings)
    if generation := converter.to_generation_json(config):
        json_text.write_object(folder / GENERATION_FILE, generation | token_ids)
    write_model(tensors, dtype, folder)


def _pending(
    links: Mapping[KeyPath, Link], weights: Weights, shapes: Shapes, dtype: np.dtype
) -> PendingTensor:
    """Describes the tensor that holds one of our parameters, or the three of a fused QKV."""
    first, *others = paths = sorted(links, key=lambda path: links[path].qkv_index or 0)

    def chunks() -> Iterator[np.ndarray]:
        if not others:
            x = weights[first]
        else:
            x = np.concatenate([cast(weights[path], dtype, path) for path in paths], -1)
        x = x.T if links[first].transposed else x
        if x.shape != shape:
            raise ValueError(
                f"The parameter {'.'.join(first)} does not have the shape {shapes[first]} that the "
                "model's config gives, so transformers cannot load it. Save it with "
                "jaxmp.Checkpoints."
            )
        return (cast(x[rows], dtype, first) for rows in row_chunks(x.shape))

    return PendingTensor(shape := links[first].stored_shape(shapes[first]), chunks)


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
        raise repository.missing(CONFIG_FILE, "Give a Hugging Face model, or a jaxmp run.")
    generation = repository.settings(GENERATION_FILE) or {}
    for name in ("eos_token_id", "decoder_start_token_id"):
        if generation.get(name) is not None:
            stored[name] = generation[name]
    converter, config_class = _recognize(stored, where)
    kept = converter.generation_settings(stored, generation)
    config = config_class(**converter.from_json(stored, where), **kept)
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
    links = {path: converter.link(config, path) for path in (*parameter_shapes(config), *shapes)}
    if missing := sorted({links[path].name for path in shapes} - tensors.keys()):
        fix = "Use a complete checkpoint that has its LM head"
        if config.architecture == "encoder" and not config.labels:
            fix += ", or train a classifier from it with --task classify"
        raise ValueError(f"{where} lacks {_listed(missing)}. {fix}.")
    others = tensors.keys() - {link.name for link in links.values()}
    if unused := sorted(name for name in others if not re.fullmatch(converter.ignored, name)):
        warnings.warn(f"{where}: the model has no use for {_listed(unused)}.", stacklevel=2)
    return {p: view(tensors[links[p].name], links[p], shape, where) for p, shape in shapes.items()}


def view(x: np.ndarray | str, link: Link, shape: tuple[int, ...], where: str) -> np.ndarray:
    """Returns our parameter of the shape `shape`, as a view of the tensor `x` that holds it."""
    if isinstance(x, str):
        raise ValueError(f"In {where}, {link.name} is {x}. Use a checkpoint that holds floats.")
    if x.shape != link.stored_shape(shape):
        raise ValueError(
            f"In {where}, {link.name} has the shape {x.shape}, but {CONFIG_FILE} calls for "
            f"{link.stored_shape(shape)}. Use the config that was saved with the weights."
        )
    return link.own_columns(x.T if link.transposed else x)


def _listed(names: list[str]) -> str:
    if len(names) == 1:
        return f"the tensor {names[0]}"
    more = f" and {len(names) - 3} more" if len(names) > 3 else ""
    return f"the tensors {', '.join(names[:3])}{more}"
